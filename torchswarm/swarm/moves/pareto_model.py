"""What a search with several objectives learns about its variables, and shares among all parts of the front.

Some directions trade one objective against another, and so lead along the front. The others change all
objectives together, and lead towards it. The constants were chosen on `experiments.pareto_fronts.generated`.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.moves.tensor_ops import compute_norm

_CONFLICT_DECAY = 0.8  # of a variable's earlier measurements, at each new one
_FULL_CONFLICT = 0.3  # a variable with this fraction of the largest conflict surely leads along the front
_PRIOR_CONFLICT = 0.7  # of a variable that has not been measured


class TradeOffModel(NamedTuple):
    """Steps are in box widths."""

    conflict_sums: Tensor  # [D]: of the ratio of gain to loss, or its inverse, in steps along that variable
    conflict_counts: Tensor  # [D]
    jacobian: Tensor  # [K, D]: the objectives' gradients, averaged over recent steps

    def get_conflicts(self) -> Tensor:
        """Returns the probability [D] that a variable leads along the front."""
        tiny = torch.finfo(self.conflict_sums.dtype).tiny
        means = self.conflict_sums / (self.conflict_counts + tiny)
        conflicts = (means / (_FULL_CONFLICT * means.amax() + tiny)).clamp(max=1)
        return conflicts.where(self.conflict_counts > 0, _PRIOR_CONFLICT)

    def compute_tangents(self, scale: Tensor) -> list[Tensor]:
        """Returns K − 1 orthonormal directions [D] along the front, given each objective's `scale` [K].

        They span the differences of the gradients. A direction that does not exist is zero.
        """
        limits = torch.finfo(scale.dtype)
        gradients = (self.jacobian / scale[:, None]).unbind()
        tangents: list[Tensor] = []
        for gradient, next_gradient in itertools.pairwise(gradients):
            tangent = gradient - next_gradient
            min_norm = limits.eps**0.5 * compute_norm(tangent)
            for earlier in tangents:
                tangent = tangent - (tangent * earlier).sum() * earlier
            norm = compute_norm(tangent)
            tangents.append((tangent / norm).where(norm > min_norm, 0.0))
        return tangents

    def update_conflicts(self, gains: Tensor, is_along_axis: Tensor) -> TradeOffModel:
        """`gains` [N, K] are normalized, and `is_along_axis` [D, N] marks the steps in a single variable."""
        largest_gain = gains.amax(1).clamp(min=0)
        largest_loss = (-gains).amax(1).clamp(min=0)
        larger = largest_gain.maximum(largest_loss)
        is_measured = is_along_axis & (larger > 0)
        conflicts = (largest_gain.minimum(largest_loss) / larger).where(is_measured, 0.0)
        counts = is_measured.type_as(gains).sum(1)
        decay = _CONFLICT_DECAY**counts
        return self._replace(
            conflict_sums=decay * self.conflict_sums + conflicts.sum(1),
            conflict_counts=decay * self.conflict_counts + counts,
        )

    def update_jacobian(self, steps: Tensor, changes: Tensor, rates: Tensor) -> TradeOffModel:
        """Takes Broyden's update for `steps` [N, D] and `changes` [N, K], damped by `rates` [N]."""
        squared_lengths = steps.square().sum(1)
        weights = (rates / squared_lengths).where(squared_lengths > torch.finfo(steps.dtype).eps ** 2, 0.0)
        errors = changes - (steps[:, None] * self.jacobian).sum(2)
        jacobian = self.jacobian + ((weights[:, None] * errors)[..., None] * steps[:, None]).sum(0)
        return self._replace(jacobian=jacobian.where(jacobian.isfinite(), 0.0))
