"""The Triton kernels for networks that do not fit in one thread match eager torch."""

import math

import pytest
import torch

import torchswarm as ts
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.policies.cuda.episodes import build_kernel
from torchswarm.policies.cuda.fused import build_tile_kernel
from torchswarm.policies.cuda.registers import plan_tiles
from torchswarm.policies.cuda.stepwise import StepwiseEpisodeKernel
from torchswarm.policies.kernel import RolloutBatch
from torchswarm.policies.networks.layers import ACTIVATIONS
from torchswarm.policies.transition import InitialConditions, PolicyTransition

# The initial value of every output, which no rollout produces.
SENTINEL = 12345.0


def step_drift(state, action):
    position, velocity, clock = state
    velocity = velocity + 0.3 * action[0] - 0.2 * action[1] + 0.1 * action[2]
    return (position + velocity, velocity, clock + 1), -position * velocity, clock > 1


def step_noisy_drift(state, action):
    position, velocity, clock = state
    return step_drift((position, velocity + torch.rand_like(velocity), clock), action)


def observe_noisily(state):
    return (state[0] + torch.rand_like(state[0]), state[1])


# The clock ends each episode after 1 to 4 steps.
DRIFT_OPTIONS = {"start": [(-1, 1), (-1, 1), (-2, 2)], "steps": 4}
DRIFT = ts.Simulator("drift", step=step_drift, actions=[(-9, 9)] * 3, **DRIFT_OPTIONS)
DISCRETE_DRIFT = ts.Simulator("discrete drift", step=step_drift, actions=[3, 2, 4], **DRIFT_OPTIONS)
NOISY_DRIFT = ts.Simulator(
    "noisy drift", step=step_noisy_drift, observe=observe_noisily, actions=[(-9, 9)] * 3, **DRIFT_OPTIONS
)


def build_planned_tile_kernel(transition, dtype):
    return build_tile_kernel(transition, dtype, plan_tiles(transition, dtype))


# Both kernels accept small networks too, which the interpreter runs sooner.
parametrize_kernel = pytest.mark.parametrize(
    "build", [build_planned_tile_kernel, StepwiseEpisodeKernel], ids=["tiles", "stepwise"]
)


def create_transition(simulator, hidden, keeps_sums=False, activation="tanh"):
    rollout = ts.PolicyTask(simulator, hidden, activation=activation).rollout
    return PolicyTransition(rollout.simulator, rollout.network, keeps_sums)


def draw_weights(network, policy_count, dtype):
    generator = torch.Generator().manual_seed(1)
    weights = torch.randn(policy_count, network.dim, dtype=torch.float64, generator=generator)
    return (weights / network.compute_fan_in().sqrt()).to(dtype)


def create_batch(transition, dtype, device, step_limits, is_active=None, group_policies=1, episodes=1):
    """Returns a batch with one group per step limit, in which all groups have the same initial conditions."""
    group_size = group_policies * episodes
    rollout_count = len(step_limits) * group_size
    generator = torch.Generator().manual_seed(0)
    low, high = torch.tensor(transition.simulator.start_ranges, dtype=dtype).T
    states = low + (high - low) * torch.rand(group_size, len(low), dtype=dtype, generator=generator)
    noise_keys = torch.randint(2**31, (group_size, 2), dtype=torch.int32, generator=generator)
    weights = draw_weights(transition.network, len(step_limits) * group_policies, dtype).to(device)
    sums = weights.new_full((rollout_count, transition.sum_count), SENTINEL, dtype=torch.float64)
    return RolloutBatch(
        weights=weights,
        conditions=InitialConditions(states.to(device), noise_keys.to(device)),
        step_limits=weights.new_tensor(step_limits, dtype=torch.int32),
        is_active=weights.new_tensor(is_active or [1] * len(step_limits), dtype=torch.int32),
        max_step_limit=max(step_limits),
        returns=weights.new_full((len(weights), episodes), SENTINEL),
        sums=sums if transition.keeps_sums else None,
        final_states=weights.new_full((rollout_count, len(low)), SENTINEL),
    )


def assert_outputs_match_eager(transition, batch, tolerance):
    """Runs each group of `batch` in eager torch on the CPU, and compares the outputs that `batch` holds."""
    conditions = InitialConditions(*(tensor.cpu() for tensor in batch.conditions))
    step_limits = (batch.step_limits * batch.is_active).tolist()
    group_weights = batch.weights.cpu().chunk(len(step_limits))
    finals = [
        transition.run_eagerly(conditions, weights, step_limit)
        for weights, step_limit in zip(group_weights, step_limits, strict=True)
    ]
    expected = {"returns": torch.cat([final.total_reward for final in finals]).view_as(batch.returns)}
    if batch.final_states is not None:
        expected["final_states"] = torch.cat([torch.stack(final.state, 1) for final in finals])
    if batch.sums is not None:
        expected["sums"] = torch.cat([torch.stack(final.sums, 1) for final in finals])
    actual = {name: getattr(batch, name).cpu() for name in expected}
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def run_and_compare(build, transition, batch):
    dtype = batch.weights.dtype
    build(transition, dtype).bind(batch)()
    tolerance = 200 * torch.finfo(transition.get_inner_dtype(dtype)).eps
    assert_outputs_match_eager(transition, batch, tolerance)


@pytest.mark.parametrize(
    ("hidden", "dtype", "threads_per_rollout"),
    [
        (32, torch.float32, 1),
        (32, torch.float64, 8),
        (64, torch.float64, 16),
        ((16, 16), torch.float32, 8),
        ((32, 32), torch.float32, 32),
        ((64, 64), torch.float32, 64),
        ((128, 128), torch.float32, 128),
        ((128, 128), torch.float64, 256),
        ((128, 128, 128), torch.float32, 256),
        ((256, 256), torch.float32, None),
    ],
    ids=str,
)
def test_network_size_selects_kernel(hidden, dtype, threads_per_rollout):
    episode_kernel = build_kernel(create_transition("Pendulum-v1", hidden), dtype)
    if threads_per_rollout is None:
        assert isinstance(episode_kernel, StepwiseEpisodeKernel)
    else:
        assert episode_kernel.plan.threads_per_rollout == threads_per_rollout
    assert ts.PolicyTask("Pendulum-v1", hidden).rollout.is_suitable_for_gpu(dtype)


@parametrize_kernel
def test_groups_stop_at_their_step_limits_or_on_termination(build, device):
    transition = create_transition(DRIFT, (7, 5), keeps_sums=True)
    batch = create_batch(transition, torch.float64, device, [3, 2, 1, 0], [1, 0, 1, 1], episodes=3)
    run_and_compare(build, transition, batch)
    step_counts = batch.sums[:, 0].view(4, 3)
    assert step_counts.amax(1).tolist() == [3, 0, 1, 0]
    assert step_counts[0].min() < 3


@parametrize_kernel
@pytest.mark.parametrize(
    ("simulator", "hidden", "dtype"),
    [
        (NOISY_DRIFT, 3, torch.float32),
        (DISCRETE_DRIFT, (), torch.float64),
        (DISCRETE_DRIFT, (1, 9, 2), torch.float32),
        (DRIFT, (131, 11), torch.float64),
    ],
    ids=["noise", "linear", "deep", "two chunks"],
)
def test_rollouts_match_eager(build, simulator, hidden, dtype, device):
    transition = create_transition(simulator, hidden)
    run_and_compare(build, transition, create_batch(transition, dtype, device, [2], group_policies=2))


@parametrize_kernel
def test_rollouts_fill_several_thread_blocks(build, device):
    transition = create_transition(DRIFT, ())
    batch = create_batch(transition, torch.float32, device, [1], group_policies=11, episodes=3)
    run_and_compare(build, transition, batch._replace(final_states=None))


@parametrize_kernel
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_eager(build, activation, device):
    transition = create_transition(DRIFT, 7, activation=activation)
    run_and_compare(build, transition, create_batch(transition, torch.float64, device, [1]))


@parametrize_kernel
def test_search_keeps_only_first_layer_in_float64(build, device):
    transition = create_transition(DRIFT, (30, 3), keeps_sums=True)
    batch = create_batch(transition, torch.float64, device, [1])
    # The bias cancels the large input, as it does when a normalization is folded into the first layer.
    batch.conditions.states[:, 2] = -1e7
    batch.weights[:, 90:120] += 1e7 * batch.weights[:, 2:90:3]
    run_and_compare(build, transition, batch)
    with pytest.raises(AssertionError):  # the later layers have rounded to float32
        assert_outputs_match_eager(transition, batch, 1e-12)


@parametrize_kernel
def test_non_finite_values_propagate_as_in_eager(build, device):
    transition = create_transition(DRIFT, 5)
    batch = create_batch(transition, torch.float32, device, [1], group_policies=3)
    batch.weights[0, 0] = math.nan
    batch.conditions.states[1, 2] = -math.inf  # saturates the units, and must not affect the padding
    run_and_compare(build, transition, batch)
    assert batch.final_states[:, 1].isnan().tolist() == [True, False, False]


@parametrize_kernel
def test_return_does_not_depend_on_batch_or_previous_launch(build, device):
    transition = create_transition(DRIFT, (5, 3))
    episode_kernel = build(transition, torch.float32)
    batch = create_batch(transition, torch.float32, device, [2, 2, 2])
    episode_kernel.bind(batch)()

    single = create_batch(transition, torch.float32, device, [2])
    run_single = episode_kernel.bind(single)
    run_single()
    single.weights.copy_(batch.weights[2:])
    run_single()
    assert torch.equal(single.returns, batch.returns[2:])
    assert torch.equal(single.final_states, batch.final_states[2:])


@pytest.mark.parametrize("hidden", [64, (256, 256)], ids=str)
def test_task_has_kernel_that_accepts_empty_batch(hidden, device):
    task = ts.PolicyTask("Pendulum-v1", hidden)
    with use_backend("triton"):
        assert task.rollout.get_kernel("triton", torch.float64)
        assert task(torch.zeros(0, task.dim, dtype=torch.float64, device=device)).shape == (0,)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "hidden", [48, (16, 16), (32, 32), (64, 64), (128, 128), (32, 128, 9), (300, 200)], ids=str
)
@pytest.mark.parametrize("keeps_sums", [False, True])
def test_large_batch_matches_eager_and_each_policy_alone(hidden, keeps_sums):
    """With 23 steps, the stepwise kernel replays both of its CUDA graphs."""
    transition = create_transition("Pendulum-v1", hidden, keeps_sums)
    episode_kernel = build_kernel(transition, torch.float64)
    options = {"group_policies": 67, "episodes": 3}
    batch = create_batch(transition, torch.float64, "cuda", [23, 9, 5], [1, 0, 1], **options)
    episode_kernel.bind(batch)()
    assert_outputs_match_eager(transition, batch, 1e-2 if keeps_sums else 1e-9)

    single = create_batch(transition, torch.float64, "cuda", [23], episodes=3)
    conditions = InitialConditions(*(tensor[3:6] for tensor in batch.conditions))
    episode_kernel.bind(single._replace(weights=batch.weights[1:2], conditions=conditions))()
    assert torch.equal(single.returns, batch.returns[1:2])


@pytest.mark.cuda
@pytest.mark.parametrize("hidden", [(64, 64), (300, 200)], ids=str)
def test_bound_kernel_does_not_synchronize_and_can_be_captured(hidden):
    transition = create_transition("CartPole-v1", hidden)
    batch = create_batch(transition, torch.float64, "cuda", [40], group_policies=50)
    run_batch = build_kernel(transition, torch.float64).bind(batch)
    run_batch()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_batch()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_batch()
    batch.weights.neg_()
    graph.replay()
    assert_outputs_match_eager(transition, batch, 1e-8)
