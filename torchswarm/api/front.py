"""The options and the result of a search with several objectives."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.api.options import VELOCITY_OPTIONS, Options
from torchswarm.problem.problem import Problem
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.moves.pareto import ParetoSearch
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.boundaries import OPEN
from torchswarm.swarm.steps.front import get_archive
from torchswarm.validation import validate_integer

DEFAULT_EVALUATIONS = 20_000
MAX_FRONT_SIZE = 2_000  # an update takes time and memory in proportion to the square of this size

# A swarm has √evaluations / this divisor particles, within the limits. Chosen on generated problems.
_PARTICLE_DIVISOR = 5
_MIN_PARTICLES = 5
_MAX_PARTICLES = 100

# These compare single values, or configure the particle swarm's velocity update.
_UNSUPPORTED_OPTIONS = (
    *("target", "patience", "tolerance", "max_steps"),
    *("topology", "move", *VELOCITY_OPTIONS, "failure_threshold", "record_leaders"),
)


class Front(NamedTuple):
    """One run's non-dominated points, in the order of the first objective."""

    points: Tensor  # [k, D], as numbers
    values: Tensor  # [k, objectives]


def apply_front_defaults(problem: Problem, options: Options) -> Options:
    """Returns `options` with the move, the topology and a budget.

    Raises:
        ValueError: If an option applies only to one objective.
    """
    unsupported_names = list(_UNSUPPORTED_OPTIONS)
    if options.limits_speed:
        unsupported_names.append("speed_limit")
    if options.walls != OPEN:
        unsupported_names.append("walls")
    for name in unsupported_names:
        value = getattr(options, name)
        default = getattr(Options, name)
        if value is not default and (default is None or value != default):
            raise ValueError(f"{name}={value!r:.80} can't be set with objectives={problem.objective_count}")
    options = replace(options, move=ParetoSearch(), topology="global")
    if options.max_evaluations is None and options.iterations is None:
        particles = 1 if options.particles is None else validate_integer("particles", options.particles)
        options = replace(options, max_evaluations=max(DEFAULT_EVALUATIONS, particles))
    return options


def choose_front_particle_count(evaluations: int, objective_count: int) -> int:
    """Returns the swarm size. It exceeds `objective_count`, so that transposed values have a wrong shape."""
    particle_count = round(math.sqrt(evaluations) / _PARTICLE_DIVISOR)
    return min(max(particle_count, _MIN_PARTICLES, objective_count + 1), _MAX_PARTICLES, evaluations)


def resolve_front_size(problem: Problem, options: Options) -> int:
    if options.front_size is None:
        return Settings.front_size
    if problem.objective_count == 1:
        raise ValueError(f"front_size={options.front_size!r} needs several objectives: pass objectives")
    return validate_integer("front_size", options.front_size, problem.objective_count, MAX_FRONT_SIZE)


def get_fronts(engine: Engine) -> list[Front]:
    """Returns a copy of each run's front. A front is empty until a point has had finite values."""
    archive = get_archive(engine.state)
    points = engine.space.to_points(archive.position)
    values = archive.values.mT * archive.signs[:, None]
    # A point that `keep_feasible` kept from the objective holds the worst finite values.
    is_excluded = (archive.violation[:, None, None] > 0) & (values.abs() == torch.finfo(values.dtype).max)
    values = values.masked_fill(is_excluded, math.nan)
    fronts = []
    for run_points, run_values, is_member in zip(points, values, archive.is_member != 0, strict=True):
        slots = is_member.nonzero()[:, 0]
        slots = slots[run_values[slots, 0].argsort(stable=True)]
        fronts.append(Front(run_points[slots], run_values[slots]))
    return fronts


def get_first_members(engine: Engine) -> tuple[Tensor, Tensor]:
    """Returns the position [R, D] and the values [R, objectives] of a member of each run's front.

    The values are NaN if the front is empty.
    """
    archive = get_archive(engine.state)
    has_member, slots = archive.is_member.max(1)
    runs = torch.arange(len(slots), device=slots.device)
    values = archive.values[runs, :, slots] * archive.signs
    return archive.position[runs, slots], values.where(has_member[:, None] != 0, math.nan)


def get_user_fronts(engine: Engine, is_batched: bool) -> tuple[Any, Any]:
    """Returns a result's `x` and `fun`. In a batch, each is a list with an entry for each run."""
    fronts = get_fronts(engine)
    points = [engine.space.domain.to_user_points(front.points) for front in fronts]
    values = [front.values for front in fronts]
    return (points, values) if is_batched else (points[0], values[0])
