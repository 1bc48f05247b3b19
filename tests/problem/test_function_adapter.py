"""Tests of the arguments that users' functions receive, and of the handling of their results and errors."""

from collections import Counter

import numpy as np
import pytest
import scipy.optimize
import torch

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere, record_calls

BOUNDS = [(-5, 5)] * 3
SQUARE_BATCH_BOUNDS = [(-5, 5)] * 40  # as many dimensions as the default number of particles
WEIGHTS = torch.linspace(1, 2, 40, dtype=torch.float64)

for_objective_and_constraint = pytest.mark.parametrize("parameter_name", ["f", "constraints"])


def compute_cost_and_modify_input(x):
    cost = compute_shifted_sphere(x)
    x += 100
    return cost


def compute_cost_after_sorting(x):
    """`sort` works in place on an array, but returns a copy of a tensor."""
    x.sort()
    return x[..., 0] ** 2 + (x[..., -1] - 3) ** 2


def define_without_torch(source):
    """Returns the lambda `source`, as if a module that does not import torch had defined it."""
    return eval(source, {})


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        (lambda x: compute_shifted_sphere(x)[:, None], {}),
        (lambda x: compute_shifted_sphere(x).numpy(), {}),
        (lambda x: compute_shifted_sphere(x).tolist(), {}),
        (lambda x: list(compute_shifted_sphere(x)), {}),
        (lambda x: np.sum((x - 1) ** 2, axis=1), {}),
        (lambda x: compute_shifted_sphere(x.copy()), {"numpy": True}),
        (lambda x: sum((float(value) - 1) ** 2 for value in x), {"vectorized": False}),
        (lambda x: np.sum((x - 1) ** 2), {"vectorized": False}),
        (compute_shifted_sphere, {"vectorized": False}),
        (compute_cost_and_modify_input, {}),
    ],
)
def test_every_calling_convention_gives_the_same_result(objective, options):
    expected = ts.minimize(compute_shifted_sphere, BOUNDS, iterations=15)
    torch.testing.assert_close(ts.minimize(objective, BOUNDS, iterations=15, **options).x, expected.x)


@pytest.mark.parametrize(
    ("objective", "shape_pattern"), [(lambda x: x.sum(), r"\[\]"), (lambda x: x, r"\[40, 3\]")]
)
def test_error_for_a_wrong_shape_suggests_vectorized_false(objective, shape_pattern):
    with pytest.raises(ValueError, match=rf"\[40\].*{shape_pattern}.*vectorized=False"):
        ts.minimize(objective, BOUNDS, particles=40)


@for_objective_and_constraint
@pytest.mark.parametrize(
    ("function", "numpy"),
    [
        (lambda x: sum(x) + 1, None),
        (lambda x: sum(x) + 1, False),
        (lambda x: sum(x) + 1, True),
        (lambda x: x[0] + compute_shifted_sphere(x), None),
        (lambda x: x.sum(0), None),
        (lambda x: WEIGHTS @ x, None),
        (lambda x: (x * (WEIGHTS.diag() @ x)).sum(-1), None),
        (scipy.optimize.rosen, True),
    ],
)
def test_function_of_one_point_is_detected_on_a_square_batch(parameter_name, function, numpy):
    arguments = {"f": compute_shifted_sphere, "bounds": SQUARE_BATCH_BOUNDS, "numpy": numpy, "iterations": 2}
    arguments[parameter_name] = function
    with pytest.raises((ValueError, RuntimeError), match="vectorized=False"):
        ts.minimize(**arguments)
    assert ts.minimize(**arguments, vectorized=False).nit == 2


@pytest.mark.parametrize("particle_axis_size", [10, -1])
@pytest.mark.parametrize("numpy", [None, True])
def test_vectorized_objective_receives_every_run_in_order_after_some_stop(particle_axis_size, numpy):
    centers = torch.arange(4.0).view(4, 1, 1)
    batches = []

    def compute_cost(x):
        points = torch.as_tensor(x)
        costs = ((points.view(4, particle_axis_size, 40) - centers) ** 2).sum(-1)
        batches.append(points.clone())
        return costs.flatten()

    result = ts.minimize(
        compute_cost,
        SQUARE_BATCH_BOUNDS,
        runs=4,
        particles=10,
        iterations=1000,
        target=60,
        numpy=numpy,
        record_positions=True,
    )
    assert len(result.evaluations.unique()) > 1
    assert torch.cat(batches).equal(result.history.positions.transpose(0, 1).reshape(-1, 40))
    assert result.fun.equal(((result.x - centers[:, 0]) ** 2).sum(-1))


@pytest.mark.parametrize(
    ("function", "numpy", "expected_batch_sizes"),
    [
        (compute_shifted_sphere, None, [40, 40]),
        (lambda x: x[:, 0] * x[..., 1], None, [40, 40]),
        (lambda x: x @ WEIGHTS, None, [40, 0, 40]),
        (lambda x: [float(compute_shifted_sphere(point)) for point in x], None, [40, 0, 40]),
        (
            lambda x: compute_shifted_sphere(x) + np.random.default_rng(0).random(x.shape[:-1]),
            True,
            [40, 0, 40],
        ),
    ],
)
def test_square_batch_check_costs_no_evaluation(function, numpy, expected_batch_sizes):
    objective, batch_sizes = record_calls(function)
    result = ts.minimize(objective, SQUARE_BATCH_BOUNDS, iterations=2, numpy=numpy)
    assert batch_sizes == expected_batch_sizes
    assert result.nfev == 80


@for_objective_and_constraint
@pytest.mark.parametrize(
    ("function", "vectorized"),
    [
        (lambda x: x.std(axis=1), None),
        (lambda x: abs(-x + 1).var(axis=-1) ** 2 / 3, True),
        (compute_cost_after_sorting, None),
        (compute_cost_after_sorting, False),
        (define_without_torch("lambda x: x.std()"), False),
        (define_without_torch("lambda x: x.var(1)"), None),
        (define_without_torch("lambda x: x.repeat(2)[1]"), False),
    ],
)
def test_numpy_code_with_another_meaning_on_a_tensor_is_rejected(parameter_name, function, vectorized):
    arguments = {"f": compute_shifted_sphere, "bounds": BOUNDS, "vectorized": vectorized, "iterations": 2}
    arguments[parameter_name] = function
    with pytest.raises(ValueError, match="numpy=True"):
        ts.minimize(**arguments)
    assert ts.minimize(**arguments, numpy=True).nit == 2
    assert ts.minimize(**arguments, numpy=False).nit == 2


@pytest.mark.parametrize(
    "objective", [lambda x: x.std(1), lambda x: (-abs(x) / 2 % 3 * (x > 0)).var(1) ** 2 + x.sum(1)]
)
def test_ambiguous_method_is_rejected_even_in_a_module_that_imports_torch(objective):
    with pytest.raises(ValueError, match="numpy=True"):
        ts.minimize(objective, BOUNDS)


@pytest.mark.parametrize(
    "objective", [lambda x: x.exp().std(1), lambda x: x.std(dim=1), ts.fuse(lambda x: x.std(1))]
)
def test_unambiguous_torch_code_needs_no_numpy_option(objective):
    with ts.use_backend("eager"):
        assert ts.minimize(objective, BOUNDS, iterations=2, topology="global").success


@pytest.mark.parametrize(
    "objective",
    [lambda x: np.std(x, axis=1), lambda x: np.median(x, axis=1), lambda x: np.sort(x)[:, 1] ** 2],
)
def test_numpy_functions_keep_their_numpy_semantics(objective):
    result = ts.minimize(objective, BOUNDS, iterations=3)
    assert result.fun == objective(result.x.numpy()[None])[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(dim=1),
        lambda x: x.tanh().var(-1),
        lambda x: torch.std(x, axis=1),
        lambda x: torch.sin(x).std(axis=1),
        lambda x: x.sum(axis=1),
        lambda x: x.sort().values[:, 0],
        lambda x: x.gather(1, x.sort(1)[1])[:, 1],
        lambda x: x.median(1).values,
        lambda x: x.repeat(1, 2).sum(dim=1),
    ],
)
def test_torch_code_is_called_once_per_iteration_with_a_tensor(function):
    objective, argument_types = record_calls(function, describe=type)
    result = ts.minimize(objective, BOUNDS, iterations=3)
    assert argument_types == [torch.Tensor] * 3
    assert result.fun == pytest.approx(function(result.x[None]).item())


def test_functions_of_one_point_are_not_called_for_stopped_runs():
    call_counts = Counter()

    def count_calls(name, function):
        def call_and_count(point):
            call_counts[name] += 1
            return function(point)

        return call_and_count

    constraints = [
        count_calls("constraint", lambda x: x[0] - 4),
        scipy.optimize.NonlinearConstraint(count_calls("scipy_constraint", sum), -9, 9),
    ]
    options = {"particles": 6, "patience": 4, "tolerance": 1e-2, "constraints": constraints}
    options |= {"vectorized": False, "numpy": True}
    result = ts.minimize(count_calls("objective", compute_shifted_sphere), BOUNDS, runs=5, **options)

    evaluation_count = int(result.evaluations.sum())
    assert call_counts == dict.fromkeys(["objective", "constraint", "scipy_constraint"], evaluation_count)
    assert evaluation_count < 5 * result.nfev
    assert result.x[3].equal(ts.minimize(compute_shifted_sphere, BOUNDS, first_run=3, **options).x)


def test_policy_task_is_not_called_for_stopped_runs():
    batch_sizes = []

    class RecordingTask(ts.PolicyTask):
        def __call__(self, weights):
            batch_sizes.append(len(weights))
            return super().__call__(weights)

    task = RecordingTask("pendulum_swingup", steps=20)
    result = ts.minimize(task, [(-1, 1)] * task.dim, runs=5, particles=4, patience=2, iterations=50)
    assert sum(batch_sizes) == result.evaluations.sum() < 5 * result.nfev


@for_objective_and_constraint
@pytest.mark.parametrize(("vectorized", "successful_call_count"), [(True, 2), (False, 100)])
def test_stop_iteration_propagates_to_the_caller(parameter_name, vectorized, successful_call_count):
    offsets = iter(range(successful_call_count))
    arguments = {"f": compute_shifted_sphere, "bounds": BOUNDS, "vectorized": vectorized, "particles": 40}
    arguments[parameter_name] = lambda x: compute_shifted_sphere(x) + next(offsets)
    with pytest.raises(StopIteration) as exc_info:
        ts.minimize(**arguments)
    assert exc_info.value.swarm.nit == 2


@pytest.mark.parametrize("to_scalar", [float, torch.as_tensor])
@pytest.mark.parametrize(
    ("invalid_cost", "pattern"), [(None, "None"), ("n/a", "'n/a'"), ([1, 2], r"\[1, 2\]")]
)
def test_error_names_the_index_of_an_invalid_cost(to_scalar, invalid_cost, pattern):
    costs = [to_scalar(1.0)] * 40
    costs[30] = invalid_cost
    remaining_costs = iter(costs)
    with pytest.raises(TypeError, match=f"index 30 is {pattern}"):
        ts.minimize(lambda x: next(remaining_costs), BOUNDS, particles=40, vectorized=False)

    swarm = ts.Swarm(BOUNDS, particles=40)
    swarm.ask()
    with pytest.raises(TypeError, match=f"index 30 is {pattern}"):
        swarm.tell(costs)


@pytest.mark.parametrize("vectorized", [None, False])
def test_two_costs_per_point_are_rejected_as_multiple_objectives(vectorized):
    with pytest.raises(ValueError, match=r"\[40, 2\]; there is one objective") as exc_info:
        ts.minimize(lambda x: x[..., :2], BOUNDS, particles=40, vectorized=vectorized)
    assert "vectorized" not in str(exc_info.value)
