"""The neighborhood topologies. A particle's leader is the best particle in its neighborhood."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The kinds of topology. Their values are stored in files.
DYNAMIC = -2
GLOBAL = -1
FIXED = 0
_KIND_BY_NAME = {"global": GLOBAL, "dynamic": DYNAMIC}

MAX_LINK_SLOTS = 128  # up to this many particles, the dynamic topology can hold every possible edge
_LARGE_SWARM_SLOTS = 8  # the edges that a particle of a larger swarm can own; must be a power of two


@dataclass(frozen=True)
class Topology:
    """A fixed graph of the particles' neighborhoods.

    Args:
        name: Identifies the topology in reports and saved files.
        neighbours: A function from the number of particles N to integers [N, K], where row i holds the
            neighbors of particle i, or to a boolean adjacency matrix. A particle is always its own
            neighbor, so a row may be padded with the row's index.
    """

    name: str
    neighbours: Callable[[int], Tensor] | None = None

    @property
    def kind(self) -> int:
        """`FIXED`, `GLOBAL` or `DYNAMIC`."""
        return FIXED if self.neighbours is not None else _KIND_BY_NAME[self.name]

    def build_neighbor_table(self, particles: int) -> Tensor | None:
        """Returns the validated indices [N, K], or None for the global and the dynamic topology."""
        if self.neighbours is None:
            if self.name not in _KIND_BY_NAME:
                raise ValueError(f"topology {self.name!r} needs a function from N to the neighbors")
            return None
        table = torch.as_tensor(self.neighbours(particles), device="cpu")
        if table.ndim != 2 or len(table) != particles or table.is_floating_point() or table.is_complex():
            raise ValueError(
                f"topology {self.name!r} has shape {list(table.shape)} and dtype {table.dtype}, but needs a "
                f"row of indices or booleans for each of particles={particles}"
            )
        if table.dtype == torch.bool:
            return _parse_adjacency(table)
        invalid_indices = table[(table < 0) | (table >= particles)]
        if len(invalid_indices):
            raise ValueError(
                f"topology {self.name!r} names particle {int(invalid_indices[0])} of {particles}"
            )
        if not isinstance(self.neighbours, NeighborTable) and table.shape[1] == particles:
            return _parse_adjacency(table)  # rejects an adjacency matrix of 0 and 1
        return table


@dataclass(frozen=True)
class NeighborTable:
    """A `Topology.neighbours` function that returns the precomputed indices `rows` [N, K]."""

    rows: Tensor

    def __call__(self, particles: int) -> Tensor:
        return self.rows


def _build_circulant_table(particles: int, *offsets: int) -> Tensor:
    """Returns the table [N, K] in which the neighbors of particle i are i + `offsets`, modulo N."""
    return (torch.arange(particles, device="cpu")[:, None] + torch.tensor(offsets, device="cpu")) % particles


def _build_ring_table(particles: int) -> Tensor:
    return _build_circulant_table(particles, -1, 1)


def _build_von_neumann_table(particles: int) -> Tensor:
    """A torus in which each row continues into the next, so that any N, even a prime, has four neighbors."""
    column_count = round(math.sqrt(particles))
    return _build_circulant_table(particles, -column_count, -1, 1, column_count)


TOPOLOGIES = {
    topology.name: topology
    for topology in (
        Topology("global"),
        Topology("local", _build_ring_table),
        Topology("dynamic"),
        Topology("von_neumann", _build_von_neumann_table),
    )
}


def build_graph_topology(adjacency: Collection[Any] | Tensor, name: str = "graph") -> Topology:
    """Returns a topology from a list of each particle's neighbors, or from a boolean adjacency matrix."""
    return Topology(name, NeighborTable(_parse_adjacency(adjacency)))


def _parse_adjacency(adjacency: Collection[Any] | Tensor) -> Tensor:
    """Converts rows of indices or of booleans to a table [N, K]. Each row is padded with its own index."""
    rows = [_parse_adjacency_row(row, particle, len(adjacency)) for particle, row in enumerate(adjacency)]
    if len(rows) > 2 and all(len(row) == len(rows) and set(row) <= {0, 1} for row in rows):
        raise ValueError("the graph looks like an adjacency matrix of 0 and 1: pass it as booleans")
    width = max([1, *map(len, rows)])
    padded_rows = [row + [particle] * (width - len(row)) for particle, row in enumerate(rows)]
    return torch.tensor(padded_rows, dtype=torch.int64, device="cpu")


def _parse_adjacency_row(row: Any, particle: int, particle_count: int) -> list[int]:
    entries = torch.as_tensor(row, device="cpu")
    if entries.ndim != 1 or (entries.is_floating_point() and entries.numel()):
        raise ValueError(f"row {particle} of the graph must hold particle indices or booleans, not {row!r}")
    if entries.dtype != torch.bool:
        return entries.tolist()
    if len(entries) != particle_count:
        raise ValueError(f"row {particle} of the graph has {len(entries)} booleans, not {particle_count}")
    return entries.nonzero()[:, 0].tolist()


def stack_neighbor_tables(tables: Sequence[Tensor | None], particles: int) -> Tensor:
    """Returns `RunConstants.neighbor_indices` [topologies, 1 + K, N].

    A particle's own index is its first entry, and pads the tables that have fewer than K columns.
    """
    width = max([0, *(table.shape[1] for table in tables if table is not None)])
    neighbor_indices = np.empty((len(tables), 1 + width, particles), np.int32)
    neighbor_indices[:] = np.arange(particles)
    for topology_indices, table in zip(neighbor_indices, tables, strict=True):
        if table is not None:
            topology_indices[1 : 1 + table.shape[1]] = table.numpy().T
    return torch.from_numpy(neighbor_indices)


def get_link_slot_count(particles: int) -> int:
    """Returns the number of dynamic edges that a particle can own.

    An undirected edge that i adds to j is stored as `links[i, j % slots] = j`. Up to `MAX_LINK_SLOTS`
    particles, every edge has its own slot. In a larger swarm, a new edge replaces the edge in its slot.
    """
    return particles if particles <= MAX_LINK_SLOTS else _LARGE_SWARM_SLOTS


def build_ring_links(particles: int) -> Tensor:
    """Returns the initial `DynamicGraph.links` [N, slots] of one run, which form a ring."""
    successors = _build_circulant_table(particles, 1)
    slot_count = get_link_slot_count(particles)
    links = torch.full((particles, slot_count), -1, device="cpu")
    return links.scatter_(1, successors % slot_count, successors).int()
