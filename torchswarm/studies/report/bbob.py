"""Tables that compare methods on the BBOB functions."""

import re
from collections.abc import Sequence

import pandas as pd

from torchswarm.analysis import statistics
from torchswarm.studies.records import Trials
from torchswarm.studies.report.content import TableRow
from torchswarm.swarm.topologies import TOPOLOGIES

_TASK_NAME_PATTERN = re.compile(r"bbob_f(\d+)_d(\d+)")
_BEST_FIXED = "best fixed"
_LEARNED = "learned"


def build_note_tables(all_trials: Sequence[Trials]) -> dict[str, list[TableRow]]:
    """Return tables by title, for `Results.notes`, from those of `all_trials` that ran on BBOB functions."""
    medians_by_task: dict[tuple[int, int], dict[str, float]] = {}
    for trials in all_trials:
        if match := _TASK_NAME_PATTERN.fullmatch(trials.task):
            function, dim = map(int, match.groups())
            median = max(float(statistics.compute_median(trials.best)), statistics.MIN_ERROR)
            medians_by_task.setdefault((function, dim), {})[trials.method] = median
    if not medians_by_task:
        return {}
    medians = pd.DataFrame.from_dict(medians_by_task, orient="index").rename_axis(["function", "dim"])
    fixed_topologies = [method for method in medians if method in TOPOLOGIES]
    if fixed_topologies:
        medians[_BEST_FIXED] = medians[fixed_topologies].min(axis=1)
    groups = _group_by_dimension(medians)
    means = pd.DataFrame(
        {name: statistics.compute_geometric_mean(rows.to_numpy()) for name, rows in groups.items()},
        index=medians.columns,
    )
    tables = {"BBOB: geometric mean of median error": _build_method_rows(means)}
    if fixed_topologies:
        ratios = means.drop(index=_BEST_FIXED) / means.loc[_BEST_FIXED]
        tables["BBOB: ratio to the best fixed topology, chosen per function"] = _build_method_rows(ratios)
    if fixed_topologies and _LEARNED in medians:
        tables["BBOB: where learned loses to a fixed topology"] = _build_loss_rows(medians, fixed_topologies)
    return tables


def _group_by_dimension(medians: pd.DataFrame) -> dict[str, pd.DataFrame]:
    dims = medians.index.get_level_values("dim")
    return {"all": medians} | {f"{dim}-D": medians[dims == dim] for dim in sorted(set(dims))}


def _build_method_rows(frame: pd.DataFrame) -> list[TableRow]:
    return [{"method": method, **row} for method, row in frame.to_dict("index").items()]


def _build_loss_rows(medians: pd.DataFrame, fixed_topologies: list[str]) -> list[TableRow]:
    return [
        {
            "function": int(function),
            "dim": int(dim),
            _LEARNED: float(row[_LEARNED]),
            _BEST_FIXED: float(row[_BEST_FIXED]),
            "topology": row[fixed_topologies].idxmin(),
            "ratio": float(row[_LEARNED] / row[_BEST_FIXED]),
        }
        for (function, dim), row in medians.iterrows()
        if row[_LEARNED] > row[_BEST_FIXED]
    ]
