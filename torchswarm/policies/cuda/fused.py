"""Runs whole episodes in one launch, with the policy's weights and the simulator's state in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from torchswarm.compiler.backends.triton import kernel, primitives
from torchswarm.compiler.ir.scalars import Node
from torchswarm.policies.cuda import tiles
from torchswarm.policies.cuda.batch import (
    BatchParameters,
    get_policy_indices,
    get_rollout_indices,
    load_initial_episodes,
    load_rows,
    store_results,
)
from torchswarm.policies.cuda.layers import LayerSpec, describe_layers
from torchswarm.policies.cuda.registers import TilePlan, pad_size
from torchswarm.policies.cuda.source import RolloutModuleBuilder
from torchswarm.policies.kernel import RolloutBatch
from torchswarm.policies.traces import trace_step
from torchswarm.policies.transition import PolicyTransition


@triton.jit
def run_rollouts(
    load_policies: tl.constexpr,
    step_episodes: tl.constexpr,
    batch: BatchParameters,
    arguments: tl.tuple,
    ROLLOUTS_PER_BLOCK: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    SUM_COUNT: tl.constexpr,
) -> None:
    """Each thread block repeats `step_episodes` until all of its episodes are done."""
    index = get_rollout_indices(ROLLOUTS_PER_BLOCK)
    policies = load_policies(batch, index)
    episode = load_initial_episodes(batch, index, STATE_SIZE, SUM_COUNT)
    while tl.min(episode.done.to(tl.int32), 0) == 0:  # several episodes are always within one warp
        episode = step_episodes(arguments, episode, policies)
    store_results(batch, index, episode)


@dataclass(frozen=True)
class FusedEpisodeKernel:
    """An `EpisodeKernel` that launches `run_rollouts`."""

    nodes: tuple[Node, ...]
    builder: RolloutModuleBuilder
    entry_point: triton.JITFunction
    plan: TilePlan

    def bind(self, batch: RolloutBatch) -> Callable[[], None]:
        arguments = self.builder.get_kernel_arguments(BatchParameters.from_batch(batch))
        grid_size = triton.cdiv(batch.rollout_count, self.plan.rollouts_per_block)
        return kernel.KernelLaunch(
            self.entry_point, grid_size, arguments, self.plan.warp_count, contract=True
        )


def build_thread_kernel(transition: PolicyTransition, dtype: torch.dtype) -> FusedEpisodeKernel:
    """Each thread runs one rollout, with the network unrolled into the trace of the step."""
    dim = transition.network.dim
    traced = transition.trace_function(transition.step_episodes, dtype, weights=dim)
    builder = RolloutModuleBuilder()
    builder.add_program("step_episodes", traced)
    builder.add_function(
        "load_policies",
        ["batch", "index"],
        [f"return load_rows(batch.weights, get_policy_indices(batch, index), {dim})"],
    )
    plan = TilePlan(threads_per_rollout=1)
    _add_entry_point(builder, "rollout", transition, plan)
    module = builder.load_module(run_rollouts, load_rows, get_policy_indices)
    return FusedEpisodeKernel(traced.program.nodes, builder, module.rollout, plan)


def build_tile_kernel(transition: PolicyTransition, dtype: torch.dtype, plan: TilePlan) -> FusedEpisodeKernel:
    """Several threads share each rollout's matrices, and each of them repeats the simulator's step."""
    traces = trace_step(transition, dtype)
    layers = describe_layers(transition, dtype)
    builder = RolloutModuleBuilder()
    builder.add_step_traces(traces)
    builder.add_function("load_policies", ["batch", "index"], _emit_tile_loads(layers, plan))
    builder.add_function("step_episodes", ["arguments", "episode", "layers"], _emit_tile_step(layers))
    _add_entry_point(builder, "tiled_rollout", transition, plan)
    module = builder.load_module(
        run_rollouts,
        tiles.load_layer,
        tiles.stack_inputs,
        tiles.apply_hidden_layer,
        tiles.clear_padding,
        tiles.apply_output_layer,
    )
    return FusedEpisodeKernel(traces.simulator_nodes, builder, module.tiled_rollout, plan)


def _add_entry_point(
    builder: RolloutModuleBuilder, name: str, transition: PolicyTransition, plan: TilePlan
) -> None:
    sizes = f"{plan.rollouts_per_block}, {transition.simulator.state_size}, {transition.sum_count}"
    builder.add_kernel(name, [f"run_rollouts(load_policies, step_episodes, batch, arguments, {sizes})"])


def _emit_tile_loads(layers: Sequence[LayerSpec], plan: TilePlan) -> list[str]:
    """Returns the body of `load_policies`, whose result has a matrix and a bias for each layer."""
    calls = []
    for layer in layers:
        sizes = f"{layer.fan_in}, {layer.fan_out}, {pad_size(layer.fan_in)}, {pad_size(layer.fan_out)}"
        options = f"{plan.rollouts_per_block}, {primitives.format_type(layer.dtype)}, {layer.is_hidden}"
        calls.append(f"load_layer(batch, {layer.offset}, {sizes}, {options})")
    return [f"return {primitives.format_tuple(calls)}"]


def _emit_tile_step(layers: Sequence[LayerSpec]) -> list[str]:
    """Returns the body of `step_episodes`, which is `PolicyTransition.step_episodes` on tiles."""
    *hidden_layers, output_layer = layers
    body = [
        "inputs = compute_inputs(arguments, episode)",
        f"values = stack_inputs(inputs, {pad_size(layers[0].fan_in)})",
    ]
    for index, layer in enumerate(hidden_layers):
        body += [
            f"sums = apply_hidden_layer(layers[{index}], values)",
            f"values = apply_activation(arguments, sums.to({primitives.format_type(layer.result_dtype)}))",
            f"values = clear_padding(values, {layer.fan_out})",
        ]
    output_type = primitives.format_type(output_layer.result_dtype)
    output_weights = f"layers[{len(hidden_layers)}]"
    return [
        *body,
        f"outputs = apply_output_layer({output_weights}, values, {output_layer.fan_out}, {output_type})",
        "return apply_outputs(arguments, episode, inputs, outputs)",
    ]
