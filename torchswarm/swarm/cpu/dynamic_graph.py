"""Updates the edges of one run's dynamic topology, and finds each particle's leader, on one CPU thread."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.values import I32, I64, Value
from torchswarm.swarm.ranking import RankKey
from torchswarm.swarm.topologies import MAX_LINK_SLOTS

BY_ROWS = False  # one thread processes all the particles of a run

_NO_PARTICLE = -1


def rewire_graph(
    builder: FunctionBuilder,
    *,
    links: Memory,
    added: Memory,
    dropped: Memory,
    leader: Memory,
    violations: Memory,
    costs: Memory,
    particles: Value,
    slots: Value,
    precedes: Callable[..., Value],
) -> None:
    """Emits the loops that apply `added` and `dropped` to `links`, and then update `leader`.

    Args:
        builder: The function to emit into.
        links: [particles, slots]: the other end of each edge that a particle owns, or -1 in an empty slot.
            Edges are undirected.
        added: [particles]: the particle to which each one adds an edge, or -1.
        dropped: [particles]: the particle from which each one removes its edge, or -1.
        leader: [particles]: each particle's own index on entry, and the best of its neighborhood on exit.
        violations: [particles]: the constraint violation of each personal best.
        costs: [particles]: the cost of each personal best.
        particles: The number of particles.
        slots: The number of edges that a particle can own. If less than `particles`, it is a power of 2.
        precedes: Emits the comparison of whether entry `a` is better than entry `b`.
    """

    def emit_slot_offset(owner: Value, neighbor: Value) -> Value:
        """Returns the offset in `links` of the edge from `owner` to `neighbor`: slot `neighbor % slots`."""
        neighbor = neighbor.cast(I64)
        row_offset = owner.cast(I64) * slots
        return row_offset + (neighbor < slots).select(neighbor, neighbor & (slots - 1))

    def remove_edge(owner: Value, neighbor: Value) -> None:
        """Clears the slot, unless it holds an edge to a different particle."""
        stored = links[emit_slot_offset(owner, neighbor)]
        is_match = stored.compare("eq", neighbor)
        links[emit_slot_offset(owner, neighbor)] = is_match.select(
            stored.coerce_operand(_NO_PARTICLE), stored
        )

    def select_better(a: Value, b: Value) -> Value:
        """Returns the index of the particle with the better personal best."""
        entry_a = RankKey(violations[a], costs[a], a)
        entry_b = RankKey(violations[b], costs[b], b)
        return precedes(a=entry_a, b=entry_b).select(a, b)

    with builder.emit_loop(0, particles) as index:
        particle = index.cast(I32)
        added_neighbor = added[index]
        dropped_neighbor = dropped[index]
        with builder.emit_if(added_neighbor >= 0):
            links[emit_slot_offset(particle, added_neighbor)] = added_neighbor
        with builder.emit_if(dropped_neighbor >= 0):  # either end may own the edge
            remove_edge(particle, dropped_neighbor)
            remove_edge(dropped_neighbor, particle)

    neighbors = builder.allocate_array(torch.int32, MAX_LINK_SLOTS)
    with builder.emit_loop(0, particles) as index:
        particle = index.cast(I32)
        neighbor_count = builder.make_variable(0)
        best = builder.make_variable(leader[index])
        # Compact the occupied slots into `neighbors` without a branch, which would be unpredictable.
        with builder.emit_loop(index * slots, (index + 1) * slots) as offset:
            neighbor = links[offset]
            neighbors[neighbor_count.value] = neighbor
            neighbor_count.value += (neighbor >= 0).cast(I64)
        # Each edge updates the leaders of both of its ends.
        with builder.emit_loop(0, neighbor_count.value) as k:
            best.value = select_better(best.value, neighbors[k])
            leader[neighbors[k]] = select_better(leader[neighbors[k]], particle)
        leader[index] = best.value
