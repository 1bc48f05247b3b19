"""The actions and features of a controller for a policy search without bounds. No trained one is shipped.

From the batches' gains, ties, skew and gradient agreement, the controller chooses one of eight step and
spread settings for `Gradient`, or a restart. It trains on synthetic simulators and the four fused Gymnasium
tasks.
"""

from __future__ import annotations

from torchswarm.controllers.actions import Action
from torchswarm.controllers.features import GRADIENT_FEATURES
from torchswarm.swarm.moves import Gradient
from torchswarm.training.controller_spec import ControllerSpec


def _build_gradient_action(step_factor: float, spread_factor: float, restart: bool = False) -> Action:
    """Returns the move `Gradient` with multiples of its default step and spread."""
    defaults = Gradient.Parameters()
    move = Gradient(step=step_factor * defaults.step, spread=spread_factor * defaults.spread)
    return Action(move=move, restart=restart)


# The numbers below were chosen empirically. A controller file stores the actions in order, without names.
ACTIONS = {
    "default": _build_gradient_action(step_factor=1, spread_factor=1),
    "long_step": _build_gradient_action(step_factor=2, spread_factor=1),
    "narrow": _build_gradient_action(step_factor=1, spread_factor=0.45),
    "narrow_short_step": _build_gradient_action(step_factor=0.4, spread_factor=0.45),
    "very_narrow": _build_gradient_action(step_factor=0.3, spread_factor=0.15),
    "wide": _build_gradient_action(step_factor=1.6, spread_factor=2.5),
    "wide_long_step": _build_gradient_action(step_factor=3.5, spread_factor=2.5),
    "restart": _build_gradient_action(step_factor=1, spread_factor=1, restart=True),
}

CONTROLLER_SPEC = ControllerSpec(
    actions=tuple(ACTIONS.values()),
    every=4,
    decisions=8,
    features=(*GRADIENT_FEATURES, "budget_used", "wide_dim", "particles", "iterations"),
    temperature=0.3,
)
