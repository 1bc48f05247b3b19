"""Traces a fitting kernel's programs: the pass over the samples, and the Levenberg-Marquardt step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.frontend.unroll import unroll_reduction
from torchswarm.compiler.ir import arithmetic, records
from torchswarm.compiler.ir.arrays import Array, ElementEvaluator, ElementGenerator, Index
from torchswarm.compiler.ir.derivatives import compute_derivatives, has_kinks
from torchswarm.compiler.ir.scalars import (
    INDEX_DTYPE,
    Argument,
    Node,
    Scalar,
    ScalarBuilder,
    ScalarProgram,
    TraceError,
    export_nodes,
)
from torchswarm.compiler.ir.strength_reduction import is_smooth, reduce_strength
from torchswarm.fitting.levenberg_marquardt import LAG_COUNT, State, Sums, Task, advance_state, get_layout
from torchswarm.fitting.losses import Loss
from torchswarm.fitting.model import Model
from torchswarm.fitting.observations import Observations
from torchswarm.fitting.row_functions import MAX_COMPILED_PARAMETERS, RowFunction

_MAX_NODE_COUNT = 12_000  # with more, a kernel takes many seconds to compile; chosen empirically

# The `value` of a "load" node, whose operand is an offset into that buffer.
CONSTANT_BUFFER = "constants"  # shared by all fits
ROW_BUFFER = "row"  # the fit's row of `Observations.concatenate_columns`


class SampleProgram(NamedTuple):
    """The body of a loop over the samples of one fit.

    Besides primitives, its nodes are "axis" (the loop counter), "load", and "input" (the parameter at the
    index `value`).

    Attributes:
        invariant_indices: The nodes that are evaluated once, before the loop.
        loop_indices: The nodes that are evaluated for each sample.
        outputs: The nodes of the sample's cost, its residual, and its row of the Jacobian.
    """

    nodes: tuple[Node, ...]
    invariant_indices: tuple[int, ...]
    loop_indices: tuple[int, ...]
    outputs: tuple[int, ...]
    parameter_count: int
    dtype: torch.dtype


COST_OUTPUT = 0
RESIDUAL_OUTPUT = 1
FIRST_DERIVATIVE_OUTPUT = 2


class Summand(NamedTuple):
    """The output `first` of a sample, times the output `second` of the sample that is `lag` earlier."""

    first: int
    second: int | None  # None is a factor of 1
    lag: int = 0


def list_summands(parameter_count: int) -> list[Summand]:
    """Returns what each sample adds to each column of the `Sums`."""
    derivatives = range(FIRST_DERIVATIVE_OUTPUT, FIRST_DERIVATIVE_OUTPUT + parameter_count)
    return [
        Summand(COST_OUTPUT, None),
        *(Summand(RESIDUAL_OUTPUT, RESIDUAL_OUTPUT, lag) for lag in range(LAG_COUNT)),
        *(Summand(RESIDUAL_OUTPUT, derivative) for derivative in derivatives),
        *(Summand(*pair) for pair in itertools.combinations_with_replacement(derivatives, 2)),
    ]


class TracedModel(NamedTuple):
    """A `SampleProgram`, with the values that it reads at run time."""

    program: SampleProgram
    arguments: tuple[Argument, ...]
    constants: Tensor
    sample_count: int
    has_kinks: bool


def trace_model(model: Model, loss: Loss, parameter_count: int, observations: Observations) -> TracedModel:
    """Traces `model` for one fit with the shapes of `observations`. Raises `TraceError` if that fails."""
    if parameter_count > MAX_COMPILED_PARAMETERS:
        raise TraceError(
            f"the model has {parameter_count} parameters; kernels support {MAX_COMPILED_PARAMETERS}"
        )

    def compute_terms(point: Tensor, fit: Observations) -> tuple[Tensor | None, ...]:
        predictions = model.predict_one(point, fit.inputs)
        return predictions, *loss.compute_terms(predictions, fit.values, fit.weights)

    dtype = observations.values.dtype
    point = Array((parameter_count,), dtype, name="point")
    fit = records.map_named_leaves(
        lambda name, tensor: Array(tuple(tensor.shape[1:]), tensor.dtype, name=name), observations
    )
    # With a `batch_size`, an index that is out of range gives NaN. No axis has the length 0.
    term_arrays = trace_function(compute_terms, point, fit, batch_size=0)
    unroller = _SampleUnroller(point, list(records.get_leaves(fit).values()), model.sample_order)
    prediction, cost, residual, weight, observation = (
        array and unroller.evaluate_sample(array) for array in (*term_arrays, fit.values)
    )

    # A derivative counts as 0 if it is not finite, as in `eager`, or if its sample is missing.
    derivative_limit = observation.eq(observation).where(unroller.builder.make_literal(math.inf, dtype), 0)
    jacobian_row = []
    for derivative in compute_derivatives(prediction, unroller.parameters):
        weighted = derivative if weight is None else derivative * weight
        jacobian_row.append((arithmetic.absolute(weighted) < derivative_limit).where(weighted, 0))
    outputs = reduce_strength([cost, residual, *jacobian_row], may_round=is_smooth(prediction))

    nodes, node_indices, arguments = export_nodes(outputs)
    if len(nodes) > _MAX_NODE_COUNT:
        raise TraceError(
            f"the model and its derivatives need more than {_MAX_NODE_COUNT:,} scalar operations"
        )
    program = SampleProgram(
        nodes=nodes,
        invariant_indices=tuple(index for scalar, index in node_indices.items() if not scalar.axis_mask),
        loop_indices=tuple(index for scalar, index in node_indices.items() if scalar.axis_mask),
        outputs=tuple(node_indices[output] for output in outputs),
        parameter_count=parameter_count,
        dtype=dtype,
    )
    return TracedModel(
        program=program,
        arguments=arguments,
        constants=torch.cat(unroller.constants),
        sample_count=observations.values.shape[-1],
        has_kinks=has_kinks(prediction, unroller.parameters),
    )


class _SampleUnroller:
    """Evaluates arrays [samples] at a symbolic sample, and unrolls every reduction.

    Attributes:
        constants: The pieces of the constant buffer.
    """

    def __init__(self, point: Array, row_arrays: Sequence[Array], sample_order: Tensor | None) -> None:
        self.builder = ScalarBuilder(has_static_shapes=True)
        self.parameters = [
            self.builder.make_node("input", point.dtype, value=k) for k in range(point.shape[0])
        ]
        self.constants = [torch.zeros(1, dtype=point.dtype, device="cpu")]  # a buffer can't be empty
        self._point = point
        self._evaluator = ElementEvaluator(self.builder, self._read_element)
        self._offsets: dict[Array, int] = {}  # of each array in its buffer
        row_length = 0
        for array in row_arrays:
            self._offsets[array] = row_length
            row_length += math.prod(array.shape)
        self._sample_index = self.builder.make_loop_counter(0)
        if sample_order is not None:
            order = Array(tuple(sample_order.shape), INDEX_DTYPE, data=sample_order.cpu())
            # An index that float32 has rounded must stay in range.
            last_index = self._make_offset(len(sample_order) - 1)
            self._sample_index = self.builder.apply_op("minimum", self.evaluate_sample(order), last_index)

    def evaluate_sample(self, array: Array) -> Scalar:
        return self._evaluator.evaluate_element(array, (self._sample_index,))

    def _read_element(self, array: Array, index: Index) -> Scalar | ElementGenerator | None:
        is_static = not any(isinstance(i, Scalar) for i in index)
        if array is self._point:
            if is_static:
                return self.parameters[index[0]]
            element = self.parameters[0]
            for k, parameter in enumerate(self.parameters[1:], 1):
                element = index[0].eq(k).where(parameter, element)
            return element
        if array.name is not None:
            return self._load_element(ROW_BUFFER, array, index)
        if array.data is not None:
            if is_static and not array.dtype.is_floating_point:  # it may be an index
                return self.builder.make_literal(array.data[index].item(), array.dtype)
            if array not in self._offsets:
                self._offsets[array] = sum(map(len, self.constants))
                self.constants.append(array.data.flatten().to(self._point.dtype))
            return self._load_element(CONSTANT_BUFFER, array, index)
        if array.reduction is not None:
            return unroll_reduction(self.builder, array, index)
        return None

    def _load_element(self, buffer: str, array: Array, index: Index) -> Scalar:
        """Both buffers have the fit's dtype. Offsets are run-time arguments, so a kernel fits any size."""
        static_offset = self._offsets[array]
        terms = []
        for axis, position in enumerate(index):
            stride = math.prod(array.shape[axis + 1 :])
            if not isinstance(position, Scalar):
                static_offset += position * stride
            else:
                terms.append(position if stride == 1 else position * self._make_offset(stride))
        offset = sum(terms, self._make_offset(static_offset))
        return self.builder.make_node("load", self._point.dtype, (offset,), buffer).to(array.dtype)

    def _make_offset(self, value: int) -> Scalar:
        return self.builder.make_node("argument", INDEX_DTYPE, value=("offset", value))


@functools.cache
def trace_step(parameter_count: int, dtype: torch.dtype) -> ScalarProgram:
    """Returns `advance_state` as a program of a `Task`, a `State` and `Sums`."""
    widths = tuple(map(get_layout(parameter_count).get_width, (Task, State, Sums)))
    return RowFunction(advance_state, parameter_count, dtype, widths).trace()
