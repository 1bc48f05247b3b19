"""A batch of trials that are the runs of one swarm."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.analysis import interaction
from torchswarm.api.history import History
from torchswarm.api.run_loop import RunLoop
from torchswarm.api.serialization import UserObjects
from torchswarm.api.swarm import Swarm
from torchswarm.controllers import registry
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.trial_batch import TrialProgress


class SwarmTrials:
    """A `TrialBatch`. Trial i is the swarm's run i, so it equals that run of `minimize`."""

    verifies_compiled_code = True  # the `RunLoop` does
    _uses_swarm_history = True  # whether the trials' curves are taken from the swarm's history

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        self._method = method
        self._device = device
        plan = method.plan.with_settings(
            runs=len(trials),
            first_run=trials.start,
            record_curve=self._uses_swarm_history or method.settings.record_leaders,
        )
        self._swarm = Swarm.from_plan(method.problem.select_runs(trials), plan, device)
        self._first_best_points: Tensor | None = None  # after the first iteration
        self._loop: RunLoop | None = None  # created by the first step, as `restore` replaces the swarm

    @property
    def done(self) -> bool:
        if self._loop is None:
            return self._swarm.done
        return self._loop.stop_reason is not None

    @property
    def progress(self) -> float:
        settings = self._swarm.settings
        counters = self._swarm.engine.state.step_counters
        if counters is not None and settings.stopping.max_steps is not None:
            return float(counters.step_count.min() / settings.stopping.max_steps)
        stopped_fraction = 0.0
        if self._method.is_open_ended:
            stopped_fraction = float((self._swarm.engine.state.active == 0).double().mean())
        return max(self._swarm.nit / settings.iterations, stopped_fraction)

    @property
    def can_snapshot_after_error(self) -> bool:
        return self._swarm.engine.has_pending_positions  # then the evaluation was interrupted, and no update

    def step(self) -> None:
        if self._loop is None:
            self._loop = self._create_loop()
        self._loop.run(max_chunks=1)
        if self._swarm.nit == 1:  # a loop's first chunk is one iteration
            self._first_best_points = self._swarm.best_points

    def snapshot(self) -> dict[str, Any]:
        return {"swarm": self._swarm.to_dict(), "first": self._first_best_points}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Prefers the stored controller to the method's, as a release may have changed the default one."""
        stored_swarm = snapshot["swarm"]
        plan = self._method.plan
        controller = None if registry.is_self_contained(stored_swarm["controller"]) else plan.controller
        problem = self._swarm.problem
        variables = problem.domain.variables
        bounds = None  # a policy's default box may differ from the stored state's
        if problem.normalization is None:
            bounds = problem.domain.bounds if variables is None else variables.declared
        user_objects = UserObjects(controller, plan.move, bounds)
        self._swarm = Swarm.from_dict(stored_swarm, self._device, user_objects, problem)
        self._first_best_points = snapshot.get("first")
        self._loop = None

    def get_progress(self) -> TrialProgress:
        swarm = self._swarm
        if swarm.nit == 0:
            return TrialProgress(torch.empty(swarm.settings.runs, 0), 0)
        result = swarm.result
        assert result.history is not None
        assert result.evaluations is not None
        evaluation_count = int(result.evaluations.sum())
        curve = result.history.best.reshape(swarm.settings.runs, -1).cpu()
        counters = swarm.engine.state.step_counters
        if counters is None:
            iterations = self._method.curve_iterations
            return TrialProgress(curve[:, iterations[iterations <= curve.shape[1]] - 1], evaluation_count)

        max_steps = swarm.settings.stopping.max_steps
        if max_steps is not None:
            is_active = swarm.engine.state.active.bool()
            min_step_count = int(counters.step_count.where(is_active, max_steps).min())
            length = int((self._method.curve_grid <= min_step_count).sum())
            curve = self._build_curve_by_steps(result.history)[:, :length]
        return TrialProgress(curve, evaluation_count, int(counters.step_count.sum()))

    def get_best(self) -> dict[str, Tensor]:
        state = self._swarm.engine.state
        violation, cost = state.found.score
        values = (cost * state.constants.sign).where(violation == 0, torch.nan)
        return {"x": self._swarm.best_points.cpu(), "value": values.cpu()}

    def build_outcome(self) -> dict[str, Tensor]:
        """Adds "topologies" [runs, iterations] if the controller switches them, and any recorded leaders."""
        result = self._swarm.result
        history = result.history
        assert history is not None
        assert result.evaluations is not None
        assert self._first_best_points is not None
        has_step_budget = self._swarm.settings.stopping.max_steps is not None
        if has_step_budget:
            curve = self._build_curve_by_steps(history)
        else:
            curve = self._select_iterations(history.best, self._method.curve_iterations)
        outcome = {
            "status": torch.tensor(self._swarm.get_statuses()),
            "curve": curve,
            "evaluations": result.evaluations.cpu(),
            "x": self._swarm.best_points.cpu(),
            "first": self._first_best_points.cpu(),
        }
        if len(history.topology_names) > 1 and not has_step_budget and not self._method.is_open_ended:
            topologies = self._select_iterations(history.topology, self._method.curve_iterations)
            outcome["topologies"] = topologies.to(torch.int16)
        if history.leaders is not None:
            iteration_count = self._method.settings.planned_iterations  # equal in all batches
            leaders = self._select_iterations(history.leaders, np.arange(1, iteration_count + 1))
            outcome |= self._summarize_leaders(leaders, curve[:, -1])
        return outcome

    def _create_loop(self) -> RunLoop:
        return RunLoop(self._swarm)

    def _select_iterations(self, values: Tensor, iterations: np.ndarray) -> Tensor:
        """A field of the history as [runs, len(iterations), ...]. Its last entry repeats after an early stop.

        `iterations` are counted from 1.
        """
        if not self._swarm.is_batched:
            values = values[None]
        return values.cpu()[:, iterations.clip(max=values.shape[1]) - 1]

    def _build_curve_by_steps(self, history: History) -> Tensor:
        """[runs, len(curve_grid)]: the best value after the last iteration within each count of steps."""
        assert history.steps is not None
        runs = self._swarm.settings.runs
        step_counts = history.steps.reshape(runs, -1).contiguous()
        grid = torch.from_numpy(self._method.curve_grid).repeat(runs, 1)
        iteration_counts = torch.searchsorted(step_counts, grid, right=True)
        last_iterations = (iteration_counts - 1).clamp(min=0)
        return history.best.reshape(runs, -1).cpu().gather(1, last_iterations)

    def _summarize_leaders(self, leaders: Tensor, best_values: Tensor) -> dict[str, Tensor]:
        """The best run's `leaders` [iterations, particles], and the batch's mean interaction diversity."""
        settings = self._swarm.settings
        iterations, diversity = interaction.compute_diversity_curve(leaders.numpy())
        best_run = best_values.argmax() if settings.maximize else best_values.argmin()
        return {
            "leaders": leaders[best_run].clone(),
            "diversity_iterations": torch.from_numpy(iterations),
            # One row per run weights the batches correctly in the mean over all trials.
            "diversity": torch.from_numpy(diversity).expand(settings.runs, -1),
        }
