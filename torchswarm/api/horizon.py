"""Plans a search whose length is unknown, because it has no budget or its budget is only a limit."""

from __future__ import annotations

from dataclasses import replace

from torchswarm.api.options import DEFAULT_ITERATIONS, DEFAULT_PARTICLES, Options
from torchswarm.controllers.sizing import (
    choose_descent_count,
    choose_open_particle_count,
    choose_parallel_particle_count,
)
from torchswarm.problem.problem import Problem
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.convergence import MIN_HOPPING_HORIZON
from torchswarm.validation import validate_integer

# The evaluations at which a run without a budget ends although it has not converged. Chosen empirically.
_LIMIT_PER_DIM = 20_000
_MIN_LIMIT = DEFAULT_PARTICLES * DEFAULT_ITERATIONS
_MAX_LIMIT = 1_000_000
_UNLIMITED_ITERATIONS = 2**29  # twice a horizon must fit in an int32

# The first search is long enough to solve an easy problem. Chosen on the controller's training problems.
_FIRST_EVALUATIONS_PER_DIM = 50
_MIN_FIRST_HORIZON = 20  # iterations
_FIRST_GRADIENT_HORIZON = 100  # iterations; with true gradients, a step takes one in any dimension


def has_unknown_length(options: Options, dim: int) -> bool:
    """Whether the default controller's horizon grows. Otherwise the controller plans for the whole budget."""
    if not options.has_budget or options.patience is not None or options.tolerance:
        return True
    may_stop_early = options.target is not None or options.max_time is not None
    return may_stop_early and _count_stated_evaluations(options) > _get_default_limit(dim)


def should_stop_at_convergence(options: Options) -> bool:
    """A stated budget is spent unless `tolerance`, without `patience`, asks for the test of convergence."""
    return not options.has_budget or (bool(options.tolerance) and options.patience is None)


def apply_open_defaults(problem: Problem, options: Options, workers_per_run: float) -> Options:
    """Returns `options` with a limit, and with a swarm size that does not depend on a high limit."""
    dim = problem.domain.dim
    is_limit_high = not options.has_budget or _count_stated_evaluations(options) >= _MIN_LIMIT
    if options.particles is None and options.iterations is None and is_limit_high:
        # `patience` counts iterations, so its meaning depends on the swarm size.
        particles = choose_open_particle_count(dim) if options.patience is None else DEFAULT_PARTICLES
        if problem.gradient is not None and problem.domain.is_continuous:
            particles = choose_descent_count(dim, None)
        particles = max(particles, choose_parallel_particle_count(workers_per_run, _MIN_LIMIT))
        if problem.initial_points is not None and problem.initial_values is None:
            particles = max(particles, problem.initial_points.shape[-2])
        options = replace(options, particles=particles)
    if options.has_budget:
        return options
    if options.max_time is not None:
        return replace(options, iterations=_UNLIMITED_ITERATIONS)
    iterations = _get_default_limit(dim) // validate_integer("particles", options.particles)
    return replace(options, iterations=max(iterations, DEFAULT_ITERATIONS))


def choose_first_horizon(settings: Settings, dim: int) -> int:
    """Returns the iterations that a run's first search plans for."""
    if settings.stopping.patience is not None or settings.use_surrogate:
        # A restart would seldom beat the best point within `patience`, and would discard the surrogate model.
        return min(DEFAULT_ITERATIONS, settings.iterations)
    horizon = max(_FIRST_EVALUATIONS_PER_DIM * dim // settings.particles, _MIN_FIRST_HORIZON)
    if settings.uses_gradients:
        may_converge_early = settings.stopping.at_convergence and settings.stopping.target is None
        horizon = _FIRST_GRADIENT_HORIZON if may_converge_early else MIN_HOPPING_HORIZON
    return min(horizon, settings.iterations)


def plan_noisy_search(settings: Settings, iteration: int) -> Settings:
    """Returns the settings with which a search continues once its objective has turned out to be random."""
    stopping = replace(settings.stopping, at_convergence=False)
    noisy_settings = replace(
        settings, stopping=stopping, noisy=True, first_horizon=0, avoids_duplicates=False
    )
    default_end = iteration + max(_MIN_LIMIT // settings.particles, DEFAULT_ITERATIONS)
    if settings.stopping.at_convergence and default_end < settings.iterations:
        return replace(noisy_settings, iterations=default_end, unevaluated_points=0)
    return noisy_settings


def _get_default_limit(dim: int) -> int:
    return min(max(_LIMIT_PER_DIM * dim, _MIN_LIMIT), _MAX_LIMIT)


def _count_stated_evaluations(options: Options) -> int:
    limits = []
    if options.max_evaluations is not None:
        limits.append(validate_integer("max_evaluations", options.max_evaluations, 1, 2**63))
    if options.iterations is not None:
        particles = DEFAULT_PARTICLES if options.particles is None else options.particles
        limits.append(
            validate_integer("particles", particles) * validate_integer("iterations", options.iterations)
        )
    return min(limits)
