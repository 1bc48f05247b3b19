"""The interface between a `TrialRunner` and the algorithms that it runs."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class TrialProgress(NamedTuple):
    """What some trials have measured so far."""

    curve: Tensor  # [trials, k] on the CPU: at the first k counts of `curve_grid`, which all trials passed
    evaluation_count: int  # summed over the trials
    step_count: int | None = None  # simulated steps, in a policy search on new episodes


class TrialBatch(Protocol):
    """Trials that run together, and can be saved between steps.

    `done`, `progress`, `step`, `snapshot` and `restore` are as in `ResumableTask`. Checkpoints store the
    dicts that the methods return, so their keys must not change.
    """

    @property
    def verifies_compiled_code(self) -> bool:
        """Whether the batch compares the compiled objective with eager torch, so the runner need not."""

    @property
    def done(self) -> bool: ...

    @property
    def progress(self) -> float: ...

    @property
    def can_snapshot_after_error(self) -> bool:
        """Whether `snapshot` is valid now that `step` has raised an exception."""

    def step(self) -> None: ...

    def snapshot(self) -> dict[str, Any]: ...

    def restore(self, snapshot: dict[str, Any]) -> None: ...

    def get_progress(self) -> TrialProgress: ...

    def get_best(self) -> dict[str, Tensor]:
        """Each trial's best point "x" so far, and its "value", which is finite only if "x" is feasible."""

    def build_outcome(self) -> dict[str, Tensor]:
        """The results of the finished batch, with a row for each trial.

        The keys are "curve" (the best value at each count of `curve_grid`), "evaluations", "status", "x"
        (the best point) and "first" (the best point of the first iteration). `SwarmTrials` may add others.
        """
