"""Validates what a user's controller wrote to the state, before a kernel reads the state."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.snapshots import find_out_of_range_field
from torchswarm.swarm.state import State


@contextlib.contextmanager
def validate_decision(
    state: State, controller: Controller, moves: Sequence[Move], iteration: int
) -> Iterator[None]:
    """Wraps a call of `controller.steer`, and raises a `ValueError` if the call left `state` invalid.

    An invalid or interrupted decision is rolled back, so that the swarm can still be saved.
    """
    original = records.map_leaves(Tensor.detach, state)  # shares the memory, but not the tensor objects
    controls = [
        original.topology,
        original.move,
        original.restart,
        original.memory,
        *(move_state.parameters for move_state in original.moves),
    ]
    backups = [tensor.clone() for tensor in controls]
    try:
        yield
        if message := _describe_error(state, original, moves, iteration):
            raise ValueError(f"{type(controller).__name__}.steer {message}")
    except BaseException:
        vars(state).clear()
        vars(state).update(vars(original))
        for tensor, backup in zip(controls, backups, strict=True):
            tensor.copy_(backup)
        raise


def _describe_error(state: State, original: State, moves: Sequence[Move], iteration: int) -> str | None:
    """Returns the first invalid change from `original` to `state`, as the predicate of a sentence."""
    if unknown_names := vars(state).keys() - vars(original).keys():
        return f"set state.{min(unknown_names)}, which is not a field: keep your own values in state.memory"

    tensors = records.get_leaves(state)
    for name, original_tensor in records.get_leaves(original).items():
        if _get_layout(tensors.get(name)) != _get_layout(original_tensor):
            attribute = "coefficients" if name == "moves.0.parameters" else name
            return (
                f"replaced or resized state.{attribute}: write in place, as in state.{attribute}.copy_(...)"
            )

    if field_name := find_out_of_range_field(state, iteration):
        return f"left an index out of range in state.{field_name}"

    for index, (move, move_state) in enumerate(zip(moves, state.moves, strict=True)):
        if message := move.fault(move_state.parameters):
            attribute = f"moves[{index}].parameters" if index else "coefficients"
            return f"left in state.{attribute} {message}"
    return None


def _get_layout(value: object) -> Hashable:
    if not isinstance(value, Tensor):
        return None
    return value.data_ptr(), value.shape, value.stride(), value.dtype
