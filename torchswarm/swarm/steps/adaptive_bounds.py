"""Adapts the box of a run whose bounds are infinite, or so wide that they stand for no bound.

The box is centered on the origin, and its radius follows the magnitude of the best point. When the box
changes, the run restarts in the new box, with one particle at the best point.

The radius is six times that magnitude. A run that reaches 10¹⁰⁰ (10¹² in float32) has `success=False`. With
the default `topology` and `walls`, a finite range such as `(0, 1e12)` is adapted too, if its width is at
least 10⁴, and 10⁴ times its distance from 0.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.runtime.steps import Step
from torchswarm.space.space import Space
from torchswarm.swarm.state import AdaptiveBounds, State
from torchswarm.swarm.steps import boundaries

# The constants below were chosen empirically.
_RADIUS_FACTOR = 6.0  # the radius of the box, in magnitudes of the best point
_GROWTH_THRESHOLD = 0.75  # the box grows when the best point is beyond this fraction of the radius
_SHRINK_THRESHOLD = 100.0  # the box shrinks when its radius is this many times too large
_OPEN_RADIUS_FACTOR = 1e3  # in radii: the range along an infinite side, at the start and in stagnation
_STAGNATION_DIVISOR = 3  # a run stagnates after the budget divided by this, without an improvement
_MIN_STAGNATION_ITERATIONS = 60  # the lower limit of that number of iterations
_MIN_SCALE = 1e-15  # a smaller coordinate of x0 is 0 up to rounding


def create_bounds(
    space: Space, initial_positions: Tensor | None, runs: int, adapts_wide_ranges: bool
) -> AdaptiveBounds:
    """Returns the initial state. Unless `adapts_wide_ranges`, only unbounded variables are adapted."""

    def to_tensor(mask: np.ndarray) -> Tensor:
        return torch.from_numpy(mask).to(space.low.device)

    domain = space.domain
    lower_limit = space.low.expand(runs, -1).clone()
    upper_limit = space.high.expand(runs, -1).clone()
    has_no_low, has_no_high = to_tensor(domain.is_infinite).expand(runs, -1, -1).unbind(-1)
    is_open = has_no_low | has_no_high
    origin = torch.zeros_like(lower_limit).clamp(lower_limit, upper_limit)
    if initial_positions is None:
        magnitude = torch.ones_like(lower_limit)
    else:
        magnitude = (initial_positions - origin[:, None]).abs().amax(1)
    # Neither a zero in x0 nor a small logarithm says that a variable is small.
    is_informative = (magnitude > _MIN_SCALE) & ~to_tensor(domain.is_logarithmic)
    scale = magnitude.where(is_informative, magnitude.clamp(min=1))
    is_adapted = is_open | to_tensor(domain.get_wide_mask(lower_limit.dtype) & adapts_wide_ranges)
    return AdaptiveBounds(
        lower_limit=lower_limit,
        upper_limit=upper_limit,
        origin=origin,
        scale=scale.where(is_adapted, 0.0),
        is_open=is_open.int(),
        last_change_age=torch.zeros_like(lower_limit[:, 0]).int(),
    )


def compute_initial_box(bounds: AdaptiveBounds) -> tuple[Tensor, Tensor]:
    """Returns `low` and `high`. A variable with finite bounds starts with its whole range."""
    low, high = _compute_box(bounds, _RADIUS_FACTOR * bounds.scale)
    is_open = bounds.is_open != 0
    return low.where(is_open, bounds.lower_limit), high.where(is_open, bounds.upper_limit)


def _get_bounds(state: State) -> AdaptiveBounds:
    assert state.adaptive_bounds is not None
    return state.adaptive_bounds


def _compute_box(bounds: AdaptiveBounds, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `low` and `high` within the limits. A variable that is not adapted has its whole range."""
    low = torch.maximum(bounds.origin - radius, bounds.lower_limit)
    high = torch.minimum(bounds.origin + radius, bounds.upper_limit)
    is_adapted = bounds.scale > 0
    return low.where(is_adapted, bounds.lower_limit), high.where(is_adapted, bounds.upper_limit)


def _compute_mean_log(bounds: AdaptiveBounds, ratios: Tensor) -> Tensor:
    """Returns the mean logarithm of `ratios` [D] over the adapted variables."""
    is_adapted = bounds.scale > 0
    return ratios.log().where(is_adapted, 0.0).sum() / is_adapted.sum().clamp(min=1)


def _compute_target_radius(bounds: AdaptiveBounds, point: Tensor) -> Tensor:
    """Returns the radius [D] that suits `point`.

    A coordinate may be near 0 by chance, so each counts as at least as large as the geometric mean implies.
    """
    magnitude = torch.maximum((point - bounds.origin).abs(), bounds.scale.clamp(max=1))
    typical_magnitude = bounds.scale * _compute_mean_log(bounds, magnitude / bounds.scale).exp()
    return _RADIUS_FACTOR * torch.maximum(magnitude, typical_magnitude)


def _compute_max_radius(bounds: AdaptiveBounds, radius: Tensor) -> Tensor:
    """Returns a radius [D] that covers each finite range, and a large multiple of `radius` elsewhere."""
    open_radius = _OPEN_RADIUS_FACTOR * radius.clamp(min=_RADIUS_FACTOR)
    return open_radius.where(bounds.is_open != 0, bounds.upper_limit - bounds.lower_limit)


def _is_best_point_near_edge(state: State) -> Tensor:
    """Whether the best point is near a side of the box that can still move outwards."""
    bounds = _get_bounds(state)
    point = state.found.position
    is_near_high = point - bounds.origin > _GROWTH_THRESHOLD * (state.high - bounds.origin)
    is_near_low = bounds.origin - point > _GROWTH_THRESHOLD * (bounds.origin - state.low)
    should_raise_high = is_near_high & (state.high < bounds.upper_limit)
    should_lower_low = is_near_low & (state.low > bounds.lower_limit)
    return (should_raise_high | should_lower_low).any()


def _is_stagnant(state: State) -> Tensor:
    """Whether neither the best score nor the box has changed for a large part of the budget."""
    max_idle = (state.constants.iterations // _STAGNATION_DIVISOR).clamp(min=_MIN_STAGNATION_ITERATIONS)
    box_age = state.age + 1 - _get_bounds(state).last_change_age
    return (state.idle >= max_idle) & (box_age >= max_idle)


def _adapt_box(state: State) -> State:
    """Grows or shrinks the box if it no longer suits the best point, and then requests a restart.

    A stagnant run alternates between the box that suits its best point and the widest box.
    """
    bounds = _get_bounds(state)
    search = state.get_search_view()
    target_radius = _compute_target_radius(bounds, search.found.position)
    current_radius = torch.maximum(state.high - bounds.origin, bounds.origin - state.low)
    is_too_large = _compute_mean_log(bounds, current_radius / target_radius) > math.log(_SHRINK_THRESHOLD)
    is_too_small = _is_best_point_near_edge(search)
    is_stagnant = _is_stagnant(search)
    has_improved = search.found.score.is_better_than(search.reference_score)
    has_no_finite_cost = search.found.score.cost == math.inf
    should_resize = ~has_no_finite_cost & (is_too_small | (is_too_large & has_improved))
    should_change = is_stagnant | should_resize
    should_use_widest = is_stagnant & (has_no_finite_cost | ~is_too_large)

    radius = torch.maximum(target_radius, current_radius).where(~is_too_large, target_radius)
    radius = _compute_max_radius(bounds, target_radius).where(should_use_widest, radius)
    low, high = _compute_box(bounds, radius)
    last_change_age = (state.age + 1).where(should_change, bounds.last_change_age)
    return replace(
        state,
        low=low.where(should_change, state.low),
        high=high.where(should_change, state.high),
        restart=state.restart | should_change,
        adaptive_bounds=bounds._replace(last_change_age=last_change_age),
    )


def _spread_over_scales(state: State) -> State:
    """Maps each odd particle of the first iteration into a box of its own. The radii are log-spaced."""
    bounds = _get_bounds(state)
    particle_indices = make_index_range(len(state.position), state.cost)
    particle_count = make_size_scalar(len(particle_indices), state.cost)
    min_radius = _RADIUS_FACTOR * bounds.scale.clamp(max=1)
    exponents = ((particle_indices - 1).to(state.cost) / particle_count)[:, None]
    max_radius = _compute_max_radius(bounds, _RADIUS_FACTOR * bounds.scale)
    low, high = _compute_box(bounds, min_radius * (exponents * (max_radius / min_radius).log()).exp())
    relative_positions = (state.position - state.low) / (state.high - state.low)
    rescaled = boundaries.clip_to_box(low + relative_positions * (high - low), low, high)
    is_rescaled = (particle_indices % 2 == 1)[:, None] & (bounds.scale > 0)
    # A run's later independent searches sample a finite range uniformly, to cover its large scales.
    is_rescaled = is_rescaled & ((state.age == 0) | (bounds.is_open != 0))
    return replace(state, position=rescaled.where(is_rescaled, state.position))


def _reinsert_best_point(state: State) -> State:
    is_first_particle = make_index_range(len(state.position), state.cost)[:, None] == 0
    best_position = state.get_search_view().found.position
    return replace(state, position=best_position.where(is_first_particle, state.position))


def _is_first_iteration(state: State) -> Tensor:
    return state.get_search_view().age == 0


def _restore_finite_ranges(state: State) -> State:
    bounds = _get_bounds(state)
    is_open = bounds.is_open != 0
    low = state.low.where(is_open, bounds.lower_limit)
    return replace(state, low=low, high=state.high.where(is_open, bounds.upper_limit))


def _precedes_independent_search(state: State) -> Tensor:
    search = state.get_search_view()
    return (search.age == -1) & (search.found.score.cost == math.inf)


def _is_restarting_in_new_box(state: State) -> Tensor:
    has_just_changed = _get_bounds(state).last_change_age == state.age
    return state.restrict_to_search((state.restart != 0) & has_just_changed & ~_is_first_iteration(state))


PROPOSAL_STEPS = (
    Step("spreading particles over scales", _spread_over_scales, when=_is_first_iteration),
    Step("reinserting the best point", _reinsert_best_point, when=_is_restarting_in_new_box),
)
UPDATE_STEPS = (Step("adapting the box", _adapt_box, when=State.get_search_guard),)
RESTORE_FINITE_RANGES = Step(
    "restoring the finite ranges", _restore_finite_ranges, when=_precedes_independent_search
)
