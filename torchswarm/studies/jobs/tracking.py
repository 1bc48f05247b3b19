"""Logs a job to one W&B run. A W&B failure is only a warning, and never affects the local results.

A job goes offline if W&B does not respond in 15 s (`WANDB_INIT_TIMEOUT`), and prints a `wandb sync` command
if the final upload exceeds 60 s (`WANDB_FINISH_TIMEOUT`). Its sweep then stays offline for 30 minutes.

A resumed job keeps its run ID, and the hidden `cursor/...` keys record where it continues each series.
Offline, it writes a new directory with the whole history, which is the one to sync. An exception closes the
run as failed, and a signal as preempted.

A curve has up to 200 points. The rows of a table beyond 10,000 go to `NAME_part_2` and so on.
"""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from torchswarm.analysis import statistics
from torchswarm.studies.config.schema import WANDB_MODES
from torchswarm.studies.jobs.wandb_connection import WandbConnection, set_wandb_environment
from torchswarm.studies.jobs.wandb_series import SeriesWriter
from torchswarm.studies.records import Results
from torchswarm.studies.report import Report
from torchswarm.studies.report.content import make_slugs
from torchswarm.studies.report.document import convert_to_rows
from torchswarm.studies.report.metrics import build_summary_metrics
from torchswarm.studies.report.tables import TRIALS_TABLE
from torchswarm.studies.store.layout import RESULTS_ARCHIVE, TRIALS_CSV

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

DEFAULT_PROJECT = "torchswarm"

# The keys of the x-axes.
EVALUATIONS_AXIS = "evaluations"
STEPS_AXIS = "steps"
UPDATE_AXIS = "update"
PROGRESS_AXIS = "progress"

MAX_CURVE_POINTS = 200  # a longer curve is subsampled
MAX_TABLE_ROWS = 10_000  # W&B silently truncates a longer table


class Tracker:
    """A context manager for one W&B run, whose files are stored in ``output_directory/wandb``.

    Args:
        output_directory: The run directory.
        name, group, config, project, entity: As for ``wandb.init``.
        mode: One of `WANDB_MODES`. "auto" uses ``WANDB_MODE`` if set, and otherwise is online if the user
            is logged in.
        run_id: The ID of the W&B run. An existing run with this ID is resumed.
        outage_marker: See `WandbConnection`.
    """

    def __init__(
        self,
        output_directory: str | Path,
        *,
        name: str | None = None,
        group: str | None = None,
        config: Mapping[str, Any] | None = None,
        project: str | None = None,
        entity: str | None = None,
        mode: str = "auto",
        run_id: str | None = None,
        outage_marker: Path | None = None,
    ) -> None:
        if mode not in WANDB_MODES:
            raise ValueError(f"the W&B mode must be one of {', '.join(WANDB_MODES)}, got {mode!r}")
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or mode
        self._output_directory = Path(output_directory).resolve()
        self._is_disabled = mode == "disabled"
        self._init_options = {
            "name": name,
            "group": group,
            "project": project or get_default_project(),
            "entity": entity,
            "config": dict(config or {}),
            "id": run_id,
        }
        self._connection = WandbConnection(self._output_directory, mode, outage_marker)
        self._writer: SeriesWriter | None = None  # None while there is no W&B run
        self._agent_slugs: dict[str, str] = {}  # by agent name, as used in metric keys
        self._failed_actions: set[str] = set()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if not self._is_disabled:
            with self._warn_on_failure("start"):
                self._start_run()
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        writer = self._writer
        self._writer = None
        with self._exit_stack, self._warn_on_failure("finish"):
            if writer is not None:
                self._connection.finish_run(writer.run, exception)

    @property
    def is_active(self) -> bool:
        return self._writer is not None

    def log_update(self, agent_name: str, row: Mapping[str, float]) -> None:
        """Log one PPO update's diagnostics against ``row["update"]``, unless the run has that update."""
        if self._writer is None:
            return
        with self._warn_on_failure("log a PPO update"):
            if agent_name not in self._agent_slugs:
                (slug,) = make_slugs([agent_name], reserved=self._agent_slugs.values())
                self._agent_slugs[agent_name] = slug
            slug = self._agent_slugs[agent_name]
            metrics = {f"ppo/{key}/{slug}": value for key, value in row.items() if key != UPDATE_AXIS}
            self._writer.append_rows(f"ppo/{slug}", UPDATE_AXIS, [(row[UPDATE_AXIS], metrics)])

    def log_curve(self, key: str, axis: str, grid: np.ndarray, curve: np.ndarray, maximize: bool) -> None:
        """Log the new points of the median of `curve` [trials, k], whose x values are ``grid[:k]``."""
        if self._writer is None:
            return
        with self._warn_on_failure("log the curves"):
            series = f"curve/{key}"
            indices = statistics.subsample_indices(len(grid), MAX_CURVE_POINTS)
            is_available = indices < curve.shape[1]
            is_new = grid[indices] > self._writer.get_cursor(series)
            indices = indices[is_available & is_new]
            if not len(indices):
                return
            medians = statistics.compute_median(curve[:, indices], maximize)
            points = zip(grid[indices].tolist(), medians.tolist(), strict=True)
            rows = [(x, {series: median}) for x, median in points if math.isfinite(median)]
            self._writer.append_rows(series, axis, rows)

    def log_progress(self, key: str, fraction: float, metrics: Mapping[str, float]) -> None:
        """Log `metrics` against the completed `fraction` of the trials under `key`."""
        if self._writer is None:
            return
        with self._warn_on_failure("log the progress"):
            row = {f"{name}/{key}": value for name, value in metrics.items() if math.isfinite(value)}
            self._writer.log_row(PROGRESS_AXIS, fraction, row)

    def log_results(self, results: Results, report: Report) -> None:
        """Log the summary, tables, figures and artifacts. If one part fails, the others are still logged."""
        if self._writer is None:
            return
        run = self._writer.run
        with self._warn_on_failure("log the summary"):
            run.summary.update(build_summary_metrics(results))
        with self._warn_on_failure("log the tables"):
            _log_tables(run, results, report)
        with self._warn_on_failure("log the figures"):
            _log_figures(run, report)
        with self._warn_on_failure("log the artifacts"):
            self._log_artifacts(run, results, report)

    def _start_run(self) -> None:
        self._exit_stack.enter_context(set_wandb_environment(self._output_directory))
        self._output_directory.mkdir(parents=True, exist_ok=True)
        run = self._connection.start_run(**self._init_options)
        self._writer = SeriesWriter(run)
        if run.resumed:  # an offline run is never resumed, so its whole history is logged again
            self._writer.load_cursors()

    def _log_artifacts(self, run: "Run", results: Results, report: Report) -> None:
        result_files = [str(report.html.resolve()), TRIALS_CSV, RESULTS_ARCHIVE]
        self._log_artifact(run, f"results-{run.id}", "results", result_files)
        model_names = [f"policy-{policy.task}" for policy in results.policies]
        model_names += [f"controller-{training.name}" for training in results.trainings]
        model_files = [policy.file for policy in results.policies]
        model_files += [training.file for training in results.trainings]
        for name, file in zip(make_slugs(model_names), model_files, strict=True):
            self._log_artifact(run, name, "model", [file])

    def _log_artifact(self, run: "Run", name: str, artifact_type: str, files: list[str]) -> None:
        import wandb

        with self._warn_on_failure(f"log the artifact {name}"):
            artifact = wandb.Artifact(name, type=artifact_type)
            for file in files:
                artifact.add_file(str(self._output_directory / file))
            run.log_artifact(artifact)

    @contextmanager
    def _warn_on_failure(self, action: str) -> Iterator[None]:
        """Suppress any exception, and log a warning for the first failure of each `action`."""
        try:
            yield
        except Exception as error:
            if action not in self._failed_actions:
                self._failed_actions.add(action)
                log.warning("W&B failed to %s (%s). Local results are not affected.", action, error)


def get_default_project() -> str:
    return os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT


def _log_tables(run: "Run", results: Results, report: Report) -> None:
    """Log each table as `tables/NAME`, and the remainder of a long one as `tables/NAME_part_2` and so on."""
    import wandb

    tables = {name: (list(frame.columns), convert_to_rows(frame)) for name, frame in report.tables.items()}
    tables[TRIALS_TABLE] = results.build_trial_table()
    for name, (header, rows) in tables.items():
        for part_number, start in enumerate(range(0, len(rows), MAX_TABLE_ROWS), start=1):
            key = f"tables/{name}" if part_number == 1 else f"tables/{name}_part_{part_number}"
            part_rows = rows[start : start + MAX_TABLE_ROWS]
            run.log({key: wandb.Table(columns=header, data=part_rows, allow_mixed_types=True)})


def _log_figures(run: "Run", report: Report) -> None:
    import wandb

    media: dict[str, wandb.Image | wandb.Video] = {}
    for name, path in report.figures.items():
        media[f"figures/{name}"] = wandb.Image(str(path))
    if report.gif:
        media["figures/swing_up"] = wandb.Video(str(report.gif), format="gif")
    for name, path in report.animations.items():
        media[f"figures/{name}"] = wandb.Video(str(path), format="gif")
    run.log(media)
