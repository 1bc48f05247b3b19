"""The starting points of local fits. Every fit gets the same sequence, scaled to its own bounds."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from torchswarm.fitting.parameters import Box

# Bounds may be far wider than the scale of the solution. So if a parameter's bounds are not negative, one
# start in `_LOGARITHMIC_PERIOD` draws it log-uniformly, from at least `_MIN_LOGARITHMIC_RATIO` of its upper
# bound. These constants and the next ones were chosen empirically.
_LOGARITHMIC_PERIOD = 4
_MIN_LOGARITHMIC_RATIO = 1e-4
# With an infinite bound, the starts take turns to spread this far around the first, relative to its size.
_OPEN_SPREADS = (1.0, 0.1, 2.0, 0.01, 0.5)
# Later searches replace an infinite bound by this distance from the best point, relative to its size.
_OPEN_RADIUS = 3.0
_MAX_END_PARAMETERS = 2  # that are moved to their ends
_NEARBY_RADII = (7.0, 14.0, 35.0)  # of each pair of nearby starts, in standard errors
_END_MARGIN = 0.005  # the distance of a start at an end from the bound, as a fraction of the width
_CORNER_DISTANCES = (0.25, 0.45)  # of the second and third start from the middle, as fractions of the width
_MIN_FRACTION = 1e-3  # keeps a start off the bounds, and its logit finite


@functools.lru_cache(16)
@torch.inference_mode(False)
def _draw_fractions(parameter_count: int, start_count: int, seed: int) -> Tensor:
    """Returns [start_count, P]: the positions of the starts between the bounds. The first is unused.

    The next two lie toward opposite corners, so that the first round approaches a minimum from both sides.
    The others are a scrambled Sobol sequence, which stratifies each axis.
    """
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(parameter_count, scramble=True, seed=seed)
        fractions = engine.draw(max(start_count, 3), dtype=torch.float64)
    deviations = fractions[1] - 0.5
    low, high = _CORNER_DISTANCES
    fractions[1] = 0.5 + (low + 2 * (high - low) * deviations.abs()).copysign(deviations)
    fractions[2] = 1 - fractions[1]
    return fractions[:start_count].clamp(_MIN_FRACTION, 1 - _MIN_FRACTION)


def generate_starts(box: Box, indices: range, seed: int) -> Tensor:
    """Returns the starts [fits or 1, len(indices), P] at `indices` of the sequence."""
    lower, upper, first_start, is_logarithmic = (tensor[:, None] for tensor in box)
    fractions = _draw_fractions(lower.shape[-1], indices.stop, seed)[indices.start :].to(lower)
    positions = torch.arange(indices.start, indices.stop, device=lower.device)[:, None]

    width = upper - lower
    starts = lower + fractions * width
    is_logarithmic_turn = positions % _LOGARITHMIC_PERIOD == _LOGARITHMIC_PERIOD - 1
    floor = lower.where(lower > 0, _MIN_LOGARITHMIC_RATIO * upper)
    uses_logarithm = (is_logarithmic | is_logarithmic_turn) & (lower >= 0) & (width > 0)
    starts = (floor * (upper / floor) ** fractions).where(uses_logarithm, starts)
    is_open = width == math.inf
    if is_open.any():
        spreads = lower.new_tensor(_OPEN_SPREADS)[positions % len(_OPEN_SPREADS)]
        open_starts = _spread_around(first_start, lower, upper, spreads * fractions.logit())
        starts = open_starts.where(is_open, starts)
    return first_start.where(positions == 0, starts.clamp(lower, upper))


def get_finite_bounds(box: Box, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bounds [fits, P], with each infinite one replaced by a limit around `points`."""
    radius = _OPEN_RADIUS * points.abs().maximum(box.first_start.abs())
    radius = radius.where(radius > 0, 1)
    lower = box.lower.where(box.lower > -math.inf, points - radius)
    upper = box.upper.where(box.upper < math.inf, points + radius)
    return lower, upper


def generate_end_starts(box: Box, points: Tensor, priorities: Tensor) -> Tensor:
    """Returns [fits, k, P]: `points`, with each parameter of highest `priorities` near either end in turn."""
    parameter_indices = priorities.topk(min(_MAX_END_PARAMETERS, points.shape[1])).indices
    lower, upper = get_finite_bounds(box, points)
    margin = _END_MARGIN * (upper - lower)
    ends = torch.stack([lower + margin, upper - margin], 1)
    is_moved = parameter_indices[..., None] == torch.arange(points.shape[1], device=points.device)
    return ends[:, None].where(is_moved[:, :, None], points[:, None, None]).flatten(1, 2)


def generate_nearby_starts(box: Box, points: Tensor, errors: Tensor) -> Tensor:
    """Returns [fits, k, P]: `points`, moved by multiples of `errors` in pairs of opposite directions."""
    fractions = _draw_fractions(points.shape[1], 3 + len(_NEARBY_RADII), seed=0)[3:].to(points)
    offsets = (2 * fractions - 1) * points.new_tensor(_NEARBY_RADII)[:, None]
    steps = torch.cat([offsets, -offsets]) * errors[:, None]
    return (points[:, None] + steps).clamp(box.lower[:, None], box.upper[:, None])


def _spread_around(center: Tensor, lower: Tensor, upper: Tensor, exponents: Tensor) -> Tensor:
    """Scales the distance from `center` to its finite bound, or without one adds heavy-tailed noise."""
    bound = lower.where(lower > -math.inf, upper)
    distance = (center - bound).abs()
    distance = distance.where(distance > 0, 1) * exponents.exp()
    bounded = torch.where(lower > -math.inf, lower + distance, upper - distance)
    unbounded = center + center.abs().where(center != 0, 1) * exponents.sinh()
    return bounded.where(bound < math.inf, unbounded)
