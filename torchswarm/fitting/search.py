"""Keeps the best local minimum of each fit of a chunk, as more starts are tried."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchswarm.fitting.levenberg_marquardt import Outcome
from torchswarm.fitting.solver import LocalSolver, Stage

# All these constants were chosen empirically.
INITIAL_DAMPING = 0.01
_MAX_SEARCH_EVALUATIONS = 60  # of one start; the best start continues afterwards
# Two costs agree within this fraction, or within `_AGREEMENT_VARIANCES` of the noise if that is less.
_AGREEMENT_FRACTION = 1e-4
_AGREEMENT_VARIANCES = 0.1
_MIN_AGREEMENT_EPSILONS = 100
_SEARCH_TOLERANCE_RATIO = 0.1  # of a start's tolerance to the tolerance of agreement
_EXACT_FIT_RESOLUTIONS = 1e4  # a cost below this multiple of `Outcome.resolution` is 0


class Search:
    """Runs starts to a loose tolerance, which suffices to compare their minima.

    Args:
        solver: Runs the local fits.
        values: [fits, samples]: the observed values.
        max_evaluations: The limit of one start.
        seed: Selects the starts.

    Attributes:
        tolerance: Costs within this fraction of each other agree.
        outcomes: [fits, width]: the best `Outcome` so far.
        evaluation_counts: [fits]: of all starts.
    """

    def __init__(self, solver: LocalSolver, values: Tensor, max_evaluations: int, seed: int) -> None:
        fit_count, sample_count = values.shape
        tolerance = min(_AGREEMENT_FRACTION, _AGREEMENT_VARIANCES / sample_count)
        self.solver = solver
        self.seed = seed
        self.tolerance = max(tolerance, _MIN_AGREEMENT_EPSILONS * torch.finfo(values.dtype).eps)
        self.outcomes = values.new_full((fit_count, solver.layout.get_width(Outcome)), math.nan)
        self.evaluation_counts = values.new_zeros(fit_count)
        self._stage = Stage(
            INITIAL_DAMPING,
            _SEARCH_TOLERANCE_RATIO * self.tolerance,
            min(max_evaluations, _MAX_SEARCH_EVALUATIONS),
        )

    def get_best(self, fit_indices: Tensor) -> Outcome:
        return self.solver.layout.split_columns(Outcome, self.outcomes.index_select(0, fit_indices))

    def run_starts(self, fit_indices: Tensor, starts: Tensor) -> Tensor:
        """Fits from `starts` [fits or 1, k, P], records the best, and returns `Outcome`s [fits, k, width].

        Of minima that agree, such as mirror images, the one from the earliest start is kept.
        """
        layout = self.solver.layout
        incumbents = self.outcomes.index_select(0, fit_indices)
        best_costs = layout.get_costs(incumbents).nan_to_num(math.inf, math.inf)
        outcomes = self.solver.solve(fit_indices, starts, self._stage, best_costs)
        fields = layout.split_columns(Outcome, outcomes)
        self.evaluation_counts.index_add_(0, fit_indices, fields.evaluation_count.sum((1, 2)))

        costs = layout.get_costs(outcomes).nan_to_num(math.inf, math.inf)
        limits = costs.amin(1) * (1 + self.tolerance)
        improved = ((best_costs > limits) | (best_costs == math.inf)).nonzero()[:, 0]
        is_best = costs - get_zero_costs(fields)[..., 0] <= limits[:, None]
        winners = improved * starts.shape[1] + is_best.max(1).indices[improved]  # `max` finds the first
        self.outcomes.index_copy_(0, fit_indices[improved], outcomes.flatten(0, 1).index_select(0, winners))
        return outcomes


def get_zero_costs(outcome: Outcome) -> Tensor:
    """Returns the cost [..., 1] below which each fit is exact."""
    return torch.where(outcome.resolution < math.inf, _EXACT_FIT_RESOLUTIONS * outcome.resolution, 0)
