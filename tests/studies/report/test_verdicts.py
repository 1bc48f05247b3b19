"""The verdicts that a report states agree with its data and its tables."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.studies import samples
from torchswarm.studies.records import Results, Training
from torchswarm.studies.report.findings import describe_findings
from torchswarm.studies.report.formatting import format_distinctly, round_for_comparison
from torchswarm.studies.report.pendulum import PAPER_TASK, TABLE_2
from torchswarm.studies.report.tables import build_tables

VALUES = np.arange(1.0, 13)


def make_comparison(**scores):
    trials = [samples.make_trials("f", method, [score], maximize=True) for method, score in scores.items()]
    return Results("compare", trials)


def get_table(results, name):
    return next(table for table in build_tables(results) if table.name == name)


def make_paper_results(transform=lambda method, scores: scores):
    """Return 11 trials per setting, with Table 2's best, median and worst values."""
    all_trials = []
    for (method, hidden), (best, worst, _, median) in TABLE_2.items():
        scores = transform(
            method, np.interp(np.arange(11), [0, 1, 5, 10], [worst, median - 0.01, median, best])
        )
        options = {"maximize": True, "hidden": hidden, "iterations": 2, "particles": 2500}
        all_trials.append(samples.make_trials(PAPER_TASK, method, scores, **options))
    return Results("pendulum", all_trials)


def test_close_scores_get_enough_digits_in_the_text_and_the_table():
    results = make_comparison(first=499.98, second=500, third=1 / 3)
    assert describe_findings(results)[0] == "second is best, with a median of 500, against 499.98 for first."
    assert [row[-1] for row in get_table(results, "results").format_cells()] == ["499.98", "500", "0.3333"]


def test_scores_that_differ_by_rounding_error_tie():
    results = make_comparison(first=0.3, second=0.1 + 0.2, third=0.3, fourth=0.2)
    assert describe_findings(results)[0] == "first, second and third tie, each with a median of 0.3."
    assert {row for row, _ in get_table(results, "results").highlighted_cells} == {0, 1, 2}


def test_ratio_close_to_one_is_not_printed_as_one():
    all_trials = [
        samples.make_trials(task, method, [value])
        for task in "fg"
        for method, value in (("a", 0.999), ("b", 1))
    ]
    assert "0.999 times those of b" in describe_findings(Results("compare", all_trials))[0]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(-1e9, 1e9), st.lists(st.integers(0, 17), max_size=5))
def test_texts_are_equal_only_for_tied_values(base, exponents):
    values = [base, *(base * (1 + 10.0**-exponent) for exponent in exponents)]
    rounded = list(map(round_for_comparison, values))
    texts = format_distinctly(values)
    assert len(set(texts)) == len(set(rounded)) == len(set(zip(texts, rounded, strict=True)))
    assert list(map(float, texts)) == pytest.approx(values, rel=1e-3)


def test_scenario_opens_with_ppo_against_each_baseline():
    factors = {
        "sphere": {"global": 3, "random": 0.5, "ppo": 1},
        "rastrigin": {"global": 2, "random": 1, "ppo": 1},
    }
    all_trials = [
        samples.make_trials(task, method, factor * VALUES)
        for task, methods in factors.items()
        for method, factor in methods.items()
    ]
    assert describe_findings(Results("scenario", all_trials)) == [
        "ppo against global: the better median on 2 of 2 tasks. At 99.9%, ppo wins on sphere and rastrigin.",
        "ppo against random: the better median on 0 of 2 tasks. "
        "At 99.9%, ppo loses on sphere; ties on rastrigin.",
        "The mean ranks of the medians, which ignore significance, are random 1.25, ppo 1.75 and global 3.",
    ]


@pytest.mark.parametrize(
    ("gain", "expected"),
    [(1, "has a lower error"), (-1, "has a higher error"), (0.01, "does not differ significantly")],
)
def test_agent_result_names_its_function_and_matches_the_table(gain, expected):
    rows = [{"return": 5.0}, {"return": 4.0, "gain": gain, "gain_low": gain - 0.1, "gain_high": gain + 0.1}]
    results = Results("scenario", trainings=[Training("rastrigin", rows, "controllers/rastrigin.pt")])
    (sentence,) = describe_findings(results)
    assert sentence.startswith("In new runs on rastrigin, its training function,")
    assert expected in sentence
    (row,) = get_table(results, "controllers").frame.to_dict("records")
    assert row["trained on"] == "rastrigin"
    assert row["gain over random (%)"] == pytest.approx(100 * (1 - 10**-gain))
    assert f"{row['gain over random (%)']:.3g}%" in sentence
    assert not any("return" in column for column in row)


def test_pendulum_opening_confirms_the_papers_own_values():
    def add_failures_to_a(method, scores):
        return np.where(np.arange(11) < 5, np.minimum(scores, 0.6), scores) if method == "a" else scores

    opening = describe_findings(make_paper_results(add_failures_to_a))
    assert opening[0] == "The paper's results were reproduced: this run confirms 6 of 6 claims."
    assert opening[1].startswith("Reproduced: the medians of Table 2")
    assert "b wins" in opening[1]


def test_pendulum_opening_lists_the_claims_that_fail():
    opening = describe_findings(make_paper_results(lambda method, scores: scores - 0.4 * (method == "b")))
    assert opening[0].startswith("The paper's results were reproduced in part")
    assert opening[2].startswith("Not reproduced: the medians of Table 2")
    assert "b loses" in opening[2]
    assert "0 of 11 reach 0.8" in opening[2]


def test_pendulum_opening_does_not_confirm_claims_without_enough_trials():
    opening = describe_findings(make_paper_results(lambda method, scores: scores[-1:]))
    assert opening[-1].startswith(
        "Not tested: the medians of Table 2, within sampling error; the larger swarm"
    )
    other_task = Results(
        "pendulum", [samples.make_trials("Pendulum-v1", "a", [-150], hidden="8", maximize=True)]
    )
    assert describe_findings(other_task)[0].startswith("This run does not test the paper's results")
