"""User-defined simulators: fusion, noise and validation."""

import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.policies.simulators import NOISY_PUCK, PUCK, SCALAR_PUCK, step_puck
from tests.policies.weights import draw_weights
from torchswarm.policies.rollout import SimulatorRollout


def build_noise_task(draw_noise):
    """Returns a task with a fixed initial state, whose return is the sum of four draws."""

    def step(state, action):
        return state, draw_noise(state[0]), False

    return ts.PolicyTask(ts.Simulator("walk", step=step, start=[(0, 0)], actions=2, steps=4), hidden=())


@pytest.mark.parametrize("simulator", [PUCK, NOISY_PUCK], ids=["plain", "noisy"])
def test_simulator_with_vectors_and_matrices_is_fused_and_matches_eager(simulator):
    task = ts.PolicyTask(simulator, 3)
    fused = task(draw_weights(task, 7))
    assert task.rollout.get_kernel("llvm", torch.float64)
    with ts.use_backend("eager"):
        torch.testing.assert_close(fused, task(draw_weights(task, 7)))


def test_vector_simulator_matches_scalar_simulator():
    vector_task = ts.PolicyTask(PUCK, 3)
    scalar_task = ts.PolicyTask(SCALAR_PUCK, 3)
    weights = draw_weights(vector_task, 7)
    torch.testing.assert_close(vector_task(weights), scalar_task(weights))


@pytest.mark.parametrize(
    ("draw_noise", "mean", "variance"),
    [
        (torch.randn_like, 0, 1),
        (torch.rand_like, 0.5, 1 / 12),
        (lambda x: torch.randn(len(x), 2, dtype=x.dtype).sum(1), 0, 2),
        (lambda x: torch.normal(x + 1, 3.0), 1, 9),
        (lambda x: torch.bernoulli(x + 0.25), 0.25, 3 / 16),
        (lambda x: torch.randint(1, 4, x.shape), 2, 2 / 3),
        (lambda x: torch.empty_like(x).uniform_(-1, 1), 0, 1 / 3),
    ],
)
def test_noise_is_fused_reproducible_and_correctly_distributed(draw_noise, mean, variance):
    task = build_noise_task(draw_noise)
    returns = task.rollout.compute_returns(draw_weights(task, 2), range(20_000))
    assert task.rollout.get_kernel("llvm", torch.float64)
    assert returns[0].equal(returns[1])
    assert float(returns.mean()) == pytest.approx(4 * mean, abs=0.06 * variance**0.5)
    assert float(returns.var()) == pytest.approx(4 * variance, rel=0.05)


@pytest.mark.parametrize(
    "draw_noise", [torch.randn_like, lambda x: torch.from_numpy(np.random.default_rng().normal(size=x.shape))]
)
def test_noisy_step_with_fixed_initial_state_uses_all_episodes(draw_noise):
    task = build_noise_task(draw_noise)
    assert task.episodes == 8
    assert task.score(draw_weights(task, 20), 1000).abs().max() < 0.5  # one episode's standard deviation is 2


def test_deterministic_simulator_uses_one_episode():
    assert build_noise_task(torch.ones_like).episodes == 1


def test_step_reads_closure_variables_at_each_call():
    reward = 1.0
    task = build_noise_task(lambda x: x + reward)
    for reward in (1.0, 2.0, 3.0):
        assert task(draw_weights(task, 1)) == 4 * reward


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, action: (state[:1], 0.0, False), "starts with 4 state variables, but step returns 2"),
        (lambda state, action: (state, state.position, False), "reward in shape"),
    ],
)
def test_step_result_with_wrong_shape_raises(step, message):
    task = ts.PolicyTask(dataclasses.replace(PUCK, step=step))
    with pytest.raises(ValueError, match=message):
        task(draw_weights(task, 7))


def step_with_environment_variable(state, action):
    return step_puck(state, [float(os.environ.get("GAIN", 1)) * force for force in action])


@pytest.mark.parametrize("step", [step_puck, step_with_environment_variable])
def test_search_does_not_retrace_simulator_in_every_iteration(step, monkeypatch):
    task = ts.PolicyTask(dataclasses.replace(PUCK, step=step), episodes=1)
    compilations = []
    compile_kernel = SimulatorRollout._compile_kernel

    def record_compilation(*arguments):
        compilations.append(arguments)
        return compile_kernel(*arguments)

    monkeypatch.setattr(SimulatorRollout, "_compile_kernel", record_compilation)
    ts.minimize(task, [(-1, 1)] * task.dim, iterations=40, topology="global")
    assert 1 <= len(compilations) <= 2  # one may be for the final score


def build_line_task(step, observe=tuple):
    simulator = ts.Simulator("line", step=step, observe=observe, start=[(0, 1)], actions=2, steps=9)
    return ts.PolicyTask(simulator, hidden=())


@pytest.mark.parametrize("backend", ["llvm", "eager"])
@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.double, lambda flag: 2 * flag.int()])
def test_any_nonzero_terminated_value_ends_the_episode(convert, backend):
    task = build_line_task(lambda state, action: ((state[0] + 1,), 1.0, convert(state[0] > 2)))
    with ts.use_backend(backend):
        assert task(draw_weights(task, 1)) == 3


@pytest.mark.parametrize("backend", ["llvm", "eager"])
@pytest.mark.parametrize(
    ("name", "step", "observe"),
    [
        ("reward", lambda state, action: (state, -state[0].square().sum(), False), tuple),
        ("reward", lambda state, action: (state, state[0] - action[0].sum(), False), tuple),
        ("reward", lambda state, action: (state, state[0][0], False), tuple),
        (
            "reward",
            lambda state, action: (state, float(state[0].sum()) + np.random.normal(0, 0.1), False),
            tuple,
        ),
        ("next state", lambda state, action: ((state[0] / state[0].norm(),), 1.0, False), tuple),
        ("terminated flag", lambda state, action: (state, 1.0, (state[0] > 20).any()), tuple),
        (
            "observation",
            lambda state, action: (state, 1.0, False),
            lambda state: [state[0] - state[0].mean()],
        ),
    ],
)
def test_simulator_that_mixes_episodes_raises(name, step, observe, backend):
    task = build_line_task(step, observe)
    with ts.use_backend(backend), pytest.raises(ValueError, match=f"mixes the episodes .* the {name} of"):
        task(draw_weights(task, 7))


@pytest.mark.parametrize(
    "compute_reward",
    [
        lambda x: torch.tensor(1.0),
        lambda x: x.clamp(max=5) if (x > 5).any() else x,
        lambda x: x + torch.randn(()),
        lambda x: x + torch.from_numpy(np.random.binomial(1, 0.1, x.shape)),
    ],
)
def test_batch_wide_code_that_mixes_no_episodes_is_accepted(compute_reward):
    task = build_line_task(lambda state, action: (state, compute_reward(state[0]), False))
    assert task(draw_weights(task, 7)).isfinite().all()


@pytest.mark.parametrize(
    ("is_terminated", "expected"),
    [(lambda x: False, False), (lambda x: x > 1, True), (lambda x: bool((x > 1).all()), True)],
    ids=["constant", "tensor", "untraceable"],
)
def test_only_a_constant_false_proves_that_episodes_never_terminate(is_terminated, expected):
    def step(state, action):
        return (state[0] + action[0],), state[0], is_terminated(state[0])

    simulator = ts.Simulator("line", step=step, start=[(0, 1)], actions=[(-1, 1)], steps=5)
    assert ts.PolicyTask(simulator).rollout.can_terminate == expected


def test_repeated_search_verifies_only_its_result_until_the_simulator_changes(monkeypatch):
    gain = [1.0]

    def step(state, action):
        return (state[0] + 0.1 * action[0],), gain[0] * state[0]

    task = ts.PolicyTask(ts.Simulator("line", step=step, start=[(0, 1)], actions=[(-1, 1)], steps=5), ())
    verify_kernel = mock.Mock(wraps=task.rollout.verify_kernel)
    monkeypatch.setattr(task.rollout, "verify_kernel", verify_kernel)
    call_counts = []
    for value in (1.0, 1.0, 2.0):
        gain[0] = value
        verify_kernel.reset_mock()
        ts.minimize(task, max_steps=300)
        call_counts.append(verify_kernel.call_count)
    assert call_counts == [2, 1, 2]
