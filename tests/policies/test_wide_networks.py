"""The CPU episode kernel for wide networks, and the division of rollouts into blocks."""

import math
import os
from collections.abc import Sequence

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

import torchswarm as ts
from tests.policies.weights import draw_weights
from torchswarm.compiler.backends.llvm import jit, openmp
from torchswarm.policies.cpu.blocks import BlockPlan, plan_blocks
from torchswarm.policies.cpu.network import NetworkSpec
from torchswarm.policies.kernel import RolloutBatch, compile_episode_kernel
from torchswarm.policies.networks.layers import ACTIVATIONS
from torchswarm.policies.simulator import StepResult, TensorTuple
from torchswarm.policies.transition import InitialConditions, PolicyTransition

# The absolute and relative tolerance for a network's outputs, by the dtype of its later layers.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5}


def build_echo_task(
    input_count: int, hidden: Sequence[int], output_count: int, activation: str = "tanh"
) -> ts.PolicyTask:
    """Returns a task whose next state starts with the network's outputs."""

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        return StepResult((*action, *state[output_count:]), action[0])

    simulator = ts.Simulator(
        "echo",
        step=step,
        observe=lambda state: state[:input_count],
        start=[(-1, 1)] * max(input_count, output_count),
        actions=[(-math.inf, math.inf)] * output_count,
        steps=4,
    )
    return ts.PolicyTask(simulator, hidden, activation=activation)


def draw_scaled_weights(task: ts.PolicyTask, policy_count: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns weights that do not saturate the activations."""
    return draw_weights(task, policy_count, dtype=dtype) / task.rollout.network.compute_fan_in().sqrt()


def build_transition(task: ts.PolicyTask, keeps_sums: bool = True) -> PolicyTransition:
    return PolicyTransition(task.rollout.simulator, task.rollout.network, keeps_sums)


def build_batch(
    transition: PolicyTransition,
    weights: Tensor,
    states: Tensor,
    step_limits: Sequence[int],
    is_active: Sequence[int] = (1,),
    episodes_per_policy: int = 1,
) -> RolloutBatch:
    """The outputs start as NaN, so that a missing store is detected."""
    rollout_count = len(weights) * episodes_per_policy
    return RolloutBatch(
        weights,
        InitialConditions(states.to(weights), torch.zeros(len(states), 2, dtype=torch.int32)),
        torch.tensor(step_limits, dtype=torch.int32),
        torch.tensor(is_active, dtype=torch.int32),
        max(step_limits),
        returns=weights.new_full((len(weights), episodes_per_policy), math.nan),
        sums=torch.full((rollout_count, transition.sum_count), math.nan, dtype=torch.float64),
        final_states=weights.new_full((rollout_count, states.shape[1]), math.nan),
    )


def run_batch(transition: PolicyTransition, batch: RolloutBatch) -> RolloutBatch:
    compile_episode_kernel(transition, "llvm", batch.weights.dtype).bind(batch)()
    return batch


def assert_matches_eager(
    task: ts.PolicyTask, weights: Tensor, *, keeps_sums: bool, states: Tensor | None = None
) -> None:
    """Compares two steps, as even and odd steps visit the weights in opposite orders."""
    transition = build_transition(task, keeps_sums)
    assert transition.is_wide
    if states is None:
        states = task.rollout.compute_initial_states(range(len(weights)))
    batch = run_batch(transition, build_batch(transition, weights, states, [2]))
    expected = transition.run_eagerly(batch.conditions, weights, 2)
    tolerance = TOLERANCES[transition.get_inner_dtype(weights.dtype)]
    actual_values = torch.cat([batch.returns, batch.final_states], 1)
    expected_values = torch.stack([expected.total_reward, *expected.state], 1)
    torch.testing.assert_close(actual_values, expected_values, atol=tolerance, rtol=tolerance)
    if keeps_sums:
        torch.testing.assert_close(batch.sums, torch.stack(expected.sums, 1), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("register_bytes", [32, 64])
@pytest.mark.parametrize(
    ("input_count", "hidden", "output_count", "dtype", "keeps_sums"),
    [
        (3, (128, 128), 1, torch.float64, True),
        (19, (101, 3, 203), 11, torch.float64, False),
        (17, (37,), 2, torch.float32, False),
    ],
)
def test_steps_match_eager_for_both_register_sizes(
    input_count, hidden, output_count, dtype, keeps_sums, register_bytes, monkeypatch
):
    monkeypatch.setattr(jit, "get_register_bytes", lambda: register_bytes)
    task = build_echo_task(input_count, hidden, output_count)
    assert_matches_eager(task, draw_scaled_weights(task, 11, dtype), keeps_sums=keeps_sums)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_eager(activation):
    task = build_echo_task(2, (17, 5), 1, activation)
    assert_matches_eager(task, draw_scaled_weights(task, 3), keeps_sums=True)


@settings(max_examples=10)
@given(
    input_count=st.integers(1, 10),
    hidden=st.lists(st.integers(1, 140), max_size=2),
    wide_size=st.integers(34, 140),
    wide_index=st.integers(0, 2),
    output_count=st.integers(1, 10),
    dtype=st.sampled_from([torch.float64, torch.float32]),
    keeps_sums=st.booleans(),
)
def test_any_layer_sizes_match_eager(
    input_count, hidden, wide_size, wide_index, output_count, dtype, keeps_sums
):
    task = build_echo_task(input_count, [*hidden[:wide_index], wide_size, *hidden[wide_index:]], output_count)
    assert_matches_eager(task, draw_scaled_weights(task, 5, dtype), keeps_sums=keeps_sums)


def test_first_layer_keeps_float64_in_a_search():
    task = build_echo_task(2, (40,), 1)
    weights = draw_scaled_weights(task, 3)
    mean = 1e6
    weights[:, 80:120] -= mean * weights[:, 1:80:2]  # folds the second input's mean into the biases
    states = task.rollout.compute_initial_states(range(3))
    states[:, 1] += mean
    assert_matches_eager(task, weights, keeps_sums=True, states=states)


def test_infinite_input_saturates_despite_padding():
    task = build_echo_task(2, (37,), 1)
    states = torch.tensor([[0.5, math.inf]], dtype=torch.float64)
    assert_matches_eager(task, draw_scaled_weights(task, 1), keeps_sums=False, states=states)


@pytest.mark.parametrize(
    ("hidden", "keeps_sums", "expected"),
    [
        ((64, 64), True, torch.float32),
        ((64, 64), False, torch.float64),
        ((8, 8, 8), True, torch.float32),
        ((), True, torch.float64),
    ],
)
def test_only_networks_with_hidden_layers_in_a_search_use_float32(hidden, keeps_sums, expected):
    transition = build_transition(ts.PolicyTask("Pendulum-v1", hidden), keeps_sums)
    assert transition.get_inner_dtype(torch.float64) == expected


@pytest.mark.parametrize("hidden", [8, (24, 24), (100, 100)])
def test_returns_do_not_depend_on_batch_or_threads(hidden, monkeypatch):
    task = ts.PolicyTask("Pendulum-v1", hidden)
    weights = 3 * draw_scaled_weights(task, 19)
    episode_ids = torch.arange(19 * 3, dtype=torch.int32).view(19, 3)
    expected = task.run_episodes(weights, episode_ids, 200)
    for thread_count in (1, 3):
        monkeypatch.setattr(openmp, "get_thread_count", lambda task_count, count=thread_count: count)
        for rows in (slice(5, 6), slice(3, 9), slice(1, 13), slice(None)):
            actual = task.run_episodes(weights[rows], episode_ids[rows], 200)
            assert actual.returns.equal(expected.returns[rows])
            assert actual.sums.equal(expected.sums[rows])
            single_episode = task.run_episodes(weights[rows], episode_ids[rows, 1:2], 200)
            assert single_episode.returns.equal(expected.returns[rows, 1:2])


@pytest.mark.parametrize("hidden", [8, (24, 24)])
def test_each_group_has_its_own_step_limit_and_inactive_groups_take_no_step(hidden):
    task = ts.PolicyTask("Pendulum-v1", hidden)
    transition = build_transition(task)
    weights = draw_scaled_weights(task, 5)
    states = task.rollout.compute_initial_states(range(3))
    step_limits = [7, 9, 0, 4, 12]
    is_active = [0, 1, 1, 0, 1]
    batch = run_batch(transition, build_batch(transition, weights, states, step_limits, is_active, 3))
    for group, step_count in enumerate([0, 9, 0, 0, 12]):
        alone = build_batch(transition, weights[group, None], states, [step_count], episodes_per_policy=3)
        run_batch(transition, alone)
        rows = slice(3 * group, 3 * group + 3)
        assert batch.sums[rows, 0].eq(step_count).all()
        assert batch.returns[group].equal(alone.returns[0])
        assert batch.final_states[rows].equal(alone.final_states)


def test_episodes_that_terminate_early_match_eager():
    task = ts.PolicyTask("CartPole-v1", (24, 24), episodes=2, steps=60)
    weights = 3 * draw_scaled_weights(task, 21)
    with ts.use_backend("eager"):
        expected = task(weights)
    assert task(weights).equal(expected)
    assert expected.unique().numel() > 5


def test_empty_batch_has_no_returns():
    task = ts.PolicyTask("CartPole-v1", (24, 24), episodes=2)
    assert task(torch.empty(0, task.dim, dtype=torch.float64)).shape == (0,)


def test_verification_accepts_float32_layers_and_detects_a_stale_trace(monkeypatch):
    monkeypatch.setenv("MASS_GAIN", "0.1")  # the trace's guard does not read environment variables

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        position, velocity = state
        velocity = velocity + float(os.environ["MASS_GAIN"]) * action[0]
        return StepResult((position + 0.1 * velocity, velocity), -(position**2))

    simulator = ts.Simulator("mass", step=step, start=[(-1, 1)] * 2, actions=[(-1, 1)], steps=32)
    task = ts.PolicyTask(simulator, (64, 64))
    weights = draw_scaled_weights(task, 8)
    with task.traces.enter_search():
        kernel = task.rollout.get_kernel("llvm", torch.float64, keeps_sums=True)
        for scale in (0, 0.01, 1, 30):
            task.verify_episodes(scale * weights)
        assert task.rollout.get_kernel("llvm", torch.float64, keeps_sums=True) is kernel
        assert task.traces.mismatch_count == 0

        monkeypatch.setenv("MASS_GAIN", "0.101")
        task.verify_episodes(weights)
        assert task.rollout.get_kernel("llvm", torch.float64, keeps_sums=True) not in (kernel, None)
        assert task.traces.mismatch_count == 1


@pytest.mark.parametrize(
    ("hidden", "register_bytes", "rollout_count", "thread_count", "expected"),
    [
        ((8,), 32, 6, 1, BlockPlan(8, 8, 1)),
        ((8,), 32, 12, 1, BlockPlan(16, 16, 1)),
        ((8,), 32, 24, 1, BlockPlan(8, 8, 1)),
        ((8,), 32, 48, 2, BlockPlan(8, 8, 2)),
        ((8,), 64, 6, 1, BlockPlan(8, 8, 1)),
        ((8,), 64, 2048, 4, BlockPlan(32, 32, 4)),
        ((16, 16), 32, 12, 1, BlockPlan(8, 6, 1)),
        ((64, 64), 32, 12, 2, BlockPlan(4, 3, 2)),
        ((64, 64), 64, 6, 16, BlockPlan(4, 1, 6)),
        ((256, 256), 32, 48, 2, BlockPlan(4, 1, 2)),
    ],
)
def test_blocks_fit_the_batch_and_the_cache(
    hidden, register_bytes, rollout_count, thread_count, expected, monkeypatch
):
    monkeypatch.setattr(openmp, "get_thread_count", lambda task_count: thread_count)
    task = ts.PolicyTask("Pendulum-v1", hidden)
    transition = build_transition(task)
    inner_dtype = transition.get_inner_dtype(torch.float64)
    network = NetworkSpec(
        task.rollout.network.sizes, None, torch.float64, inner_dtype, transition.is_wide, register_bytes
    )
    batch = build_batch(transition, torch.empty(rollout_count, task.dim), torch.zeros(1, 2), [200])
    assert plan_blocks(network, batch) == expected
