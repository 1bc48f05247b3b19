"""A batch of points with their runs' data, and the selection of the rows that must be evaluated."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.problem.data import Data


class PointBatch(NamedTuple):
    """`points` [runs * n, D] holds each run's rows in turn, and `data` has a row for each run.

    `row_mask` is set in a selection, and marks its rows in the batch that it was selected from.
    """

    points: Tensor
    data: Data | None = None
    row_mask: Tensor | None = None

    def select(self, is_active: Tensor | None, is_excluded: Tensor | None = None) -> PointBatch:
        """Leaves out the runs that are not in `is_active` [runs], and the points in `is_excluded`."""
        has_stopped_runs = is_active is not None and not is_active.all()
        has_excluded_points = is_excluded is not None and bool(is_excluded.any())
        if not has_stopped_runs and not has_excluded_points:
            return self
        mask = torch.ones(len(self.points), dtype=torch.bool, device=self.points.device)
        if is_active is not None:
            mask = is_active.bool().repeat_interleave(len(mask) // len(is_active))
        if is_excluded is not None:
            mask = mask & ~is_excluded
        if self.data is None:
            return PointBatch(self.points[mask], None, mask)
        points_per_run = len(mask) // self.data.row_count
        if has_excluded_points:  # the runs keep different numbers of points, so each point gets its own row
            data_rows = mask.nonzero()[:, 0] // points_per_run
        else:
            data_rows = mask[::points_per_run]
        return PointBatch(self.points[mask], self.data.select_rows(data_rows), mask)

    def scatter(self, values: Tensor) -> Tensor:
        """Expands a selection's `values` to the rows of the whole batch, with NaN for those left out."""
        if self.row_mask is None:
            return values
        expanded = self.points.new_full((len(self.row_mask), *values.shape[1:]), math.nan)
        expanded[self.row_mask] = values.to(expanded)
        return expanded
