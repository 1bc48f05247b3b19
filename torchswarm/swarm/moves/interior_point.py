"""A large convex quadratic program, solved by Mehrotra's predictor-corrector method (1992) in eager torch.

The program is to minimize gᵀd + ½ dᵀBd, with limits on d and on A d, where B is a multiple of the identity
plus a matrix of low rank. Each limit is elastic: exceeding it costs an ℓ1 penalty, so that an infeasible
program has a solution too. Only the rows of A that turn out to matter enter the linear algebra.

The solver's M rows are the D variables and then the rows of A. Tensors [2, M] hold a value for each row's
lower and upper limit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The constants below were chosen empirically, for a program that is scaled as in `solve_program`.
_PENALTY = 1e5  # of a unit of excess over a limit, and so the largest multiplier
_MAX_ITERATIONS = 50
_BOUNDARY_FRACTION = 0.995  # of the longest step that keeps the iterate positive
_RELATIVE_TOLERANCE = 1e-8  # of the duality gap, in units of dᵀBd
_ABSOLUTE_TOLERANCE = 1e-17
_REGULARIZATION = 1e-10  # limits the weight of an active row, and so the linear system's condition number
_SNAP_DISTANCE = 1e-9  # a variable that is this near to a limit is set to it
_INITIAL_ROW_DISTANCE = 1e-3  # the rows that are this near to a limit at d = 0 enter the first solution
_MAX_ROW_ROUNDS = 8  # of adding the rows that the solution violates


class LowRankHessian(NamedTuple):
    """B = scale · I + vectors.T @ diag(signs) @ vectors, which must be positive definite."""

    scale: Tensor
    vectors: Tensor  # [r, D]
    signs: Tensor  # [r]: ±1

    def multiply(self, vector: Tensor) -> Tensor:
        return self.scale * vector + (self.signs * (self.vectors @ vector)) @ self.vectors


class Solution(NamedTuple):
    step: Tensor  # [D]: d
    multipliers: Tensor  # [M]: positive at an upper limit, and negative at a lower limit
    is_exceeded: Tensor  # [M]: the rows whose limits the solution does not satisfy


class _Iterate(NamedTuple):
    """The positive variables [2, M]. The products slack · multiplier and excess · reserve tend to 0."""

    slack: Tensor
    excess: Tensor
    multiplier: Tensor
    reserve: Tensor  # `_PENALTY` minus `multiplier`


def solve_program(gradient: Tensor, hessian: LowRankHessian, matrix: Tensor, limits: Tensor) -> Solution:
    """Solves the program whose rows `matrix` [C, D] have unit norm, and whose `limits` are [2, D + C].

    The limits of the variables must be finite.
    """
    dim = len(gradient)
    unit = torch.maximum(gradient.norm(), hessian.scale)
    gradient = gradient / unit
    hessian = LowRankHessian(hessian.scale / unit, hessian.vectors / unit.sqrt(), hessian.signs)
    max_value = 2 * limits[:, :dim].abs().amax(0).norm() + 1
    limits = limits.clamp(-max_value, max_value)

    is_used = (limits[0] > -_INITIAL_ROW_DISTANCE) | (limits[1] < _INITIAL_ROW_DISTANCE)
    is_used[dim:] &= matrix.any(1)  # no step changes the value of a row of zeros
    is_used[:dim] = True
    for _ in range(_MAX_ROW_ROUNDS):
        rows = is_used.nonzero()[:, 0]
        step, iterate = _solve_rows(gradient, hessian, matrix[rows[dim:] - dim], limits[:, rows])
        values = matrix @ step
        is_violated = ((values < limits[0, dim:]) | (values > limits[1, dim:])) & (values != 0)
        if not (is_violated & ~is_used[dim:]).any():
            break
        is_used[dim:] |= is_violated

    multipliers = torch.zeros_like(limits[0])
    multipliers[rows] = iterate.multiplier[1] - iterate.multiplier[0]
    low, high = limits[:, :dim]
    step = low.where(step < low + _SNAP_DISTANCE, high.where(step > high - _SNAP_DISTANCE, step))
    return Solution(step, unit * multipliers, multipliers.abs() > _PENALTY / 2)


def _solve_rows(
    gradient: Tensor, hessian: LowRankHessian, matrix: Tensor, limits: Tensor
) -> tuple[Tensor, _Iterate]:
    """Returns the last finite iterate."""
    dim = len(gradient)
    sides = gradient.new_tensor([[-1.0], [1.0]])
    limits = sides * limits
    step = torch.zeros_like(gradient)
    slack = limits.clamp(min=0) + 1
    iterate = torch.stack([slack, (-limits).clamp(min=0) + 1 / _PENALTY, 1 / slack, _PENALTY - 1 / slack])
    residual_fraction = 1.0  # of the initial residuals of the linear equations
    for _ in range(_MAX_ITERATIONS):
        slack, excess, multiplier, reserve = iterate
        products = iterate[:2] * iterate[2:]
        gap = float(products.sum())
        curvature = hessian.multiply(step)
        tolerance = _RELATIVE_TOLERANCE * float(step @ curvature) + _ABSOLUTE_TOLERANCE
        if max(gap, residual_fraction) < tolerance:
            break

        net_multiplier = multiplier[1] - multiplier[0]
        dual_residual = gradient + curvature + net_multiplier[:dim] + net_multiplier[dim:] @ matrix
        primal_residual = sides * torch.cat([step, matrix @ step]) - excess + slack - limits
        weights = 1 / (slack / multiplier + excess / reserve + _REGULARIZATION)
        solve_system = _factorize_system(hessian, matrix, weights.sum(0))

        # The predictor aims at zero products. The corrector aims at the central path.
        product_changes = -products
        for is_corrector in (False, True):
            slack_term, excess_term = product_changes / iterate[2:]
            offsets = weights * (primal_residual + slack_term - excess_term)
            step_change = solve_system(dual_residual, offsets[1] - offsets[0])
            multiplier_change = weights * sides * torch.cat([step_change, matrix @ step_change]) + offsets
            slack_change = slack_term - slack / multiplier * multiplier_change
            excess_change = excess_term + excess / reserve * multiplier_change
            change = torch.stack([slack_change, excess_change, multiplier_change, -multiplier_change])
            size = _BOUNDARY_FRACTION / max(-float((change / iterate).amin()), _BOUNDARY_FRACTION)
            next_iterate = iterate + size * change
            if not is_corrector:
                centering = min(float((next_iterate[:2] * next_iterate[2:]).sum()) / gap, 1.0) ** 3
                product_changes += centering * gap / products.numel() - size * change[:2] * change[2:]
        if not next_iterate.isfinite().all():
            break
        iterate = next_iterate
        step = step + size * step_change
        residual_fraction *= 1 - size
    return step, _Iterate(*iterate)


def _factorize_system(
    hessian: LowRankHessian, matrix: Tensor, weights: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a solver of (B + Rᵀ diag(weights) R) x = −residual − Rᵀ offsets, for the M rows R.

    The solver takes `residual` [D] and `offsets` [M]. It factorizes a matrix of order D, or else of order
    r + C by the Woodbury identity, whichever is smaller.
    """
    dim = matrix.shape[1]
    diagonal = hessian.scale + weights[:dim]
    vectors = torch.cat([hessian.vectors, matrix])
    vector_weights = torch.cat([hessian.signs, weights[dim:]])
    uses_woodbury = len(vectors) < dim
    if uses_woodbury:
        scaled_vectors = vectors / diagonal
        system = scaled_vectors @ vectors.T + (1 / vector_weights).diag()
    else:
        system = (vectors.T * vector_weights) @ vectors + diagonal.diag()
    factors, pivots, _ = torch.linalg.lu_factor_ex(system)

    def solve_factorized(vector: Tensor) -> Tensor:
        return torch.linalg.lu_solve(factors, pivots, vector[:, None])[:, 0]

    def solve_system(residual: Tensor, offsets: Tensor) -> Tensor:
        right_side = -residual - offsets[:dim]
        if not uses_woodbury:
            return solve_factorized(right_side - offsets[dim:] @ matrix)
        shifts = torch.cat([torch.zeros_like(hessian.signs), offsets[dim:] / weights[dim:]])
        coefficients = solve_factorized(scaled_vectors @ right_side + shifts)
        return (right_side - coefficients @ vectors) / diagonal

    return solve_system
