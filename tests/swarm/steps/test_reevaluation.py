"""With `noisy=True`, a result's value is an unbiased estimate at the result's point."""

import math

import pytest
import torch

import torchswarm as ts

BOUNDS = [(-5, 5)] * 4
RUN_COUNT = 300


def compute_true_cost(x):
    return ((x - 1) ** 2).sum(-1)


def create_noisy_objective(noise_std=1.0):
    generator = torch.Generator().manual_seed(0)

    def compute_noisy_cost(x):
        return compute_true_cost(x) + noise_std * torch.randn(len(x), dtype=x.dtype, generator=generator)

    return compute_noisy_cost


def assert_unbiased(errors):
    standard_error = errors.std() / math.sqrt(len(errors))
    assert errors.mean().abs() < 3.5 * standard_error


@pytest.mark.parametrize("topology", ["learned", "global"])
@pytest.mark.parametrize("max_evaluations", [80, 1000, 2003])
def test_estimate_is_unbiased_and_has_the_reported_standard_error(topology, max_evaluations):
    options = {"runs": RUN_COUNT, "max_evaluations": max_evaluations, "topology": topology}
    result = ts.minimize(create_noisy_objective(), BOUNDS, noisy=True, **options)
    errors = result.fun - compute_true_cost(result.x)
    assert_unbiased(errors)
    reported_error = result.stderr.square().mean().sqrt()
    assert 0.8 < errors.std() / reported_error < 1.2


def test_value_is_biased_without_the_noisy_option():
    result = ts.minimize(create_noisy_objective(), BOUNDS, runs=20, max_evaluations=1000)
    assert (result.fun - compute_true_cost(result.x)).mean() < -2
    assert result.stderr is None


@pytest.mark.parametrize("criterion", [{"patience": 15}, {"callback": lambda result: result.nit == 47}])
def test_noisy_estimate_is_unbiased_after_early_stop(criterion):
    objective = create_noisy_objective()
    options = {"runs": RUN_COUNT, "particles": 9, "iterations": 300, "maximize": True}
    result = ts.minimize(lambda x: -objective(x), BOUNDS, noisy=True, **options, **criterion)
    assert_unbiased(-result.fun - compute_true_cost(result.x))


def test_target_is_reached_only_by_an_estimate():
    options = {"noisy": True, "runs": 50, "particles": 9, "iterations": 300}
    below_optimum = ts.minimize(create_noisy_objective(), BOUNDS, target=-1.0, **options)
    assert below_optimum.evaluations.tolist() == [2700] * 50

    above_optimum = ts.minimize(create_noisy_objective(), BOUNDS, target=3.0, **options)
    assert above_optimum.nit < 300
    assert above_optimum.fun.max() <= 3


def test_true_cost_falls_far_below_the_noise_level():
    result = ts.minimize(create_noisy_objective(), BOUNDS, noisy=True, runs=20, max_evaluations=10_000)
    assert compute_true_cost(result.x).median() < 0.15


def test_noisy_option_still_solves_a_noise_free_function():
    result = ts.minimize(compute_true_cost, BOUNDS, noisy=True, runs=8, max_evaluations=4000)
    assert result.fun.max() < 1e-12
    torch.testing.assert_close(result.fun, compute_true_cost(result.x))


def test_particles_resume_from_their_positions_before_a_comparison():
    stationary = {"topology": "global", "inertia": 1, "cognitive": 0, "social": 0, "walls": "clip"}
    result = ts.minimize(
        compute_true_cost,
        BOUNDS,
        noisy=True,
        particles=6,
        iterations=100,
        record_positions=True,
        **stationary,
    )
    before, comparison, after = result.history.positions[:3]
    assert after.equal(before)
    assert comparison[:3].equal(comparison[3:])  # each of the three candidates is evaluated twice


def test_constrained_noisy_swarm_resumes_exactly(tmp_path):
    def run_swarm(reload_iterations):
        swarm = ts.Swarm(BOUNDS, noisy=True, max_evaluations=500)
        objective = create_noisy_objective(noise_std=0.1)
        while not swarm.done:
            points = swarm.ask()
            swarm.tell(objective(points), points[:, 0])
            if swarm.nit in reload_iterations:
                swarm.save(tmp_path / "swarm.pt")
                swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        return swarm.result

    expected = run_swarm(reload_iterations=())
    resumed = run_swarm(reload_iterations=(1, 2, 11))
    assert resumed.x.tolist() == expected.x.tolist()
    assert resumed.fun == expected.fun
    assert expected.x[0] <= 0
