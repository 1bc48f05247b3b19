"""A run's results as flat, named metrics, for an experiment tracker to plot and sort by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torchswarm.analysis import statistics
from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report.content import group_by_task, make_slugs


@dataclass(eq=False)
class TrialsLabel:
    """The fields of `Trials` that `group_by_task` groups by, which are known before the trials run."""

    task: str
    method: str
    hidden: str | None


def build_metric_keys(labels: Sequence[Trials | TrialsLabel]) -> list[str]:
    """A distinct "task/method" for each of `labels`, in the characters that W&B keys allow."""
    tasks = group_by_task(cast(Sequence[Trials], labels))
    keys: dict[object, str] = {
        label: f"{task}/{method}"
        for task, methods in zip(make_slugs(tasks), tasks.values(), strict=True)
        for method, label in zip(make_slugs(methods), methods.values(), strict=True)
    }
    return [keys[label] for label in labels]


def build_summary_metrics(results: Results) -> dict[str, float]:
    """Return the run's duration and each method's final statistics, omitting those that are not finite."""
    metrics = {"seconds": results.info.get("seconds", math.nan)}
    for key, trials in zip(build_metric_keys(results.trials), results.trials, strict=True):
        summary = statistics.summarize_values(trials.outcome, trials.maximize)
        values = {name: summary[name] for name in ("best", "median", "mean")}
        if trials.converged is not None:
            values["converged_fraction"] = float(trials.converged.mean())
        for name, value in values.items():
            metrics[f"{name}/{key}"] = value
            if len(results.trials) == 1:  # gives all jobs of a sweep over tasks or methods a common column
                metrics[name] = value
    return {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
