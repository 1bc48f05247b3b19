"""Runs the episodes of a network that is too large for registers, with several launches for each step.

A step is one batched matrix-vector product per layer, and one kernel that steps the simulator and computes
the next inputs. Between the launches, the episodes are in the batch's outputs and in two more buffers. The
host cannot tell when the episodes have ended, so it always enqueues `max_step_limit` steps, in which the
thread blocks of finished episodes return at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchswarm.compiler.backends.triton import kernel, primitives
from torchswarm.compiler.backends.triton.graphs import GraphReplayer
from torchswarm.policies.cuda.batch import (
    BatchParameters,
    get_policy_indices,
    get_rollout_indices,
    load_initial_episodes,
    load_rows,
    store_results,
    store_rows,
)
from torchswarm.policies.cuda.layers import LayerSpec, describe_layers
from torchswarm.policies.cuda.source import RolloutModuleBuilder
from torchswarm.policies.kernel import RolloutBatch
from torchswarm.policies.traces import trace_step
from torchswarm.policies.transition import EpisodeState, PolicyTransition

# Every thread block is one warp. In the simulator's kernels, each thread has one rollout.
_ROLLOUTS_PER_BLOCK = tl.constexpr(kernel.WARP_SIZE)
# The units whose weighted sums one thread block computes. An estimate.
_UNITS_PER_BLOCK = tl.constexpr(8)
# The maximum number of each unit's weights that are loaded at once. An estimate.
_MAX_CHUNK_SIZE = 128

_EPISODE_POINTERS = ("is_done", "step_counts", "inputs", "outputs")
_LAYER_POINTERS = ("is_done", "inputs", "outputs")


@triton.jit
def _store_episodes(
    compute_inputs: tl.constexpr,
    batch: BatchParameters,
    arguments: tl.tuple,
    buffers: tl.tuple,
    index: tl.tensor,
    episode: EpisodeState,
) -> None:
    """Stores `episode`, and the network's inputs for the next step."""
    is_done, step_counts, inputs, _ = buffers
    in_batch = index < batch.rollout_count
    store_results(batch, index, episode)
    tl.store(is_done + index, episode.done.to(tl.int32), in_batch)
    tl.store(step_counts + index, episode.step_count, in_batch)
    store_rows(inputs, index, compute_inputs(arguments, episode), in_batch)


@triton.jit
def start_stored_episodes(
    compute_inputs: tl.constexpr,
    batch: BatchParameters,
    arguments: tl.tuple,
    buffers: tl.tuple,
    STATE_SIZE: tl.constexpr,
    SUM_COUNT: tl.constexpr,
) -> None:
    """Stores the episodes before their first step."""
    index = get_rollout_indices(_ROLLOUTS_PER_BLOCK)
    episode = load_initial_episodes(batch, index, STATE_SIZE, SUM_COUNT)
    _store_episodes(compute_inputs, batch, arguments, buffers, index, episode)


@triton.jit
def step_stored_episodes(
    compute_inputs: tl.constexpr,
    apply_outputs: tl.constexpr,
    batch: BatchParameters,
    arguments: tl.tuple,
    buffers: tl.tuple,
    STATE_SIZE: tl.constexpr,
    SUM_COUNT: tl.constexpr,
    INPUT_COUNT: tl.constexpr,
    OUTPUT_COUNT: tl.constexpr,
) -> None:
    """Applies the network's outputs. A thread overwrites only the elements that the same thread has read."""
    is_done, step_counts, inputs, outputs = buffers
    index = get_rollout_indices(_ROLLOUTS_PER_BLOCK)
    in_batch = index < batch.rollout_count
    done = tl.load(is_done + index, in_batch, 1)
    if tl.min(done, 0) == 0:
        initial = load_initial_episodes(batch, index, STATE_SIZE, SUM_COUNT)
        episode = EpisodeState(
            load_rows(batch.final_states, index, STATE_SIZE, in_batch),
            initial.noise_key,
            tl.load(step_counts + index, in_batch),
            initial.step_limit,
            tl.load(batch.returns + index, in_batch),
            done != 0,
            load_rows(batch.sums, index, SUM_COUNT, in_batch),
        )
        input_values = load_rows(inputs, index, INPUT_COUNT, in_batch)
        output_values = load_rows(outputs, index, OUTPUT_COUNT, done == 0)
        next_episode = apply_outputs(arguments, episode, input_values, output_values)
        _store_episodes(compute_inputs, batch, arguments, buffers, index, next_episode)


@triton.jit
def apply_stored_layer(
    apply_activation: tl.constexpr,
    batch: BatchParameters,
    arguments: tl.tuple,
    buffers: tl.tuple,
    sizes: tl.tuple,
    CHUNK_SIZE: tl.constexpr,
    IS_HIDDEN: tl.constexpr,
) -> None:
    """Computes a block of one rollout's units, in the dtype of the layer's inputs.

    The order of each sum depends only on `fan_in`. The sizes are run-time values, which keeps the compiler
    from choosing the tile's layout by the alignment of the weights.
    """
    is_done, inputs, outputs = buffers
    offset, fan_in, fan_out = sizes
    thread_block = tl.program_id(0).to(tl.int64)
    blocks_per_rollout = (fan_out + _UNITS_PER_BLOCK - 1) // _UNITS_PER_BLOCK
    rollout = thread_block // blocks_per_rollout
    if tl.load(is_done + rollout) == 0:
        matrix = batch.weights + get_policy_indices(batch, rollout) * batch.dim + offset
        units = thread_block % blocks_per_rollout * _UNITS_PER_BLOCK + tl.arange(0, _UNITS_PER_BLOCK)
        is_unit = units < fan_out
        partial_sums = tl.zeros((_UNITS_PER_BLOCK, CHUNK_SIZE), inputs.dtype.element_ty)
        first_column = tl.full((), 0, tl.int64)
        while first_column < fan_in:
            columns = first_column + tl.arange(0, CHUNK_SIZE)[None, :]
            values = tl.load(inputs + rollout * fan_in + columns, columns < fan_in, 0)
            is_weight = is_unit[:, None] & (columns < fan_in)
            weights = tl.load(matrix + units[:, None] * fan_in + columns, is_weight, 0)
            partial_sums += weights.to(values.dtype) * values
            first_column += CHUNK_SIZE
        bias = tl.load(matrix + fan_in * fan_out + units, is_unit, 0).to(partial_sums.dtype)
        results = (tl.sum(partial_sums, 1) + bias).to(outputs.dtype.element_ty)
        if IS_HIDDEN:
            results = apply_activation(arguments, results)
        tl.store(outputs + rollout * fan_out + units, results, is_unit)


class StepwiseEpisodeKernel:
    """An `EpisodeKernel` that replays the launches of a step as a CUDA graph."""

    def __init__(self, transition: PolicyTransition, dtype: torch.dtype) -> None:
        traces = trace_step(transition, dtype)
        self.nodes = traces.simulator_nodes
        self._transition = transition
        self._layers = describe_layers(transition, dtype)
        self._builder = RolloutModuleBuilder()
        self._builder.add_step_traces(traces)
        self._add_episode_kernels()
        for name, layer in {_get_kernel_name(layer): layer for layer in self._layers}.items():
            self._add_layer_kernel(name, layer)
        self._module = self._builder.load_module(
            start_stored_episodes, step_stored_episodes, apply_stored_layer
        )

    def bind(self, batch: RolloutBatch) -> Callable[[], None]:
        rollout_count = batch.rollout_count
        allocate = functools.partial(batch.returns.new_empty, rollout_count)
        if batch.final_states is None:
            batch = batch._replace(final_states=allocate(self._transition.simulator.state_size))
        parameters = BatchParameters.from_batch(batch)
        is_done = allocate(dtype=torch.int32)
        step_counts = allocate(dtype=torch.int32)
        values = [allocate(self._layers[0].fan_in)]  # the inputs, and then the results of each layer
        values += [allocate(layer.fan_out, dtype=layer.result_dtype) for layer in self._layers]

        def bind_kernel(
            name: str, grid_size: int, pointers: Sequence[Tensor], integers: Sequence[int] = ()
        ) -> kernel.KernelLaunch:
            arguments = self._builder.get_kernel_arguments(parameters, pointers, integers)
            function = getattr(self._module, name)
            return kernel.KernelLaunch(function, grid_size, arguments, warp_count=1, contract=True)

        step_launches = []
        for index, layer in enumerate(self._layers):
            grid_size = rollout_count * triton.cdiv(layer.fan_out, _UNITS_PER_BLOCK.value)
            pointers = (is_done, values[index], values[index + 1])
            sizes = (layer.offset, layer.fan_in, layer.fan_out)
            step_launches.append(bind_kernel(_get_kernel_name(layer), grid_size, pointers, sizes))
        grid_size = triton.cdiv(rollout_count, _ROLLOUTS_PER_BLOCK.value)
        episode_buffers = (is_done, step_counts, values[0], values[-1])
        launch_start = bind_kernel("start_episodes", grid_size, episode_buffers)
        step_launches.append(bind_kernel("step_episodes", grid_size, episode_buffers))

        def launch_step() -> None:
            for launch in step_launches:
                launch()

        replay_steps = GraphReplayer(launch_step, batch.returns.device)

        def run_batch() -> None:
            if rollout_count:  # torch warns about an empty graph
                launch_start()
                replay_steps(batch.max_step_limit)

        return run_batch

    def _add_episode_kernels(self) -> None:
        transition = self._transition
        operands = f"batch, arguments, {primitives.format_tuple(_EPISODE_POINTERS)}"
        episode_sizes = f"{transition.simulator.state_size}, {transition.sum_count}"
        network_sizes = f"{self._layers[0].fan_in}, {self._layers[-1].fan_out}"
        start_call = f"start_stored_episodes(compute_inputs, {operands}, {episode_sizes})"
        step_operands = f"{operands}, {episode_sizes}, {network_sizes}"
        step_call = f"step_stored_episodes(compute_inputs, apply_outputs, {step_operands})"
        self._builder.add_kernel("start_episodes", [start_call], _EPISODE_POINTERS)
        self._builder.add_kernel("step_episodes", [step_call], _EPISODE_POINTERS)

    def _add_layer_kernel(self, name: str, layer: LayerSpec) -> None:
        sizes = ("offset", "fan_in", "fan_out")
        buffers = primitives.format_tuple(_LAYER_POINTERS)
        operands = f"batch, arguments, {buffers}, {primitives.format_tuple(sizes)}"
        call = (
            f"apply_stored_layer(apply_activation, {operands}, {_get_chunk_size(layer)}, {layer.is_hidden})"
        )
        self._builder.add_kernel(name, [call], _LAYER_POINTERS, sizes)


def _get_chunk_size(layer: LayerSpec) -> int:
    return min(triton.next_power_of_2(layer.fan_in), _MAX_CHUNK_SIZE)


def _get_kernel_name(layer: LayerSpec) -> str:
    """Layers whose kernels would be identical share a name, so that the kernel is compiled once."""
    kind = "hidden" if layer.is_hidden else "output"
    return f"{kind}_layer{_get_chunk_size(layer)}"
