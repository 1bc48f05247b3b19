"""Where each particle's next descent begins: monotonic basin hopping (Leary, 2000), shared by a swarm.

Each particle keeps the best local minimum that it has found. After a hop that fails to improve on it, the
particle takes the minimum of a random other particle, if that is better. A hop leads from the minimum in one
of three ways: a step in all variables, new values for a few adjacent variables, or the difference of two
other particles' minima (Locatelli, Maischberger and Schoen, 2014).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Run, clip_points
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
    scale_to_box,
)

# The constants below were chosen empirically, on generated problems.
_INITIAL_RADIUS = 0.05  # the standard deviation of a step in each variable, in box widths
_MIN_RADIUS = 1e-4
_MAX_RADIUS = 0.5
_RADIUS_GROWTH = 1.5  # multiplies the radius after a step whose descent returned to its origin
_RADIUS_DECAY = 0.85  # multiplies the radius after a step whose descent ended in another, worse minimum
_RETURN_DISTANCE = 0.5  # a descent has returned if it ends within this fraction of the hop's length
_BLOCK_PROBABILITY = 0.35  # of new values for adjacent variables
_MAX_BLOCK_LENGTH = 3
_DIFFERENCE_PROBABILITY = 0.1  # of the difference of two minima
_RESTART_FAILURES = 30  # after this many hops without improvement, a particle starts at a random point


class Hops(NamedTuple):
    """The state [N, ...] of each particle's sequence of descents."""

    minimum: Tensor  # [N, D]: the origin of the hops
    minimum_cost: Tensor  # inf before the first descent has ended
    radius: Tensor  # in box widths
    step_length: Tensor  # of the last hop if that was a step in all variables, and otherwise 0
    failure_count: Tensor  # the descents since `minimum` improved

    @classmethod
    def from_run(cls, run: Run) -> Hops:
        zeros = torch.zeros_like(run.best_score.cost)
        return cls(run.best_position, zeros + math.inf, zeros + _INITIAL_RADIUS, zeros, zeros.int())

    def record_descents(self, run: Run, points: Tensor, costs: Tensor, has_ended: Tensor) -> Hops:
        """Accounts for the descents in the mask `has_ended` [N], which reached `points` [N, D]."""
        distances = _compute_distances(run, points, self.minimum)
        has_returned = distances < _RETURN_DISTANCE * self.step_length
        is_better = has_ended & (costs < self.minimum_cost)
        has_improved = is_better & ~has_returned
        radius = self.radius * torch.where(has_returned, _RADIUS_GROWTH, _RADIUS_DECAY)
        adapts_radius = has_ended & ~has_improved & (self.step_length > 0)
        return self._replace(
            minimum=points.where(is_better[:, None], self.minimum),
            minimum_cost=costs.where(is_better, self.minimum_cost),
            radius=radius.clamp(_MIN_RADIUS, _MAX_RADIUS).where(adapts_radius, self.radius),
            failure_count=torch.where(has_improved, 0, self.failure_count + has_ended),
        )

    def sample_starts(self, run: Run, max_radius: Tensor | float, has_ended: Tensor) -> tuple[Tensor, Hops]:
        """Returns the next starting points [N, D], which are valid in the mask `has_ended`."""
        neighbors = _sample_particles(run)
        is_neighbor_better = self.minimum_cost[neighbors] < self.minimum_cost
        adopts = has_ended & is_neighbor_better & (self.failure_count > 0)
        origins = neighbors.where(adopts, make_particle_indices(run))
        minimum = self.minimum[origins]
        minimum_cost = self.minimum_cost[origins]

        radius = self.radius.where(self.radius < max_radius, max_radius)
        steps = radius[:, None] * get_box_width(run) * torch.randn_like(minimum)
        random_points = scale_to_box(run, torch.rand_like(minimum))
        differences = self.minimum[_sample_particles(run)] - self.minimum[_sample_particles(run)]
        selector = torch.rand_like(radius)
        is_block = selector < _BLOCK_PROBABILITY
        is_distinct = _compute_distances(run, differences, 0.0) > radius
        is_difference = (selector > 1 - _DIFFERENCE_PROBABILITY) & is_distinct
        points = minimum + differences.where(is_difference[:, None], steps)
        points = random_points.where(_sample_blocks(run), minimum).where(is_block[:, None], points)
        points = points + 2 * (clip_points(run, points) - points)  # reflects at the bounds

        restarts = has_ended & ((self.failure_count >= _RESTART_FAILURES) | (minimum_cost == math.inf))
        is_step = ~(is_block | is_difference | restarts)
        step_length = _compute_distances(run, points, minimum).where(is_step, 0.0)
        hops = self._replace(
            minimum=minimum,
            minimum_cost=minimum_cost.where(~restarts, math.inf),
            step_length=step_length.where(has_ended, self.step_length),
        )
        return clip_points(run, random_points.where(restarts[:, None], points)), hops


def _compute_distances(run: Run, points: Tensor, others: Tensor | float) -> Tensor:
    """Returns the distances [N] in box widths."""
    width = get_box_width(run)
    return ((points - others) / width).where(width > 0, 0.0).square().sum(-1).sqrt()


def _sample_integers(run: Run, limit: Tensor | int) -> Tensor:
    """Returns a uniform integer in [0, limit) for each particle."""
    return (torch.rand_like(run.best_score.cost) * limit).int() % limit


def _sample_particles(run: Run) -> Tensor:
    return _sample_integers(run, get_particle_count(run))


def _sample_blocks(run: Run) -> Tensor:
    """Returns a mask [N, D] of a few adjacent variables for each particle."""
    dimension = get_dimension(run)
    offsets = (make_variable_indices(run) + _sample_integers(run, dimension)[:, None]) % dimension
    return offsets <= _sample_integers(run, _MAX_BLOCK_LENGTH)[:, None]
