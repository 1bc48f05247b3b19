"""Trials with several objectives, whose fronts are recorded along the way and scored by their hypervolume."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchswarm.api import front
from torchswarm.api.run_loop import RunLoop
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.swarm_trials import SwarmTrials
from torchswarm.studies.trials.trial_batch import TrialProgress


class FrontTrials(SwarmTrials):
    """A `TrialBatch`. Its curves are NaN, as a hypervolume needs the fronts of all trials and methods."""

    _uses_swarm_history = False

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        super().__init__(task, method, trials, device)
        self._recorded_iterations = method.front_iterations.tolist()
        self._fronts: list[Tensor] = []  # [trials, front_size, objectives] after each of those iterations

    @property
    def done(self) -> bool:
        return len(self._fronts) == len(self._recorded_iterations)

    def step(self) -> None:
        """After `max_time`, each step records the last front again."""
        if self._loop is None:
            self._loop = RunLoop(self._swarm, self._recorded_iterations[len(self._fronts)])
        self._loop.run(max_chunks=1)
        if self._loop.stop_reason is not None:
            self._fronts.append(self._pad_fronts([values for _, values in self._get_fronts()]))
            self._loop = None

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"fronts": list(self._fronts)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._fronts = list(snapshot["fronts"])

    def get_progress(self) -> TrialProgress:
        curve = torch.full((self._swarm.settings.runs, len(self._fronts)), math.nan)
        return TrialProgress(curve, int(self._count_evaluations().sum()))

    def get_best(self) -> dict[str, Tensor]:
        """A point of each front, with its values [trials, objectives]."""
        points, values = zip(*self._get_fronts(), strict=True)
        return {"x": self._pad_fronts(points)[:, 0], "value": self._pad_fronts(values)[:, 0]}

    def build_outcome(self) -> dict[str, Tensor]:
        """Adds "fronts" [trials, records, front_size, objectives], and "front_points" for the last record."""
        return self.get_best() | {
            "curve": self.get_progress().curve,
            "evaluations": self._count_evaluations(),
            "status": torch.tensor(self._swarm.get_statuses()),
            "fronts": torch.stack(self._fronts, 1),
            "front_points": self._pad_fronts([points for points, _ in self._get_fronts()]),
        }

    def _count_evaluations(self) -> Tensor:
        return self._swarm.settings.count_evaluations(self._swarm.engine.state.age.long().cpu())

    def _get_fronts(self) -> list[front.Front]:
        """The front of a trial without a feasible point is empty."""
        fronts = front.get_fronts(self._swarm.engine)
        violations = self._swarm.engine.state.found.score.violation.tolist()
        return [
            front.Front(points[:0], values[:0]) if violation else front.Front(points, values)
            for (points, values), violation in zip(fronts, violations, strict=True)
        ]

    def _pad_fronts(self, fronts: Sequence[Tensor]) -> Tensor:
        """Stacks tensors [k, columns] to [trials, front_size, columns] on the CPU, with NaN after row k."""
        shape = (len(fronts), self._swarm.settings.front_size, fronts[0].shape[1])
        padded = torch.full(shape, math.nan, dtype=fronts[0].dtype, device="cpu")
        for rows, values in zip(padded, fronts, strict=True):
            rows[: len(values)] = values
        return padded
