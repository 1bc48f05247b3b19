"""A torque-limited pendulum. The state is (θ, ω), with θ = 0 upright.

The constants are those of Gymnasium's Pendulum-v1.

In both tasks, the network gets cos θ, sin θ and ω/8, and returns a torque in ±2. `pendulum_swingup` starts
hanging at rest, and its return is the mean of 1 − |θ|/π over 200 steps. θ is read before each step, which the
paper does not specify; reading it afterward would add 0.005 to every return.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from torchswarm.policies.simulator import Simulator, StepResult, TensorTuple, wrap_angle

_EPISODE_LENGTH = 200
_TIME_STEP = 0.05  # s
_MAX_SPEED = 8.0  # rad/s
_MAX_TORQUE = 2.0  # N m
_GRAVITY = 10.0  # m/s²
_MASS = 1.0  # kg
_LENGTH = 1.0  # m
_VELOCITY_COST = 0.1  # relative to the cost of the squared angle
_TORQUE_COST = 0.001  # relative to the cost of the squared angle
# The angular acceleration of a horizontal uniform rod under gravity.
_GRAVITY_ACCELERATION = 3 * _GRAVITY / (2 * _LENGTH)
# The rod's angular acceleration per unit of torque.
_INVERSE_INERTIA = 3 / (_MASS * _LENGTH**2)


def observe_pendulum(state: TensorTuple) -> TensorTuple:
    """Returns (cos θ, sin θ, ω)."""
    angle, velocity = state
    return torch.cos(angle), torch.sin(angle), velocity


def step_pendulum(state: TensorTuple, action: TensorTuple) -> StepResult:
    """Takes one semi-implicit Euler step. The reward is computed from the state before the step."""
    angle, velocity = state
    torque = action[0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
    reward = -(wrap_angle(angle) ** 2 + _VELOCITY_COST * velocity**2 + _TORQUE_COST * torque**2)
    acceleration = _GRAVITY_ACCELERATION * torch.sin(angle) + _INVERSE_INERTIA * torque
    velocity = (velocity + acceleration * _TIME_STEP).clamp(-_MAX_SPEED, _MAX_SPEED)
    return StepResult((angle + velocity * _TIME_STEP, velocity), reward, False)


def step_swingup(state: TensorTuple, action: TensorTuple) -> StepResult:
    """The reward of Okada (2023), equations 1 and 2. θ is read before the step, so the first reward is 0."""
    uprightness = 1 - wrap_angle(state[0]).abs() * (1 / math.pi)
    return StepResult(step_pendulum(state, action).state, uprightness * (1 / _EPISODE_LENGTH), False)


def step_swingup_with_energy(state: TensorTuple, action: TensorTuple) -> tuple[TensorTuple, TensorTuple]:
    """Adds a second reward: minus the motor's energy, as a fraction of an episode's at full torque."""
    next_state, uprightness, _ = step_swingup(state, action)
    assert isinstance(uprightness, torch.Tensor)
    torque = action[0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
    return next_state, (uprightness, torque**2 * (-1 / (_MAX_TORQUE**2 * _EPISODE_LENGTH)))


PENDULUM = Simulator(
    "Pendulum-v1",
    step=step_pendulum,
    observe=observe_pendulum,
    observation_scale=(1, 1, 1 / _MAX_SPEED),
    start=((-math.pi, math.pi), (-1, 1)),
    actions=((-_MAX_TORQUE, _MAX_TORQUE),),
    steps=_EPISODE_LENGTH,
    gymnasium_id="Pendulum-v1",
)
SWINGUP = dataclasses.replace(
    PENDULUM,
    name="pendulum_swingup",
    step=step_swingup,
    start=((math.pi, math.pi), (0, 0)),
    gymnasium_reward=False,
)
SWINGUP_WITH_ENERGY = dataclasses.replace(
    SWINGUP, name="pendulum_energy", step=step_swingup_with_energy, rewards=2, gymnasium_id=None
)
