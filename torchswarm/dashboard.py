"""``python -m torchswarm.dashboard``: save a W&B workspace with panels for torchswarm's runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchswarm.studies.jobs import tracking
from torchswarm.studies.jobs.wandb_connection import set_wandb_environment
from torchswarm.studies.records import TRAINING_KEYS

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

_DEFAULT_VIEW_NAME = "torchswarm"
_PROGRESS_METRICS = ("steps_per_second", "evaluations_per_second", "batch_median")
_TABLES = ("results", "overall", "shares", "trials")
_FIGURES_BY_SECTION = {
    "Outcomes": ("boxes", "curves", "ranks"),
    "Policies": ("swing_up", "episodes"),
    "Topologies": ("topologies", "networks", "diversity", "learning"),
}


def build_workspace(entity: str, project: str, name: str = _DEFAULT_VIEW_NAME) -> "Workspace":
    """Return the workspace. Nothing is sent to W&B until its ``save()`` method is called."""
    from wandb_workspaces.reports.v2 import (
        BarPlot,
        LinePlot,
        MediaBrowser,
        RunComparer,
        SummaryMetric,
        WeavePanelSummaryTable,
    )
    from wandb_workspaces.workspaces import Section, Workspace

    # The regular expressions match the metrics of any task, method and agent.
    evaluations = tracking.EVALUATIONS_AXIS
    panels_by_section: dict[str, list] = {}
    panels_by_section["Convergence"] = [
        LinePlot(title="Median best so far", x=evaluations, metric_regex="^curve/", log_y=False),
        LinePlot(title="Median best so far, log scale", x=evaluations, metric_regex="^curve/", log_y=True),
        LinePlot(title="Median return by steps", x=tracking.STEPS_AXIS, metric_regex="^curve/"),
        BarPlot(title="Median (runs of one task and method)", metrics=[SummaryMetric("median")]),
    ]
    panels_by_section["Progress"] = [
        LinePlot(title=key.replace("_", " "), x=tracking.PROGRESS_AXIS, metric_regex=f"^{key}/")
        for key in _PROGRESS_METRICS
    ]
    panels_by_section["Tables"] = [WeavePanelSummaryTable(table_name=f"tables/{table}") for table in _TABLES]
    for title, figures in _FIGURES_BY_SECTION.items():
        panels_by_section[title] = [MediaBrowser(media_keys=[f"figures/{figure}"]) for figure in figures]
    panels_by_section["PPO training"] = [
        LinePlot(title=key.replace("_", " "), x=tracking.UPDATE_AXIS, metric_regex=f"^ppo/{key}/")
        for key in (*TRAINING_KEYS, "steps_per_second")
    ]
    panels_by_section["Configuration"] = [RunComparer(diff_only=True)]
    sections = [
        Section(name=title, panels=panels, is_open=True) for title, panels in panels_by_section.items()
    ]
    return Workspace(entity=entity, project=project, name=name, sections=sections)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (default: ``sys.argv``), and return the exit status."""
    options = _parse_arguments(arguments)
    try:
        with set_wandb_environment():
            workspace = build_workspace(options.entity or "", options.project, options.name)
            if options.dry_run:
                for section in workspace.sections:
                    print(f"{section.name}: {len(section.panels)} panel(s)")
            else:
                print(_save_workspace(workspace))
    except ImportError as error:
        print(f"error: {error}. The dashboard needs `pip install wandb-workspaces`.", file=sys.stderr)
        return 1
    except Exception as error:  # W&B's errors have no common base class
        print(f"error: the workspace was not saved: {error}", file=sys.stderr)
        return 1
    return 0


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m torchswarm.dashboard",
        description="Save a W&B workspace with panels for torchswarm's runs.",
    )
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: your own entity")
    parser.add_argument("--project", default=tracking.get_default_project(), help="default: %(default)s")
    parser.add_argument("--name", default=_DEFAULT_VIEW_NAME, help="the name of the saved view")
    parser.add_argument("--dry-run", action="store_true", help="list the sections, and send nothing to W&B")
    return parser.parse_args(arguments)


def _save_workspace(workspace: "Workspace") -> str:
    """Upload `workspace`, and return its URL."""
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise RuntimeError("W&B is offline or not logged in; run `wandb login`")
    entity = workspace.entity or wandb.Api().default_entity
    if not entity:
        raise RuntimeError("the W&B account has no default entity; pass --entity")
    workspace.entity = entity
    return str(workspace.save().url)


if __name__ == "__main__":
    sys.exit(main())
