"""`Problem`, the immutable description of what is optimized, and the validation that builds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchswarm.objectives.objective import Objective
from torchswarm.policies import search_box
from torchswarm.policies.task import PolicyTask
from torchswarm.problem import several_objectives
from torchswarm.problem.constraints import (
    ConstraintSet,
    LinearSystem,
    extract_linear_equalities,
    to_constraint_list,
)
from torchswarm.problem.data import Data
from torchswarm.problem.function_adapter import CallConvention, build_objective
from torchswarm.problem.gradients import Gradient, build_gradient, is_gradient_given
from torchswarm.space.domain import Domain
from torchswarm.space.linear import is_linear
from torchswarm.space.normalization import ObservationNormalizer
from torchswarm.space.space import Space
from torchswarm.swarm.settings import Settings
from torchswarm.validation import validate_array, validate_choice


class PointwiseFunction(Protocol):
    """A function that keeps the value of each point until the whole batch is evaluated."""

    def get_finished_values(self) -> tuple[int, dict[int, Tensor | None]]: ...
    def clear_finished_values(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Problem:
    """What is optimized, independent of the swarm's size, budget, dtype and device. See `build_problem`.

    Attributes:
        domain: The variables and their bounds.
        objective: None if the user evaluates the points, by ask and tell.
        constraints: All but those in `linear_equalities`.
        gradient: The source of the objective's true gradient, if `jac` gives one.
        linear_equalities: Every point is projected onto these before it is evaluated.
        data: A row for each run.
        initial_points: [n, D], or [runs, n, D].
        initial_values: The objective's values at `initial_points`, if those are known: [n], or [runs, n].
        maximize: Whether higher values are better.
        noisy: Whether the values are random. None leaves that to a `PolicyTask` and its budget.
        normalization: Set in a policy search without bounds, whose positions are changes to base weights.
        hard_bounds: [2, D]: the points are clipped to these, where `domain` only says where they start.
        maximized_objectives: With several objectives, whether each is maximized. `maximize` is then false.
    """

    domain: Domain
    objective: Objective | None = None
    constraints: ConstraintSet | None = None
    linear_equalities: LinearSystem | None = None
    data: Data | None = None
    initial_points: np.ndarray | None = None
    maximize: bool = False
    noisy: bool | None = None
    normalization: search_box.WeightNormalization | None = None
    hard_bounds: Tensor | None = None
    initial_values: np.ndarray | None = None
    gradient: Gradient | None = None
    maximized_objectives: tuple[bool, ...] = ()

    @property
    def objective_count(self) -> int:
        return len(self.maximized_objectives) or 1

    @property
    def run_count(self) -> int | None:
        """The number of runs, if each has its own data or bounds."""
        if self.data is not None:
            return self.data.row_count
        return len(self.domain.bounds) if self.domain.has_bounds_per_run else None

    @property
    def policy_task(self) -> PolicyTask | None:
        return self.objective if isinstance(self.objective, PolicyTask) else None

    def get_pointwise_functions(self) -> dict[int, PointwiseFunction]:
        """The functions that are not called for whole batches. Index 0 is the objective's."""
        functions: list[Any] = [self.objective]
        if self.constraints is not None:
            functions += self.constraints.functions
        if self.gradient is not None:
            functions.append(self.gradient.function)
        return {index: function for index, function in enumerate(functions) if _is_pointwise(function)}

    def select_runs(self, runs: range) -> Problem:
        """The problem of some of the runs. It shares this one's functions."""
        rows = slice(runs.start, runs.stop)
        initial_points = self.initial_points
        initial_values = self.initial_values
        if initial_points is not None and initial_points.ndim == 3:
            initial_points = initial_points[rows]
            initial_values = None if initial_values is None else initial_values[rows]
        data = self.data and self.data.select_rows(rows)
        return replace(
            self,
            domain=self.domain.select_runs(rows),
            data=data,
            initial_points=initial_points,
            initial_values=initial_values,
        )

    def with_functions(
        self,
        f: Callable[..., Any] | None,
        constraints: Any = None,
        equalities: Any = None,
        *,
        jac: Any = None,
        vectorized: bool | None = None,
        numpy: bool | None = None,
        name: str = "the objective",
        may_project: bool = True,
    ) -> Problem:
        """A copy with another objective and other constraints, which are as in `minimize`.

        With `may_project`, a problem that has no `linear_equalities` takes those among the constraints.
        """
        convention = CallConvention(
            vectorized, numpy, self.domain.structured_variables, self.data is not None, self.objective_count
        )
        gradient = None
        if is_gradient_given(jac) and f is not None:
            f, gradient = build_gradient(f, jac, self.domain, convention, self.noisy)
        objective = None if f is None else build_objective(f, name, convention)
        if (
            objective is not None
            and objective.maximize
            and not all(self.maximized_objectives or [self.maximize])
        ):
            raise ValueError(f"{f} gives returns, where higher is better, so its swarm needs maximize=True")
        if constraints is None and equalities is None:
            return replace(self, objective=objective, gradient=gradient, constraints=None)
        constraint_list = to_constraint_list(constraints)
        equality_list = to_constraint_list(equalities)
        stated_system = extract_linear_equalities(constraint_list, equality_list, self.domain)
        projected_system = self.linear_equalities
        if projected_system is None and may_project:
            projected_system = stated_system
        is_projected = bool(stated_system and projected_system and stated_system.equals(projected_system))
        uses_autograd = gradient is not None and gradient.is_autograd
        remaining = ConstraintSet(
            constraint_list, equality_list, self.domain, convention, is_projected, uses_autograd
        )
        return replace(
            self,
            objective=objective,
            gradient=gradient,
            constraints=remaining or None,
            linear_equalities=projected_system,
        )


def build_problem(
    f: Callable[..., Any] | None,
    bounds: Any = None,
    *,
    x0: Any = None,
    y0: Any = None,
    objectives: int | None = None,
    maximize: bool | Sequence[bool] | None = None,
    jac: Any = None,
    constraints: Any = None,
    equalities: Any = None,
    linear_equalities: Any = None,
    integers: Any = None,
    data: Any = None,
    noisy: bool | None = None,
    vectorized: bool | None = None,
    numpy: bool | None = None,
    name: str = "the objective",
) -> Problem:
    """Validates the arguments, which are those of `minimize`. `name` stands for `f` in error messages."""
    maximized_objectives = several_objectives.parse_directions(f, objectives, maximize)
    if maximized_objectives:
        several_objectives.refuse_arguments(
            len(maximized_objectives), y0=y0, noisy=noisy or None, jac=jac if is_gradient_given(jac) else None
        )
        noisy = False
        maximize = None
    validate_choice("maximize", maximize, (True, False, None))
    validate_choice("noisy", noisy, (True, False, None))
    normalization = None
    if isinstance(f, PolicyTask):
        if y0 is not None:
            raise ValueError("y0 can't be set with a PolicyTask, whose returns depend on the episodes")
        if maximize is not None and not maximize:
            raise ValueError("maximize=False can't be set, as a PolicyTask is always maximised")
        if bounds is None:
            noisy = f.noisy if noisy is None else noisy
            bounds, x0, normalization = search_box.choose_search_box(f, x0, noisy)
    if maximize is None:
        maximize = isinstance(f, Objective) and f.maximize and not maximized_objectives

    domain = Domain(bounds, integers, x0)
    if maximized_objectives and domain.is_unbounded:
        raise ValueError(f"infinite bounds can't be set with objectives={len(maximized_objectives)}")
    rows = None if data is None else Data.from_user_data(data)
    run_count = _count_runs(domain, rows)
    initial_points = domain.parse_initial_points(x0, run_count)
    initial_values = None
    if y0 is not None:
        initial_points, initial_values = _parse_initial_values(y0, initial_points, rows)
    problem = Problem(
        domain,
        linear_equalities=_parse_linear_equalities(linear_equalities, domain),
        data=rows,
        initial_points=initial_points,
        initial_values=initial_values,
        maximize=bool(maximize),
        noisy=noisy,
        normalization=normalization,
        maximized_objectives=maximized_objectives,
    )
    return problem.with_functions(
        f, constraints, equalities, jac=jac, vectorized=vectorized, numpy=numpy, name=name
    )


def build_space(problem: Problem, settings: Settings, device: torch.device) -> Space:
    """The encoding of `problem`'s points for a new swarm with these `settings`."""
    run_numbers = range(settings.first_run, settings.first_run + settings.runs)
    space = Space(problem.domain, settings.dtype, device, settings.seed, run_numbers)
    space.set_linear_equalities(problem.linear_equalities)
    if (normalization := problem.normalization) is not None:
        base_weights = normalization.base_weights.to(space.low)
        space.set_normalizer(
            ObservationNormalizer(base_weights, normalization.input_layers, normalization.observation_count)
        )
    return space


def _is_pointwise(function: Objective | None) -> bool:
    return function is not None and function.is_pointwise


def _count_runs(domain: Domain, data: Data | None) -> int | None:
    if not domain.has_bounds_per_run:
        return None if data is None else data.row_count
    if data is not None and data.row_count != len(domain.bounds):
        raise ValueError(
            f"these must agree: the rows of data ({data.row_count}), "
            f"the rows of bounds ({len(domain.bounds)})"
        )
    return len(domain.bounds)


def _parse_initial_values(
    y0: Any, points: np.ndarray | None, data: Data | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `points` [..., n, D] and `y0` [..., n]. With `data`, both have an axis of runs."""
    if points is None:
        raise ValueError("y0 needs x0, the points at which the objective has those values")
    values = validate_array("y0", y0)
    if data is not None and points.ndim == 2:
        points = np.repeat(points[None], data.row_count, axis=0)
    shape = points.shape[:-1]
    if values.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(f"y0 has shape {list(values.shape)}; expected {list(shape)}, a value for each point")
    return points, values.reshape(shape)


def _parse_linear_equalities(linear_equalities: Any, domain: Domain) -> LinearSystem | None:
    if linear_equalities is None:
        return None
    equalities = to_constraint_list(linear_equalities)
    system = extract_linear_equalities([], equalities, domain)
    if system is None or not all(map(is_linear, equalities)):
        raise TypeError(f"linear_equalities={linear_equalities!r:.80} must be `LinearConstraint`s")
    return system
