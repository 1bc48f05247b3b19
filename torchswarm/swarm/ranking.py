"""The ranking of points: by violation, then by cost, and then by index."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.frontend.sizes import MAX_SHORT_LENGTH
from torchswarm.validation import MAX_INT32

TensorIndex = int | slice | Tensor | tuple[int | slice | Tensor | None, ...]


class Score(NamedTuple):
    """The violation and the cost of one or more points. Lower is better, and neither value is ever NaN."""

    violation: Tensor
    cost: Tensor

    @classmethod
    def from_raw_values(cls, violation: Tensor, cost: Tensor) -> Score:
        """Gives the worst score to a point whose cost is NaN or +inf, or whose violation is NaN."""
        is_valid = (cost < math.inf) & ~violation.isnan()
        return cls(violation.where(is_valid, math.inf), cost.where(is_valid, math.inf))

    def select(self, index: TensorIndex) -> Score:
        """Indexes both tensors."""
        return Score(self.violation[index], self.cost[index])

    def where(self, condition: Tensor, other: Score) -> Score:
        """Returns this score where `condition` holds, and `other` elsewhere."""
        return Score(self.violation.where(condition, other.violation), self.cost.where(condition, other.cost))

    def is_better_than(self, other: Score) -> Tensor:
        """Compares element by element. A tie gives false."""
        has_lower_violation = self.violation < other.violation
        has_equal_violation = self.violation == other.violation
        return has_lower_violation | (has_equal_violation & (self.cost < other.cost))

    def argmin(self, indices: Tensor | None = None) -> Tensor:
        """Returns the index of the best score along the first axis. The lowest index wins a tie.

        `indices` has the shape of the scores, and replaces their own indices.
        """
        if indices is None:
            indices = make_index_range(len(self.cost), self.cost)
        has_min_violation = self.violation == self.violation.amin(0)
        min_cost = self.cost.where(has_min_violation, math.inf).amin(0)
        is_best = has_min_violation & (self.cost == min_cost)
        return indices.where(is_best, MAX_INT32).amin(0)

    def ranks(self) -> Tensor:
        """Returns the rank of each point, which is 0 for the best."""
        if len(self.cost) > MAX_SHORT_LENGTH:
            cost_order = self.cost.argsort(stable=True)
            order = cost_order[self.violation[cost_order].argsort(stable=True)]
            return order.argsort().int()
        indices = make_index_range(len(self.cost), self.cost)
        column_keys = RankKey(self.violation[:, None], self.cost[:, None], indices[:, None])
        row_keys = RankKey(self.violation, self.cost, indices)
        return precedes(column_keys, row_keys).sum(0, dtype=torch.int32)


class RankKey(NamedTuple):
    """A particle's sort key. The fields are tensors, or a back end's scalars inside a custom kernel."""

    violation: Any
    cost: Any
    particle: Any


def precedes(a: RankKey, b: RankKey) -> Tensor:
    """Returns whether `a` ranks before `b`."""
    score_a = Score(a.violation, a.cost)
    score_b = Score(b.violation, b.cost)
    return score_a.is_better_than(score_b) | (~score_b.is_better_than(score_a) & (a.particle < b.particle))
