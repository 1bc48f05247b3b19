"""A search without a budget stops when it has converged, and every run reports its status."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts

BOUNDS = [(-5, 5)] * 5
SHIFT = 1.3


def compute_sphere(x):
    return (x - SHIFT).square().sum(-1)


def compute_rastrigin(x):
    z = x - SHIFT
    return (z.square() + 10 - 10 * torch.cos(2 * math.pi * z)).sum(-1)


def compute_rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def make_noisy_sphere():
    generator = torch.Generator().manual_seed(0)
    return lambda x: compute_sphere(x) + 0.75 + torch.randn(len(x), generator=generator, dtype=x.dtype)


def run_ask_tell(swarm, f, iterations=math.inf):
    while not swarm.done and swarm.nit < iterations:
        swarm.tell(f(swarm.ask()))
    return swarm.result


def test_sphere_converges_in_half_of_scipys_evaluations():
    batch_sizes = []

    def count_points(x):
        batch_sizes.append(len(x))
        return compute_sphere(x)

    result = ts.minimize(count_points, BOUNDS)

    assert result.status is ts.Status.CONVERGED
    assert result.converged is True
    assert result.message.startswith("Converged")
    assert result.fun < 1e-12
    assert sum(batch_sizes) == result.nfev < 1743 / 2


@settings(max_examples=12, deadline=None, derandomize=True)
@given(log_scale=st.integers(-12, 9), offset=st.floats(-100, 100), seed=st.integers(0, 1000))
def test_convergence_does_not_depend_on_the_scale_of_the_costs(log_scale, offset, seed):
    result = ts.minimize(lambda x: 10.0**log_scale * (compute_sphere(x) + offset), BOUNDS, seed=seed)

    assert result.converged
    assert (result.x - SHIFT).abs().max() < 1e-3


def test_multimodal_function_is_searched_until_restarts_find_the_global_minimum():
    result = ts.minimize(compute_rastrigin, BOUNDS, runs=8)

    assert result.converged.all()
    assert (result.fun < 1e-8).all()
    assert "Of 8 runs: 8 converged." in result.message
    assert len(result.evaluations.unique()) > 1


def test_initial_point_near_a_narrow_minimum_is_refined_before_convergence_is_claimed():
    def compute_needle(x):
        return torch.minimum(1 + x.square().sum(1), 1e6 * compute_sphere(x))

    result = ts.minimize(compute_needle, BOUNDS, x0=[SHIFT + 1e-4] * 5)

    assert result.converged
    assert result.fun < 1e-8


def test_integer_search_converges_at_the_nearest_grid_point():
    result = ts.minimize(compute_sphere, BOUNDS, integers=range(5))

    assert result.converged
    assert result.x.tolist() == [1] * 5
    assert result.nfev < 5000


def test_run_does_not_depend_on_its_batch_or_on_the_interface():
    batch = ts.minimize(compute_rastrigin, BOUNDS, runs=3)

    alone = run_ask_tell(ts.Swarm(BOUNDS, first_run=2), compute_rastrigin)

    assert alone.x.equal(batch.x[2])
    assert alone.nfev == batch.evaluations[2]
    assert alone.converged


@pytest.mark.parametrize("iteration", [21, 22, 23, 44, 45, 200])
def test_saved_search_continues_exactly(tmp_path, iteration):
    expected = ts.minimize(compute_rastrigin, BOUNDS, history=True)
    swarm = ts.Swarm(BOUNDS, history=True)
    swarm.run(compute_rastrigin, iteration)
    swarm.save(tmp_path / "swarm.pt")

    result = ts.Swarm.load(tmp_path / "swarm.pt").run(compute_rastrigin)

    assert result.history.best.equal(expected.history.best)
    assert result.x.equal(expected.x)
    assert result.converged


def test_stated_budget_is_spent():
    result = ts.minimize(compute_sphere, BOUNDS, max_evaluations=3000)

    assert result.nfev == 3000
    assert result.status is ts.Status.BUDGET_EXHAUSTED
    assert not result.converged


def test_stated_iterations_of_run_are_completed_after_convergence():
    swarm = ts.Swarm(BOUNDS)

    result = swarm.run(compute_sphere, 300)

    assert result.nit == 300
    assert result.converged


@pytest.mark.parametrize(
    "criterion", [{"patience": 50, "tolerance": 1e-8}, {"target": 1e-8}, {"tolerance": 1e-8}]
)
def test_higher_limit_does_not_change_the_result(criterion):
    expected = ts.minimize(compute_rastrigin, BOUNDS, runs=4, **criterion)

    result = ts.minimize(compute_rastrigin, BOUNDS, runs=4, max_evaluations=10**9, history=True, **criterion)

    assert result.fun.equal(expected.fun)
    assert result.fun.median() < 1e-6


def test_larger_tolerance_stops_earlier():
    precise = ts.minimize(compute_rosenbrock, BOUNDS, runs=4)

    coarse = ts.minimize(compute_rosenbrock, BOUNDS, runs=4, tolerance=100.0)

    assert coarse.converged.all()
    assert coarse.evaluations.sum() < precise.evaluations.sum()


def test_time_limit_alone_has_no_limit_of_iterations():
    swarm = ts.Swarm(BOUNDS, max_time=3600, record_positions=True)

    assert swarm.end > 10**8
    assert swarm.run(compute_sphere).converged


def test_patience_does_not_stop_at_a_point_that_has_better_neighbors():
    result = ts.minimize(compute_rosenbrock, x0=torch.zeros(10), patience=50)

    assert result.status is ts.Status.STALLED
    assert result.fun < 1e-6


def test_random_objective_is_detected_and_estimated_without_bias():
    result = ts.minimize(make_noisy_sphere(), BOUNDS, history=True)

    true_value = float(compute_sphere(result.x)) + 0.75
    assert abs(result.fun - true_value) < 4 * result.stderr < 0.2
    assert true_value < 0.9
    assert "The objective is random" in result.message
    assert not result.converged
    assert result.history.evaluations[-1] == result.nfev


def test_noise_is_detected_by_ask_and_tell_and_kept_by_a_copy():
    swarm = ts.Swarm(BOUNDS, history=True)

    run_ask_tell(swarm, make_noisy_sphere(), iterations=40)

    assert copy.deepcopy(swarm).result.stderr > 0
    assert swarm.nit == 40


def test_noise_is_detected_after_a_warm_start():
    swarm = ts.Swarm(BOUNDS, x0=[[4.0] * 5], y0=[37.0])

    result = swarm.run(make_noisy_sphere(), 40)

    assert result.stderr > 0
    assert result.nfev == 40 * swarm.settings.particles - 1


def test_noisy_false_switches_the_detection_off():
    result = ts.Swarm(BOUNDS, noisy=False).run(make_noisy_sphere(), 40)

    assert result.stderr is None


def test_rounding_errors_and_single_failures_are_not_noise():
    generator = torch.Generator().manual_seed(0)

    def compute_unreliable_sphere(x):
        draws = torch.rand(len(x), generator=generator, dtype=x.dtype)
        return ((compute_sphere(x) + 1) * (1 + 1e-13 * draws)).where(draws > 0.05, math.nan)

    result = ts.minimize(compute_unreliable_sphere, BOUNDS, runs=16)

    assert result.stderr is None
    assert result.converged.all()


def test_bad_row_of_data_affects_only_its_own_run():
    def compute_distance(x, center):
        return (x - center[:, None]).square().sum(-1)

    centers = torch.linspace(-2, 2, 15, dtype=torch.float64).view(3, 5)
    expected = ts.minimize(compute_distance, BOUNDS, data=centers)
    centers[1, 0] = math.nan

    result = ts.minimize(compute_distance, BOUNDS, data=centers)

    assert result.status.tolist() == [ts.Status.CONVERGED, ts.Status.NOT_FINITE, ts.Status.CONVERGED]
    assert result.x[::2].equal(expected.x[::2])
    assert "Of 3 runs: 2 converged, 1 never finite." in result.message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": 1.0}, ts.Status.TARGET_REACHED),
        ({"target": -1.0}, ts.Status.CONVERGED),
        ({"target": -1.0, "iterations": 5}, ts.Status.BUDGET_EXHAUSTED),
        ({"max_time": 1e-9}, ts.Status.TIME_LIMIT),
        ({"patience": 5}, ts.Status.STALLED),
        ({"callback": lambda result: result.nit == 3}, ts.Status.STOPPED_BY_CALLBACK),
        ({"constraints": lambda x: x[:, 0] + 6, "topology": "local", "iterations": 5}, ts.Status.INFEASIBLE),
    ],
)
def test_status_names_the_outcome(options, expected):
    assert ts.minimize(compute_sphere, BOUNDS, **options).status is expected


def test_unbounded_objective_has_diverged():
    result = ts.minimize(lambda x: x.sum(1), x0=torch.zeros(10))

    assert result.status is ts.Status.DIVERGED
    assert not result.success


def test_unfinished_search_is_running():
    swarm = ts.Swarm(BOUNDS)

    assert run_ask_tell(swarm, compute_sphere, iterations=3).status is ts.Status.RUNNING
    assert swarm.get_statuses() == [ts.Status.RUNNING]
