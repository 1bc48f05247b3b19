"""Wraps each form of `jac` as a function that returns one array, which a `FunctionAdapter` can call.

The wrappers get the user's form of the points: a vector or a batch of vectors, as a tensor or an array, or a
dict or a list with an entry for each variable. They can be pickled for a worker process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.problem.conversion import to_real_tensor
from torchswarm.space.variables import Real, Variables

AUTOGRAD_HINT = 'jac="autograd" needs a function that computes its result from its argument with torch'


class FunctionWrapper:
    """Holds the user's `function`, and the problem's `variables` if a point is a dict or a list."""

    def __init__(self, function: Callable[..., Any], variables: Variables | None) -> None:
        self.function = function
        self.variables = variables

    def __repr__(self) -> str:
        return repr(self.function)

    def _get_real_keys(self) -> list[int | str]:
        assert self.variables is not None
        entries = enumerate(self.variables.entries)
        return [self.variables.get_key(index) for index, entry in entries if isinstance(entry, Real)]

    def _get_points_shape(self, points: Any) -> tuple[int, ...]:
        """Returns [..., D], where the leading axes are those of the batch."""
        if self.variables is None:
            return tuple(points.shape)
        return *np.shape(points[self._get_real_keys()[0]]), len(self.variables.entries)

    def _convert_gradient(self, gradient: Any, points: Any) -> Tensor:
        """Validates a gradient in the form of `points`, or as an array, and returns it as [..., D]."""
        shape = self._get_points_shape(points)
        if self.variables is not None and isinstance(gradient, Mapping | list | tuple):
            gradient = self._stack_columns(gradient, shape)
        tensor = to_real_tensor(gradient, "The gradient")
        if shape[-1] == 1 and tensor.shape == shape[:-1]:
            return tensor[..., None]
        if tensor.shape != shape:
            raise ValueError(
                f"the gradient must have shape {list(shape)}, a derivative for each variable of each point, "
                f"not {list(tensor.shape)}"
            )
        return tensor

    def _stack_columns(self, columns: Any, shape: tuple[int, ...]) -> Tensor:
        """The entries of discrete variables are not read, and a dict need not have them."""
        assert self.variables is not None
        keys = [self.variables.get_key(index) for index in range(shape[-1])]
        if not isinstance(columns, Mapping):
            if len(columns) != len(keys):
                raise ValueError(
                    f"the gradient has {len(columns)} entries, but there are {len(keys)} variables"
                )
            columns = dict(zip(keys, columns, strict=True))
        real_keys = self._get_real_keys()
        if not set(real_keys) <= set(columns) <= set(keys):
            raise ValueError(f"the gradient names {list(columns)}, but the real variables are {real_keys}")
        tensors = {key: to_real_tensor(columns[key], f"The gradient's entry {key!r}") for key in real_keys}
        device = max((tensor.device for tensor in tensors.values()), key=lambda device: device.type != "cpu")
        gradient = torch.zeros(shape, dtype=torch.float64, device=device)
        for key, tensor in tensors.items():
            if tensor.shape not in (shape[:-1], ()):
                raise ValueError(
                    f"the gradient's {key!r} must have shape {list(shape[:-1])}, not {list(tensor.shape)}"
                )
            gradient[..., keys.index(key)] = tensor
        return gradient

    def _join_value_and_gradient(self, value: Any, gradient: Tensor) -> Tensor:
        """Returns [..., 1 + D]."""
        values = to_real_tensor(value, "The objective's value")
        batch_shape = gradient.shape[:-1]
        if values.shape not in (batch_shape, (*batch_shape, 1)):
            raise ValueError(
                f"the objective's value must have shape {list(batch_shape)}, one per point, "
                f"not {list(values.shape)}"
            )
        return torch.cat([values.to(gradient.device).reshape(*batch_shape, 1), gradient], -1)


class GradientOnly(FunctionWrapper):
    """For a function `jac`. Returns the gradients [..., D]."""

    def __call__(self, points: Any, *data: Any) -> Tensor:
        return self._convert_gradient(self.function(points, *data), points)


class ValueOfPair(FunctionWrapper):
    """For `jac=True`. Returns only the values."""

    def __call__(self, points: Any, *data: Any) -> Any:
        return _unpack_pair(self.function(points, *data))[0]


class ValueAndGradientOfPair(FunctionWrapper):
    """For `jac=True`. Returns each value and then its gradient, as [..., 1 + D]."""

    def __call__(self, points: Any, *data: Any) -> Tensor:
        value, gradient = _unpack_pair(self.function(points, *data))
        return self._join_value_and_gradient(value, self._convert_gradient(gradient, points))


class AutogradWrapper(FunctionWrapper):
    """Calls the function with a graph. A result that does not depend on the points has NaN derivatives."""

    def _differentiate(self, points: Any, data: tuple[Any, ...], is_constraint: bool) -> tuple[Any, Tensor]:
        """Returns the values, and the derivatives [..., D], or [k, ..., D] for k constraints."""
        shape = self._get_points_shape(points)
        with torch.enable_grad():
            if self.variables is None:
                leaf = points.detach().requires_grad_()
                argument = leaf.clone()  # the function may modify its argument
            else:
                leaf, argument = self._attach_columns(points, shape)
            try:
                values = self.function(argument, *data)
            except (RuntimeError, TypeError) as error:
                error.add_note(f"{AUTOGRAD_HINT}.")
                raise
            if isinstance(values, list | tuple) and all(isinstance(value, Tensor) for value in values):
                values = torch.stack(list(values))
            gradient = None
            if isinstance(values, Tensor) and values.requires_grad:
                gradient = _compute_gradient(values, leaf, is_constraint)
        if gradient is None:
            gradient = torch.full_like(leaf.detach(), math.nan)
            return values, gradient[None] if is_constraint else gradient
        return values, gradient

    def _attach_columns(self, points: Any, shape: tuple[int, ...]) -> tuple[Tensor, Any]:
        """Returns a leaf [..., D], and `points` with a column of that leaf for each real variable."""
        assert self.variables is not None
        leaf = self._stack_columns(points, shape)
        keys = [self.variables.get_key(index) for index in range(shape[-1])]
        real_keys = self._get_real_keys()
        if isinstance(points[real_keys[0]], Tensor):
            leaf = leaf.to(points[real_keys[0]].dtype)
        columns = leaf.requires_grad_().unbind(-1)
        argument = points.copy()
        for key in real_keys:
            argument[key] = columns[keys.index(key)].clone()
        return leaf, argument


class AutogradObjective(AutogradWrapper):
    """For `jac="autograd"`. Returns each value and then its gradient, as [..., 1 + D]."""

    def __call__(self, points: Any, *data: Any) -> Tensor:
        return self._join_value_and_gradient(*self._differentiate(points, data, is_constraint=False))


class AutogradJacobian(AutogradWrapper):
    """For a function of k constraints under `jac="autograd"`. Returns the Jacobians as [..., k * D]."""

    def __call__(self, points: Any, *data: Any) -> Tensor:
        _, jacobian = self._differentiate(points, data, is_constraint=True)
        return jacobian.movedim(0, -2).flatten(-2)


class ScipyJacobian(FunctionWrapper):
    """For the `jac` of SciPy's `NonlinearConstraint`. Returns the Jacobian of one point as [k * D]."""

    def __call__(self, point: Any) -> Tensor:
        jacobian = self.function(point)
        if hasattr(jacobian, "toarray"):  # a sparse matrix
            jacobian = jacobian.toarray()
        tensor = to_real_tensor(jacobian, "A NonlinearConstraint's jac")
        dim = len(point)
        if tensor.ndim > 2 or (tensor.shape[-1:] != (dim,) and dim > 1):
            raise ValueError(
                f"a NonlinearConstraint's jac must have shape [constraints, {dim}], not {list(tensor.shape)}"
            )
        return tensor.flatten()


def _unpack_pair(output: Any) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise ValueError(f"with jac=True, the objective must return (value, gradient), not {output!r:.80}")
    return output[0], output[1]


def _compute_gradient(values: Tensor, leaf: Tensor, is_constraint: bool) -> Tensor | None:
    """The points are independent, so the gradient of the sum over a batch holds each point's gradient."""
    if not is_constraint:
        return torch.autograd.grad(values.sum(), leaf, allow_unused=True)[0]
    sums = values.reshape(leaf.shape[:-1].numel(), -1).sum(0)
    identity = torch.eye(len(sums), dtype=sums.dtype, device=sums.device)
    return torch.autograd.grad(sums, leaf, identity, allow_unused=True, is_grads_batched=True)[0]
