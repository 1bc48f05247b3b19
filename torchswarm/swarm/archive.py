"""The archive of a search with several objectives: each run's best non-dominated points.

There are R runs with K objectives in D dimensions. The archive has P slots: `Settings.front_size` for its
members, and the rest for the points that it is inserting. `steps.front` updates it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.hypervolume import MAX_RAY_COUNT, compute_ray_scales
from torchswarm.swarm.settings import Settings

MAX_OBJECTIVES = 10
# A point's cost is minus this if its violation is below the archive's, and plus this if it is above.
MAX_COST = 1e6
_MIN_REFERENCE_MARGIN = 0.1  # the customary reference point is 10% of the front's range beyond the nadir


class Archive(NamedTuple):
    """Fields are [R] unless noted. The entries of a slot that holds no member are undefined."""

    # Constants.
    signs: Tensor  # [R, K]: −1 for an objective that is maximized, and otherwise 1
    capacity: Tensor  # the maximum number of members between iterations
    ray_scales: Tensor  # [R, K, rays]: see `hypervolume.compute_ray_scales`
    reference_factor: Tensor  # the reference point, as a multiple of the members' range

    # The members. All have the same violation, which is the lowest so far.
    is_member: Tensor  # [R, P]
    position: Tensor  # [R, P, D]
    values: Tensor  # [R, K, P]: multiplied by `signs`
    violation: Tensor
    source: Tensor  # [R, P]: the particle that found the member in the last iteration, or else −1

    # The measures by which a full archive drops members.
    scale: Tensor  # [R, K]: the unit of each objective
    normalized: Tensor  # [R, K, P]: the distance from the ideal point, in units of `scale`
    projections: Tensor  # [R, K, rays, P]: `normalized`, as `hypervolume.project_points` gives it
    reference: Tensor  # [R, K, rays]: the reference point of the hypervolume, projected likewise
    contribution: Tensor  # [R, P]: a lower bound on the estimated hypervolume that only this member covers

    # The progress of an update.
    next_particle: Tensor  # the first particle that has not been offered to the archive
    is_overfull: Tensor


# The axes of the fields, as in `state._FIELD_AXES`.
ARCHIVE_AXES = {
    "archive.is_member": "P",
    "archive.position": "PD",
    "archive.values": "-P",
    "archive.source": "P",
    "archive.normalized": "-P",
    "archive.projections": "--P",
    "archive.contribution": "P",
}


def get_slot_count(settings: Settings) -> int:
    """Returns P. A larger swarm is inserted in parts, so that the cost is linear in the particles."""
    return settings.front_size + min(settings.particles, settings.front_size)


def estimate_archive_bytes(settings: Settings, dim: int) -> int:
    """Returns the approximate size of one run's archive, with the particles' values."""
    slot_count = get_slot_count(settings)
    numbers_per_slot = dim + (MAX_RAY_COUNT + 2) * settings.objective_count
    number_count = slot_count * numbers_per_slot + settings.particles * settings.objective_count
    return number_count * settings.dtype.itemsize


def create_archive(settings: Settings, dim: int, device: torch.device) -> Archive:
    """Returns an empty archive for each run."""
    objective_count = settings.objective_count
    slot_count = get_slot_count(settings)
    ray_scales = compute_ray_scales(objective_count)

    def repeat_for_runs(values: object, dtype: torch.dtype = settings.dtype) -> Tensor:
        tensor = torch.as_tensor(values, dtype=dtype, device=device)
        return tensor.repeat(settings.runs, *[1] * tensor.ndim)

    def create_zeros(*shape: int, dtype: torch.dtype = settings.dtype) -> Tensor:
        return torch.zeros(settings.runs, *shape, dtype=dtype, device=device)

    return Archive(
        signs=repeat_for_runs([-1 if is_maximized else 1 for is_maximized in settings.maximized_objectives]),
        capacity=repeat_for_runs(settings.front_size, torch.int32),
        ray_scales=repeat_for_runs(ray_scales),
        reference_factor=repeat_for_runs(_choose_reference_factor(settings)),
        is_member=create_zeros(slot_count, dtype=torch.int32),
        position=create_zeros(slot_count, dim),
        values=create_zeros(objective_count, slot_count),
        violation=repeat_for_runs(math.inf),
        source=create_zeros(slot_count, dtype=torch.int32),
        scale=create_zeros(objective_count) + 1,
        normalized=create_zeros(objective_count, slot_count),
        projections=create_zeros(*ray_scales.shape, slot_count, dtype=torch.int32),
        reference=create_zeros(*ray_scales.shape, dtype=torch.int32),
        contribution=create_zeros(slot_count),
        next_particle=create_zeros(dtype=torch.int32),
        is_overfull=create_zeros(dtype=torch.int32),
    )


def _choose_reference_factor(settings: Settings) -> float:
    """Returns 1 + 1/H, where a simplex lattice with H divisions has about `front_size` points.

    That weights the extremes like the other members (Ishibuchi, Imada, Setoguchi and Nojima, 2018).
    """
    divisions = 1
    while math.comb(divisions + settings.objective_count, divisions + 1) <= settings.front_size:
        divisions += 1
    return 1 + max(1 / divisions, _MIN_REFERENCE_MARGIN)
