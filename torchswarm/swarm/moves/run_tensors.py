"""Sizes, index ranges and box coordinates of a `Run`, as tensors.

The built-in moves are traced once with placeholder sizes, so arithmetic on a size must use the tensors from
this module and not the Python integers in a shape.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.swarm.move import Run


def get_particle_count(run: Run) -> Tensor:
    """Returns N as an int32 scalar."""
    return make_size_scalar(len(run.position), run.low)


def get_dimension(run: Run) -> Tensor:
    """Returns D as an int32 scalar."""
    return make_size_scalar(len(run.low), run.low)


def make_particle_indices(run: Run) -> Tensor:
    """Returns 0, ..., N − 1 in int32."""
    return make_index_range(len(run.position), run.low)


def make_variable_indices(run: Run) -> Tensor:
    """Returns 0, ..., D − 1 in int32."""
    return make_index_range(len(run.low), run.low)


def make_scalar(run: Run, value: float) -> Tensor:
    """Returns `value` as a scalar with the run's floating-point dtype and device."""
    return torch.full_like(run.speed_limit, value)


def get_box_width(run: Run) -> Tensor:
    """Returns the width [D] of the box, which is the moves' unit of length."""
    return run.high - run.low


def get_box_center(run: Run) -> Tensor:
    return (run.low + run.high) / 2


def scale_to_box(run: Run, unit_points: Tensor) -> Tensor:
    """Maps points [..., D] from the unit cube to the box."""
    return run.low + unit_points * get_box_width(run)
