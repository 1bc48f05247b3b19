"""Compiles and launches the CPU episode loop, which `codegen` emits."""

from __future__ import annotations

import array
import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchswarm.compiler.backends.llvm import jit, openmp
from torchswarm.policies.cpu.blocks import BlockPlan, plan_blocks
from torchswarm.policies.cpu.codegen import EpisodeLoopArguments, EpisodeLoopSpec, emit_episode_loop
from torchswarm.policies.cpu.network import NetworkSpec
from torchswarm.policies.kernel import RolloutBatch
from torchswarm.policies.networks import MLPNetwork
from torchswarm.policies.traces import trace_step
from torchswarm.policies.transition import PolicyTransition

_pack_arguments = struct.Struct(f"{len(EpisodeLoopArguments._fields)}q").pack


class LLVMEpisodeKernel:
    """The `EpisodeKernel` of the LLVM backend."""

    def __init__(self, transition: PolicyTransition, dtype: torch.dtype) -> None:
        network = transition.network
        assert isinstance(network, MLPNetwork)
        traces = trace_step(transition, dtype)
        self.nodes = traces.simulator_nodes
        self._network_spec = NetworkSpec(
            layer_sizes=network.sizes,
            activation_program=None if network.activation == "tanh" else traces.activation.program,
            dtype=dtype,
            inner_dtype=transition.get_inner_dtype(dtype),
            is_wide=transition.is_wide,
            register_bytes=jit.get_register_bytes(),
        )
        self._create_spec = functools.partial(
            EpisodeLoopSpec,
            observation_program=traces.observation.program,
            step_program=traces.step.program,
            network=self._network_spec,
            state_size=transition.simulator.state_size,
            sum_count=transition.sum_count,
        )
        # The kernel reads these tables by address, so this object must keep them alive.
        self._argument_tables = [
            array.array("q", [argument.bits for argument in traced.arguments]) for traced in traces
        ]
        self._argument_addresses = [table.buffer_info()[0] for table in self._argument_tables]
        self._last_plan: tuple[tuple[object, ...], BlockPlan] | None = None
        self._variant_by_lanes: dict[int, _KernelVariant] = {}

    def bind(self, batch: RolloutBatch) -> Callable[[], None]:
        lanes, block_size, thread_count = self._get_plan(batch)
        if lanes not in self._variant_by_lanes:
            self._variant_by_lanes[lanes] = _compile_variant(self._create_spec(lanes=lanes))
        entry, scratch_bytes = self._variant_by_lanes[lanes]
        # torch aligns the allocation to a cache line.
        scratch = batch.weights.new_empty(thread_count * scratch_bytes, dtype=torch.uint8)
        arguments = _pack_arguments(  # in the order of `EpisodeLoopArguments`
            thread_count,
            batch.weights.data_ptr(),
            batch.conditions.states.data_ptr(),
            batch.conditions.noise_keys.data_ptr(),
            batch.step_limits.data_ptr(),
            batch.is_active.data_ptr(),
            batch.returns.data_ptr(),
            0 if batch.sums is None else batch.sums.data_ptr(),
            0 if batch.final_states is None else batch.final_states.data_ptr(),
            scratch.data_ptr(),
            batch.rollout_count,
            block_size,
            batch.episodes_per_policy,
            batch.conditions.noise_keys.shape[0],
            batch.group_size,
            batch.max_step_limit,
            *self._argument_addresses,
        )
        return _BoundKernel(entry, arguments, thread_count, (self, batch, scratch))

    def _get_plan(self, batch: RolloutBatch) -> BlockPlan:
        """Reuses the last plan for a batch of the same sizes, as planning takes several microseconds."""
        key = (batch.returns.shape, batch.max_step_limit, openmp.get_max_thread_count())
        cached = self._last_plan
        if cached is None or cached[0] != key:
            cached = self._last_plan = (key, plan_blocks(self._network_spec, batch))
        return cached[1]


class _KernelVariant(NamedTuple):
    """The episode loop, compiled for one number of lanes."""

    entry: openmp.ParallelFunction
    scratch_bytes: int  # per thread


@dataclass(slots=True)
class _BoundKernel:
    entry: openmp.ParallelFunction
    arguments: bytes
    thread_count: int
    referenced_objects: object  # the owners of the addresses in `arguments`

    def __call__(self) -> None:
        self.entry(self.arguments, self.thread_count)


def build_kernel(transition: PolicyTransition, dtype: torch.dtype) -> LLVMEpisodeKernel:
    """The entry point that `compile_episode_kernel` calls."""
    return LLVMEpisodeKernel(transition, dtype)


def _compile_variant(spec: EpisodeLoopSpec) -> _KernelVariant:
    # The wide layout unrolls its own loops, and compiles in half the time without LLVM's unrolling pipeline.
    unroll_loops = not spec.network.is_wide
    source = jit.KernelSource(repr(spec), [functools.partial(emit_episode_loop, spec)], unroll_loops)
    entry = openmp.ParallelFunction(*jit.compile_kernels(source)[0])
    return _KernelVariant(entry, spec.scratch_bytes)
