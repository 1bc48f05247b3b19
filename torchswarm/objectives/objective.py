"""The interface of everything that maps points to costs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.runtime.trace_cache import TraceCache


class Objective:
    """A subclass defines `__call__` or `evaluate`, and overrides whatever else applies to it.

    Attributes:
        maximize: Whether higher values are better by its nature, as returns are.
        objective_count: The number of values for each point. With more than one, values are [n, that many].
        may_modify_points: Whether it must be given a copy of the points.
        is_rowwise: Whether a value is independent of its row's index, so that stopped runs can be left out.
        is_pointwise: Whether it keeps the values of the finished points if a batch is interrupted.
        traces: The cache of the user's code that it compiles.
        particles: The swarm size that it needs, whatever the budget.
        device: The accelerator that it must run on, which `device="auto"` therefore selects.
    """

    maximize = False
    objective_count = 1
    may_modify_points = False
    is_rowwise = True
    is_pointwise = False
    traces: TraceCache[Any] | None = None
    particles: int | None = None
    device: torch.device | None = None

    def __call__(self, points: Tensor) -> Tensor:
        """Maps points [n, D] to values [n]."""
        raise NotImplementedError

    def evaluate(self, points: Tensor, data: Any = None) -> Tensor:
        """`__call__`, in a problem that may have `data`: one row for each equal part of `points`."""
        return self(points)

    def get_program(self, dim: int, dtype: torch.dtype, backend: str) -> LoopProgram | None:
        """Loops that the swarm's kernel can run in place of `evaluate`."""
        return None

    def verify(self, points: Tensor, scale: Tensor | float = 1.0) -> None:
        """Applies `verify_compiled` to the code in `traces`, at `points` [runs, n, D]."""

    def count_gpu_operations(self, dim: int, dtype: torch.dtype) -> int | None:
        """The known multiplications for one point. None if it can't make use of a GPU."""
        return 0

    def finish_search(self) -> None:
        """Called when a search has ended without an error."""
        self.close()

    def close(self) -> None:
        """Releases processes and environments. The objective can still be used."""
