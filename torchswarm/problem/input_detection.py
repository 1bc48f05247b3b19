"""Inspects the first call of a user's function for signs that it expects NumPy arrays or a single point."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchswarm.trees import flatten_tree

# Methods that tensors and arrays both have, with different semantics.
_AMBIGUOUS_METHODS = {
    "std": "divides by n − 1 on a tensor, and by n on an array",
    "var": "divides by n − 1 on a tensor, and by n on an array",
    "repeat": "tiles a tensor, and repeats each element of an array",
    "nonzero": "gives a row per element of a tensor, and a row per axis of an array",
}
_UNUSED_SORT = ".sort(), which sorts an array in place, and leaves a tensor as it is"
_TORCH_ONLY_KEYWORDS = {"dim", "keepdim", "unbiased", "correction", "as_tuple", "descending"}
# Methods that implement an operator, and whose names differ from those in the module `operator`.
_OPERATOR_METHODS = {"div", "true_divide", "floor_divide", "remainder", "positive"}
# Calls whose arguments do not show the axis along which the values are combined.
_OPAQUE_CALLS = {"matmul", "__matmul__", "__rmatmul__", "mm", "numpy", "tolist", "__array__", "__dlpack__"}


class InputDetector(TorchFunctionMode):
    """Observes torch calls without changing their results. `dim` is the number of variables.

    Attributes:
        may_mix_rows: Whether a call may have combined different points, as a function of a single point
            does when it is given a batch.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.may_mix_rows = False
        self._dim = dim
        self._uses_torch_api = False
        self._ambiguous_call: str | None = None
        self._unused_sort_results: list[Sequence[Tensor]] = []

    def find_ambiguous_call(self, outputs: object) -> str | None:
        """Describes a call whose result would differ in NumPy, unless the function is specific to torch."""
        self._mark_as_used(flatten_tree(outputs))
        if self._uses_torch_api:
            return None
        return _UNUSED_SORT if self._unused_sort_results else self._ambiguous_call

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        name = getattr(func, "__name__", "")
        operands = flatten_tree((args, kwargs))
        self._mark_as_used(operands)
        self.may_mix_rows |= self._may_combine_points(name, args, operands, result)
        if not _has_numpy_counterpart(func, name) or _TORCH_ONLY_KEYWORDS & kwargs.keys():
            self._uses_torch_api = True
        elif name == "sort":
            self._unused_sort_results.append(result)
        elif name in _AMBIGUOUS_METHODS:
            self._ambiguous_call = f".{name}(), which {_AMBIGUOUS_METHODS[name]}"
        return result

    def _mark_as_used(self, values: Sequence[object]) -> None:
        used_ids = set(map(id, values))
        self._unused_sort_results = [
            tensors for tensors in self._unused_sort_results if used_ids.isdisjoint(map(id, tensors))
        ]

    def _may_combine_points(
        self, name: str, args: Sequence[object], operands: Sequence[object], result: object
    ) -> bool:
        """Whether the call may reduce a matrix to a value per variable, other than along its last axis."""
        if not any(isinstance(value, Tensor) and value.ndim == 2 for value in operands):
            return False
        if name in _OPAQUE_CALLS:
            return True
        if name == "__getitem__":
            uses_last_axis = isinstance(args[1], tuple)
        else:
            uses_last_axis = any(type(value) is int and value in (1, -1) for value in operands)
        has_value_per_variable = any(
            isinstance(value, Tensor) and value.shape == (self._dim,) for value in flatten_tree(result)
        )
        return has_value_per_variable and not uses_last_axis


def _has_numpy_counterpart(func: Callable[..., Any], name: str) -> bool:
    """Whether `func` is a tensor method that the same source code could call on an array."""
    is_torch_function = getattr(torch, name, None) is func
    is_method = name.startswith("__") or (hasattr(Tensor, name) and not is_torch_function)
    return is_method and (hasattr(np.ndarray, name) or _is_operator(name))


def _is_operator(method_name: str) -> bool:
    """Torch reports `x + y` as a call of the method `add`, so such a method is not specific to torch."""
    name = method_name.rstrip("_")
    return name.startswith(("__", "bitwise_")) or hasattr(operator, name) or name in _OPERATOR_METHODS
