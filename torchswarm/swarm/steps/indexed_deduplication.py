"""The steps of `deduplication` for the CPU's kernels, which give the same points with less work.

There, a round compares every particle with every visited point. Here, a custom kernel looks only the moved
particles up in a hash table.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.ir.loop_program import CustomKernel
from torchswarm.compiler.runtime.dispatch import get_backend_module
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.state import LOG_INTEGER, State, VisitedIndex
from torchswarm.swarm.steps.deduplication import (
    compute_hash_terms,
    decode_integers,
    has_unvisited_points,
    has_variable_type,
    hash_points,
)

_NEVER_MOVED = -1  # as `VisitedIndex.last_moved_round`; the round before the first


def _get_index(state: State) -> VisitedIndex:
    assert state.visited_index is not None
    return state.visited_index


def _prepare_batch(state: State) -> State:
    points, minimum, maximum = decode_integers(state)
    hash_terms = compute_hash_terms(points)
    index = _get_index(state)._replace(
        points=points,
        minimum=minimum,
        maximum=maximum,
        hash_terms=hash_terms,
        batch_hashes=hash_terms.sum(1).int(),
        last_moved_round=torch.full_like(state.stall, _NEVER_MOVED),
        has_unvisited_points=has_unvisited_points(state).int(),
    )
    return replace(state, visited_index=index)


def _encode_moved_points(state: State) -> State:
    index = _get_index(state)
    needs_logarithm = (index.last_moved_round != _NEVER_MOVED)[:, None] & has_variable_type(
        state, LOG_INTEGER
    )
    return replace(state, position=index.points.log().where(needs_logarithm, state.position))


def _hash_evaluated_points(state: State) -> State:
    """`x0` or a projection may have replaced the proposed points, so these are hashed again."""
    points, _, _ = decode_integers(state)
    return replace(state, visited_index=_get_index(state)._replace(batch_hashes=hash_points(points)))


def _is_grid_open(state: State) -> Tensor:
    return _get_index(state).has_unvisited_points != 0


def _create_perturbation_kernel(backend: str, state: Any) -> CustomKernel:
    """`state` is a `State` of traced arrays."""
    arrays = {
        **state.visited._asdict(),
        **state.visited_index._asdict(),
        "position": state.position,
        "key": state.key,
        "variable_types": state.constants.variable_types,
    }
    del arrays["has_unvisited_points"]
    sizes = _get_sizes(state) | {"dim": state.position.shape[1]}
    module = get_backend_module(backend, "swarm", "deduplication")
    return CustomKernel(module.perturb_duplicates, arrays, sizes, {}, by_rows=False)


def _create_recording_kernel(backend: str, state: Any) -> CustomKernel:
    arrays = {**state.visited._asdict(), "batch_hashes": state.visited_index.batch_hashes}
    module = get_backend_module(backend, "swarm", "deduplication")
    return CustomKernel(module.append_hashes, arrays, _get_sizes(state), {}, by_rows=False)


def _get_sizes(state: Any) -> dict[str, int]:
    return {"capacity": state.visited.hashes.shape[0], "particles": state.position.shape[0]}


def _reject_eager_call(state: State) -> State:
    raise NotImplementedError("the step has only a CPU kernel; other back ends use `deduplication`")


_create_kernel_step = functools.partial(Step, function=_reject_eager_call)

PROPOSAL_STEPS = (
    Step("preparing the deduplication", _prepare_batch),
    _create_kernel_step(
        "perturbing duplicates", when=_is_grid_open, custom_kernel=_create_perturbation_kernel
    ),
    Step("encoding the perturbed points", _encode_moved_points),
)
UPDATE_STEPS = (
    Step("hashing the evaluated points", _hash_evaluated_points),
    _create_kernel_step("recording the visited points", custom_kernel=_create_recording_kernel),
)
