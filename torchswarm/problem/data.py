"""The rows of data that make each run of a batch a problem of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Data:
    """Tensors [runs, ...], and the container in which the user passed them.

    Attributes:
        keys: Those of a dict, or else None.
        is_container: False if the user passed one array.
    """

    tensors: tuple[Tensor, ...]
    keys: tuple[Any, ...] | None
    is_container: bool

    @classmethod
    def from_user_data(cls, data: Any) -> Data:
        """Copies a tensor or an array [runs, ...], or a tuple or a dict of them."""
        keys = None
        arrays = data if isinstance(data, tuple) else [data]
        if isinstance(data, Mapping):
            keys = tuple(data)
            arrays = list(data.values())
        tensors = tuple(map(_copy_to_tensor, arrays))
        row_counts = {tensor.shape[:1] for tensor in tensors}
        if len(row_counts) != 1 or not tensors[0].ndim or not len(tensors[0]):
            shapes = [list(tensor.shape) for tensor in tensors]
            raise ValueError(f"data must have a row for each run, but has the shapes {shapes}")
        return cls(tensors, keys, isinstance(data, Mapping | tuple))

    @property
    def row_count(self) -> int:
        return len(self.tensors[0])

    def pack(self, arrays: Sequence[Any]) -> Any:
        """Puts one array for each of `tensors` into the user's kind of container."""
        if self.keys is not None:
            return dict(zip(self.keys, arrays, strict=True))
        return tuple(arrays) if self.is_container else arrays[0]

    def select_rows(self, rows: slice | Tensor) -> Data:
        return replace(self, tensors=tuple(tensor[rows] for tensor in self.tensors))

    def to(self, dtype: torch.dtype, device: torch.device) -> Data:
        """Only floating-point tensors take `dtype`."""
        tensors = [
            tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in self.tensors
        ]
        return replace(self, tensors=tuple(tensors))

    def equals(self, other: Data) -> bool:
        """NaN equals NaN."""
        if self._get_structure() != other._get_structure():
            return False
        pairs = zip(self.tensors, other.tensors, strict=True)
        return all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)

    def _get_structure(self) -> tuple[object, ...]:
        return self.keys, self.is_container, [(tensor.shape, tensor.dtype) for tensor in self.tensors]


def _copy_to_tensor(array: Any) -> Tensor:
    try:
        if isinstance(array, list) and array and isinstance(array[0], Tensor):
            array = torch.stack(array)
        elif hasattr(array, "filled"):  # a masked array, which holds arbitrary numbers under its mask
            array = array.astype(np.float64).filled(np.nan)
        if isinstance(array, Tensor):
            return array.detach().clone(memory_format=torch.contiguous_format)
        return torch.from_numpy(np.array(array, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"data must be numbers in a regular array, or a tuple or a dict of such, not {array!r:.80}"
        ) from None
