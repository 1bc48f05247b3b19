"""Answers an engine's request for the true derivatives of the objective and of the constraints."""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.problem import jacobians
from torchswarm.problem.batch import PointBatch
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.problem.gradient_functions import AUTOGRAD_HINT
from torchswarm.problem.problem import Problem
from torchswarm.space.space import Space
from torchswarm.swarm.derivatives import DerivativeRequest, DerivativeValues


class DerivativeEvaluator:
    """Evaluates `problem.gradient` and the Jacobian of `problem.constraints` for one search."""

    def __init__(self, problem: Problem, space: Space) -> None:
        assert problem.objective is not None
        assert problem.gradient is not None
        self._objective = problem.objective
        self._gradient = problem.gradient
        self._constraints = problem.constraints
        self._space = space
        self._linear_matrix = problem.linear_equalities and problem.linear_equalities.matrix.to(space.low)
        self._needs_graph_check = problem.gradient.is_autograd
        # A kernel rounds differently from eager torch, so a fused objective computes all of its own values.
        self._provides_costs = problem.gradient.includes_value and problem.objective.traces is None

    def evaluate(
        self,
        batch: PointBatch,
        request: DerivativeRequest,
        is_active: Tensor | None,
        is_excluded: Tensor | None,
    ) -> tuple[Tensor | None, DerivativeValues]:
        """Returns the costs of `batch` if the same calls give those, and the derivatives.

        Args:
            batch: The points of all runs.
            request: The engine's.
            is_active: [R]: the runs that need costs, or None for all.
            is_excluded: The points at which the objective must not be called.
        """
        points = batch.points.unflatten(0, (len(request.is_needed), -1))
        first_points = PointBatch(points[:, 0], batch.data)
        runs = is_active if self._provides_costs else request.is_needed
        if request.is_first_point_only and not self._provides_costs:
            is_excluded = None if is_excluded is None else is_excluded[:: points.shape[1]]
            batch = first_points
            points = points[:, :1]
        skips_rows = self._gradient.function.is_rowwise or is_excluded is not None
        columns = self._evaluate_gradient(batch.select(runs if skips_rows else None, is_excluded))
        gradient = columns[:, -self._space.dim :].reshape(points.shape)
        values = DerivativeValues(
            gradient=jacobians.convert_to_positions(gradient, points, self._space),
            jacobian=self._evaluate_jacobian(first_points, request) if request.needs_jacobian else None,
            is_needed=request.is_needed,
        )
        return columns[:, 0] if self._provides_costs else None, values

    def _evaluate_gradient(self, selection: PointBatch) -> Tensor:
        """Returns the columns of `Gradient.function` for all rows of the batch that `selection` is from."""
        points = selection.points
        if not len(points):
            return selection.scatter(points.new_empty(0, self._gradient.includes_value + self._space.dim))
        if self._needs_graph_check:
            self._refuse_numpy_objective()
        with torch.inference_mode(False):  # a tensor from that mode can't be part of a graph
            columns = self._gradient.function.evaluate(points.clone(), selection.data).to(points)
        if self._needs_graph_check:
            self._refuse_detached_values(columns)
        return selection.scatter(columns)

    def _refuse_numpy_objective(self) -> None:
        adapter = getattr(self._objective, "adapter", self._objective)  # a supervised function has one
        if isinstance(adapter, FunctionAdapter) and adapter.numpy and adapter.variables is None:
            raise TypeError(f"the objective takes NumPy arrays, but {AUTOGRAD_HINT}")

    def _refuse_detached_values(self, columns: Tensor) -> None:
        """Only the first batch is checked, as a function may return a constant in part of its domain."""
        gradients = columns[columns[:, 0].isfinite(), 1:]
        if len(gradients) and gradients.isnan().all():
            raise ValueError(
                f"autograd found no gradient at any of {len(gradients)} points, as the objective's value is "
                f"detached from its argument or has a NaN derivative; {AUTOGRAD_HINT}"
            )
        self._needs_graph_check = not len(gradients)

    def _evaluate_jacobian(self, batch: PointBatch, request: DerivativeRequest) -> Tensor | None:
        """Returns [R, C, D] for a point of each run, or None if there are no constraints."""
        points = batch.points[:, None]
        blocks = []
        if self._constraints is not None:
            spacing = jacobians.choose_spacing(points, self._space)[:, 0]
            inequalities, equalities, _ = self._constraints.differentiate(batch, spacing, request.is_needed)
            blocks += [block for block in (inequalities, equalities) if block is not None]
        if self._linear_matrix is not None:
            blocks.append(self._linear_matrix.expand(len(points), -1, -1))
        if not blocks:
            return None
        return jacobians.convert_to_positions(torch.cat(blocks, 1), points, self._space)
