"""`curve_fit` and `least_squares`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Literal

import torch

from torchswarm.api.options import Options
from torchswarm.compiler.runtime.dispatch import resolve_device
from torchswarm.devices.selection import find_tensor_device
from torchswarm.fitting.driver import FitOptions, fit_problem
from torchswarm.fitting.losses import GAUSSIAN_LOSS_NAMES, LOSS_NAMES, Loss
from torchswarm.fitting.parameters import parse_parameters
from torchswarm.fitting.problem import build_curve_problem, build_residual_problem
from torchswarm.fitting.result import FitResult
from torchswarm.objectives.fused import Fused
from torchswarm.trees import flatten_tree
from torchswarm.validation import resolve_seed, validate_choice, validate_integer, validate_real

GaussianLoss = Literal["linear", "soft_l1", "huber", "cauchy", "arctan"]

# By dtype. A fit then ends within about √(ftol × samples) standard errors of its minimum.
_DEFAULT_FTOL = {torch.float64: 1e-10, torch.float32: 1e-6}
_EVALUATIONS_PER_PARAMETER = 200  # the default of `max_nfev`, which is MINPACK's
_MAX_EVALUATIONS = 2**24  # float32 counts exactly up to here


def curve_fit(
    model: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    bounds: Any = None,
    *,
    x0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: GaussianLoss | Literal["poisson"] = "linear",
    f_scale: float = 1.0,
    starts: int | None = None,
    ftol: float | None = None,
    max_nfev: int | None = None,
    numpy: bool | None = None,
    seed: int | None = Options.seed,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = Options.dtype,
    progress: bool = False,
) -> FitResult:
    """Fits `model` to each row of `ydata` by nonlinear least squares, and estimates the standard errors.

    Each fit runs bounded Levenberg-Marquardt from several starts until they agree on its best minimum, and
    otherwise continues with a swarm. A torch model is differentiated and compiled. Any other model runs
    eagerly, with autograd or finite differences. A fit does not depend on the other fits of its batch.

    Args:
        model: `model(xdata, a, b, ...)` returns the predictions [samples] of one fit from scalar parameters,
            as in SciPy. Named parameters are passed as keywords. An eager model may also get columns [n, 1]
            for n fits, if that is found to give the same predictions.
        xdata: The predictors that all fits share, usually [samples] or [k, samples]. For predictors that
            differ between fits, the shape is that of `ydata`, or [k, ...] followed by it.
        ydata: [..., samples], with any leading axes, such as an image's. NaN marks a missing sample. The
            array is read in chunks, so it may be memory-mapped, or hold integers.
        bounds: A (low, high) pair or a `Real` for each parameter, in a list or in a dict by name; SciPy's
            `Bounds`; or an array [..., P, 2] for each fit. In a dict, each end may be an array of the fits.
            None is an infinite end, and equal ends fix a parameter. `Real(log=True)` spreads the starts over
            orders of magnitude. With `x0` and no `bounds`, the fit is unbounded. A fit whose own bounds are
            NaN or reversed gets the status `NOT_FINITE`.
        x0: The first start: [P], [..., P] for each fit, or a dict by name. The default, which also replaces
            NaN, is near the middle of the bounds. Where a bound is infinite, the other starts are spread
            around `x0`. Initial points for each fit are clipped to the bounds.
        sigma: The standard deviation of each sample, which is broadcast to `ydata`. NaN or inf marks a
            missing sample. A row with a value that is not positive gives the status `NOT_FINITE`.
        absolute_sigma: Whether `sigma` is the true noise. If false, it gives only relative weights, and the
            covariance is scaled by `fun / degrees_of_freedom`.
        loss: One of SciPy's losses, or "poisson" for the maximum likelihood of counts. That takes no `sigma`,
            and its covariance is the inverse of the Fisher information.
        f_scale: The residual, in units of `sigma`, beyond which a robust loss treats a sample as an outlier.
        starts: The exact number of starts, with no swarm. 1 is a local fit from `x0`. By default, each fit
            takes as many as it needs.
        ftol: A fit has converged when its next step would reduce `fun` by less than this fraction. By default
            1e-10, or 1e-6 in float32.
        max_nfev: The limit on the evaluations of one local fit, by default 200 per parameter.
        numpy: True passes NumPy arrays to `model`, and False passes tensors. With None, it gets tensors
            unless they make its first call fail.
        seed: Selects the starts. None takes a seed from the operating system.
        device: "cpu", "cuda" or "auto". By default, the device of `ydata` or `xdata`.
        dtype: float64 or float32.
        progress: Whether to show a progress bar.

    Returns:
        The parameters, standard errors and status of each fit, with the leading axes of `ydata`.
    """
    function = _unwrap_function("model", model)
    parameters = parse_parameters(bounds, x0)
    dtype = Options(dtype=dtype).get_dtype()
    if loss == "poisson" and sigma is not None:
        raise ValueError("loss='poisson' derives the noise from the model, so sigma must be None")
    options = FitOptions(
        loss=_parse_loss(loss, f_scale, LOSS_NAMES),
        absolute_sigma=validate_choice("absolute_sigma", absolute_sigma, (True, False)) or loss == "poisson",
        start_count=_parse_starts(starts),
        tolerance=_parse_ftol(ftol, dtype),
        max_evaluations=_parse_max_nfev(max_nfev, parameters.count),
        seed=resolve_seed(seed),
        shows_progress=progress,
    )
    problem = build_curve_problem(
        function,
        xdata,
        ydata,
        parameters,
        sigma=sigma,
        numpy=validate_choice("numpy", numpy, (None, True, False)),
        dtype=dtype,
        device=resolve_device(device or find_tensor_device(ydata, xdata)),
    )
    return fit_problem(problem, options)


def least_squares(
    residuals: Callable[..., Any],
    bounds: Any = None,
    *,
    data: Any = None,
    x0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: GaussianLoss = "linear",
    f_scale: float = 1.0,
    starts: int | None = None,
    ftol: float | None = None,
    max_nfev: int | None = None,
    vectorized: bool = True,
    numpy: bool | None = None,
    seed: int | None = Options.seed,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = Options.dtype,
    progress: bool = False,
) -> FitResult:
    """Minimizes the sum of the squares of `residuals`, by the method of `curve_fit`.

    Args:
        residuals: Is called as `minimize` calls an objective, and returns one more axis. It maps points
            [n, P] to [n, m], or with `data` it maps points [fits, n, P] and those fits' rows to [fits, n, m].
            With named parameters, the points are a dict of columns.
        data: A tensor or an array with a row for each fit, or a tuple or a dict of them. A residual that a
            NaN in its row makes NaN is a missing sample. Without `data`, there is a fit for each row of
            `bounds` or `x0`, or a single fit.
        vectorized: False for a function of one point [P] and one row, which returns [m], as in SciPy.
        sigma: The standard deviation of each residual, which is broadcast to [fits, m].
        loss: One of SciPy's losses.
        bounds, x0, absolute_sigma, f_scale, starts, ftol, max_nfev, numpy, seed, dtype, progress: As in
            `curve_fit`.
        device: "cpu", "cuda" or "auto". By default, the device of `data`, `x0` or `bounds`.

    Returns:
        The parameters, standard errors and status of each fit.
    """
    function = _unwrap_function("residuals", residuals)
    parameters = parse_parameters(bounds, x0)
    dtype = Options(dtype=dtype).get_dtype()
    options = FitOptions(
        loss=_parse_loss(loss, f_scale, GAUSSIAN_LOSS_NAMES),
        absolute_sigma=validate_choice("absolute_sigma", absolute_sigma, (True, False)),
        start_count=_parse_starts(starts),
        tolerance=_parse_ftol(ftol, dtype),
        max_evaluations=_parse_max_nfev(max_nfev, parameters.count),
        seed=resolve_seed(seed),
        shows_progress=progress,
    )
    problem = build_residual_problem(
        function,
        data,
        parameters,
        sigma=sigma,
        vectorized=validate_choice("vectorized", vectorized, (True, False)),
        numpy=validate_choice("numpy", numpy, (None, True, False)),
        dtype=dtype,
        device=resolve_device(device or find_tensor_device(*flatten_tree(data), x0, bounds)),
    )
    return fit_problem(problem, options)


def _unwrap_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A fit compiles any torch function, so `fuse` is redundant."""
    if not callable(function):
        raise TypeError(f"{name} must be callable, not {function!r:.80}")
    return function.function if isinstance(function, Fused) else function


def _parse_loss(name: str, f_scale: float, valid_names: Collection[str]) -> Loss:
    scale = validate_real("f_scale", f_scale)
    if scale <= 0:
        raise ValueError(f"f_scale={f_scale!r} must be positive")
    return Loss(validate_choice("loss", name, valid_names), scale)


def _parse_starts(starts: int | None) -> int | None:
    return None if starts is None else validate_integer("starts", starts)


def _parse_ftol(ftol: float | None, dtype: torch.dtype) -> float:
    return _DEFAULT_FTOL[dtype] if ftol is None else validate_real("ftol", ftol, 0, 1)


def _parse_max_nfev(max_nfev: int | None, parameter_count: int) -> int:
    if max_nfev is None:
        return _EVALUATIONS_PER_PARAMETER * parameter_count
    return validate_integer("max_nfev", max_nfev, maximum=_MAX_EVALUATIONS)
