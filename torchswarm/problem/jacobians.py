"""Forward differences of constraints whose Jacobian is not known. They never evaluate the objective."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchswarm.space.space import Space

_MAX_STENCIL_COORDINATES = 2**22  # of one call, which bounds its memory


def choose_spacing(points: Tensor, space: Space) -> Tensor:
    """Returns steps [R, n, D] for `points` [R, n, D] that stay within the bounds, or 0 for a fixed variable.

    As in SciPy, a step is √ε times the variable's magnitude, which is at least 1 unless its range is smaller.
    """
    minimum = space.minimum.unsqueeze(-2)
    maximum = space.maximum.unsqueeze(-2)
    width = maximum - minimum
    is_logarithmic = torch.from_numpy(space.domain.is_logarithmic).to(points.device)
    is_integer = torch.from_numpy(space.domain.is_integer).to(points.device)
    magnitude = torch.maximum(points.abs(), width.clamp(max=1).where(~is_logarithmic, 0.0))
    length = torch.minimum(torch.finfo(points.dtype).eps ** 0.5 * magnitude, width / 2)
    length = length.where(~is_integer, 0.0)
    stepped = points + length.where(points - minimum < maximum - points, -length)
    return stepped - points  # exactly representable


def estimate_jacobian(function: Callable[[Tensor], Tensor], points: Tensor, spacing: Tensor) -> Tensor:
    """Returns the derivatives [n, k, D] at `points` [n, D], with the steps `spacing` [n, D].

    `function` maps [n * m, D] to [n * m, k], and gets m consecutive rows for each point.
    """
    point_count, dim = points.shape
    base_values = function(points)[:, None]
    identity = torch.eye(dim, dtype=points.dtype, device=points.device)
    differences = []
    for unit_vectors in identity.split(max(1, _MAX_STENCIL_COORDINATES // points.numel())):
        stencil = points[:, None] + spacing[:, None] * unit_vectors
        differences.append(function(stencil.flatten(0, 1)).unflatten(0, (point_count, -1)) - base_values)
    jacobian = torch.cat(differences, 1).transpose(1, 2) / spacing[:, None]
    return jacobian.where(spacing[:, None] != 0, 0.0)


def convert_to_positions(derivatives: Tensor, points: Tensor, space: Space) -> Tensor:
    """Applies the chain rule to `derivatives` [..., D] at `points`. Discrete variables get 0."""
    if not space.domain.needs_encoding:
        return derivatives
    is_logarithmic = torch.from_numpy(space.domain.is_logarithmic).to(points.device)
    is_integer = torch.from_numpy(space.domain.is_integer).to(points.device)
    return (derivatives * points.where(is_logarithmic, 1.0)).where(~is_integer, 0.0)
