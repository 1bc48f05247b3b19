"""A problem of an experiment, together with the config that it was built from."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchswarm.policies.task import PolicyTask
from torchswarm.problem.constraints import ConstraintSet
from torchswarm.problem.problem import Problem, build_problem
from torchswarm.space.variables import Choice
from torchswarm.studies.config.schema import Config, TaskConfig
from torchswarm.studies.config.suites import SuiteFunction
from torchswarm.studies.config.task_bounds import TaskBounds


@dataclass(frozen=True, eq=False)
class Task:
    """One problem of one size and one budget. `task_builder.build_tasks` creates these.

    Attributes:
        name: The label in results and reports, such as "rastrigin_d10".
        problem: Never noisy, so a policy runs on fixed episodes. `adapt_method_to_task` applies `noisy`.
        config: The shared `task` keys with this task's overrides.
        constraints, equalities: The user's objects. `problem` holds only adapters for its own domain.
        suite_function: The objective, if it belongs to a benchmark suite.
        budget: The evaluations per trial, if `evaluations_per_dim` replaces the methods' own budgets.
    """

    name: str
    problem: Problem
    config: TaskConfig
    constraints: Sequence[object] = ()
    equalities: Sequence[object] = ()
    suite_function: SuiteFunction | None = None
    budget: int | None = None

    @property
    def dim(self) -> int:
        return self.problem.domain.dim

    @property
    def policy(self) -> PolicyTask | None:
        return self.problem.policy_task

    @property
    def row_count(self) -> int | None:
        """The number of trials, if each has its own data, bounds or initial points."""
        initial_points = self.problem.initial_points
        if initial_points is not None and initial_points.ndim == 3:
            return len(initial_points)
        return self.problem.run_count

    @property
    def is_error_from_optimum(self) -> bool:
        """Whether the objective's values are errors from a known optimum."""
        return self.suite_function is not None and self.suite_function.is_error

    @property
    def hidden_label(self) -> str | None:
        """A policy's hidden layer sizes, such as "16x16" or "none". None for a function."""
        if self.policy is None:
            return None
        return "x".join(map(str, self.policy.hidden)) or "none"

    @functools.cached_property
    def all_constraints(self) -> ConstraintSet | None:
        """The constraints including the linear equalities, for a method that does not project its points."""
        unprojected = replace(self.problem, linear_equalities=None).with_functions(
            None,
            self.constraints,
            self.equalities,
            vectorized=self.config.vectorized,
            numpy=self.config.numpy,
            may_project=False,
        )
        return unprojected.constraints

    def count_trials(self, config: Config) -> int:
        return self.row_count or config.trials

    def describe_variables(self) -> dict[str, Any]:
        """For each declared variable: "Real", "Integer", or a list of a `Choice`'s values."""
        variables = self.problem.domain.variables
        if variables is None:
            return {}
        descriptions: dict[str, Any] = {}
        for index, variable in enumerate(variables.entries):
            name = str(variables.get_key(index))
            if isinstance(variable, Choice):
                descriptions[name] = [_to_json_value(value) for value in variable.values]
            else:
                descriptions[name] = type(variable).__name__
        return descriptions

    def build_problem_on_new_episodes(self, noisy: bool | None) -> Problem:
        """The policy's problem as `minimize` builds it, which is unbounded unless the config sets bounds."""
        if self.config.bounds is not None:
            return replace(self.problem, noisy=noisy)
        return build_configured_problem(
            self.policy, None, self.config, self.constraints, self.equalities, noisy=noisy
        )


def build_configured_problem(
    objective: Callable[..., Any] | None,
    bounds: TaskBounds | None,
    config: TaskConfig,
    constraints: Sequence[object],
    equalities: Sequence[object],
    **keywords: Any,
) -> Problem:
    """Calls `build_problem` with the keys of `config` that it takes unchanged, and with `keywords`."""
    return build_problem(
        objective,
        bounds,
        x0=config.x0,
        y0=config.y0,
        objectives=config.objectives,
        maximize=config.maximize,
        constraints=constraints,
        equalities=equalities,
        integers=config.integers,
        vectorized=config.vectorized,
        numpy=config.numpy,
        **keywords,
    )


def _to_json_value(value: object) -> int | float | str:
    """Keeps an integer or a finite float, and converts any other value to text."""
    if type(value) is int:
        return value
    if type(value) is float and math.isfinite(value):
        return value
    return str(value)
