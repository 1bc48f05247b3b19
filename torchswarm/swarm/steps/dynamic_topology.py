"""The dynamic topology of Oliveira et al., in which all stagnant particles add and remove edges at once.

The graph starts as a ring, and persists under other topologies. A particle that has stagnated for more than
`failure_threshold` iterations draws another by rank. It links to one that has just improved, and unlinks from
a stagnant one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar, where_unlikely
from torchswarm.compiler.frontend.random import RandomStream, WordPair, compute_threefry, to_integer_below
from torchswarm.compiler.frontend.trace import build_for_any_batch_size
from torchswarm.compiler.frontend.unroll import unroll_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.loop_program import CustomKernel
from torchswarm.compiler.runtime.dispatch import get_backend_module
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.ranking import RankKey, precedes
from torchswarm.swarm.state import DynamicGraph, State
from torchswarm.swarm.topologies import DYNAMIC

_MAX_ATTEMPTS = 4  # a particle that draws itself this many times changes no edge; chosen empirically


def draw_roulette_pair(
    key: WordPair, particle_indices: Tensor, attempt: int, particles: int, template: Tensor
) -> tuple[Tensor, Tensor]:
    """Draws a uniform unordered pair of particles, which may be equal, for each of `particle_indices`.

    The particle of rank k (the worst has rank 1) is the better one in exactly k pairs. The better particle
    of a pair is therefore drawn in proportion to its rank, without a sort. `template` gives the float dtype.
    """
    words = compute_threefry(key, particle_indices, RandomStream.ROULETTE - attempt)
    particle_count = make_size_scalar(particles, particle_indices)
    first = to_integer_below(words[0], particle_count, template)
    second = to_integer_below(words[1], particle_count + 1, template)
    return first, torch.where(second == particle_count, first, second)


def _get_graph(state: State) -> DynamicGraph:
    assert state.graph is not None
    return state.graph


def _get_slot(other_end: Tensor, links: Tensor) -> Tensor:
    """Returns the slot of an edge to `other_end`: that index itself, or its low bits in a large swarm."""
    slot_count = make_size_scalar(links.shape[1], links)
    return other_end.where(other_end < slot_count, other_end & (slot_count - 1))


def _draw_by_rank(state: State, particle_indices: Tensor, attempt: int) -> Tensor:
    key = (state.key[0], state.key[1])
    first, second = draw_roulette_pair(key, particle_indices, attempt, len(particle_indices), state.cost)
    first_key = RankKey(*state.best_score.select(first), first)
    second_key = RankKey(*state.best_score.select(second), second)
    return first.where(precedes(first_key, second_key), second)


def _draw_edge_changes(state: State) -> State:
    """Each stagnant particle draws a partner by rank.

    The particle adds an edge to a partner that has just improved, or removes its edge to a stagnant partner.
    """
    links = _get_graph(state).links
    threshold = state.constants.failure_threshold
    particle_indices = make_index_range(len(links), links)
    partner = _draw_by_rank(state, particle_indices, 0)
    for attempt in range(1, _MAX_ATTEMPTS):
        has_drawn_itself = partner == particle_indices
        partner = where_unlikely(has_drawn_itself, _draw_by_rank(state, particle_indices, attempt), partner)

    owns_edge = links[particle_indices, _get_slot(partner, links)] == partner
    partner_owns_edge = links[partner, _get_slot(particle_indices, links)] == particle_indices
    is_linked = owns_edge | partner_owns_edge
    may_rewire = (state.failure_count > threshold) & (partner != particle_indices)
    added = partner.where(may_rewire & ~is_linked & (state.stall[partner] == 0), -1)
    dropped = partner.where(may_rewire & is_linked & (state.failure_count[partner] > threshold), -1)
    # The custom kernels of the next step expect each particle to start as its own leader.
    return replace(state, graph=DynamicGraph(links, added, dropped), leader=particle_indices)


def _rewire_graph(state: State) -> State:
    """Applies the drawn changes, and finds the leaders in the new graph.

    Only the eager back end runs this function. The others run `_create_rewiring_kernel`'s equivalent.
    """
    links, added, dropped = _get_graph(state)
    ranks = state.best_score.ranks()
    owners = make_index_range(len(links), links)[:, None]
    slots = make_index_range(links.shape[1], links)
    is_removed = (links == dropped[:, None]) | (dropped[links.clamp(min=0)] == owners)
    is_added = (added[:, None] >= 0) & (_get_slot(added, links)[:, None] == slots)
    links = torch.where(is_added, added[:, None], links.masked_fill(is_removed, -1))

    # An edge is undirected, so its owner sees the rank of the other end, and the other end the owner's.
    other_ends = links.where(links >= 0, owners).long()
    best_ranks = ranks[other_ends].amin(1).minimum(ranks)
    owner_ranks = ranks[:, None].expand_as(other_ends)
    best_ranks = best_ranks.scatter_reduce(0, other_ends.flatten(), owner_ranks.flatten(), "amin")
    return replace(state, graph=DynamicGraph(links, added, dropped), leader=ranks.argsort()[best_ranks].int())


def _create_rewiring_kernel(backend: str, state: Any) -> CustomKernel:
    """Returns the back end's own kernel for `_rewire_graph`. `state` is a `State` of traced arrays."""

    def unroll_comparison(batch_size: int) -> Any:
        dtypes = (state.cost.dtype, state.cost.dtype, torch.int32)
        rank_key = RankKey(*(Array((batch_size,), dtype) for dtype in dtypes))
        return unroll_function(precedes, {"a": rank_key, "b": rank_key}, batch_size)[0]

    module = get_backend_module(backend, "swarm", "dynamic_graph")
    particles, slot_count = state.graph.links.shape
    arrays = {
        **state.graph._asdict(),
        "leader": state.leader,
        "violations": state.best_violation,
        "costs": state.best_cost,
    }
    sizes = {"particles": particles, "slots": slot_count}
    functions = {"precedes": build_for_any_batch_size(unroll_comparison)}
    return CustomKernel(module.rewire_graph, arrays, sizes, functions, module.BY_ROWS)


def _reset_failure_counts(state: State) -> State:
    return replace(state, failure_count=state.failure_count.masked_fill(_get_graph(state).added >= 0, 0))


def _is_dynamic(state: State) -> Tensor:
    return state.restrict_to_search(state.constants.topology_kind == DYNAMIC)


PROPOSAL_STEPS = (
    Step("drawing edge changes", _draw_edge_changes, when=_is_dynamic),
    Step("rewiring the graph", _rewire_graph, when=_is_dynamic, custom_kernel=_create_rewiring_kernel),
    Step("resetting failure counts", _reset_failure_counts, when=_is_dynamic),
)
