"""Compares a simulator's compiled episode loop with eager torch.

Whole episodes are chaotic, so only a few steps are compared, from states all along an episode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.ir.scalars import Node
from torchswarm.compiler.runtime.trace_cache import TraceCache
from torchswarm.compiler.runtime.verification import CompiledFunction, sample_indices, verify_compiled
from torchswarm.policies.kernel import EpisodeKernel, RolloutBatch
from torchswarm.policies.transition import InitialConditions, PolicyTransition

# The number of policies that are compared. Empirical.
MAX_POLICY_COUNT = 8
# The number of intervals into which the sampled states divide each policy's episode. Empirical.
_INTERVAL_COUNT = 16
# The number of steps from each state. The second step shows whether the first ended the episode.
_STEP_COUNT = 2


def verify_episode_kernel(
    traces: TraceCache[Any],
    get_kernel: Callable[[], EpisodeKernel | None],
    transition: PolicyTransition,
    policies: Tensor,
    conditions: InitialConditions,
    time_limit: int,
) -> None:
    """Applies `verify_compiled` to the kernel of `transition`, for a sample of `policies` [n, dim].

    `conditions` has `MAX_POLICY_COUNT` rows. An input of the compared functions is one policy's weights,
    followed by the states that the policy reaches.
    """
    initial_kernel = get_kernel()
    if initial_kernel is None:
        return
    policies = policies[sample_indices(len(policies), MAX_POLICY_COUNT, policies.device)]
    policy_count, dim = policies.shape
    conditions = InitialConditions(conditions.states[:policy_count], conditions.noise_keys[:policy_count])
    states = _sample_states(initial_kernel, transition, policies, conditions, time_limit)
    _, state_count, state_size = states.shape
    key_offsets = torch.arange(state_count, dtype=torch.int32, device=policies.device)[:, None]
    noise_keys = (conditions.noise_keys[:, None] ^ key_offsets).flatten(0, 1)
    # The network's layers are not traced. This node represents their precision, which sets the tolerance.
    inner_dtype = transition.get_inner_dtype(policies.dtype)
    inner_cast = Node("cast", inner_dtype)

    def split_inputs(inputs: Tensor) -> tuple[Tensor, InitialConditions]:
        start_states = inputs[:, dim:].reshape(-1, state_size).contiguous()
        return inputs[:, :dim].contiguous(), InitialConditions(start_states, noise_keys)

    def run_eagerly(inputs: Tensor) -> Tensor:
        weights, starts = split_inputs(inputs)
        final = PolicyTransition(transition.simulator, transition.network).run_eagerly(
            starts, weights, _STEP_COUNT
        )
        return torch.stack([final.total_reward, *final.state], 1)

    def run_compiled(kernel: EpisodeKernel, inputs: Tensor) -> Tensor:
        batch = _create_batch(transition, *split_inputs(inputs), _STEP_COUNT)
        kernel.bind(batch)()
        assert batch.final_states is not None
        return torch.cat([batch.returns.view(-1, 1), batch.final_states], 1)

    def get_compiled() -> CompiledFunction | None:
        kernel = get_kernel()
        if kernel is None:
            return None
        return CompiledFunction(functools.partial(run_compiled, kernel), (*kernel.nodes, inner_cast))

    inputs = torch.cat([policies, states.flatten(1)], 1)
    # The error bound of the tanh units is absolute.
    verify_compiled(traces, get_compiled, run_eagerly, inputs, has_absolute_errors=True)


def _sample_states(
    kernel: EpisodeKernel,
    transition: PolicyTransition,
    policies: Tensor,
    conditions: InitialConditions,
    time_limit: int,
) -> Tensor:
    """Returns evenly spaced states [policies, states, state_size] of one episode of each policy."""
    current_states = conditions.states.clone()
    interval = math.ceil(time_limit / _INTERVAL_COUNT)
    batch = _create_batch(transition, policies, conditions._replace(states=current_states), interval)
    assert batch.final_states is not None
    run_interval = kernel.bind(batch)
    states = [conditions.states]
    for _ in range(_INTERVAL_COUNT):
        run_interval()
        states.append(current_states.copy_(batch.final_states).clone())
    return torch.stack(states, 1)


def _create_batch(
    transition: PolicyTransition, policies: Tensor, conditions: InitialConditions, step_limit: int
) -> RolloutBatch:
    """Returns a batch with one rollout for each row of `conditions`, which stores the final states."""
    rollout_count = len(conditions.states)
    step_limits = conditions.noise_keys.new_full((1,), step_limit)
    sums = None
    if transition.keeps_sums:
        sums = policies.new_empty(rollout_count, transition.sum_count, dtype=torch.float64)
    return RolloutBatch(
        weights=policies,
        conditions=conditions,
        step_limits=step_limits,
        is_active=step_limits,
        max_step_limit=step_limit,
        returns=policies.new_empty(len(policies), rollout_count // len(policies)),
        sums=sums,
        final_states=torch.empty_like(conditions.states),
    )
