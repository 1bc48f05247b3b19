"""The settings that stay fixed during a search."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.swarm.steps.boundaries import PROBE
from torchswarm.swarm.stopping import StoppingCriteria


def compute_constriction(cognitive: float, social: float) -> float:
    """Returns Clerc and Kennedy's constriction factor χ, which scales the whole velocity."""
    total = cognitive + social
    if not total > 4:
        raise ValueError(
            f"constriction needs cognitive + social > 4, but cognitive={cognitive} and social={social}"
        )
    return 2 / abs(2 - total - math.sqrt(total**2 - 4 * total))


_ACCELERATION = 2.05  # the customary value of both acceleration coefficients under constriction
_CONSTRICTION = compute_constriction(_ACCELERATION, _ACCELERATION)
_STANDARD_COEFFICIENT_COUNT = 3  # inertia, cognitive and social
_TYPICAL_ITERATIONS = 1000  # of a run whose length is unknown; chosen empirically


class Coefficients(NamedTuple):
    """The coefficients of the velocity update, as numbers or as tensors.

    The defaults are those of the constricted swarm. The fields after `social` act only in the extended rule.

    Args:
        inertia: The fraction of its velocity that a particle keeps.
        cognitive: The acceleration towards the particle's personal best.
        social: The acceleration towards the leader's personal best.
        differential: An acceleration along the difference of two random personal bests.
        share: The fraction of the coordinates that move. The others stay at the personal best.
        particle_draws: With 1, a particle uses one pair of random numbers for all coordinates, which treats
            every direction alike.
        recall: With 1, a particle that did not improve starts from its personal best, with zero velocity.
        reseed: The number of iterations without improvement after which a particle is re-initialized.
    """

    inertia: Any = _CONSTRICTION
    cognitive: Any = _CONSTRICTION * _ACCELERATION
    social: Any = _CONSTRICTION * _ACCELERATION
    differential: Any = 0.0
    share: Any = 1.0
    particle_draws: Any = 0.0
    recall: Any = 0.0
    reseed: Any = math.inf

    @property
    def extended(self) -> bool:
        """Whether any field after `social` differs from its default."""
        return self[_STANDARD_COEFFICIENT_COUNT:] != Coefficients()[_STANDARD_COEFFICIENT_COUNT:]


class ConstraintCounts(NamedTuple):
    """The number of a problem's constraints of each type."""

    inequalities: int = 0
    equalities: int = 0
    linear: int = 0  # the equalities that are satisfied by projection


@dataclass(frozen=True)
class Settings:
    """The validated configuration of an engine. The field names are keys in a stored swarm."""

    particles: int
    iterations: int  # the budget that schedules and controllers plan for, or a limit with `first_horizon`
    runs: int = 1
    first_run: int = 0  # a run's random numbers depend only on the seed and on the run's number
    seed: int = 0
    dtype: torch.dtype = torch.float64
    walls: str = PROBE  # the boundary rule
    coefficients: Coefficients = Coefficients()  # noqa: RUF009
    speed_limit: float | None = 0.5  # in box widths
    failure_threshold: int = 1  # the failures above which a particle rewires the dynamic topology
    maximize: bool = False
    stopping: StoppingCriteria = StoppingCriteria()  # noqa: RUF009
    record_curve: bool = False
    record_leaders: bool = False
    record_positions: bool = False
    unevaluated_points: int = 0  # the points of the last iteration that the budget does not cover
    known_points: int = 0  # the points of each run whose values `y0` gives
    equality_tolerance: float = 1e-6
    noisy: bool = False
    use_surrogate: bool = False  # whether evaluations are expensive enough to justify a surrogate model
    adapts_bounds: bool = False  # whether the box follows the best point within very wide finite bounds
    avoids_duplicates: bool = False  # whether points that were already evaluated are perturbed
    uses_gradients: bool = False  # whether `jac` gives true gradients
    reserves_decisions: bool = False  # whether `controllers.reservation` may override the network
    solves_large_programs: bool = True  # False in an older file, whose moves ignore many constraints
    # In a policy search, the new episodes that each point plays. The points of an iteration share them.
    episodes_per_point: int = 0
    anneals: bool = False  # whether a policy search uses the annealing schedule of the move `Gradient`
    # If positive, a run is a series of independent searches, and the first plans for this many iterations.
    first_horizon: int = 0
    detects_noise: bool = False  # whether the search becomes a noisy one if a point's value is not repeatable
    # With several objectives, whether each is maximized. `maximize` is then false.
    maximized_objectives: tuple[bool, ...] = ()
    front_size: int = 100  # the maximum number of non-dominated points that a run keeps

    @property
    def has_detected_noise(self) -> bool:
        return self.detects_noise and self.noisy

    @property
    def planned_iterations(self) -> int:
        """The iterations for which memory is reserved and a device is selected."""
        return min(self.iterations, _TYPICAL_ITERATIONS) if self.first_horizon else self.iterations

    @property
    def objective_count(self) -> int:
        return len(self.maximized_objectives) or 1

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of the objective's result for one point."""
        return (self.objective_count,) if self.maximized_objectives else ()

    @property
    def known_particles(self) -> int:
        """The number of the first iteration's points that need no evaluation."""
        return min(self.known_points, self.particles)

    def count_evaluations[Count: (int, np.ndarray, Tensor)](self, iterations: Count) -> Count:
        """Returns the evaluations of one run after `iterations`, which may be an array of counts."""
        point_count = iterations * self.particles
        if self.known_points:
            point_count = point_count - self.known_particles * (iterations > 0)
        if not self.unevaluated_points:
            return point_count
        return point_count - self.unevaluated_points * (iterations >= self.iterations)
