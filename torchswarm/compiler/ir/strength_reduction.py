"""Replaces costly primitives in scalar expressions by cheaper ones, which round differently."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchswarm.compiler.ir import arithmetic
from torchswarm.compiler.ir.derivatives import compute_log_magnitude
from torchswarm.compiler.ir.scalars import Scalar, sort_dependencies

# The primitives that have no jump and no edge of a domain, which a rounding error could cross.
_SMOOTH_OPS = frozenset(
    {"add", "sub", "mul", "mul_rn", "fma_rn", "div", "neg", "abs"}
    | {"exp", "expm1", "sin", "cos", "sinh", "cosh", "tanh", "atan", "erf"}
)


def is_smooth(root: Scalar) -> bool:
    """Returns whether `root` applies only smooth primitives to floating-point values."""
    return all(
        scalar.op in _SMOOTH_OPS or not any(operand.dtype.is_floating_point for operand in scalar.args)
        for scalar in sort_dependencies([root])
    )


def reduce_strength(roots: Sequence[Scalar], may_round: bool) -> list[Scalar]:
    """Rewrites each general power, for which a CPU would call libm once per lane, with `exp` and `log`.

    With `may_round`, a quotient also becomes a product with a reciprocal, which other quotients share and
    which may be invariant in a loop, and any product may be contracted into a sum.
    """
    rewritten: dict[Scalar, Scalar] = {}
    for scalar in sort_dependencies(roots):
        operands = tuple(rewritten[operand] for operand in scalar.args)
        if scalar.op == "pow":
            rewritten[scalar] = _expand_power(*operands)
        elif may_round and scalar.op == "mul_rn":
            rewritten[scalar] = operands[0] * operands[1]
        elif (
            may_round
            and scalar.op == "div"
            and scalar.dtype.is_floating_point
            and operands[0].op != "literal"
        ):
            rewritten[scalar] = operands[0] * (1 / operands[1])
        else:
            rewritten[scalar] = scalar.builder.make_node(scalar.op, scalar.dtype, operands, scalar.value)
    return [rewritten[root] for root in roots]


def _expand_power(base: Scalar, exponent: Scalar) -> Scalar:
    builder = base.builder
    power_of_zero = (exponent > 0).where(0, builder.make_literal(math.inf, base.dtype))
    magnitude = builder.apply_op("exp", exponent * compute_log_magnitude(base))
    magnitude = base.eq(0).where(power_of_zero, magnitude)
    half_exponent = exponent * 0.5
    sign = arithmetic.floor(exponent).eq(exponent).where(builder.make_literal(-1, base.dtype), math.nan)
    sign = arithmetic.floor(half_exponent).eq(half_exponent).where(1, sign)
    return exponent.eq(0).where(1, (base < 0).where(sign * magnitude, magnitude))
