"""Reads the users' arrays in chunks of fits, so that no whole array is converted or copied."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.ir import records

Shape = tuple[int, ...]
UserArray = np.ndarray | Tensor


@dataclass
class Observations(records.Record):
    """The data of a chunk of fits. Each tensor has a leading axis of fits, except in a trace of one fit.

    Attributes:
        values: [fits, samples]. NaN marks a missing sample.
        weights: [fits, samples]: 1 / sigma, or None.
        inputs: The model's arguments that differ between fits.
    """

    values: Tensor
    weights: Tensor | None
    inputs: tuple[Tensor, ...]

    def select_fits(self, indices: Tensor | slice) -> Observations:
        return records.map_leaves(lambda tensor: tensor[indices], self)

    def concatenate_columns(self) -> Tensor:
        """Returns a contiguous matrix with all the data of each fit in a row, in the order of the fields."""
        fit_count = len(self.values)
        columns = [
            tensor.reshape(fit_count, -1).to(self.values.dtype)
            for tensor in records.get_leaves(self).values()
        ]
        return torch.cat(columns, -1) if len(columns) > 1 else columns[0].contiguous()


def to_user_array(name: str, value: object) -> UserArray:
    """Returns `value` as an array or a tensor of real numbers, without copying one. Masked values are NaN."""
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            value = torch.stack(value)
        if isinstance(value, Tensor):
            if not value.is_complex():
                return value.detach()
        elif isinstance(value, np.ma.MaskedArray):
            return value.astype(np.float64).filled(np.nan)
        elif (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name} must be a regular array of real numbers, not {value!r:.80}")


def to_tensor(array: UserArray, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """Converts `array`, which may be read-only, reversed or big-endian. A `dtype` of None keeps its dtype."""
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return array.to(device, dtype)


def is_floating_point(array: UserArray) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"


@dataclass(frozen=True)
class RowReader:
    """An array [*batch_shape, *row_shape], whose fits are numbered in row-major order."""

    array: UserArray
    batch_shape: Shape

    @classmethod
    def from_broadcast(cls, name: str, array: UserArray, batch_shape: Shape, row_shape: Shape) -> RowReader:
        """Raises `ValueError` if `array` can't be broadcast to a row of `row_shape` for each fit."""
        shape = (*batch_shape, *row_shape)
        broadcast_to = torch.broadcast_to if isinstance(array, Tensor) else np.broadcast_to
        try:
            return cls(broadcast_to(array, shape), batch_shape)  # type: ignore[arg-type]
        except (ValueError, RuntimeError):
            raise ValueError(
                f"{name} has shape {list(array.shape)}, which does not broadcast to {list(shape)}"
            ) from None

    @property
    def row_length(self) -> int:
        return math.prod(self.array.shape[len(self.batch_shape) :])

    def read_rows(self, fits: range, dtype: torch.dtype | None, device: torch.device) -> Tensor:
        """Returns [len(fits), *row_shape]. The result may share memory with the user's tensor."""
        if not self.batch_shape:
            rows = self.array[None]
        elif len(self.batch_shape) == 1:
            rows = self.array[fits.start : fits.stop]
        else:
            indices: Any = np.unravel_index(np.arange(fits.start, fits.stop), self.batch_shape)
            rows = self.array[indices]
        return to_tensor(rows, dtype, device)


def apply_sigma(values: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the observations and their weights.

    A sample whose sigma is NaN or infinite is missing. One whose sigma is not positive makes its fit fail.
    """
    is_missing = values.isnan() | ~(sigma < math.inf)
    weights = sigma.reciprocal().masked_fill_(sigma <= 0, math.nan).masked_fill_(is_missing, 0)
    return values.masked_fill(is_missing, math.nan), weights
