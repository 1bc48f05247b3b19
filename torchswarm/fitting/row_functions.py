"""Runs the library's torch functions of one fit's small matrices, on a CPU as a kernel with a fit per lane.

Eager torch is slow at such functions, both for one fit and for many.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.trace import PLACEHOLDER_BATCH_SIZES
from torchswarm.compiler.frontend.unroll import unroll_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import Node, ScalarProgram
from torchswarm.compiler.runtime.dispatch import get_backend, get_backend_module
from torchswarm.fitting.levenberg_marquardt import Layout, get_layout

MAX_COMPILED_PARAMETERS = 20  # with more, a kernel takes many seconds to compile; chosen empirically


class RowFunction(NamedTuple):
    """`function(layout, *inputs)`, which maps matrices [n, width] to a tuple of them, row by row."""

    function: Callable[..., Any]
    parameter_count: int
    dtype: torch.dtype
    input_widths: tuple[int, ...]

    def trace(self) -> ScalarProgram:
        """Returns a program of the inputs "input0", "input1" and so on, which has no run-time arguments."""
        batch_size = PLACEHOLDER_BATCH_SIZES[0]
        inputs = {
            f"input{k}": Array((batch_size, width), self.dtype) for k, width in enumerate(self.input_widths)
        }
        function = functools.partial(self.function, get_layout(self.parameter_count))
        program, arguments = unroll_function(function, inputs, batch_size)
        nodes = [
            Node("literal", node.dtype, value=repr(arguments[node.value].value))
            if node.op == "argument"
            else node
            for node in program.nodes
        ]
        return program._replace(nodes=tuple(nodes))


def apply_row_function(
    function: Callable[..., Sequence[Tensor]],
    layout: Layout,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """Writes the results of `function(layout, *inputs)` to `outputs`, converted to their dtypes.

    Args:
        function: A `RowFunction`'s function.
        layout: Its first argument.
        inputs: Matrices [n, width] of one dtype. One with a single row is repeated.
        outputs: Contiguous tensors [n, ...], each with as many elements as its result.
    """
    first_input = inputs[0]
    if layout.parameter_count <= MAX_COMPILED_PARAMETERS and get_backend(first_input.device) == "llvm":
        widths = tuple([matrix.shape[1] for matrix in inputs])
        row_function = RowFunction(function, layout.parameter_count, first_input.dtype, widths)
        get_backend_module("llvm", "fitting", "row_kernel").run_row_function(row_function, inputs, outputs)
        return
    results = function(layout, *(matrix.expand(len(outputs[0]), -1) for matrix in inputs))
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result.reshape(output.shape))
