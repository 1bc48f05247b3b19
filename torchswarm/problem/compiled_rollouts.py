"""Runs a policy search's rollouts between the engine's compiled steps, on tensors that are bound once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.frontend.random import make_seed_key
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.ir.records import Record
from torchswarm.compiler.runtime.steps import BoundKernel, RunBatch, Step, TensorBinding
from torchswarm.policies.episodes import EpisodeResults, draw_initial_conditions, to_power_sums
from torchswarm.policies.kernel import EpisodeKernel, RolloutBatch
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.task import compute_ordered_mean
from torchswarm.policies.transition import InitialConditions
from torchswarm.space.normalization import (
    InputLayer,
    ObservationNormalizer,
    ObservationStatistics,
    decode_weights,
)
from torchswarm.swarm.evaluation import BoundEvaluation
from torchswarm.swarm.state import EpisodeBuffers, State

# The mean over fixed episodes is unrolled, to add in the order of `PolicyTask.__call__`. Beyond this many
# episodes the trace would be long, and a call of the task costs little beside its rollouts.
MAX_FIXED_EPISODES = 64


@dataclass(eq=False)
class _RolloutTensors(Record):
    """The tensors of the rollouts of N particles with E episodes each. All have the axis of runs in front."""

    returns: Tensor  # [N, E]
    sums: Tensor | None = None  # [N, E, sum_count]
    seed_key: Tensor | None = None  # [2]: the task's
    start_bounds: Tensor | None = None  # [2, state_size], in float64
    start_states: Tensor | None = None  # [N, E, state_size]
    noise_keys: Tensor | None = None  # [N, E, 2]
    base_weights: Tensor | None = None  # [D]
    weights: Tensor | None = None  # [N, D]


@dataclass(eq=False)
class _RolloutRecord(Record):
    """The argument of the steps in this module. All fields but the first are those of the `State`."""

    rollouts: _RolloutTensors
    position: Tensor
    cost: Tensor
    episodes: EpisodeBuffers | None
    observation_statistics: ObservationStatistics | None


class FixedEpisodeRollouts(NamedTuple):
    """A `CompiledEvaluation` in which each position is a policy, and all play the same first episodes."""

    rollout: SimulatorRollout
    kernel: EpisodeKernel
    episode_count: int

    def is_equivalent(self, other: object) -> bool:
        return self == other

    def bind(self, state: State, backend: str) -> BoundEvaluation:
        step_limit = self.rollout.steps
        tensors = _RolloutTensors(state.cost.new_zeros(*state.cost.shape, self.episode_count))
        batch = RolloutBatch(
            weights=state.position,
            conditions=self.rollout.get_conditions(range(self.episode_count), state.position),
            step_limits=torch.full_like(state.active, step_limit),
            is_active=state.active,
            max_step_limit=step_limit,
            returns=tensors.returns,
        )
        return _bind_stages([BoundKernel(self.kernel.bind(batch)), _AVERAGE_RETURNS], tensors, state, backend)


class NewEpisodeRollouts(NamedTuple):
    """A `CompiledEvaluation` that plays the episodes that the engine has planned in `State.episodes`."""

    rollout: SimulatorRollout
    kernel: EpisodeKernel
    normalizer: ObservationNormalizer | None

    def is_equivalent(self, other: object) -> bool:
        """Each search has its own normalizer, but the bound steps read only its layers and base weights."""
        if not isinstance(other, NewEpisodeRollouts):
            return False
        if self.rollout is not other.rollout or self.kernel is not other.kernel:
            return False
        if self.normalizer is None or other.normalizer is None or self.normalizer is other.normalizer:
            return self.normalizer is other.normalizer
        has_same_layers = self.normalizer.layers == other.normalizer.layers
        return has_same_layers and self.normalizer.base_weights.equal(other.normalizer.base_weights)

    def bind(self, state: State, backend: str) -> BoundEvaluation:
        assert state.episodes is not None
        rollout = self.rollout
        position = state.position
        shape = state.episodes.ids.shape
        state_size = rollout.simulator.state_size

        def share_among_runs(tensor: Tensor) -> Tensor:
            return tensor.to(position.device).contiguous().expand(len(position), *tensor.shape)

        sums = rollout.allocate_sums(shape.numel(), position).zero_()
        conditions = InitialConditions(
            states=position.new_zeros(shape.numel(), state_size),
            noise_keys=state.active.new_zeros(shape.numel(), 2),
        )
        tensors = _RolloutTensors(
            returns=position.new_zeros(shape),
            sums=sums.unflatten(0, shape),
            seed_key=share_among_runs(make_seed_key(rollout.seed)),
            start_bounds=share_among_runs(rollout.start_bounds),
            start_states=conditions.states.unflatten(0, shape),
            noise_keys=conditions.noise_keys.unflatten(0, shape),
        )
        preparation = [_DRAW_CONDITIONS]
        if self.normalizer is not None:
            tensors.base_weights = share_among_runs(self.normalizer.base_weights)
            tensors.weights = memory.allocate_zeros(position.shape, position.dtype, position.device)
            preparation.append(_get_decoding_step(self.normalizer.layers))
        batch = RolloutBatch(
            weights=position if tensors.weights is None else tensors.weights,
            conditions=conditions,
            step_limits=state.episodes.horizon,
            is_active=state.active,
            max_step_limit=rollout.steps,
            returns=tensors.returns,
            sums=sums,
        )
        bound_kernel = BoundKernel(self.kernel.bind(batch))
        stages: list[Step | BoundKernel] = [*preparation, bound_kernel, _SUMMARIZE_EPISODES]
        return _bind_stages(stages, tensors, state, backend)


def _bind_stages(
    stages: Sequence[Step | BoundKernel], tensors: _RolloutTensors, state: State, backend: str
) -> BoundEvaluation:
    """Replaces each step by its program."""
    record = _RolloutRecord(tensors, state.position, state.cost, state.episodes, state.observation_statistics)
    bindings = {name: TensorBinding(tensor) for name, tensor in records.get_leaves(record).items()}
    batch = RunBatch(record, bindings, state.active, state.cost.shape[1], backend)
    compiled_stages: list[LoopProgram | BoundKernel] = []
    for stage in stages:
        compiled_stage = batch.get_program(stage) if isinstance(stage, Step) else stage
        assert compiled_stage is not None
        compiled_stages.append(compiled_stage)
    return BoundEvaluation(compiled_stages, records.get_leaves(tensors, "rollouts"))


# The steps see one run's `_RolloutRecord`, in which the optional fields that they use are present.


def _average_returns(record: Any) -> _RolloutRecord:
    return replace(record, cost=compute_ordered_mean(record.rollouts.returns))


def _draw_conditions(record: Any) -> _RolloutRecord:
    tensors = record.rollouts
    states, noise_keys = draw_initial_conditions(tensors.seed_key, record.episodes.ids, tensors.start_bounds)
    return replace(record, rollouts=replace(tensors, start_states=states, noise_keys=noise_keys))


def _decode_weights(record: Any, layers: tuple[InputLayer, ...]) -> _RolloutRecord:
    tensors = record.rollouts
    weights = decode_weights(
        record.position, tensors.base_weights, layers, record.observation_statistics.sums
    )
    return replace(record, rollouts=replace(tensors, weights=weights))


def _summarize_episodes(record: Any) -> _RolloutRecord:
    tensors = record.rollouts
    results = EpisodeResults(tensors.returns, to_power_sums(tensors.sums.sum(1)))
    returns, step_counts, observation_sums = results.compute_summary()
    buffers = replace(record.episodes, returns=returns, step_counts=step_counts)
    if buffers.observation_sums is not None:
        buffers.observation_sums = observation_sums
    return replace(record, episodes=buffers)


def _create_step(name: str, function: Callable[[Any], _RolloutRecord]) -> Step:
    return Step(name, function, is_size_generic=False)


@functools.cache  # a step holds its traces
def _get_decoding_step(layers: tuple[InputLayer, ...]) -> Step:
    return _create_step("decoding the weights", functools.partial(_decode_weights, layers=layers))


_AVERAGE_RETURNS = _create_step("averaging the returns", _average_returns)
_DRAW_CONDITIONS = _create_step("drawing the initial conditions", _draw_conditions)
_SUMMARIZE_EPISODES = _create_step("summarizing the episodes", _summarize_episodes)
