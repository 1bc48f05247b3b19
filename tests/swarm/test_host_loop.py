"""The host loop gives the results of the general loop, which a callback selects."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.api import run_loop
from torchswarm.compiler.ir import records

BOUNDS = [(-5, 5)] * 3
VARIABLES = {"rate": ts.Real(1e-3, 10, log=True), "depth": ts.Integer(-9, 9), "size": ts.Choice([4, 1, 2])}
# Each maps float costs to a form in which an objective may return them.
ARRAY_RESULTS = {
    "unchanged": lambda costs: costs,
    "list": lambda costs: costs.tolist(),
    "column": lambda costs: costs[..., None],
    "tensor": torch.as_tensor,
    "float32": lambda costs: torch.as_tensor(costs).float(),
    "with gradient": lambda costs: torch.as_tensor(costs).requires_grad_(),
    "masked": lambda costs: np.ma.masked_greater(np.asarray(costs), 30),
}


def compute_costs(x):
    if isinstance(x, dict):
        return (x["rate"] - 0.1) ** 2 + (x["depth"] - 3) ** 2 + x["size"]
    return ((x - 1) ** 2).sum(-1) + (x[..., 0] * 7) % 1


def run_search(objective, bounds, callback=None, *, vectorized=True, numpy=False, **options):
    """Returns the swarm after its search, and the text of every argument that `objective` received."""
    arguments = []

    def record_call(x):
        columns = x.values() if isinstance(x, dict) else [x]
        arguments.append(repr([(type(column), np.asarray(column).tolist()) for column in columns]))
        return objective(x)

    swarm = ts.Swarm(bounds, **options)
    swarm.run(record_call, vectorized=vectorized, numpy=numpy, callback=callback)
    return swarm, arguments


def assert_equal_swarms(actual, expected):
    assert actual.nit == expected.nit
    assert actual.engine.has_pending_positions == expected.engine.has_pending_positions
    expected_tensors = records.get_leaves(expected.engine.state)
    for name, tensor in records.get_leaves(actual.engine.state).items():
        torch.testing.assert_close(tensor, expected_tensors[name], rtol=0, atol=0, equal_nan=True, msg=name)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    bounds=st.sampled_from([BOUNDS, VARIABLES]),
    vectorized=st.booleans(),
    numpy=st.booleans(),
    max_evaluations=st.integers(601, 640),
    options=st.sampled_from([{}, {"target": 2.0}, {"runs": 2, "patience": 9}, {"maximize": True}]),
)
def test_host_loop_equals_general_loop(bounds, options, **arguments):
    swarm, calls = run_search(compute_costs, bounds, **options, **arguments)
    expected_swarm, expected_calls = run_search(
        compute_costs, bounds, lambda _: False, **options, **arguments
    )
    assert calls == expected_calls
    assert_equal_swarms(swarm, expected_swarm)


@pytest.mark.parametrize("result_name", ARRAY_RESULTS)
@pytest.mark.parametrize("numpy", [True, False])
def test_every_form_of_result_is_converted(result_name, numpy):
    def compute_result(x):
        return ARRAY_RESULTS[result_name](compute_costs(x))

    swarm, _ = run_search(compute_result, BOUNDS, numpy=numpy, max_evaluations=90)
    expected_swarm, _ = run_search(compute_result, BOUNDS, lambda _: False, numpy=numpy, max_evaluations=90)
    assert_equal_swarms(swarm, expected_swarm)


@pytest.mark.parametrize(
    ("vectorized", "numpy", "invalid_result", "message"),
    [
        (True, True, np.zeros(1), "must have shape"),
        (True, False, torch.zeros(1, dtype=torch.float64), "must have shape"),
        (True, True, np.zeros(6, complex), "must be real"),
        (False, True, None, "must be real numbers"),
        (False, True, "1.5", "must be real numbers"),
    ],
)
def test_invalid_result_of_a_later_call_is_rejected(vectorized, numpy, invalid_result, message):
    call_numbers = itertools.count()

    def compute_result(x):
        return invalid_result if next(call_numbers) == 20 else compute_costs(x)

    with pytest.raises((TypeError, ValueError), match=message):
        ts.minimize(compute_result, BOUNDS, particles=6, iterations=30, vectorized=vectorized, numpy=numpy)


@pytest.mark.parametrize("failing_call", [1, 2, 3, 4, 17])
def test_search_continues_exactly_after_an_interrupt(failing_call):
    call_numbers = itertools.count()

    def interrupt_once(x):
        if next(call_numbers) == failing_call:
            raise KeyboardInterrupt
        return compute_costs(x)

    swarm = ts.Swarm(BOUNDS, max_evaluations=200)
    with pytest.raises(KeyboardInterrupt):
        swarm.run(interrupt_once, vectorized=True)
    assert swarm.nit == failing_call
    swarm.run(interrupt_once, vectorized=True)
    assert_equal_swarms(swarm, run_search(compute_costs, BOUNDS, max_evaluations=200)[0])


def test_default_search_runs_in_one_call_of_the_host_loop(monkeypatch):
    iteration_ranges = []
    run_host_loop = run_loop.run_host_loop

    def record_range(engine, *arguments):
        start = engine.iteration
        run_host_loop(engine, *arguments)
        iteration_ranges.append((start, engine.iteration))

    monkeypatch.setattr(run_loop, "run_host_loop", record_range)
    ts.minimize(compute_costs, BOUNDS, particles=6, iterations=500, target=-1)
    assert iteration_ranges == [(1, 500)]
