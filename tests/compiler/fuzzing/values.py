"""Random tensors with special values, and the comparison of a kernel's result with eager torch's."""

import math

import torch

DTYPES = [torch.float64, torch.float32, torch.int64, torch.int32, torch.bool]
DTYPE_WEIGHTS = [8, 6, 2, 1, 1]

_EXACT_VALUES = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 5, 6, 8, 10, 0.5, -0.5, 1.5, 2.5, 0.25, 0.1, 0.7]
_LARGE_VALUES = [49, 100, -100, 1000, -1000, 1024, 1e5, 2.0**29, 2.0**-20, 1e-3, math.e, math.pi, math.pi / 2]
_NON_FINITE_VALUES = [math.inf, -math.inf, math.nan]
# These return a running mean, which for infinite data is NaN or infinite depending on the order of the data.
_WELFORD_OPERATORS = ("std_mean", "var_mean", "native_group_norm", "native_layer_norm")
# Torch's vectorized remainder is NaN where the quotient overflows, unlike its scalar one.
_REMAINDER_OPERATORS = ("mod", "fmod", "remainder", "floordiv", "floor_divide")
_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11}


def insert_special_values(x, rng, is_elementwise):
    """A copy of `x` in which some entries are special. Large ones would make sums ill-conditioned."""
    if not x.is_floating_point():
        return x
    pool = _EXACT_VALUES + (_LARGE_VALUES if is_elementwise else [])
    if rng.random() < 0.5:
        pool = pool + _NON_FINITE_VALUES * 2
    probability = rng.choice([0, 0.2, 0.9])
    entries = [rng.choice(pool) if rng.random() < probability else entry for entry in x.flatten().tolist()]
    return torch.tensor(entries, dtype=x.dtype).view(x.shape)


def generate_tensor(shape, dtype, rng):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    return x > 0 if dtype == torch.bool else (3 * x).to(dtype)


def _compute_magnitudes(x):
    return x.double().nan_to_num(0, 0, 0).abs()


def _find_exact_points(expected, operands):
    """Where special operands give a small non-zero integer, as in `log10(1000)`."""
    is_exact = (expected == expected.round()) & (expected != 0) & (expected.abs() <= 1024)
    for x in operands:
        if x.shape != expected.shape:
            return torch.zeros_like(is_exact)
        if x.is_floating_point():
            is_exact &= torch.isin(x, torch.tensor(_EXACT_VALUES + _LARGE_VALUES, dtype=x.dtype))
    return is_exact


def _find_extreme_operands(expected, operands):
    """Where an operand is within a factor of about 1e10 of overflow or underflow."""
    is_extreme = torch.zeros_like(expected, dtype=torch.bool)
    for x in operands:
        if x.is_floating_point() and x.shape == expected.shape:
            limit = torch.finfo(x.dtype).max / 1e10
            is_extreme |= x.isfinite() & (x != 0) & ((x.abs() > limit) | (x.abs() < 1 / limit))
    return is_extreme


def find_mismatch(name, actual, expected, operands, *, is_exact=False, is_elementwise=False):
    """Describes the first difference in the result of the operator `name`, or returns None.

    Unless `is_exact`, reals may differ by rounding. For an operator that is not elementwise, the rounding
    error is relative to the largest of `operands` and `expected`.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"got {actual.dtype} {list(actual.shape)}; expected {expected.dtype} {list(expected.shape)}"
    matches = (actual == expected) | (actual.isnan() & expected.isnan())
    if matches.all():
        return None
    if expected.is_floating_point() and not is_exact:
        scale = _compute_magnitudes(expected).clamp(min=0.1)
        if not is_elementwise:
            largest = max(_compute_magnitudes(x).max().item() for x in (expected, *operands) if x.numel())
            scale = scale.clamp(min=largest)
        is_close = (actual.double() - expected.double()).abs() <= _TOLERANCES[expected.dtype] * scale
        if is_elementwise:
            is_close &= ~_find_exact_points(expected, operands)
        matches |= is_close
    if name.startswith(_REMAINDER_OPERATORS):
        matches |= expected.isnan() & _find_extreme_operands(expected, operands)
    if name.startswith(_WELFORD_OPERATORS):
        matches |= ~actual.isfinite() & ~expected.isfinite()
    if matches.all():
        return None
    index = tuple((~matches).nonzero()[0].tolist())
    inputs = [
        x[index].item() if x.shape == expected.shape else f"{x.dtype} {list(x.shape)}" for x in operands
    ]
    return f"got {actual[index].item()}; expected {expected[index].item()} at {index}, for {inputs}"
