"""Runs rounds of local fits from new starts, until each fit's best minimum is confirmed.

A start that ends at the best minimum is a hit. Starts can agree on a wrong minimum, so the number of hits
that a fit needs depends on these signs:

- Residuals that are correlated between neighboring samples hold a signal that the fit has missed.
- A rival, which is another minimum of statistically similar cost, suggests that there are more of them.
  So do kinks in the model, which split a minimum wherever one passes a sample.
- A plateau, on which some parameter has no effect, traps many starts at the same cost.

Before a fit ends, it may also be restarted from variations of its minimum. A parameter that is near a bound,
relative to its uncertainty, is moved to each end of its range, as a phase may belong at the other end. If
the starts disagree, all parameters are moved by a few standard errors, to find a neighboring minimum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.fitting.covariance import get_ranges
from torchswarm.fitting.levenberg_marquardt import Layout, Outcome, Sums
from torchswarm.fitting.parameters import Box
from torchswarm.fitting.row_functions import apply_row_function
from torchswarm.fitting.search import Search, get_zero_costs
from torchswarm.fitting.starts import generate_end_starts, generate_nearby_starts, generate_starts

# These constants were chosen empirically, on the models of `experiments.curve_fits` and on as many others.
_ROUND_ENDS = (3, 6, 10, 16, 24, 32, 48, 64, 96, 128)  # the numbers of starts after which the fits are tested
_MAX_ROUND_SIZE = 32  # bounds the memory of a round
# A rival's cost exceeds the best by fewer than this many variances of the noise.
_RIVAL_VARIANCES = 25.0
# The 95% and 99.9% quantiles of χ²(2), for the Box-Pierce statistic of the residuals at two lags.
_SUSPICIOUS_STATISTIC = 5.99
_CORRELATED_STATISTIC = 13.8
_MIN_TESTABLE_SAMPLES = 48  # with fewer, that test often misses a wrong minimum
# The hits that a fit needs, by its worst sign.
_CLEAR_HITS = 2  # none
_SUSPICIOUS_HITS = 5  # suspicious residuals, or too few to test and a start that disagrees
_RIVAL_HITS = 10  # a rival, kinks, or a nearby bound and a start that disagrees
_DOUBTFUL_HITS = 16  # correlated residuals or a plateau; half of all starts must be hits too
_SINGLE_HIT_STARTS = 10  # after this many starts, one hit suffices without any sign
# A parameter is near a bound within this many standard errors, with the other parameters held fixed.
_NEAR_BOUND_ERRORS = 6.0


def run_fixed_starts(search: Search, fit_indices: Tensor, start_count: int) -> None:
    box = search.solver.box.select_fits(fit_indices)
    for first_index in range(0, start_count, _MAX_ROUND_SIZE):
        indices = range(first_index, min(first_index + _MAX_ROUND_SIZE, start_count))
        search.run_starts(fit_indices, generate_starts(box, indices, search.seed))


def run_until_agreement(search: Search, fit_indices: Tensor, sample_counts: Tensor) -> Tensor:
    """Returns those of `fit_indices` whose starts still disagree after the last round.

    `sample_counts` [fits, 1] has a row for every fit of the chunk, or one row for all.
    """
    layout = search.solver.layout
    costs = search.outcomes.new_empty(len(fit_indices), 0)  # of each start
    restarted_costs = costs.new_full((len(fit_indices),), math.inf)  # of the last restarted minimum
    sample_counts = sample_counts.expand(len(search.outcomes), 1)
    for first_index, end_index in itertools.pairwise((0, *_ROUND_ENDS)):
        box = search.solver.box.select_fits(fit_indices)
        starts = generate_starts(box, range(first_index, end_index), search.seed)
        costs = torch.cat([costs, layout.get_costs(search.run_starts(fit_indices, starts))], 1)
        verdict = _judge_minima(search, fit_indices, box, costs, sample_counts[fit_indices], end_index)
        is_open = ~verdict.is_confirmed

        is_new = verdict.cost < restarted_costs
        restarts = (
            (verdict.needs_end_restart, generate_end_starts, verdict.bound_proximity),
            (verdict.needs_nearby_restart, generate_nearby_starts, verdict.conditional_errors),
        )
        for needs_restart, generate, parameter_values in restarts:
            rows = (needs_restart & is_new).nonzero()[:, 0]
            if len(rows):
                restarted_costs[rows] = verdict.cost[rows]
                new_costs = _restart_fits(search, fit_indices[rows], generate, parameter_values[rows])
                costs = torch.nn.functional.pad(costs, (0, 1), value=math.nan)
                costs[rows, -1] = new_costs
                is_open[rows] |= new_costs < verdict.rival_limit[rows]

        open_rows = is_open.nonzero()[:, 0]
        fit_indices = fit_indices[open_rows]
        if not len(fit_indices):
            break
        costs = costs[open_rows]
        restarted_costs = restarted_costs[open_rows]
    return fit_indices


def _restart_fits(
    search: Search,
    fit_indices: Tensor,
    generate: Callable[[Box, Tensor, Tensor], Tensor],
    parameter_values: Tensor,
) -> Tensor:
    """Returns the lowest cost that the restarts reach, apart from that of the minimum that they leave.

    These starts are not independent of that minimum, so they do not count as its hits.
    """
    layout = search.solver.layout
    best = search.get_best(fit_indices)
    best_costs = best.sums[:, :1]
    starts = generate(search.solver.box.select_fits(fit_indices), best.point, parameter_values)
    costs = layout.get_costs(search.run_starts(fit_indices, starts))
    return costs.where((costs - best_costs).abs() > search.tolerance * best_costs, math.inf).amin(1)


class _Verdict(NamedTuple):
    """What the starts so far show about each fit's best minimum."""

    is_confirmed: Tensor
    needs_end_restart: Tensor
    needs_nearby_restart: Tensor
    cost: Tensor
    rival_limit: Tensor  # the highest cost of a rival
    bound_proximity: Tensor  # [fits, P]: above 1 for a parameter that is near a bound
    conditional_errors: Tensor  # [fits, P]: the standard errors with the other parameters held fixed


def _judge_minima(
    search: Search, fit_indices: Tensor, box: Box, costs: Tensor, sample_counts: Tensor, start_count: int
) -> _Verdict:
    """Tests each fit's best minimum, given the final `costs` [fits, k] of its starts."""
    layout = search.solver.layout
    outcomes = search.outcomes.index_select(0, fit_indices)
    hit_limits = layout.get_costs(outcomes)[:, None] * (1 + search.tolerance)
    hit_counts = (costs <= hit_limits).sum(1, keepdim=True, dtype=costs.dtype)
    other_costs = costs.where(costs > hit_limits, math.inf).amin(1, keepdim=True)
    settings = costs.new_tensor([[start_count, search.solver.has_kinks]])
    fit_count = len(costs)
    verdict = _Verdict(
        is_confirmed=costs.new_empty(fit_count, dtype=torch.bool),
        needs_end_restart=costs.new_empty(fit_count, dtype=torch.bool),
        needs_nearby_restart=costs.new_empty(fit_count, dtype=torch.bool),
        cost=costs.new_empty(fit_count),
        rival_limit=costs.new_empty(fit_count),
        bound_proximity=costs.new_empty(fit_count, layout.parameter_count),
        conditional_errors=costs.new_empty(fit_count, layout.parameter_count),
    )
    inputs = (outcomes, box.lower, box.upper, sample_counts, hit_counts, other_costs, settings)
    apply_row_function(_apply_stopping_rule, layout, inputs, verdict)
    return verdict


def _apply_stopping_rule(
    layout: Layout,
    outcomes: Tensor,
    lower: Tensor,
    upper: Tensor,
    sample_counts: Tensor,
    hit_counts: Tensor,
    other_costs: Tensor,
    settings: Tensor,
) -> _Verdict:
    """A row function. `other_costs` are those of the second-best minima.

    The columns of `settings` are the number of starts, and whether the model has kinks.
    """
    best = layout.split_columns(Outcome, outcomes)
    sums = layout.split_columns(Sums, best.sums)
    start_counts, has_kinks = settings.split(1, 1)
    variances = sums.cost / (sample_counts - layout.parameter_count).clamp_min(1)
    rival_limits = sums.cost + _RIVAL_VARIANCES * variances
    autocorrelations = sums.autocovariance[:, 1:] / sums.autocovariance[:, :1]
    statistics = sample_counts * autocorrelations.square().sum(1, keepdim=True)

    conditional_errors = (variances / sums.hessian[:, layout.hessian_indices.diagonal()]).sqrt()
    proximity = _NEAR_BOUND_ERRORS * conditional_errors / (best.point - lower).minimum(upper - best.point)
    proximity = torch.where((lower < upper) & (proximity > 0), proximity, 0)
    is_near_bound = proximity.amax(1, keepdim=True) > 1
    ranges = get_ranges(best.point, upper - lower)
    is_on_plateau = ((ranges > 0) & (conditional_errors > ranges)).any(1, keepdim=True)

    is_unanimous = hit_counts >= start_counts
    is_untested = (sample_counts < _MIN_TESTABLE_SAMPLES) & ~is_unanimous
    is_suspicious = is_untested | (statistics > _SUSPICIOUS_STATISTIC)
    expects_rivals = (other_costs < rival_limits) | (has_kinks > 0) | (is_near_bound & ~is_unanimous)
    required_hits = torch.where(
        start_counts >= _SINGLE_HIT_STARTS, 1, torch.full_like(hit_counts, _CLEAR_HITS)
    )
    required_hits = torch.where(is_suspicious, _SUSPICIOUS_HITS, required_hits)
    required_hits = torch.where(expects_rivals, _RIVAL_HITS, required_hits)
    is_doubtful = is_on_plateau | (statistics > _CORRELATED_STATISTIC)
    required_hits = torch.where(is_doubtful, (start_counts / 2).clamp_min(_DOUBTFUL_HITS), required_hits)

    is_exact = sums.cost <= get_zero_costs(best)
    is_confirmed = hit_counts >= required_hits
    is_candidate = (is_confirmed | (hit_counts >= _CLEAR_HITS)) & ~is_exact
    return _Verdict(
        is_confirmed=is_confirmed | is_exact,
        needs_end_restart=is_candidate & is_near_bound,
        needs_nearby_restart=is_candidate & (~is_unanimous | (has_kinks > 0)),
        cost=sums.cost,
        rival_limit=rival_limits,
        bound_proximity=proximity,
        conditional_errors=torch.where(conditional_errors < ranges, conditional_errors, ranges),
    )
