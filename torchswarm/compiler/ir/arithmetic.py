"""Torch's element-wise arithmetic as scalar primitives, with torch's results in the edge cases.

The operands of each function have one dtype.
"""

from __future__ import annotations

import functools

import torch

from torchswarm.compiler.ir.scalars import Scalar

# Torch computes the powers with these exponents as plain products, and all others with one rounding.
_PRODUCT_EXPONENTS = range(-2, 4)


def add(x: Scalar, y: Scalar) -> Scalar:
    return x | y if x.dtype == torch.bool else x + y


def multiply(x: Scalar, y: Scalar) -> Scalar:
    return x & y if x.dtype == torch.bool else x * y


def multiply_rounded(x: Scalar, y: Scalar) -> Scalar:
    """Returns a product that is never contracted into a following sum."""
    if x.dtype.is_floating_point:
        return x.builder.apply_op("mul_rn", x, y)
    return multiply(x, y)


def _is_never_nan(x: Scalar) -> bool:
    return x.op == "argument" or (x.op == "literal" and x.value != "nan")


def maximum(x: Scalar, y: Scalar) -> Scalar:
    if _is_never_nan(y):  # one comparison then propagates a NaN in x
        return (x < y).where(y, x)
    return x.builder.apply_op("or" if x.dtype == torch.bool else "maximum", x, y)


def minimum(x: Scalar, y: Scalar) -> Scalar:
    if _is_never_nan(y):
        return (y < x).where(y, x)
    return x.builder.apply_op("and" if x.dtype == torch.bool else "minimum", x, y)


def absolute(x: Scalar) -> Scalar:
    if x.dtype.is_floating_point:
        return x.builder.apply_op("abs", x)
    return (x < 0).where(-x, x)


def sign(x: Scalar) -> Scalar:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def floor(x: Scalar) -> Scalar:
    return x.builder.apply_op("floor", x) if x.dtype.is_floating_point else x


def ceil(x: Scalar) -> Scalar:
    return -floor(-x)


def trunc(x: Scalar) -> Scalar:
    return (x < 0).where(ceil(x), floor(x))


def round_half_to_even(x: Scalar) -> Scalar:
    return x.builder.apply_op("round", x) if x.dtype.is_floating_point else x


def _can_division_trap(divisor: Scalar) -> bool:
    """Returns whether an integer `divisor` may be −1. Dividing the smallest integer by −1 traps."""
    return divisor.op != "literal" or divisor.value == "-1"


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Returns the remainder with the sign of `x`."""
    if x.dtype.is_floating_point or not _can_division_trap(y):
        return x % y
    return x % y.eq(-1).where(1, y)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """Returns the remainder with the sign of `y`."""
    modulus = fmod(x, y)
    has_wrong_sign = modulus.ne(0) & ((modulus < 0) ^ (y < 0))
    return has_wrong_sign.where(modulus + y, modulus)


def divide_truncating(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype.is_floating_point:
        return trunc(x / y)
    if not _can_division_trap(y):
        return x // y
    is_minus_one = y.eq(-1)
    return is_minus_one.where(-x, x // is_minus_one.where(1, y))


def divide_flooring(x: Scalar, y: Scalar) -> Scalar:
    """Python's `//`, except that a floating-point divisor of 0 gives `x / y`."""
    modulus = fmod(x, y)
    has_wrong_sign = modulus.ne(0) & (modulus < 0).ne(y < 0)
    if not x.dtype.is_floating_point:
        return divide_truncating(x, y) - has_wrong_sign.to(x.dtype)
    quotient = (x - modulus) / y - has_wrong_sign.to(x.dtype)
    floored = floor(quotient)
    nearest = (quotient - floored > 0.5).where(floored + 1, floored)
    with_signed_zero = quotient.eq(0).where(x / y * 0, nearest)
    return y.eq(0).where(x / y, with_signed_zero)


def shift_bits(op: str, x: Scalar, bit_count: Scalar) -> Scalar:
    """Applies "shl" or "shr". Unlike a processor, torch defines shifts by the word length or more."""
    word_bits = 8 * x.dtype.itemsize
    if bit_count.op == "literal" and 0 <= int(bit_count.value) < word_bits:
        return x.builder.apply_op(op, x, bit_count)
    saturated = 0 if op == "shl" else x >> (word_bits - 1)
    is_in_range = (bit_count >= 0) & (bit_count < word_bits)
    shifted = x.builder.apply_op(op, x, bit_count & (word_bits - 1))
    return is_in_range.where(shifted, saturated)


def compute_integer_power(x: Scalar, exponent: int) -> Scalar:
    """Returns `x ** exponent` by repeated squaring, for a nonzero `exponent`."""
    if exponent < 0:
        return 1 / compute_integer_power(x, -exponent)
    if exponent == 1:
        return x
    root = compute_integer_power(x, exponent // 2)
    square = root * root
    return square * x if exponent % 2 else square


def compute_rounded_power(x: Scalar, exponent: int) -> Scalar:
    """Returns `x ** exponent`, rounded as torch rounds it, for a nonzero `exponent`."""
    if not x.dtype.is_floating_point:
        return compute_integer_power(x, exponent)
    if exponent in _PRODUCT_EXPONENTS:
        product = functools.reduce(multiply_rounded, [x] * abs(exponent))
        return product if exponent > 0 else 1 / product
    power, error = _compute_compensated_power(x, exponent)
    is_correctable = absolute(error) < absolute(power)  # false for 0 and on overflow
    return is_correctable.where(power + error, power)


def _compute_compensated_power(x: Scalar, exponent: int) -> tuple[Scalar, Scalar]:
    """Returns `x ** exponent` by repeated squaring, and its rounding error to first order."""
    fma = functools.partial(x.builder.apply_op, "fma_rn")
    if exponent == 2:
        square = multiply_rounded(x, x)
        return square, fma(x, x, -square)
    if exponent < 0:
        power, error = _compute_compensated_power(x, -exponent)
        inverse = 1 / power
        return inverse, inverse * fma(-error, inverse, fma(-power, inverse, 1))
    if exponent % 2:
        power, error = _compute_compensated_power(x, exponent - 1)
        factor = x
        derivative = x
    else:
        power, error = _compute_compensated_power(x, exponent // 2)
        factor = power
        derivative = power + power
    product = multiply_rounded(power, factor)
    return product, fma(error, derivative, fma(power, factor, -product))
