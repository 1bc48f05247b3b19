"""Converts the values that users' functions return to tensors of the expected shape.

In each function, `source` names the values in error messages, and `hint` is appended to those about shapes.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def to_real_tensor(values: object, source: str) -> Tensor:
    """Accepts tensors, arrays, numbers and nested lists of them. The result is detached from autograd."""
    if isinstance(values, Tensor):
        tensor = values
    else:
        try:
            tensor = _convert_to_tensor(values)
        except (TypeError, ValueError, RuntimeError):
            detail = _describe_invalid_entry(values, source)
            raise TypeError(f"{source} must be real numbers in a regular array, {detail}") from None
    if tensor.is_complex():
        raise TypeError(f"{source} must be real, not {tensor.dtype}")
    return tensor.detach() if tensor.requires_grad else tensor


def to_costs(values: object, shape: tuple[int, ...], source: str, hint: str = "") -> Tensor:
    """Converts values [*shape] or [*shape, 1] to [*shape]."""
    costs = to_real_tensor(values, source)
    if costs.shape == shape:
        return costs
    if costs.shape == (*shape, 1):
        return costs[..., 0]
    if costs.shape[:-1] == shape:
        count = costs.shape[-1]
        hint = (
            f"; there is one objective, so combine each point's {count} values into one, "
            f"or pass objectives={count}{hint}"
        )
    raise ValueError(f"{source} must have shape {list(shape)}, one per point, not {list(costs.shape)}{hint}")


def to_objective_values(
    values: object, shape: tuple[int, ...], objective_count: int, source: str, hint: str = ""
) -> Tensor:
    """Validates values [*shape, objective_count]."""
    tensor = to_real_tensor(values, source)
    if tensor.shape == (*shape, objective_count):
        return tensor
    if tensor.shape == (objective_count, *shape):
        hint = "; stack the objectives along the last axis"
    raise ValueError(
        f"{source} must have shape {[*shape, objective_count]}, as objectives={objective_count}, "
        f"not {list(tensor.shape)}{hint}"
    )


def to_constraint_values(values: object, shape: tuple[int, ...], source: str, hint: str = "") -> Tensor:
    """Converts values [*shape] or [*shape, k] to [points, k], or to [k] if `shape` is empty."""
    tensor = to_real_tensor(values, source)
    if tensor.dtype == torch.bool:
        raise TypeError(
            f"{source} must be numbers that are ≤ 0 where feasible (or 0, for an equality), not truth values"
        )
    if tensor.shape == shape:
        tensor = tensor[..., None]
    elif tensor.shape[:-1] != shape:
        raise ValueError(
            f"{source} must have shape {list(shape)} or {[*shape, 'k']}, not {list(tensor.shape)}{hint}"
        )
    return tensor.flatten(0, -2) if shape else tensor


def _convert_to_tensor(values: object) -> Tensor:
    if isinstance(values, list | tuple) and len(values) and isinstance(values[0], Tensor):
        return torch.stack([torch.as_tensor(value, dtype=torch.float64) for value in values])
    if isinstance(values, np.ndarray) and hasattr(values, "filled"):
        # A masked array holds arbitrary numbers under its mask.
        return torch.from_numpy(np.ma.filled(values.astype(np.float64), np.nan).copy())
    return torch.from_numpy(np.array(values, order="C"))


def _describe_invalid_entry(values: object, source: str) -> str:
    """Names the first entry of a sequence that is not numeric, or whose shape differs from earlier ones."""
    if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim > 0):
        shapes = set()
        for index, value in enumerate(values):
            try:
                shapes.add(to_real_tensor(value, source).shape)
            except TypeError:
                shapes.clear()
            if len(shapes) != 1:
                return f"but the value at index {index} is {value!r:.80}"
    return f"not {values!r:.80}"
