"""The league's tables: fractions of COCO's targets, mean ranks and losses, by suite, dimension and budget.

The files are `shares.csv` (the fractions), `mean_ranks.csv` (by median error, with ties up to 1e-8, for full
budgets), `losses.csv` and `task_losses.csv`. Each suite also gets an ECDF.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from torchswarm.analysis import statistics
from torchswarm.analysis.targets import compute_fraction_reached
from torchswarm.studies.records import Trials
from torchswarm.studies.report.content import ReportTable, TableRow, group_by_task
from torchswarm.studies.report.formatting import round_for_comparison

_TORCHSWARM_ALGORITHM = "pso"  # methods with any other algorithm are peers
_DEFAULT_SUITE = "other"


@dataclass
class LeagueCell:
    """The results on the tasks of one suite, at one dimension and budget."""

    suite: str
    dim: int
    budget: int
    evaluation_counts: dict[str, np.ndarray] = field(default_factory=dict)  # by method: [T]
    errors: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by method and task: [R, T]
    torchswarm_methods: set[str] = field(default_factory=set)

    def get_key_columns(self) -> TableRow:
        return {"suite": self.suite, "dim": self.dim, "evaluations": self.budget}

    def get_full_budget_methods(self) -> list[str]:
        return [method for method, counts in self.evaluation_counts.items() if counts[-1] >= self.budget]

    def compute_ecdf(self, method: str) -> np.ndarray:
        """Return the fraction of targets that `method` has reached at each of its `evaluation_counts`."""
        return compute_fraction_reached(np.concatenate(list(self.errors[method].values()))).mean(0)

    def compute_final_fractions(self) -> pd.DataFrame:
        """Return the fraction of targets reached, with a row per task and a column per method."""
        return self._reduce_final_errors(lambda errors: compute_fraction_reached(errors).mean())

    def compute_mean_ranks(self) -> pd.Series:
        """Return the mean over tasks of each full-budget method's rank by its median final error."""
        medians = self._reduce_final_errors(
            lambda errors: max(float(statistics.compute_median(errors)), statistics.MIN_ERROR)
        )
        return medians[self.get_full_budget_methods()].rank(axis=1).mean()

    def _reduce_final_errors(self, reduce_errors: Callable[[np.ndarray], float]) -> pd.DataFrame:
        return pd.DataFrame(
            {
                method: {task: reduce_errors(errors[:, -1]) for task, errors in tasks.items()}
                for method, tasks in self.errors.items()
            }
        )


def group_into_cells(all_trials: Sequence[Trials]) -> list[LeagueCell]:
    """If a task's optimum is unknown, its errors are relative to the best value that any trial found."""
    cells: dict[tuple[str, int, int], LeagueCell] = {}
    for task, methods in group_by_task([trials for trials in all_trials if trials.budget]).items():
        costs = {
            method: statistics.convert_to_costs(trials.curve, trials.maximize)
            for method, trials in methods.items()
        }
        min_cost = min(curve[np.isfinite(curve)].min(initial=np.finfo(float).max) for curve in costs.values())
        for method, trials in methods.items():
            assert trials.x is not None
            assert trials.budget is not None
            key = (trials.suite or _DEFAULT_SUITE, trials.x.shape[1], trials.budget)
            cell = cells.setdefault(key, LeagueCell(*key))
            cell.evaluation_counts[method] = trials.curve_evaluations
            optimum = 0 if trials.is_error else min_cost
            cell.errors.setdefault(method, {})[task] = costs[method] - optimum
            if trials.algorithm == _TORCHSWARM_ALGORITHM:
                cell.torchswarm_methods.add(method)
    return [cells[key] for key in sorted(cells)]


def build_league_tables(all_trials: Sequence[Trials]) -> list[ReportTable]:
    cells = group_into_cells(all_trials)
    if not cells:
        return []
    fraction_rows = []
    rank_rows = []
    cell_loss_rows = []
    task_loss_rows = []
    for cell in cells:
        key_columns = cell.get_key_columns()
        fractions = cell.compute_final_fractions()
        fraction_rows.append(key_columns | dict(fractions.mean()))
        rank_rows.append(key_columns | dict(cell.compute_mean_ranks()))
        for row in _build_loss_rows(fractions.mean(), cell.torchswarm_methods):
            cell_loss_rows.append(key_columns | row)
        for task, task_fractions in fractions[cell.get_full_budget_methods()].iterrows():
            for row in _build_loss_rows(task_fractions, cell.torchswarm_methods):
                task_loss_rows.append({"task": task, **row})
    tables = [
        ReportTable(
            "shares",
            "Share of targets reached",
            pd.DataFrame(fraction_rows),
            "The 51 targets are errors from 100 to 1e-8, five to a decade. Shares are over tasks and trials.",
        ),
        ReportTable(
            "mean_ranks",
            "Mean ranks",
            pd.DataFrame(rank_rows),
            "Methods that had the whole budget are ranked on each task by their median error; 1 is best. "
            f"Errors up to {statistics.MIN_ERROR:g} tie.",
        ),
        ReportTable(
            "losses", "Cells where a peer is ahead", pd.DataFrame(cell_loss_rows), "By share of targets."
        ),
        ReportTable(
            "task_losses", "Tasks where a peer is ahead", pd.DataFrame(task_loss_rows), show_in_console=False
        ),
    ]
    return [replace(table, compares_by_row=True) for table in tables]


def _build_loss_rows(fractions: pd.Series, torchswarm_methods: set[str]) -> list[TableRow]:
    """Return a row for each of `torchswarm_methods` that has a smaller entry in `fractions` than a peer."""
    fractions = fractions.map(round_for_comparison)
    peer_fractions = fractions[~fractions.index.isin(torchswarm_methods)]
    return [
        {
            "method": method,
            "share": fraction,
            "best peer": peer_fractions.idxmax(),
            "its share": peer_fractions.max(),
            "peers ahead": int((peer_fractions > fraction).sum()),
        }
        for method, fraction in fractions.items()
        if method in torchswarm_methods and (peer_fractions > fraction).any()
    ]
