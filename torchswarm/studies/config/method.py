"""An optimizer of an experiment, with its options and its budget."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchswarm.api.options import Options
from torchswarm.api.plan import SearchPlan, plan_search
from torchswarm.problem.problem import Problem
from torchswarm.studies.config.schema import MethodConfig
from torchswarm.swarm.settings import Settings

# The resolution of stored curves. Stored results depend on both values, which are otherwise arbitrary.
_CURVE_POINTS_PER_DECADE = 20  # for a task with its own budget
_OPEN_CURVE_POINTS_PER_DECADE = 50  # for a search without a budget
_CURVE_POINTS_FOR_STEPS = 50  # for a budget of simulated steps
_FRONT_RECORD_COUNT = 25  # with several objectives


class PlanningOptions(NamedTuple):
    """The inputs of a plan beside the config's result keys. Checkpoints store the fields by name.

    The defaults are those of a checkpoint that lacks them.
    """

    workers_per_trial: float = 1.0
    allows_unknown_length: bool = False  # as in `plan_search`


_DEFAULT_PLANNING = PlanningOptions()


@dataclass(frozen=True, eq=False)
class Method:
    """A swarm, or another library's algorithm. `method_builder` creates these.

    Attributes:
        name: The label in results and reports.
        config: The shared `swarm` keys with this method's overrides.
        config_key: The key under which errors are reported.
        options: `config` as `minimize`'s options.
        problem: The task's problem as this method searches it. A placeholder before `adapt_method_to_task`.
        plan: The plan of one run. Other libraries' algorithms use only its `settings`.
        allotted_evaluations: `budget_share` times the task's own budget, if the task has one.
        has_default_budget: Whether the config states no budget, although `options` may have one.
        planning: The further inputs of `plan`.
    """

    name: str
    config: MethodConfig
    config_key: str
    options: Options
    problem: Problem
    plan: SearchPlan
    allotted_evaluations: int | None = None
    has_default_budget: bool = False
    planning: PlanningOptions = _DEFAULT_PLANNING

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def budget(self) -> int:
        """The number of evaluations that one trial may use."""
        if self.allotted_evaluations is not None:
            return self.allotted_evaluations
        config = self.config
        if config.is_external and config.iterations is None and config.max_evaluations:
            return config.max_evaluations  # not rounded down to a multiple of `particles`, as it has none
        return self.settings.count_evaluations(self.settings.iterations)

    @property
    def is_open_ended(self) -> bool:
        """Whether each trial runs until it has converged, so that `budget` is only a distant limit."""
        return self.has_default_budget and self.settings.stopping.at_convergence

    @property
    def curve_iterations(self) -> np.ndarray:
        """The iteration counts of `curve_grid`, unless the task or `max_steps` sets the budget."""
        if self.is_open_ended:
            return _build_log_grid(self.settings.iterations, _OPEN_CURVE_POINTS_PER_DECADE)
        return np.arange(1, self.settings.iterations + 1)

    @property
    def curve_unit(self) -> str:
        """What `curve_grid` counts."""
        return "evaluations" if self.settings.stopping.max_steps is None else "steps"

    @property
    def curve_grid(self) -> np.ndarray:
        """The increasing counts at which a trial's best value so far is recorded."""
        if self.settings.objective_count > 1:
            return self.settings.count_evaluations(self.front_iterations)
        max_steps = self.settings.stopping.max_steps
        if max_steps is not None:
            step_counts = np.linspace(0, max_steps, _CURVE_POINTS_FOR_STEPS + 1)
            return np.unique(step_counts.astype(np.int64))[1:]
        if self.allotted_evaluations is None:
            return np.append(self.settings.count_evaluations(self.curve_iterations[:-1]), self.budget)
        return _build_log_grid(self.budget, _CURVE_POINTS_PER_DECADE)

    @property
    def front_iterations(self) -> np.ndarray:
        """The iterations after which a front is recorded. They are denser early, where it changes most."""
        fractions = np.linspace(0, 1, _FRONT_RECORD_COUNT) ** 2
        return np.unique(np.ceil(fractions * self.settings.iterations).clip(min=1).astype(np.int64))

    def with_options(self, **changes: Any) -> Method:
        """A copy with `changes` to its options, and with the plan that those give on its problem."""
        return replace(self, options=replace(self.options, **changes)).with_planning(self.planning)

    def with_planning(self, planning: PlanningOptions) -> Method:
        """A copy with `planning`, and with the plan that its options then give on its problem."""
        options = self.options
        if planning.allows_unknown_length:  # `build_method` has adapted these to a search of fixed length
            options = replace(options, tolerance=self.config.tolerance)
            if self.has_default_budget:
                options = replace(options, max_evaluations=None)
        plan = plan_single_run(self.problem, options, planning)
        planned_evaluations = plan.settings.count_evaluations(plan.settings.iterations)
        if planned_evaluations < (self.allotted_evaluations or 0):
            # The plan rounded down to whole iterations. Add one, which the `EvaluationCounter` truncates.
            particles = plan.settings.particles
            options = replace(options, particles=particles, max_evaluations=planned_evaluations + particles)
            plan = plan_single_run(self.problem, options, planning)
        return replace(self, plan=plan, planning=planning)


def _build_log_grid(maximum: int, points_per_decade: int) -> np.ndarray:
    """Distinct, logarithmically spaced integers from 1 to `maximum`."""
    exponents = np.arange(0, np.log10(maximum), 1 / points_per_decade)
    return np.unique(np.append(np.round(10**exponents), maximum)).astype(np.int64)


def plan_single_run(
    problem: Problem, options: Options, planning: PlanningOptions = _DEFAULT_PLANNING
) -> SearchPlan:
    """Validates `options` for all runs of `problem`, and returns the plan of one."""
    if problem.policy_task is None:
        # `adapt_method_to_task` rejects `max_steps` on a function, with a message that names the config key.
        options = replace(options, max_steps=None)
    if problem.objective_count == 1:  # the key may be meant for another task
        options = replace(options, front_size=None)
    run_count = problem.run_count or 1
    if problem.initial_points is not None and problem.initial_points.ndim == 3:
        run_count = len(problem.initial_points)
    plan = plan_search(
        problem,
        replace(options, runs=run_count),
        planning.workers_per_trial * run_count,
        allows_unknown_length=planning.allows_unknown_length,
    )
    return plan.with_settings(runs=1)
