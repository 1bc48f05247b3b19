import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.studies import samples
from tests.studies.samples import make_trials
from torchswarm.studies.records import Results
from torchswarm.studies.report import format_summary
from torchswarm.studies.report.content import make_slugs
from torchswarm.studies.report.tables import build_tables

VALUES = np.arange(1.0, 13)


def build_frames(results):
    return {table.name: table.frame for table in build_tables(results)}


def test_marks_give_the_test_outcome_of_ppo_against_each_method():
    values = {"global": 3 * VALUES, "local": VALUES, "random": 2 * VALUES, "ppo": 2 * VALUES}
    table = build_frames(
        Results("scenario", [make_trials("f", name, best) for name, best in values.items()])
    )["results"]
    assert table["mean"].tolist() == [19.5, 6.5, 13, 13]
    assert table["std"][1] == pytest.approx(13**0.5)
    assert table["mark"][:3].tolist() == ["ppo wins", "ppo loses", "ppo ties"]
    assert table["effect"][:3].tolist() == [1, -1, 0]
    assert table["p"][:3].tolist() == [2 / 2**12, 2 / 2**12, 1]
    assert table["p (Holm)"][:3].tolist() == [6 / 2**12, 6 / 2**12, 1]


def test_policies_are_compared_by_validation_score():
    overfitted = make_trials("cart", "pso", VALUES + 100, maximize=True, score=VALUES)
    table = build_frames(
        Results("compare", [overfitted, make_trials("cart", "cmaes", 2 * VALUES, maximize=True)])
    )["results"]
    assert (table["best"].tolist(), table["mark"][1]) == ([12, 24], "pso loses")


def test_overall_table_has_mean_ranks_and_clamped_geometric_means():
    medians = {("f", "pso"): 0, ("f", "snes"): 4, ("g", "pso"): 100, ("g", "snes"): 9}
    all_trials = [make_trials(task, method, [value]) for (task, method), value in medians.items()]
    table = build_frames(Results("compare", all_trials))["overall"]
    assert table["mean rank"].tolist() == [1.5, 1.5]
    assert table["geometric mean"].tolist() == pytest.approx([1e-3, 6])
    all_trials[0] = make_trials("f", "pso", [-1])
    assert "geometric mean" not in build_frames(Results("compare", all_trials))["overall"]


def test_pendulum_tables_include_the_published_values():
    results = samples.make_pendulum_results()
    tables = build_frames(results)
    row = tables["results"].set_index(["method", "hidden"]).loc["b", "8"]
    assert row[["paper best", "paper worst", "paper mean", "paper median"]].tolist() == [
        0.832,
        0.807,
        0.823,
        0.825,
    ]
    assert (row["best"], row["worst"]) == (results.trials[3].best.max(), results.trials[3].best.min())
    assert tables["signed_rank"].iloc[-1][["hidden", "pairs", "mark"]].tolist() == ["all", 33, "b wins"]
    assert len(tables["rank_sum"]) == 6
    results.trials = results.trials[:1]
    assert list(build_frames(results)) == ["results", "policies"]


def test_console_text_is_aligned_and_shows_notes():
    notes = {"Results": [{"part": "ppo", "steps": 123456789}, {"part": "rest"}], "Empty": []}
    assert format_summary(
        Results("compare", [make_trials("sphere", "pso", [0.123456])], notes=notes)
    ).splitlines() == [
        "On sphere, pso reached 0.1235 (lower is better).",
        "",
        "Results",
        "task    method  trials    best",
        "------  ------  ------  ------",
        "sphere  pso          1  0.1235",
        "",
        "Results",
        "part      steps",
        "----  ---------",
        "ppo   123456789",
        "rest",
    ]


def test_many_tasks_print_only_the_overall_table():
    text = format_summary(samples.make_benchmark_results(13, ("pso", "snes"), runs=3, iterations=2))
    assert "geometric mean" in text
    assert "bbob_f1" not in text


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(), min_size=1, max_size=3), min_size=4, max_size=4), st.booleans())
def test_any_values_give_a_row_per_task_and_method(values, maximize):
    all_trials = [
        make_trials("fg"[index // 2], "ab"[index % 2], best, maximize=maximize)
        for index, best in enumerate(values)
    ]
    assert build_frames(Results("compare", all_trials))["results"]["trials"].tolist() == [
        len(best) for best in values
    ]
    assert "nan" not in format_summary(Results("compare", all_trials))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("aA2_/.\\ é", max_size=4), max_size=6))
def test_slugs_are_unique_ascii_file_names(names):
    slugs = make_slugs(names)
    assert len({slug.lower() for slug in slugs}) == len(names)
    assert all(slug.isascii() and slug.replace("_", "").isalnum() for slug in slugs)
