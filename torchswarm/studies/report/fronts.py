"""The scores, the table and the figures of tasks with several objectives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from torchswarm.studies.records import Trials
from torchswarm.studies.report.content import (
    MAX_DETAILED_TASKS,
    ReportFigure,
    ReportTable,
    TrialsByTask,
    build_frame,
    make_slugs,
)

HYPERVOLUME_NOTE = (
    "With several objectives, a trial's value is the hypervolume of its front, as a fraction of a box that "
    "extends 10% beyond the non-dominated points of all trials on that task."
)


def score_fronts(all_trials: Sequence[Trials]) -> None:
    """Set `curve` and `best` of the trials that have fronts, with one reference point for each task."""
    trials_by_task = defaultdict(list)
    for trials in all_trials:
        if trials.fronts is not None:
            trials_by_task[trials.task, tuple(trials.maximized_objectives)].append((trials, trials.fronts))
    for (_, maximize), group in trials_by_task.items():
        from torchswarm.analysis import hypervolume  # only these tasks need moocore

        box = hypervolume.find_reference_box(
            (front for _, fronts in group for front in fronts[:, -1]), maximize
        )
        for trials, fronts in group:
            trials.curve = hypervolume.compute_hypervolumes(fronts, box)
            trials.best = trials.curve[:, -1].copy()
            trials.maximize = True


def build_fronts_table(tasks: TrialsByTask) -> ReportTable:
    """Return a row for each point of the front of each method's median trial."""
    rows = []
    for task, methods in tasks.items():
        for method, trials in methods.items():
            if trials.fronts is None or trials.front_points is None:
                continue
            trial = _find_median_trial(trials)
            for point, values in zip(trials.front_points[trial], trials.fronts[trial, -1], strict=True):
                if np.isnan(values).any():
                    break
                row = {"task": task, "method": method, "trial": trial}
                row |= {f"objective {index}": value for index, value in enumerate(values.tolist())}
                rows.append(
                    row | {f"x.{name}": value for name, value in trials.name_variables(point).items()}
                )
    caption = "The front of the trial with the median hypervolume. results.npz has every trial's points."
    return ReportTable("fronts", "Pareto front", build_frame(rows), caption, show_in_console=False)


def plot_median_fronts(tasks: TrialsByTask, colors: Mapping[str, str]) -> Iterator[ReportFigure]:
    from torchswarm.analysis.figures.fronts import plot_fronts  # Matplotlib is slow to import

    tasks_with_fronts = [task for task, methods in tasks.items() if has_fronts(methods.values())]
    tasks_with_fronts = tasks_with_fronts[:MAX_DETAILED_TASKS]
    for name, task in zip(
        make_slugs(f"front_{task}" for task in tasks_with_fronts), tasks_with_fronts, strict=True
    ):
        fronts = {}
        for method, trials in tasks[task].items():
            if trials.fronts is not None:
                fronts[method] = trials.fronts[_find_median_trial(trials), -1]
                labels = [
                    f"objective {index} ({'higher' if is_maximized else 'lower'} is better)"
                    for index, is_maximized in enumerate(trials.maximized_objectives)
                ]
        caption = "For each method, the trial with the median hypervolume."
        yield ReportFigure(name, f"Pareto front of {task}", plot_fronts(fronts, colors, labels), caption)


def has_fronts(all_trials: Iterable[Trials]) -> bool:
    return any(trials.fronts is not None for trials in all_trials)


def _find_median_trial(trials: Trials) -> int:
    return int(np.argsort(trials.best, kind="stable")[len(trials.best) // 2])
