"""Runs all trials of one method on one task, in batches that fit in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.runtime.trace_cache import request_verification
from torchswarm.problem.supervision import restore_finished_values
from torchswarm.studies.config.method import Method, PlanningOptions
from torchswarm.studies.config.schema import EVOTORCH_ALGORITHMS, PEER_ALGORITHMS, Config
from torchswarm.studies.config.task import Task
from torchswarm.studies.records import Trials
from torchswarm.studies.trials import memory_estimates
from torchswarm.studies.trials.counted_swarm_trials import CountedSwarmTrials
from torchswarm.studies.trials.front_trials import FrontTrials
from torchswarm.studies.trials.swarm_trials import SwarmTrials
from torchswarm.studies.trials.trial_batch import TrialBatch, TrialProgress

# The fraction of the free memory that a batch's state may take. Snapshots, histories and the objective need
# the remainder. Empirical.
_BATCH_MEMORY_FRACTION = 0.25

FINISHED_VALUES_KEY = "finished_values"  # in a snapshot: those of an interrupted batch of evaluations


class TrialRunner:
    """A `ResumableTask`. A trial's result does not depend on the batch that it runs in.

    Attributes:
        method: May be replaced before the first step, to set a trained controller or a remote objective.
    """

    def __init__(self, task: Task, method: Method, config: Config, device: torch.device) -> None:
        self.task = task
        self.method = method
        self.device = device
        self.trial_count = task.count_trials(config)
        self.name = f"{task.name}: {method.name}"
        if task.hidden_label is not None:
            self.name = f"{task.name}, hidden {task.hidden_label}: {method.name}"
        self._secrets = config.secrets
        self._max_batch_size = config.batch or self.trial_count

        self._outcomes: list[dict[str, Tensor]] = []  # one for each finished batch
        self._finished_trial_count = 0
        self._finished_step_count: int | None = None  # simulated in the batches that this process finished
        self._batch: TrialBatch | None = None
        self._batch_size = 0
        self._initial_mismatch_count = 0  # of the objective's compiled code, when the batch started

    @property
    def done(self) -> bool:
        return self._finished_trial_count >= self.trial_count

    @property
    def progress(self) -> float:
        completed_trials: float = self._finished_trial_count
        if self._batch is not None:
            completed_trials += self._batch_size * self._batch.progress
        return completed_trials / self.trial_count

    @property
    def can_snapshot_after_error(self) -> bool:
        return self._batch is not None and self._batch.can_snapshot_after_error

    def validate(self) -> None:
        """Sets up one trial and discards it, so that invalid options raise before any trial runs."""
        memory_estimates.require_scoring_memory(self.task, self.trial_count, self.device)
        if not self.method.config.is_external:
            memory_estimates.require_swarm_trial_memory(self.task, self.method, self.device)
        self._start_batch(1)
        self._batch = None

    def step(self) -> None:
        batch = self._batch
        if batch is None:
            batch = self._start_batch(self._choose_batch_size())
        batch.step()
        if not batch.done:
            return
        outcome = batch.build_outcome()
        self._batch = None
        if not batch.verifies_compiled_code and not self._verify_compiled_objective(outcome["x"]):
            return  # the next step repeats these trials in eager torch
        self._outcomes.append(outcome)
        self._finished_step_count = self._add_finished_steps(batch.get_progress().step_count)
        self._finished_trial_count += self._batch_size

    def snapshot(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format. "best" is for `find_objective_change`."""
        finished_values = {
            index: function.get_finished_values()
            for index, function in self.method.problem.get_pointwise_functions().items()
        }
        return {
            "planning": self.method.planning._asdict(),
            FINISHED_VALUES_KEY: {index: batch for index, batch in finished_values.items() if batch[1]},
            "parts": self._outcomes,
            "size": self._batch_size,
            "batch": None if self._batch is None else self._batch.snapshot(),
            "best": None if self._batch is None else self._batch.get_best(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """The stored planning applies, as the trials must keep the swarm size that they began with."""
        planning = PlanningOptions(**snapshot.get("planning", {}))
        if planning != self.method.planning:
            self.method = self.method.with_planning(planning)
        functions = self.method.problem.get_pointwise_functions()
        restore_finished_values(functions, snapshot.get(FINISHED_VALUES_KEY, {}))
        self._outcomes = snapshot["parts"]
        self._finished_trial_count = sum(len(outcome["x"]) for outcome in self._outcomes)
        if snapshot["batch"] is not None:
            self._start_batch(snapshot["size"]).restore(snapshot["batch"])

    def get_progress(self) -> TrialProgress:
        """The curve of the latest batch, with the counts of all batches."""
        evaluation_count = sum(int(outcome["evaluations"].sum()) for outcome in self._outcomes)
        if self._batch is None:
            curve = self._outcomes[-1]["curve"] if self._outcomes else torch.empty(0, 0)
            return TrialProgress(curve, evaluation_count, self._finished_step_count)
        batch_progress = self._batch.get_progress()
        return TrialProgress(
            batch_progress.curve,
            evaluation_count + batch_progress.evaluation_count,
            self._add_finished_steps(batch_progress.step_count),
        )

    def get_complete_curve(self, progress: TrialProgress) -> Tensor:
        """[trials, k]: the columns that all trials have reached, of which there is none until the last batch.

        `progress` is the current result of `get_progress`.
        """
        if self.done:
            return self._get_final_curve()
        if self._batch is None or self._finished_trial_count + self._batch_size < self.trial_count:
            return torch.empty(self.trial_count, 0)
        length = progress.curve.shape[1]
        finished_curves = [outcome["curve"][:, :length] for outcome in self._outcomes]
        return torch.cat([*finished_curves, progress.curve])

    def concatenate_outcomes(self, key: str) -> Tensor:
        """The entry `key` of `TrialBatch.build_outcome`, with a row for each finished trial."""
        return torch.cat([outcome[key] for outcome in self._outcomes])

    def build_record(self) -> Trials:
        """The results of the finished trials. One that found no feasible point has an infinite `best`."""
        task = self.task
        curve = self._get_final_curve().numpy()
        best_points = self.concatenate_outcomes("x")
        record = Trials(
            task.name,
            self.method.name,
            best=curve[:, -1].astype(np.float64),
            evaluations=self.concatenate_outcomes("evaluations").numpy(),
            curve=curve,
            curve_evaluations=self.method.curve_grid[: curve.shape[1]],
            maximize=task.problem.maximize,
            hidden=task.hidden_label,
            x=best_points.numpy(),
            variables=self._secrets.redact_strings(task.describe_variables()),
            unit=self.method.curve_unit,
            algorithm=self.method.config.algorithm,
            suite=None if task.suite_function is None else task.suite_function.suite,
            is_error=task.is_error_from_optimum,
            budget=task.budget,
        )
        if "fronts" in self._outcomes[0]:  # `score_fronts` completes the record
            record.x = None
            record.maximized_objectives = task.problem.maximized_objectives
            record.fronts = self.concatenate_outcomes("fronts").numpy()
            record.front_points = self.concatenate_outcomes("front_points").numpy()
        elif task.policy is not None and task.policy.noisy:
            scores = task.policy.score(best_points.to(self.device), task.config.fresh_episodes)
            record.score = scores.double().cpu().numpy()
        if all("status" in outcome for outcome in self._outcomes):  # an older checkpoint has none
            record.status = self.concatenate_outcomes("status").numpy()
        if "topologies" in self._outcomes[0]:
            record.topologies = self.concatenate_outcomes("topologies").numpy()
            topologies = self.method.plan.controller.topologies
            record.topology_names = tuple(topology.name for topology in topologies)
        if "leaders" in self._outcomes[0]:
            sign = -1 if record.maximize else 1
            best_outcome = min(self._outcomes, key=lambda outcome: (sign * outcome["curve"][:, -1]).min())
            record.leaders = best_outcome["leaders"].numpy()
            record.diversity = self.concatenate_outcomes("diversity").mean(0).numpy()
            record.diversity_iterations = best_outcome["diversity_iterations"].numpy()
        return record

    def _get_final_curve(self) -> Tensor:
        """Without a budget, the curve ends at the first count of `curve_grid` that no trial has exceeded."""
        curve = self.concatenate_outcomes("curve")
        if not self.method.is_open_ended:
            return curve
        max_evaluations = int(self.concatenate_outcomes("evaluations").max())
        return curve[:, : np.searchsorted(self.method.curve_grid, max_evaluations) + 1]

    def _choose_batch_size(self) -> int:
        if self.method.config.is_external:
            return 1
        trial_bytes = memory_estimates.estimate_swarm_trial_bytes(self.task, self.method)
        capacity = int(_BATCH_MEMORY_FRACTION * memory.get_available_memory(self.device) / trial_bytes)
        remaining_trials = self.trial_count - self._finished_trial_count
        return max(1, min(capacity, self._max_batch_size, remaining_trials))

    def _start_batch(self, size: int) -> TrialBatch:
        """Creates the batch of the next `size` trials, and makes it the current one."""
        batch_class = self._get_batch_class()
        request_verification()
        objective = self.method.problem.objective
        if objective is not None and objective.traces is not None:
            self._initial_mismatch_count = objective.traces.mismatch_count
        trials = range(self._finished_trial_count, self._finished_trial_count + size)
        self._batch = batch_class(self.task, self.method, trials, self.device)
        self._batch_size = size
        return self._batch

    def _get_batch_class(self) -> Callable[[Task, Method, range, torch.device], TrialBatch]:
        # EvoTorch and SciPy's optimizers are slow to import, so each is imported only when it is used.
        algorithm = self.method.config.algorithm
        if algorithm in EVOTORCH_ALGORITHMS:
            from torchswarm.studies.trials.evotorch_trial import EvoTorchTrial

            return EvoTorchTrial
        if algorithm in PEER_ALGORITHMS:
            from torchswarm.studies.trials.peer_trial import PeerTrial

            return PeerTrial
        if self.task.problem.objective_count > 1:
            return FrontTrials
        return SwarmTrials if self.task.budget is None else CountedSwarmTrials

    def _verify_compiled_objective(self, best_points: Tensor) -> bool:
        """False if compiled code gave wrong values during the batch. That code is then disabled."""
        objective = self.method.problem.objective
        if objective is None or objective.traces is None:
            return True
        objective.verify(best_points[:, None].to(self.device))
        if objective.traces.mismatch_count == self._initial_mismatch_count:
            return True
        objective.traces.disable("its compiled code differed from eager torch during a trial")
        return False

    def _add_finished_steps(self, batch_step_count: int | None) -> int | None:
        if batch_step_count is None:
            return None
        return batch_step_count + (self._finished_step_count or 0)
