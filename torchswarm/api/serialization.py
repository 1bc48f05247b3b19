"""The stored form of a swarm, and the migrations of its earlier versions.

Besides `format` and `version`, a file has these keys:

- The problem: `bounds`, `integers`, `variables`, `linear` (equalities), `data`, `constrained` and
  `unchecked`.
- The plan: `settings`, `controller` and `move`.
- The progress: `engine` (each state tensor by its dotted name), `normalizer` (a policy's base weights and
  input layers), `positions`, `value_series`, `finished_values` (of an interrupted batch) and `failures`.
- The defaults of `run`: `execution`.

A version 1 swarm does not record whether it had constraints. If its state does not prove that it did, `run`
tests the stored bests against any constraints given, and rejects a violation. `tell` can't, so while such a
point is the result, `violation` is NaN and `success` is False.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, NamedTuple

from torchswarm.api.plan import SearchPlan
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.controllers import learned, registry
from torchswarm.problem.constraints import LinearSystem
from torchswarm.problem.data import Data
from torchswarm.problem.problem import Problem
from torchswarm.space.domain import Domain
from torchswarm.swarm import migrations, moves
from torchswarm.swarm.move import Move
from torchswarm.swarm.settings import Coefficients, Settings
from torchswarm.swarm.stopping import StoppingCriteria

Stored = dict[str, Any]


class UserObjects(NamedTuple):
    """What a file can't hold, and a user therefore passes again. None means that the stored one is used."""

    topology: Any = None
    move: Move | None = None
    bounds: Any = None


def problem_to_dict(problem: Problem, settings: Settings) -> Stored:
    """Leaves out the functions, and what the engine's state already holds."""
    data = problem.data and problem.data.to(settings.dtype, CPU)
    return {
        **problem.domain.to_dict(),
        "linear": problem.linear_equalities and tuple(problem.linear_equalities),
        "data": data and data.pack(data.tensors),
    }


def problem_from_dict(stored: Stored, bounds: Any) -> Problem:
    return Problem(
        Domain.from_dict(stored, bounds),
        linear_equalities=LinearSystem(*stored["linear"]) if stored["linear"] else None,
        data=None if stored["data"] is None else Data.from_user_data(stored["data"]),
        maximize=stored["settings"]["maximize"],
        maximized_objectives=tuple(stored["settings"].get("maximized_objectives", ())),
    )


def plan_to_dict(plan: SearchPlan, own_move: Move) -> Stored:
    """Leaves out the schedule, which the engine's state holds."""
    settings = plan.settings
    nested = {"coefficients": settings.coefficients._asdict(), "stopping": asdict(settings.stopping)}
    return {
        "settings": vars(settings) | nested,
        "controller": registry.to_dict(plan.controller, settings.particles),
        "move": moves.to_dict(own_move) if moves.is_storable(own_move) else None,
    }


def plan_from_dict(stored: Stored, topology: Any, move: Move | None) -> SearchPlan:
    fields = {"solves_large_programs": False} | stored["settings"]
    nested = {
        "coefficients": Coefficients(**fields["coefficients"]),
        "stopping": StoppingCriteria(**fields["stopping"]),
    }
    if topology is None:
        controller = registry.from_dict(stored["controller"])
    else:
        controller = registry.resolve_controller(topology)
        registry.require_same_topologies(controller, stored["controller"])
    if move is None and stored.get("move"):
        move = moves.from_dict(stored["move"])
    return SearchPlan(Settings(**fields | nested), controller, move=move)


def _from_version_1(stored: Stored) -> Stored:
    engine = migrations.from_version_1(stored["engine"], stored["settings"]["iterations"])
    return stored | {"engine": engine, "controller": learned.migrate_version_1(stored["controller"])}


def _from_version_2(stored: Stored) -> Stored:
    engine = migrations.from_version_2(stored["engine"], stored["integers"])
    return stored | {"engine": engine, "variables": None, "linear": None, "data": None}


def _from_version_3(stored: Stored) -> Stored:
    return stored | {"engine": migrations.from_version_3(stored["engine"])}


def _from_version_4(stored: Stored) -> Stored:
    """Version 4 had flat stopping criteria, and kept a policy search's statistics outside the engine."""
    renamed_settings = {
        "unscored": "unevaluated_points",
        "costly": "use_surrogate",
        "follows_scale": "adapts_bounds",
        "avoids_repeats": "avoids_duplicates",
        "episodes": "episodes_per_point",
    }
    settings = {renamed_settings.get(name, name): value for name, value in stored["settings"].items()}
    stopping = {name: settings.pop(name) for name in ("target", "patience", "tolerance")}
    stopping |= {"max_steps": settings.pop("max_steps", None), "max_time": stored["max_time"]}
    settings |= {"stopping": stopping, "record_positions": stored["positions"] is not None}
    engine = migrations.from_version_4(stored["engine"])
    normalizer = stored.get("folding")
    if ledger := stored.get("ledger"):
        engine = migrations.add_version_4_episode_state(engine, ledger, normalizer)
    if normalizer:
        normalizer = normalizer | {"observation_count": normalizer["sums"].shape[-1]}
    new_entries: Stored = {"execution": {}, "failures": {}, "finished_values": {}, "value_series": {}}
    return stored | new_entries | {"settings": settings, "engine": engine, "normalizer": normalizer}


# For each earlier version, the function that converts a stored swarm to the next one.
MIGRATIONS = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3, 4: _from_version_4}
