"""Converts the problems that a user passes to `train_controller` or `SwarmEnv` into training problems."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchswarm.api.options import VELOCITY_OPTIONS, Options
from torchswarm.api.plan import plan_search
from torchswarm.api.run_loop import RunLoop
from torchswarm.api.swarm import Swarm
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.objectives.objective import Objective
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.problem import Problem, build_problem
from torchswarm.training.problems.training_problem import Curriculum, TrainingProblem
from torchswarm.validation import validate_real

# (f, bounds), (f, bounds, optimum), a `PolicyTask`, or a dict with those keys and options of `minimize`.
ProblemLike = Sequence[Any] | PolicyTask | Mapping[str, Any]
UserProblems = Iterable[ProblemLike] | PolicyTask | Callable[[np.random.Generator], ProblemLike]

# The constants below were chosen empirically.
_DEFAULT_PARTICLES = 20  # training takes thousands of runs, so they are smaller and shorter than `minimize`'s
_DEFAULT_ITERATIONS = 200
_PILOT_RUNS = 4  # runs of the default optimizer, whose best value estimates an unknown optimum
_RELATIVE_ERROR_FLOOR = 1e-12  # as a fraction of the error after the first iteration
_ROUNDING_ULPS = 100  # the error floor is at least this many rounding errors of the optimum
_MIN_ERROR_FLOOR = 1e-300  # keeps the logarithm of the floor finite
_OPTIMUM_TOLERANCE = 1e3  # in error floors; a stated optimum that a pilot run beats by more is rejected

# The arguments of `minimize` that go to `build_problem`. The others are fields of `Options`.
_PROBLEM_KEYWORDS = (
    "bounds",
    "x0",
    "maximize",
    "integers",
    "noisy",
    "vectorized",
    "numpy",
    "constraints",
    "equalities",
    "linear_equalities",
)
_RESERVED_KEYWORDS = ("runs", "first_run", "seed", "topology", "data", "max_steps", "device")


class UserProblem:
    """A user's problem. Pilot runs measure the scale of its costs when it is first drawn.

    Args:
        problem: What is optimized.
        options: The swarm's options.
        optimum: The best value of the objective, or None to estimate it from the pilot runs.
    """

    def __init__(self, problem: Problem, options: Options, optimum: float | None) -> None:
        self._problem = problem
        self._options = options
        self._optimum = optimum

    @classmethod
    def from_problem_like(cls, problem_like: ProblemLike, shared_keywords: Mapping[str, Any]) -> UserProblem:
        """`shared_keywords` holds the arguments of `minimize` that apply unless `problem_like` sets them."""
        keywords = {**shared_keywords, **_to_keywords(problem_like)}
        for name in _RESERVED_KEYWORDS:
            if keywords.pop(name, None) is not None:
                raise ValueError(f"{name} can't be set for a problem that a controller trains on")
        function = keywords.pop("f")
        optimum = keywords.pop("optimum", None)
        problem_keywords = {name: keywords.pop(name, None) for name in _PROBLEM_KEYWORDS}
        problem = build_problem(function, **problem_keywords)
        options = Options(**keywords)
        if options.particles is None:
            options.particles = _DEFAULT_PARTICLES
        if options.iterations is None and options.max_evaluations is None:
            options.iterations = _DEFAULT_ITERATIONS
        return cls(problem, options, optimum)

    def to_training_problem(self, run_count: int) -> TrainingProblem:
        return self._calibrated_problem.with_run_count(run_count)

    @functools.cached_property
    def _calibrated_problem(self) -> TrainingProblem:
        """The problem with the optimum and the error floor that follow from the pilot runs."""
        swarm, initial_cost = self._run_pilot_search()
        settings = swarm.settings
        violations, costs = swarm.engine.state.found.score
        min_violation = violations.min()
        best_cost = costs.where(violations == min_violation, math.inf).min().item()
        if not math.isfinite(best_cost):
            raise ValueError(f"the objective never gave a finite value in {_PILOT_RUNS} pilot runs")

        sign = -1.0 if settings.maximize else 1.0
        if self._optimum is None:
            optimal_cost = best_cost
        else:
            optimal_cost = sign * validate_real("optimum", self._optimum)
        error_floor = _compute_error_floor(initial_cost, optimal_cost, settings.dtype)
        is_optimum_beaten = best_cost < optimal_cost - _OPTIMUM_TOLERANCE * error_floor
        if is_optimum_beaten and min_violation == 0 and not settings.noisy:
            raise ValueError(
                f"optimum={self._optimum!r} is wrong, because a pilot run reached {sign * best_cost}: "
                "correct or omit optimum"
            )
        return TrainingProblem(
            self._problem, settings, sign * optimal_cost, error_floor, options=self._options
        )

    def _run_pilot_search(self) -> tuple[Swarm, float]:
        """Runs the default optimizer. Returns its swarm, and the median best cost after one iteration."""
        defaults = {name: getattr(Options, name) for name in (*VELOCITY_OPTIONS, "speed_limit", "move")}
        options = replace(self._options, runs=_PILOT_RUNS, seed=0, topology=None, **defaults)
        swarm = Swarm.from_plan(self._problem, plan_search(self._problem, options), CPU)
        loop = RunLoop(swarm)
        while True:  # a failed verification resets the swarm, and the search is repeated
            loop.run_iterations(1)
            initial_cost = swarm.engine.state.found.score.cost.median().item()
            loop.run_iterations(swarm.settings.iterations - 1)
            if loop.verify_result():
                return swarm, initial_cost


def build_curriculum(
    problems: UserProblems, shared_keywords: Mapping[str, Any], problem_count: int, run_count: int
) -> Curriculum:
    """Returns a curriculum that draws `problem_count` of `problems`, with `run_count` runs each.

    `problems` is as in `train_controller`, and `shared_keywords` as in `UserProblem.from_problem_like`.
    """
    if callable(problems) and not isinstance(problems, Objective):
        generate_problem = problems

        def draw_from_generator(rng: np.random.Generator) -> list[TrainingProblem]:
            drawn_problems = []
            for _ in range(problem_count):
                user_problem = UserProblem.from_problem_like(generate_problem(rng), shared_keywords)
                drawn_problems.append(user_problem.to_training_problem(run_count))
            return drawn_problems

        return draw_from_generator

    is_single_problem = isinstance(problems, Mapping) or not isinstance(problems, Iterable)
    entries: Any = [problems] if is_single_problem else problems
    user_problems = [UserProblem.from_problem_like(entry, shared_keywords) for entry in entries]
    if not user_problems:
        raise ValueError("problems must hold at least one problem")

    def draw_from_list(rng: np.random.Generator) -> list[TrainingProblem]:
        indices = np.resize(rng.permutation(len(user_problems)), problem_count)  # repeats a short list
        return [user_problems[index].to_training_problem(run_count) for index in indices]

    return draw_from_list


def _to_keywords(problem_like: ProblemLike) -> Mapping[str, Any]:
    if isinstance(problem_like, PolicyTask):
        return {"f": problem_like}
    if isinstance(problem_like, tuple | list) and len(problem_like) in (2, 3) and callable(problem_like[0]):
        return dict(zip(("f", "bounds", "optimum"), problem_like, strict=False))
    if isinstance(problem_like, Mapping) and "f" in problem_like:
        return problem_like
    raise TypeError(
        f"a problem must be (f, bounds), (f, bounds, optimum) or a dict with f, not {problem_like!r:.80}"
    )


def _compute_error_floor(initial_cost: float, optimal_cost: float, dtype: torch.dtype) -> float:
    rounding_error = _ROUNDING_ULPS * torch.finfo(dtype).eps * abs(optimal_cost)
    error_floor = max(rounding_error, _MIN_ERROR_FLOOR)
    if math.isfinite(initial_cost):
        error_floor = max(error_floor, _RELATIVE_ERROR_FLOOR * abs(initial_cost - optimal_cost))
    return error_floor
