"""Pools the trials of runs that differ only in their seed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report.content import group_by_task


def pool_runs(runs: Sequence[Results]) -> list[Trials]:
    """Return one `Trials` per task and method, with the trials of all `runs` in ascending order of seed.

    The order makes paired tests match equal seeds, whatever the order of `runs`.
    """
    groups: dict[tuple[str, str], list[Trials]] = defaultdict(list)
    for results in sorted(runs, key=lambda results: results.info.get("seed", 0)):
        for task, methods in group_by_task(results.trials).items():
            for method, trials in methods.items():
                groups[task, method].append(trials)
    return [_concatenate_trials(group) for group in groups.values()]


def resample_curve(trials: Trials, evaluation_counts: np.ndarray) -> np.ndarray:
    """Return each trial's last recorded value at each of `evaluation_counts`.

    A count that precedes the first record gets the first recorded value.
    """
    indices = np.searchsorted(trials.curve_evaluations, evaluation_counts, side="right") - 1
    return trials.curve[:, np.maximum(indices, 0)]


def _concatenate_trials(group: list[Trials]) -> Trials:
    """Topologies and leaders describe one controller or trial, so only a run's own report shows them."""
    longest = max(group, key=lambda trials: trials.curve_evaluations[-1])
    return replace(
        longest,
        best=np.concatenate([trials.best for trials in group]),
        evaluations=np.concatenate([trials.evaluations for trials in group]),
        curve=np.concatenate([resample_curve(trials, longest.curve_evaluations) for trials in group]),
        score=_concatenate_optional([trials.score for trials in group]),
        status=_concatenate_optional([trials.status for trials in group]),
        x=_concatenate_optional([trials.x for trials in group]),
        fronts=_concatenate_optional([trials.fronts for trials in group]),
        front_points=_concatenate_optional([trials.front_points for trials in group]),
        diversity=_average_diversity(group),
        topologies=None,
        leaders=None,
    )


def _concatenate_optional(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    """Return None unless every run recorded the array, with the same shape per trial."""
    recorded = [array for array in arrays if array is not None]
    if len(recorded) < len(arrays) or len({array.shape[1:] for array in recorded}) > 1:
        return None
    return np.concatenate(recorded)


def _average_diversity(group: list[Trials]) -> np.ndarray | None:
    """Return the mean over all trials, or None unless every run measured it at the same iterations."""
    diversities = []
    for trials in group:
        if trials.diversity is None or trials.diversity_iterations is None:
            return None
        if not np.array_equal(trials.diversity_iterations, np.asarray(group[0].diversity_iterations)):
            return None
        diversities.append(trials.diversity)
    return np.average(diversities, axis=0, weights=[len(trials.best) for trials in group])
