import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from torchswarm.analysis.interaction import (
    build_network,
    compute_diversity,
    compute_diversity_curve,
    get_paper_windows,
)


def compute_reference_diversity(leaders):
    """Count the components at every threshold. Weights are integers, so the area is exact."""
    window_length, particle_count = leaders.shape
    counts = np.zeros((particle_count, particle_count))
    for row in leaders:
        for follower, leader in enumerate(row):
            counts[follower, leader] += follower != leader
    components = [
        connected_components(counts + counts.T > threshold)[0] for threshold in range(2 * window_length)
    ]
    return 1 - np.mean(components) / particle_count


def test_network_counts_leader_links_without_self_loops():
    assert build_network(np.array([[1, 1, 1], [2, 1, 1]])).tolist() == [[0, 1, 1], [0, 0, 0], [0, 2, 0]]


def test_windows_match_the_paper_and_scale_with_iteration_count():
    assert get_paper_windows(1000) == [(0, 100), (100, 200), (200, 300), (300, 1000)]
    assert get_paper_windows(5) == [(0, 1), (1, 5)]
    assert get_paper_windows(1) == [(0, 1)]


@pytest.mark.parametrize(
    ("leaders", "expected"), [([0, 1, 2, 3], 0), ([0, 0, 0, 0], 3 / 8), ([1, 0, 3, 2], 1 / 2)]
)
def test_diversity_of_empty_star_and_paired_networks(leaders, expected):
    assert compute_diversity(build_network(np.array([leaders] * 3)), 3) == expected


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 7), st.integers(1, 6), st.integers(0, 1000))
def test_spanning_tree_gives_the_area_under_the_component_count(window_length, particle_count, seed):
    leaders = np.random.default_rng(seed).integers(particle_count, size=(window_length, particle_count))
    assert compute_diversity(build_network(leaders), window_length) == pytest.approx(
        compute_reference_diversity(leaders)
    )


def test_diversity_curve_averages_trailing_windows_and_trials():
    leaders = np.random.default_rng(0).integers(5, size=(2, 103, 5), dtype=np.int8)
    iterations, values = compute_diversity_curve(leaders)
    assert iterations.tolist() == [*range(3, 103, 3), 103]
    for index, starts in ((0, [0]), (9, [27, 24, 15]), (-1, [102, 99, 90])):
        expected = [
            compute_reference_diversity(trial_leaders[start : iterations[index]])
            for trial_leaders in leaders
            for start in starts
        ]
        assert values[index] == pytest.approx(np.mean(expected))


def test_chunked_trials_have_equal_weight():
    leaders = np.random.default_rng(0).integers(20, size=(15, 50, 20))
    single_trial_curves = [compute_diversity_curve(trial_leaders[None])[1] for trial_leaders in leaders]
    np.testing.assert_allclose(compute_diversity_curve(leaders)[1], np.mean(single_trial_curves, axis=0))


@pytest.mark.parametrize("leaders", [np.zeros((4, 3), int), np.zeros((1, 0, 3), int), np.full((1, 2, 3), 3)])
def test_invalid_leaders_raise_value_error(leaders):
    with pytest.raises(ValueError, match="leaders must be"):
        compute_diversity_curve(leaders)
