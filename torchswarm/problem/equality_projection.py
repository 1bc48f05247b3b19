"""Moves the points of a noisy or multi-objective search onto its nonlinear equalities, before evaluation.

Without noise, sequential quadratic programming follows the equalities. With noise, that method's gradients
are meaningless, and the other moves would almost never propose a feasible point. The projection is a damped
Gauss-Newton iteration, which evaluates only the equalities.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchswarm.problem import jacobians
from torchswarm.problem.batch import PointBatch
from torchswarm.problem.constraints import ConstraintSet
from torchswarm.problem.data import Data
from torchswarm.space.space import Space
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.boundaries import OPEN

# The constants below were chosen empirically.
_MAX_ROUNDS = 20
_BACKTRACK = 0.25  # shortens a point's step after one that did not reduce its residual
_MIN_STEP_SIZE = 1e-2  # a point whose step has become shorter stays infeasible
_MIN_PROGRESS = 0.01  # the fraction of its residual that a full step must remove
_MAX_RELATIVE_SCALE = 1e3  # limits a variable's weight in a wide range, relative to its magnitude
_BOUNDARY_WEIGHT = 1e-6  # relative, of a variable that the previous step pushed past a bound
_REGULARIZATION = 1e-12  # the relative increase of the Gram matrix's diagonal


class EqualityProjection:
    """Projects onto the `equalities` of a problem, and onto the linear equalities of its `space`."""

    def __init__(
        self, equalities: ConstraintSet, space: Space, settings: Settings, data: Data | None
    ) -> None:
        self._equalities = equalities
        self._space = space
        self._data = data
        self._tolerance = settings.equality_tolerance
        self._run_count = settings.runs
        self._has_walls = settings.walls != OPEN
        self._is_rowwise = all(function.is_rowwise for function in equalities.functions)

    def project(self, positions: Tensor, is_fixed: Tensor | None) -> None:
        """Updates `positions` [R * n, D] in place, except the rows in `is_fixed` and the feasible rows."""
        try:
            self._iterate(positions.view(self._run_count, -1, self._space.dim), is_fixed)
        finally:  # the values of an interrupted batch belong to other points than `positions`
            for function in self._equalities.functions:
                function.clear_finished_values()

    def _iterate(self, positions: Tensor, is_fixed: Tensor | None) -> None:
        space = self._space
        step_sizes = torch.ones_like(positions[..., 0])
        if is_fixed is not None:
            step_sizes.masked_fill_(is_fixed.view_as(step_sizes), 0.0)
        residuals = self._compute_residuals(positions, torch.ones_like(step_sizes, dtype=torch.bool))
        is_clipped = torch.zeros_like(positions, dtype=torch.bool)
        for _ in range(_MAX_ROUNDS):
            is_pending = (residuals.abs() > self._tolerance).any(-1) & (step_sizes >= _MIN_STEP_SIZE)
            if not is_pending.any():
                return
            correction = self._compute_correction(positions, residuals, is_pending, is_clipped)
            trial = positions - (step_sizes[..., None] * correction).where(is_pending[..., None], 0.0)
            if self._has_walls or not space.is_identity:
                clipped = trial.clamp(space.low.unsqueeze(-2), space.high.unsqueeze(-2))
                is_clipped = clipped != trial
                trial = clipped
            if space.linear is not None:
                trial, _ = space.project(trial, space.low, space.high)
            trial_residuals = self._compute_residuals(trial, is_pending)
            max_norms = (1 - _MIN_PROGRESS * step_sizes) * residuals.norm(dim=-1)
            is_accepted = is_pending & (trial_residuals.norm(dim=-1) < max_norms)
            positions.copy_(trial.where(is_accepted[..., None], positions))
            residuals = trial_residuals.where(is_accepted[..., None], residuals)
            step_sizes = (step_sizes / _BACKTRACK).clamp(max=1).where(is_accepted, _BACKTRACK * step_sizes)

    def _select_points(self, points: Tensor, is_pending: Tensor) -> PointBatch:
        batch = PointBatch(points.flatten(0, 1), self._data)
        return batch.select(None, ~is_pending.flatten() if self._is_rowwise else None)

    def _compute_residuals(self, positions: Tensor, is_pending: Tensor) -> Tensor:
        """Returns [R, n, K], which may be NaN outside `is_pending` [R, n]."""
        selection = self._select_points(self._space.to_points(positions), is_pending)
        residuals = self._equalities.evaluate(selection._replace(row_mask=None)).equalities
        assert residuals is not None
        return selection.scatter(residuals).unflatten(0, is_pending.shape)

    def _compute_correction(
        self, positions: Tensor, residuals: Tensor, is_pending: Tensor, is_clipped: Tensor
    ) -> Tensor:
        """Returns the shortest vectors [R, n, D], in box widths, whose subtraction removes `residuals`."""
        space = self._space
        points = space.to_points(positions)
        selection = self._select_points(points, is_pending)
        spacing = self._select_points(jacobians.choose_spacing(points, space), is_pending).points
        jacobian = self._equalities.differentiate(selection._replace(row_mask=None), spacing).equalities
        assert jacobian is not None
        jacobian = selection.scatter(jacobian).unflatten(0, is_pending.shape)
        if space.linear is not None:  # the step must keep these equalities, which are already satisfied
            linear_rows = space.linear.matrix.to(jacobian).expand(*is_pending.shape, -1, -1)
            jacobian = torch.cat([jacobian, linear_rows], -2)
            residuals = torch.cat([residuals, torch.zeros_like(linear_rows[..., 0])], -1)
        jacobian = jacobians.convert_to_positions(jacobian, points[..., None, :], space).double()

        scale = torch.minimum(
            (space.high - space.low).unsqueeze(-2), _MAX_RELATIVE_SCALE * (positions.abs() + 1)
        )
        weights = scale.double().square() * torch.where(is_clipped, _BOUNDARY_WEIGHT, 1.0)
        weighted_jacobian = (jacobian * weights[..., None, :]).nan_to_num(0.0, 0.0, 0.0)
        gram = weighted_jacobian @ jacobian.nan_to_num(0.0, 0.0, 0.0).mT
        gram.diagonal(0, -2, -1).mul_(1 + _REGULARIZATION).clamp_(min=math.sqrt(torch.finfo(gram.dtype).tiny))
        multipliers = torch.linalg.solve_ex(gram, residuals.double()[..., None]).result
        return (weighted_jacobian * multipliers).sum(-2).nan_to_num(0.0, 0.0, 0.0).to(positions)
