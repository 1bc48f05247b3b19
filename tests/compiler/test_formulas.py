"""Compares formulas that are compiled for the CPU with eager torch."""

import logging
import math

import numpy as np
import pytest
import torch

import torchswarm as ts

DTYPES = [torch.float32, torch.float64]
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan]
ELEMENTARY_NAMES = ["sin", "cos", "tanh", "exp", "log"]
UNARY_NAMES = (
    "neg abs floor ceil round trunc sign sqrt rsqrt square reciprocal relu sigmoid log2 log10 tan asin acos"
    " atan sinh cosh erf expm1 log1p zeros_like ones_like isnan isfinite logical_not"
)
OTHER_FUNCTIONS = [
    *(getattr(torch, name) for name in UNARY_NAMES.split()),
    lambda x: x % 1.7,
    lambda x: x % -0.3,
    lambda x: torch.fmod(5 + 0 * x, x),
    lambda x: x**3 - x**-2 + x.abs() ** 1.3 + 2**x,
    lambda x: torch.atan2(x, 1 - x),
    lambda x: torch.maximum(x, 1 - x) - torch.minimum(x.clamp(-1, 2), x.clamp(min=0)),
    lambda x: x.where(~(x > 1) & (x != 0) | (x <= -3), np.float64(2) * x),
    lambda x: (x > 0) * x + torch.full_like(x, 0.1),
]


def compile_functions(functions):
    """Compiles all `functions` into one kernel. Returns a function that maps (k, x) to `functions[k](x)`."""

    def term(x, following):
        return sum(
            torch.where(following == k, function(x).type_as(x), 0.0) for k, function in enumerate(functions)
        )

    formula = ts.Formula(term)
    formula.traces.is_trusted = True  # so that no fallback hides a wrong kernel
    assert formula.get_program(2, torch.float64, "llvm")
    return lambda k, x: formula(torch.stack([x, torch.full_like(x, k)], 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementary_functions_are_within_a_few_ulp_for_every_argument(dtype):
    info = torch.finfo(dtype)
    rng = np.random.default_rng(0)
    magnitudes = np.exp(rng.uniform(math.log(info.tiny) - 10, math.log(info.max), 40_000))
    near_roots = np.arange(1, 70_000) * (math.pi / 2)
    uniform_samples = [rng.uniform(-limit, limit, 40_000) for limit in (1, 12, 800, 2e9)]
    x = torch.from_numpy(
        np.concatenate([magnitudes, -magnitudes, near_roots, *uniform_samples, SPECIAL_VALUES])
    ).to(dtype)
    compiled = compile_functions([getattr(torch, name) for name in ELEMENTARY_NAMES])
    for k, name in enumerate(ELEMENTARY_NAMES):
        expected = getattr(torch, name)(x.double()).to(dtype)
        tolerance = {"rtol": 3 * info.eps, "atol": 2 * info.tiny * info.eps}
        torch.testing.assert_close(compiled(k, x), expected, equal_nan=True, **tolerance, msg=name)
    assert compiled(ELEMENTARY_NAMES.index("tanh"), x).nan_to_num().abs().max() == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_other_operation_matches_torch(dtype):
    samples = 3 * torch.randn(500, generator=torch.Generator().manual_seed(0))
    x = torch.cat([samples, torch.tensor(SPECIAL_VALUES)]).to(dtype)
    compiled = compile_functions(OTHER_FUNCTIONS)
    for k, function in enumerate(OTHER_FUNCTIONS):
        torch.testing.assert_close(compiled(k, x), function(x).to(dtype), equal_nan=True, msg=f"function {k}")


def test_vector_lane_is_independent_of_other_lanes():
    formula = ts.Formula(lambda x, i: torch.where(i == 0, torch.sin(x), 0.0))
    x = torch.linspace(-50, 50, 999)
    assert formula(torch.stack([x, x], 1)).equal(formula(torch.stack([x, x + 1e20], 1)))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "an `if`"),
        (lambda x: torch.lgamma(x), "lgamma"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "numpy"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: x - x.mean(0), "mixes the points"),
        (lambda x: x / len(x), "the size of its batch"),
        (lambda x: x + 0 * torch.rand_like(x), "random numbers"),
    ],
)
def test_untraceable_term_runs_eagerly_and_logs_reason(term, reason, caplog):
    x = torch.tensor([[1.0, 2.0, 4.0]])
    with caplog.at_level(logging.WARNING):
        assert ts.Formula(term)(x).equal(term(x).sum(-1))
    assert reason in caplog.text


def test_user_text_does_not_reach_program():
    def term(x):
        return x + 1

    term.__name__ = "\nraise SystemExit"
    assert ts.Formula(term)(torch.ones(2)) == 4
    assert "SystemExit" not in repr(ts.Formula(term).get_program(2, torch.float32, "llvm").code)


def test_in_place_update_is_visible_through_aliases():
    def term(x):
        alias = x
        alias += 1
        alias *= 2
        return x * alias

    formula = ts.Formula(term)
    x = torch.tensor([[1.0, 2.0]])
    assert formula(x) == formula.reference(x) == 4**2 + 6**2
    assert formula.get_program(2, x.dtype, "llvm")


def test_numpy_noise_is_not_compiled_as_constant(caplog):
    rng = np.random.default_rng(0)
    formula = ts.Formula(lambda x: x + rng.normal())
    assert formula(torch.ones(2)) != formula(torch.ones(2))
    assert "random numbers" in caplog.text


def test_term_that_reduces_coordinates_is_rejected():
    with pytest.raises(ValueError, match="a term per coordinate"):
        ts.Formula(lambda x: (x**2).sum(-1))(torch.ones(5, 3))
