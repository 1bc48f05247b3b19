"""The convergence statistics of an independent move, which its restart rule and the controller read."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves.run_tensors import make_scalar
from torchswarm.swarm.ranking import Score


class MoveProgress(NamedTuple):
    """How one move's own search is converging. A restart of the move resets all fields but `restarts`."""

    best: Score  # the best score among the move's points
    stall_count: Tensor  # the move's iterations since `best` improved
    restarts: Tensor  # the number of restarts
    step: Tensor  # the current step length, in box widths

    @classmethod
    def from_initial_step(cls, run: Run, initial_step: float) -> MoveProgress:
        infinity = make_scalar(run, math.inf)
        zero = torch.zeros_like(run.age)
        return cls(Score(infinity, infinity), zero, zero, make_scalar(run, initial_step))

    def record_batch(self, score: Score, step: Tensor) -> MoveProgress:
        """Returns the progress after a batch with the scores `score` [N] and the step length `step`."""
        batch_best = score.select(score.argmin())
        improved = batch_best.is_better_than(self.best)
        return MoveProgress(
            best=batch_best.where(improved, self.best),
            stall_count=torch.where(improved, 0, self.stall_count + 1),
            restarts=self.restarts,
            step=step,
        )

    def record_restart(self, run: Run, initial_step: float) -> MoveProgress:
        return MoveProgress.from_initial_step(run, initial_step)._replace(restarts=self.restarts + 1)
