"""Runs a function's compiled program directly, so that no fallback to eager torch can hide a fault."""

from typing import NamedTuple

import torch

from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.compiler.ir.schedule import schedule_loops
from torchswarm.compiler.runtime.dispatch import get_driver


class Outcome(NamedTuple):
    name: str  # of the operator
    status: str  # "match", "fallback", "mismatch", "crash", or "invalid" if eager torch rejects the case
    detail: str | None = None


def run_compiled(function, inputs, row_count=0, backend="llvm"):
    """Returns the list of tensors that `function(*inputs)` returns, or raises `TraceError`.

    Axes of length `row_count` are split into blocks, as a batch of points is.
    """
    tensors = {f"input{index}": x.contiguous() for index, x in enumerate(inputs)}
    arrays = [Array(tuple(x.shape), x.dtype, name=name) for name, x in tensors.items()]
    values = trace_function(function, *arrays, batch_size=row_count or None)
    if not values or not all(isinstance(value, Array) for value in values):
        raise TraceError("the function returns a value that is not a tensor")
    outputs = {Array(x.shape, x.dtype, name=f"output{index}"): x for index, x in enumerate(values)}
    results = {x.name: torch.zeros(x.shape, dtype=x.dtype, device=inputs[0].device) for x in outputs}
    program = schedule_loops(outputs, row_count, use_hints=backend == "llvm")
    get_driver(backend).run_once(program, row_count, tensors | results)
    return list(results.values())
