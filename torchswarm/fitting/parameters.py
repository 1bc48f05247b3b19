"""Parses the bounds, names and initial values of a model's parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.fitting.observations import RowReader, Shape
from torchswarm.space.bounds import parse_bounds
from torchswarm.space.variables import Choice, Integer, Real
from torchswarm.validation import validate_array

_MIDDLE_SPREAD = 0.1  # the default start lies in this central fraction of the width; chosen empirically
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples have evenly spread fractional parts


class Box(NamedTuple):
    """The parameters of a chunk of fits. Each tensor is [fits, P], or [1, P] if all fits share it."""

    lower: Tensor
    upper: Tensor
    first_start: Tensor
    is_logarithmic: Tensor

    def select_fits(self, indices: Tensor | slice) -> Box:
        return Box(*(tensor if tensor.shape[0] == 1 else tensor[indices] for tensor in self))


@dataclass(frozen=True)
class Parameters:
    """The validated parameters of all fits.

    Attributes:
        names: The keys of `bounds`, if that is a dict.
        arrays: The fields of `Box`, each of shape [P] or broadcastable to [*batch_shape, P].
    """

    names: tuple[str, ...] | None
    arrays: tuple[np.ndarray, ...]

    @property
    def count(self) -> int:
        return self.arrays[0].shape[-1]

    @property
    def batch_shape(self) -> Shape:
        """The leading axes of the bounds and of `x0`, broadcast together."""
        return np.broadcast_shapes(*(array.shape[:-1] for array in self.arrays))

    def validate_batch_shape(self, batch_shape: Shape) -> None:
        """Raises `ValueError` unless there are bounds and an initial point for each fit."""
        lower, _, first_start, _ = self.arrays
        for name, array in {"each end of bounds": lower, "x0": first_start}.items():
            if array.ndim > 1:
                RowReader.from_broadcast(name, array, batch_shape, (self.count,))

    def read_box(self, batch_shape: Shape, fits: range, dtype: torch.dtype, device: torch.device) -> Box:
        tensors = []
        for array in self.arrays:
            reader = RowReader(array, ())
            if array.ndim > 1:
                reader = RowReader.from_broadcast("bounds", array, batch_shape, (self.count,))
            tensors.append(reader.read_rows(fits, None if array.dtype == bool else dtype, device))
        return Box(*tensors)


def parse_parameters(bounds: Any, x0: Any) -> Parameters:
    """Raises `ValueError` or `TypeError` for invalid `bounds` or `x0`."""
    if isinstance(bounds, Mapping) and not bounds:
        raise ValueError("bounds={} must have at least one parameter")
    if bounds is None and isinstance(x0, Mapping):
        bounds = dict.fromkeys(x0, (None, None))
    names = None
    if isinstance(bounds, Mapping):
        names = tuple(bounds)
        lower, upper, is_logarithmic = _parse_declared_bounds(bounds)
    elif isinstance(bounds, list | tuple) and any(
        isinstance(item, Real | Integer | Choice) for item in bounds
    ):
        lower, upper, is_logarithmic = _parse_declared_bounds(dict(enumerate(bounds)))
    else:
        lower, upper = np.moveaxis(_parse_pairs(bounds, x0), -1, 0)
        is_logarithmic = np.zeros(lower.shape[-1], bool)

    labels = names or range(lower.shape[-1])
    is_invalid = ~(lower <= upper) | (lower == math.inf) | (upper == -math.inf)
    is_never_valid = is_invalid.reshape(-1, len(labels)).all(0)
    if is_never_valid.any():
        index = tuple(np.argwhere(is_invalid & is_never_valid)[0])
        raise ValueError(
            f"the bounds ({lower[index]}, {upper[index]}) of parameter {labels[index[-1]]!r} hold no finite"
            " value; expected a (low, high) pair for each parameter"
        )
    lower = np.where(is_invalid, np.nan, lower)  # such a fit starts at NaN, so that it alone fails
    initial_point = _parse_initial_point(x0, names, lower.shape[-1])
    try:
        is_outside = (initial_point < lower) | (initial_point > upper) | np.isinf(initial_point)
    except ValueError:
        raise ValueError(
            f"x0 has shape {list(initial_point.shape)}, but bounds has shape {[*lower.shape, 2]}"
        ) from None
    if initial_point.ndim == lower.ndim == 1 and is_outside.any():
        column = int(is_outside.argmax())
        raise ValueError(
            f"x0 has the value {initial_point[column]} for parameter {labels[column]!r}, which is not a"
            f" finite value within its bounds ({lower[column]}, {upper[column]})"
        )
    first_start = np.where(
        np.isfinite(initial_point), initial_point, _get_default_start(lower, upper, is_logarithmic)
    )
    return Parameters(names, (lower, upper, first_start.clip(lower, upper), is_logarithmic))


@np.errstate(all="ignore")
def _get_default_start(lower: np.ndarray, upper: np.ndarray, is_logarithmic: np.ndarray) -> np.ndarray:
    """As in SciPy, the default is 1 without bounds, and a distance of 1 from a single bound.

    Between two bounds it is near the middle. Exactly there, equal terms of a sum would never separate.
    """
    offsets = _GOLDEN_RATIO * np.arange(1, lower.shape[-1] + 1) % 1 - 0.5
    fractions = 0.5 + _MIDDLE_SPREAD * offsets
    linear_middle = (1 - fractions) * lower + fractions * upper
    middle = np.where(is_logarithmic, lower * (upper / lower) ** fractions, linear_middle)
    has_lower = lower > -math.inf
    return np.where(
        upper < math.inf, np.where(has_lower, middle, upper - 1), np.where(has_lower, lower + 1, 1)
    )


def _parse_pairs(bounds: Any, x0: Any) -> np.ndarray:
    """Returns [..., P, 2]. Unlike `minimize`, a fit may have several batch axes."""
    if isinstance(bounds, np.ndarray | Tensor) and bounds.ndim > 3:
        return parse_bounds(bounds.reshape(-1, *bounds.shape[-2:]), x0).reshape(tuple(bounds.shape))
    return parse_bounds(bounds, x0)


def _parse_declared_bounds(bounds: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the lower bounds, the upper bounds and the logarithmic flags of `Real`s or pairs."""
    ends = []
    for name, declared in bounds.items():
        if isinstance(declared, Real):
            declared = (declared.low, declared.high)
        if not (isinstance(declared, list | tuple | np.ndarray | Tensor) and len(declared) == 2):
            raise TypeError(
                f"the bounds of parameter {name!r} must be a (low, high) pair or a Real, not {declared!r:.80}"
            )
        for end, open_end in zip(declared, (-math.inf, math.inf), strict=True):
            ends.append(validate_array(f"bounds[{name!r}]", open_end if end is None else end))
    stacked = _stack_columns("bounds", ends)
    is_logarithmic = [isinstance(declared, Real) and declared.log for declared in bounds.values()]
    return stacked[..., 0::2], stacked[..., 1::2], np.array(is_logarithmic)


def _parse_initial_point(x0: Any, names: tuple[str, ...] | None, parameter_count: int) -> np.ndarray:
    if x0 is None:
        return np.full(parameter_count, np.nan)
    if isinstance(x0, Mapping):
        if names is None:
            raise TypeError(f"x0 has the keys {list(x0)}, so bounds must be a dict too")
        if unknown_names := [name for name in x0 if name not in names]:
            raise ValueError(f"x0 has the keys {unknown_names}, but bounds has only {list(names)}")
        return _stack_columns("x0", [validate_array(f"x0[{name!r}]", x0.get(name, np.nan)) for name in names])
    initial_point = np.atleast_1d(validate_array("x0", x0))
    if initial_point.shape[-1] != parameter_count:
        raise ValueError(
            f"x0 has shape {list(initial_point.shape)}; expected {parameter_count} parameters in each row"
        )
    return initial_point


def _stack_columns(name: str, columns: list[np.ndarray]) -> np.ndarray:
    try:
        return np.stack(np.broadcast_arrays(*columns), -1)
    except ValueError:
        shapes = [list(column.shape) for column in columns]
        raise ValueError(f"the values of {name} have the shapes {shapes}, which do not broadcast") from None
