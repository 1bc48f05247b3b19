"""Forward-mode automatic differentiation of scalar expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from torchswarm.compiler.ir import arithmetic
from torchswarm.compiler.ir.scalars import COMPARISON_OPS, Scalar, TraceError, sort_dependencies

# The derivatives of one scalar, by the index of the variable. An absent derivative is 0.
_Tangents = dict[int, Scalar]


def _apply(op: str, *operands: Scalar) -> Scalar:
    return operands[0].builder.apply_op(op, *operands)


def compute_log_magnitude(x: Scalar) -> Scalar:
    """Returns log |x|, or 0 where `x` is 0."""
    return _apply("log", x.eq(0).where(1, arithmetic.absolute(x)))


def _differentiate_power_by_base(result: Scalar, base: Scalar, exponent: Scalar) -> Scalar:
    """At a base of 0, the derivative is 0 or infinite unless the exponent is 1."""
    return base.eq(0).where(exponent.eq(1).to(base.dtype), result * (exponent / base))


def _differentiate_power_by_exponent(result: Scalar, base: Scalar, exponent: Scalar) -> Scalar:
    return result * compute_log_magnitude(base)


# By primitive: the partial derivative for each operand, as a function of the result and all operands.
# A quotient is multiplied by a reciprocal, which can be hoisted out of a loop if the divisor is invariant.
_PARTIAL_DERIVATIVES: dict[str, tuple[Callable[..., Scalar], ...]] = {
    **dict.fromkeys(("mul", "mul_rn"), (lambda result, x, y: y, lambda result, x, y: x)),
    "div": (lambda result, x, y: 1 / y, lambda result, x, y: result * -(1 / y)),
    "abs": (lambda result, x: (x < 0).where(x.builder.make_literal(-1, x.dtype), 1),),
    "sqrt": (lambda result, x: 0.5 / result,),
    "sin": (lambda result, x: _apply("cos", x),),
    "cos": (lambda result, x: -_apply("sin", x),),
    "tan": (lambda result, x: 1 + result * result,),
    "asin": (lambda result, x: 1 / _apply("sqrt", 1 - x * x),),
    "acos": (lambda result, x: -1 / _apply("sqrt", 1 - x * x),),
    "atan": (lambda result, x: 1 / (1 + x * x),),
    "atan2": (lambda result, y, x: x / (x * x + y * y), lambda result, y, x: -y / (x * x + y * y)),
    "sinh": (lambda result, x: _apply("cosh", x),),
    "cosh": (lambda result, x: _apply("sinh", x),),
    "tanh": (lambda result, x: 1 - result * result,),
    "exp": (lambda result, x: result,),
    "expm1": (lambda result, x: _apply("exp", x),),
    "log": (lambda result, x: 1 / x,),
    "log2": (lambda result, x: (1 / math.log(2)) / x,),
    "log10": (lambda result, x: (1 / math.log(10)) / x,),
    "log1p": (lambda result, x: 1 / (1 + x),),
    "erf": (lambda result, x: 2 / math.sqrt(math.pi) * _apply("exp", -(x * x)),),
    "pow": (_differentiate_power_by_base, _differentiate_power_by_exponent),
    "fma_rn": (
        lambda result, x, y, z: y,
        lambda result, x, y, z: x,
        lambda result, x, y, z: z.builder.make_literal(1, z.dtype),
    ),
    "fmod": (
        lambda result, x, y: x.builder.make_literal(1, x.dtype),
        lambda result, x, y: -arithmetic.trunc(x / y),
    ),
}
_PIECEWISE_CONSTANT_OPS = frozenset({"floor", "round"})
_PIECEWISE_OPS = _PIECEWISE_CONSTANT_OPS | COMPARISON_OPS | {"abs", "maximum", "minimum", "fmod"}
# The (primitive, operand) pairs whose chain rule gives 0 × inf in common models, where the limit is 0:
# sqrt(a * t) at t = 0, and 1 / (1 + exp(a * t)) where the exponential overflows.
_SINGULAR_OPERANDS = frozenset({("sqrt", 0), ("div", 1)})


def compute_derivatives(output: Scalar, variables: Sequence[Scalar]) -> list[Scalar]:
    """Returns the derivative of `output` with respect to each of the floating-point `variables`.

    At a kink, such as that of `abs` or `maximum`, the result is one of the one-sided derivatives.
    """
    builder = output.builder
    tangents: dict[Scalar, _Tangents] = {
        variable: {index: builder.make_literal(1, variable.dtype)} for index, variable in enumerate(variables)
    }
    for scalar in sort_dependencies([output]):
        operand_tangents = [tangents.get(operand, {}) for operand in scalar.args]
        if any(operand_tangents) and scalar.dtype.is_floating_point:
            tangents[scalar] = _propagate_tangents(scalar, operand_tangents)
    zero = builder.make_literal(0, output.dtype)
    return [tangents.get(output, {}).get(index, zero) for index in range(len(variables))]


def has_kinks(output: Scalar, variables: Sequence[Scalar]) -> bool:
    """Returns whether `output` is defined piecewise in `variables`, so that its derivatives may jump."""
    dependents = set(variables)
    for scalar in sort_dependencies([output]):
        if not dependents.isdisjoint(scalar.args):
            if scalar.op in _PIECEWISE_OPS:
                return True
            dependents.add(scalar)
    return False


def _propagate_tangents(scalar: Scalar, operand_tangents: Sequence[_Tangents]) -> _Tangents:
    """Applies the chain rule to one operation."""
    op = scalar.op
    if op in _PIECEWISE_CONSTANT_OPS:
        return {}
    if op == "cast":
        return {index: tangent.to(scalar.dtype) for index, tangent in operand_tangents[0].items()}
    if op == "neg":
        return _negate_tangents(operand_tangents[0])
    if op == "add":
        return _add_tangents(operand_tangents)
    if op == "sub":
        return _add_tangents([operand_tangents[0], _negate_tangents(operand_tangents[1])])
    if op in ("where", "where_unlikely"):
        return _select_tangents(scalar.args[0], *operand_tangents[1:])
    if op in ("maximum", "minimum"):
        return _select_tangents(scalar.eq(scalar.args[0]), *operand_tangents)
    if op not in _PARTIAL_DERIVATIVES:
        raise TraceError(f"the primitive '{op}' has no derivative")

    terms = []
    for position, tangents in enumerate(operand_tangents):
        if tangents:
            partial = _PARTIAL_DERIVATIVES[op][position](scalar, *scalar.args)
            is_singular = (op, position) in _SINGULAR_OPERANDS
            terms.append(
                {k: _multiply_tangent(partial, tangent, is_singular) for k, tangent in tangents.items()}
            )
    return _add_tangents(terms)


def _multiply_tangent(partial: Scalar, tangent: Scalar, is_singular: bool) -> Scalar:
    if tangent.op == "literal" and float(tangent.value) == 1:
        return partial
    product = partial * tangent
    return product.eq(product).where(product, 0) if is_singular else product


def _negate_tangents(tangents: _Tangents) -> _Tangents:
    return {index: -tangent for index, tangent in tangents.items()}


def _add_tangents(terms: Sequence[_Tangents]) -> _Tangents:
    indices = sorted(set().union(*terms))
    return {
        index: functools.reduce(operator.add, [term[index] for term in terms if index in term])
        for index in indices
    }


def _select_tangents(condition: Scalar, if_true: _Tangents, if_false: _Tangents) -> _Tangents:
    indices = sorted(if_true.keys() | if_false.keys())
    return {index: condition.where(if_true.get(index, 0), if_false.get(index, 0)) for index in indices}
