"""Updates the edges of one run's dynamic topology, and finds each particle's leader, on a GPU."""

from __future__ import annotations

import triton
import triton.language as tl

from torchswarm.swarm.ranking import RankKey

BY_ROWS = True  # thread blocks divide the particles of a run

# The slots in a tile. It is at least a thread block's size, so that no two threads share an atomic's result.
_TILE_SLOTS = tl.constexpr(256)


@triton.jit
def _select_better(
    precedes: tl.constexpr, violations: tl.tensor, costs: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tl.tensor:
    """Returns the index of the particle with the better personal best."""
    entry_a = RankKey(tl.load(violations + a), tl.load(costs + a), a)
    entry_b = RankKey(tl.load(violations + b), tl.load(costs + b), b)
    # The first parameter of `precedes` is for run-time arguments. It has none, so any value will do.
    return tl.where(precedes(a, entry_a, entry_b), a, b)


@triton.jit
def rewire_graph(
    links: tl.tensor,
    added: tl.tensor,
    dropped: tl.tensor,
    leader: tl.tensor,
    violations: tl.tensor,
    costs: tl.tensor,
    particles: tl.tensor,
    slots: tl.tensor,
    precedes: tl.constexpr,
    first: tl.tensor,
    end: tl.tensor,
) -> None:
    """Updates the edges of the particles in `range(first, end)`, and the leaders of those edges' worse ends.

    `torchswarm.swarm.cpu.dynamic_graph.rewire_graph` describes the other parameters. Only one thread writes
    each slot, so an addition cannot race with a removal.
    """
    tile_start = first * slots
    while tile_start < end * slots:
        offset = tile_start + tl.arange(0, _TILE_SLOTS)
        particle = tl.minimum(offset // slots, particles - 1).to(tl.int32)
        in_range = offset < end * slots

        old_neighbor = tl.load(links + offset, in_range, -1)
        is_dropped_by_owner = old_neighbor == tl.load(dropped + particle)
        is_dropped_by_neighbor = tl.load(dropped + old_neighbor, old_neighbor >= 0, -1) == particle
        is_dropped = is_dropped_by_owner | is_dropped_by_neighbor
        added_neighbor = tl.load(added + particle)
        is_added = in_range & (added_neighbor >= 0) & (added_neighbor % slots == offset % slots)
        new_neighbor = tl.where(is_added, added_neighbor, tl.where(is_dropped, -1, old_neighbor))
        tl.debug_barrier()
        tl.store(links + offset, new_neighbor, new_neighbor != old_neighbor)

        # Each thread exchanges its candidate with the follower's leader, and repeats with the displaced
        # leader if that one was better. So the best candidate is always either stored or held by a thread,
        # and the loop terminates because each thread's candidate only improves.
        neighbor = tl.where(new_neighbor >= 0, new_neighbor, particle)
        candidate = _select_better(precedes, violations, costs, particle, neighbor)
        follower = tl.where(candidate == particle, neighbor, particle)
        is_pending = neighbor != particle
        while tl.max(is_pending.to(tl.int32), 0) > 0:
            displaced = tl.atomic_xchg(leader + follower, candidate, is_pending, sem="relaxed")
            displaced = tl.where(is_pending, displaced, candidate)
            best = _select_better(precedes, violations, costs, candidate, displaced)
            is_pending = best != candidate
            candidate = best
        tile_start += _TILE_SLOTS
