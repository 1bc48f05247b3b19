"""Calls of `minimize` in SciPy's style: with SciPy's keywords, and with `x0` but no bounds."""

import inspect
import math
import re

import pytest

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere
from torchswarm.api.keywords import _ADVICE_BY_SCIPY_KEYWORD

BOUNDS = [(-5, 5)] * 2


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        ("maxiter", "iterations="),
        ("popsize", "particles="),
        ("tol", "tolerance="),
        ("args", "functools.partial"),
        ("method", "move="),
        ("options", "as a keyword"),
        ("integrality", "integers="),
        ("rng", "seed="),
        ("disp", "progress="),
        ("maxfun", "max_evaluations="),
        ("partciles", "Did you mean 'particles'"),
        ("xyz", "'xyz'$"),
    ],
)
def test_unknown_keyword_error_names_the_replacement(keyword, expected):
    with pytest.raises(TypeError, match=expected):
        ts.minimize(compute_shifted_sphere, BOUNDS, **{keyword: 1})


def test_swarm_names_the_replacement_too():
    with pytest.raises(TypeError, match=r"Swarm\(\) got .* 'maxiter', which is SciPy's: pass iterations="):
        ts.Swarm(BOUNDS, maxiter=1)


def test_error_lists_every_unknown_keyword():
    with pytest.raises(TypeError, match=r"iterations=\n.*seed="):
        ts.minimize(compute_shifted_sphere, BOUNDS, maxiter=1, rng=1)


def test_advice_names_only_keywords_of_minimize():
    keywords = inspect.signature(ts.minimize).parameters.keys()
    assert set(re.findall(r"(\w+)=", " ".join(_ADVICE_BY_SCIPY_KEYWORD.values()))) <= keywords
    assert keywords.isdisjoint(_ADVICE_BY_SCIPY_KEYWORD)


@pytest.mark.parametrize(("x0", "dim"), [([3, 3], 2), ([[3, 3], [1, 2], [0, 5]], 2), (3.0, 1)])
def test_x0_without_bounds_equals_infinite_bounds(x0, dim):
    result = ts.minimize(compute_shifted_sphere, x0=x0, max_evaluations=200)
    expected = ts.minimize(compute_shifted_sphere, [(-math.inf, math.inf)] * dim, x0=x0, max_evaluations=200)
    assert result.x.equal(expected.x)


def test_swarm_accepts_x0_without_bounds():
    assert ts.Swarm(x0=[3, 3]).problem.domain.is_infinite.all()


@pytest.mark.parametrize("bounds", [None, [1.0, 2.0, 3.0]])
def test_error_for_missing_bounds_or_positional_x0_names_x0(bounds):
    with pytest.raises(ValueError, match="x0="):
        ts.minimize(compute_shifted_sphere, bounds)
