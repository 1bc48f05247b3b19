"""Calls a user's objective for `swarm.host_loop`, with the least work between the state and the function.

Only the most common results are copied directly. `FunctionAdapter` converts and validates any other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.problem.function_adapter import FunctionAdapter

_FLOAT64_TYPES = frozenset({float, np.float64})


def bind_objective(
    adapter: FunctionAdapter, points: Tensor, costs: Tensor, update_points: Callable[[], None] | None
) -> Callable[[], None]:
    """Returns a function that evaluates the current values of `points` [n, D], and writes `costs` [n].

    `adapter.is_resolved` must be true. `update_points` is called before each evaluation.
    """
    create_input = _build_input_factory(adapter, points)
    if update_points is not None:
        create_input = _prepend_call(update_points, create_input)
    if not adapter.vectorized:
        return _bind_pointwise_function(adapter, create_input, points.shape, costs)
    if adapter.numpy:
        return _bind_array_function(adapter, create_input, points.shape, costs)
    return _bind_tensor_function(adapter, create_input, points.shape, costs)


def _build_input_factory(adapter: FunctionAdapter, points: Tensor) -> Callable[[], Any]:
    """Returns a function that gives a new copy of the batch, or of each point, in the objective's format."""
    variables = adapter.variables
    array = points.numpy()
    copy_points: Callable[[], Any] = array.copy if adapter.numpy else points.clone
    if variables is None:
        return copy_points
    if adapter.vectorized:
        return lambda: variables.to_columns(copy_points())
    return lambda: variables.to_points(array)


def _prepend_call(first: Callable[[], None], second: Callable[[], Any]) -> Callable[[], Any]:
    def call_both() -> Any:
        first()
        return second()

    return call_both


def _bind_array_function(
    adapter: FunctionAdapter, create_input: Callable[[], Any], points_shape: torch.Size, costs: Tensor
) -> Callable[[], None]:
    function = adapter.function
    cost_array = costs.numpy()
    shape = cost_array.shape
    dtype = cost_array.dtype
    array_type = np.ndarray

    def write_costs() -> None:
        output = function(create_input())
        if type(output) is array_type and output.shape == shape and output.dtype is dtype:
            cost_array[...] = output
        else:
            costs.copy_(adapter.convert_outputs([output], points_shape))

    return write_costs


def _bind_tensor_function(
    adapter: FunctionAdapter, create_input: Callable[[], Any], points_shape: torch.Size, costs: Tensor
) -> Callable[[], None]:
    function = adapter.function
    shape = costs.shape
    dtype = costs.dtype
    copy_costs = costs.copy_

    def write_costs() -> None:
        output = function(create_input())
        if type(output) is Tensor and output.shape == shape and output.dtype is dtype:
            copy_costs(output.detach() if output.requires_grad else output)
        else:
            copy_costs(adapter.convert_outputs([output], points_shape))

    return write_costs


def _bind_pointwise_function(
    adapter: FunctionAdapter, create_input: Callable[[], Any], points_shape: torch.Size, costs: Tensor
) -> Callable[[], None]:
    function = adapter.function
    cost_array = costs.numpy()
    point_count = len(cost_array)
    takes_floats = costs.dtype == torch.float64 and costs.ndim == 1

    def write_costs() -> None:
        outputs = adapter.begin_batch(point_count)
        for point in create_input():
            outputs.append(function(point))
        values = outputs
        if type(outputs[0]) is Tensor:
            values = [output.tolist() if type(output) is Tensor else output for output in outputs]
        if takes_floats and _FLOAT64_TYPES.issuperset(map(type, values)):
            cost_array[...] = values
        else:
            costs.copy_(adapter.convert_outputs(outputs, points_shape))
        adapter.clear_finished_values()

    return write_costs
