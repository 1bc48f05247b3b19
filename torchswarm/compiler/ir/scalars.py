"""Scalar expressions: the typed primitives that every back end implements.

An expression holds only primitive names, indices and numbers, so no text from a user can reach a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

SUPPORTED_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
INDEX_DTYPE = torch.int64

COMPARISON_OPS = frozenset({"lt", "le", "eq", "ne"})
BITWISE_OPS = frozenset({"and", "or", "xor", "shl", "shr"})
ARITHMETIC_OPS = frozenset({"add", "sub", "mul", "div", "neg", "fmod", "maximum", "minimum"})
FLOAT_ONLY_OPS = frozenset(
    {"abs", "floor", "round", "sqrt", "sin", "cos", "tanh", "exp", "log", "log2", "log10"}
    | {"pow", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "erf", "expm1", "log1p"}
)

_MAX_NODE_COUNT = 50_000  # a larger expression would take minutes to compile; chosen empirically


class TraceError(Exception):
    """A function can't be compiled into a kernel, and must run in eager torch."""


class Node(NamedTuple):
    """One operation of a finished program. `args` are the indices of earlier nodes.

    `op` is a member of one of the sets above, or one of these operations:

    - "cast" and "where", as in torch.
    - "where_unlikely": "where", with a condition that is usually false.
    - "mul_rn": a floating-point product that is rounded, and never contracted into a sum.
    - "fma_rn": a multiply-add that is always contracted.

    Otherwise the node is a source of values, which `value` describes:

    - "literal": a compile-time number. It is stored as text, so that NaN equals itself.
    - "argument": a size or number that is passed at run time, so that a new value needs no new kernel.
    - "input": a value that a custom kernel passes to a `ScalarProgram`.
    - "axis": a loop counter of a `LoopProgram`.
    - "first" and "block": the first row and the row count of the current block of rows.
    - "load": an element of a buffer.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    value: Any = None


class Argument(NamedTuple):
    """The run-time value of an "argument" node."""

    dtype: torch.dtype
    value: float

    @property
    def bits(self) -> int:
        """The value's bit pattern. Kernels receive every argument as an integer."""
        if not self.dtype.is_floating_point:
            return int(self.value)
        byte_count = self.dtype.itemsize
        with np.errstate(over="ignore"):
            return int(np.array(self.value, f"f{byte_count}").view(f"i{byte_count}"))


class ScalarProgram(NamedTuple):
    """Straight-line code that a custom kernel calls.

    Inputs and outputs are records of indices into `nodes`, in which a vector is a tuple of its elements.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[tuple[str, Any], ...]  # (parameter name, record); an unused element is None
    outputs: Any


def get_identity_element(op: str, dtype: torch.dtype) -> float:
    """Returns the initial value of a reduction with the primitive `op`."""
    if op in ("maximum", "minimum"):
        largest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
        return largest if op == "minimum" else -largest - 1
    return 1 if op in ("mul", "and") else 0


def _make_operator(op: str) -> Callable[[Scalar, Operand], Scalar]:
    return lambda self, other: self.builder.apply_op(op, self, other)


def _make_reflected_operator(op: str) -> Callable[[Scalar, Operand], Scalar]:
    return lambda self, other: self.builder.apply_op(op, other, self)


class Scalar:
    """A node under construction. Equal expressions are the same object, so `==` compares identity."""

    __slots__ = ("args", "axis_mask", "builder", "creation_order", "dtype", "op", "value")

    def __init__(
        self, builder: ScalarBuilder, op: str, dtype: torch.dtype, args: tuple[Scalar, ...], value: Any
    ) -> None:
        self.builder = builder
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value
        self.creation_order = len(builder.scalars)
        # Bit k is set if the value depends on the loop counter k.
        self.axis_mask: int = 1 << value if op == "axis" else 0
        for arg in args:
            self.axis_mask |= arg.axis_mask

    def depends_on_axis(self, axis: int) -> bool:
        return bool(self.axis_mask >> axis & 1)

    def to(self, dtype: torch.dtype) -> Scalar:
        if dtype == self.dtype:
            return self
        return self.builder.make_node("cast", dtype, (self,))

    def where(self, if_true: Operand, if_false: Operand) -> Scalar:
        """Selects one of two values, with this scalar as the condition."""
        values = self.builder.to_scalars(if_true, if_false)
        return self.builder.make_node("where", values[0].dtype, (self, *values))

    def __neg__(self) -> Scalar:
        return self.builder.apply_op("neg", self)

    def __invert__(self) -> Scalar:
        all_bits = True if self.dtype == torch.bool else -1
        return self ^ all_bits

    __add__ = _make_operator("add")
    __radd__ = _make_reflected_operator("add")
    __sub__ = _make_operator("sub")
    __rsub__ = _make_reflected_operator("sub")
    __mul__ = _make_operator("mul")
    __rmul__ = _make_reflected_operator("mul")
    # Integer division and `%` truncate, as in C. That equals Python's result for non-negative indices.
    __truediv__ = _make_operator("div")
    __rtruediv__ = _make_reflected_operator("div")
    __floordiv__ = _make_operator("div")
    __rfloordiv__ = _make_reflected_operator("div")
    __mod__ = _make_operator("fmod")
    __rmod__ = _make_reflected_operator("fmod")
    __and__ = _make_operator("and")
    __rand__ = _make_reflected_operator("and")
    __or__ = _make_operator("or")
    __xor__ = _make_operator("xor")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("shr")
    __lt__ = _make_operator("lt")
    __gt__ = _make_reflected_operator("lt")
    __le__ = _make_operator("le")
    __ge__ = _make_reflected_operator("le")
    eq = _make_operator("eq")
    ne = _make_operator("ne")


Operand = Scalar | float


class ScalarBuilder:
    """Creates scalars, and eliminates common subexpressions.

    With `has_static_shapes`, shapes are compile-time constants, so sizes and indices stay Python integers.
    """

    def __init__(self, has_static_shapes: bool) -> None:
        self.has_static_shapes = has_static_shapes
        self.scalars: dict[tuple[object, ...], Scalar] = {}

    def make_node(
        self, op: str, dtype: torch.dtype, args: tuple[Scalar, ...] = (), value: object = None
    ) -> Scalar:
        """Returns the scalar with these fields, which is created only if no equal scalar exists."""
        key = (op, dtype, args, value)
        scalar = self.scalars.get(key)
        if scalar is None:
            if len(self.scalars) > _MAX_NODE_COUNT:
                raise TraceError(f"the function needs more than {_MAX_NODE_COUNT:,} scalar operations")
            scalar = self.scalars[key] = Scalar(self, op, dtype, args, value)
        return scalar

    def make_literal(self, value: float, dtype: torch.dtype) -> Scalar:
        """Returns a compile-time constant."""
        if dtype == torch.int32 and not -(2**31) <= value < 2**31:
            raise TraceError(f"the integer {value} does not fit in 32 bits")
        if dtype.is_floating_point:
            value = float(value)
        elif dtype == torch.bool:
            value = int(bool(value))
        else:
            value = int(value)
        return self.make_node("literal", dtype, value=repr(value))

    def make_constant(self, value: float, dtype: torch.dtype) -> Scalar:
        """Returns a number that the traced function read. A finite, nonzero float is a run-time argument."""
        if dtype.is_floating_point and value != 0 and math.isfinite(value):
            return self.make_node("argument", dtype, value=("number", float(value)))
        return self.make_literal(value, dtype)

    def make_size(self, value: int, role: str = "size") -> Any:
        """Returns a run-time argument for a size, or `value` itself if shapes are static or `value` < 2.

        Equal sizes with the same `role` share one argument, which tells the compiler that two axes match.
        """
        if self.has_static_shapes or value < 2:
            return value
        return self.make_node("argument", INDEX_DTYPE, value=(role, value))

    def make_loop_counter(self, axis: int) -> Scalar:
        return self.make_node("axis", INDEX_DTYPE, value=axis)

    def to_scalars(self, *operands: Operand) -> tuple[Scalar, ...]:
        """Converts Python numbers to literals with the dtype of the first scalar among `operands`."""
        dtype = next((operand.dtype for operand in operands if isinstance(operand, Scalar)), INDEX_DTYPE)
        return tuple(
            operand if isinstance(operand, Scalar) else self.make_literal(operand, dtype)
            for operand in operands
        )

    def apply_op(self, op: str, *operands: Operand) -> Scalar:
        """Applies the primitive `op` to operands of one dtype."""
        args = self.to_scalars(*operands)
        dtype = args[0].dtype
        if op in BITWISE_OPS and dtype.is_floating_point:
            raise TraceError(f"the bitwise operation '{op}' is applied to {dtype}")
        if op in ARITHMETIC_OPS and dtype == torch.bool:
            raise TraceError(f"the arithmetic operation '{op}' is applied to {dtype}")
        if op not in COMPARISON_OPS:
            return self.make_node(op, dtype, args)
        if dtype == torch.bool:
            args = tuple(arg.to(torch.int32) for arg in args)
        return self.make_node(op, torch.bool, args)


def sort_dependencies(roots: Iterable[Scalar]) -> list[Scalar]:
    """Returns `roots` and all the scalars that they depend on, in topological order."""
    visited = set(roots)
    pending = list(visited)
    while pending:
        for arg in pending.pop().args:
            if arg not in visited:
                visited.add(arg)
                pending.append(arg)
    return sorted(visited, key=lambda scalar: scalar.creation_order)


def export_nodes(roots: Iterable[Scalar]) -> tuple[tuple[Node, ...], dict[Scalar, int], tuple[Argument, ...]]:
    """Returns the nodes that `roots` depend on, the node index of each scalar, and the run-time arguments.

    The `value` of an "argument" node is an index into the arguments.
    """
    nodes: list[Node] = []
    node_indices: dict[Scalar, int] = {}
    arguments: list[Argument] = []
    for scalar in sort_dependencies(roots):
        value = scalar.value
        if scalar.op == "argument":
            _role, number = scalar.value
            value = len(arguments)
            arguments.append(Argument(scalar.dtype, number))
        args = tuple([node_indices[arg] for arg in scalar.args])
        node_indices[scalar] = len(nodes)
        nodes.append(Node(scalar.op, scalar.dtype, args, value))
    return tuple(nodes), node_indices, tuple(arguments)
