"""When a population has converged, and where a local search restarts."""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.swarm.move import Run, clip_points
from torchswarm.swarm.moves.run_tensors import get_box_width, scale_to_box
from torchswarm.swarm.state import INTEGER, REAL

# All constants were chosen empirically.
# A population has converged when its range of costs is this fraction of its gap to the run's best cost.
_CONVERGENCE_TOLERANCE = 1e-3
# A range of costs of this many machine epsilons, relative to the lowest cost, is rounding error.
_ROUNDING_EPSILONS = 4
# With discrete variables, the probability that a restart changes only one discrete variable.
_NEIGHBOR_PROBABILITY = 0.7
# The largest change of an integer variable in such a restart.
_MAX_INTEGER_STEP = 3


def has_cost_range_converged(cost_range: Tensor, lowest_cost: Tensor, cost_gap: Tensor) -> Tensor:
    """Whether a population's costs are too similar for it to reach the run's best cost.

    Args:
        cost_range: The population's highest cost minus `lowest_cost`.
        lowest_cost: The population's lowest cost.
        cost_gap: The move's best cost minus the run's best cost.
    """
    rounding_error = _ROUNDING_EPSILONS * torch.finfo(lowest_cost.dtype).eps * lowest_cost.abs()
    return cost_range <= _CONVERGENCE_TOLERANCE * cost_gap + rounding_error


def sample_restart_point(run: Run, radius: Tensor | float) -> Tensor:
    """Returns a uniform random point [D] within `radius` box widths of the run's best point.

    A gradient has no information about discrete variables. If there are any, the result is usually the best
    point with one discrete variable changed instead.
    """
    best = run.found.position
    width = get_box_width(run)
    low = clip_points(run, best - radius * width)
    high = clip_points(run, best + radius * width)
    uniform_point = low + torch.rand_like(low) * (high - low)
    if run.kinds is None:
        return uniform_point
    neighbor = _sample_discrete_neighbor(run)
    return neighbor.where(torch.rand_like(low[0]) < _NEIGHBOR_PROBABILITY, uniform_point)


def _sample_discrete_neighbor(run: Run) -> Tensor:
    """Returns the best point with one discrete variable changed: an integer steps, any other is resampled."""
    assert run.kinds is not None
    best = run.found.position
    priorities = torch.rand_like(best).where(run.kinds != REAL, -1.0)
    uniform = torch.rand_like(best[0])
    sign = torch.where(uniform < 0.5, -1.0, 1.0)
    magnitude = 1 + (_MAX_INTEGER_STEP * torch.rand_like(uniform).square()).floor()
    changed = (best + sign * magnitude).where(run.kinds == INTEGER, scale_to_box(run, uniform))
    return clip_points(run, changed).where(priorities == priorities.amax(), best)
