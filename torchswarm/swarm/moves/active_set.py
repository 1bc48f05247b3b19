"""The active set with which quasi-Newton steps handle the bounds (after Bertsekas, 1982).

A variable is active when it lies on a bound. The inverse Hessian is `factor.T @ factor`, and the rows of
`factor` are the directions of the finite differences. Each active variable has a row to itself, and the other
rows are parallel to its bound, so clipping distorts no finite difference and no step.
"""

from __future__ import annotations

import math

from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.swarm.move import Run, clip_points
from torchswarm.swarm.moves.run_tensors import get_box_width
from torchswarm.swarm.moves.tensor_ops import argmin, get_diagonal, make_diagonal_mask
from torchswarm.swarm.steps import boundaries

# Scales the squared derivative that an active variable needs to leave its bound. Chosen empirically.
_RELEASE_THRESHOLD_SCALE = 10.0


def find_active_variables(run: Run, point: Tensor) -> Tensor:
    """Returns the mask [D] of the variables of `point` that lie on a bound."""
    return ((point <= run.low) | (point >= run.high)) & (run.walls != boundaries.OPEN)


def compute_breakpoints(run: Run, point: Tensor, direction: Tensor) -> Tensor:
    """Returns the step size [D] at which each variable reaches a bound, or inf if it never does.

    `direction` is in box widths.
    """
    step_sizes = (_get_bounds_ahead(run, direction) - point) / (get_box_width(run) * direction)
    return step_sizes.where((step_sizes > 0) & (run.walls != boundaries.OPEN), math.inf)


def take_projected_step(run: Run, point: Tensor, direction: Tensor, step_size: Tensor) -> Tensor:
    """Steps along `direction`. A variable that reaches a bound equals the bound exactly, despite rounding."""
    target = clip_points(run, point + step_size * get_box_width(run) * direction)
    reaches_bound = compute_breakpoints(run, point, direction) <= step_size
    return _get_bounds_ahead(run, direction).where(reaches_bound, target)


def _get_bounds_ahead(run: Run, direction: Tensor) -> Tensor:
    return run.high.where(direction > 0, run.low)


def decouple_active_variables(factor: Tensor, is_active: Tensor) -> Tensor:
    """Returns `factor` [D, D] with no off-diagonal elements in the active variables' rows and columns.

    A Householder reflection decouples the most strongly coupled active variable, which leaves the exact
    inverse of the other variables' Hessian. If more variables have just become active, their off-diagonal
    elements are only set to zero.
    """
    is_diagonal = make_diagonal_mask(factor)
    coupling = factor.where(~is_diagonal, 0.0).square().sum(0)
    column_norms = (coupling + get_diagonal(factor).square()).sqrt()
    pivot = argmin(-coupling.where(is_active, 0.0))

    column = factor[:, pivot]
    is_pivot = make_index_range(len(factor), factor) == pivot
    signed_norms = column_norms.where(column >= 0, -column_norms)
    householder_vector = column + signed_norms.where(is_pivot, 0.0)
    scaled_vector = 2 * householder_vector / (householder_vector @ householder_vector)
    scaled_vector = scaled_vector.where(is_active[pivot] & (coupling[pivot] > 0), 0.0)
    reflected = factor - scaled_vector[:, None] * (householder_vector @ factor)
    return (column_norms * is_diagonal).where(is_active[:, None] | is_active, reflected)


def compute_release_threshold(factor: Tensor, gradient: Tensor, is_active: Tensor) -> Tensor:
    """Returns the squared derivative at which an active variable leaves its bound.

    A variable that returns to its bound loses the curvature that `factor` has learned for it. So the larger
    the off-diagonal part of `factor`, the closer the free variables must be to their minimum first.
    """
    off_diagonal_ratio = factor.square().sum() / get_diagonal(factor).square().sum() - 1
    free_gradient = gradient.where(~is_active, 0.0)
    return _RELEASE_THRESHOLD_SCALE * off_diagonal_ratio * free_gradient.square().sum()
