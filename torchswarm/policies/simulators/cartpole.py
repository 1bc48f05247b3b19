"""A pole on a cart (Barto, Sutton and Anderson, 1983). The state is (x, ẋ, θ, ω).

The constants are those of Gymnasium's CartPole-v1.
"""

from __future__ import annotations

import math

import torch

from torchswarm.policies.simulator import Simulator, StepResult, TensorTuple

_GRAVITY = 9.8  # m/s²
_FORCE = 10.0  # N
_TIME_STEP = 0.02  # s
_POLE_MASS = 0.1  # kg
_TOTAL_MASS = 1.1  # kg, of the cart and the pole
_POLE_HALF_LENGTH = 0.5  # m
_CENTER_OF_MASS_OFFSET = _POLE_MASS * _POLE_HALF_LENGTH / _TOTAL_MASS  # m, from the cart along the pole
_MAX_POSITION = 2.4  # m; an episode terminates beyond this
_MAX_ANGLE = math.radians(12)  # an episode terminates beyond this


def step_cartpole(state: TensorTuple, action: TensorTuple) -> StepResult:
    """Takes one explicit Euler step. The reward is 1 for every step, including the terminal one."""
    position, velocity, angle, angular_velocity = state
    sin = torch.sin(angle)
    cos = torch.cos(angle)
    direction = 2 * action[0] - 1
    force_per_mass = direction * (_FORCE / _TOTAL_MASS) + _CENTER_OF_MASS_OFFSET * angular_velocity**2 * sin
    tangential_acceleration = _GRAVITY * sin - cos * force_per_mass
    effective_length = _POLE_HALF_LENGTH * 4 / 3 - _CENTER_OF_MASS_OFFSET * cos**2
    angular_acceleration = tangential_acceleration / effective_length

    position = position + _TIME_STEP * velocity
    angle = angle + _TIME_STEP * angular_velocity
    acceleration = force_per_mass - _CENTER_OF_MASS_OFFSET * angular_acceleration * cos
    velocity = velocity + _TIME_STEP * acceleration
    angular_velocity = angular_velocity + _TIME_STEP * angular_acceleration
    terminated = (position.abs() > _MAX_POSITION) | (angle.abs() > _MAX_ANGLE)
    return StepResult((position, velocity, angle, angular_velocity), 1.0, terminated)


CARTPOLE = Simulator(
    "CartPole-v1",
    step=step_cartpole,
    start=((-0.05, 0.05),) * 4,
    state_names=("position", "velocity", "angle", "angular velocity"),
    actions=2,
    steps=500,
    gymnasium_id="CartPole-v1",
)
