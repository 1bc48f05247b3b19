"""Tables that compare methods on tasks.

A trial's value is its `score` if it has one, and otherwise its `best`. NaN ranks last. Medians that agree to
12 digits tie. The columns are:

- `p`: the two-sided Wilcoxon signed-rank test, paired by trial index and without tied pairs. It is exact for
  up to 50 pairs with distinct differences, and otherwise normal with a continuity correction. Unequal trial
  counts and different hidden sizes get the rank-sum test.
- `mark`: whether the reference wins, ties or loses, by the uncorrected `p`.
- `p (Holm)`: `p` with Holm's correction over the table.
- `effect`: the rank-biserial correlation, which is +1 if the reference always wins.
- `mean` and `std`: sample statistics of the finite values. `not finite` counts the other values.
- `geometric mean`: of each task's median floored at 1e-8, if all tasks are minimized and non-negative.
"""

import math
from collections import Counter

import numpy as np
import pandas as pd

from torchswarm.analysis import statistics
from torchswarm.analysis.statistics import LOSES, TIES, WINS, RankTestResult
from torchswarm.studies.records import Trials
from torchswarm.studies.report.content import (
    MAX_DETAILED_TASKS,
    CellIndex,
    ReportTable,
    TableRow,
    TrialsByTask,
    build_frame,
    select_reference_method,
)
from torchswarm.studies.report.formatting import round_for_comparison

ALPHA = 0.001  # the significance level of the topology paper, which tests at 99.9% confidence
TEST_COLUMNS_CAPTION = (
    "The marks use the uncorrected p; p (Holm) is corrected over this table. The effect is the rank-biserial "
    "correlation, from −1 to +1."
)

RowTest = tuple[TableRow, RankTestResult]


def get_min_pair_count(alpha: float) -> int:
    """Return the fewest pairs with which a signed-rank test reaches `alpha`. With n pairs, p ≥ 2 / 2**n."""
    return math.ceil(math.log2(2 / alpha))


def get_methods(tasks: TrialsByTask) -> list[str]:
    """Return the methods of all `tasks`, in order of first appearance."""
    return list(dict.fromkeys(method for methods in tasks.values() for method in methods))


def get_budget(trials: Trials) -> int:
    """Return the length of the longest trial, in `trials.unit`."""
    return int(trials.curve_evaluations[-1])


def compare_trials(first: Trials, second: Trials) -> RankTestResult:
    """Run the signed-rank test, or the rank-sum test if the trial counts differ."""
    if len(first.best) == len(second.best):
        return statistics.run_signed_rank_test(first.outcome, second.outcome, second.maximize)
    return statistics.run_rank_sum_test(first.outcome, second.outcome, second.maximize)


def add_test_columns(row_tests: list[RowTest], alpha: float, first_name: str) -> None:
    """Write each test into its row, with Holm's correction over all. `first_name` names the first sample."""
    corrected_p_values = statistics.apply_holm_correction([test.p_value for _, test in row_tests])
    for (row, test), corrected_p_value in zip(row_tests, corrected_p_values, strict=True):
        row["mark"] = f"{first_name} {test.get_outcome(alpha)}"
        row["p"] = test.p_value
        row["p (Holm)"] = corrected_p_value
        row["effect"] = test.effect_size


def compute_median_costs(tasks: TrialsByTask) -> pd.DataFrame:
    """Return a row per task and a column per method. Lower is better, and NaN means that it was not run."""
    rows = []
    for methods in tasks.values():
        row = {}
        for method, trials in methods.items():
            costs = statistics.convert_to_costs(trials.outcome, trials.maximize)
            row[method] = round_for_comparison(float(statistics.compute_median(costs)))
        rows.append(row)
    return pd.DataFrame(rows, index=list(tasks))


def has_geometric_mean(tasks: TrialsByTask) -> bool:
    """Return whether every method minimized every task to a non-negative median, as for an error."""
    if any(trials.maximize for methods in tasks.values() for trials in methods.values()):
        return False
    return bool((compute_median_costs(tasks) >= 0).all(axis=None))


def build_comparison_tables(tasks: TrialsByTask) -> list[ReportTable]:
    results_table = _build_results_table(tasks)
    # If each task has its own method, as in a sweep over tasks, there is nothing to rank.
    is_disjoint = len(get_methods(tasks)) > 1 and all(len(methods) == 1 for methods in tasks.values())
    if len(tasks) == 1 or is_disjoint:
        return [results_table]
    results_table.show_in_console = len(tasks) <= MAX_DETAILED_TASKS
    return [_build_overall_table(tasks, results_table.frame), results_table]


def _build_results_table(tasks: TrialsByTask) -> ReportTable:
    """Return a row per task and method, with the test of the reference method against that method."""
    reference = select_reference_method(get_methods(tasks))
    frame = build_frame(_build_result_rows(tasks, reference))
    captions = []
    if "mark" in frame:
        captions.append(
            f"The mark says how {reference} fares against the row's method, by Wilcoxon's signed-rank test "
            f"at {1 - ALPHA:.1%} (rank-sum if the trial counts differ). {TEST_COLUMNS_CAPTION}"
        )
        if frame["trials"].max() < get_min_pair_count(ALPHA):
            captions.append(f"Fewer than {get_min_pair_count(ALPHA)} paired trials cannot reach that level.")
    has_scores = any(trials.score is not None for methods in tasks.values() for trials in methods.values())
    if has_scores:
        captions.append("Policies with random starts are scored on fresh episodes.")
    if frame["not finite"].any():
        captions.append("Mean and std leave out values that are not finite; elsewhere NaN ranks last.")
    else:
        frame = frame.drop(columns="not finite")

    ranked_column = "median"
    if (frame["trials"] == 1).all():
        ranked_column = "score" if has_scores else "best"
        frame = frame.filter(["task", "method", "trials", "budget", "best"])
        frame = frame.rename(columns={"best": ranked_column})
    highlighted_cells = _find_best_cells(tasks, frame, ranked_column)
    if highlighted_cells:
        captions.append("The best median on each task is marked.")
    return ReportTable("results", "Results", frame, " ".join(captions), highlighted_cells=highlighted_cells)


def _build_result_rows(tasks: TrialsByTask, reference: str) -> list[TableRow]:
    has_unequal_budgets = any(len(set(map(get_budget, methods.values()))) > 1 for methods in tasks.values())
    rows = []
    row_tests = []
    for task, methods in tasks.items():
        for method, trials in methods.items():
            row: TableRow = {"task": task, "method": method, "trials": len(trials.best)}
            if has_unequal_budgets:
                row["budget"] = get_budget(trials)
            row["not finite"] = int((~np.isfinite(trials.outcome)).sum())
            row.update(statistics.summarize_values(trials.outcome, trials.maximize))
            rows.append(row)
            reference_trials = methods.get(reference, trials)
            if reference_trials is not trials and min(len(reference_trials.best), len(trials.best)) > 1:
                row_tests.append((row, compare_trials(reference_trials, trials)))
    add_test_columns(row_tests, ALPHA, reference)
    return rows


def _find_best_cells(tasks: TrialsByTask, frame: pd.DataFrame, column: str) -> set[CellIndex]:
    """Return the cells in `column` of the methods with the best median, on tasks with several methods."""
    medians = compute_median_costs(tasks)
    is_best = medians.eq(medians.min(axis=1), axis=0)
    method_counts = medians.count(axis=1)
    column_index = list(frame).index(column)
    return {
        (row_index, column_index)
        for row_index, (task, method) in enumerate(zip(frame["task"], frame["method"], strict=True))
        if is_best.loc[task, method] and method_counts[task] > 1
    }


def _build_overall_table(tasks: TrialsByTask, results_frame: pd.DataFrame) -> ReportTable:
    """Return a row per method, which summarizes its rows in `results_frame`."""
    medians = compute_median_costs(tasks)
    frame = pd.DataFrame({"method": medians.columns, "tasks": medians.count().to_numpy()})
    frame["mean rank"] = medians.rank(axis=1).mean().to_numpy()
    caption = "Methods are ranked on each task by their median; 1 is best."
    if has_geometric_mean(tasks):
        means = statistics.compute_geometric_mean(medians.to_numpy())
        frame["geometric mean"] = list(map(round_for_comparison, means))
        caption += f" The geometric mean is of the tasks' median best, floored at {statistics.MIN_ERROR:g}."
    highlighted_cells = {
        (int(row_index), list(frame).index(column))
        for column in frame.filter(["mean rank", "geometric mean"])
        for row_index in np.flatnonzero(frame[column] == frame[column].min())
    }
    if "mark" in results_frame:
        reference = select_reference_method(medians.columns)
        mark_counts = Counter(zip(results_frame["method"], results_frame["mark"], strict=True))
        for outcome in (WINS, TIES, LOSES):
            mark = f"{reference} {outcome}"
            counts = pd.Series([mark_counts[method, mark] for method in medians.columns], dtype="Int64")
            frame[mark] = counts.mask(frame["method"] == reference)
        caption += (
            f" The last columns count the tasks on which {reference} wins, ties and loses against the row's "
            f"method, by the uncorrected p at {1 - ALPHA:.1%}."
        )
    return ReportTable("overall", "Over all tasks", frame, caption, highlighted_cells=highlighted_cells)
