"""`minimize` as a custom method of `scipy.optimize.minimize`."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult, OptimizeWarning

from torchswarm.api.history import History
from torchswarm.api.minimize import minimize
from torchswarm.api.options import DEFAULT_PARTICLES
from torchswarm.api.result import Result
from torchswarm.space.bounds import parse_bounds, parse_integer_mask, replace_none_with_infinity
from torchswarm.validation import validate_array

_KEYWORD_BY_SCIPY_OPTION = {
    "maxiter": "iterations",
    "maxfev": "max_evaluations",
    "maxfun": "max_evaluations",
    "tol": "tolerance",
}
_BUDGET_KEYWORDS = ("particles", "iterations", "max_evaluations")
_UPPER_LIMIT_BY_CONSTRAINT_TYPE = {"eq": 0.0, "ineq": math.inf}
_STATUS_SUCCESS = 0
_STATUS_FAILURE = 1
_STATUS_STOPPED_BY_CALLBACK = 99  # as in SciPy's own methods
_USER_STACK_LEVEL = 4  # a helper, `scipy_method`, `scipy.optimize.minimize`, and then its caller


def scipy_method(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    disp: bool = False,
    **options: Any,
) -> OptimizeResult:
    """Runs `minimize` for `scipy.optimize.minimize`, which takes this function as its `method`.

    Args:
        fun: Called as `fun(x, *args)` with one NumPy point [D], unless `vectorized` or `numpy` is set.
        x0: The initial point [D]. It is clipped to `bounds`, and its `integers` are rounded.
        args: The further arguments of `fun`.
        jac: The gradient as `jac(x, *args)`, or True if `fun` returns (value, gradient).
        hess, hessp: Ignored with a RuntimeWarning.
        bounds: SciPy's `Bounds`, or a (low, high) pair per variable. None is no bound.
        constraints: A `LinearConstraint`, a `NonlinearConstraint`, a dict, or a sequence of these. A dict of
            type "ineq" is satisfied where its function is ≥ 0, which is the opposite of `minimize`'s sign.
        callback: Called after each iteration as `callback(x)`, or with an `OptimizeResult` if its only
            parameter is named `intermediate_result`. It stops the search by raising StopIteration.
        disp: Whether to print a summary at the end.
        options: The keywords of `minimize` except `data`, and SciPy's `maxiter` (`iterations`), `maxfev` or
            `maxfun` (`max_evaluations`) and `tol` (`tolerance`). Others only cause an `OptimizeWarning`.
            Without a budget, the search ends when it has converged.

    Returns:
        The fields `x`, `fun`, `nfev`, `njev`, `nit`, `success`, `status`, `message` and `violation`, and
            `stderr` and `history` where `Result` has them. With `runs`, `x` is from the best run and `nfev`
            is the total. `status` is 0 on success, 99 after StopIteration, and otherwise 1. Spending the
            whole budget is not a failure.
    """
    _warn_about_hessians(hess, hessp)
    keywords = _convert_options(options)
    initial_point = validate_array("x0", x0).ravel()
    pairs = _convert_bounds(bounds, initial_point)
    fun, keywords["jac"] = _convert_objective(fun, jac, args)
    if keywords.get("y0") is None:  # otherwise y0 is the value at x0 as given
        initial_point = _project_initial_point(initial_point, pairs, keywords.get("integers"))
    _fit_particles_to_budget(keywords)
    is_maximizing = bool(keywords.get("maximize"))
    callback_adapter = None if callback is None else _CallbackAdapter(callback, is_maximizing)

    result = minimize(
        fun,
        pairs,
        x0=initial_point,
        constraints=_convert_constraints(constraints),
        callback=callback_adapter,
        **keywords,
    )

    scipy_result = _convert_result(result, is_maximizing)
    scipy_result.update(_describe_outcome(result, callback_adapter))
    if result.history is not None:
        scipy_result.history = _convert_history(result.history)
    if disp:
        _print_summary(scipy_result)
    return scipy_result


class _CallbackAdapter:
    """Calls a SciPy callback with a `Result`. As in SciPy, the callback's return value is ignored."""

    def __init__(self, callback: Callable[..., Any], is_maximizing: bool) -> None:
        self.has_stopped_search = False
        self._callback = callback
        self._is_maximizing = is_maximizing
        try:
            self._takes_result = inspect.signature(callback).parameters.keys() == {"intermediate_result"}
        except ValueError:  # a built-in function has no signature
            self._takes_result = False

    def __call__(self, result: Result) -> bool:
        intermediate_result = _convert_result(result, self._is_maximizing)
        try:
            if self._takes_result:
                self._callback(intermediate_result=intermediate_result)
            else:
                self._callback(intermediate_result.x)
        except StopIteration:
            self.has_stopped_search = True
        return self.has_stopped_search


def _warn_about_hessians(hess: Any, hessp: Any) -> None:
    """The category and the wording are those of SciPy's first-order methods."""
    for is_given, description in (
        (hess is not None, "Hessian information (hess)"),
        (hessp is not None, "Hessian-vector product information (hessp)"),
    ):
        if is_given:
            message = f"Method torchswarm does not use {description}."
            warnings.warn(message, RuntimeWarning, stacklevel=_USER_STACK_LEVEL)


def _convert_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keywords for `minimize`, and warns about the options that have no counterpart."""
    if options.get("data") is not None:
        raise ValueError("options['data'] can't be set, as SciPy solves one problem per call: pass args=")
    valid_keywords = inspect.signature(minimize).parameters.keys() - {"f", "unknown_keywords"}
    keywords = {name: value for name, value in options.items() if name in valid_keywords}
    unknown_names = [name for name in options if name not in valid_keywords | _KEYWORD_BY_SCIPY_OPTION.keys()]
    if unknown_names:
        message = f"Unknown solver options: {', '.join(unknown_names)}"
        warnings.warn(message, OptimizeWarning, stacklevel=_USER_STACK_LEVEL)

    for name, keyword in _KEYWORD_BY_SCIPY_OPTION.items():
        value = options.get(name)
        if value is None or value == math.inf:
            continue
        if name == "tol":  # in SciPy, a method's own tolerance overrides tol
            keywords.setdefault(keyword, value)
            continue
        if keywords.get(keyword) is not None:
            raise ValueError(
                f"options sets {keyword} twice: to {keywords[keyword]!r}, and by {name}={value!r}"
            )
        is_integral_float = isinstance(value, float) and value.is_integer()  # SciPy accepts maxiter=1e4
        keywords[keyword] = int(value) if is_integral_float else value
    return {"vectorized": False, "numpy": True} | keywords


def _fit_particles_to_budget(keywords: dict[str, Any]) -> None:
    """With both of SciPy's limits, one iteration must fit in `max_evaluations`."""
    particles, iterations, max_evaluations = map(keywords.get, _BUDGET_KEYWORDS)
    if particles is None and iterations is not None and max_evaluations is not None:
        keywords["particles"] = min(DEFAULT_PARTICLES, max_evaluations)


def _convert_bounds(bounds: Any, initial_point: np.ndarray) -> np.ndarray:
    """Returns pairs [D, 2]. SciPy never reads `bounds` as (lows, highs), and it broadcasts a single pair."""
    if bounds is not None and not isinstance(bounds, Bounds):
        rows = list(bounds)
        bounds = replace_none_with_infinity(rows, validate_array("bounds", rows))
    pairs = parse_bounds(bounds, initial_point)
    dim = len(initial_point)
    if pairs.shape not in ((1, 2), (dim, 2)):
        raise ValueError(f"bounds has shape {list(pairs.shape)}, but x0 has {dim} variables")
    return np.broadcast_to(pairs, (dim, 2))


def _project_initial_point(initial_point: np.ndarray, pairs: np.ndarray, integers: Any) -> np.ndarray:
    """Returns the nearest valid point. The random steps of `basinhopping` ignore bounds and integers."""
    low, high = pairs.T
    is_integer = parse_integer_mask(integers, len(initial_point))
    nearest_integers = initial_point.round().clip(np.ceil(low), np.floor(high))
    return np.where(is_integer, nearest_integers, initial_point.clip(low, high))


def _convert_objective(fun: Callable[..., Any], jac: Any, args: Any) -> tuple[Callable[..., Any], Any]:
    """Returns `f` and `jac` for `minimize`."""
    if not callable(jac):
        return _bind_args(fun, args), jac
    if getattr(jac, "__self__", None) is not fun:
        return _bind_args(fun, args), _bind_args(jac, args)

    # For jac=True, SciPy passes a cache of one point, which a batch of values would overwrite.
    def compute_value_and_gradient(x: Any) -> tuple[Any, Any]:
        return fun(x, *args), jac(x, *args)

    return compute_value_and_gradient, True


def _bind_args(function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """Returns a function of the point alone."""
    if len(args) == 0:
        return function

    def call_with_args(x: Any) -> Any:
        return function(x, *args)

    return call_with_args


def _convert_constraints(constraints: Any) -> list[Any] | None:
    """Returns SciPy's constraint objects, which `minimize` reads with SciPy's meaning."""
    if constraints is None:
        return None
    is_sequence = np.iterable(constraints) and not isinstance(constraints, Mapping)
    entries = constraints if is_sequence else [constraints]
    return [_convert_constraint(entry, index) for index, entry in enumerate(entries)] or None


def _convert_constraint(constraint: Any, index: int) -> Any:
    if isinstance(constraint, LinearConstraint | NonlinearConstraint | Bounds):
        return constraint
    name = f"constraints[{index}]"
    if not isinstance(constraint, Mapping):  # a plain function has no sign convention in SciPy
        raise TypeError(
            f"{name}={constraint!r:.80} must be a dict, a LinearConstraint or a NonlinearConstraint"
        )
    constraint_type = constraint.get("type")
    upper_limit = _UPPER_LIMIT_BY_CONSTRAINT_TYPE.get(str(constraint_type).lower())
    if upper_limit is None:
        raise ValueError(f"{name}['type']={constraint_type!r} must be 'eq' or 'ineq'")
    function = constraint.get("fun")
    if not callable(function):
        raise ValueError(f"{name}['fun']={function!r:.80} must be callable")
    args = constraint.get("args", ())
    jac = _bind_args(constraint["jac"], args) if callable(constraint.get("jac")) else "2-point"
    return NonlinearConstraint(_bind_args(function, args), 0.0, upper_limit, jac)


def _convert_result(result: Result, is_maximizing: bool) -> OptimizeResult:
    """Returns the numeric fields of the best run: the least violation, and then the best value."""
    values = _to_run_array(result.fun)
    violations = _to_run_array(result.violation)
    best_run = np.lexsort((-values if is_maximizing else values, violations))[0]
    scipy_result = OptimizeResult(
        x=_to_run_array(result.x).reshape(len(values), -1)[best_run],
        fun=values[best_run],
        violation=violations[best_run],
        nfev=int(_to_run_array(result.evaluations).sum()),
        njev=result.njev,
        nit=result.nit,
    )
    if result.stderr is not None:
        scipy_result.stderr = _to_run_array(result.stderr)[best_run]
    return scipy_result


def _to_run_array(values: Any) -> np.ndarray:
    """Returns a float64 copy of a tensor or a number, with at least one axis."""
    return np.atleast_1d(validate_array("the result", values))


def _convert_history(history: History) -> OptimizeResult:
    """Returns the series of a `History`, with NumPy arrays in place of tensors."""
    values = {field.name: getattr(history, field.name) for field in fields(history)}
    del values["layout"]  # only `History.to_dataframe` reads it
    arrays = {name: value.numpy(force=True) for name, value in values.items() if torch.is_tensor(value)}
    return OptimizeResult(values | arrays)


def _describe_outcome(result: Result, callback_adapter: _CallbackAdapter | None) -> dict[str, Any]:
    if callback_adapter is not None and callback_adapter.has_stopped_search:
        message = "`callback` raised `StopIteration`."
        return {"success": False, "status": _STATUS_STOPPED_BY_CALLBACK, "message": message}
    status = _STATUS_SUCCESS if result.success else _STATUS_FAILURE
    return {"success": result.success, "status": status, "message": result.message}


def _print_summary(result: OptimizeResult) -> None:
    print(result.message)
    print(f"         Current function value: {result.fun:g}")
    print(f"         Iterations: {result.nit}")
    print(f"         Function evaluations: {result.nfev}")
