"""Validates the options, and resolves their defaults for a problem."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.api import front, horizon, policy_options
from torchswarm.api.coefficients import resolve_coefficients
from torchswarm.api.options import DEFAULT_ITERATIONS, DEFAULT_PARTICLES, Options
from torchswarm.controllers.learned import is_default_controller
from torchswarm.controllers.registry import resolve_controller
from torchswarm.controllers.sizing import (
    adapt_settings,
    choose_descent_count,
    choose_parallel_particle_count,
    choose_particle_count,
    should_use_surrogate,
)
from torchswarm.problem.problem import Problem
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.moves.substitution import can_use_gradients
from torchswarm.swarm.moves.velocity import Velocity
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.boundaries import BOUNDARY_RULES, OPEN
from torchswarm.swarm.stopping import StoppingCriteria
from torchswarm.validation import MAX_INT32, resolve_seed, validate_choice, validate_integer, validate_real

_FLOAT32_EQUALITY_TOLERANCE = 1e-4  # the default of 1e-6 is within float32's rounding


class SearchPlan(NamedTuple):
    """How a problem is searched."""

    settings: Settings
    controller: Controller
    schedule: Tensor | None = None  # [iterations, 3]: factors of inertia, cognitive and social
    move: Move | None = None  # the swarm's own; None is the particle swarm's
    is_reusable: bool = False  # whether the settings and the controller's name determine the engine

    def with_settings(self, **changes: Any) -> SearchPlan:
        return self._replace(settings=replace(self.settings, **changes))


class _Budget(NamedTuple):
    particles: int
    iterations: int
    unevaluated_points: int = 0  # points of the last iteration that the budget does not cover

    @property
    def evaluations(self) -> int:
        return self.particles * self.iterations - self.unevaluated_points


def plan_search(
    problem: Problem, options: Options, worker_count: float = 1, *, allows_unknown_length: bool = False
) -> SearchPlan:
    """Returns the plan for `options`.

    Args:
        problem, options: What is searched, and how.
        worker_count: The number of points that are evaluated at the same time.
        allows_unknown_length: Whether the default controller may search until convergence, and with growing
            horizons. Otherwise it plans for the stated budget, or for the default one.
    """
    for name in ("constriction", "history", "record_positions", "record_leaders"):
        validate_choice(name, getattr(options, name), (True, False))
    _validate_positive("speed_limit", options.speed_limit)
    has_only_names = isinstance(options.topology, str | None) and options.move is None
    episodes = 0
    anneals = False
    is_noisy = bool(problem.noisy)
    task = problem.policy_task
    if problem.objective_count > 1:
        options = front.apply_front_defaults(problem, options)
    elif task is not None:
        episodes = policy_options.count_new_episodes(task, problem, options)
        options = policy_options.apply_policy_defaults(task, problem, options, episodes)
        anneals = policy_options.should_anneal(task, problem, options, episodes)
        is_noisy = episodes > 0
    elif options.max_steps is not None:
        raise ValueError("max_steps counts the steps of a simulation, so it needs a PolicyTask")

    runs = _count_runs(problem, options)
    controller = _choose_controller(options)
    is_open = (
        allows_unknown_length
        and is_default_controller(controller)
        and task is None
        and not is_noisy
        and horizon.has_unknown_length(options, problem.domain.dim)
    )
    stopping = _build_stopping_criteria(options, has_steps=episodes > 0, is_open=is_open)
    if is_open:
        options = horizon.apply_open_defaults(problem, options, worker_count / runs)
    if problem.gradient is not None and not can_use_gradients([options.move, *controller.moves]):
        raise ValueError(
            "jac can't be set with this topology or move, which uses no gradients: keep the default "
            "controller, or pass move=ts.moves.QuasiNewton()"
        )
    budget = _choose_budget(problem, options, controller, is_noisy, worker_count / runs)
    _validate_initial_points(problem, runs, budget.particles)
    known_particles = min(_count_known_points(problem), budget.particles)
    dtype = options.get_dtype()
    coefficients, schedule = resolve_coefficients(options, budget.iterations)
    settings = Settings(
        particles=budget.particles,
        iterations=budget.iterations,
        runs=runs,
        first_run=validate_integer("first_run", options.first_run, 0, MAX_INT32 - runs),
        seed=resolve_seed(options.seed),
        dtype=dtype,
        walls=validate_choice("walls", options.walls, [*BOUNDARY_RULES, OPEN]),
        coefficients=coefficients,
        speed_limit=options.speed_limit and float(options.speed_limit),
        failure_threshold=validate_integer("failure_threshold", options.failure_threshold, 0),
        maximize=problem.maximize,
        stopping=stopping,
        record_curve=bool(options.history or options.record_positions or options.record_leaders),
        record_leaders=bool(options.record_leaders),
        record_positions=bool(options.record_positions),
        unevaluated_points=budget.unevaluated_points,
        known_points=_count_known_points(problem),
        equality_tolerance=_choose_equality_tolerance(options, dtype),
        noisy=is_noisy,
        use_surrogate=_uses_surrogate(problem, controller, budget.evaluations - known_particles),
        episodes_per_point=episodes,
        anneals=anneals,
        uses_gradients=problem.gradient is not None,
        reserves_decisions=is_default_controller(controller),
        maximized_objectives=problem.maximized_objectives,
        front_size=front.resolve_front_size(problem, options),
    )
    if is_open:
        first_horizon = horizon.choose_first_horizon(settings, problem.domain.dim)
        detects_noise = problem.noisy is None and stopping.patience is None
        settings = replace(settings, first_horizon=first_horizon, detects_noise=detects_noise)
    if problem.objective_count > 1:
        settings = replace(settings, avoids_duplicates=bool(problem.domain.is_integer.all()))
    elif controller.moves or (options.move is not None and options.move.independent):
        settings = adapt_settings(problem.domain, settings)
    is_reusable = has_only_names and schedule is None and problem.data is None and not settings.known_points
    return SearchPlan(settings, controller, schedule, options.move, is_reusable)


def _validate_positive(name: str, value: float | None) -> None:
    if value is not None and validate_real(name, value) <= 0:
        raise ValueError(f"{name}={value!r} must be above 0, or None")


def _build_stopping_criteria(options: Options, has_steps: bool, is_open: bool) -> StoppingCriteria:
    """On fixed episodes, `max_steps` has already become a number of iterations."""
    _validate_positive("max_time", options.max_time)
    tolerance = validate_real("tolerance", options.tolerance, 0)
    if tolerance and options.patience is None and not is_open:
        raise ValueError(
            f"tolerance={options.tolerance!r} needs patience, the number of iterations without a larger "
            "improvement after which a run stops, as only the default controller on a noise-free function "
            "tests for convergence; to stop at a value, pass target"
        )
    return StoppingCriteria(
        target=None if options.target is None else validate_real("target", options.target),
        patience=None if options.patience is None else validate_integer("patience", options.patience),
        tolerance=tolerance,
        max_steps=int(options.max_steps) if options.max_steps and has_steps else None,
        max_time=None if options.max_time is None else float(options.max_time),
        at_convergence=is_open and horizon.should_stop_at_convergence(options),
    )


def _choose_equality_tolerance(options: Options, dtype: torch.dtype) -> float:
    if options.equality_tolerance is not None:
        return validate_real("equality_tolerance", options.equality_tolerance, 0)
    return _FLOAT32_EQUALITY_TOLERANCE if dtype == torch.float32 else Settings.equality_tolerance


def _count_runs(problem: Problem, options: Options) -> int:
    runs = validate_integer("runs", options.runs)
    if problem.run_count is None:
        return runs
    if runs not in (Options.runs, problem.run_count):
        source = "bounds" if problem.data is None else "data"
        raise ValueError(f"these must agree: runs ({runs}), the rows of {source} ({problem.run_count})")
    return problem.run_count


def _count_known_points(problem: Problem) -> int:
    return 0 if problem.initial_values is None else problem.initial_values.shape[-1]


def _validate_initial_points(problem: Problem, runs: int, particles: int) -> None:
    points = problem.initial_points
    particles = max(particles, _count_known_points(problem))
    if points is not None and (points.shape[:-2] not in ((), (runs,)) or points.shape[-2] > particles):
        dim = problem.domain.dim
        raise ValueError(
            f"x0 has shape {list(points.shape)}, not [{dim}] or [at most {particles}, {dim}], "
            f"nor one such matrix for each of {runs} runs"
        )


def _choose_controller(options: Options) -> Controller:
    overrides = options.get_velocity_overrides()
    if options.move is not None:
        if not isinstance(options.move, Move):
            raise TypeError(f"move={options.move!r:.80} must be an instance of a Move")
        if overrides:
            raise ValueError(f"{overrides[0]} can't be set with a move, which has its own parameters")
        overrides = ["move"]
    topology = options.topology
    if topology is None:
        topology = "local" if options.specifies_move else "learned"
    controller = resolve_controller(topology)
    if overrides and controller.sets_coefficients:
        raise ValueError(f"{overrides[0]} can't be set, as this topology's controller sets the coefficients")
    if options.limits_speed:
        for move in filter(None, (options.move, *controller.moves)):
            if move.built_in and not isinstance(move, Velocity):
                raise ValueError(
                    f"speed_limit={options.speed_limit!r} can't be set with the move {type(move).__name__}, "
                    'which has no velocity: pass a topology such as "local", and no move'
                )
    return controller


def _uses_surrogate(problem: Problem, controller: Controller, evaluations: int) -> bool:
    return (
        problem.data is None
        and problem.gradient is None
        and is_default_controller(controller)
        and should_use_surrogate(problem.domain, evaluations)
    )


def _choose_budget(
    problem: Problem, options: Options, controller: Controller, is_noisy: bool, workers_per_run: float
) -> _Budget:
    has_only_evaluations = options.particles is None and options.iterations is None
    has_default_search = is_default_controller(controller) or problem.objective_count > 1
    if has_only_evaluations and options.max_evaluations is not None and has_default_search:
        evaluations = validate_integer(
            "max_evaluations", options.max_evaluations, 1, DEFAULT_PARTICLES * MAX_INT32
        )
        uses_surrogate = _uses_surrogate(problem, controller, evaluations)
        particles = choose_particle_count(problem.domain.dim, evaluations, uses_surrogate, is_noisy)
        if problem.gradient is not None and problem.domain.is_continuous:
            particles = choose_descent_count(problem.domain.dim, evaluations)
        if problem.objective_count > 1:
            particles = front.choose_front_particle_count(evaluations, problem.objective_count)
        particles = max(particles, choose_parallel_particle_count(workers_per_run, evaluations))
        if problem.initial_values is not None:
            evaluations += min(_count_known_points(problem), particles)  # those are not evaluated
        elif problem.initial_points is not None:
            particles = max(particles, min(problem.initial_points.shape[-2], evaluations))
        return _Budget(
            particles, iterations=-(-evaluations // particles), unevaluated_points=-evaluations % particles
        )

    particles = (
        DEFAULT_PARTICLES if options.particles is None else validate_integer("particles", options.particles)
    )
    if options.particles is None and workers_per_run > 1:
        max_evaluations = MAX_INT32
        if options.max_evaluations is not None:
            max_evaluations = validate_integer("max_evaluations", options.max_evaluations, 1, 2**63)
        particles = max(particles, choose_parallel_particle_count(workers_per_run, max_evaluations))
    iteration_limits = []
    if options.iterations is not None:
        iteration_limits.append(validate_integer("iterations", options.iterations))
    if options.max_evaluations is not None:
        evaluations = validate_integer(
            "max_evaluations", options.max_evaluations, particles, particles * MAX_INT32
        )
        iteration_limits.append((evaluations + min(_count_known_points(problem), particles)) // particles)
    return _Budget(particles, min(iteration_limits, default=DEFAULT_ITERATIONS))
