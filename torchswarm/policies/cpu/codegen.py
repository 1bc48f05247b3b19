"""Emits the LLVM IR of the episode loop.

A rollout is one episode of one policy, and a block is at most one rollout per SIMD lane of the
simulator. Each thread runs a block until all of its episodes are done, and then takes its next block.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import openmp, primitives
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Variable, load_record
from torchswarm.compiler.backends.llvm.values import Value
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.scalars import ScalarProgram
from torchswarm.policies.cpu.narrow_layers import NarrowNetworkEmitter
from torchswarm.policies.cpu.network import CACHE_LINE_BYTES, ActivationEmitter, NetworkEmitter, NetworkSpec
from torchswarm.policies.cpu.wide_layers import WideNetworkEmitter
from torchswarm.policies.transition import EpisodeState


class EpisodeLoopArguments(NamedTuple):
    """The kernel's runtime arguments, each an int64. See `RolloutBatch` for the shapes."""

    thread_count: int
    weights_address: int
    initial_states_address: int
    noise_keys_address: int
    step_limits_address: int
    is_active_address: int
    returns_address: int
    sums_address: int
    final_states_address: int  # 0 if the final states are not stored
    scratch_address: int
    rollout_count: int
    block_size: int  # the number of rollouts in a block, at most `EpisodeLoopSpec.lanes`
    episodes_per_policy: int
    condition_count: int
    group_size: int
    max_step_limit: int
    observation_arguments_address: int
    activation_arguments_address: int
    step_arguments_address: int


class EpisodeLoopSpec(NamedTuple):
    """Everything that determines the generated code. Its `repr` is the kernel's cache key."""

    observation_program: ScalarProgram
    step_program: ScalarProgram
    network: NetworkSpec
    state_size: int
    sum_count: int
    lanes: int

    @property
    def dtype(self) -> torch.dtype:
        return self.network.dtype

    @property
    def emitter_class(self) -> type[WideNetworkEmitter | NarrowNetworkEmitter]:
        return WideNetworkEmitter if self.network.is_wide else NarrowNetworkEmitter

    @property
    def scratch_bytes(self) -> int:
        """The size of one thread's scratch memory, in whole cache lines."""
        byte_count = self.emitter_class.count_scratch_bytes(self.network, self.lanes)
        return math.ceil(byte_count / CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def emit_episode_loop(spec: EpisodeLoopSpec, module: ir.Module, name: str) -> None:
    """Adds the function `name` to `module`. Its parameter is the address of the `EpisodeLoopArguments`."""
    with FunctionBuilder(module, name, 1) as function:
        _EpisodeLoopEmitter(function, spec).emit_blocks()


class _EpisodeLoopEmitter:
    def __init__(self, function: FunctionBuilder, spec: EpisodeLoopSpec) -> None:
        self._function = function
        self._spec = spec
        argument_table = function.make_array(function.parameters[0], torch.int64, invariant=True)
        arguments = load_record(EpisodeLoopArguments, argument_table)
        self._arguments = arguments
        self._thread_index, self._thread_count = openmp.emit_team_query(function, arguments.thread_count)
        self._initial_states = function.make_array(arguments.initial_states_address, spec.dtype)
        self._noise_keys = function.make_array(arguments.noise_keys_address, torch.int32)
        self._step_limits = function.make_array(arguments.step_limits_address, torch.int32)
        self._is_active = function.make_array(arguments.is_active_address, torch.int32)
        self._block_policies = function.allocate_array(torch.int64, spec.lanes)
        self._block_states = function.allocate_array(spec.dtype, spec.state_size * spec.lanes)
        self._block_keys = function.allocate_array(torch.int32, 2 * spec.lanes)
        self._block_limits = function.allocate_array(torch.int32, spec.lanes)
        activation_arguments = function.make_array(
            arguments.activation_arguments_address, torch.int64, invariant=True
        )
        activation = ActivationEmitter(function, spec.network.activation_program, activation_arguments)
        scratch_address = arguments.scratch_address + self._thread_index * spec.scratch_bytes
        self._network: NetworkEmitter = spec.emitter_class(
            function, spec.network, spec.lanes, scratch_address, activation
        )

    def emit_blocks(self) -> None:
        """Emits the loop over one thread's blocks."""
        function = self._function
        rollout_count = self._arguments.rollout_count
        block_size = self._arguments.block_size
        start = self._thread_index * block_size
        with function.emit_loop(start, rollout_count, self._thread_count * block_size) as first_rollout:
            valid_lane_count = (rollout_count - first_rollout).minimum(block_size)
            self._emit_gather(first_rollout, valid_lane_count)
            self._network.emit_weight_packing(
                self._arguments.weights_address, self._block_policies, self._block_limits
            )
            variables = records.map_leaves(function.make_variable, self._load_initial_state())
            self._emit_steps(variables)
            self._store_results(variables, first_rollout, valid_lane_count)

    def _emit_gather(self, first_rollout: Value, valid_lane_count: Value) -> None:
        """Collects each lane's policy index, initial state, noise key and step limit."""
        spec = self._spec
        arguments = self._arguments
        lanes = spec.lanes
        with self._function.emit_loop(0, lanes) as lane:
            # Surplus lanes repeat the last rollout, with a step limit of 0.
            rollout_index = first_rollout + lane.minimum(valid_lane_count - 1)
            self._block_policies[lane] = rollout_index // arguments.episodes_per_policy
            condition_index = rollout_index % arguments.condition_count
            for component in range(spec.state_size):
                value = self._initial_states[condition_index * spec.state_size + component]
                self._block_states[component * lanes + lane] = value
            key_low = self._noise_keys[condition_index * 2]
            key_high = self._noise_keys[condition_index * 2 + 1]
            self._block_keys[lane] = key_low
            self._block_keys[lanes + lane] = key_high
            group = rollout_index // arguments.group_size
            step_limit = self._step_limits[group]
            is_active = (self._is_active[group] > 0) & (lane < valid_lane_count)
            self._block_limits[lane] = is_active.select(step_limit, step_limit.coerce_operand(0))

    def _load_initial_state(self) -> EpisodeState:
        spec = self._spec
        lanes = spec.lanes

        def create_zeros(dtype: torch.dtype) -> Value:
            return self._function.constant(0, dtype).broadcast(lanes)

        step_limits = self._block_limits.load(0, lanes)
        return EpisodeState(
            state=tuple(
                self._block_states.load(component * lanes, lanes) for component in range(spec.state_size)
            ),
            noise_key=(self._block_keys.load(0, lanes), self._block_keys.load(lanes, lanes)),
            step_count=create_zeros(torch.int32),
            step_limit=step_limits,
            total_reward=create_zeros(spec.dtype),
            done=step_limits < 1,
            sums=(create_zeros(torch.float64),) * spec.sum_count,
        )

    def _emit_steps(self, variables: EpisodeState) -> None:
        """Emits the loop that updates `variables` until every lane is done."""
        function = self._function
        spec = self._spec
        arguments = self._arguments
        is_running = function.make_variable(~variables.done.value.all())
        with function.emit_loop(0, arguments.max_step_limit, condition=is_running) as step_index:
            episode = records.map_leaves(lambda variable: variable.value, variables)
            observation_arguments = function.make_array(
                arguments.observation_arguments_address, torch.int64, invariant=True
            )
            shared_values: dict[Hashable, Value] = {}  # `observe` and `step` often need the same sines
            inputs = primitives.emit_program(
                function, spec.observation_program, observation_arguments, shared_values, episode=episode
            )
            step_arguments = function.make_array(
                arguments.step_arguments_address, torch.int64, invariant=True
            )
            outputs = self._network.emit_forward_pass(inputs, episode.done, step_index)
            next_episode = primitives.emit_program(
                function,
                spec.step_program,
                step_arguments,
                shared_values,
                episode=episode,
                inputs=inputs,
                outputs=outputs,
            )
            next_values = records.get_leaves(next_episode).values()
            for variable, value in zip(records.get_leaves(variables).values(), next_values, strict=True):
                variable.value = value.broadcast(spec.lanes)
            is_running.value = ~next_episode.done.all()

    def _store_results(self, variables: EpisodeState, first_rollout: Value, valid_lane_count: Value) -> None:
        """Stores the returns, the sums and any final states of the lanes that are not surplus."""
        function = self._function
        spec = self._spec
        arguments = self._arguments
        self._store_rows(
            arguments.returns_address, spec.dtype, [variables.total_reward], first_rollout, valid_lane_count
        )
        self._store_rows(
            arguments.sums_address, torch.float64, variables.sums, first_rollout, valid_lane_count
        )
        with function.emit_if(arguments.final_states_address > 0):
            self._store_rows(
                arguments.final_states_address, spec.dtype, variables.state, first_rollout, valid_lane_count
            )

    def _store_rows(
        self,
        address: Value,
        dtype: torch.dtype,
        columns: Sequence[Variable],
        first_rollout: Value,
        row_count: Value,
    ) -> None:
        """Transposes a vector per column into the rows of the matrix [rollouts, columns] at `address`."""
        if not columns:
            return
        function = self._function
        lanes = self._spec.lanes
        staged = function.allocate_array(dtype, len(columns) * lanes)
        for index, variable in enumerate(columns):
            staged.store(index * lanes, variable.value)
        matrix = function.make_array(address, dtype)
        with function.emit_loop(0, row_count) as lane, function.emit_loop(0, len(columns)) as column:
            matrix[(first_rollout + lane) * len(columns) + column] = staged[column * lanes + lane]
