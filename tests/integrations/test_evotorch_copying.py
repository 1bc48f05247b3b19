"""Tests of copying and pickling the EvoTorch searcher."""

import copy
import pickle

import pytest
from evotorch import Problem

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere


def limit_first_coordinate(x):
    return x[:, 0] - 0.5


def copy_by_pickling(searcher):
    return pickle.loads(pickle.dumps(searcher))


@pytest.mark.parametrize("constraints", [None, limit_first_coordinate])
@pytest.mark.parametrize("copy_searcher", [copy.deepcopy, copy_by_pickling])
def test_copied_searcher_continues_like_the_original(copy_searcher, constraints):
    problem = Problem(
        "min", compute_shifted_sphere, solution_length=3, bounds=(-5, 5), vectorized=True, seed=0
    )
    original = ts.PSO(problem, popsize=10, iterations=30, constraints=constraints)
    original.run(5)
    duplicate = copy_searcher(original)
    duplicate.run(25)
    original.run(25)
    assert duplicate.population.values.equal(original.population.values)
    assert duplicate.status["best_eval"] == original.status["best_eval"] < 0.3
