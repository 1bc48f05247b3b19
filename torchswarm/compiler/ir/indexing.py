"""Lazy arrays that read or write another array at other indices: views, slice assignments and gathers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchswarm.compiler.ir.arrays import (
    Array,
    ElementGenerator,
    Index,
    Shape,
    broadcast_index,
    broadcast_shapes,
    cast,
)
from torchswarm.compiler.ir.scalars import INDEX_DTYPE, Scalar, ScalarBuilder, TraceError

_GATHER_COST = 10  # of a load at a computed index, in simple operations; chosen empirically


class Layout(NamedTuple):
    """The positions of a view's elements in a contiguous base, as in `torch.as_strided`."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def from_shape(cls, shape: Shape) -> Layout:
        """Returns the contiguous layout of `shape`."""
        return cls(shape, _compute_contiguous_strides(shape), 0)


def _compute_contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _unravel_offset(offset: int, shape: Shape) -> list[int]:
    """Converts an offset in the memory of a contiguous array to a distance along each axis."""
    distances = []
    for extent, stride in zip(shape, _compute_contiguous_strides(shape), strict=True):
        distance = 0
        if extent > 1:
            distance, offset = divmod(offset, stride)
        distances.append(distance)
    return distances


def _add_indices(first: Any, second: Any) -> Any:
    """Adds two integers or scalars, and creates no node if one is the integer 0."""
    if first == 0:
        return second
    if second == 0:
        return first
    return first + second


def _clamp_index(builder: ScalarBuilder, index: Any, last: Any) -> Any:
    """Clamps `index` to [0, last]. Each is an integer or a scalar."""
    if isinstance(index, Scalar) or isinstance(last, Scalar):
        return builder.apply_op("minimum", builder.apply_op("maximum", index, 0), last)
    return min(max(index, 0), last)


def view(base: Array, layout: Layout) -> Array:
    """Returns a view of `base`. A layout describes every view in torch, so no view needs its own rule."""
    shape, strides, offset = layout
    if shape == base.shape and strides == _compute_contiguous_strides(shape):
        return base
    start = _unravel_offset(offset, base.shape)
    # By axis of the view: the distance along each axis of the base between consecutive elements.
    steps = {
        axis: _unravel_offset(strides[axis], base.shape) for axis, extent in enumerate(shape) if extent > 1
    }

    def compute_element(builder: ScalarBuilder, index: Index) -> ElementGenerator:
        # Adds `start` and the steps as mixed-radix numbers, whose radices are the extents of the base.
        reversed_index = []
        carry = 0
        max_carry = 0
        for base_axis, base_extent in reversed(list(enumerate(base.shape))):
            position = _add_indices(builder.make_size(start[base_axis], "offset"), carry)
            max_position = start[base_axis] + max_carry
            for axis, distances in steps.items():
                step = distances[base_axis]
                if step:
                    distance = index[axis] if step == 1 else index[axis] * builder.make_size(step)
                    position = _add_indices(distance, position)
                    max_position += step * (shape[axis] - 1)
            carry = 0
            max_carry = max_position // base_extent
            if max_carry and base_extent == 1:
                carry = position
                position = 0
            elif max_carry:  # the view merges axes of the base
                radix = builder.make_size(base_extent)
                remainder = position % radix
                carry = position // radix
                position = remainder
            reversed_index.append(position)
        return (yield base, tuple(reversed(reversed_index)))

    return Array(shape, base.dtype, (base,), compute_element)


def reshape(array: Array, shape: Shape) -> Array:
    return view(array, Layout.from_shape(shape))


def _find_slice_axes(base: Array, layout: Layout, start: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Returns (the view's axis, the step) by axis of `base`. Raises `TraceError` if the view is no slice."""
    slice_axes: dict[int, tuple[int, int]] = {}
    for axis, extent in enumerate(layout.shape):
        if extent <= 1:
            continue
        distances = _unravel_offset(layout.strides[axis], base.shape)
        moves = [(base_axis, step) for base_axis, step in enumerate(distances) if step]
        if len(moves) == 1:
            base_axis, step = moves[0]
            last_position = start[base_axis] + step * (extent - 1)
            if base_axis not in slice_axes and last_position < base.shape[base_axis]:
                slice_axes[base_axis] = (axis, step)
                continue
        raise TraceError("the function writes to a view that is not a slice")
    return slice_axes


def assign_slice(base: Array, layout: Layout, value: Array) -> Array:
    """Returns the contents of `base` after `value` is written to the view `layout`."""
    shape = layout.shape
    value = cast(value, base.dtype)
    if 0 in shape:
        raise TraceError(f"the function writes to an empty tensor, of shape {list(shape)}")
    if math.prod(broadcast_shapes(value.shape, shape)) != math.prod(shape):
        raise TraceError(f"the function writes shape {list(value.shape)} to a view of shape {list(shape)}")
    if shape == base.shape == value.shape and layout.strides == _compute_contiguous_strides(shape):
        return value
    start = _unravel_offset(layout.offset, base.shape)
    slice_axes = _find_slice_axes(base, layout, start)

    def compute_element(builder: ScalarBuilder, index: Index) -> ElementGenerator:
        view_index: list[Any] = [0] * len(shape)
        conditions = []  # that the element lies in the slice; each is a `bool` or a scalar
        for base_axis, position in enumerate(index):
            axis, step = slice_axes.get(base_axis, (None, 1))
            length = 1 if axis is None else shape[axis]
            if length < base.shape[base_axis]:
                distance = position
                if start[base_axis]:
                    distance = position - builder.make_size(start[base_axis], "offset")
                position = distance if step == 1 else distance // builder.make_size(step)
                last = builder.make_size(length) - 1
                conditions += [distance >= 0, position <= last]
                if step != 1:
                    conditions.append(distance % builder.make_size(step) <= 0)
                position = _clamp_index(builder, position, last)
            if axis is not None:
                view_index[axis] = position
        if False in conditions:
            return (yield base, index)

        padding = (0,) * len(value.shape)  # `value` may have extra leading axes of length 1
        new_element = yield value, broadcast_index(value, (*padding, *view_index))
        run_time_conditions = [condition for condition in conditions if condition is not True]
        if not run_time_conditions:
            return new_element
        is_in_slice = functools.reduce(operator.and_, run_time_conditions)
        old_element = yield base, index
        return is_in_slice.where(new_element, old_element)

    return Array(base.shape, base.dtype, (base, value), compute_element, cost=2)


def gather(source: Array, shape: Shape, selectors: Sequence[Array | int], check_bounds: bool) -> Array:
    """Reads `source` at computed indices.

    `selectors` has an entry for each axis of `source`: an axis of the result, or an array of indices that
    broadcasts to `shape`. A kernel can't raise an error, so an index out of range gives NaN with
    `check_bounds`, and otherwise the nearest element.
    """
    if 0 in source.shape:
        raise TraceError("the function indexes an empty tensor")

    def compute_element(builder: ScalarBuilder, index: Index) -> ElementGenerator:
        source_index = []
        out_of_range_flags = []
        for extent, selector in zip(source.shape, selectors, strict=True):
            if isinstance(selector, int):
                source_index.append(index[selector])
                continue
            position = yield selector, broadcast_index(selector, index)
            if position.op == "literal":
                if check_bounds and not -extent <= int(position.value) < extent:
                    raise TraceError(f"index {position.value} is out of range for an axis of length {extent}")
                source_index.append(int(position.value) % extent)
                continue
            size = builder.make_size(extent)
            position = position.to(INDEX_DTYPE)
            position = (position < 0).where(position + size, position)
            clamped = _clamp_index(builder, position, size - 1) if extent > 1 else 0
            source_index.append(clamped)
            is_out_of_range = position.ne(clamped)
            if check_bounds:
                out_of_range_flags.append(is_out_of_range)
        element = yield from _select_element(builder, source, tuple(source_index))
        for is_out_of_range in out_of_range_flags:
            element = is_out_of_range.where(math.nan, element)
        return element

    index_arrays = [selector for selector in selectors if isinstance(selector, Array)]
    sources = (source, *index_arrays)
    return Array(shape, source.dtype, sources, compute_element, _GATHER_COST, gathered_source=source)


def _select_element(builder: ScalarBuilder, source: Array, index: Index) -> ElementGenerator:
    """Reads `source` at `index`.

    With static shapes the elements are in registers, so a computed index becomes a chain of selections.
    """
    computed_axes = [axis for axis, i in enumerate(index) if isinstance(i, Scalar) and i.op != "axis"]
    if not builder.has_static_shapes or not computed_axes:
        return (yield source, index)
    axis = computed_axes[0]
    leading = index[:axis]
    trailing = index[axis + 1 :]
    element = yield from _select_element(builder, source, (*leading, 0, *trailing))
    for position in range(1, source.shape[axis]):
        candidate = yield from _select_element(builder, source, (*leading, position, *trailing))
        element = index[axis].eq(position).where(candidate, element)
    return element
