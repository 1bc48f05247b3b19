"""The move of a search with several objectives. Each particle varies a member of the run's archive.

Early in the budget, most particles improve one member, the leader (`pareto_leader`). The others, and later
most particles, start from the members that contribute most to the hypervolume, and step along the front. Such
a point may also take the leader's value of each variable that trades no objectives (`pareto_model`), which
passes the leader's progress on to the whole front.

Points and steps are in box widths. The constants were chosen on `experiments.pareto_fronts.generated`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar, materialize_tensor
from torchswarm.compiler.frontend.random import RandomStream, compute_threefry, draw_approximate_normals
from torchswarm.swarm.archive import MAX_COST, Archive
from torchswarm.swarm.move import Move, Run, clip_points
from torchswarm.swarm.moves import pareto_leader, run_tensors
from torchswarm.swarm.moves.bandit import Bandit, draw_indices
from torchswarm.swarm.moves.pareto_leader import Draws, LeaderSearch, draw_log_uniform
from torchswarm.swarm.moves.pareto_model import TradeOffModel
from torchswarm.swarm.moves.tensor_ops import argmin, select_by_index
from torchswarm.swarm.state import CHOICE, INTEGER


class _Operator(enum.IntEnum):
    """The ways to vary a member other than the leader."""

    AXIS_STEP = 0
    TRADE_OFF_STEP = 1  # in the variables that lead along the front
    SMALL_STEP = 2  # in all variables
    NEIGHBOR_LINE = 3  # on the line through a nearby member
    DONOR_LINE = 4  # on the line through a random member
    CROSSOVER = 5
    TANGENT_STEP = 6  # in the directions that lead along the front


_PRIORS = (1, 1, 1, 1.5, 3, 1.5, 4)  # by operator
_PRIOR_FRACTION = 0.3
_INHERITANCE_PRIOR_FRACTION = 0.2
_REWARD_HORIZON = 150  # evaluations
_NO_OPERATOR = -1

_RANDOM_BUDGET_FRACTION = 0.04  # for uniformly random points, at the start
_MAX_RANDOM_POINTS = 400
# Each pair holds a value at the start and at the end of the budget.
_LEADER_FRACTIONS = (0.8, 0.1)  # of the particles
_LOG_SELECTION_PRESSURES = (math.log(8), math.log(1.5))  # a parent's rank is a uniform number to this power
_STEP_DECADES = (0.6, 2.5)  # by which a step may be shorter than the box's width
_LEADER_SCHEDULE_EXPONENT = 1.3

_IDEAL_MARGIN = 0.1  # the leader is nearest to a point this far beyond the ideal point, in `Archive.scale`
_MAX_GAIN = 1e3  # in `Archive.scale`
_CONFLICTING_AXIS_WEIGHT = 0.6  # the leader's other axes weigh 1 more
_UNMEASURED_AXIS_WEIGHT = 3
_TRADE_OFF_RATE = 0.85  # of the variables that lead along the front
_SMALL_STEP_FACTOR = 0.08
_TANGENT_STEP_FACTOR = 0.6
_EXTRAPOLATION = 0.3  # of a line beyond the parent, as a fraction of the distance to the other member
_CLIPPING_PROBABILITY = 0.5  # otherwise a coordinate that leaves the box stops between the parent and bound
_LEADER_JACOBIAN_RATE = 0.4
_MEMBER_JACOBIAN_RATE = 0.2


class _Trials(NamedTuple):
    """How each particle's point was built. Fields are [N] unless noted."""

    leader_operator: Tensor
    member_operator: Tensor
    inherits: Tensor  # whether it took variables from the leader
    axis: Tensor  # the only variable that it changed, or −1
    origin: Tensor  # [N, D]: the parent's position
    origin_values: Tensor  # [N, K]


class ParetoState(NamedTuple):
    trials: _Trials
    model: TradeOffModel
    leader_search: LeaderSearch
    operator_bandit: Bandit
    inheritance_bandit: Bandit
    # The next iteration combines the steps that each improved the leader in one variable.
    merged_position: Tensor  # [D]
    is_merged: Tensor  # [D]: whether the variable had such a step


class ParetoSearch(Move):
    """The move that `objectives` selects. It needs several objectives, and has no parameters."""

    confines = True

    def start(self, run: Run, p: Any) -> ParetoState:
        signs = _get_archive(run).signs
        zeros = torch.zeros_like(run.low)
        no_operator = torch.full_like(run.stall, _NO_OPERATOR)
        origin_values = torch.zeros_like(run.position[:, :1] * signs)
        return ParetoState(
            trials=_Trials(no_operator, no_operator, no_operator, no_operator, run.position, origin_values),
            model=TradeOffModel(zeros, zeros, torch.zeros_like(signs[:, None] * zeros)),
            leader_search=LeaderSearch.create(zeros),
            operator_bandit=Bandit.create(len(_Operator), zeros),
            inheritance_bandit=Bandit.create(2, zeros),
            merged_position=zeros,
            is_merged=torch.zeros_like(zeros, dtype=torch.int32),
        )

    def reseeds(self, run: Run, p: Any, state: ParetoState) -> Tensor:
        point_count = run.age.type_as(run.low) * run_tensors.get_particle_count(run)
        is_early = (_get_progress(run) <= _RANDOM_BUDGET_FRACTION) & (point_count < _MAX_RANDOM_POINTS)
        return is_early.expand_as(run.stall)

    def ask(self, run: Run, p: Any, state: ParetoState) -> tuple[Tensor, ParetoState]:
        archive = _get_archive(run)
        particle_count = len(run.position)
        progress = _get_progress(run)
        leader_fraction = _interpolate(_LEADER_FRACTIONS, progress**_LEADER_SCHEDULE_EXPONENT)
        follows_leader = torch.rand(particle_count) < leader_fraction
        leader_slot = _find_leader(archive)
        parent_slots, donor_slots, other_slots = _draw_members(archive, particle_count, progress)
        parent_slots = materialize_tensor(leader_slot.where(follows_leader, parent_slots))

        leader_operator = state.leader_search.draw_operators(torch.rand(particle_count))
        member_operator = state.operator_bandit.draw_operators(
            _PRIORS, _PRIOR_FRACTION, torch.rand(particle_count)
        )
        inherits = state.inheritance_bandit.draw_operators(
            (1, 1), _INHERITANCE_PRIOR_FRACTION, torch.rand(particle_count)
        )
        conflicts = state.model.get_conflicts()
        tangents = state.model.compute_tangents(archive.scale)
        axis = _draw_axes(run, state.model, conflicts, follows_leader)
        is_on_axis = run_tensors.make_variable_indices(run) == axis[:, None]

        leader = archive.position[leader_slot]
        parent = archive.position[parent_slots]
        neighbor = archive.position[_draw_neighbors(archive, parent_slots)]
        draws = _draw_ingredients(run, archive.position[donor_slots], archive.position[other_slots])
        leader_steps = state.leader_search.build_steps(
            leader_operator, _to_widths(run, leader), is_on_axis, conflicts, tangents, draws
        )
        length = draw_log_uniform(1, _interpolate(_STEP_DECADES, progress), draws.fraction)
        member_steps = _build_member_steps(
            member_operator,
            _to_widths(run, parent),
            _to_widths(run, neighbor),
            length,
            is_on_axis,
            conflicts,
            tangents,
            draws,
        )
        steps = materialize_tensor(leader_steps.where(follows_leader[:, None], member_steps))
        is_null = steps.abs().amax(1) == 0  # as between equal members
        steps = (draws.normal * length).where(is_null[:, None] & is_on_axis, steps)

        inherits = inherits.where(~follows_leader, _NO_OPERATOR)
        is_inherited = (inherits[:, None] == 1) & (conflicts <= torch.rand(particle_count)[:, None])
        points = leader.where(is_inherited, _take_steps(run, parent, steps, is_on_axis))
        merged = state.merged_position.where(state.is_merged != 0, leader)
        is_merger = (run_tensors.make_particle_indices(run) == 0) & (merged != leader).any()
        points = merged.where(is_merger[:, None], points)

        is_trial = ~is_merger & ~run.fresh
        is_along_axis = torch.where(
            follows_leader,
            leader_operator < pareto_leader.Operator.GAUSSIAN_STEP,
            member_operator == _Operator.AXIS_STEP,
        )
        trials = _Trials(
            leader_operator=leader_operator.where(is_trial & follows_leader, _NO_OPERATOR),
            member_operator=member_operator.where(is_trial & ~follows_leader, _NO_OPERATOR),
            inherits=inherits.where(is_trial, _NO_OPERATOR),
            axis=axis.where(is_trial & (is_along_axis | is_null) & (inherits != 1), -1),
            origin=parent,
            origin_values=archive.values[:, parent_slots].T,
        )
        return points, state._replace(trials=trials)

    def tell(self, run: Run, p: Any, state: ParetoState) -> ParetoState:
        archive = _get_archive(run)
        trials = state.trials
        assert run.objective_values is not None
        values = run.objective_values * archive.signs
        is_comparable = (run.score.violation == archive.violation) & (run.score.cost < math.inf)
        is_comparable = is_comparable & (run.score.cost > -MAX_COST)
        gains = ((trials.origin_values - values) / archive.scale).clamp(-_MAX_GAIN, _MAX_GAIN)
        gains = materialize_tensor(gains.where(is_comparable[:, None], 0.0))
        steps = materialize_tensor(_to_widths(run, run.position) - _to_widths(run, trials.origin))
        is_along_axis = trials.axis == run_tensors.make_variable_indices(run)[:, None]

        outcome = _judge_leader_steps(run, trials, gains, is_comparable, is_along_axis, steps)
        particles = run_tensors.make_particle_indices(run)
        improvers = particles.where(is_along_axis & outcome.is_success, -1).amax(1)

        rates = torch.where(trials.leader_operator >= 0, _LEADER_JACOBIAN_RATE, _MEMBER_JACOBIAN_RATE)
        is_plain_step = (trials.leader_operator >= 0) | (trials.inherits == 0)
        particle_count = run_tensors.get_particle_count(run).type_as(steps)
        damping = 1 + particle_count / run_tensors.get_dimension(run)
        rates = (rates.type_as(steps) / damping).where(is_plain_step & is_comparable, 0.0)
        model = state.model.update_conflicts(gains, is_along_axis)

        lead = (-run.score.cost).clamp(0, 1)
        kept_sources = archive.source.where(archive.is_member != 0, -1)
        is_kept = (kept_sources == particles[:, None]).int().amax(1) > 0
        rewards = (lead * lead.sqrt()).where(is_kept, 0.0)
        decay = (-particle_count / _REWARD_HORIZON).exp()
        return state._replace(
            model=model.update_jacobian(steps, -gains * archive.scale, rates),
            leader_search=state.leader_search.update(outcome),
            operator_bandit=state.operator_bandit.update(trials.member_operator, rewards, decay),
            inheritance_bandit=state.inheritance_bandit.update(trials.inherits, rewards, decay),
            merged_position=run.position[improvers.clamp(min=0), run_tensors.make_variable_indices(run)],
            is_merged=(improvers >= 0).int(),
        )


def _get_archive(run: Run) -> Archive:
    if run.archive is None:
        raise ValueError("the move ParetoSearch needs several objectives: pass objectives, and no move")
    return run.archive


def _get_progress(run: Run) -> Tensor:
    """Returns the fraction of the budget that is spent."""
    return (run.age.type_as(run.low) / run.iterations).clamp(max=1)


def _interpolate(limits: tuple[float, float], fraction: Tensor) -> Tensor:
    first, last = limits
    return first + (last - first) * fraction


def _to_widths(run: Run, positions: Tensor) -> Tensor:
    """Returns `positions` relative to the box, and 0 for a variable that is fixed."""
    width = run_tensors.get_box_width(run)
    return (positions - run.low) * materialize_tensor((1 / width).where(width > 0, 0.0))


def _measure_distances(normalized: Tensor) -> Tensor:
    """Returns the squared distances of points [K, n] from a point slightly beyond the ideal point."""
    return (normalized + _IDEAL_MARGIN).square().sum(0)


def _find_leader(archive: Archive) -> Tensor:
    return argmin(_measure_distances(archive.normalized).where(archive.is_member != 0, math.inf))


def _draw_members(archive: Archive, count: int, progress: Tensor) -> list[Tensor]:
    """Returns the slots [count] of parents, which favor large contributions, and twice of any members."""
    is_member = archive.is_member != 0
    slots = make_index_range(len(is_member), progress)
    contributions = materialize_tensor(archive.contribution.float().where(is_member, -1.0))
    rivals = contributions[:, None]
    precedes = (rivals > contributions) | ((rivals == contributions) & (slots[:, None] < slots))
    ranks = precedes.sum(0, dtype=torch.int32)
    slots_by_rank = slots[:, None].where(ranks[:, None] == slots, 0).amax(0)
    member_count = archive.is_member.sum(dtype=torch.int32)
    pressure = _interpolate(_LOG_SELECTION_PRESSURES, progress).exp()
    fractions = (torch.rand(count).log() * pressure).exp(), torch.rand(count), torch.rand(count)
    return [materialize_tensor(slots_by_rank[(fraction * member_count).int()]) for fraction in fractions]


def _draw_neighbors(archive: Archive, parent_slots: Tensor) -> Tensor:
    """Returns the other member that is nearest to a random point around each parent, or else the parent."""
    count = len(parent_slots)
    slots = make_index_range(len(archive.is_member), parent_slots)
    radius = torch.rand(count) * torch.rand(count)
    normalized = materialize_tensor(archive.normalized.float().where(archive.is_member != 0, math.inf))
    distances = normalized.new_zeros(())
    for row in normalized:
        target = materialize_tensor((row[parent_slots] + radius * torch.randn(count)).float())
        distances = distances + (row - target[:, None]).square()
    distances = materialize_tensor(distances.where(slots != parent_slots[:, None], math.inf))
    is_nearest = (distances == distances.amin(1, keepdim=True)) & (distances < math.inf)
    nearest = slots.where(is_nearest, -1).amax(1)
    return nearest.where(nearest >= 0, parent_slots)


def _draw_axes(run: Run, model: TradeOffModel, conflicts: Tensor, follows_leader: Tensor) -> Tensor:
    """Returns a variable for each particle. The leader prefers those that lead towards the front."""
    uniform = torch.rand(len(follows_leader))
    weights = (1 + _CONFLICTING_AXIS_WEIGHT - conflicts).where(
        model.conflict_counts > 0, _UNMEASURED_AXIS_WEIGHT
    )
    weights = weights.where(run.high > run.low, 0.0)
    any_axis = (uniform * run_tensors.get_dimension(run)).int()
    return materialize_tensor(draw_indices(weights, uniform).where(follows_leader, any_axis))


def _draw_ingredients(run: Run, donor: Tensor, other: Tensor) -> Draws:
    particle_count, dim = run.position.shape
    row_keys = compute_threefry(run.key, run_tensors.make_particle_indices(run), RandomStream.SPREAD)
    return Draws(
        normals=materialize_tensor(draw_approximate_normals(row_keys, dim, run.low)),
        uniforms=torch.rand(particle_count, dim),
        fraction=torch.rand(particle_count)[:, None],
        normal=torch.randn(particle_count)[:, None],
        donor=_to_widths(run, donor),
        other=_to_widths(run, other),
    )


def _build_member_steps(
    operator: Tensor,
    parent: Tensor,
    neighbor: Tensor,
    length: Tensor,
    is_on_axis: Tensor,
    conflicts: Tensor,
    tangents: Sequence[Tensor],
    draws: Draws,
) -> Tensor:
    """Returns the steps [N, D] from `parent` [N, D]. Random steps have about the size `length` [N, 1]."""
    count, dim = parent.shape
    noise = draws.normals * length
    line_fraction = torch.rand(count)[:, None] * (1 + _EXTRAPOLATION) - _EXTRAPOLATION
    along_front = sum(torch.randn(count)[:, None] * tangent for tangent in tangents)
    return select_by_index(
        operator[:, None],
        [
            noise.where(is_on_axis, 0.0),
            noise.where(draws.uniforms < _TRADE_OFF_RATE * conflicts, 0.0),
            noise * (_SMALL_STEP_FACTOR / make_size_scalar(dim, parent).type_as(parent).sqrt()),
            (neighbor - parent) * line_fraction,
            (draws.donor - parent) * line_fraction,
            (draws.donor - parent).where(draws.uniforms < draws.fraction, 0.0),
            along_front * (_TANGENT_STEP_FACTOR * length),
        ],
    )


def _take_steps(run: Run, parent: Tensor, steps: Tensor, is_on_axis: Tensor) -> Tensor:
    """Returns positions within the bounds. A step along one discrete variable always changes its value."""
    width = run_tensors.get_box_width(run)
    offsets = steps * width
    if run.kinds is not None:
        is_discrete = (run.kinds == INTEGER) | (run.kinds == CHOICE)
        offsets = offsets.sign().where(is_on_axis & is_discrete & (offsets.abs() < 1), offsets)
    points = parent + offsets
    clipped = clip_points(run, points)
    is_clipped = torch.rand(len(points))[:, None] < _CLIPPING_PROBABILITY
    inside = clip_points(run, parent + torch.rand(len(points))[:, None] * (clipped - parent))
    return clipped.where(is_clipped | (clipped == points), inside)


def _judge_leader_steps(
    run: Run, trials: _Trials, gains: Tensor, is_comparable: Tensor, is_along_axis: Tensor, steps: Tensor
) -> pareto_leader.Outcome:
    """A Gaussian step must approach the ideal point, and any other step must dominate the leader.

    Any step succeeds if it lowers the violation of the constraints.
    """
    archive = _get_archive(run)
    ideal = archive.values.where(archive.is_member != 0, math.inf).amin(1)
    origins = ((trials.origin_values - ideal) / archive.scale).clamp(-_MAX_GAIN, _MAX_GAIN)
    approach = _measure_distances(origins.T) - _measure_distances((origins - gains).T)
    is_gaussian = trials.leader_operator == pareto_leader.Operator.GAUSSIAN_STEP
    gain = approach.where(is_gaussian, gains.sum(1))
    is_better = (gain > 0) & (is_gaussian | (gains.amin(1) >= 0))
    is_less_infeasible = run.score.cost == -MAX_COST
    return pareto_leader.Outcome(
        operator=trials.leader_operator,
        is_along_axis=is_along_axis,
        steps=steps,
        is_success=(trials.leader_operator >= 0) & (is_better | is_less_infeasible),
        gain=gain.where(~is_less_infeasible, 1.0).where(is_comparable | is_less_infeasible, 0.0),
    )
