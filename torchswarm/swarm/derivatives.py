"""Requests true derivatives for the runs whose move reads them, and writes those to the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.swarm.move import Move
from torchswarm.swarm.state import State


class DerivativeRequest(NamedTuple):
    """The points of a batch at which derivatives are needed."""

    is_needed: Tensor  # [R]: the runs
    is_first_point_only: bool  # whether a run needs them only at its first point, and not at all points
    needs_jacobian: bool  # whether it also needs those of the constraints there


def plan_derivatives(state: State, moves: Sequence[Move]) -> DerivativeRequest | None:
    """Returns the request for the pending positions, or None if no run needs derivatives."""
    assert state.derivatives is not None
    is_reading = np.array([move.reads_derivatives for move in moves])
    # On small arrays, NumPy is several times faster than torch.
    move_indices, active, restart = (
        flags.numpy(force=True) for flags in (state.move, state.active, state.restart)
    )
    mask = is_reading[move_indices] & (active > restart)
    if not mask.any():
        return None
    is_needed = torch.from_numpy(mask).to(state.move.device)
    is_first_point_only = all(move.reads_constraints for move in moves if move.reads_derivatives)
    return DerivativeRequest(is_needed, is_first_point_only, state.derivatives.jacobian is not None)


class DerivativeValues(NamedTuple):
    """The derivatives with respect to the positions. Those of other runs than the requested are ignored."""

    gradient: Tensor  # [R, n, D]: at each run's first n points, as the objective returned them
    jacobian: Tensor | None  # [R, C, D]: of the inequalities, the equalities and the linear equalities
    is_needed: Tensor  # as in the request


def apply_derivatives(state: State, values: DerivativeValues) -> None:
    derivatives = state.derivatives
    assert derivatives is not None
    point_count = values.gradient.shape[1]
    torch.mul(values.gradient, state.constants.sign, out=derivatives.gradient[:, :point_count])
    derivatives.evaluation_count.add_(values.is_needed, alpha=point_count)
    if derivatives.jacobian is not None and values.jacobian is not None:
        derivatives.jacobian.copy_(values.jacobian)
