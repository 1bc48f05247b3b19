"""Functions and inputs for which every back end must return exactly torch's values."""

import math

import torch

from tests.compiler.fuzzing.execution import run_compiled

DIVISION_OPERANDS = [5, -5, 0.1, -0.1, 1, 0.3, 49, 0.0, -0.0, 1e30, math.inf, -math.inf, math.nan]
POWER_BASES = [0.7, 0.1, 0.3, 1.1, 2.3, -5.12, 1e-3]


def build_pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous().unbind()


def compute_divisions(x, y):
    return [x.div(y, rounding_mode="trunc"), x // y, x % y, x.fmod(y), 49 / x]


def subtract_powers(x, *powers):
    return [power - x**exponent for exponent, power in zip((2, 3, 4, 7, -6), powers, strict=True)]


def build_powers(dtype):
    x = torch.tensor(POWER_BASES, dtype=dtype)
    return [x, x**2, x**3, *((x.double() ** exponent).to(dtype) for exponent in (4, 7, -6))]


# By name: a function that returns a list of tensors, and a function from a dtype to its inputs.
EXACT_CASES = {
    "log10": (
        lambda x: [x.log10().floor(), x.log10().ceil()],
        lambda dtype: [torch.tensor([10.0**k for k in range(11)] + [0, -1, math.inf], dtype=dtype)],
    ),
    "log2": (
        lambda x: [x.log2()],
        lambda dtype: [torch.tensor([2.0**k for k in range(-140, 120)], dtype=dtype)],
    ),
    "real_division": (compute_divisions, lambda dtype: build_pairs(DIVISION_OPERANDS, dtype)),
    "integer_division": (compute_divisions, lambda dtype: build_pairs([7, -7, 2, -2, 1, -1], torch.int64)),
    "integer_overflow": (
        lambda x, y: [x // y, x % y],
        lambda dtype: build_pairs([-(2**31), -1, 3], torch.int32),
    ),
    "product": (
        lambda x, square: [(square - x * x).sqrt(), x * x - square],
        lambda dtype: build_powers(dtype)[:2],
    ),
    "hypot": (
        lambda x, y: [x.hypot(y)],
        lambda dtype: torch.tensor(
            [[5, 8, 20, 0, 2.0**-140, 3 * 2.0**100], [12, 15, 21, 0, 0, 2.0**102]], dtype=dtype
        ).unbind(),
    ),
    "power": (subtract_powers, build_powers),
}


def assert_kernel_is_exact(name, backend, device):
    function, build_inputs = EXACT_CASES[name]
    for dtype in (torch.float32, torch.float64):
        inputs = build_inputs(dtype)
        results = run_compiled(function, [x.to(device) for x in inputs], len(inputs[0]), backend)
        expected = function(*inputs)
        if name == "power":
            # Torch's float32 `pow` depends on the processor. The inputs hold the correctly rounded powers.
            expected = [torch.zeros_like(difference) for difference in expected]
        torch.testing.assert_close([x.cpu() for x in results], expected, rtol=0, atol=0, equal_nan=True)
