"""The parts of the benchmark of Pareto fronts that replace or score pymoo's own code."""

import numpy as np
import pytest

pytest.importorskip("pymoo")

from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.optimize import minimize
from pymoo.problems import get_problem

from experiments.pareto_fronts import cases, peers, quality


def test_lazy_survival_keeps_the_points_that_pymoo_keeps():
    problem = get_problem("wfg4", n_var=12, n_obj=5)
    expected = minimize(problem, SMSEMOA(20), ("n_eval", 100), seed=1)
    actual = minimize(problem, SMSEMOA(20, survival=peers.LazySurvival()), ("n_eval", 100), seed=1)
    np.testing.assert_array_equal(actual.F, expected.F)


def test_score_is_the_hypervolume_or_minus_the_distance_to_the_box():
    assert cases.score_front(np.array([[0.55, 0.55], [9, 0]])) == pytest.approx(0.25)
    assert cases.score_front(np.array([[3.3, 0], [9, 0]])) == pytest.approx(-2)


def test_thinning_keeps_the_largest_contributors():
    values = np.array([[0, 1], [0.3, 0.3], [0.31, 0.29], [1, 0]])
    selected = quality.select_points(values, 3)
    assert sorted(selected.tolist()) == [[0, 1], [0.3, 0.3], [1, 0]]
