"""Resolves the option `topology` to a controller, and converts a swarm's controller to and from a dict."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sized
from typing import Any

from torch import Tensor

from torchswarm.controllers.actions import Chooser, RandomChoice, Timetable
from torchswarm.controllers.learned import Learned, load_default_controller
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.topologies import TOPOLOGIES, NeighborTable, Topology, build_graph_topology

TOPOLOGY_NAMES = (*TOPOLOGIES, "random", "learned")  # the names that `topology` accepts

# These are the values of the stored key "kind", and so are part of the file formats.
_FIXED_KIND = "Fixed"  # a plain `Controller`, which makes no decisions
_CHOOSER_KINDS: dict[str, type[Chooser]] = {
    "RandomChoice": RandomChoice,
    "Timetable": Timetable,
    "Learned": Learned,
}


def resolve_controller(
    topology: str | os.PathLike[str] | Controller | Topology | Collection[Any] | Tensor,
) -> Controller:
    """Returns the controller for a name, a controller file, a `Controller`, a `Topology`, or a graph."""
    if isinstance(topology, Controller):
        return topology
    if isinstance(topology, Topology):
        return Controller([topology])
    if isinstance(topology, os.PathLike) or (isinstance(topology, str) and topology.endswith(".pt")):
        return Learned.load(topology)
    if isinstance(topology, Sized) and not isinstance(topology, str):
        return Controller([build_graph_topology(topology)])
    if topology not in TOPOLOGY_NAMES:
        raise ValueError(
            f"topology={topology!r} must be one of {', '.join(TOPOLOGY_NAMES)}, "
            "or else a graph, a controller or its .pt file"
        )
    return _get_named_controller(topology)


def to_dict(controller: Controller, particle_count: int) -> dict[str, Any]:
    """Returns the stored form of `controller`, with its topologies as tables for `particle_count` particles.

    A file never holds code, so only the class name is stored of a controller that has user-defined code.
    """
    controller_class = type(controller)
    if controller_class is Controller:
        first, *others = (
            {"name": topology.name, "neighbours": topology.build_neighbor_table(particle_count)}
            for topology in controller.topologies
        )
        return {"kind": _FIXED_KIND, **first, "others": others}
    if isinstance(controller, Chooser) and controller.is_storable:
        for kind, chooser_class in _CHOOSER_KINDS.items():
            if controller_class is chooser_class:
                return {"kind": kind, **controller.to_dict(particle_count)}
    return {"kind": f"{controller_class.__module__}.{controller_class.__qualname__}"}


def from_dict(stored: dict[str, Any]) -> Controller:
    """The inverse of `to_dict`, for a stored controller that `is_self_contained`."""
    arguments = dict(stored)
    kind = arguments.pop("kind")
    if kind == _FIXED_KIND:
        entries = [arguments, *arguments.get("others", ())]
        return Controller([_deserialize_fixed_topology(entry) for entry in entries])
    if kind not in _CHOOSER_KINDS:
        raise ValueError(f"the stored swarm's controller is a {kind}, which has code: pass one as `topology`")
    return _CHOOSER_KINDS[kind].from_dict(arguments)


def is_self_contained(stored: dict[str, Any]) -> bool:
    """Whether `from_dict` can build the controller from `stored`, without the user's code."""
    return stored["kind"] == _FIXED_KIND or stored["kind"] in _CHOOSER_KINDS


def require_same_topologies(controller: Controller, stored: dict[str, Any]) -> None:
    """Raises ValueError if `controller` has other topologies than the controller `stored`.

    A saved swarm's state holds its neighbor tables, so other topologies would have no effect.
    """
    if not is_self_contained(stored):
        return
    stored_names = [topology.name for topology in from_dict(stored).topologies]
    names = [topology.name for topology in controller.topologies]
    if names != stored_names:
        raise ValueError(
            f"the stored swarm began with the topology {', '.join(stored_names)}, not {', '.join(names)}"
        )


@functools.cache
def _get_named_controller(name: str) -> Controller:
    if name == "random":
        return RandomChoice()
    if name == "learned":
        return load_default_controller()
    return Controller([TOPOLOGIES[name]])


def _deserialize_fixed_topology(stored: dict[str, Any]) -> Topology:
    neighbors = stored["neighbours"]
    return Topology(stored["name"], None if neighbors is None else NeighborTable(neighbors))
