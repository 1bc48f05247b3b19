"""Wraps LLVM scalars and vectors with Python's operators, so that code generation reads like arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from llvmlite import ir

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
LLVM_TYPES = {
    torch.bool: I1,
    torch.int32: I32,
    torch.int64: I64,
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}

_INT32_MIN = -(2**31)
_INT32_MAX = 2**31 - 1
_CONSTANT_CACHE_SIZE = 4096  # several times the distinct constants of the default search

# LLVM may contract a multiply and an add into one instruction. No other fast-math flag is set, so NaN,
# infinities and the order of sums are preserved.
_FAST_MATH_FLAGS = ("contract",)
# The `ir.IRBuilder` method of each integer operation whose name differs from the operation's.
_INTEGER_INSTRUCTIONS = {"and": "and_", "or": "or_", "shr": "ashr", "rem": "srem", "div": "sdiv"}
_COMPARISON_SYMBOLS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def make_type(element_type: ir.Type, lane_count: int | None) -> ir.Type:
    """Returns a vector type, or `element_type` itself if `lane_count` is None."""
    if lane_count is None:
        return element_type
    return ir.VectorType(element_type, lane_count)


def make_index_vector(indices: Iterable[int]) -> ir.Constant:
    """Returns a constant int32 vector, such as a shuffle mask."""
    return _make_index_vector(tuple(indices))


# Constants are cached, because a constant keeps its text, and formatting is much of the compilation time.
@functools.lru_cache(_CONSTANT_CACHE_SIZE)
def _make_index_vector(indices: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(I32, len(indices))([I32(index) for index in indices])


def make_constant(element_type: ir.Type, number: float) -> ir.Constant:
    """Returns the scalar `number` as a constant of `element_type`."""
    return _make_constant(element_type, number, math.copysign(1, number))


@functools.lru_cache(_CONSTANT_CACHE_SIZE, typed=True)
def _make_constant(element_type: ir.Type, number: float, sign: float) -> ir.Constant:
    """`sign` is only part of the cache key, in which 0.0 would otherwise equal -0.0."""
    return element_type(number)


@functools.cache
def _make_undefined_vector(element_type: ir.Type, lane_count: int) -> ir.Constant:
    return ir.VectorType(element_type, lane_count)(ir.Undefined)


@functools.lru_cache(_CONSTANT_CACHE_SIZE)
def _make_splat_constant(scalar: ir.Constant, lane_count: int) -> ir.Constant:
    """Returns a constant vector in LLVM's `splat` syntax, which formats the scalar only once."""
    vector = ir.FormattedConstant(scalar.type, f"splat ({scalar})")
    vector.type = ir.VectorType(scalar.type, lane_count)
    return vector


def mangle_type(llvm_type: ir.Type) -> str:
    """Returns the type's suffix in the name of an overloaded intrinsic, such as "v16f32"."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)


def emit_external_call(
    ir_builder: ir.IRBuilder, name: str, return_type: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emits a call to an intrinsic or an external function, and declares it in the module if necessary."""
    function = ir_builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = ir.Function(ir_builder.module, function_type, name)
    return ir_builder.call(function, arguments)


class Value:
    """An LLVM scalar or vector. Each operator and method emits instructions at the builder's position.

    Attributes:
        raw: The llvmlite value.
        lane_count: The length of a vector, or None for a scalar.
        element_type: The type of the scalar, or of each lane.
    """

    def __init__(self, ir_builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.ir_builder = ir_builder
        self.raw = raw
        self.lane_count: int | None = None
        self.element_type = raw.type
        if isinstance(raw.type, ir.VectorType):
            self.lane_count = raw.type.count
            self.element_type = raw.type.element
        self.is_float = not isinstance(self.element_type, ir.IntType)
        self.is_float32 = isinstance(self.element_type, ir.FloatType)

    def wrap_raw(self, raw: ir.Value) -> Value:
        """Wraps another llvmlite value of the same function."""
        return Value(self.ir_builder, raw)

    def coerce_operand(self, operand: Value | float) -> Value:
        """Broadcasts `operand` to this value's lane count. A Python number also gets this value's type."""
        if not isinstance(operand, Value):
            number = float(operand) if self.is_float else operand
            operand = self.wrap_raw(make_constant(self.element_type, number))
        return operand.broadcast(self.lane_count)

    # Lanes

    def broadcast(self, lane_count: int | None) -> Value:
        """Repeats a scalar in `lane_count` lanes. A vector, or a `lane_count` of None, has no effect."""
        if lane_count is None or self.lane_count is not None:
            return self
        if isinstance(self.raw, ir.Constant):
            return self.wrap_raw(_make_splat_constant(self.raw, lane_count))
        undefined = _make_undefined_vector(self.element_type, lane_count)
        vector = self.ir_builder.insert_element(undefined, self.raw, make_constant(I32, 0))
        zero_indices = make_index_vector([0] * lane_count)
        return self.wrap_raw(self.ir_builder.shuffle_vector(vector, vector, zero_indices))

    def extract_lane(self, index: int) -> Value:
        return self.wrap_raw(self.ir_builder.extract_element(self.raw, I32(index)))

    def split_halves(self) -> tuple[Value, Value]:
        """Returns the lower and upper halves of a vector. The halves of a two-lane vector are scalars."""
        assert self.lane_count is not None
        half_count = self.lane_count // 2
        if half_count == 1:
            return self.extract_lane(0), self.extract_lane(1)
        lower = self._shuffle_lanes(self, range(half_count))
        upper = self._shuffle_lanes(self, range(half_count, 2 * half_count))
        return lower, upper

    def concatenate(self, upper: Value) -> Value:
        """Returns this vector's lanes, followed by those of `upper`, which has the same type."""
        assert self.lane_count is not None
        return self._shuffle_lanes(upper, range(2 * self.lane_count))

    def _shuffle_lanes(self, other: Value, indices: Iterable[int]) -> Value:
        return self.wrap_raw(self.ir_builder.shuffle_vector(self.raw, other.raw, make_index_vector(indices)))

    def all(self) -> Value:
        """Returns a scalar boolean that is true if every lane of this boolean is true."""
        if self.lane_count is None:
            return self
        bit_mask = self.wrap_raw(self.ir_builder.bitcast(self.raw, ir.IntType(self.lane_count)))
        return bit_mask.compare("eq", -1)

    def map_lanes(self, emit_scalar: Callable[..., ir.Value], *others: Value) -> Value:
        """Applies a scalar operation to each lane, in a loop so that the code stays small.

        `emit_scalar` takes one llvmlite scalar from this value and one from each of `others`.
        """
        operands = (self, *others)
        if self.lane_count is None:
            return self.wrap_raw(emit_scalar(*(operand.raw for operand in operands)))

        ir_builder = self.ir_builder
        preheader = ir_builder.block
        body = ir_builder.append_basic_block()
        exit_block = ir_builder.append_basic_block()
        ir_builder.branch(body)

        ir_builder.position_at_end(body)
        lane = ir_builder.phi(I32)
        partial_result = ir_builder.phi(self.raw.type)
        scalar = emit_scalar(*(ir_builder.extract_element(operand.raw, lane) for operand in operands))
        result = ir_builder.insert_element(partial_result, scalar, lane)
        next_lane = ir_builder.add(lane, I32(1))
        lane.add_incoming(I32(0), preheader)
        lane.add_incoming(next_lane, body)
        partial_result.add_incoming(self.raw, preheader)
        partial_result.add_incoming(result, body)
        ir_builder.cbranch(ir_builder.icmp_signed("<", next_lane, I32(self.lane_count)), body, exit_block)

        ir_builder.position_at_end(exit_block)
        return self.wrap_raw(result)

    # Conversions

    def convert(self, instruction: str, element_type: ir.Type) -> Value:
        """Emits the LLVM conversion named `instruction`, such as "bitcast" or "sitofp"."""
        emit_instruction = getattr(self.ir_builder, instruction)
        return self.wrap_raw(emit_instruction(self.raw, make_type(element_type, self.lane_count)))

    def to_bits(self) -> Value:
        """Reinterprets a float as an integer of the same width."""
        return self.convert("bitcast", I32 if self.is_float32 else I64)

    def cast(self, element_type: ir.Type) -> Value:
        """Converts as torch does, except that a conversion from float to integer saturates.

        LLVM's plain conversion is undefined for NaN and for floats outside the integer's range.
        """
        if element_type == self.element_type:
            return self
        if element_type == I1:
            return self.compare("ne", 0)
        if not isinstance(element_type, ir.IntType):
            return self._cast_to_float(element_type)
        if self.is_float:
            return self._cast_saturating(element_type)
        if element_type.width < self.element_type.width:
            return self.convert("trunc", element_type)
        return self.convert("zext" if self.element_type == I1 else "sext", element_type)

    def _cast_to_float(self, element_type: ir.Type) -> Value:
        if self.is_float:
            return self.convert("fpext" if self.is_float32 else "fptrunc", element_type)
        return self.convert("uitofp" if self.element_type == I1 else "sitofp", element_type)

    def _cast_saturating(self, element_type: ir.IntType) -> Value:
        """Converts a float to the nearest integer toward zero that `element_type` holds, and NaN to 0."""
        if element_type != I32:
            return_type = make_type(element_type, self.lane_count)
            name = f"llvm.fptosi.sat.{mangle_type(return_type)}.{mangle_type(self.raw.type)}"
            return self.wrap_raw(emit_external_call(self.ir_builder, name, return_type, [self.raw]))

        # LLVM scalarizes `fptosi.sat`, so int32 is clamped with vector instructions instead.
        without_nan = self.compare("eq", self).select(self, self.coerce_operand(0))
        clamped = without_nan.clamp_min(_INT32_MIN)
        if not self.is_float32:
            return clamped.clamp_max(_INT32_MAX).convert("fptosi", I32)
        # float32 cannot represent _INT32_MAX, so the upper limit is applied after the conversion.
        converted = clamped.convert("fptosi", I32)
        return (clamped < _INT32_MAX + 1).select(converted, converted.coerce_operand(_INT32_MAX))

    # Arithmetic and comparisons

    def emit_binary(self, op: str, other: Value | float) -> Value:
        """Emits the float or signed integer instruction for `op`, such as "add" or "shr"."""
        right = self.coerce_operand(other).raw
        if self.is_float:
            emit_instruction = getattr(self.ir_builder, f"f{op}")
            return self.wrap_raw(emit_instruction(self.raw, right, flags=_FAST_MATH_FLAGS))
        emit_instruction = getattr(self.ir_builder, _INTEGER_INSTRUCTIONS.get(op, op))
        return self.wrap_raw(emit_instruction(self.raw, right))

    def compare(self, op: str, other: Value | float) -> Value:
        """Emits the comparison "lt", "le", "eq" or "ne". With a NaN operand, only "ne" is true."""
        if not self.is_float:
            emit_instruction = self.ir_builder.icmp_signed
        elif op == "ne":
            emit_instruction = self.ir_builder.fcmp_unordered
        else:
            emit_instruction = self.ir_builder.fcmp_ordered
        right = self.coerce_operand(other).raw
        return self.wrap_raw(emit_instruction(_COMPARISON_SYMBOLS[op], self.raw, right))

    def call_intrinsic(self, name: str, *others: Value | float) -> Value:
        """Calls `llvm.<name>` on this value and `others`. The result has this value's type."""
        arguments = [self.raw, *(self.coerce_operand(other).raw for other in others)]
        mangled_name = f"llvm.{name}.{mangle_type(self.raw.type)}"
        return self.wrap_raw(emit_external_call(self.ir_builder, mangled_name, self.raw.type, arguments))

    def select(self, if_true: Value, if_false: Value) -> Value:
        """Selects with this boolean as the condition."""
        selected = self.ir_builder.select(self.raw, if_true.raw, if_false.raw)
        # Without this metadata, LLVM may turn the select into a branch.
        selected.set_metadata("unpredictable", self.ir_builder.module.add_metadata([]))
        return self.wrap_raw(selected)

    def multiply_uncontracted(self, factor: Value) -> Value:
        """Multiplies without the `contract` flag, so that LLVM never fuses the product into a sum."""
        return self.wrap_raw(self.ir_builder.fmul(self.raw, factor.raw))

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """Returns `self * factor + addend`, rounded once."""
        return self.call_intrinsic("fma", factor, addend)

    def clamp_max(self, limit: float) -> Value:
        """Replaces values above `limit` by `limit`. NaN is preserved."""
        return (self > limit).select(self.coerce_operand(limit), self)

    def clamp_min(self, limit: float) -> Value:
        """Replaces values below `limit` by `limit`. NaN is preserved."""
        return (self < limit).select(self.coerce_operand(limit), self)

    def minimum(self, other: Value | int) -> Value:
        """Returns the minimum of two signed integers."""
        return self.call_intrinsic("smin", other)

    def maximum(self, other: Value | int) -> Value:
        """Returns the maximum of two signed integers."""
        return self.call_intrinsic("smax", other)

    def __add__(self, other: Value | float) -> Value:
        return self.emit_binary("add", other)

    __radd__ = __add__

    def __sub__(self, other: Value | float) -> Value:
        return self.emit_binary("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.emit_binary("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.emit_binary("div", other)

    def __floordiv__(self, other: Value | int) -> Value:
        """Rounds toward zero, as C does, so it matches Python only for non-negative operands."""
        return self.emit_binary("div", other)

    def __mod__(self, other: Value | int) -> Value:
        """Has the sign of the dividend, as in C."""
        return self.emit_binary("rem", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("lt", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.coerce_operand(other).compare("lt", self)

    def __ge__(self, other: Value | float) -> Value:
        return self.coerce_operand(other).compare("le", self)

    def __and__(self, other: Value | int) -> Value:
        return self.emit_binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.emit_binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.emit_binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, bit_count: int) -> Value:
        return self.emit_binary("shl", bit_count)

    def __rshift__(self, bit_count: int) -> Value:
        return self.emit_binary("shr", bit_count)

    def __neg__(self) -> Value:
        if self.is_float:
            return self.wrap_raw(self.ir_builder.fneg(self.raw))
        return self.coerce_operand(0) - self

    def __abs__(self) -> Value:
        return self.call_intrinsic("fabs")
