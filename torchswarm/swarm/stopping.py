"""The criteria that end a run before its budget of iterations does."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StoppingCriteria:
    """The engine applies all but `max_time` to each run separately, inside its kernels.

    Attributes:
        target: A value at which a run stops.
        patience: The number of iterations without an improvement after which a run stops.
        tolerance: The improvement that `patience` and the test of convergence ignore.
        max_steps: The budget of a policy search in simulated steps. `Settings.iterations` is then only the
            first estimate of its length.
        max_time: Seconds since the first iteration.
        at_convergence: Whether a run stops when it has converged, which needs `Settings.first_horizon`.
    """

    target: float | None = None
    patience: int | None = None
    tolerance: float = 0.0
    max_steps: int | None = None
    max_time: float | None = None
    at_convergence: bool = False

    @property
    def stops_runs_separately(self) -> bool:
        has_limit = self.target is not None or self.patience is not None or self.max_steps is not None
        return has_limit or self.at_convergence

    def is_out_of_time(self, elapsed_seconds: float) -> bool:
        return self.max_time is not None and elapsed_seconds >= self.max_time
