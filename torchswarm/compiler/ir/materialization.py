"""Selects the arrays that a kernel stores in memory. All others are recomputed wherever they are read."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable

from torchswarm.compiler.ir.arrays import Array, Shape

# Up to this cost in simple operations, recomputing an element is faster than storing it. Chosen empirically.
_MAX_RECOMPUTED_COST = 8


def squeeze_shape(shape: Iterable[int]) -> Shape:
    """Returns the extents that need a loop, which are those greater than 1."""
    return tuple(extent for extent in shape if extent > 1)


def _sort_arrays(outputs: Iterable[Array]) -> list[Array]:
    """Returns `outputs` and all the arrays that they depend on, in topological order."""
    visited = set(outputs)
    pending = list(visited)
    while pending:
        new_sources = set(pending.pop().sources) - visited
        visited |= new_sources
        pending += new_sources
    return sorted(visited, key=lambda array: array.creation_order)


def select_materialized_arrays(
    outputs: Collection[Array], required_extent: int | None, use_hints: bool
) -> set[Array]:
    """Returns the reductions, and the expensive arrays whose elements would otherwise be computed repeatedly.

    With `required_extent`, an expensive array is selected only if it has an axis of that length. With
    `use_hints`, every array that has `should_materialize` is selected.
    """
    arrays = _sort_arrays(outputs)
    materialized = {
        array for array in arrays if array.reduction is not None or (use_hints and array.should_materialize)
    }

    costs: dict[Array, int] = {}  # of recomputing one element from arrays that are in memory
    depths: dict[Array, int] = {}  # the number of reductions and hinted arrays on the longest path
    for array in arrays:
        depths[array] = max((depths[source] for source in array.sources), default=0)
        if array in materialized:
            costs[array] = 0
            depths[array] += 1
        else:
            cost = array.cost + sum(costs[source] for source in array.sources)
            costs[array] = min(cost, 2 * _MAX_RECOMPUTED_COST)

    # By array: a key for each loop nest that reads the array.
    reading_loops: dict[Array, set[Hashable]] = collections.defaultdict(set)
    for array in outputs:
        reading_loops[array].add(squeeze_shape(array.shape))
    reread: set[Array] = set()  # arrays whose elements one loop nest reads more than once
    for array in reversed(arrays):
        loops = reading_loops[array]
        is_expensive = array.cost > 0 and costs[array] > _MAX_RECOMPUTED_COST
        is_recomputed = array in reread or len(loops) > 1
        if is_expensive and is_recomputed and (required_extent is None or required_extent in array.shape):
            materialized.add(array)

        if array in materialized:  # the array's own loop nest reads its sources
            loop_shape = array.sources[0].shape if array.reduction else array.shape
            loops = {(loop_shape, array.reduction is None, depths[array])}
        elif array.cost == 0 and len(loops) < 2:  # two views read their base at different indices
            loops = {(loop, array) for loop in loops}

        for source in array.sources:
            reading_loops[source] |= loops
            is_broadcast = math.prod(source.shape) < math.prod(array.shape)
            is_reread = array in reread and array not in materialized
            if is_broadcast or is_reread or source is array.gathered_source:
                reread.add(source)
    return materialized
