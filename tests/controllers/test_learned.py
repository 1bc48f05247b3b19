"""The learned controller's decisions, and the default controller."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.stored_files import POLICY_CONTROLLER_PATH
from torchswarm.controllers.learned import DEFAULT_CONTROLLER_PATH, load_default_controller

BOUNDS = [(-5.12, 5.12)] * 6
rastrigin = ts.functions.rastrigin.shifted(6, seed=1).rotated(6, seed=1)


def record_decisions(objective, bounds=BOUNDS, **options):
    """Returns the default controller's actions [runs, decisions], and asserts finite observations."""
    decisions = []

    class RecordingController(ts.Learned):
        def choose(self, state, settings, decision):
            actions = super().choose(state, settings, decision).clone()
            assert state.memory[:, : self.input_size].isfinite().all()
            decisions.append(actions)
            return actions

    controller = RecordingController.from_dict(load_default_controller().to_dict())
    options = {"iterations": 40, "runs": 3, "particles": 20} | options
    ts.minimize(objective, bounds, topology=controller, **options)
    return torch.stack(decisions, 1)


@given(st.integers(-30, 30), st.floats(-100, 100))
def test_decisions_are_invariant_to_cost_scale_and_offset(exponent, offset):
    expected = record_decisions(rastrigin)
    # An inexact transformation changes the rounding, which finite differences amplify after a few decisions.
    rounded = record_decisions(lambda x: 10.0**exponent * (rastrigin(x) + offset))
    assert rounded[:, :4].equal(expected[:, :4])
    assert record_decisions(lambda x: 4.0**exponent * rastrigin(x)).equal(expected)


def test_decisions_are_invariant_to_box_scale_direction_and_batch():
    expected = record_decisions(rastrigin)
    assert len(expected.unique()) > 2
    scaled_bounds = [(low * 256, high * 256) for low, high in BOUNDS]
    assert record_decisions(lambda x: rastrigin(x / 256), scaled_bounds).equal(expected)
    assert record_decisions(lambda x: -rastrigin(x), maximize=True).equal(expected)
    assert record_decisions(rastrigin, runs=1, first_run=2).equal(expected[2:])


@pytest.mark.parametrize("particles", [1, 2, 3, 20])
@pytest.mark.parametrize("value", [0.0, math.inf, -math.inf, math.nan])
def test_observations_are_finite_on_degenerate_problems(particles, value):
    decisions = record_decisions(lambda x: x[:, 0] * 0 + value, [(1, 1), (0, 1)], particles=particles)
    assert len(decisions) == 3


@pytest.mark.parametrize(
    ("particles", "dim", "dtype"), [(7, 19, torch.float64), (150, 3, torch.float32), (1, 2, torch.float64)]
)
def test_compiled_decision_equals_eager_decision(particles, dim, dtype):
    controller = load_default_controller()
    bounds = [(-5, 5)] * (dim - 1) + [(1, 1)]
    swarm = ts.Swarm(bounds, particles=particles, runs=5, dtype=dtype, iterations=50, topology=controller)
    for decision in range(6):
        swarm.run(ts.functions.rastrigin, 4, constraints=lambda x: (x[:, 0] - 1).abs() - 0.5)
        compiled_state = copy.deepcopy(swarm.engine.state)
        eager_state = copy.deepcopy(swarm.engine.state)
        compiled_actions = controller.choose(compiled_state, swarm.settings, decision)
        with ts.use_backend("eager"):
            assert controller.choose(eager_state, swarm.settings, decision).equal(compiled_actions)
        torch.testing.assert_close(compiled_state.memory, eager_state.memory, equal_nan=True)


def test_default_controller_is_small_and_beats_fixed_topologies():
    assert DEFAULT_CONTROLLER_PATH.stat().st_size < 200_000
    ellipsoid = ts.functions.ellipsoid.shifted(8, seed=123).rotated(8, seed=123)

    def compute_median_cost(topology):
        result = ts.minimize(ellipsoid, [ellipsoid.box] * 8, iterations=500, runs=15, topology=topology)
        return result.fun.median()

    best_fixed_cost = min(map(compute_median_cost, ("global", "local", "dynamic", "von_neumann")))
    assert compute_median_cost("learned") < best_fixed_cost / 100


def test_policy_search_uses_the_default_controller_only_with_bounds():
    task = ts.PolicyTask("CartPole-v1", ())
    result = ts.minimize(task, topology="learned", max_steps=50_000)
    assert result.x.equal(ts.minimize(task, max_steps=50_000).x)

    bounded_swarm = ts.Swarm(task=task, bounds=[(-1, 1)] * task.dim)
    assert bounded_swarm.engine.controller is load_default_controller()


def test_controlled_policy_search_resumes_exactly_and_is_independent_of_batch(tmp_path):
    task = ts.PolicyTask("CartPole-v1", ())
    options = {"topology": POLICY_CONTROLLER_PATH, "max_steps": 30_000}
    second_run = ts.Swarm(task, first_run=1, **options)
    second_run.run(task, 11)
    second_run.save(tmp_path / "swarm.pt")

    resumed = ts.Swarm.load(tmp_path / "swarm.pt").run(task)
    assert resumed.x.equal(ts.minimize(task, runs=2, **options).x[1])
