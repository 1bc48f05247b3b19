"""The operators that improve the leader: the member of a front that is nearest to the ideal point.

Progress on one point accumulates, whereas progress on a hundred must be made a hundred times. `pareto` passes
it on to the other members. Points and steps are in box widths. The constants were chosen on
`experiments.pareto_fronts.generated`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.swarm.moves.bandit import Bandit
from torchswarm.swarm.moves.tensor_ops import select_by_index


class Operator(enum.IntEnum):
    """All but the last two change one variable."""

    WIDE_STEP = 0
    ADAPTED_STEP = 1  # of about the variable's last successful length
    REPEATED_STEP = 2  # of a length that has succeeded for any variable, as local optima often repeat
    DIFFERENCE_STEP = 3  # the difference between two members
    GAUSSIAN_STEP = 4  # across the front, and along the estimated gradient
    CROSSOVER = 5


_PRIORS = (2, 0.5, 0.5, 0.3, 0.5, 1)  # by operator
_PRIOR_FRACTION = 0.5
_REWARD_HORIZON = 120  # evaluations

_MAX_WIDE_STEP = 0.5
_WIDE_STEP_DECADES = 0.8
_REMEMBERED_LENGTH_COUNT = 4

_INITIAL_STEP = 0.15
_MIN_STEP = 1e-12
_STEP_GROWTH = 2.7  # after an adapted step succeeds
_STEP_SHRINKAGE = 0.15  # of the logarithm, after it fails
_STEP_JITTER = 0.4  # the standard deviation of its logarithm
_WIDE_STEP_FRACTION = 0.3  # any other success raises the adapted step to this fraction of its length

_TARGET_SUCCESS_RATE = 0.17  # of Gaussian steps
_SUCCESS_DAMPING = 3  # samples
_BASELINE_WEIGHT = 5  # samples, for the earlier gains' mean and variance
_MAX_GAIN_DEVIATIONS = 2


class Draws(NamedTuple):
    """The random numbers and the members from which all operators build their steps."""

    normals: Tensor  # [N, D]
    uniforms: Tensor  # [N, D]
    fraction: Tensor  # [N, 1]: uniform
    normal: Tensor  # [N, 1]
    donor: Tensor  # [N, D]: a random member
    other: Tensor  # [N, D]: another


class Outcome(NamedTuple):
    """What the particles [N] did. `operator` is negative for those that did not start from the leader."""

    operator: Tensor
    is_along_axis: Tensor  # [D, N]
    steps: Tensor  # [N, D]
    is_success: Tensor
    gain: Tensor


class LeaderSearch(NamedTuple):
    """The adapted distribution of the steps."""

    bandit: Bandit
    axis_steps: Tensor  # [D]
    successful_lengths: Tensor  # the latest of the wide steps
    gaussian_step: Tensor
    gradient: Tensor  # [D]: the mean of the Gaussian steps, weighted by their standardized gains
    mean_gain: Tensor
    gain_variance: Tensor

    @classmethod
    def create(cls, template: Tensor) -> LeaderSearch:
        """`template` has the shape [D]."""
        return cls(
            bandit=Bandit.create(len(Operator), template),
            axis_steps=torch.full_like(template, _INITIAL_STEP),
            successful_lengths=template.new_full((_REMEMBERED_LENGTH_COUNT,), _INITIAL_STEP),
            gaussian_step=template.new_full((), 2 * _INITIAL_STEP),
            gradient=torch.zeros_like(template),
            mean_gain=template.new_zeros(()),
            gain_variance=template.new_zeros(()),
        )

    def draw_operators(self, uniform: Tensor) -> Tensor:
        return self.bandit.draw_operators(_PRIORS, _PRIOR_FRACTION, uniform)

    def build_steps(
        self,
        operator: Tensor,
        leader: Tensor,
        is_on_axis: Tensor,
        conflicts: Tensor,
        tangents: Sequence[Tensor],
        draws: Draws,
    ) -> Tensor:
        """Returns the steps [N, D] from `leader` [D]. `is_on_axis` [N, D] marks one variable in each row."""
        fraction = draws.fraction
        sign = torch.where(fraction < 0.5, -1, 1)
        length_index = (fraction * 2 * _REMEMBERED_LENGTH_COUNT).int() % _REMEMBERED_LENGTH_COUNT
        dim = make_size_scalar(len(leader), leader).type_as(leader)
        gaussian = draws.normals * (self.gaussian_step / dim.sqrt()) + 2 * fraction * self.gradient
        for along_front in [(gaussian * tangent).sum(1, keepdim=True) * tangent for tangent in tangents]:
            gaussian = gaussian - along_front
        steps = select_by_index(
            operator[:, None],
            [
                draws.normal * draw_log_uniform(_MAX_WIDE_STEP, _WIDE_STEP_DECADES, fraction),
                sign * (_STEP_JITTER * draws.normal).exp() * self.axis_steps,
                sign * self.successful_lengths[length_index],
                draws.donor - draws.other,
                gaussian,
                (draws.donor - leader).where(draws.uniforms < fraction * (1 - conflicts), 0.0),
            ],
        )
        return steps.where(is_on_axis | (operator[:, None] >= Operator.GAUSSIAN_STEP), 0.0)

    def update(self, outcome: Outcome) -> LeaderSearch:
        operator = outcome.operator
        particle_count = make_size_scalar(len(operator), operator).type_as(outcome.gain)
        decay = (-particle_count / _REWARD_HORIZON).exp()
        bandit = self.bandit.update(operator, outcome.gain.where(outcome.is_success, 0.0), decay)
        return self._replace(bandit=bandit)._adapt_axis_steps(outcome)._adapt_gaussian(outcome)

    def _adapt_axis_steps(self, outcome: Outcome) -> LeaderSearch:
        operator = outcome.operator
        lengths = outcome.steps.abs().amax(1)
        is_adapted = operator == Operator.ADAPTED_STEP
        is_tried = outcome.is_along_axis & (operator >= 0)
        has_succeeded = is_tried & outcome.is_success
        adapted_length = lengths.where(has_succeeded & is_adapted, 0.0).amax(1)
        other_length = lengths.where(has_succeeded & ~is_adapted, 0.0).amax(1)
        failure_count = (is_tried & is_adapted & ~outcome.is_success).type_as(lengths).sum(1)
        shrunk = self.axis_steps * (-_STEP_SHRINKAGE * failure_count.clamp(max=1 / _STEP_SHRINKAGE)).exp()
        axis_steps = (_STEP_GROWTH * adapted_length).where(adapted_length > 0, shrunk)
        axis_steps = axis_steps.maximum(_WIDE_STEP_FRACTION * other_length)

        new_length = lengths.where(outcome.is_success & (operator == Operator.WIDE_STEP), 0.0).amax()
        indices = make_index_range(_REMEMBERED_LENGTH_COUNT, lengths)
        shifted = new_length.where(indices == 0, self.successful_lengths[(indices - 1).clamp(min=0)])
        return self._replace(
            axis_steps=axis_steps.clamp(_MIN_STEP, _MAX_WIDE_STEP),
            successful_lengths=shifted.where(new_length > 0, self.successful_lengths),
        )

    def _adapt_gaussian(self, outcome: Outcome) -> LeaderSearch:
        gain = outcome.gain
        is_gaussian = outcome.operator == Operator.GAUSSIAN_STEP
        count = is_gaussian.type_as(gain).sum()

        def update_mean(previous: Tensor, values: Tensor) -> Tensor:
            total = _BASELINE_WEIGHT * previous + values.where(is_gaussian, 0.0).sum()
            return total / (_BASELINE_WEIGHT + count)

        mean = update_mean(self.mean_gain, gain)
        variance = update_mean(self.gain_variance, (gain - mean).square())
        deviations = ((gain - mean) / variance.sqrt()).clamp(-_MAX_GAIN_DEVIATIONS, _MAX_GAIN_DEVIATIONS)
        weights = deviations.where(is_gaussian & (variance > 0), 0.0)
        dim = make_size_scalar(len(self.gradient), gain).type_as(gain)
        weighted_sum = (weights[:, None] * outcome.steps).sum(0) * (dim.sqrt() / 2)
        surplus = (is_gaussian & outcome.is_success).type_as(gain).sum() - _TARGET_SUCCESS_RATE * count
        gaussian_step = self.gaussian_step * (surplus / (count + _SUCCESS_DAMPING)).exp()
        return self._replace(
            gaussian_step=gaussian_step.clamp(_MIN_STEP, 1),
            gradient=(dim * self.gradient + weighted_sum) / (dim + count),
            mean_gain=mean,
            gain_variance=variance,
        )


def draw_log_uniform(maximum: float, decades: float | Tensor, uniform: Tensor) -> Tensor:
    """Converts `uniform` to lengths whose logarithms are uniform over `decades` below `maximum`."""
    return maximum * (-math.log(10) * decades * uniform).exp()
