"""The error message for an unknown keyword, which names the replacement of one from SciPy."""

from __future__ import annotations

import difflib
from collections.abc import Collection

_NO_HESSIAN = "omit it, as torchswarm uses only first derivatives, from jac="
_USE_TOLERANCE = "pass tolerance=, or target= to stop at a value"

# The keywords of `scipy.optimize.minimize`, of its methods and of SciPy's global optimizers.
_ADVICE_BY_SCIPY_KEYWORD = {
    "args": "pass functools.partial(f, ...) as f, or data= for a row of arguments per run",
    "method": "omit it for the default optimizer, or pass topology= or move=",
    "options": "pass each option as a keyword, such as iterations= or max_evaluations=",
    "strategy": "pass move=, such as ts.moves.Differential()",
    "maxiter": "pass iterations=",
    "niter": "pass iterations=",
    "maxfev": "pass max_evaluations=",
    "maxfun": "pass max_evaluations=",
    "popsize": "pass particles=, which is SciPy's popsize times the number of variables",
    "init": "pass the initial points as x0=",
    "integrality": "pass integers=, as indices or as a boolean mask",
    "rng": "pass seed=, as an integer or None",
    "disp": "pass progress=",
    "tol": _USE_TOLERANCE,
    "atol": _USE_TOLERANCE,
    "ftol": _USE_TOLERANCE,
    "fatol": _USE_TOLERANCE,
    "f_min": "pass target=",
    "return_all": "pass history= or record_positions=",
    "polish": "omit it, as the default optimizer includes a local search",
    "hess": _NO_HESSIAN,
    "hessp": _NO_HESSIAN,
}


def describe_unknown_keywords(
    function_name: str, unknown_keywords: Collection[str], valid_keywords: Collection[str]
) -> str:
    """Returns the message of a TypeError, with a line for each of `unknown_keywords`."""
    lines = [
        _describe_unknown_keyword(function_name, keyword, valid_keywords) for keyword in unknown_keywords
    ]
    return "\n".join(lines)


def _describe_unknown_keyword(function_name: str, keyword: str, valid_keywords: Collection[str]) -> str:
    message = f"{function_name}() got an unexpected keyword argument {keyword!r}"
    if keyword in _ADVICE_BY_SCIPY_KEYWORD:
        return f"{message}, which is SciPy's: {_ADVICE_BY_SCIPY_KEYWORD[keyword]}"
    if close_matches := difflib.get_close_matches(keyword, valid_keywords, n=1):
        return f"{message}. Did you mean {close_matches[0]!r}?"
    return message
