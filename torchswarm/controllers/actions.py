"""Controllers that choose one action from a list for each run, at regular intervals."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.controllers import sampling
from torchswarm.swarm import moves
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.moves.velocity import Velocity
from torchswarm.swarm.settings import Coefficients, Settings
from torchswarm.swarm.state import State
from torchswarm.swarm.topologies import TOPOLOGIES, NeighborTable, Topology
from torchswarm.validation import validate_choice, validate_integer

# `decisions` lengthens the interval up to this many iterations. A very large budget often only means "until
# the target is reached", and must not suppress the decisions. Chosen empirically.
_MAX_SCALED_INTERVAL = 100

# For each state: pairs of an action table on the state's device and the state tensor that receives its rows.
_table_bindings: WeakKeyDictionary[State, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()

_make_table = functools.partial(torch.tensor, dtype=torch.float64, device="cpu")


class Action(NamedTuple):
    """The settings that a controller applies to a run until the next decision.

    Args:
        topology: A name or a `Topology`.
        coefficients: The coefficients of the particle swarm's move. None leaves them unchanged.
        move: Another move, with its parameters. None selects the swarm's own move.
        restart: Whether to reinitialize every particle first. The best point found is kept.
    """

    topology: str | Topology = "global"
    coefficients: Coefficients | None = None
    move: Move | None = None
    restart: bool = False


ActionLike = Action | str | Topology | Move

PAPER_ACTIONS = (Action("global"), Action("local"), Action("dynamic"))  # those of the topology paper


class Chooser(Controller, abc.ABC):
    """A controller that chooses among actions. A subclass defines `choose`.

    Args:
        actions: `Action`s, topologies, topology names, or moves. By default global, local and dynamic.
        every: The number of iterations between decisions.
        decisions: If set, the interval grows, up to 100 iterations, so that the budget holds at most this
            many decisions.
    """

    particle_count: int | None = None  # the swarm size for which `to_dict` stores user-defined topologies

    def __init__(
        self, actions: Sequence[ActionLike] = PAPER_ACTIONS, every: int = 10, decisions: int | None = None
    ) -> None:
        self.actions = tuple(_parse_action(action) for action in actions)
        self.every = validate_integer("every", every)
        self.decisions = None if decisions is None else validate_integer("decisions", decisions)
        if not self.actions:
            raise ValueError("actions must hold at least one action")

        topologies = list(dict.fromkeys(action.topology for action in self.actions))
        super().__init__([TOPOLOGIES[entry] if isinstance(entry, str) else entry for entry in topologies])
        topology_indices = [topologies.index(action.topology) for action in self.actions]
        # Each table has a row per action. Its key is the name of the state tensor that receives the row.
        self._tables = {"topology": _make_table(topology_indices)}

        coefficients = [action.coefficients for action in self.actions if action.coefficients is not None]
        self.sets_coefficients = bool(coefficients)
        self.extended = any(entry.extended for entry in coefficients)
        if self.sets_coefficients:
            self._tables["moves.0.parameters"] = _build_coefficient_table(self.actions)

        moves_by_kind = {action.move.kind: action.move for action in self.actions if action.move is not None}
        self.moves = tuple(moves_by_kind.values())
        if self.moves:
            self._tables |= _build_move_tables(self.actions, self.moves)

        restart_flags = [action.restart for action in self.actions]
        self._restart_table = _make_table(restart_flags) if any(restart_flags) else None

    @abc.abstractmethod
    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        """Returns each run's action as int64 indices [R]. `decision` counts the decisions from 0."""

    def interval(self, settings: Settings) -> int:
        if self.decisions is None:
            return self.every
        scaled_interval = (settings.iterations + self.decisions - 1) // self.decisions
        return max(self.every, min(scaled_interval, _MAX_SCALED_INTERVAL))

    def steer(self, state: State, settings: Settings, iteration: int) -> None:
        decision = (iteration - 1) // self.interval(settings)
        indices = self.choose(state, settings, decision)
        if not self.built_in:
            indices = self.validate_indices(indices, state.run_number, f"{type(self).__name__}.choose")
        for table, destination in self._bind_tables(state):
            torch.index_select(table, 0, indices, out=destination)
        if self._restart_table is not None:
            # A move may already have requested a restart, so the flags are combined.
            state.restart.bitwise_or_(self._restart_table.to(state.restart)[indices])

    def validate_indices(self, indices: object, template: Tensor, source: str) -> Tensor:
        """Returns a copy of the action indices `indices`, on the device of `template` [R].

        `source` names the origin of `indices` in error messages.
        """
        if not isinstance(indices, Tensor):
            raise TypeError(f"{source} must return a tensor of int64 indices, not {type(indices).__name__}")
        if indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{source} must return a tensor of int64 indices, not {indices.dtype}")
        run_count = len(template)
        is_scalar_for_one_run = indices.ndim == 0 and run_count == 1
        if indices.shape != (run_count,) and not is_scalar_for_one_run:
            raise ValueError(
                f"{source} must return shape [{run_count}], one per run, not {list(indices.shape)}"
            )
        action_count = len(self.actions)
        invalid_indices = indices[(indices < 0) | (indices >= action_count)]
        if len(invalid_indices):
            raise ValueError(
                f"{source} returned the index {int(invalid_indices[0])}, but there are {action_count} actions"
            )
        return indices.to(template.device, copy=True)  # `indices` may be a tensor that `steer` overwrites

    @property
    def is_storable(self) -> bool:
        """Whether `to_dict` captures the whole controller, which excludes user-defined code."""
        return all(moves.is_storable(move) for move in self.moves)

    def to_dict(self, particle_count: int | None = None) -> dict[str, Any]:
        """Returns the plain values and tensors from which `from_dict` builds an equal controller.

        A user-defined topology is stored as its neighbor table for `particle_count` particles.
        """
        if particle_count is None:
            particle_count = self.particle_count
        return {
            "actions": [_serialize_action(action, particle_count) for action in self.actions],
            "every": self.every,
            "decisions": self.decisions,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], topologies: Sequence[Topology] = ()) -> Self:
        """The inverse of `to_dict`. Each of `topologies` replaces the stored topology of the same name."""
        arguments = dict(stored)
        actions = [_deserialize_action(entry, topologies) for entry in arguments.pop("actions")]
        return cls(actions, **arguments)

    def _bind_tables(self, state: State) -> list[tuple[Tensor, Tensor]]:
        """Returns each table, converted for `state`, with the tensor of `state` that receives its rows."""
        bindings = _table_bindings.get(state)
        if bindings is None:
            tensors = records.get_leaves(state)
            bindings = [(table.to(tensors[name]), tensors[name]) for name, table in self._tables.items()]
            _table_bindings[state] = bindings
        return bindings


class RandomChoice(Chooser):
    """Chooses one of its `actions` at random for each run. `every` and `decisions` are as in `Chooser`."""

    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        return sampling.draw_uniform_actions(state, settings.seed, decision, len(self.actions))


class Timetable(Chooser):
    """Applies its `actions` in order, each for an equal fraction of the budget.

    `every` and `decisions` are as in `Chooser`.
    """

    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        action_count = len(self.actions)
        elapsed_iterations = decision * self.interval(settings)
        index = min(elapsed_iterations * action_count // settings.iterations, action_count - 1)
        return state.run_number.new_full(state.run_number.shape, index, dtype=torch.int64)


def _parse_action(action: ActionLike) -> Action:
    """Converts `action` to a validated `Action`. Plain tuples may replace `Action` and `Coefficients`."""
    if isinstance(action, Move):
        return Action(move=action)
    if isinstance(action, str | Topology):
        action = Action(action)
    topology, coefficients, move, restart = Action(*action)
    if move is not None and not isinstance(move, Move):
        raise TypeError(f"an action's move must be an instance of a Move, not {move!r:.80}")
    if move is not None and coefficients is not None:
        raise ValueError(
            "an action takes coefficients or a move, which holds its own parameters, but not both"
        )
    if not isinstance(topology, Topology):
        validate_choice("topology", topology, TOPOLOGIES)
    if coefficients is not None:
        coefficients = Coefficients(*coefficients)
    return Action(topology, coefficients, move, restart)


def _build_coefficient_table(actions: Sequence[Action]) -> Tensor:
    """Returns a row of coefficients per action. An action with another move gets the defaults."""
    if any(action.coefficients is None and action.move is None for action in actions):
        raise ValueError("either all or none of the actions without a move must set coefficients")
    rows = [Coefficients() if action.coefficients is None else action.coefficients for action in actions]
    table = _make_table(rows)
    if Velocity(extended=True).fault(table):
        raise ValueError("the actions' coefficients must be finite, except for reseed, which may be inf")
    return table


def _build_move_tables(actions: Sequence[Action], distinct_moves: Sequence[Move]) -> dict[str, Tensor]:
    """Returns the tables of each action's move index and of each move's parameters.

    `distinct_moves` holds one move of each kind. Their indices start at 1, because 0 is the swarm's own move.
    """
    index_by_kind = {move.kind: index for index, move in enumerate(distinct_moves, 1)}
    move_indices = [0 if action.move is None else index_by_kind[action.move.kind] for action in actions]
    tables = {"move": _make_table(move_indices)}
    for index, default_move in enumerate(distinct_moves, 1):
        rows = []
        for action in actions:
            if action.move is not None and action.move.kind == default_move.kind:
                rows.append(action.move.parameters)
            else:
                rows.append(default_move.parameters)
        tables[f"moves.{index}.parameters"] = _make_table(rows)
    return tables


def _serialize_action(action: Action, particle_count: int | None) -> dict[str, Any]:
    """Returns `action` as plain values by name, so that a later release can add entries."""
    topology: str | dict[str, Any]
    if isinstance(action.topology, Topology):
        neighbors = None if particle_count is None else action.topology.build_neighbor_table(particle_count)
        topology = {"name": action.topology.name, "neighbours": neighbors}
    else:
        topology = action.topology
    return {
        "topology": topology,
        "coefficients": None if action.coefficients is None else action.coefficients._asdict(),
        "move": None if action.move is None else moves.to_dict(action.move),
        "restart": action.restart,
    }


def _deserialize_action(stored: dict[str, Any], user_topologies: Sequence[Topology]) -> Action:
    """The inverse of `_serialize_action`. Older files lack the keys "move" and "restart"."""
    topology = stored["topology"]
    if isinstance(topology, dict):
        topology = _deserialize_topology(topology, user_topologies)
    coefficients = stored.get("coefficients")
    move = stored.get("move")
    return Action(
        topology=topology,
        coefficients=None if coefficients is None else Coefficients(**coefficients),
        move=None if move is None else moves.from_dict(move),
        restart=stored.get("restart", False),
    )


def _deserialize_topology(stored: dict[str, Any], user_topologies: Sequence[Topology]) -> Topology:
    name = stored["name"]
    for topology in user_topologies:
        if topology.name == name:
            return topology
    if stored["neighbours"] is None:
        raise ValueError(f"the file has no neighbor table for the topology {name}: pass it in topologies=")
    return Topology(name, NeighborTable(stored["neighbours"]))
