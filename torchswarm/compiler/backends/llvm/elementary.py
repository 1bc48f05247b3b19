"""SIMD sin, cos, tanh, exp, logarithms and fmod, accurate to a few ulp for every argument.

A call to libm would prevent vectorization, so these are polynomial or rational approximations. Lanes outside
an approximation's range do call libm, on a cold branch, so a lane's result never depends on the other lanes.

Polynomial coefficients are listed from the constant term upward.

sin, cos, tanh, exp and log are within 3 machine epsilons. Other elementary functions and general powers are
not vectorized. A policy's tanh units have an absolute error of 4e-7 in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from torchswarm.compiler.backends.llvm.jit import has_avx512
from torchswarm.compiler.backends.llvm.values import I32, Value, emit_external_call

# π/2 and log(2) have more digits than three float64 values hold, for `_reduce_argument`.
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")
_LOG_2 = Fraction("0.693147180559945309417232121458176568075500134360255254121")


class _Precision(NamedTuple):
    """An IEEE 754 format, and the parameters of the approximations for that format."""

    bit_count: int
    mantissa_bits: int
    exponent_bias: int
    # sin and cos call libm from this magnitude upward. Chosen empirically.
    max_reduced_angle: float
    # P in sin(r) = r + r³ P(r²) for |r| ≤ π/2, within half an ulp. Interpolated at Chebyshev nodes.
    sine_coefficients: tuple[float, ...]
    # The number of terms after the first in the Taylor series of sin(r) and cos(r), for |r| ≤ π/4.
    sine_cosine_terms: int
    # The degree of the Taylor polynomial of exp(r), for |r| ≤ log(2) / 2.
    exp_degree: int
    # Beyond this magnitude, exp(x) rounds to 0 or overflows to infinity.
    exp_limit: float
    # The number of terms of the Taylor series of 2 atanh(s) = log(m), for m in [√½, √2).
    log_terms: int

    @property
    def rounding_constant(self) -> float:
        """Adding this to a float rounds the float to an integer, which ends up in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa_bits

    @property
    def avx512_lane_count(self) -> int:
        return 512 // self.bit_count


_FLOAT32 = _Precision(
    bit_count=32,
    mantissa_bits=23,
    exponent_bias=127,
    max_reduced_angle=1e5,
    sine_coefficients=(
        -0.16666665906069153,
        0.008333236585082558,
        -0.00019821998087598785,
        2.632378388087849e-06,
    ),
    sine_cosine_terms=4,
    exp_degree=7,
    exp_limit=110,
    log_terms=5,
)
_FLOAT64 = _Precision(
    bit_count=64,
    mantissa_bits=52,
    exponent_bias=1023,
    max_reduced_angle=1e9,
    sine_coefficients=(
        -0.16666666666666666,
        0.008333333333333312,
        -0.00019841269841253096,
        2.7557319218661113e-06,
        -2.5052107553693198e-08,
        1.605897324929603e-10,
        -7.643841865853093e-13,
        2.729859310147684e-15,
    ),
    sine_cosine_terms=8,
    exp_degree=13,
    exp_limit=750,
    log_terms=11,
)

# The magnitudes from which tanh(x) rounds to ±1.
_TANH_LIMIT_FLOAT32 = 9.02
_TANH_LIMIT_FLOAT64 = 20
# tanh(x) = x P(x²) / Q(x²) within 0.4 float32 ulp, for |x| ≤ _TANH_LIMIT_FLOAT32. A minimax fit.
_TANH_P = (1.0, 0.1338268724834826, 3.497457649839221e-3, 2.063582178205116e-5, 1.338428973661195e-8)
_TANH_Q = (1.0, 0.4671600849569942, 2.588436084524078e-2, 3.288517295718701e-4, 7.790248750961991e-7)

# tanh(x) = (2**y - 1) / (2**y + 1) for y = TANH_INPUT_SCALE * x, which is the argument of `scaled_tanh`.
TANH_INPUT_SCALE = 2 / math.log(2)
# At this magnitude of y, the result rounds to ±1 in both formats, and 2**y is still a normal float32.
_SCALED_TANH_LIMIT = 60
# tanh(r log(2) / 2) = r Q(r²) / P(r²) for |r| ≤ ½. Near-minimax fits, within 2.2e-7 and 5e-19.
_SCALED_TANH_P_FLOAT32 = 25.03906165947062  # P(s) is s plus this constant
_SCALED_TANH_Q_FLOAT32 = 8.677823351414462  # Q(s) is this constant
_SCALED_TANH_P_FLOAT64 = (4368.211481512065, 233.18420261756, 1.0)
_SCALED_TANH_Q_FLOAT64 = (1513.9067362498347, 20.202065112551868, 0.023093349188131034)

# log2 and log10 call libm if the result is within this many machine epsilons (relative) of an integer.
# The value exceeds the error of the vectorized logarithm.
_NEAR_INTEGER_EPSILONS = 8

_ROUND_CURRENT_DIRECTION = I32(4)  # `_MM_FROUND_CUR_DIRECTION`, the rounding operand of an AVX-512 intrinsic


def _get_precision(x: Value) -> _Precision:
    return _FLOAT32 if x.is_float32 else _FLOAT64


def call_libm(name: str, x: Value, *others: Value) -> Value:
    """Calls the libm function `name`, or its float32 variant, on each lane."""
    symbol = f"{name}f" if x.is_float32 else name

    def emit_scalar_call(*arguments: ir.Value) -> ir.Value:
        return emit_external_call(x.ir_builder, symbol, x.element_type, arguments)

    return x.map_lanes(emit_scalar_call, *others)


def _fall_back_to_libm(approximation: Value, is_valid: Value, name: str, *arguments: Value) -> Value:
    """Returns `approximation` in the lanes where `is_valid`, and libm's `name(*arguments)` in the others."""
    ir_builder = approximation.ir_builder
    all_valid = is_valid.all()
    hot_block = ir_builder.block
    with ir_builder.if_then((~all_valid).raw, likely=False):
        corrected = is_valid.select(approximation, call_libm(name, *arguments))
        cold_block = ir_builder.block
    result = ir_builder.phi(approximation.raw.type)
    result.add_incoming(approximation.raw, hot_block)
    result.add_incoming(corrected.raw, cold_block)
    return approximation.wrap_raw(result)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates by Horner's method."""
    result = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call_intrinsic("fmuladd", x, coefficient)
    return result


def _reduce_argument(x: Value, period: Fraction, term_count: int) -> tuple[Value, Value]:
    """Returns the integer k and the float r with x = k * period + r and |r| ≤ period / 2.

    This is Cody and Waite's reduction: `period` is split into a sum of `term_count` floats, and the multiple
    of each one is subtracted in turn.
    """
    rounding_constant = x.coerce_operand(_get_precision(x).rounding_constant)
    shifted = x.fma(float(1 / period), rounding_constant)
    multiple = shifted - rounding_constant
    remainder = x
    remaining_period = period
    for _ in range(term_count):
        term = float(remaining_period)
        if x.is_float32:
            term = float(np.float32(term))
        remainder = multiple.fma(-term, remainder)
        remaining_period -= Fraction(term)
    return shifted.to_bits() - rounding_constant.to_bits(), remainder


# Sine and cosine


def _is_reducible_angle(x: Value) -> Value:
    return abs(x) < _get_precision(x).max_reduced_angle


def sin(x: Value) -> Value:
    """Reduces `x` by multiples of π, which leaves only one polynomial to evaluate."""
    precision = _get_precision(x)
    half_turns, r = _reduce_argument(x, 2 * _HALF_PI, term_count=3)
    # An odd number of half turns flips the sign bit.
    signed_bits = r.to_bits() ^ (half_turns << (precision.bit_count - 1))
    r = signed_bits.convert("bitcast", x.element_type)
    r_squared = r * r
    approximation = _evaluate_polynomial(r_squared, precision.sine_coefficients).fma(r * r_squared, r)
    approximation = approximation.clamp_min(-1).clamp_max(1)
    return _fall_back_to_libm(approximation, _is_reducible_angle(x), "sin", x)


def cos(x: Value) -> Value:
    return _emit_shifted_sine(x, quarter_turns=1, libm_name="cos")


def sin_paired_with_cos(x: Value) -> Value:
    """Returns sin(x) for a program that also computes `cos(x)`. The two share most of their instructions."""
    return _emit_shifted_sine(x, quarter_turns=0, libm_name="sin")


def _emit_shifted_sine(x: Value, quarter_turns: int, libm_name: str) -> Value:
    """Returns sin(x + quarter_turns * π/2). Only the final selection and sign depend on `quarter_turns`."""
    precision = _get_precision(x)
    orders = range(1, precision.sine_cosine_terms + 1)
    sine_coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in orders]
    cosine_coefficients = [1.0] + [(-1) ** k / math.factorial(2 * k) for k in orders]

    quadrant, r = _reduce_argument(x, _HALF_PI, term_count=3)
    quadrant += quarter_turns
    r_squared = r * r
    sine_series = _evaluate_polynomial(r_squared, sine_coefficients)
    cosine = _evaluate_polynomial(r_squared, cosine_coefficients)
    is_even_quadrant = (quadrant & 1).compare("eq", 0)
    sine = sine_series.fma(r * r_squared, r)
    unsigned_result = is_even_quadrant.select(sine, cosine)
    sign_bit = (quadrant & 2) << (precision.bit_count - 2)
    approximation = (unsigned_result.to_bits() ^ sign_bit).convert("bitcast", x.element_type)
    return _fall_back_to_libm(approximation, _is_reducible_angle(x), libm_name, x)


# Exponential and hyperbolic tangent


def _decompose_exp(x: Value) -> tuple[Value, Value]:
    """Returns the integer k and the float p with exp(x) = 2**k * (1 + p)."""
    exponent, r = _reduce_argument(x, _LOG_2, term_count=2)
    coefficients = [1 / math.factorial(k) for k in range(2, _get_precision(x).exp_degree + 1)]
    return exponent, _evaluate_polynomial(r, coefficients).fma(r * r, r)


def _make_power_of_two(exponent: Value, template: Value) -> Value:
    """Returns 2**exponent with the type of `template`. The result must be a normal float."""
    precision = _get_precision(template)
    bits = (exponent + precision.exponent_bias) << precision.mantissa_bits
    return bits.convert("bitcast", template.element_type)


def _can_use_scalef(x: Value) -> bool:
    """Whether `x` fills at least one AVX-512 register, so that `_emit_scalef` applies."""
    return has_avx512() and (x.lane_count or 0) >= _get_precision(x).avx512_lane_count


def _emit_scalef(x: Value, exponent: Value) -> Value:
    """Returns x * 2**exponent with one AVX-512 instruction per register. `exponent` is an integral float."""
    lane_count = _get_precision(x).avx512_lane_count
    if x.lane_count != lane_count:
        lower, upper = map(_emit_scalef, x.split_halves(), exponent.split_halves())
        return lower.concatenate(upper)
    type_suffix = "ps" if x.is_float32 else "pd"
    name = f"llvm.x86.avx512.mask.scalef.{type_suffix}.512"
    all_lanes_mask = ir.IntType(lane_count)(-1)
    arguments = [x.raw, exponent.raw, x.raw, all_lanes_mask, _ROUND_CURRENT_DIRECTION]
    return x.wrap_raw(emit_external_call(x.ir_builder, name, x.raw.type, arguments))


def exp(x: Value) -> Value:
    limit = _get_precision(x).exp_limit
    exponent, fraction = _decompose_exp(x.clamp_min(-limit).clamp_max(limit))
    if _can_use_scalef(x):
        return _emit_scalef(fraction + 1, exponent.cast(x.element_type))
    # Two normal factors reach the subnormal numbers and infinity, which one factor cannot.
    half_exponent = exponent >> 1
    partial_product = (fraction + 1) * _make_power_of_two(half_exponent, x)
    return partial_product * _make_power_of_two(exponent - half_exponent, x)


def tanh(x: Value) -> Value:
    if x.is_float32:
        x_squared = (x * x).clamp_max(_TANH_LIMIT_FLOAT32**2)
        numerator = x * _evaluate_polynomial(x_squared, _TANH_P)
        denominator = _evaluate_polynomial(x_squared, _TANH_Q)
        return (numerator / denominator).clamp_min(-1).clamp_max(1)
    # tanh(|x|) = expm1(2 |x|) / (expm1(2 |x|) + 2)
    exponent, fraction = _decompose_exp((abs(x) * 2).clamp_max(2 * _TANH_LIMIT_FLOAT64))
    scale = _make_power_of_two(exponent, x)
    expm1 = scale.fma(fraction, scale - 1)
    return (expm1 / (expm1 + 2)).call_intrinsic("copysign", x)


def scaled_tanh(y: Value) -> Value:
    """Returns tanh(y / TANH_INPUT_SCALE), for the hidden units of a network.

    It takes fewer operations than `tanh` because only its absolute error is bounded: 4e-7 in float32.
    """
    precision = _get_precision(y)
    y = y.clamp_min(-_SCALED_TANH_LIMIT).clamp_max(_SCALED_TANH_LIMIT)
    # Split y into an integer k and a remainder r. The low bits of `shifted` are the exponent field of 2**k.
    rounding_constant = precision.rounding_constant + precision.exponent_bias
    shifted = y + rounding_constant
    r = y - (shifted - rounding_constant)
    scale = (shifted.to_bits() << precision.mantissa_bits).convert("bitcast", y.element_type)
    if y.is_float32:
        p = r.fma(r, _SCALED_TANH_P_FLOAT32)
        q = r.coerce_operand(_SCALED_TANH_Q_FLOAT32)
    else:
        p = _evaluate_polynomial(r * r, _SCALED_TANH_P_FLOAT64)
        q = _evaluate_polynomial(r * r, _SCALED_TANH_Q_FLOAT64)
    # 2**r = numerator / denominator
    numerator = q.fma(r, p)
    denominator = (-q).fma(r, p)
    return numerator.fma(scale, -denominator) / numerator.fma(scale, denominator)


# Logarithms and remainder


def log(x: Value) -> Value:
    """Splits `x` into m * 2**exponent with m in [√½, √2), and uses log(m) = 2 atanh((m - 1) / (m + 1))."""
    precision = _get_precision(x)
    exponent = (x.to_bits() - x.coerce_operand(math.sqrt(0.5)).to_bits()) >> precision.mantissa_bits
    m = (x.to_bits() - (exponent << precision.mantissa_bits)).convert("bitcast", x.element_type)
    s = (m - 1) / (m + 1)
    series = _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(precision.log_terms)])
    approximation = exponent.convert("sitofp", x.element_type).fma(float(_LOG_2), s * series)
    smallest_normal = 2.0 ** (1 - precision.exponent_bias)
    is_positive_normal = (x >= smallest_normal) & (x < math.inf)
    return _fall_back_to_libm(approximation, is_positive_normal, "log", x)


def _emit_log_in_base(x: Value, base: int) -> Value:
    """Results near an integer come from libm, so that their `floor` and `ceil` are exact."""
    approximation = log(x) / math.log(base)
    distance_to_integer = abs(approximation - approximation.call_intrinsic("rint"))
    machine_epsilon = 2.0 ** -_get_precision(x).mantissa_bits
    tolerance = abs(approximation) * (_NEAR_INTEGER_EPSILONS * machine_epsilon)
    return _fall_back_to_libm(approximation, distance_to_integer >= tolerance, f"log{base}", x)


def log2(x: Value) -> Value:
    return _emit_log_in_base(x, 2)


def log10(x: Value) -> Value:
    return _emit_log_in_base(x, 10)


def fmod(x: Value, y: Value) -> Value:
    """Computes |x| - floor(|x| / |y|) * |y| with one rounding, which is exact if it lies in [0, |y|)."""
    quotient = (abs(x) / abs(y)).call_intrinsic("floor")
    remainder = (-quotient).fma(abs(y), abs(x))
    is_exact = (remainder >= 0) & (remainder < abs(y))
    return _fall_back_to_libm(remainder.call_intrinsic("copysign", x), is_exact, "fmod", x, y)
