"""Flattens batches of observations, of NumPy arrays or of tensors, in the order of `spaces.flatten`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor


class _LeafSpace(NamedTuple):
    """A space that is neither a `Dict` nor a `Tuple`."""

    path: tuple[str | int, ...]  # the keys that select the leaf's values from an observation
    space: spaces.Space[Any]

    def select_values(self, observations: Any) -> Any:
        return functools.reduce(operator.getitem, self.path, observations)


class BatchFlattener:
    """Maps elements of `space` with any leading dimensions to arrays [..., flatdim].

    Tensors give a tensor on their device. Anything else gives a NumPy array. The result may be a view.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._leaves = list(_iterate_leaves(space, ()))
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._one_hot_tables: dict[tuple[int, torch.device | None], tuple[Any, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_one_hot_tables": {}}

    def __call__(self, observations: Any) -> np.ndarray | Tensor:
        if self._is_vector:
            return to_array(observations)
        parts = [
            self._flatten_leaf(index, leaf.select_values(observations))
            for index, leaf in enumerate(self._leaves)
        ]
        if len(parts) == 1:
            return parts[0]
        if isinstance(parts[0], Tensor):
            return torch.cat(parts, -1)
        return np.concatenate(parts, -1)

    def _flatten_leaf(self, index: int, values: Any) -> Any:
        space = self._leaves[index].space
        if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete):
            if values in space:
                return spaces.flatten(space, values)
            return np.stack([spaces.flatten(space, value) for value in values])  # such a batch is a tuple
        array = to_array(values)
        assert space.shape is not None
        batch_shape = array.shape[: array.ndim - len(space.shape)]
        components = array.reshape(*batch_shape, -1)
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            return components
        device = array.device if isinstance(array, Tensor) else None
        if (index, device) not in self._one_hot_tables:
            self._one_hot_tables[index, device] = _build_one_hot_table(space, device)
        component_indices, categories = self._one_hot_tables[index, device]
        return components[..., component_indices] == categories


def to_array(values: Any) -> np.ndarray | Tensor:
    """Keeps a tensor, and converts any other array, such as JAX's, to NumPy."""
    if isinstance(values, np.ndarray | Tensor):
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:
            raise TypeError("its elements are not numbers")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"the environment returned a {type(values).__module__}.{type(values).__name__}, which NumPy "
            f"can't convert ({error}); convert it to a tensor, as torch.from_dlpack and "
            "gymnasium.wrappers.vector.ArrayConversion do"
        ) from None
    return array


def _iterate_leaves(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[_LeafSpace]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _iterate_leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _iterate_leaves(child, (*path, index))
    else:
        yield _LeafSpace(path, space)


def _build_one_hot_table(
    space: spaces.Discrete[Any] | spaces.MultiDiscrete, device: torch.device | None
) -> tuple[Any, Any]:
    """Returns, for each flat column, the index of its component and the value at which the column is 1."""
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    starts = np.ravel(space.start)
    component_indices = np.repeat(np.arange(len(counts)), counts)
    categories = np.concatenate(
        [int(start) + np.arange(int(count)) for start, count in zip(starts, counts, strict=True)]
    )
    if device is None:
        return component_indices, categories
    return torch.as_tensor(component_indices, device=device), torch.as_tensor(categories, device=device)
