"""The points whose values were known before the search, from `x0` and `y0`.

The best of them are the particles of the first iteration. After that iteration, the others become training
points of a surrogate model, and count as visited on a discrete domain.

The surrogate model keeps the best 64. If a move proposes one of the initial particles again, `nfev` counts it
and `y0` supplies its value. Constraints are evaluated at the known points, so they need `run` or `minimize`,
and not `tell`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.ranking import Score


class KnownPoints(NamedTuple):
    """K points for each run. The field names are keys in a stored swarm."""

    positions: Tensor  # [R, K, D]
    costs: Tensor  # [R, K], as the objective returned them
    violations: Tensor  # [R, K]

    def compute_score(self, sign: Tensor) -> Score:
        """`sign` is −1 when maximizing."""
        return Score.from_raw_values(self.violations, sign * self.costs)

    def sort_by_score(self, sign: Tensor) -> KnownPoints:
        """Returns each run's points with the best first."""
        score = self.compute_score(sign)
        order = score.cost.argsort(dim=1, stable=True)
        order = order.gather(1, score.violation.gather(1, order).argsort(dim=1, stable=True))
        return KnownPoints(
            self.positions.take_along_dim(order[..., None], 1),
            self.costs.gather(1, order),
            self.violations.gather(1, order),
        )

    def select_first(self, count: int) -> KnownPoints:
        return KnownPoints(*(tensor[:, :count] for tensor in self))

    def look_up_costs(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a mask [R, n] of the known ones among `positions` [R, n, D], and costs [R, n] for those."""
        distances = torch.cdist(positions, self.positions, p=1)
        nearest = distances.min(2)
        return nearest.values == 0, self.costs.gather(1, nearest.indices)
