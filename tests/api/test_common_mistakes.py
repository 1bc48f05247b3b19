"""Idioms of pyswarms, SciPy, NumPy and torch that could silently give a wrong result."""

import copy
import re

import numpy as np
import pytest
import scipy.optimize
import torch

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere

BOUNDS = [(-5, 5)] * 3


def parse_bounds(bounds):
    return ts.Swarm(bounds).space.domain.bounds.tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        (np.array([0, 1]), np.array([5, 9])),
        [np.array([0, 1]), np.array([5, 9])],
        [torch.tensor([0, 1]), torch.tensor([5, 9])],
        ([0, 0], [5, 9]),
        ([0, 1], [5, 9]),
        [[0, 0], [5, 9]],
        ((0, 0), (5, 9)),
        [(-5, -5), (5, 5)],
    ],
)
def test_ambiguous_2d_bounds_are_rejected_with_both_interpretations(bounds):
    with pytest.raises(ValueError, match=r"zip\(lows, highs\)") as exc_info:
        ts.Swarm(bounds)
    suggestions = re.search(r"first pass (.*), and for the second (.*), which", str(exc_info.value))
    rows = [list(row) for row in bounds]
    assert parse_bounds(eval(suggestions[1])) == rows
    assert parse_bounds(eval(suggestions[2])) == np.transpose(rows).tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 1), (5, 9)],
        [(0, 0), (5, 9)],
        [(-5, 5)] * 2,
        ([-5, 5], [-5, 5]),
        ([0, 9], [1, 5]),
        ((0, 1), (5, 9)),
        [[0, 1], [5, 9]],
        np.array([[0, 0], [5, 9]]),
    ],
)
def test_unambiguous_2d_bounds_are_read_as_pairs(bounds):
    assert parse_bounds(bounds) == [list(pair) for pair in bounds]


def test_square_batch_check_detects_rosen_and_changes_no_result():
    bounds = [(-2, 2)] * 40
    with pytest.raises(ValueError, match="vectorized=False"):
        ts.minimize(scipy.optimize.rosen, bounds, numpy=True)
    checked = ts.minimize(compute_shifted_sphere, bounds, iterations=3, vectorized=None)
    unchecked = ts.minimize(compute_shifted_sphere, bounds, iterations=3, vectorized=True)
    assert checked.x.equal(unchecked.x)


@pytest.mark.parametrize("objective", [lambda x: x.max(axis=1), lambda x: x[:, ::-1].sum(axis=1)])
def test_error_for_numpy_code_that_fails_on_a_tensor_suggests_numpy_true(objective):
    with pytest.raises(ValueError, match="numpy=True"):
        ts.minimize(objective, BOUNDS)
    assert ts.minimize(objective, BOUNDS, iterations=2, numpy=True).success


def test_masked_cost_is_never_the_best():
    result = ts.minimize(lambda x: np.ma.sqrt(x[:, 0]), BOUNDS, iterations=5, numpy=True)
    assert result.x[0] >= 0


def test_minimizing_swarm_rejects_a_policy_task():
    task = ts.PolicyTask("CartPole-v1")
    with pytest.raises(ValueError, match="maximize=True"):
        ts.Swarm([(-1, 1)] * task.dim).run(task)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_swarm_created_in_inference_mode_continues_outside_it(backend):
    options = {"iterations": 3, "history": True}
    with ts.use_backend(backend):
        expected = ts.Swarm(BOUNDS, **options).run(compute_shifted_sphere, 8)
        with torch.inference_mode():
            original = ts.Swarm(BOUNDS, **options)
            original.run(compute_shifted_sphere, 5)
            duplicate = copy.deepcopy(original)
        for swarm in (original, duplicate):
            assert swarm.run(compute_shifted_sphere, 3).x.equal(expected.x)


def test_history_ends_at_the_target_even_if_tell_continues():
    swarm = ts.Swarm(BOUNDS, target=1e9, record_positions=True)
    for _ in range(3):
        swarm.tell(compute_shifted_sphere(swarm.ask()))
    history = swarm.result.history
    assert len(history.positions) == len(history.best) == 1


def test_simulator_with_array_bounds_and_in_place_updates_compiles_correctly():
    def step(state, action):
        position = state[0]
        alias = position
        position += action[0]
        return (position,), position - alias + position, False

    simulator = ts.Simulator("drift", step=step, start=np.zeros((1, 2)), actions=np.array([[-1, 1]]), steps=4)
    task = ts.PolicyTask(simulator, hidden=())
    weights = torch.ones(task.dim)
    compiled_return = task(weights)
    with ts.use_backend("eager"):
        torch.testing.assert_close(compiled_return, task(weights))
