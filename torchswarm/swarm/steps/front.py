"""Updates the archive of a search with several objectives, in time proportional to particles × members.

Each round of the update takes one of two steps. An archive with room inserts as many particles as it has
free slots, and drops the dominated points. An overfull archive drops the member that contributes least to
the hypervolume, as SMS-EMOA does (Beume, Naujoks and Emmerich, 2007).
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar, materialize_tensor
from torchswarm.compiler.runtime.steps import RepeatedSteps, Step
from torchswarm.swarm import hypervolume
from torchswarm.swarm.archive import MAX_COST, Archive
from torchswarm.swarm.hypervolume import reduce_maximum
from torchswarm.swarm.state import State
from torchswarm.validation import MAX_INT32

# An objective's scale is a mean, from which each pass trims the values above a multiple of the last mean.
# Chosen empirically.
_TRIMMING_PASSES = 2
_TRIMMING_FACTOR = 8


def get_archive(state: State) -> Archive:
    assert state.archive is not None
    return state.archive


def _replace_archive(state: State, **fields: Tensor) -> State:
    return replace(state, archive=get_archive(state)._replace(**fields))


def _get_signed_values(state: State) -> Tensor:
    """Returns the particles' values [N, K], all of which are minimized."""
    assert state.objective_values is not None
    return state.objective_values * get_archive(state).signs


def _select_lowest(values: Tensor, is_eligible: Tensor) -> Tensor:
    """Returns the first eligible slot with the lowest of `values` [P]."""
    lowest = values.where(is_eligible, math.inf).amin()
    slots = make_index_range(len(values), values)
    return slots.where(is_eligible & ~(values > lowest), MAX_INT32).amin()


def _score_particles(state: State) -> State:
    """Sets each cost to the distance by which the point lies behind the front, and begins the update.

    The cost is negative if no member dominates the point, and NaN unless all its values are finite.
    """
    archive = get_archive(state)
    values = _get_signed_values(state)
    leads = reduce_maximum(
        (archive.values[index] - values[:, index, None]) * (1 / archive.scale[index])
        for index in range(len(archive.signs))
    )
    lead = leads.where(archive.is_member != 0, math.inf).amin(1).clamp(-MAX_COST / 2, MAX_COST / 2)
    is_comparable = state.violation == archive.violation
    lead = lead.where(is_comparable, MAX_COST * (archive.violation - state.violation).sign())
    is_finite = (values.abs() < math.inf).all(1)
    state = replace(
        state,
        cost=(-lead).where(~lead.isnan(), 0.0).where(is_finite, math.nan),
        remaining_rounds=torch.ones_like(state.age),
    )
    return _replace_archive(
        state,
        source=torch.full_like(archive.source, -1),
        next_particle=torch.zeros_like(archive.next_particle),
        is_overfull=torch.zeros_like(archive.is_overfull),
    )


def _insert_particles(state: State) -> State:
    """Fills the free slots with the next particles, and keeps the least infeasible, non-dominated points."""
    archive = get_archive(state)
    slots = make_index_range(len(archive.is_member), state.cost)
    is_free = archive.is_member == 0
    particles = archive.next_particle + (is_free & (slots < slots[:, None])).sum(1, dtype=torch.int32)
    is_new = is_free & (particles < make_size_scalar(len(state.cost), state.cost))
    particles = particles.where(is_new, 0)

    score = state.score.select(particles)
    violations = score.violation.where(is_new, archive.violation.where(~is_free, math.inf))
    violation = violations.amin()
    is_candidate = (violations == violation) & (violations < math.inf)
    values = _get_signed_values(state)[particles].T.where(is_new, archive.values)
    source = particles.where(is_new, archive.source)
    is_dominated = _find_dominated(
        materialize_tensor(values), materialize_tensor(is_candidate), materialize_tensor(source)
    )
    return _replace_archive(
        state,
        is_member=(is_candidate & ~is_dominated).int(),
        position=state.position[particles].where(is_new[:, None], archive.position),
        values=values,
        violation=violation,
        source=source,
        next_particle=archive.next_particle + is_free.sum(dtype=torch.int32),
    )


def _find_dominated(values: Tensor, is_candidate: Tensor, source: Tensor) -> Tensor:
    """Returns a mask [P] of the slots that a candidate dominates.

    Of points with equal values the newest stays, so that the search drifts across a plateau.
    """
    is_no_worse = is_candidate[:, None]
    is_better = source[:, None] > source
    for row in values:
        is_no_worse = is_no_worse & (row[:, None] <= row)
        is_better = is_better | (row[:, None] < row)
    return (is_no_worse & is_better).type_as(values).sum(0) > 0


def _normalize_members(state: State) -> State:
    """The scales ignore outliers, which would align every ray with one axis."""
    archive = get_archive(state)
    is_member = archive.is_member != 0
    ideal = archive.values.where(is_member, math.inf).amin(1, keepdim=True)
    distances = (archive.values - ideal).where(is_member, 0.0)

    def compute_mean(is_included: Tensor) -> Tensor:
        return distances.where(is_included, 0.0).sum(1) / is_included.type_as(distances).sum(-1)

    scale = compute_mean(is_member)
    for _ in range(_TRIMMING_PASSES):
        trimmed = compute_mean(is_member & (distances <= _TRIMMING_FACTOR * scale[:, None]))
        scale = trimmed.where(trimmed > 0, scale)
    limits = torch.finfo(scale.dtype)
    scale = scale.where((scale > limits.tiny) & (scale < limits.max), archive.scale)
    normalized = (distances / scale[:, None]).clamp(max=hypervolume.MAX_COORDINATE)
    reference = normalized.amax(1).clamp(min=1) * archive.reference_factor
    return _replace_archive(
        state,
        scale=scale,
        normalized=normalized,
        projections=hypervolume.project_points(normalized, archive.ray_scales),
        reference=hypervolume.project_points(reference[:, None], archive.ray_scales)[..., 0],
    )


def _measure_contributions(state: State) -> State:
    archive = get_archive(state)
    slots = make_index_range(len(archive.is_member), state.cost)
    projections = archive.projections
    is_ignored = (slots[:, None] == slots) | (archive.is_member[:, None] == 0)
    lengths = hypervolume.measure_rays(projections, projections, is_ignored, archive.reference)
    return _replace_archive(state, contribution=hypervolume.compute_volume(lengths, archive.values))


def _drop_least_contributor(state: State) -> State:
    """Measures the lowest bound again, and if it is still the lowest, drops that member or its neighbor.

    Dropping a member only raises the others' contributions, so most bounds are never measured again. Rays
    underestimate the thin regions that separate two close members, so the two are compared by the volume
    that each would cover without the other.
    """
    archive = get_archive(state)
    projections = archive.projections
    slots = make_index_range(len(archive.is_member), state.cost)
    is_member = archive.is_member != 0
    lowest = _select_lowest(archive.contribution, is_member)
    is_other = is_member & (slots != lowest)
    neighbor = _select_lowest(reduce_maximum(row - row[lowest] for row in archive.normalized), is_other)
    is_in_pair = (slots == lowest) | (slots == neighbor)

    lowest_origin = materialize_tensor(projections[:, :, lowest[None]])
    neighbor_origin = materialize_tensor(projections[:, :, neighbor[None]])
    lowest_lengths, neighbor_lengths = (
        hypervolume.measure_rays(origin, projections, (is_in_pair | ~is_member)[:, None], archive.reference)
        for origin in (lowest_origin, neighbor_origin)
    )
    to_neighbor = hypervolume.cast_rays(neighbor_origin - lowest_origin)
    lowest_volume, neighbor_volume, contribution = (
        hypervolume.compute_volume(lengths, archive.values)[0]
        for lengths in (lowest_lengths, neighbor_lengths, lowest_lengths.minimum(to_neighbor))
    )

    next_bound = archive.contribution.where(is_other, math.inf).amin()
    is_confirmed = ~(contribution > next_bound)
    is_dropped = is_confirmed & (slots == neighbor.where(neighbor_volume < lowest_volume, lowest))
    bounds = contribution.where(slots == lowest, archive.contribution)
    return _replace_archive(
        state,
        is_member=archive.is_member.where(~is_dropped, 0),
        contribution=lowest_volume.maximum(neighbor_volume).where(is_confirmed & is_in_pair, bounds),
    )


def _count_members(state: State) -> State:
    archive = get_archive(state)
    member_count = archive.is_member.sum(dtype=torch.int32)
    return _replace_archive(state, is_overfull=(member_count > archive.capacity).int())


def _finish_round(state: State) -> State:
    archive = get_archive(state)
    has_particles = archive.next_particle < make_size_scalar(len(state.cost), state.cost)
    return replace(state, remaining_rounds=(has_particles | _is_overfull(state)).int())


def _is_overfull(state: State) -> Tensor:
    return get_archive(state).is_overfull != 0


def _has_room(state: State) -> Tensor:
    return ~_is_overfull(state)


UPDATE_STEPS = (
    Step("scoring the particles against the front", _score_particles),
    RepeatedSteps(
        (
            Step("inserting particles into the archive", _insert_particles, when=_has_room),
            Step("normalizing the archive", _normalize_members, when=_has_room),
            Step("measuring the hypervolume contributions", _measure_contributions, when=_has_room),
            Step("dropping the least contributor", _drop_least_contributor, when=_is_overfull),
            # These are separate steps, because a step must not change its own condition or the counter.
            Step("counting the archive's members", _count_members),
            Step("finishing a round of the archive's update", _finish_round),
        ),
        "remaining_rounds",
        max_count=None,
    ),
)
