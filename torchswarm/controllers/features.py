"""The inputs of a learned controller's network, by name. The names are stored in controller files.

Costs enter only as ratios of differences, and distances as fractions of the box width, so no feature depends
on the scale or the offset of either. The ranges and reference sizes were chosen empirically; trained weights
depend on them. In the formulas, `s` is a `RunSummary` and `g` its `GradientSummary`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from torchswarm.controllers.summary import SUMMARIZED_MOVES, GradientSummary, RunSummary
from torchswarm.swarm.moves.gradient import Trend
from torchswarm.swarm.state import State
from torchswarm.validation import validate_choice

UserFeature = Callable[[State], Tensor]  # maps the state of a batch to a value for each run
FeatureLike = str | UserFeature | tuple[str, UserFeature]
Features = Iterable[FeatureLike] | Mapping[str, UserFeature]

USER_FEATURE_PREFIX = "own:"  # starts the stored name of a user's feature


class RatioFeature(NamedTuple):
    """A ratio whose logarithm is mapped linearly from [log_low, log_high] to [−1, 1], and then clamped."""

    compute_ratio: Callable[[RunSummary], Tensor]
    log_low: float
    log_high: float


def _compute_best_gain(s: RunSummary) -> Tensor:
    return s.previous.best_merit - s.current.best_merit


def _compute_median_gain(s: RunSummary) -> Tensor:
    return s.previous.median_merit - s.current.median_merit


def _compute_quartile_skew(s: RunSummary) -> Tensor:
    return (s.lower_quartile - s.current.best_merit) / (s.upper_quartile - s.current.best_merit)


def _count_interval_evaluations(s: RunSummary) -> Tensor:
    return s.particle_count * s.decision_interval


def _count_budget_evaluations(s: RunSummary) -> Tensor:
    return s.iteration_budget * s.particle_count


def _compute_success_rate(s: RunSummary) -> Tensor:
    return (s.current.improvement_total - s.previous.improvement_total) / _count_interval_evaluations(s)


# Features of the personal bests.
_POPULATION_FEATURES = {
    "spread": RatioFeature(lambda s: s.current.mean_spread, -20, 0),
    "spread_change": RatioFeature(lambda s: s.current.mean_spread / s.previous.mean_spread, -2, 2),
    # Low if the swarm has converged in only some coordinates.
    "collapse": RatioFeature(lambda s: s.geometric_spread / s.current.mean_spread, -6, 0),
    "gap": RatioFeature(lambda s: s.current.merit_gap / s.current.initial_gap, -40, 2),
    "gap_change": RatioFeature(lambda s: s.current.merit_gap / s.previous.merit_gap, -4, 4),
    "best_gain": RatioFeature(lambda s: _compute_best_gain(s) / s.current.merit_gap, -6, 4),
    "median_gain": RatioFeature(lambda s: _compute_median_gain(s) / s.current.merit_gap, -6, 4),
    "skew": RatioFeature(_compute_quartile_skew, -4, 0),
    "success_rate": RatioFeature(_compute_success_rate, -5, 0),
    "idle": RatioFeature(lambda s: s.stalled_iterations / s.decision_interval, -2, 3),
    "stall": RatioFeature(lambda s: s.particle_stall_total / _count_interval_evaluations(s), -2, 3),
}

# Features of the best point and of the last batch, which are meaningful for every move.
_SEARCH_FEATURES = {
    "gain": RatioFeature(lambda s: _compute_best_gain(s) / s.current.initial_gap, -32, 1),
    "large_gain": RatioFeature(lambda s: _compute_best_gain(s) / s.current.initial_gap, -9, 0),
    "batch_gain": RatioFeature(lambda s: _compute_best_gain(s) / s.batch_gap, -8, 8),
    "batch_gap": RatioFeature(lambda s: s.batch_gap / s.current.initial_gap, -32, 2),
    "ties": RatioFeature(lambda s: s.tie_fraction, -4, 0),
    "infeasible": RatioFeature(lambda s: s.infeasible_fraction, -4, 0),
    "walled": RatioFeature(lambda s: s.bound_fraction, -4, 0),
    "noise": RatioFeature(lambda s: s.noise_level / s.current.initial_gap, -24, 1),
    "batch_noise": RatioFeature(lambda s: s.noise_level / s.batch_gap.abs(), -5, 2),
}


def _build_move_features() -> dict[str, RatioFeature]:
    """Returns four features of the progress of each of `SUMMARIZED_MOVES`."""

    def build_features(move: str) -> dict[str, RatioFeature]:
        return {
            "step": RatioFeature(lambda s: s.move_summaries[move].step_length, -16, 0),
            "lag": RatioFeature(lambda s: s.move_summaries[move].merit_lag / s.current.initial_gap, -20, 0),
            "idle": RatioFeature(
                lambda s: s.move_summaries[move].stalled_iterations / s.decision_interval, -3, 2
            ),
            "restarts": RatioFeature(lambda s: s.move_summaries[move].start_count, -1, 4),
        }

    return {
        f"{move}.{name}": feature
        for move in SUMMARIZED_MOVES
        for name, feature in build_features(move).items()
    }


def _build_gradient_feature(
    compute_ratio: Callable[[GradientSummary], Tensor], log_low: float, log_high: float
) -> RatioFeature:
    def compute_from_run(s: RunSummary) -> Tensor:
        assert s.gradient is not None  # `Learned` rejects these features if no action has the move
        return compute_ratio(s.gradient)

    return RatioFeature(compute_from_run, log_low, log_high)


def _standardize_difference(difference: Tensor, trend: Trend) -> Tensor:
    """Returns exp(asinh(z)) for z = `difference` in standard deviations, so that z may have either sign."""
    z = difference / trend.cost_std
    return z + (z**2 + 1).sqrt()


def _build_cost_difference_feature(
    compute_difference: Callable[[GradientSummary], Tensor], log_low: float, log_high: float
) -> RatioFeature:
    return _build_gradient_feature(
        lambda g: _standardize_difference(compute_difference(g), g.trend), log_low, log_high
    )


_MOVE_FEATURES = _build_move_features()

# Features of the move `Gradient`, for policy search.
_GRADIENT_MOVE_FEATURES = {
    "Gradient.gain": _build_cost_difference_feature(
        lambda g: g.trend.long_term_mean_cost - g.trend.mean_cost, -2, 2
    ),
    "Gradient.progress": _build_cost_difference_feature(
        lambda g: g.trend.initial_mean_cost - g.trend.mean_cost, -2, 5
    ),
    "Gradient.champion": _build_cost_difference_feature(
        lambda g: g.trend.mean_cost - g.best_single_cost, 0, 4
    ),
    "Gradient.tested": _build_cost_difference_feature(
        lambda g: g.trend.mean_cost - g.reevaluated_cost, -4, 4
    ),
    "Gradient.contrast": _build_gradient_feature(lambda g: g.trend.pair_variance_fraction, -3, 0),
    "Gradient.skew": _build_gradient_feature(lambda g: g.trend.skew / (1 - g.trend.skew), -1, 1),
    "Gradient.ties": _build_gradient_feature(lambda g: g.trend.tie_fraction, -4, 0),
    "Gradient.persistence": _build_gradient_feature(lambda g: g.trend.persistence, -0.7, 0.7),
    "Gradient.distance": _build_gradient_feature(lambda g: g.trend.center_distance, -3, 1),
    "Gradient.steps": _build_gradient_feature(lambda g: g.trend.step_count, 1, 8),
    "Gradient.retreats": _build_gradient_feature(lambda g: 1 + g.rejection_count, 0, 1.6),
    "Gradient.tolled": _build_gradient_feature(lambda g: g.has_shaped_costs, -1, 0),
    # High if episodes end early, because a budget of steps then holds more iterations.
    "Gradient.decisions": RatioFeature(lambda s: s.iteration_budget / s.decision_interval, 2, 5),
}

# The network receives each of these and its moving average.
RATIO_FEATURES = _POPULATION_FEATURES | _SEARCH_FEATURES | _MOVE_FEATURES | _GRADIENT_MOVE_FEATURES

# The network receives these clamped to [−1, 1], which is about the range that the training covered.
CONTEXT_FEATURES: dict[str, Callable[[RunSummary], Tensor]] = {
    "budget_used": lambda s: 2 * s.decision_index * s.decision_interval / s.iteration_budget - 1,
    "dim": lambda s: (s.dim / 15).log() / 2,
    "particles": lambda s: (s.particle_count / 40).log() / 2,
    "iterations": lambda s: (s.iteration_budget / 400).log() / 2,
    "wide_dim": lambda s: (s.dim / 30).log() / 3.5,
    "evaluations_per_dim": lambda s: (_count_budget_evaluations(s) / (500 * s.dim)).log() / 3.5,
    "evaluations_per_entry": lambda s: (_count_budget_evaluations(s) / (50 * s.dim**2)).log() / 5,
    "inequalities": lambda s: s.traits.has_inequalities,
    "equalities": lambda s: s.traits.has_equalities,
    "discrete": lambda s: s.traits.discrete_fraction,
    "noisy": lambda s: s.traits.is_noisy,
    "costly": lambda s: s.traits.uses_surrogate,
}

USAGE_FEATURE = "usage"  # an input per action: the fraction of the budget that the action has had

# A controller needs one of these. The first of them that it has is credited to the last action.
GAIN_FEATURES = ("gain", "Gradient.gain", "median_gain")

PAPER_FEATURES = (*_POPULATION_FEATURES, "budget_used")  # those of the topology paper's agents
PAPER_AND_SIZE_FEATURES = (*PAPER_FEATURES, "dim", "particles", "iterations")
GENERAL_FEATURES = (
    *_POPULATION_FEATURES,
    *_SEARCH_FEATURES,
    *_MOVE_FEATURES,
    *CONTEXT_FEATURES,
    USAGE_FEATURE,
)
GRADIENT_FEATURES = tuple(_GRADIENT_MOVE_FEATURES)
BUILT_IN_FEATURES = (*GENERAL_FEATURES, *GRADIENT_FEATURES)


def to_feature_list(features: Features) -> list[FeatureLike]:
    """Returns `features` as a list. A mapping becomes (name, function) pairs."""
    if isinstance(features, Mapping):
        return list(features.items())
    return list(features)


def parse_features(features: Features) -> dict[str, UserFeature | None]:
    """Validates `features`, and maps each one's stored name to its function, or to None if it is built in."""
    functions: dict[str, UserFeature | None] = {}
    for feature in to_feature_list(features):
        if isinstance(feature, str):
            validate_choice("features", feature, BUILT_IN_FEATURES)
            functions[feature] = None
            continue
        if isinstance(feature, tuple):
            name, function = feature
        else:
            name = getattr(feature, "__name__", "own")
            function = feature
        if not callable(function):
            raise TypeError(f"a feature must be a name or a function, not {feature!r:.80}")
        # Functions of the same name, such as lambdas, are distinguished by trailing apostrophes.
        stored_name = f"{USER_FEATURE_PREFIX}{name}"
        duplicate_count = sum(other.startswith(stored_name) for other in functions)
        functions[stored_name + "'" * duplicate_count] = function
    return functions
