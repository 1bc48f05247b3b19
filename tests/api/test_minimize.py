"""Tests of the results, options and stopping criteria of `minimize`."""

import gc
import math
import time
import traceback
import weakref

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere, record_calls
from torchswarm.controllers.registry import TOPOLOGY_NAMES
from torchswarm.swarm.steps.boundaries import BOUNDARY_RULES

BOUNDS = [(-5, 5), (-4, 6), (-3, 3)]


@pytest.fixture(params=["llvm", "eager"])
def backend(request):
    with ts.use_backend(request.param):
        yield request.param


def is_within(points, bounds):
    return ((bounds[:, 0] <= points) & (points <= bounds[:, 1])).all()


@pytest.mark.parametrize("topology", TOPOLOGY_NAMES)
def test_each_topology_finds_the_minimum_within_the_budget(topology):
    objective, batch_sizes = record_calls(compute_shifted_sphere)
    result = ts.minimize(objective, BOUNDS, particles=14, iterations=200, topology=topology)
    assert result.success
    assert result.nit == 200
    assert result.nfev == sum(batch_sizes) == 2800
    assert result.fun == compute_shifted_sphere(result.x) < 1e-8


def test_multiple_runs_add_a_leading_axis():
    result = ts.minimize(
        compute_shifted_sphere,
        BOUNDS,
        runs=4,
        iterations=9,
        particles=5,
        record_positions=True,
        record_leaders=True,
    )
    history = result.history
    assert result.x.shape == (4, 3)
    assert result.fun.shape == (4,)
    assert history.positions.shape == (4, 9, 5, 3)
    assert history.leaders.shape == (4, 9, 5)
    assert history.best.equal(compute_shifted_sphere(history.positions).amin(2).cummin(1).values)
    assert history.evaluations[-1] == 45


def test_nan_is_never_the_best_cost(backend):
    call_count = 0

    def compute_cost(x):
        nonlocal call_count
        call_count += 1
        if call_count <= 3:
            return torch.full((len(x),), math.inf)
        return compute_shifted_sphere(x).where(x[:, 0] >= 0, math.nan)

    result = ts.minimize(compute_cost, BOUNDS, iterations=60)
    assert result.success
    assert result.fun == compute_shifted_sphere(result.x) < 0.1


def test_objective_that_is_always_nan_is_a_failure(backend):
    result = ts.minimize(lambda x: x[:, 0] * math.nan, BOUNDS, iterations=9)
    assert not result.success
    assert result.fun == math.inf
    assert "never finite" in result.message


@pytest.mark.parametrize(
    "x0", [[1, 1, 1], np.array([1.01, 1, 1]), torch.tensor([[0.0, 0, 0], [1, 1, 1.001]])]
)
def test_result_is_never_worse_than_x0(x0, backend):
    result = ts.minimize(compute_shifted_sphere, BOUNDS, x0=x0, iterations=8)
    assert result.fun <= compute_shifted_sphere(torch.as_tensor(x0).double()).min()


@pytest.mark.parametrize("boundary_rule", BOUNDARY_RULES)
@pytest.mark.parametrize("inertia", [0.7, 3.0])
def test_every_position_is_within_bounds_that_include_a_fixed_variable(boundary_rule, inertia):
    bounds = torch.tensor([(0.001, 0.5), (5, 30), (0.25, 0.25), (0.7, 1.1)], dtype=torch.float64)
    result = ts.minimize(
        lambda x: x[:, 0] - x[:, 1] + x[:, 3].sin(),
        bounds,
        iterations=2000,
        record_positions=True,
        walls=boundary_rule,
        inertia=inertia,
        speed_limit=None,
        dtype=torch.float32,
    )
    assert is_within(result.history.positions.double(), bounds)


@given(
    lows_and_widths=st.lists(st.tuples(st.floats(-1e9, 1e9), st.floats(0, 1e9)), min_size=1, max_size=20),
    seed=st.integers(0, 2**64 - 1),
)
def test_result_is_consistent_for_any_bounds_and_seed(lows_and_widths, seed):
    bounds = torch.tensor([(low, low + width) for low, width in lows_and_widths], dtype=torch.float64)
    result = ts.minimize(ts.functions.sphere, bounds, particles=6, iterations=20, seed=seed)
    assert is_within(result.x, bounds)
    assert result.fun == ts.functions.sphere(result.x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": [(0, 1), (3, 2)]}, r"bounds\[1\] = \(3.0, 2.0\) has low above high"),
        ({"bounds": [(0, math.nan)]}, r"bounds\[0\] = \(0.0, nan\) contains NaN"),
        ({"bounds": [(0, math.inf)]}, r"bounds\[0\] = \(0.0, inf\)"),
        ({"bounds": [(0, None)]}, r"bounds\[0\].*not finite"),
        ({"bounds": [(0, 1e35)], "dtype": torch.float32}, "too large for torch.float32"),
        ({"bounds": ([0, 0, 0], [1, 1, 1])}, r"zip\(lows, highs\)"),
        ({"bounds": [(0.2, 0.8)], "integers": [0]}, "holds no integer"),
        ({"x0": [0, 7, 0]}, r"x0\[1\] = 7.0 is outside"),
        ({"x0": [0, 0]}, r"x0 has shape \[2\]"),
        ({"x0": [0.5, 0, 0], "integers": [0]}, "not an integer"),
        ({"integers": [3]}, r"integers=\[3\]"),
        ({"integers": [1, 0, 1]}, "True and False"),
        ({"particles": 0}, "particles=0"),
        ({"iterations": 2.5}, "iterations=2.5"),
        ({"max_evaluations": 39, "particles": 40}, "max_evaluations=39"),
        ({"seed": -1}, "seed=-1"),
        ({"topology": "star"}, "topology='star'"),
        ({"topology": [[1], [5]], "particles": 2}, "particle 5"),
        ({"topology": [[1], [0]]}, "particles=40"),
        ({"topology": "learned", "inertia": 0.5}, "inertia can't be set"),
        ({"inertia": math.nan}, "inertia=nan"),
        ({"constriction": True, "social": 1}, r"cognitive \+ social > 4"),
        ({"walls": "soft"}, "walls='soft'"),
        ({"dtype": torch.int64}, "dtype=torch.int64"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"device": "cuda:99"}, "device=cuda:99"),
    ],
)
def test_error_names_the_invalid_argument(options, message):
    arguments = {"bounds": BOUNDS} | options
    with pytest.raises(ValueError, match=message):
        ts.minimize(compute_shifted_sphere, **arguments)


@pytest.mark.parametrize("bounds", [np.array(BOUNDS), scipy.optimize.Bounds(*np.array(BOUNDS).T)])
def test_every_type_of_bounds_gives_the_same_result(bounds):
    expected = ts.minimize(compute_shifted_sphere, BOUNDS, iterations=15)
    torch.testing.assert_close(ts.minimize(compute_shifted_sphere, bounds, iterations=15).x, expected.x)


def test_objective_with_trainable_weights_retains_no_autograd_graph():
    layer = torch.nn.Linear(500, 1, dtype=torch.float64)
    activation_references = []

    def compute_cost(x):
        activations = layer(x)
        activation_references.append(weakref.ref(activations))
        return activations**2

    swarm = ts.Swarm([(-1, 1)] * 500, particles=200, iterations=100)

    def get_state_tensors():
        return swarm.engine.create_snapshot()["state"].values()

    def get_state_layout():
        return [(tensor.data_ptr(), tensor.shape) for tensor in get_state_tensors()]

    initial_layout = get_state_layout()
    swarm.run(compute_cost)
    gc.collect()
    assert all(reference() is None for reference in activation_references)
    assert get_state_layout() == initial_layout
    assert not any(tensor.requires_grad for tensor in get_state_tensors())


@pytest.mark.parametrize("exception_type", [RuntimeError, KeyboardInterrupt])
def test_exception_carries_a_swarm_that_resumes_exactly(exception_type):
    call_count = 0

    def raise_on_eleventh_call(x):
        nonlocal call_count
        call_count += 1
        if call_count == 11:
            raise exception_type
        return compute_shifted_sphere(x)

    with pytest.raises(exception_type) as exc_info:
        ts.minimize(raise_on_eleventh_call, BOUNDS, iterations=30)
    swarm = exc_info.value.swarm
    assert swarm.result.nit == 10
    assert swarm.result.fun == compute_shifted_sphere(swarm.result.x)
    expected = ts.minimize(compute_shifted_sphere, BOUNDS, iterations=30)
    assert swarm.run(raise_on_eleventh_call).x.equal(expected.x)


def test_patience_counts_iterations_without_improvement(backend):
    costs = iter([9] * 6 + [1] * 99)
    result = ts.minimize(lambda x: torch.full((len(x),), next(costs)), BOUNDS, patience=20)
    assert result.success
    assert result.fun == 1
    assert result.nit == 27
    assert "patience" in result.message


def test_patience_ignores_improvements_below_tolerance():
    assert ts.minimize(compute_shifted_sphere, BOUNDS, patience=5, tolerance=1e9).nit == 6


def test_target_stops_fused_and_unfused_objectives_at_the_same_iteration():
    fused = ts.minimize(ts.functions.sphere, BOUNDS, target=1e-3)
    unfused = ts.minimize(lambda x: ts.functions.sphere(x), BOUNDS, target=1e-3)
    assert fused.fun == unfused.fun <= 1e-3
    assert fused.nit == unfused.nit < 200
    assert "target" in fused.message


def test_max_evaluations_is_rounded_down_to_whole_iterations_if_particles_is_given():
    assert ts.minimize(compute_shifted_sphere, BOUNDS, particles=40, max_evaluations=130).nfev == 120


def test_max_time_stops_the_search():
    def compute_cost_slowly(x):
        time.sleep(0.02)
        return compute_shifted_sphere(x)

    result = ts.minimize(compute_cost_slowly, BOUNDS, max_time=0.01)
    assert result.nit == 1
    assert "time limit" in result.message


def test_callback_stops_the_search():
    result = ts.minimize(compute_shifted_sphere, BOUNDS, callback=lambda current: current.nit == 7)
    assert result.nit == 7
    assert "callback" in result.message


def test_each_run_stops_independently():
    batch = ts.minimize(ts.functions.sphere, BOUNDS, runs=4, target=1e-3, history=True)
    single_run = ts.minimize(ts.functions.sphere, BOUNDS, first_run=2, target=1e-3)
    assert batch.fun[2] == single_run.fun
    assert batch.evaluations[2] == single_run.nfev
    assert batch.history.best[:, -1].equal(batch.fun)
    assert len(batch.evaluations.unique()) > 1


def test_integer_variable_takes_every_integer_within_its_bounds(backend):
    result = ts.minimize(
        lambda x: ((x - 2.6) ** 2).sum(1),
        [(-0.5, 9.9), (0, 9)],
        integers=[0],
        iterations=99,
        record_positions=True,
    )
    assert result.x.tolist() == [3, pytest.approx(2.6, abs=1e-2)]
    assert set(result.history.positions[..., 0].unique().tolist()) == set(range(10))


def test_maximize_applies_to_the_target_and_the_history(backend):
    result = ts.minimize(lambda x: 5 - x[:, 0] ** 2, [(-3, 3)], maximize=True, target=4.9999, history=True)
    assert 4.9999 <= result.fun == result.history.best.max() <= 5
    assert result.nit < 100


def test_seed_zero_is_reproducible():
    def find_minimum(seed):
        return ts.minimize(compute_shifted_sphere, BOUNDS, iterations=5, seed=seed).x

    assert find_minimum(0).equal(find_minimum(0))
    assert not find_minimum(0).equal(find_minimum(1))


def test_equivalent_coefficient_schedules_give_the_same_result():
    def find_minimum(**options):
        return ts.minimize(ts.functions.rastrigin, BOUNDS, iterations=12, topology="local", **options).x

    with_linear_inertia = find_minimum(inertia=(0.9, 0.4))
    torch.testing.assert_close(
        with_linear_inertia, find_minimum(inertia=lambda progress: 0.9 - 0.5 * progress)
    )
    assert not with_linear_inertia.equal(find_minimum(inertia=0.9))
    assert find_minimum(social=(1.2, 1.2)).equal(find_minimum(social=1.2))
    assert find_minimum(constriction=True).equal(find_minimum())


def test_draws_per_particle_move_along_the_line_to_the_leader():
    result = ts.minimize(
        compute_shifted_sphere,
        BOUNDS,
        iterations=2,
        topology="global",
        draws="particle",
        social=1,
        speed_limit=None,
        record_positions=True,
    )
    initial_positions, next_positions = result.history.positions
    leader = initial_positions[compute_shifted_sphere(initial_positions).argmin()]
    displacements = next_positions - initial_positions
    assert displacements.abs().max() > 1e-12
    assert torch.linalg.cross(displacements, leader - initial_positions).abs().max() < 1e-12


def test_speed_limit_is_a_fraction_of_each_variables_range():
    result = ts.minimize(
        compute_shifted_sphere,
        BOUNDS,
        iterations=30,
        topology="local",
        speed_limit=0.01,
        record_positions=True,
    )
    max_speeds = result.history.positions.diff(dim=0).abs().amax((0, 1))
    assert max_speeds.tolist() == pytest.approx([0.1, 0.1, 0.06])


def test_progress_bar_counts_iterations(capsys):
    ts.minimize(compute_shifted_sphere, BOUNDS, iterations=30, topology="local", progress=True)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"constraints": lambda x: x[:, 0]}, {"integers": [0]}])
def test_objective_is_at_most_six_frames_below_minimize(options):
    depths = []

    def compute_cost(x):
        function_names = [frame.name for frame in traceback.extract_stack()]
        depths.append(len(function_names) - 1 - function_names.index("minimize"))
        return compute_shifted_sphere(x)

    ts.minimize(compute_cost, BOUNDS, iterations=3, **options)
    assert max(depths) <= 6
