"""Reserves most decisions for the smooth move, on problems where that move is stronger than in training.

The default network never saw true gradients, nor SQP on a large problem, and would underrate the move. A
reserved decision is recorded like a sampled one, so the network's observations keep their meaning. A
controller that is being trained, or that a user has trained, makes all of its decisions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchswarm.controllers.actions import Action
from torchswarm.controllers.summary import RunSummary
from torchswarm.swarm.moves import QuasiNewton
from torchswarm.swarm.moves.sequential_quadratic import MAX_QP_ROWS
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import State

# The constants below were chosen empirically, on generated problems.
_PERIOD = 4  # the network makes at most one in this many decisions
_MIN_PARTICLES = 5  # and none in a smaller swarm, in which its other moves would be of no use


class Reservation(NamedTuple):
    """`action` is the index of the smooth move's action."""

    action: int

    def override_action(self, sampled_action: Tensor, summary: RunSummary) -> Tensor:
        """The network keeps its decision only if it is due, and the best point has stopped improving."""
        is_due = summary.decision_index.int() % _PERIOD == _PERIOD - 1
        has_stalled = summary.stalled_iterations >= summary.decision_interval
        has_descended = summary.move_summaries["QuasiNewton"].start_count > 1
        is_free = is_due & has_stalled & has_descended & (summary.particle_count >= _MIN_PARTICLES)
        return sampled_action.where(is_free, self.action)


def plan_reservation(actions: Sequence[Action], state: State, settings: Settings) -> Reservation | None:
    """Returns None if the network makes all decisions. `state` is that of the whole batch."""
    smooth_actions = [index for index, action in enumerate(actions) if type(action.move) is QuasiNewton]
    if not settings.reserves_decisions or not smooth_actions or settings.noisy:
        return None
    if state.constants.variable_types is not None:  # the other moves search discrete variables better
        return None
    rows = state.constants.qp_rows
    is_large = rows is not None and len(rows) > MAX_QP_ROWS
    return Reservation(smooth_actions[0]) if settings.uses_gradients or is_large else None
