"""Estimates the hypervolume that only one point of a non-dominated set covers, in traceable torch.

Rays leave the point, and end where they enter a region that another point dominates, or pass the reference
point (Shang, Ishibuchi and Ni, 2020). With K > 2 objectives, the sum of their lengths to the power K
estimates a multiple of the volume. With two, it is a rectangle, which a ray along each axis measures exactly.

Lengths are fixed-point int32 numbers, because a minimum of integers needs no test for NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, materialize_tensor

MAX_RAY_COUNT = 16  # chosen on generated problems

# A projection is at most the product of these three, which is 2²⁹. A reference point may be twice that.
MAX_COORDINATE = 2**7
_MAX_RAY_SCALE = 2**6
_FIXED_POINT_ONE = 2**16
_UNLIMITED_LENGTH = 2**30


def reduce_maximum(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the elementwise maximum of tensors without NaN, in one instruction for each pair."""
    return functools.reduce(lambda first, second: second.where(first < second, first), tensors)


def compute_ray_scales(objective_count: int) -> Tensor:
    """Returns the reciprocals [K, rays] of unit vectors that are spread over the positive orthant."""
    with torch.device("cpu"):
        if objective_count == 2:  # `_stretch_distances` turns these rays along the axes
            return torch.full((2, 2), _MAX_RAY_SCALE)
        points = torch.quasirandom.SobolEngine(objective_count).draw(MAX_RAY_COUNT, dtype=torch.float64)
    # The absolute values of normal vectors have uniform directions. The offset centers a point in its cell.
    directions = torch.erfinv(points + 0.5 / MAX_RAY_COUNT)
    return (directions.norm(dim=1, keepdim=True) / directions).T.clamp(max=_MAX_RAY_SCALE)


def project_points(points: Tensor, ray_scales: Tensor) -> Tensor:
    """Returns the length [K, rays, n] at which a ray from 0 reaches each coordinate of `points` [K, n]."""
    return (points[:, None] * (ray_scales * _FIXED_POINT_ONE)[..., None]).int()


def cast_rays(distances: Iterable[Tensor]) -> Tensor:
    """Returns the length [rays, ...] at which each ray enters the region that an obstacle dominates.

    `distances` [K, rays, ...] are the projections of the obstacle minus those of the rays' origin.
    """
    return reduce_maximum(_stretch_distances(distances))


def measure_rays(origins: Tensor, obstacles: Tensor, is_ignored: Tensor, reference: Tensor) -> Tensor:
    """Returns the lengths [rays, S] of the rays from S points.

    Args:
        origins: [K, rays, S]: the projections of the points.
        obstacles: [K, rays, P]: the projections of the set.
        is_ignored: [P, S]: the obstacles that do not stop a point's rays.
        reference: [K, rays]: the projection of the reference point.
    """
    to_obstacles = cast_rays(obstacles[..., None] - origins[:, :, None])
    min_lengths = materialize_tensor(is_ignored.int() * _UNLIMITED_LENGTH)  # the same for all rays
    to_nearest = to_obstacles.maximum(min_lengths).amin(1)
    return functools.reduce(torch.minimum, _stretch_distances(reference[..., None] - origins), to_nearest)


def compute_volume(lengths: Tensor, values: Tensor) -> Tensor:
    """Returns a multiple of the volume [S] that rays with `lengths` [rays, S] span.

    `values` [K, ...] gives the number of objectives, and the dtype of the result.
    """
    lengths = lengths.clamp(min=0).type_as(values) * (1 / _FIXED_POINT_ONE)
    if len(values) == 2:
        return lengths[0] * lengths[1]
    return (lengths ** len(values)).sum(0)


def _stretch_distances(distances: Iterable[Tensor]) -> list[Tensor]:
    """With two objectives, a ray covers no distance in the objective that it does not run along."""
    distances = list(distances)
    if len(distances) > 2:
        return distances
    first = distances[0]
    rays = make_index_range(2, first).view(2, *[1] * (first.ndim - 1))
    return [
        distance.where((rays == index) | (distance <= 0), _UNLIMITED_LENGTH)
        for index, distance in enumerate(distances)
    ]
