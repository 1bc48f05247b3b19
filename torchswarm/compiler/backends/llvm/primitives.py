"""Emits the IR's primitive operations as LLVM instructions, on scalars, vectors or a mix of the two."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from torchswarm.compiler.backends.llvm import elementary
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.jit import has_avx512
from torchswarm.compiler.backends.llvm.values import I1, LLVM_TYPES, Value
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.scalars import BITWISE_OPS, COMPARISON_OPS, Node, ScalarProgram


def _replace_zero_divisor(divisor: Value) -> Value:
    """Replaces 0 by 1, because an integer division by 0 would trap."""
    return divisor.compare("eq", 0).select(divisor.coerce_operand(1), divisor)


def _emit_div(x: Value, y: Value) -> Value:
    if x.is_float:
        return x / y
    return x / _replace_zero_divisor(y)


def _emit_fmod(x: Value, y: Value) -> Value:
    if x.is_float:
        return elementary.fmod(x, y)
    return x % _replace_zero_divisor(y)


def _select_propagating_nan(x: Value, y: Value, prefer_y: Value) -> Value:
    """Returns `y` where `prefer_y` is true or `y` is NaN. `prefer_y` must be false where `x` is NaN."""
    return (prefer_y | y.compare("ne", y)).select(y, x)


def _emit_maximum(x: Value, y: Value) -> Value:
    if x.is_float:
        return _select_propagating_nan(x, y, prefer_y=x < y)
    return x.maximum(y)


def _emit_minimum(x: Value, y: Value) -> Value:
    if x.is_float:
        return _select_propagating_nan(x, y, prefer_y=y < x)
    return x.minimum(y)


# Primitives that are one binary LLVM instruction.
_BINARY_INSTRUCTION_OPS = BITWISE_OPS | {"add", "sub", "mul"}
# A primitive that is not in this table, and is not a binary instruction or a comparison, calls libm.
_PRIMITIVE_EMITTERS: dict[str, Callable[..., Value]] = {
    "where": Value.select,
    "where_unlikely": Value.select,
    "fma_rn": Value.fma,
    "mul_rn": Value.multiply_uncontracted,
    "neg": Value.__neg__,
    "abs": Value.__abs__,
    "div": _emit_div,
    "fmod": _emit_fmod,
    "maximum": _emit_maximum,
    "minimum": _emit_minimum,
    "fmuladd": lambda x, y, z: x.call_intrinsic("fmuladd", y, z),
    "floor": lambda x: x.call_intrinsic("floor"),
    "round": lambda x: x.call_intrinsic("rint"),
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tanh": elementary.tanh,
    "exp": elementary.exp,
    "log": elementary.log,
    "log2": elementary.log2,
    "log10": elementary.log10,
}


def emit_primitive(op: str, *operands: Value) -> Value:
    """Emits the primitive `op`. The result is a vector if any operand is one, and a scalar otherwise."""
    lane_count = max(operand.lane_count or 0 for operand in operands) or None
    if op == "where" and not has_avx512():
        condition, if_true, if_false = operands
        if condition.lane_count is None and if_true.element_type != I1:
            # A scalar condition compiles to a branch. AVX2 would widen it to a mask again for every vector.
            return condition.select(if_true.broadcast(lane_count), if_false.broadcast(lane_count))

    operands = tuple(operand.broadcast(lane_count) for operand in operands)
    if op in COMPARISON_OPS:
        return operands[0].compare(op, operands[1])
    if op in _BINARY_INSTRUCTION_OPS:
        return operands[0].emit_binary(op, operands[1])
    if op in _PRIMITIVE_EMITTERS:
        return _PRIMITIVE_EMITTERS[op](*operands)
    return elementary.call_libm(op, *operands)


class NodeEmitter:
    """Emits literals, arguments, casts and primitives. The caller emits loop counters, loads and inputs.

    `arguments` holds the `bits` of each run-time argument.
    """

    def __init__(self, builder: FunctionBuilder, nodes: Sequence[Node], arguments: Memory) -> None:
        self._builder = builder
        self._nodes = nodes
        self._arguments = arguments
        self._cosine_operands = {node.args for node in nodes if node.op == "cos"}
        use_counts = collections.Counter(operand for node in nodes for operand in node.args)
        self._single_use_products = {
            index
            for index, node in enumerate(nodes)
            if node.op == "mul" and node.dtype.is_floating_point and use_counts[index] == 1
        }

    def emit_node(self, index: int, values: Mapping[int, Value]) -> Value:
        """Emits the node at `index`. `values` holds the values of its operands, by node index."""
        node = self._nodes[index]
        operands = [values[operand] for operand in node.args]
        if node.op == "literal":
            number = float(node.value) if node.dtype.is_floating_point else int(node.value)
            return self._builder.constant(number, node.dtype)
        if node.op == "argument":
            bits = self._arguments[node.value].cast(ir.IntType(8 * node.dtype.itemsize))
            return bits.convert("bitcast", LLVM_TYPES[node.dtype])
        if node.op == "cast":
            return operands[0].cast(LLVM_TYPES[node.dtype])
        if node.op == "sin" and node.args in self._cosine_operands:
            return elementary.sin_paired_with_cos(*operands)
        if node.op in ("add", "sub") and self._single_use_products.issuperset(node.args):
            # LLVM could contract either product into the sum. Always contracting the second one keeps seeded
            # results independent of LLVM's version.
            x, y = (values[factor] for factor in self._nodes[node.args[1]].args)
            if node.op == "sub":
                x = -x
            return emit_primitive("fmuladd", x, y, operands[0])
        return emit_primitive(node.op, *operands)


def emit_program(
    builder: FunctionBuilder,
    program: ScalarProgram,
    arguments: Memory,
    shared_values: dict[Hashable, Value] | None = None,
    **inputs: Any,
) -> Any:
    """Emits `program` inline, and returns its outputs as a record of `Value`s.

    `inputs` has a record of `Value`s for each of the program's parameters, and `arguments` holds the `bits`
    of each run-time argument. Programs that are emitted in sequence with one `shared_values` compute their
    common subexpressions once. LLVM can't do that for a function that has a branch to libm.
    """
    shared_values = {} if shared_values is None else shared_values
    values: dict[int, Value] = {}
    for name, index_record in program.inputs:
        input_indices = records.get_leaves(index_record).values()
        input_values = records.get_leaves(inputs[name]).values()
        values.update(zip(input_indices, input_values, strict=True))

    emitter = NodeEmitter(builder, program.nodes, arguments)
    for index, node in enumerate(program.nodes):
        if node.op == "input":
            continue
        if not node.args:  # an argument's index is specific to its program
            values[index] = emitter.emit_node(index, values)
            continue
        key = (node.op, node.dtype, *(values[operand] for operand in node.args))
        if key not in shared_values:
            shared_values[key] = emitter.emit_node(index, values)
        values[index] = shared_values[key]
    return records.map_leaves(values.__getitem__, program.outputs)
