"""Emits the pass over the samples, which computes the `Sums` of all lanes at their trial points.

The model's outputs for a block of samples are stored, and a second function then adds their products to the
sums. In one loop, the model and the sums would compete for registers.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import primitives
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder
from torchswarm.compiler.backends.llvm.values import Value
from torchswarm.fitting.cpu.scratch import Scratch, ScratchLayout, load_arguments
from torchswarm.fitting.levenberg_marquardt import LAG_COUNT, Outcome, Sums, get_layout
from torchswarm.fitting.tracing import RESIDUAL_OUTPUT, ROW_BUFFER, SampleProgram, Summand, list_summands

_MAX_SUMS_PER_LOOP = 13  # leaves three of AVX2's 16 registers for the factors


def emit_sample_loop(program: SampleProgram, module: ir.Module, name: str) -> None:
    """Adds the function `name`, whose parameters are the addresses of the `Arguments` and the `Scratch`."""
    layout = get_layout(program.parameter_count)
    scratch_layout = ScratchLayout(program.parameter_count, program.dtype)
    lane_count = scratch_layout.lane_count
    with FunctionBuilder(module, name, 2) as function:
        arguments = load_arguments(function)
        scratch_address = function.parameters[1]
        scratch = scratch_layout.make_scratch(function, scratch_address)
        constants = function.make_array(arguments.constants_address, program.dtype, invariant=True)
        model_arguments = function.make_array(arguments.model_arguments_address, torch.int64, invariant=True)
        emitter = primitives.NodeEmitter(function, program.nodes, model_arguments)
        values: dict[int, Value] = {}

        def emit_node(index: int) -> Value:
            node = program.nodes[index]
            if node.op == "input":
                return scratch.state.load((layout.get_width(Outcome) + node.value) * lane_count, lane_count)
            if node.op != "load":
                return emitter.emit_node(index, values)
            offset = values[node.args[0]]
            if node.value == ROW_BUFFER:
                return scratch.row.load(offset * lane_count, lane_count)
            return constants[offset]

        zeros = function.constant(0.0, program.dtype).broadcast(lane_count)
        with function.emit_loop(0, layout.get_width(Sums)) as column:
            scratch.sums.store(column * lane_count, zeros)
        for lag in range(1, LAG_COUNT):
            scratch.block.store(scratch_layout.get_block_offset(-lag, RESIDUAL_OUTPUT), zeros)
        for index in program.invariant_indices:
            values[index] = emit_node(index)

        with function.emit_loop(0, arguments.sample_count, scratch_layout.block_samples) as first_sample:
            block_size = (arguments.sample_count - first_sample).minimum(scratch_layout.block_samples)
            with function.emit_loop(0, block_size) as sample:
                for index in program.loop_indices:
                    is_counter = program.nodes[index].op == "axis"
                    values[index] = first_sample + sample if is_counter else emit_node(index)
                for output, index in enumerate(program.outputs):
                    offset = scratch_layout.get_block_offset(sample, output)
                    scratch.block.store(offset, values[index].broadcast(lane_count))
            function.emit_call(arguments.accumulation_address, scratch_address, block_size)


def emit_accumulation(scratch_layout: ScratchLayout, module: ir.Module, name: str) -> None:
    """Adds the function `name`, whose parameters are the address of the `Scratch` and its block's size."""
    lane_count = scratch_layout.lane_count
    summands = list(enumerate(list_summands(scratch_layout.parameter_count)))
    loop_count = math.ceil(len(summands) / _MAX_SUMS_PER_LOOP)
    with FunctionBuilder(module, name, 2) as function:
        scratch_address, block_size = function.parameters
        scratch = scratch_layout.make_scratch(function, scratch_address)
        with function.emit_loop(0, lane_count, scratch_layout.register_lanes) as lane:
            for group in itertools.batched(summands, math.ceil(len(summands) / loop_count)):
                _emit_sums(function, scratch_layout, scratch, dict(group), lane, block_size)
        for lag in range(1, LAG_COUNT):  # the last residuals precede the next block, if there is one
            offset = scratch_layout.get_block_offset(scratch_layout.block_samples - lag, RESIDUAL_OUTPUT)
            residuals = scratch.block.load(offset, lane_count)
            scratch.block.store(scratch_layout.get_block_offset(-lag, RESIDUAL_OUTPUT), residuals)


def _emit_sums(
    function: FunctionBuilder,
    scratch_layout: ScratchLayout,
    scratch: Scratch,
    summands: dict[int, Summand],
    lane: Value,
    block_size: Value,
) -> None:
    """Emits one loop over the block, for one register of lanes and the `summands` of some columns."""
    register_lanes = scratch_layout.register_lanes
    offsets = {column: lane + column * scratch_layout.lane_count for column in summands}
    totals = {
        column: function.make_variable(scratch.sums.load(offset, register_lanes))
        for column, offset in offsets.items()
    }
    with function.emit_loop(0, block_size) as sample:

        @functools.cache
        def load_output(output: int, lag: int) -> Value:
            return scratch.block.load(
                lane + scratch_layout.get_block_offset(sample - lag, output), register_lanes
            )

        for column, (first, second, lag) in summands.items():
            term = load_output(first, 0)
            if second is not None:
                term = term * load_output(second, lag)
            totals[column].value = totals[column].value + term
    for column, offset in offsets.items():
        scratch.sums.store(offset, totals[column].value)
