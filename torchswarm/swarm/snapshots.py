"""Validates the stored state of an engine, and restores that state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.swarm import topologies
from torchswarm.swarm.known_points import KnownPoints
from torchswarm.swarm.move import Move
from torchswarm.swarm.state import BestPoint, State
from torchswarm.swarm.steps.deduplication import MAX_POINT_COUNT

Snapshot = dict[str, Any]

# The axis along which a stored tensor's length may differ from a new swarm's.
_VARIABLE_AXES = {
    "constants.schedule": 0,
    "constants.neighbor_indices": 1,  # a random graph may have had more neighbours
    "log.curve": 0,
    "log.topology": 0,
    "log.leaders": 0,
    "log.step_count": 0,
}
_INDEX_PREFIX = "visited_index."  # a kernel rebuilds the index from zeros
_UNSTORED_PREFIXES = ("episodes.", _INDEX_PREFIX)  # every iteration fills the episodes' buffers anew
_OPTIONAL_RECORD = ".state.integer_search."  # older files lack it, and its zeros are a valid state


def get_move_names(moves: Sequence[Move]) -> list[str]:
    return [type(move).__name__ for move in moves]


def get_stored_tensors(state: State) -> dict[str, Tensor]:
    leaves = records.get_leaves(state)
    return {name: tensor for name, tensor in leaves.items() if not name.startswith(_UNSTORED_PREFIXES)}


def restore_state(snapshot: Snapshot, template: State, moves: Sequence[Move]) -> State:
    """Returns a copy of the stored state on the device of `template`, whose layout the state must have."""
    if snapshot["moves"] != get_move_names(moves):
        raise ValueError(
            f"the stored moves are {', '.join(snapshot['moves'])}: pass the same `move` and `topology`"
        )

    def restore_tensor(name: str, expected: Tensor) -> Tensor:
        if name.startswith(_INDEX_PREFIX):
            return torch.zeros_like(expected)
        if name.startswith(_UNSTORED_PREFIXES):
            return expected
        tensor = snapshot["state"].get(name)
        if tensor is None and _OPTIONAL_RECORD in name:
            return expected
        if not isinstance(tensor, Tensor):
            raise ValueError(f"stored {name} is missing, or is not a tensor")
        if not _has_same_layout(tensor, expected, _VARIABLE_AXES.get(name)):
            raise ValueError(
                f"stored {name} has shape {list(tensor.shape)} and dtype {tensor.dtype}; "
                f"expected {list(expected.shape)} and {expected.dtype}"
            )
        return tensor.to(expected.device, copy=True, memory_format=torch.contiguous_format)

    state: State = records.map_named_leaves(restore_tensor, template)
    if not state.constants.topology_kind.equal(template.constants.topology_kind):
        raise ValueError("the stored swarm has other topologies: pass the same `topology`")
    if field_name := find_out_of_range_field(state, snapshot["iteration"]):
        raise ValueError(f"stored {field_name} is out of range")
    if state.log is not None:
        log_lengths = {len(series) for series in records.get_leaves(state.log).values()}
        if len(log_lengths) > 1:
            raise ValueError(f"the series of the stored log have different lengths: {sorted(log_lengths)}")
    return state


def transfer_to_noisy_state(previous: State, initial: State) -> State:
    """Returns the new noisy state `initial`, continued from the test for noise that `previous` has made.

    The first particle was the best point, so its second value replaces the luckiest value so far. A run
    that had reached its target by luck stays stopped.
    """
    assert initial.reevaluation is not None
    was_tested = previous.active != 0
    position = previous.position[:, 0].where(was_tested[:, None], previous.found.position)
    score = previous.score.select((slice(None), 0)).where(was_tested, previous.found.score)
    return replace(
        previous,
        found=BestPoint(position, score),
        reference_score=initial.reference_score,
        memory=initial.memory,
        moves=initial.moves,
        constants=initial.constants,
        visited=None,
        visited_index=None,
        convergence=None,
        remaining_rounds=initial.remaining_rounds,
        reevaluation=initial.reevaluation._replace(incumbent=position.clone()),
    )


def restore_initial_positions(snapshot: Snapshot, template: State) -> Tensor | None:
    """Returns the stored positions of `x0`, in the dtype and on the device of `template`."""
    positions = snapshot["start"]
    if positions is None:
        return None
    runs, particles, dim = template.position.shape
    is_valid = (
        positions.ndim > 1
        and positions.shape[:-2] in ((), (runs,))
        and positions.shape[-2] <= particles
        and positions.shape[-1] == dim
    )
    if not is_valid:
        raise ValueError(
            f"stored x0 has shape {list(positions.shape)}; expected [points, {dim}] or "
            f"[{runs}, points, {dim}], with at most {particles} points"
        )
    return positions.to(template.low)


def restore_known_points(snapshot: Snapshot, template: State, point_count: int) -> KnownPoints | None:
    """Returns the stored `x0` and `y0`, which must have `point_count` points for each run."""
    if not point_count:
        return None
    stored = snapshot["known_points"]
    known_points = KnownPoints(*(stored[name].to(template.low) for name in KnownPoints._fields))
    runs, _, dim = template.position.shape
    shapes = [list(tensor.shape) for tensor in known_points]
    if shapes != [[runs, point_count, dim], [runs, point_count], [runs, point_count]]:
        raise ValueError(f"stored known_points have the shapes {shapes}; expected {point_count} points a run")
    return known_points


def find_out_of_range_field(state: State, iteration: int) -> str | None:
    """Returns the name of the first field with an index or a count that a kernel can't use safely."""
    particles = state.cost.shape[1]
    valid_ranges = {
        "champion": range(particles),
        "constants.neighbor_indices": range(particles),
        "graph.links": range(-1, particles),
        "constants.topology_kind": range(topologies.DYNAMIC, topologies.FIXED + 1),
        "topology": range(len(state.constants.topology_kind)),
        "move": range(len(state.moves)),
        "age": range(iteration + 1),
        "remaining_rounds": range(1),
        "visited.point_count": range(MAX_POINT_COUNT),
        "archive.is_member": range(2),
    }
    if state.archive is not None:  # an archive without free slots could never take the particles
        valid_ranges["archive.capacity"] = range(1, state.archive.is_member.shape[1])
    tensors = records.get_leaves(state)
    for name, valid_range in valid_ranges.items():
        tensor = tensors.get(name)
        if tensor is not None and ((tensor < valid_range.start) | (tensor >= valid_range.stop)).any():
            return name
    return None


def _has_same_layout(actual: Tensor, expected: Tensor, variable_axis: int | None) -> bool:
    """Compares the dtypes and the shapes. Along `variable_axis`, any two positive lengths match."""
    if actual.dtype != expected.dtype or actual.ndim != expected.ndim:
        return False
    for axis, (length, expected_length) in enumerate(zip(actual.shape, expected.shape, strict=True)):
        may_differ = axis == variable_axis and length > 0 and expected_length > 0
        if length != expected_length and not may_differ:
            return False
    return True
