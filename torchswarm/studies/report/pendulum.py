"""The tables and tests of the pendulum paper (Okada 2023), with its published values for comparison."""

from itertools import combinations

import numpy as np

from torchswarm.analysis import statistics
from torchswarm.studies.records import Trials
from torchswarm.studies.report.comparison import TEST_COLUMNS_CAPTION, RowTest, add_test_columns
from torchswarm.studies.report.content import ReportTable, TableRow, build_frame
from torchswarm.studies.report.formatting import round_for_comparison

PAPER_TASK = "pendulum_swingup"
PENDULUM_TASKS = (PAPER_TASK, "Pendulum-v1")
MAX_FITNESS = {PAPER_TASK: 0.8345}  # by dynamic programming on a 1024 × 801 grid of states
ALPHA = 0.05  # the conventional significance level, as the paper states none
PAPER_TRIAL_COUNT = 11
STATISTIC_NAMES = ("best", "worst", "mean", "median")
# The paper's Table 2: the values of STATISTIC_NAMES by configuration and number of hidden units.
TABLE_2 = {
    ("a", "8"): (0.810, 0.571, 0.675, 0.641),
    ("a", "16"): (0.831, 0.565, 0.727, 0.811),
    ("a", "32"): (0.832, 0.577, 0.702, 0.687),
    ("b", "8"): (0.832, 0.807, 0.823, 0.825),
    ("b", "16"): (0.833, 0.623, 0.789, 0.827),
    ("b", "32"): (0.833, 0.583, 0.783, 0.830),
}
_TEST_CAPTION = (
    f"The mark says how the first fares against the second, at {1 - ALPHA:.0%}. {TEST_COLUMNS_CAPTION}"
)


def sort_by_method(all_trials: list[Trials]) -> list[Trials]:
    """Return `all_trials` in the paper's order, with configuration (a) before (b)."""
    return sorted(all_trials, key=lambda trials: trials.method)


def get_published_statistics(trials: Trials) -> dict[str, float]:
    """Return Table 2's values for the setting of `trials`, or nothing if the paper lacks that setting."""
    setting = (trials.method, str(trials.hidden))
    if trials.task != PAPER_TASK or setting not in TABLE_2:
        return {}
    return dict(zip(STATISTIC_NAMES, TABLE_2[setting], strict=True))


def compare_with_published_median(trials: Trials) -> float | None:
    """Return the p-value of `trials` against Table 2's median, or None if no outcome could reach `ALPHA`."""
    published = get_published_statistics(trials)
    if not published:
        return None
    extreme_sample = np.zeros(len(trials.outcome))
    if statistics.run_precedence_test(extreme_sample, 1.0, PAPER_TRIAL_COUNT) >= ALPHA:
        return None
    return statistics.run_precedence_test(
        trials.outcome, published["median"], PAPER_TRIAL_COUNT, maximize=True
    )


def pair_configurations(all_trials: list[Trials]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the outcomes of (b) and (a) by hidden size, and under "all" those of all sizes together."""
    samples = {
        str(b.hidden): (b.outcome, a.outcome)
        for a, b in combinations(sort_by_method(all_trials), 2)
        if (a.method, b.method) == ("a", "b") and a.hidden == b.hidden and len(a.best) == len(b.best)
    }
    if len(samples) > 1:
        outcomes_b, outcomes_a = zip(*samples.values(), strict=True)
        samples["all"] = (np.concatenate(outcomes_b), np.concatenate(outcomes_a))
    return samples


def build_pendulum_tables(all_trials: list[Trials]) -> list[ReportTable]:
    all_trials = sort_by_method(all_trials)
    return [
        _build_fitness_table(all_trials),
        _build_configuration_table(all_trials),
        _build_hidden_size_table(all_trials),
    ]


def _build_fitness_table(all_trials: list[Trials]) -> ReportTable:
    rows = []
    for trials in all_trials:
        measured = statistics.summarize_values(trials.outcome, trials.maximize)
        published = get_published_statistics(trials)
        row: TableRow = {"method": trials.method, "hidden": trials.hidden, "trials": len(trials.best)}
        for name in STATISTIC_NAMES:
            row[name] = measured[name]
            row[f"paper {name}"] = published.get(name, np.nan)
        if (p_value := compare_with_published_median(trials)) is not None:
            row["p"] = p_value
        rows.append(row)
    frame = build_frame(rows)
    caption = f"The paper's values are its Table 2 ({PAPER_TRIAL_COUNT} trials). The best median is marked."
    if "p" in frame:
        caption += f" A p below {ALPHA} means that the trials are inconsistent with the paper's median."
    medians = frame["median"].map(round_for_comparison)
    column_index = list(frame).index("median")
    best_cells = {(int(index), column_index) for index in np.flatnonzero(medians == medians.max())}
    return ReportTable("results", "Fitness beside the paper's", frame, caption, highlighted_cells=best_cells)


def _build_configuration_table(all_trials: list[Trials]) -> ReportTable:
    row_tests: list[RowTest] = []
    for hidden, (outcomes_b, outcomes_a) in pair_configurations(all_trials).items():
        row: TableRow = {"first": "b", "second": "a", "hidden": hidden, "pairs": len(outcomes_b)}
        row_tests.append((row, statistics.run_signed_rank_test(outcomes_b, outcomes_a, maximize=True)))
    add_test_columns(row_tests, ALPHA, "b")
    caption = f"{_TEST_CAPTION} The paper finds (b) better, with p = 1.52e-5."
    frame = build_frame([row for row, _ in row_tests])
    return ReportTable("signed_rank", "Signed-rank test of (b) against (a)", frame, caption)


def _build_hidden_size_table(all_trials: list[Trials]) -> ReportTable:
    row_tests: list[RowTest] = []
    for first, second in combinations(all_trials, 2):
        if first.method == second.method:
            row: TableRow = {"method": first.method, "first": first.hidden, "second": second.hidden}
            test = statistics.run_rank_sum_test(first.outcome, second.outcome, first.maximize)
            row_tests.append((row, test))
    add_test_columns(row_tests, ALPHA, "first")
    caption = (
        f"{_TEST_CAPTION} The paper finds no difference: p = 0.55 for 8 against 16, and 0.42 for "
        "8 against 32."
    )
    frame = build_frame([row for row, _ in row_tests])
    return ReportTable("rank_sum", "Rank-sum tests between hidden sizes", frame, caption)
