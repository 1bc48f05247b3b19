"""An underpowered car that must build momentum to leave a valley (Moore, 1990). The state is (x, ẋ).

The constants are those of Gymnasium's MountainCarContinuous-v0.
"""

from __future__ import annotations

import torch

from torchswarm.policies.simulator import Simulator, StepResult, TensorTuple

_MIN_POSITION = -1.2
_MAX_POSITION = 0.6
_GOAL_POSITION = 0.45
_MAX_SPEED = 0.07
_ENGINE_ACCELERATION = 0.0015  # per unit of action
_GRAVITY = 0.0025
_GOAL_REWARD = 100
_ACTION_COST = 0.1  # per squared unit of action


def step_mountain_car(state: TensorTuple, action: TensorTuple) -> StepResult:
    """The force is clipped to ±1, but the action cost applies to the unclipped force."""
    position, velocity = state
    force = action[0]
    velocity = velocity + _ENGINE_ACCELERATION * force.clamp(-1, 1) - _GRAVITY * torch.cos(3 * position)
    velocity = velocity.clamp(-_MAX_SPEED, _MAX_SPEED)
    position = (position + velocity).clamp(_MIN_POSITION, _MAX_POSITION)
    velocity = torch.where((position <= _MIN_POSITION) & (velocity < 0), 0.0, velocity)
    terminated = (position >= _GOAL_POSITION) & (velocity >= 0)
    reward = _GOAL_REWARD * terminated.type_as(position) - _ACTION_COST * force**2
    return StepResult((position, velocity), reward, terminated)


MOUNTAIN_CAR = Simulator(
    "MountainCarContinuous-v0",
    step=step_mountain_car,
    start=((-0.6, -0.4), (0, 0)),
    state_names=("position", "velocity"),
    actions=((-1, 1),),
    steps=999,
    gymnasium_id="MountainCarContinuous-v0",
)
