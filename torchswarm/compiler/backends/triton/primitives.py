"""Emits the IR's primitive operations as Triton expressions, on scalars, tiles or a mix of the two."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.scalars import FLOAT_ONLY_OPS, Argument, Node, ScalarProgram

INDENT = "    "

_BITWISE_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_COMPARISON_SYMBOLS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}

# Each primitive's format string. {0} and {1} are operands, {operands} is all of them, and {type} is the
# result's type.
_TEMPLATES = {
    **{op: f"libdevice.{op}({{operands}})" for op in FLOAT_ONLY_OPS | {"fmod", "mul_rn", "fma_rn"}},
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _BITWISE_SYMBOLS.items()},
    # The `where` compiles to nothing. Without it, the interpreter broadcasts a scalar boolean as a number.
    **{op: f"tl.where({{0}} {symbol} {{1}}, True, False)" for op, symbol in _COMPARISON_SYMBOLS.items()},
    # Integers wrap around on overflow.
    **{op: f"tl.{op}({{operands}}, sanitize_overflow=False)" for op in ("add", "sub", "mul")},
    # A NaN in either operand propagates.
    "maximum": "tl.where({1} != {1}, {1}, tl.where({0} < {1}, {1}, {0}))",
    "minimum": "tl.where({1} != {1}, {1}, tl.where({1} < {0}, {1}, {0}))",
    # Triton 3.6 compiles -x as 0 - x, which loses the sign of zero.
    "neg": "tl.mul({0}, -1, sanitize_overflow=False)",
    "div": "libdevice.div_rn({operands})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "round": "libdevice.rint({0})",
    "abs": "tl.abs({0})",
    "where": "tl.where({operands})",
    "where_unlikely": "tl.where({operands})",
    "cast": "{0}.to({type})",
}
_INTEGER_TEMPLATES = _TEMPLATES | {
    "div": "{0} // tl.where({1} == 0, 1, {1})",
    "fmod": "{0} % tl.where({1} == 0, 1, {1})",
    "maximum": "tl.maximum({operands})",
    "minimum": "tl.minimum({operands})",
}


def format_variable(index: int) -> str:
    """Returns the name of the variable that holds the node at `index`."""
    return f"v{index}"


def format_tuple(items: Iterable[str]) -> str:
    """Returns a tuple expression. The trailing comma makes it valid for a single item too."""
    contents = "".join(f"{item}, " for item in items)
    return f"({contents})"


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def format_type(dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "tl.int1"
    return str(dtype).replace("torch", "tl")


def _format_bits_type(dtype: torch.dtype) -> str:
    """Returns the integer type that is as wide as `dtype`."""
    return f"tl.int{8 * dtype.itemsize}"


def _emit_bitcast(bits: str, dtype: torch.dtype) -> str:
    return f"{bits}.to({format_type(dtype)}, bitcast=True)"


def emit_literal(value: float, dtype: torch.dtype) -> str:
    """Returns an expression for a scalar constant."""
    if not dtype.is_floating_point:
        return f"tl.full((), {int(value)}, {format_type(dtype)})"
    # A float literal would be rounded to float32, and could not be NaN, infinite or -0.
    bits = Argument(dtype, value).bits
    return _emit_bitcast(f"tl.full((), {bits}, {_format_bits_type(dtype)})", dtype)


def emit_primitive(op: str, dtype: torch.dtype, *operands: str) -> str:
    """Returns an expression for the primitive `op`, whose result has type `dtype`."""
    if op == "cast" and dtype == torch.bool:
        return f"tl.where({operands[0]} != 0, True, False)"
    templates = _TEMPLATES if dtype.is_floating_point else _INTEGER_TEMPLATES
    return templates[op].format(*operands, operands=", ".join(operands), type=format_type(dtype))


def emit_node(node: Node) -> str:
    """Returns an expression for a literal, an argument or a primitive.

    The expression refers to the variables of `format_variable`, and to a tuple named `arguments` that holds
    the `bits` of each run-time argument.
    """
    if node.op == "literal":
        number = float(node.value) if node.dtype.is_floating_point else int(node.value)
        return emit_literal(number, node.dtype)
    if node.op == "argument":
        bits = f"tl.cast(arguments[{node.value}], {_format_bits_type(node.dtype)})"
        return _emit_bitcast(bits, node.dtype) if node.dtype.is_floating_point else bits
    return emit_primitive(node.op, node.dtype, *map(format_variable, node.args))


def emit_function(name: str, parameters: Sequence[str], body: Sequence[str], jit_options: str = "") -> str:
    """Returns the source of a `triton.jit` function. `jit_options` are the decorator's arguments."""
    decorator = f"@triton.jit({jit_options})" if jit_options else "@triton.jit"
    header = f"{decorator}\ndef {name}({', '.join(parameters)}):"
    return f"\n{INDENT}".join([header, *body]) + "\n\n"


def emit_program(name: str, program: ScalarProgram) -> str:
    """Returns the source of a function whose parameters are `arguments` and then the program's inputs.

    Every output is broadcast to the shape of the first input, so that a loop can carry it. The classes of the
    program's records must be among the globals of the module that contains the function.
    """
    input_expressions = {
        index: _format_access(parameter, path)
        for parameter, index_record in program.inputs
        for path, index in records.get_leaves(index_record).items()
    }
    body = []
    for index, node in enumerate(program.nodes):
        expression = input_expressions[index] if index in input_expressions else emit_node(node)
        body.append(f"{format_variable(index)} = {expression}")

    first_input = next(iter(input_expressions.values()))
    for index in sorted(set(records.get_leaves(program.outputs).values())):
        body.append(f"result{index}, _unused{index} = tl.broadcast({format_variable(index)}, {first_input})")
    body.append(f"return {_format_results(program.outputs)}")
    parameters = [parameter for parameter, _ in program.inputs]
    return emit_function(name, ["arguments", *parameters], body)


def _format_access(parameter: str, path: str) -> str:
    """Returns the expression for a leaf of a record: the path "state.0" gives `parameter.state[0]`."""
    expression = parameter
    for key in path.split("."):
        if key.isdecimal():
            expression += f"[{key}]"
        elif key:
            expression += f".{key}"
    return expression


def _format_results(outputs: int | tuple[Any, ...]) -> str:
    """Returns an expression that builds the record `outputs`, with each node index replaced by its result."""
    if not isinstance(outputs, tuple):
        return f"result{outputs}"
    fields = format_tuple(map(_format_results, outputs))
    is_named_tuple = hasattr(outputs, "_fields")
    return type(outputs).__name__ + fields if is_named_tuple else fields
