"""Passes a `RolloutBatch` to a kernel, and loads and stores the batch's episodes there.

In these Triton functions, `index` is an int64 vector of consecutive rollout indices. In the last thread
block, some of them may exceed the batch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchswarm.policies.kernel import RolloutBatch
from torchswarm.policies.transition import EpisodeState

# A torch tensor or an integer on the host, and a pointer or an int64 scalar in a kernel.
_Parameter = Any


class BatchParameters(NamedTuple):
    """The first parameters of every rollout kernel. `RolloutBatch` describes them."""

    weights: _Parameter
    initial_states: _Parameter
    noise_keys: _Parameter
    step_limits: _Parameter
    is_active: _Parameter
    returns: _Parameter
    sums: _Parameter
    final_states: _Parameter
    rollout_count: _Parameter
    episodes_per_policy: _Parameter
    condition_count: _Parameter
    group_size: _Parameter
    final_state_count: _Parameter  # 0 if the batch has no `final_states`
    dim: _Parameter  # as a run-time value, it hides the alignment of each policy from the compiler

    @classmethod
    def from_batch(cls, batch: RolloutBatch) -> BatchParameters:
        return cls(
            weights=batch.weights,
            initial_states=batch.conditions.states,
            noise_keys=batch.conditions.noise_keys,
            step_limits=batch.step_limits,
            is_active=batch.is_active,
            returns=batch.returns,
            # An omitted output still needs a valid pointer, through which nothing is stored.
            sums=batch.returns if batch.sums is None else batch.sums,
            final_states=batch.returns if batch.final_states is None else batch.final_states,
            rollout_count=batch.rollout_count,
            episodes_per_policy=batch.episodes_per_policy,
            condition_count=len(batch.conditions.noise_keys),
            group_size=batch.group_size,
            final_state_count=0 if batch.final_states is None else batch.rollout_count,
            dim=batch.weights.shape[-1],
        )


_POINTER_COUNT = BatchParameters._fields.index("rollout_count")
POINTER_PARAMETERS = BatchParameters._fields[:_POINTER_COUNT]
INTEGER_PARAMETERS = BatchParameters._fields[_POINTER_COUNT:]


@triton.jit
def get_rollout_indices(ROLLOUTS_PER_BLOCK: tl.constexpr, REPEAT_COUNT: tl.constexpr = 1) -> tl.tensor:
    """Returns the `index` of the current thread block, concatenated `REPEAT_COUNT` times."""
    positions = tl.arange(0, REPEAT_COUNT * ROLLOUTS_PER_BLOCK)
    return tl.program_id(0).to(tl.int64) * ROLLOUTS_PER_BLOCK + positions % ROLLOUTS_PER_BLOCK


@triton.jit
def load_rows(
    matrix: tl.tensor, index: tl.tensor, LENGTH: tl.constexpr, mask: tl.tensor | None = None
) -> tl.tuple:
    """Returns the rows `index` of `matrix` [rows, LENGTH], as one vector per column."""
    columns = ()  # type: tl.tuple
    for column in tl.static_range(LENGTH):
        columns += (tl.load(matrix + index * LENGTH + column, mask),)
    return columns


@triton.jit
def store_rows(matrix: tl.tensor, index: tl.tensor, columns: tl.tuple, mask: tl.tensor) -> None:
    """The inverse of `load_rows`."""
    for column in tl.static_range(len(columns)):
        tl.store(matrix + index * len(columns) + column, columns[column], mask)


@triton.jit
def _clamp_indices(batch: BatchParameters, index: tl.tensor) -> tl.tensor:
    """Makes the surplus indices repeat the last rollout."""
    return tl.minimum(index, batch.rollout_count - 1)


@triton.jit
def get_policy_indices(batch: BatchParameters, index: tl.tensor) -> tl.tensor:
    """Returns the row of `batch.weights` for each rollout."""
    return _clamp_indices(batch, index) // batch.episodes_per_policy


@triton.jit
def load_initial_episodes(
    batch: BatchParameters, index: tl.tensor, STATE_SIZE: tl.constexpr, SUM_COUNT: tl.constexpr
) -> EpisodeState:
    """Returns the episodes before their first step. Those of an inactive group are already done."""
    rollout_index = _clamp_indices(batch, index)
    condition_index = rollout_index % batch.condition_count
    state = load_rows(batch.initial_states, condition_index, STATE_SIZE)
    noise_key = load_rows(batch.noise_keys, condition_index, 2)
    zeros = tl.zeros(index.shape, tl.int32)
    zero_sums = ()  # type: tl.tuple
    for _ in tl.static_range(SUM_COUNT):
        zero_sums += (zeros.to(tl.float64),)
    group = rollout_index // batch.group_size
    step_limit = tl.where(tl.load(batch.is_active + group) != 0, tl.load(batch.step_limits + group), 0)
    total_reward = zeros.to(batch.returns.dtype.element_ty)
    return EpisodeState(state, noise_key, zeros, step_limit, total_reward, step_limit < 1, zero_sums)


@triton.jit
def store_results(batch: BatchParameters, index: tl.tensor, episode: EpisodeState) -> None:
    """Stores the total rewards, the sums and the states in the batch's outputs."""
    tl.store(batch.returns + index, episode.total_reward, index < batch.rollout_count)
    store_rows(batch.sums, index, episode.sums, index < batch.rollout_count)
    store_rows(batch.final_states, index, episode.state, index < batch.final_state_count)
