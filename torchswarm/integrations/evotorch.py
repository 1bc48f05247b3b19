"""PSO as an EvoTorch searcher, and policy tasks as EvoTorch problems."""

from __future__ import annotations

import math
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import torch
from evotorch import Problem, Solution, SolutionBatch
from evotorch.algorithms.searchalgorithm import SearchAlgorithm, SinglePopulationAlgorithmMixin
from torch import Tensor

from torchswarm.api.front import get_fronts
from torchswarm.api.options import Options
from torchswarm.api.plan import plan_search
from torchswarm.api.result import get_best_values
from torchswarm.api.run_loop import RunLoop
from torchswarm.api.swarm import Swarm
from torchswarm.objectives.objective import Objective
from torchswarm.policies.networks import Policy
from torchswarm.policies.search_box import FIXED_EPISODE_BOUNDS
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.problem import Problem as SearchProblem
from torchswarm.problem.problem import build_problem
from torchswarm.space.normalization import decode_weights
from torchswarm.space.space import Space
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.boundaries import OPEN
from torchswarm.swarm.steps.episodes import get_buffers
from torchswarm.validation import validate_integer, validate_seed

_SET_BY_THE_PROBLEM = ("particles", "runs", "device", "dtype", "objectives", "maximize", "data")
_PROBLEM_KEYWORDS = ("x0", "integers", "noisy", "linear_equalities")
# NEProblem starts all weights within ±1e-5, for searchers that bring their own spread.
_MIN_INITIAL_WIDTH = 1e-4


class _EvoTorchObjective(Objective):
    """Evaluates points in an EvoTorch problem, and leaves them with their values in `population`.

    Only this module uses EvoTorch's private interfaces.
    """

    def __init__(self, problem: Problem, popsize: int) -> None:
        self.problem = problem
        self.objective_count = len(problem.senses)
        self.population = SolutionBatch(problem, popsize, empty=True)
        # The problem's own record goes by single values, so it would keep a lucky or infeasible solution.
        self.updates_record = True
        function = problem.task if isinstance(problem, PolicyProblem) else problem._objective_func
        self._compiled = function if isinstance(function, Objective) else None
        self.traces = None if self._compiled is None else self._compiled.traces

    @property
    def has_custom_initializer(self) -> bool:
        return type(self.problem)._fill is not Problem._fill

    def __call__(self, points: Tensor) -> Tensor:
        batch = self.population
        if len(points) < len(batch):  # `keep_feasible` has excluded some points
            batch = SolutionBatch(self.problem, len(points), empty=True)
        batch.access_values(keep_evals=True).copy_(points)
        # The problem's record of its best breaks on NaN, so it is shown the finite solutions alone.
        keeps_record = self.problem._store_solution_stats
        self.problem._store_solution_stats = False
        try:
            self.problem.evaluate(batch)
        finally:
            self.problem._store_solution_stats = keeps_record
        values = self._get_values(batch)
        self.record_solutions(batch)
        if batch is not self.population:
            self.population = SolutionBatch.cat(
                [batch, self._create_unevaluated(len(self.population) - len(batch))]
            )
        return values

    def verify(self, points: Tensor, scale: Tensor | float = 1.0) -> None:
        if self._compiled is not None:
            self._compiled.verify(points.to(self.problem.dtype), scale)

    def show_population(self, points: Tensor, values: Tensor) -> None:
        """Fills `population` with points that were evaluated without the problem."""
        self.population.set_values(points)
        self.population.set_evals(values)

    def record_solutions(self, batch: SolutionBatch) -> None:
        """Offers evaluated solutions to the problem's record of its best, if the problem keeps one."""
        values = self._get_values(batch)
        keeps_record = self.problem._store_solution_stats
        if self.updates_record and (keeps_record or (keeps_record is None and values.is_cpu)):
            self._update_record(batch, values)

    def clear_record(self) -> None:
        self.problem._best = None

    def _get_values(self, batch: SolutionBatch) -> Tensor:
        """Returns a view [n] or [n, objectives], without any extra data of the evaluations."""
        return batch.access_evals()[:, : self.objective_count].squeeze(1)

    def _create_unevaluated(self, count: int) -> SolutionBatch:
        batch = SolutionBatch(self.problem, count, empty=True)
        batch.access_values().fill_(math.nan)
        return batch

    def _update_record(self, batch: SolutionBatch, values: Tensor) -> None:
        if not math.isfinite(values.sum()):
            columns = values.view(len(values), -1)
            for column, sense in zip(columns.T, self.problem.senses, strict=True):
                column.nan_to_num_(-math.inf if sense == "max" else math.inf, math.inf, -math.inf)
            finite_rows = columns.isfinite().all(1).nonzero()[:, 0]
            if not len(finite_rows):
                return
            batch = batch.take(finite_rows)
        self.problem.status.update(self.problem._get_best_and_worst(batch))


def _get_direct_task(problem: Problem) -> PolicyTask | None:
    """Returns the task of a `PolicyProblem` whose evaluation does nothing but call that task."""
    if type(problem) is not PolicyProblem or problem.num_actors:
        return None
    if len(problem.before_eval_hook) or len(problem.after_eval_hook):
        return None
    return problem.task if problem.dtype == problem.eval_dtype else None


class _InitialBox(NamedTuple):
    bounds: Any
    x0: Tensor | None = None
    is_open: bool = False  # whether `bounds` only say where the particles start
    hard_bounds: Tensor | None = None  # [2, D]: the problem's bounds, if some are infinite


def _to_pairs(problem: Problem, low: Any, high: Any) -> Tensor | None:
    """[D, 2], in float64."""
    if low is None:
        return None
    sides = [
        torch.as_tensor(side).as_subclass(Tensor).expand(problem.solution_length) for side in (low, high)
    ]
    return torch.stack(sides, 1).to("cpu", torch.float64)


def _choose_initial_box(objective: _EvoTorchObjective, seed: int, initial_bounds: Any) -> _InitialBox:
    """The swarm's box, and the points that start it where the problem's initializer does."""
    problem = objective.problem
    popsize = len(objective.population)
    bounds = _to_pairs(problem, problem.lower_bounds, problem.upper_bounds)
    initial = _to_pairs(
        problem, *(initial_bounds or (problem.initial_lower_bounds, problem.initial_upper_bounds))
    )
    x0 = None
    if initial is None or (objective.has_custom_initializer and not initial_bounds):
        x0 = problem.generate_values(popsize).to("cpu", torch.float64)
        initial = torch.stack(x0.aminmax(dim=0), 1)
    if bounds is not None and bounds.isfinite().all():
        if x0 is None and not initial.equal(bounds):
            fractions = torch.rand(popsize, len(initial), generator=torch.Generator().manual_seed(seed))
            x0 = initial[:, 0].lerp(initial[:, 1], fractions.double()).clamp(*bounds.T)
        return _InitialBox(bounds, x0)
    if not initial_bounds and initial.diff().max() < _MIN_INITIAL_WIDTH:
        initial = initial + initial.new_tensor([-1, 1])
        x0 = None
    return _InitialBox(initial, x0, is_open=True, hard_bounds=None if bounds is None else bounds.T)


class _Generation(NamedTuple):
    """Decodes a generation on new episodes, whose policies are only computed if somebody reads them."""

    observation_sums: Tensor | None  # before the generation, which then updates them

    @classmethod
    def from_swarm(cls, swarm: Swarm) -> _Generation:
        statistics = swarm.engine.state.observation_statistics
        return cls(None if statistics is None else statistics.sums.clone())

    def read(self, swarm: Swarm) -> tuple[Tensor, Tensor]:
        """Returns the policies and their mean returns."""
        state = swarm.engine.state
        returns = get_buffers(state).returns[0]
        normalizer = swarm.space.normalizer
        if normalizer is None or self.observation_sums is None:
            return swarm.space.to_points(state.position)[0], returns
        sums = self.observation_sums
        return decode_weights(state.position[0], normalizer.base_weights, normalizer.layers, sums), returns


class PSO(SearchAlgorithm, SinglePopulationAlgorithmMixin):
    """The swarm as an EvoTorch searcher.

    It takes the options of `minimize`, except `runs` and `data`. Pass `iterations` if you call `step`
    yourself. With constraints or noise, the status `best` comes from the swarm, and the problem keeps none.
    NaN is never `best`. With several objectives, the status `front` is a `SolutionBatch` of the Pareto set.

    A `PolicyProblem` keeps its fixed episodes with `noisy=False`, `episodes`, actors, a subclass, or
    evaluation hooks that exist when the searcher is created. On new episodes, and without loggers, hooks or
    stopping criteria, `run` stays in the kernels until its last generation.

    Args:
        problem: Any real-valued one. Without finite bounds there are no walls.
        popsize: The number of particles.
        seed: By default the problem draws one.
        initial_bounds: Where the particles start. By default the problem's own, or ±1 where those are all but
            a point.
        variables: A list or a dict of `Real`, `Integer` and `Choice`, in place of the problem's bounds. A
            solution holds a choice's index.
        constraints, equalities, options: As in `minimize`, apart from those that the problem settles. A
            `PolicyProblem` with random episodes is searched on new ones, as in `minimize`.
    """

    _loop: RunLoop | None
    _first_step_datetime: datetime | None  # inherited from `SearchAlgorithm`

    def __init__(
        self,
        problem: Problem,
        *,
        popsize: int = 50,
        seed: int | None = None,
        initial_bounds: Any = None,
        variables: Any = None,
        constraints: Any = None,
        equalities: Any = None,
        **options: Any,
    ) -> None:
        if not (isinstance(problem.dtype, torch.dtype) and problem.dtype.is_floating_point):
            raise ValueError(f"PSO needs a real-valued problem, not dtype={problem.dtype}")
        if conflicts := [name for name in _SET_BY_THE_PROBLEM if name in options]:
            raise TypeError(f"PSO takes {conflicts[0]} from the problem and from popsize, not as an option")
        if problem.is_multi_objective:
            SearchAlgorithm.__init__(self, problem, front=self._get_front)
        else:
            SearchAlgorithm.__init__(
                self, problem, best=self._get_best_solution, best_eval=self._get_best_value
            )
        SinglePopulationAlgorithmMixin.__init__(self)

        popsize = validate_integer("popsize", popsize)
        seed = (
            int(problem.make_randint(1, n=2**62, dtype=torch.int64)) if seed is None else validate_seed(seed)
        )
        self._objective = _EvoTorchObjective(problem, popsize)
        keywords = {name: options.pop(name) for name in _PROBLEM_KEYWORDS if name in options}
        keywords |= {"constraints": constraints, "equalities": equalities}
        task = _get_direct_task(problem)
        plays_new_episodes = keywords.get("noisy")
        if plays_new_episodes is None and task is not None and not problem.is_multi_objective:
            plays_new_episodes = task.noisy and not task.has_explicit_episodes
        # This task is the swarm's own objective, since EvoTorch's `evaluate` can't be given episodes.
        self._episode_task = task if plays_new_episodes else None

        if variables is not None:
            box = _InitialBox(variables)
        elif self._episode_task is not None and not initial_bounds and not problem.has_explicit_bounds:
            box = _InitialBox(None)
        else:
            box = _choose_initial_box(self._objective, seed, initial_bounds)
        maximize = [sense == "max" for sense in problem.senses]
        keywords["objectives"] = len(maximize)
        keywords["maximize"] = maximize if problem.is_multi_objective else maximize[0]
        keywords.setdefault("x0", box.x0)
        search_problem = build_problem(self._episode_task, box.bounds, **keywords)
        if search_problem.domain.dim != problem.solution_length or search_problem.run_count is not None:
            raise ValueError(f"variables must describe one solution of length {problem.solution_length}")
        objective = self._episode_task or self._objective
        self._search_problem = replace(search_problem, objective=objective, hard_bounds=box.hard_bounds)
        has_constraints = (
            search_problem.constraints is not None or search_problem.linear_equalities is not None
        )
        self._objective.updates_record = not (has_constraints or plays_new_episodes)
        self._unread_generation: _Generation | None = None

        if box.is_open:
            options = {"walls": OPEN, "speed_limit": None} | options
        dtype = torch.float64 if torch.float64 in (problem.dtype, problem.eval_dtype) else torch.float32
        keywords = dict(particles=popsize, seed=seed, dtype=dtype, **options)
        self._options = Options.from_keywords("PSO", keywords)
        self._has_budget = self._options.has_budget
        self._create_swarm(self._options)

    def __getstate__(self) -> dict[str, Any]:
        self._objective.population = self.population  # a copy of the swarm lacks the episodes' returns
        return vars(self) | {"_loop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.swarm.problem = self._search_problem  # a copy of a swarm holds no functions

    @property
    def population(self) -> SolutionBatch:
        if self._unread_generation is not None:
            self._objective.show_population(*self._unread_generation.read(self.swarm))
            self._unread_generation = None
        return self._objective.population

    @property
    def is_terminated(self) -> bool:
        return self.swarm.get_stop_reason(self.swarm.end if self._has_budget else 2**31) is not None

    def run(self, num_generations: int, *, reset_first_step_datetime: bool = True) -> None:
        """Ends early once `is_terminated`.

        Unless `iterations` was given, the first run is the budget that schedules and controllers plan for.
        """
        if not self._has_budget and not self.step_count and num_generations >= 1:
            self._create_swarm(replace(self._options, iterations=int(num_generations)))
        if reset_first_step_datetime:
            self.reset_first_step_datetime()
        remaining_count = int(num_generations)
        remaining_count -= self._run_unobserved_generations(remaining_count - 1)
        self._loop = loop = RunLoop(self.swarm, is_stepwise=True)
        for _ in range(remaining_count):
            if self.is_terminated:
                break
            self.step()
        self._verify_generations(loop)
        super().run(0, reset_first_step_datetime=False)  # calls the end-of-run hooks

    def _run_unobserved_generations(self, max_count: int) -> int:
        """Runs generations in the policy's kernel, unless hooks must see each one. Returns their number.

        The caller makes at least one ordinary step afterwards, which sets the status and the population.
        """
        task = _get_direct_task(self.problem)
        swarm = self.swarm
        stopping = swarm.settings.stopping
        hooks = self.before_step_hook, self.after_step_hook, self.log_hook
        is_observed = any(map(len, hooks)) or type(self) is not PSO  # a subclass may override `step`
        may_stop_early = stopping.stops_runs_separately or stopping.max_time is not None
        if self._has_budget:
            max_count = min(max_count, swarm.end - swarm.nit - 1)
        if task is None or is_observed or may_stop_early or max_count < 1:
            return 0

        def create_evaluator(problem: SearchProblem, space: Space, settings: Settings) -> ProblemEvaluator:
            return ProblemEvaluator(replace(problem, objective=task), space, settings)

        self._first_step_datetime = self._first_step_datetime or datetime.now()
        RunLoop(swarm, swarm.nit + max_count, create_evaluator=create_evaluator).run()
        self._steps_count += max_count
        best = self._get_front() if self.problem.is_multi_objective else self._get_best_solution().to_batch()
        self._objective.record_solutions(best)
        return max_count

    def _create_swarm(self, options: Options) -> None:
        plan = plan_search(self._search_problem, options)
        self.swarm = Swarm.from_plan(self._search_problem, plan, self.problem.device)
        self._loop = None

    def _step(self) -> None:
        if self._loop is None:
            self._loop = RunLoop(self.swarm, is_stepwise=True)
        if self._episode_task is not None:
            self._unread_generation = _Generation.from_swarm(self.swarm)
        self._loop.run_iterations(1)
        if self._loop.has_mismatch:
            self._verify_generations(self._loop)

    def _verify_generations(self, loop: RunLoop) -> None:
        """If compiled code has given wrong values, repeats the generations since `loop` began."""
        generation_count = self.swarm.nit
        while not loop.verify_result():
            self._objective.clear_record()
            loop.run_iterations(generation_count - self.swarm.nit)

    def _get_front(self) -> SolutionBatch:
        ((points, values),) = get_fronts(self.swarm.engine)
        batch = SolutionBatch(self.problem, len(points), empty=True)
        batch.set_values(points)
        batch.set_evals(values)
        return batch

    def _get_best_value(self) -> float:
        return float(get_best_values(self.swarm.engine))

    def _get_best_solution(self) -> Solution:
        points = self.swarm.best_points
        batch = SolutionBatch(self.problem, 1, empty=True)
        batch.set_values(points)
        batch.set_evals(points.new_full((1,), self._get_best_value()))
        return batch[0]


class PolicyProblem(Problem):
    """A `PolicyTask` for any EvoTorch searcher.

    Searches on its fixed episodes start in ±10. It tracks `best` on CUDA too; `store_solution_stats=False`
    avoids that synchronization.

    Args:
        name: A `PolicyTask`, or the name for one.
        hidden, episodes, steps: As in `PolicyTask`.
        options: For `Problem`. There are no `bounds` unless given, as CMA-ES, SNES and PGPE refuse them.
    """

    def __init__(
        self,
        name: Any,
        hidden: Any = 8,
        *,
        episodes: int | None = None,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(name, PolicyTask):
            self.task = name
        else:
            self.task = PolicyTask(
                name, hidden, episodes=episodes, steps=steps, seed=options.get("seed") or 0
            )
        self.has_explicit_bounds = any(options.get(name) is not None for name in ("bounds", "initial_bounds"))
        if options.get("bounds") is None:
            options.setdefault("initial_bounds", FIXED_EPISODE_BOUNDS)
        if options.get("store_solution_stats") is None:  # EvoTorch keeps `best` on the CPU alone
            options["store_solution_stats"] = True
        super().__init__(["max"] * self.task.objective_count, solution_length=self.task.dim, **options)

    def _evaluate_batch(self, batch: SolutionBatch) -> None:
        batch.set_evals(self.task(batch.access_values(keep_evals=True)))

    def to_policy(self, solution: Any) -> Policy:
        values = solution if isinstance(solution, Tensor) else solution.values
        return self.task.to_module(values.as_subclass(Tensor))
