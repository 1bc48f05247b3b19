"""Converts a function of small static shapes to straight-line code, which a custom kernel calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.arrays import Array, ElementEvaluator, ElementGenerator, Index
from torchswarm.compiler.ir.scalars import (
    Argument,
    Scalar,
    ScalarBuilder,
    ScalarProgram,
    TraceError,
    export_nodes,
)

_MIXED_ENTRIES_MESSAGE = "the function mixes the entries of its batch"


def unroll_function(
    function: Callable[..., object], inputs: Mapping[str, object], batch_size: int
) -> tuple[ScalarProgram, tuple[Argument, ...]]:
    """Returns the program that computes `function` for one entry of a batch, and its run-time arguments.

    `inputs` maps each parameter, in order, to a record of `Array`s [batch_size] or [batch_size, length].
    """
    named_inputs = {
        parameter: records.map_named_leaves(_make_input_array, record, parameter)
        for parameter, record in inputs.items()
    }
    unroller = _Unroller(batch_size)
    result = trace_function(function, *named_inputs.values(), batch_size=batch_size)
    outputs = records.map_leaves(unroller.unroll_array, result)
    nodes, node_indices, arguments = export_nodes(records.get_leaves(outputs).values())
    if unroller.batch_index in node_indices:
        raise TraceError(_MIXED_ENTRIES_MESSAGE)

    to_node_indices = functools.partial(records.map_leaves, node_indices.get)
    program = ScalarProgram(
        nodes=tuple(node._replace(value=None) if node.op == "input" else node for node in nodes),
        inputs=tuple(
            (parameter, to_node_indices(records.map_leaves(unroller.unroll_array, record)))
            for parameter, record in named_inputs.items()
        ),
        outputs=to_node_indices(outputs),
    )
    return program, arguments


def unroll_reduction(builder: ScalarBuilder, array: Array, index: Index) -> ElementGenerator:
    """Computes an element of the reduction `array` from each element of the reduced axis in turn."""
    assert array.reduction is not None
    op, axis = array.reduction
    source = array.sources[0]
    total = yield source, (*index[:axis], 0, *index[axis:])
    for i in range(1, source.shape[axis]):
        element = yield source, (*index[:axis], i, *index[axis:])
        total = builder.apply_op(op, total, element)
    return total


def _make_input_array(name: str, template: Array) -> Array:
    return Array(template.shape, template.dtype, name=name)


def _is_static(index: Index) -> bool:
    return not any(isinstance(i, Scalar) for i in index)


class _Unroller:
    """Evaluates arrays at one symbolic entry of the batch, and at constant indices along all other axes."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._builder = ScalarBuilder(has_static_shapes=True)
        self._evaluator = ElementEvaluator(self._builder, self._read_element)
        self.batch_index = self._builder.make_loop_counter(0)

    def unroll_array(self, array: Array) -> Scalar | tuple[Scalar, ...]:
        """Returns a scalar for an array [batch_size], and a tuple for an array [batch_size, length]."""
        if array.shape[:1] != (self._batch_size,) or len(array.shape) > 2:
            raise TraceError(
                f"the function returns shape {list(array.shape)} for a batch of {self._batch_size};"
                f" expected [{self._batch_size}] or [{self._batch_size}, length]"
            )
        if len(array.shape) == 1:
            return self._evaluator.evaluate_element(array, (self.batch_index,))
        return tuple(
            self._evaluator.evaluate_element(array, (self.batch_index, i)) for i in range(array.shape[1])
        )

    def _read_element(self, array: Array, index: Index) -> Scalar | ElementGenerator | None:
        if array.name is not None:
            if index[0] is not self.batch_index or not _is_static(index[1:]):
                raise TraceError(_MIXED_ENTRIES_MESSAGE)
            return self._builder.make_node("input", array.dtype, value=(array.name, *index[1:]))
        if array.data is not None:
            if not _is_static(index):
                raise TraceError(_MIXED_ENTRIES_MESSAGE)
            return self._builder.make_constant(array.data[index].item(), array.dtype)
        if array.reduction is not None:
            if array.sources[0].shape[array.reduction.axis] == self._batch_size:
                raise TraceError(_MIXED_ENTRIES_MESSAGE)
            return unroll_reduction(self._builder, array, index)
        return None
