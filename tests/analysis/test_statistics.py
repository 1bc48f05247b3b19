import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from torchswarm.analysis import statistics
from torchswarm.analysis.statistics import (
    RankTestResult,
    apply_holm_correction,
    run_rank_sum_test,
    run_signed_rank_test,
    summarize_values,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
property_settings = settings(max_examples=40, derandomize=True, deadline=None)


def test_summary_respects_maximize():
    values = np.array([1.0, 2.0, 6.0])
    assert summarize_values(values) == pytest.approx(
        {"mean": 3, "std": 7**0.5, "median": 2, "best": 1, "worst": 6}
    )
    assert summarize_values(values, maximize=True)["best"] == 6


def test_nan_ranks_last_and_is_excluded_from_the_mean():
    assert summarize_values(np.array([1, 3, np.nan])) == pytest.approx(
        {"mean": 2, "std": 2**0.5, "median": 3, "best": 1, "worst": np.inf}
    )
    assert summarize_values(np.array([1, 3, np.nan]), maximize=True)["median"] == 1
    assert summarize_values(np.array([np.nan]))["best"] == np.inf


def test_standard_deviation_of_huge_values_does_not_overflow():
    assert summarize_values(np.array([1e200, 3e200]))["std"] == pytest.approx(2**0.5 * 1e200)


@property_settings
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=9), st.floats(0, 1))
def test_quantiles_match_numpy_on_finite_values(values, level):
    assert statistics.compute_quantiles(np.array(values), [level])[0] == pytest.approx(
        np.quantile(values, level), abs=1e-5
    )


def test_eleven_pairs_are_the_minimum_for_the_papers_significance_level():
    larger_values = np.arange(1.0, 12)
    result = run_signed_rank_test(np.zeros(11), larger_values)
    assert result == RankTestResult(2 / 2**11, 1.0)
    assert result.get_outcome(0.001) == "wins"
    assert run_signed_rank_test(np.zeros(11), larger_values, maximize=True).get_outcome(0.001) == "loses"
    assert run_signed_rank_test(np.zeros(10), larger_values[:10]).get_outcome(0.001) == "ties"


@pytest.mark.parametrize("size", [11, 50, 200])
def test_rank_tests_match_scipy(size):
    first, second = np.random.default_rng(size).normal([[0], [0.4]], size=(2, size))
    assert run_signed_rank_test(first, second).p_value == pytest.approx(
        stats.wilcoxon(first, second, correction=True).pvalue
    )
    assert run_rank_sum_test(first, second[1:]).p_value == pytest.approx(
        stats.mannwhitneyu(first, second[1:]).pvalue
    )


def test_effect_sizes_match_manual_calculation():
    assert run_signed_rank_test(np.zeros(4), np.array([0, -1, 2, 3])).effect_size == pytest.approx(
        (5 - 1) / 6
    )
    assert run_rank_sum_test(np.array([1, 4]), np.array([2, 5, 6])).effect_size == pytest.approx((5 - 1) / 6)


@pytest.mark.parametrize("run_test", [run_signed_rank_test, run_rank_sum_test])
@pytest.mark.parametrize("value", [0.0, np.inf, np.nan])
def test_all_ties_show_no_difference(run_test, value):
    assert run_test(np.full(5, value), np.full(5, value)) == RankTestResult(1.0, 0.0)


@pytest.mark.parametrize("run_test", [run_signed_rank_test, run_rank_sum_test])
@property_settings
@given(pairs=st.lists(st.tuples(st.floats(), st.floats()), min_size=1, max_size=12))
def test_swapping_samples_only_negates_the_effect_size(run_test, pairs):
    first, second = np.array(pairs).T
    forward, backward = run_test(first, second), run_test(second, first)
    assert 0 < forward.p_value <= 1
    assert (forward.p_value, forward.effect_size) == pytest.approx((backward.p_value, -backward.effect_size))


def test_precedence_test_matches_the_enumeration_of_all_orderings():
    # Under the null hypothesis, each choice of 5 of the 9 ranks for the reference sample is equally likely.
    better_counts = np.array([ranks[2] - 2 for ranks in itertools.combinations(range(9), 5)])
    for better_count in range(5):
        values = np.where(np.arange(4) < better_count, -1.0, 1.0)
        tail = min((better_counts <= better_count).mean(), (better_counts >= better_count).mean())
        assert statistics.run_precedence_test(values, 0.0, 5) == pytest.approx(min(1, 2 * tail))
    with pytest.raises(ValueError, match="reference_size must be odd, got 4"):
        statistics.run_precedence_test(np.zeros(3), 0.0, 4)


def test_holm_correction_is_monotonic_and_preserves_order():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.6, 0.7]).tolist() == [1, 1]


def test_geometric_mean_clamps_values_to_min_error():
    assert statistics.compute_geometric_mean(np.array([0, 100])) == pytest.approx(1e-3)
