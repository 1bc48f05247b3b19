"""Linear constraints in SciPy's forms, and the projection of points onto linear equalities."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.validation import validate_array

# The constants below were chosen empirically.
_MAX_PROJECTION_ROUNDS = 100
_BOUNDARY_WEIGHT = 1e-9  # the weight of a variable at a bound; one in the middle of its range has 1/4
_CLIPPED_WEIGHT = _BOUNDARY_WEIGHT * 1e-3  # the weight of a variable that the last round pushed past a bound
_FEASIBILITY_EPSILONS = 64  # the error that satisfies an equation, in machine epsilons of its terms' size
_CONVERGENCE_EPSILONS = 2  # the error at which the projection stops, in the same unit
_MIN_SINGULAR_VALUE = 1e-12  # of the normalized rows; a smaller one marks linearly dependent rows
_REGULARIZATION = 1e-14  # the relative increase of the Gram matrix's diagonal
_MIN_DIVISOR = 1e-300
_MAX_ELEMENTWISE_ENTRIES = 2**13  # a matrix with more entries is worth a sparse or a batched product
_MAX_SPARSE_FRACTION = 1 / 8  # of the entries in the fullest row


def is_linear(constraint: object) -> bool:
    """Returns whether `constraint` is SciPy's `LinearConstraint` or `Bounds`."""
    return hasattr(constraint, "lb") and not hasattr(constraint, "fun")


def parse_linear_constraint(constraint: Any, dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the matrix [K, D] and the lower and upper limits [K] of a `LinearConstraint` or a `Bounds`."""
    if not hasattr(constraint, "A"):
        if np.size(constraint.lb) not in (1, dim):
            raise ValueError(f"constraints={constraint!r:.200} must have 1 or {dim} entries")
        coefficients = np.eye(dim)
    elif hasattr(constraint.A, "toarray"):  # a sparse matrix
        coefficients = constraint.A.toarray()
    else:
        coefficients = constraint.A
    matrix = np.atleast_2d(validate_array("a LinearConstraint's A", coefficients))
    if matrix.shape[1] != dim or not np.isfinite(matrix).all():
        raise ValueError(f"a LinearConstraint needs {dim} columns of finite numbers, but has {matrix!r:.200}")
    return matrix, np.broadcast_to(constraint.lb, len(matrix)), np.broadcast_to(constraint.ub, len(matrix))


class RowProducts:
    """Multiplies points by a `matrix` [K, D]. A plain product would round differently for each batch size."""

    def __init__(self, matrix: Tensor) -> None:
        self._entries = matrix
        self._is_large = matrix.numel() > _MAX_ELEMENTWISE_ENTRIES
        self._columns: Tensor | None = (
            None  # [K, width]: the column of each of `_entries`, if those are sparse
        )
        width = int(matrix.count_nonzero(1).max()) if self._is_large else 0
        if self._is_large and width <= _MAX_SPARSE_FRACTION * matrix.shape[1]:
            self._columns = (matrix == 0).argsort(dim=1, stable=True)[:, :width].contiguous()
            self._entries = matrix.gather(1, self._columns)

    def multiply(self, points: Tensor) -> Tensor:
        """Maps `points` [..., D] to [..., K], in float64."""
        self._entries = self._entries.to(points.device)
        if self._columns is not None:
            self._columns = self._columns.to(points.device)
            return (points[..., self._columns] * self._entries).sum(-1)
        if not self._is_large:
            return (points[..., None, :] * self._entries).sum(-1)
        rows = points.double().reshape(-1, 1, points.shape[-1])
        return torch.bmm(rows, self._entries.T.expand(len(rows), -1, -1)).view(*points.shape[:-1], -1)


class LinearEqualities:
    """The equations `matrix @ x = target`.

    Args:
        matrix, target: [K, D] and [K], in float64 on the CPU.
        template: Has the dtype and the device of the points.
        is_movable: A mask [D] of the variables that a projection may change. By default, all.
    """

    def __init__(
        self, matrix: Tensor, target: Tensor, template: Tensor, is_movable: np.ndarray | None = None
    ) -> None:
        self.matrix = matrix.to(template.device)
        self._products = RowProducts(matrix)
        self._term_sizes = RowProducts(matrix.abs())
        self._target = target.to(template.device)
        self._epsilon = torch.finfo(template.dtype).eps
        self._min_term_size = self._epsilon * self.matrix.abs().sum(1) + self._target.abs()

        # The projection uses an orthonormal basis of the rows, because the rows may be linearly dependent.
        rows = matrix.numpy() if is_movable is None else matrix.numpy() * is_movable
        self._is_correctable = torch.from_numpy(rows.any(1)).to(template.device)
        row_norms = np.where(rows.any(1), np.linalg.norm(rows, axis=1).clip(min=_MIN_DIVISOR), 1.0)
        unit_rows = rows / row_norms[:, None]
        left_vectors, singular_values, right_vectors = np.linalg.svd(unit_rows, full_matrices=False)
        is_nonzero = singular_values > _MIN_SINGULAR_VALUE
        residual_to_basis = (left_vectors[:, is_nonzero] / singular_values[is_nonzero]).T / row_norms
        self._basis = torch.from_numpy(right_vectors[is_nonzero].copy()).to(template.device)
        self._residual_to_basis = torch.from_numpy(residual_to_basis.copy()).to(template.device)

    def compute_residuals(self, points: Tensor) -> Tensor:
        """Returns the residuals [..., K]."""
        return self._products.multiply(points.double()) - self._target

    def compute_violation(self, points: Tensor) -> Tensor:
        """Returns the summed error [...] of the equations that are not satisfied to within rounding."""
        residuals, is_violated = self._check_residuals(points, _FEASIBILITY_EPSILONS)
        return residuals.abs().where(is_violated, 0.0).sum(-1)

    def project(self, points: Tensor, low: Tensor, high: Tensor, is_movable: Tensor) -> Tensor:
        """Returns points near `points` [n, D] that satisfy the equations, if the box holds any.

        `low` and `high` are [n, D], and `is_movable` is [D]. Each variable moves in proportion to its
        distance from its bounds (Dikin's affine scaling). A variable at a bound therefore stays there, and
        the result depends smoothly on the point.
        """
        current = points.double()
        low = low.double()
        high = high.double()
        result = current.clone()
        row_indices = torch.arange(len(current), device=current.device)
        squared_widths = (high - low) ** 2
        min_weights = _BOUNDARY_WEIGHT * squared_widths
        is_changing = torch.ones_like(row_indices, dtype=torch.bool)
        for _ in range(_MAX_PROJECTION_ROUNDS):
            residuals, is_violated = self._check_residuals(current, _CONVERGENCE_EPSILONS)
            unconverged_rows = ((is_violated & self._is_correctable).any(-1) & is_changing).nonzero()[:, 0]
            if len(unconverged_rows) == 0:
                break
            if len(unconverged_rows) < len(row_indices):
                row_indices, current, low, high, squared_widths, min_weights, residuals = (
                    tensor.index_select(0, unconverged_rows)
                    for tensor in (row_indices, current, low, high, squared_widths, min_weights, residuals)
                )
            weights = ((current - low) * (high - current)).clamp_(min=0).add_(min_weights).mul_(is_movable)
            unclipped = current - self._compute_correction(weights, residuals)
            clipped = unclipped.clamp(low, high)
            next_weights = (
                torch.where(clipped != unclipped, _CLIPPED_WEIGHT, _BOUNDARY_WEIGHT) * squared_widths
            )
            # If the box holds no solution, or the equations conflict, the rounds reach a fixed point.
            is_changing = ((clipped != current) | (next_weights != min_weights)).any(-1)
            current = clipped
            min_weights = next_weights
            result.index_copy_(0, row_indices, current)
        return result.to(points)

    def _check_residuals(self, points: Tensor, epsilons: float) -> tuple[Tensor, Tensor]:
        """Returns the residuals, and whether each exceeds `epsilons` machine epsilons of its terms' size."""
        residuals = self.compute_residuals(points)
        term_sizes = self._term_sizes.multiply(points.double().abs()) + self._min_term_size
        return residuals, residuals.abs() > epsilons * self._epsilon * term_sizes

    def _compute_correction(self, weights: Tensor, residuals: Tensor) -> Tensor:
        """Returns the weighted least-norm vector [n, D] whose subtraction removes `residuals` [n, K]."""
        weighted_basis = self._basis * weights[:, None]
        gram = torch.bmm(weighted_basis, self._basis.T.expand(len(weights), -1, -1))
        gram.diagonal(0, 1, 2).mul_(1 + _REGULARIZATION).clamp_(min=_MIN_DIVISOR)
        basis_residuals = (residuals[:, None] * self._residual_to_basis).sum(-1)
        if len(self._basis) == 1:
            multipliers = basis_residuals / gram[:, 0]
        else:
            multipliers = torch.linalg.solve_ex(gram, basis_residuals).result
        return (weighted_basis * multipliers[..., None]).sum(1).nan_to_num_(0, 0, 0)
