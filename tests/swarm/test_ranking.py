"""The order of scores."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchswarm.swarm.ranking import Score

VIOLATIONS = st.sampled_from([0.0, 1, math.inf])
COSTS = st.sampled_from([-math.inf, 0.0, 2, math.inf])


@given(st.lists(st.tuples(VIOLATIONS, COSTS), min_size=1))
def test_points_rank_by_violation_then_cost_then_index(pairs):
    for entries in (pairs, pairs * 300):  # `ranks` compares a short list pairwise, and sorts a long one
        score = Score(*torch.tensor(entries).T)
        expected_order = sorted(range(len(entries)), key=entries.__getitem__)
        assert score.argmin() == expected_order[0]
        assert score.ranks().argsort().tolist() == expected_order
