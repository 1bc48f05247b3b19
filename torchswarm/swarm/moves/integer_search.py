"""The discrete variables of sequential quadratic programming: change those, then solve again for the rest.

The stencil steps each discrete variable by one unit. The resulting secants predict which change lowers the
Lagrangian most, and which further changes restore the constraints that no real variable can, such as a
cardinality. Integers often switch real variables off, as in |w| ≤ 3 z. Only w = 0 is then feasible, so such a
variable is rounded to exactly 0, and is held there.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves.finite_differences import orient_spacing
from torchswarm.swarm.moves.run_tensors import get_box_width, make_variable_indices
from torchswarm.swarm.moves.tensor_ops import argmin
from torchswarm.swarm.state import CHOICE, INTEGER, REAL

# The constants below were chosen empirically.
_ZERO_DISTANCE = 1e-9  # in box widths: a switched variable that is this near to 0 is rounded to 0...
_ZERO_FRACTION = 1e-5  # ...as is one that a step reduces to this fraction
_REPAIR_COUNT = 3  # the further changes that may restore the constraints; a permutation needs three
_MAX_NOISE = 2.0  # the limit of the random part of a change's priority, whose other parts are at most 1


class Secants(NamedTuple):
    """The effect of one unit of each discrete variable, towards the middle of its range."""

    cost_changes: Tensor  # [D]: 0 for a real variable
    constraint_changes: Tensor  # [C, D]


class Neighborhood(NamedTuple):
    """The secants at the discrete values of the run's best point."""

    lagrangian_changes: Tensor  # [D]
    repair_distances: Tensor  # [D]: how far the real variables would have to move after the change
    # These two are 0 for the constraints that depend on a real variable.
    constraint_values: Tensor  # [C]
    constraint_changes: Tensor  # [C, D]


class IntegerSearch(NamedTuple):
    """The state that a run with discrete variables needs in addition. All zeros are a valid state."""

    secants: Secants  # at the base point
    is_switched: Tensor  # [D]: the real variables that share a constraint with a discrete variable
    is_switched_off: Tensor  # [D]: those that must stay 0 in this step
    is_irreparable: Tensor  # whether the base point violates a constraint that depends on no real variable
    neighborhood: Neighborhood

    @classmethod
    def from_zeros(cls, jacobian: Tensor) -> IntegerSearch:
        """`jacobian` [C, D] is all 0."""
        vector = jacobian[0]
        return cls(
            secants=Secants(vector, jacobian),
            is_switched=vector.int(),
            is_switched_off=vector.int(),
            is_irreparable=vector[0].int(),
            neighborhood=Neighborhood(vector, vector, jacobian[:, 0], jacobian),
        )

    def analyze_stencil(
        self, run: Run, base: Tensor, spacing: Tensor, derivatives: tuple[Tensor, ...], multipliers: Tensor
    ) -> IntegerSearch:
        """Accounts for a complete stencil around `base`, whose steps were `spacing` [D].

        `derivatives` are the gradient, the constraints' values and their Jacobian, for the real variables.
        """
        gradient, values, jacobian = derivatives
        changes = self.secants.constraint_changes
        squared_norms = jacobian.square().sum(1)
        has_real = squared_norms > 0
        has_discrete = (changes != 0).any(1)

        # An inequality switches variables off if it holds with equality, and each of their steps violates it.
        slopes = jacobian * spacing
        is_inequality = _get_tolerances(run) == math.inf
        is_closed = is_inequality & has_real & has_discrete & (values == 0) & (slopes >= 0).all(1)
        is_switched_off = (is_closed[:, None] & (slopes > 0)).any(0) & (base == 0)
        closed_multipliers = (jacobian * gradient).abs().sum(1) / squared_norms
        multipliers = closed_multipliers.where(is_closed, multipliers.where(has_real, 0.0))
        distances = compute_excess(run, values + changes.T) / squared_norms.sqrt()
        neighborhood = Neighborhood(
            lagrangian_changes=self.secants.cost_changes + multipliers @ changes,
            repair_distances=distances.where(has_real, 0.0).sum(1),
            constraint_values=values.where(~has_real, 0.0),
            constraint_changes=changes.where(~has_real[:, None], 0.0),
        )
        is_at_best = has_best_discrete_values(run, base)
        return self._replace(
            is_switched=(has_discrete[:, None] & (jacobian != 0)).any(0).int(),
            is_switched_off=is_switched_off.int(),
            is_irreparable=(has_discrete & (compute_excess(run, neighborhood.constraint_values) > 0))
            .any()
            .int(),
            neighborhood=Neighborhood(
                *(
                    new.where(is_at_best, old)
                    for new, old in zip(neighborhood, self.neighborhood, strict=True)
                )
            ),
        )

    def find_zeroed_variables(self, run: Run, base: Tensor, direction: Tensor) -> Tensor:
        """Returns the mask [D] of the switched variables that the full step from `base` takes to 0."""
        width = get_box_width(run)
        max_magnitude = _ZERO_DISTANCE * width + _ZERO_FRACTION * base.abs()
        return (self.is_switched != 0) & ((base + width * direction).abs() <= max_magnitude)

    def sample_neighbor(self, run: Run) -> Tensor:
        """Returns the run's best point with a promising discrete change, and with those that must follow."""
        neighborhood = self.neighborhood
        best = round_unit_variables(run, run.found.position)
        inward = orient_spacing(run, best, torch.ones_like(best))
        outward_position = best - inward
        can_step_outward = (outward_position > run.low) & (outward_position < run.high)
        signs = torch.where(can_step_outward & (torch.rand_like(best) < 0.5), -1.0, 1.0).double()
        noise = _MAX_NOISE * torch.rand_like(best[0]) * torch.rand_like(best)
        priorities = _normalize(signs * neighborhood.lagrangian_changes) + noise
        priorities = priorities + _normalize(neighborhood.repair_distances)

        changes = (signs * neighborhood.constraint_changes).T
        values = neighborhood.constraint_values
        is_changed = torch.zeros_like(best, dtype=torch.bool)
        for change_index in range(1 + _REPAIR_COUNT):
            excess = compute_excess(run, values).sum()
            is_available = find_unit_variables(run) & ~is_changed
            new_excess = compute_excess(run, values + changes).sum(1).where(is_available, math.inf)
            is_candidate = is_available & ((excess == 0) | (new_excess == new_excess.amin()))
            index = argmin(priorities.where(is_candidate, math.inf))
            is_applied = is_candidate[index] & ((excess > 0) | (change_index == 0))
            is_changed = is_changed | (is_applied & (make_variable_indices(run) == index))
            values = values + changes[index].where(is_applied, 0.0)
        return (best + signs.to(best) * inward).where(is_changed, best)


def find_unit_variables(run: Run) -> Tensor:
    """Returns the mask [D] of the discrete variables whose positions are spaced by 1, and not fixed."""
    assert run.kinds is not None
    return ((run.kinds == INTEGER) | (run.kinds == CHOICE)) & (get_box_width(run) > 1)


def round_unit_variables(run: Run, point: Tensor) -> Tensor:
    """Returns the position of the same values that is farthest from the positions of other values."""
    return point.round().clamp(run.low + 0.5, run.high - 0.5).where(find_unit_variables(run), point)


def has_best_discrete_values(run: Run, base: Tensor) -> Tensor:
    """Whether `base` differs from the run's best point only in its real variables."""
    return ((base == round_unit_variables(run, run.found.position)) | ~find_unit_variables(run)).all()


def find_real_variables(run: Run) -> Tensor:
    assert run.kinds is not None
    return run.kinds == REAL


def _get_tolerances(run: Run) -> Tensor:
    assert run.constraints is not None
    return run.constraints.tolerances.double()


def compute_excess(run: Run, values: Tensor) -> Tensor:
    """Returns the violation of each constraint, for `values` [..., C]."""
    tolerances = _get_tolerances(run)
    return values.where(tolerances == math.inf, values.abs() - tolerances).clamp(min=0)


def _normalize(values: Tensor) -> Tensor:
    """Scales `values` [D] to the largest magnitude 1."""
    scaled = values / values.abs().amax()
    return scaled.where(scaled.isfinite(), 0.0)
