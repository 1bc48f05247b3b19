"""Compiles and launches a `RowFunction`, with one row in each SIMD lane."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from torchswarm.compiler.backends.llvm import jit, openmp, primitives
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder
from torchswarm.fitting.row_functions import RowFunction

_MIN_ROWS_PER_THREAD = 1000  # with fewer, waking a thread costs more than it saves; chosen empirically


def run_row_function(row_function: RowFunction, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """The implementation of `apply_row_function`."""
    row_count = outputs[0].shape[0]
    thread_count = openmp.get_thread_count(row_count // _MIN_ROWS_PER_THREAD)
    arguments = [thread_count, row_count]
    for matrix in inputs:
        row_stride, column_stride = matrix.stride()
        arguments += [matrix.data_ptr(), row_stride if matrix.shape[0] > 1 else 0, column_stride]
    arguments += [output.data_ptr() for output in outputs]
    entry = _compile_row_function(row_function, tuple([output.dtype for output in outputs]))
    entry(array.array("q", arguments).tobytes(), thread_count)


@functools.cache
def _compile_row_function(
    row_function: RowFunction, output_dtypes: tuple[torch.dtype, ...]
) -> openmp.ParallelFunction:
    """The function is traced only if the kernel is not in the disk cache."""
    description = f"{row_function.function.__qualname__} {row_function[1:]} {output_dtypes}"
    source = jit.KernelSource(description, [functools.partial(_emit_row_loop, row_function, output_dtypes)])
    return openmp.ParallelFunction(*jit.compile_kernels(source)[0])


def _emit_row_loop(
    row_function: RowFunction, output_dtypes: Sequence[torch.dtype], module: ir.Module, name: str
) -> None:
    """Adds the function `name`, whose parameter is the address of the arguments of `run_row_function`."""
    dtype = row_function.dtype
    lane_count = jit.get_register_bytes() // dtype.itemsize
    program = row_function.trace()
    with FunctionBuilder(module, name, 1) as function:
        table = function.make_array(function.parameters[0], torch.int64, invariant=True)
        arguments = (table[index] for index in range(2 + 3 * len(program.inputs) + len(output_dtypes)))
        requested_thread_count, row_count, *tensor_arguments = arguments
        thread_index, thread_count = openmp.emit_team_query(function, requested_thread_count)
        end_row = row_count * (thread_index + 1) // thread_count
        with function.emit_loop(row_count * thread_index // thread_count, end_row, lane_count) as first_row:
            inputs: dict[str, Any] = {}
            for parameter, node_indices in program.inputs:
                address, row_stride, column_stride, *tensor_arguments = tensor_arguments
                matrix = function.make_array(address, dtype)
                transposed = function.allocate_array(dtype, len(node_indices) * lane_count)
                with function.emit_loop(0, lane_count) as lane:  # surplus lanes repeat the last row
                    offset = (first_row + lane).minimum(end_row - 1) * row_stride
                    for column, node_index in enumerate(node_indices):
                        if node_index is not None:
                            transposed[lane + column * lane_count] = matrix[offset + column_stride * column]
                inputs[parameter] = [
                    transposed.load(k * lane_count, lane_count) for k in range(len(node_indices))
                ]

            results = primitives.emit_program(function, program, table, **inputs)
            for address, output_dtype, columns in zip(tensor_arguments, output_dtypes, results, strict=True):
                output = function.make_array(address, output_dtype)
                transposed = function.allocate_array(dtype, len(columns) * lane_count)
                for column, value in enumerate(columns):
                    transposed.store(column * lane_count, value.broadcast(lane_count))
                with function.emit_loop(0, (end_row - first_row).minimum(lane_count)) as lane:
                    offset = (first_row + lane) * len(columns)
                    for column in range(len(columns)):
                        output[offset + column] = transposed[lane + column * lane_count]
