"""An inverse Hessian approximation for each of N particles: BFGS's full matrix, or that of L-BFGS.

Equation numbers refer to Nocedal and Wright, "Numerical Optimization" (2006). In both forms, `update` takes
the steps s [N, D], the gradient changes y [N, D], a mask [N] of the particles with sᵀy > 0, and the values
[N] of sᵀy that the approximation expected.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, materialize_tensor
from torchswarm.swarm.moves.tensor_ops import make_diagonal_mask

HISTORY_LENGTH = 10  # the pairs (s, y) that L-BFGS keeps, as in L-BFGS-B (Byrd et al., 1995)
_MAX_GROWTH = 10.0  # of the full matrix in one update; chosen empirically


def compute_row_products(left: Tensor, right: Tensor) -> Tensor:
    """Returns the dot product [N] of each pair of rows."""
    return (left * right).sum(-1)


class LimitedMemory(NamedTuple):
    """The latest m pairs (s, y) of each particle, with the newest first.

    This is the compact form of Byrd, Nocedal and Schnabel (1994), which needs no recursion. Their triangular
    matrix R holds sᵢᵀyⱼ where pair i is no newer than pair j. Its inverse is kept, with zeros for no pair.
    """

    steps: Tensor  # [N, m, D]
    gradient_changes: Tensor  # [N, m, D]
    curvatures: Tensor  # [N, m]: sᵀy
    inverse_products: Tensor  # [N, m, m]: R⁻¹
    scale: Tensor  # [N]: of the initial matrix (eq. 7.20), or 0 if there are no pairs

    @classmethod
    def from_positions(cls, positions: Tensor) -> LimitedMemory:
        """Returns the approximations without any pairs."""
        scale = torch.zeros_like(positions[:, 0])
        zeros = scale[:, None] * make_index_range(HISTORY_LENGTH, positions)
        vectors = zeros[:, :, None] * torch.zeros_like(positions)[:, None]
        return cls(vectors, vectors, zeros, zeros[:, :, None] * zeros[:, None], scale)

    def update(
        self, step: Tensor, gradient_change: Tensor, is_valid: Tensor, expected: Tensor
    ) -> LimitedMemory:
        slots = make_index_range(HISTORY_LENGTH, step)
        previous_slots = (slots - 1).clamp(min=0)
        is_newest = slots == 0

        def insert_vector(history: Tensor, vector: Tensor) -> Tensor:
            shifted = vector[:, None].where(is_newest[:, None], history[:, previous_slots])
            return shifted.where(is_valid[:, None, None], history)

        # R⁻¹ loses the oldest pair's row and column, and gains those of the new pair.
        curvature = compute_row_products(step, gradient_change)
        old_inverse = self.inverse_products.where(self.scale[:, None, None] > 0, 0.0)
        products = compute_row_products(self.steps, gradient_change[:, None])
        old_rows = -compute_row_products(old_inverse, products[:, None])
        column = old_rows[:, previous_slots].where(~is_newest, 1.0) / curvature[:, None]
        shifted_inverse = old_inverse[:, previous_slots][:, :, previous_slots].where(~is_newest[:, None], 0.0)
        inverse = column[:, :, None].where(is_newest, shifted_inverse)

        curvatures = curvature[:, None].where(is_newest, self.curvatures[:, previous_slots])
        scale = curvature / compute_row_products(gradient_change, gradient_change)
        return LimitedMemory(
            steps=insert_vector(self.steps, step),
            gradient_changes=insert_vector(self.gradient_changes, gradient_change),
            curvatures=curvatures.where(is_valid[:, None], self.curvatures),
            inverse_products=inverse.where(is_valid[:, None, None], self.inverse_products),
            scale=scale.where(is_valid, self.scale),
        )

    def multiply(self, vectors: Tensor) -> Tensor:
        """Equals the two-loop recursion (algorithm 7.4). The result is undefined where `scale` is 0."""
        step_products = compute_row_products(self.steps, vectors[:, None])
        alphas = compute_row_products(self.inverse_products, step_products[:, None])
        scaled = self.scale[:, None] * (vectors - _combine_rows(alphas, self.gradient_changes))
        residuals = self.curvatures * alphas - compute_row_products(self.gradient_changes, scaled[:, None])
        return scaled + _combine_rows(_combine_rows(residuals, self.inverse_products), self.steps)


def _combine_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """Returns the sums [N, k] of `rows` [N, m, k] with `weights` [N, m]."""
    return (weights[:, :, None] * rows).sum(1)


class FullMatrix(NamedTuple):
    """BFGS with Al-Baali's self-scaling (1998), which enlarges the matrix whenever a step was too short."""

    matrix: Tensor  # [N, D, D]
    scale: Tensor  # [N]: of the initial matrix (eq. 6.20), or 0 before the first update

    @classmethod
    def from_positions(cls, positions: Tensor) -> FullMatrix:
        zeros = torch.zeros_like(positions)
        return cls(zeros[:, :, None] * zeros[:, None], zeros[:, 0])

    def update(self, step: Tensor, gradient_change: Tensor, is_valid: Tensor, expected: Tensor) -> FullMatrix:
        curvature = compute_row_products(step, gradient_change)
        is_set = self.scale > 0
        initial_scale = curvature / compute_row_products(gradient_change, gradient_change)
        scale = initial_scale.where(is_valid & ~is_set, self.scale)
        growth = (expected / curvature).clamp(1, _MAX_GROWTH)
        growth = growth.where(is_valid & is_set & ~growth.isnan(), 1.0)
        initial_matrix = scale[:, None, None] * make_diagonal_mask(step[0])
        matrix = (growth[:, None, None] * self.matrix).where(is_set[:, None, None], initial_matrix)

        # Eq. 6.17, multiplied out.
        scaled_step = materialize_tensor((step / curvature[:, None]).where(is_valid[:, None], 0.0))
        change = materialize_tensor(gradient_change.where(is_valid[:, None], 0.0))
        product = compute_row_products(matrix, change[:, None])
        weight = compute_row_products(product, change) + curvature.where(is_valid, 0.0)
        vector = materialize_tensor(0.5 * weight[:, None] * scaled_step - product)
        correction = scaled_step[:, :, None] * vector[:, None] + vector[:, :, None] * scaled_step[:, None]
        return FullMatrix(matrix + correction, scale)

    def multiply(self, vectors: Tensor) -> Tensor:
        return compute_row_products(self.matrix, vectors[:, None])


type Curvature = FullMatrix | LimitedMemory
