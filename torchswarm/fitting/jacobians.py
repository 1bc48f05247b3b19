"""Evaluates a model and its Jacobian on a batch in eager torch, by the fastest method that is correct."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchswarm.fitting.finite_differences import differentiate_by_differences
from torchswarm.fitting.model import Model, Predictor

# Maps points, inputs, lower bounds and upper bounds to predictions and a Jacobian [n, P, samples].
Differentiator = Callable[[Tensor, Sequence[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]

# Two ways to compute a prediction agree within this many machine epsilons of its largest value.
_PREDICTION_EPSILONS = 1000
# Autograd is used if it agrees with finite differences within this fraction of the largest derivative.
_DERIVATIVE_TOLERANCE = 1e-2


def select_predictor(model: Model, points: Tensor, inputs: Sequence[Tensor]) -> Predictor:
    """Returns the first batched form of `model` that agrees with `predict_one` at several `points`."""
    expected = model.predict_each(points, inputs)
    candidates: list[Predictor] = [model.predict_batch]
    if not model.is_numpy:
        candidates.insert(0, torch.vmap(model.predict_one))
    for predict in candidates:
        with _suppress_failures():
            if _is_close(
                predict(points, inputs), expected, _PREDICTION_EPSILONS * torch.finfo(points.dtype).eps
            ):
                return predict
    return model.predict_each


def select_differentiator(
    model: Model, points: Tensor, inputs: Sequence[Tensor], lower: Tensor, upper: Tensor
) -> Differentiator:
    """Returns autograd if it agrees with finite differences at `points`, and otherwise finite differences.

    They disagree if the function detaches a parameter, or passes one through code outside torch.
    """
    predict = select_predictor(model, points, inputs)
    use_differences = functools.partial(differentiate_by_differences, predict)
    use_autograd = functools.partial(_differentiate_by_autograd, predict)
    if not model.is_numpy and predict != model.predict_each:
        with _suppress_failures():
            _, expected = use_differences(points, inputs, lower, upper)
            _, actual = use_autograd(points, inputs, lower, upper)
            is_free = (lower < upper)[..., None]
            if _is_close(actual * is_free, expected * is_free, _DERIVATIVE_TOLERANCE):
                return use_autograd
    return use_differences


@contextlib.contextmanager
def _suppress_failures() -> Iterator[None]:
    """The user's function is known to work on one point, so a failure rules out only the method tried."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compares relative to the largest value on the last axis. Values that are not finite count as 0."""
    if actual.shape != expected.shape:
        return False
    actual = actual.nan_to_num(0, 0, 0)
    expected = expected.nan_to_num(0, 0, 0)
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def _differentiate_by_autograd(
    predict: Predictor, points: Tensor, inputs: Sequence[Tensor], lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """Forward mode, in which an infinite derivative of one sample does not reach the other samples."""

    def differentiate_along(direction: Tensor) -> tuple[Tensor, ...]:
        tangents = direction.expand_as(points)
        return torch.func.jvp(lambda duals: predict(duals, inputs), (points.contiguous(),), (tangents,))

    directions = torch.eye(points.shape[-1]).to(points)
    # With another `out_dims`, torch 2.11 expands the unbatched predictions along the wrong axis.
    predictions, jacobian = torch.vmap(differentiate_along)(directions)
    return predictions[0], jacobian.transpose(0, 1)
