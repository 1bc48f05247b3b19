"""The base class for a trial of another library's algorithm.

The algorithm gets the swarm's budget and stopping criteria; for `patience`, `particles` evaluations count as
one iteration. Trials run sequentially, and the best point evaluated is the result.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchswarm.status import Status
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.evaluation_counter import ReplayingEvaluationCounter
from torchswarm.studies.trials.trial_batch import TrialProgress


class ExternalTrial(ABC):
    """A `TrialBatch` of one trial. A snapshot holds the objective's values, and not the algorithm's state."""

    verifies_compiled_code = False
    can_snapshot_after_error = True

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        self._counter = ReplayingEvaluationCounter(task, method, trials.start, device)
        self._seed_entropy = [method.settings.seed, trials.start]  # for NumPy's `SeedSequence`

    @property
    def done(self) -> bool:
        return self._counter.done

    @property
    def progress(self) -> float:
        return self._counter.progress

    @abstractmethod
    def step(self) -> None:
        """Advances the algorithm, which must evaluate all its points through `_counter`."""

    def snapshot(self) -> dict[str, Any]:
        return self._counter.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._counter.restore(snapshot)

    def get_progress(self) -> TrialProgress:
        return self._counter.get_progress()

    def get_best(self) -> dict[str, Tensor]:
        return self._counter.get_best()

    def build_outcome(self) -> dict[str, Tensor]:
        return self._counter.build_outcome(Status.BUDGET_EXHAUSTED)
