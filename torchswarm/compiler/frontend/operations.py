"""Lowers torch's basic operators to lazy arrays. `decompositions` reduces all other operators to these.

A lowering takes its operator's arguments, under torch's own parameter names, with an `Array` for each tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torchswarm.compiler.ir import arithmetic, arrays, indexing
from torchswarm.compiler.ir.arrays import Array, Reduction, cast, map_elements
from torchswarm.compiler.ir.scalars import FLOAT_ONLY_OPS, Scalar, TraceError, get_identity_element

Operand = Array | float
Lowering = Callable[..., Array]

_MAX_UNROLLED_EXPONENT = 16  # a power up to this one becomes a chain of products; chosen empirically
_FUNCTION_COST = 20  # of a division or an elementary function, in simple operations; chosen empirically


def _get_dtype_category(dtype: torch.dtype) -> int:
    """Returns the rank in torch's order: booleans, integers, floating-point numbers."""
    if dtype == torch.bool:
        return 0
    return 2 if dtype.is_floating_point else 1


def _promote_dtypes(*operands: Operand) -> torch.dtype:
    """Torch's rule: a scalar tensor, and after it a Python number, counts only if its category is higher."""
    tensor_dtypes = []
    scalar_tensor_dtypes = []
    number_dtypes = []
    for operand in operands:
        if not isinstance(operand, Array):
            integer_dtype = {bool: torch.bool, int: torch.int64}.get(type(operand))
            number_dtypes.append(integer_dtype or torch.get_default_dtype())
        elif operand.shape:
            tensor_dtypes.append(operand.dtype)
        else:
            scalar_tensor_dtypes.append(operand.dtype)
    result = torch.bool
    for dtypes in (tensor_dtypes, scalar_tensor_dtypes, number_dtypes):
        widest = functools.reduce(torch.promote_types, dtypes, torch.bool)
        if _get_dtype_category(widest) > _get_dtype_category(result):
            result = widest
    return result


def _to_array(operand: Operand, dtype: torch.dtype) -> Array:
    if isinstance(operand, Array):
        return cast(operand, dtype)
    if isinstance(operand, complex):
        raise TraceError(f"kernels do not support the complex number {operand}")
    return arrays.full((), operand, dtype)


def _make_elementwise(
    function: Callable[..., Scalar], *, to_float: bool = False, returns_bool: bool = False, cost: int = 1
) -> Lowering:
    """Returns a lowering that promotes its operands, and applies `function` to their elements.

    With `to_float`, integers and booleans are promoted to the default dtype.
    """

    def lower_operator(*operands: Operand) -> Array:
        dtype = _promote_dtypes(*operands)
        if to_float and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        sources = [_to_array(operand, dtype) for operand in operands]
        return map_elements(function, torch.bool if returns_bool else dtype, sources, cost)

    return lower_operator


def _make_primitive(op: str) -> Callable[..., Scalar]:
    return lambda *operands: operands[0].builder.apply_op(op, *operands)


def _make_float_function(function: Callable[..., Scalar]) -> Lowering:
    return _make_elementwise(function, to_float=True, cost=_FUNCTION_COST)


def _make_predicate(function: Callable[..., Scalar]) -> Lowering:
    return _make_elementwise(function, returns_bool=True)


_add_unscaled = _make_elementwise(arithmetic.add)
_sub_unscaled = _make_elementwise(_make_primitive("sub"))
_mul = _make_elementwise(arithmetic.multiply)
_true_divide = _make_float_function(_make_primitive("div"))
_maximum = _make_elementwise(arithmetic.maximum, cost=2)
_minimum = _make_elementwise(arithmetic.minimum, cost=2)
_bitwise_not = _make_elementwise(Scalar.__invert__)
_left_shift = _make_elementwise(functools.partial(arithmetic.shift_bits, "shl"), cost=2)
_right_shift = _make_elementwise(functools.partial(arithmetic.shift_bits, "shr"), cost=2)
_rsqrt = _make_float_function(lambda x: 1 / x.builder.apply_op("sqrt", x))
_FLOAT_FUNCTIONS = {
    op: _make_float_function(_make_primitive(op)) for op in FLOAT_ONLY_OPS - {"abs", "floor", "round"}
}
_ROUNDED_DIVISIONS = {
    "floor": _make_elementwise(arithmetic.divide_flooring, cost=2 * _FUNCTION_COST),
    "trunc": _make_elementwise(arithmetic.divide_truncating, cost=2 * _FUNCTION_COST),
}


def _add(x: Operand, y: Operand, alpha: float = 1) -> Array:
    return _add_unscaled(x, y if alpha == 1 else _mul(y, alpha))


def _sub(x: Operand, y: Operand, alpha: float = 1) -> Array:
    return _sub_unscaled(x, y if alpha == 1 else _mul(y, alpha))


def _div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return _true_divide(x, y)
    return _ROUNDED_DIVISIONS[rounding_mode](x, y)


def _pow(
    base: Operand,
    exponent: Operand,
    expand_power: Callable[[Scalar, int], Scalar] = arithmetic.compute_integer_power,
) -> Array:
    """`expand_power` computes the powers with small integer exponents."""
    if not isinstance(exponent, Array):
        if exponent == 0.5:
            return _FLOAT_FUNCTIONS["sqrt"](base)
        if exponent == -0.5:
            return _rsqrt(base)
        if 1 <= abs(exponent) <= _MAX_UNROLLED_EXPONENT and exponent == int(exponent):
            lowering = _make_elementwise(
                lambda x, _: expand_power(x, int(exponent)), to_float=exponent < 0, cost=2
            )
            return lowering(base, exponent)  # the exponent takes part in type promotion
    if not _promote_dtypes(base, exponent).is_floating_point:
        raise TraceError(
            f"the exponent of an integer power must be a constant from 1 to {_MAX_UNROLLED_EXPONENT}"
        )
    return _FLOAT_FUNCTIONS["pow"](base, exponent)


def _clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    if min is not None:
        x = _maximum(x, min)
    if max is not None:
        x = _minimum(x, max)
    return x


def _where(condition: Array, if_true: Operand, if_false: Operand) -> Array:
    if condition.dtype != torch.bool:
        raise TraceError(f"the condition of 'where' has dtype {condition.dtype}; expected torch.bool")
    dtype = _promote_dtypes(if_true, if_false)
    return map_elements(
        Scalar.where, dtype, [condition, _to_array(if_true, dtype), _to_array(if_false, dtype)]
    )


def _apply_logical_op(op: str, x: Array, y: Array) -> Array:
    return map_elements(_make_primitive(op), torch.bool, [cast(x, torch.bool), cast(y, torch.bool)])


def _reduce_axis(array: Array, op: str, axis: int) -> Array:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    if array.shape[axis] == 0:
        if op in ("maximum", "minimum"):
            raise TraceError(f"the function takes the {op} of an empty tensor")
        return arrays.full(shape, get_identity_element(op, array.dtype), array.dtype)
    if array.shape[axis] == 1:
        return indexing.reshape(array, shape)
    return Array(shape, array.dtype, (array,), reduction=Reduction(op, axis))


def _reduce_axes(
    op: str,
    x: Array,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Array:
    """Reduces `x` with the primitive `op` over the axes `dim`, from the last axis to the first."""
    if op in ("and", "or"):
        x = cast(x, torch.bool)
    elif op in ("add", "mul"):
        default_dtype = x.dtype if x.dtype.is_floating_point else torch.int64
        x = cast(x, dtype or default_dtype)
    elif x.dtype == torch.bool:
        op = "or" if op == "maximum" else "and"

    all_axes = range(len(x.shape))
    requested_axes = [dim] if isinstance(dim, int) else dim
    axes = {all_axes[axis] for axis in requested_axes} if requested_axes and x.shape else set(all_axes)
    kept_shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    for axis in sorted(axes, reverse=True):
        x = _reduce_axis(x, op, axis)
    return indexing.reshape(x, kept_shape) if keepdim else x


def _new_full(
    x: Array, shape: Sequence[int], value: float, dtype: torch.dtype | None = None, **ignored_options: object
) -> Array:
    return arrays.full(tuple(shape), value, dtype or x.dtype)


def _full_like(x: Array, value: float, dtype: torch.dtype | None = None, **ignored_options: object) -> Array:
    return _new_full(x, x.shape, value, dtype)


def _clone(x: Array, dtype: torch.dtype | None = None, **ignored_options: object) -> Array:
    return cast(x, dtype or x.dtype)


def _validate_indices(source: Array, indices: Sequence[Array], check_bounds: bool) -> None:
    """Rejects masks, and bounds checks on a `source` that can't hold NaN unless the indices are constant."""
    if any(index.dtype.is_floating_point or index.dtype == torch.bool for index in indices):
        raise TraceError("the function selects elements by a mask, so that a shape depends on values")
    if check_bounds and not source.dtype.is_floating_point and any(index.data is None for index in indices):
        raise TraceError(f"the function reads a {source.dtype} tensor at computed indices")


def _index(source: Array, indices: Sequence[Array | None], check_bounds: bool) -> Array:
    """NumPy's advanced indexing. An axis whose entry in `indices` is None or absent is kept whole."""
    index_arrays = {axis: index for axis, index in enumerate(indices) if index is not None}
    _validate_indices(source, list(index_arrays.values()), check_bounds)
    for axis, index in index_arrays.items():
        extent = source.shape[axis]
        if index.data is not None and ((index.data < -extent) | (index.data >= extent)).any():
            raise TraceError(f"an index is out of range for axis {axis}, of length {extent}")

    index_shape = arrays.broadcast_shapes(*(index.shape for index in index_arrays.values()))
    if 0 in index_shape:
        raise TraceError("the function indexes with an empty tensor")
    kept_axes = [axis for axis in range(len(source.shape)) if axis not in index_arrays]
    kept_shape = tuple(source.shape[axis] for axis in kept_axes)
    # The axes of the indices replace the indexed axes if those are adjacent, and otherwise come first.
    are_adjacent = max(index_arrays) - min(index_arrays) == len(index_arrays) - 1
    leading_count = min(index_arrays) if are_adjacent else 0
    trailing_count = len(kept_axes) - leading_count
    shape = kept_shape[:leading_count] + index_shape + kept_shape[leading_count:]

    selectors: list[Array | int] = []
    for axis in range(len(source.shape)):
        if axis in index_arrays:
            index = index_arrays[axis]
            selectors.append(indexing.reshape(index, index.shape + (1,) * trailing_count))
        else:
            position = kept_axes.index(axis)
            selectors.append(position if position < leading_count else position + len(index_shape))
    return indexing.gather(source, shape, selectors, check_bounds and source.dtype.is_floating_point)


def _gather(source: Array, dim: int, index: Array, sparse_grad: bool = False, *, check_bounds: bool) -> Array:
    axes = range(len(source.shape))
    gathered_axis = axes[dim]
    if any(index.shape[axis] > source.shape[axis] for axis in axes if axis != gathered_axis):
        raise TraceError(
            f"'gather' has indices of shape {list(index.shape)} for a tensor of shape {list(source.shape)}"
        )
    _validate_indices(source, [index], check_bounds)
    selectors = [index if axis == gathered_axis else axis for axis in axes]
    return indexing.gather(source, index.shape, selectors, check_bounds and source.dtype.is_floating_point)


# These lowerings also take the keyword `check_bounds`.
INDEXING_OPERATIONS: dict[str, Lowering] = {"index": _index, "gather": _gather}

# These replace their namesakes in user code, where `0.7 * 0.7 - x * x` must be exactly 0 at x = 0.7.
STRICT_OPERATIONS: dict[str, Lowering] = {
    "mul": _make_elementwise(arithmetic.multiply_rounded),
    "pow": functools.partial(_pow, expand_power=arithmetic.compute_rounded_power),
}

OPERATIONS: dict[str, Lowering] = {
    # Arithmetic
    "add": _add,
    "sub": _sub,
    "rsub": lambda x, y, alpha=1: _sub(y, x, alpha),
    "mul": _mul,
    "div": _div,
    "floor_divide": _ROUNDED_DIVISIONS["floor"],
    "fmod": _make_elementwise(arithmetic.fmod, cost=_FUNCTION_COST),
    "remainder": _make_elementwise(arithmetic.remainder, cost=_FUNCTION_COST),
    "neg": _make_elementwise(Scalar.__neg__),
    "abs": _make_elementwise(arithmetic.absolute),
    "sign": _make_elementwise(arithmetic.sign, cost=3),
    "floor": _make_elementwise(arithmetic.floor),
    "ceil": _make_elementwise(arithmetic.ceil),
    "trunc": _make_elementwise(arithmetic.trunc),
    "round": _make_elementwise(arithmetic.round_half_to_even),
    # Elementary functions
    **_FLOAT_FUNCTIONS,
    "pow": _pow,
    "reciprocal": _make_float_function(lambda x: 1 / x),
    "rsqrt": _rsqrt,
    "sigmoid": _make_float_function(lambda x: 1 / (1 + x.builder.apply_op("exp", -x))),
    # Comparisons
    "lt": _make_predicate(Scalar.__lt__),
    "le": _make_predicate(Scalar.__le__),
    "gt": _make_predicate(Scalar.__gt__),
    "ge": _make_predicate(Scalar.__ge__),
    "eq": _make_predicate(Scalar.eq),
    "ne": _make_predicate(Scalar.ne),
    "isnan": _make_predicate(lambda x: x.ne(x)),
    "isinf": _make_elementwise(
        lambda x: arithmetic.absolute(x).eq(math.inf), to_float=True, returns_bool=True
    ),
    # Selection
    "where": _where,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: _maximum(x, 0),
    # Bitwise and logical operators
    **{f"bitwise_{op}": _make_elementwise(_make_primitive(op)) for op in ("and", "or", "xor")},
    **{f"logical_{op}": functools.partial(_apply_logical_op, op) for op in ("and", "or", "xor")},
    "bitwise_not": _bitwise_not,
    "logical_not": lambda x: _bitwise_not(cast(x, torch.bool)),
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "__lshift__": _left_shift,
    "__rshift__": _right_shift,
    # Reductions
    "sum": functools.partial(_reduce_axes, "add"),
    "prod": functools.partial(_reduce_axes, "mul"),
    "amax": functools.partial(_reduce_axes, "maximum"),
    "amin": functools.partial(_reduce_axes, "minimum"),
    "any": functools.partial(_reduce_axes, "or"),
    "all": functools.partial(_reduce_axes, "and"),
    # Copies and constants
    "clone": _clone,
    "_to_copy": _clone,
    "new_full": _new_full,
    "new_empty": functools.partial(_new_full, value=0),
    "new_zeros": functools.partial(_new_full, value=0),
    "new_ones": functools.partial(_new_full, value=1),
    "full_like": _full_like,
    "empty_like": functools.partial(_full_like, value=0),
    "zeros_like": functools.partial(_full_like, value=0),
    "ones_like": functools.partial(_full_like, value=1),
}
