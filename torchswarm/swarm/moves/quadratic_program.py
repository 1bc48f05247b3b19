"""A convex quadratic program, solved by Goldfarb and Idnani's dual method (1983) as pivots on a tableau.

Each constraint row has a value, which must lie between a lower and an upper limit, and a Lagrange multiplier.
A row is active while its value is fixed at a limit. The tableau maps the multipliers of the inactive rows and
the values of the active rows to the values of the inactive rows and the multipliers of the active rows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.swarm.moves.tensor_ops import argmin, exchange_pivot, get_diagonal

# A row is linearly dependent on the active rows when its diagonal element has fallen to this fraction of its
# initial value. Chosen empirically.
_DEPENDENCE_TOLERANCE = 1e-10
# A row is satisfied when its value exceeds a limit by at most this much. Chosen empirically.
_FEASIBILITY_TOLERANCE = 1e-15
_NO_ROW = -1


class QuadraticProgram(NamedTuple):
    """The solver's state for M rows. The vectors have the shape [M]."""

    tableau: Tensor  # [M, M]
    initial_diagonal: Tensor  # the negated diagonal of the initial tableau
    values: Tensor
    multipliers: Tensor
    lower_limits: Tensor
    upper_limits: Tensor
    active_side: Tensor  # +1 for a row fixed at its upper limit, −1 at its lower limit, 0 if inactive
    entering_row: Tensor  # the row that is being moved to its limit, or `_NO_ROW`

    @classmethod
    def from_gram_matrix(
        cls, gram_matrix: Tensor, values: Tensor, lower_limits: Tensor, upper_limits: Tensor
    ) -> QuadraticProgram:
        """Starts at the unconstrained minimum, with no active rows.

        Args:
            gram_matrix: A H⁻¹ Aᵀ [M, M], for the constraint matrix A and the Hessian H.
            values: A x at the unconstrained minimum x.
            lower_limits, upper_limits: The limits of A x.
        """
        zeros = torch.zeros_like(values)
        return cls(
            tableau=-gram_matrix,
            initial_diagonal=get_diagonal(gram_matrix),
            values=values,
            multipliers=zeros,
            lower_limits=lower_limits,
            upper_limits=upper_limits,
            active_side=zeros,
            entering_row=torch.full_like(values[0], _NO_ROW, dtype=torch.int32),
        )

    def take_pivot_step(self) -> tuple[QuadraticProgram, Tensor]:
        """Returns the state after one pivot, and whether the program was already solved before it.

        A row that can't be satisfied loses its limits, so an infeasible program also terminates.
        """
        # Continue with the entering row of a partial step, or else choose the most violated row.
        is_inactive = self.active_side == 0
        violations = torch.maximum(self.values - self.upper_limits, self.lower_limits - self.values)
        violations = violations.where(is_inactive, 0.0)
        entering_row = self.entering_row.where(self.entering_row != _NO_ROW, argmin(-violations))
        is_solved = ~(violations[entering_row] > _FEASIBILITY_TOLERANCE)

        entering_value = self.values[entering_row]
        upper_limit = self.upper_limits[entering_row]
        entering_side = (entering_value - upper_limit).sign().where(entering_value != upper_limit, -1.0)
        direction = entering_side * self.tableau[:, entering_row]

        # The full step moves the entering row to its limit.
        diagonal = -self.tableau[entering_row, entering_row]
        is_independent = diagonal > _DEPENDENCE_TOLERANCE * self.initial_diagonal[entering_row]
        full_step = (violations[entering_row] / diagonal).where(is_independent, math.inf)

        # A partial step ends where the multiplier of an active row reaches zero. That row becomes inactive.
        partial_steps = (-self.multipliers / direction).clamp(min=0)
        partial_steps = partial_steps.where(self.active_side * direction < 0, math.inf)
        leaving_row = argmin(partial_steps)

        is_full_step = full_step <= partial_steps[leaving_row]
        step = torch.minimum(full_step, partial_steps[leaving_row])
        takes_step = ~is_solved & (step < math.inf)
        step = step.where(takes_step, 0.0)
        pivot_row = entering_row.where(is_full_step, leaving_row)

        rows = make_index_range(len(self.values), self.values)
        is_entering = rows == entering_row
        is_pivoted = takes_step & (rows == pivot_row)
        is_unsatisfiable = is_entering & ~is_solved & ~takes_step
        multipliers = self.multipliers + step * (entering_side * is_entering).where(is_inactive, direction)
        program = self._replace(
            tableau=exchange_pivot(self.tableau, pivot_row).where(takes_step, self.tableau),
            values=self.values + step * direction.where(is_inactive, 0.0),
            multipliers=multipliers.where(~(is_pivoted & ~is_full_step), 0.0),
            lower_limits=self.lower_limits.where(~is_unsatisfiable, -math.inf),
            upper_limits=self.upper_limits.where(~is_unsatisfiable, math.inf),
            active_side=(entering_side * is_full_step).where(is_pivoted, self.active_side),
            entering_row=entering_row.where(takes_step & ~is_full_step, _NO_ROW),
        )
        return program, is_solved
