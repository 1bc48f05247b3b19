"""Two hanging links with a motor at the elbow, in Sutton and Barto's form. The state is (θ₁, θ₂, ω₁, ω₂).

The constants are those of Gymnasium's Acrobot-v1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchswarm.policies.simulator import Simulator, StepResult, TensorTuple, wrap_angle

_GRAVITY = 9.8  # m/s²
_TIME_STEP = 0.2  # s
_MAX_SHOULDER_SPEED = 4 * math.pi  # rad/s
_MAX_ELBOW_SPEED = 9 * math.pi  # rad/s
# Stages 2 to 4 of the classical Runge-Kutta method, as (time offset, weight). Stage 1 has the weight dt/6.
_RUNGE_KUTTA_STAGES = (
    (_TIME_STEP / 2, _TIME_STEP / 3),
    (_TIME_STEP / 2, _TIME_STEP / 3),
    (_TIME_STEP, _TIME_STEP / 6),
)


def observe_acrobot(state: TensorTuple) -> TensorTuple:
    """Returns (cos θ₁, sin θ₁, cos θ₂, sin θ₂, ω₁, ω₂)."""
    shoulder, elbow, *velocities = state
    return torch.cos(shoulder), torch.sin(shoulder), torch.cos(elbow), torch.sin(elbow), *velocities


def _compute_derivatives(state: TensorTuple, torque: Tensor) -> TensorTuple:
    """The equations of motion for links of unit mass, length and inertia, with their mass at mid-length.

    As in Gymnasium, d1 and d2 are inertia terms, and phi1 and phi2 are gravity and velocity terms.
    """
    cos1, sin1, cos2, sin2, omega1, omega2 = observe_acrobot(state)
    d1 = 3.5 + cos2
    d2 = 1.25 + 0.5 * cos2
    phi2 = 0.5 * _GRAVITY * (sin1 * cos2 + cos1 * sin2)
    phi1 = 1.5 * _GRAVITY * sin1 + phi2 - sin2 * omega2 * (0.5 * omega2 + omega1)
    inertia_ratio = d2 / d1
    elbow_torque = torque + inertia_ratio * phi1 - 0.5 * omega1**2 * sin2 - phi2
    elbow_acceleration = elbow_torque / (1.25 - inertia_ratio * d2)
    shoulder_acceleration = -(d2 * elbow_acceleration + phi1) / d1
    return omega1, omega2, shoulder_acceleration, elbow_acceleration


def _extrapolate_state(state: TensorTuple, derivatives: TensorTuple, duration: float) -> TensorTuple:
    return tuple(value + duration * derivative for value, derivative in zip(state, derivatives, strict=True))


def _integrate_state(state: TensorTuple, torque: Tensor) -> TensorTuple:
    """Takes one step of the classical Runge-Kutta method."""
    derivatives = _compute_derivatives(state, torque)
    next_state = _extrapolate_state(state, derivatives, _TIME_STEP / 6)
    for time_offset, weight in _RUNGE_KUTTA_STAGES:
        derivatives = _compute_derivatives(_extrapolate_state(state, derivatives, time_offset), torque)
        next_state = _extrapolate_state(next_state, derivatives, weight)
    return next_state


def step_acrobot(state: TensorTuple, action: TensorTuple) -> StepResult:
    """The reward is −1 per step, until the tip is more than one link's length above the pivot."""
    torque = action[0] - 1
    shoulder, elbow, shoulder_velocity, elbow_velocity = _integrate_state(state, torque)
    shoulder = wrap_angle(shoulder)
    elbow = wrap_angle(elbow)
    shoulder_velocity = shoulder_velocity.clamp(-_MAX_SHOULDER_SPEED, _MAX_SHOULDER_SPEED)
    elbow_velocity = elbow_velocity.clamp(-_MAX_ELBOW_SPEED, _MAX_ELBOW_SPEED)
    terminated = torch.cos(shoulder) + torch.cos(shoulder + elbow) < -1
    reward = terminated.type_as(shoulder) - 1
    return StepResult((shoulder, elbow, shoulder_velocity, elbow_velocity), reward, terminated)


ACROBOT = Simulator(
    "Acrobot-v1",
    step=step_acrobot,
    observe=observe_acrobot,
    start=((-0.1, 0.1),) * 4,
    state_names=("angle 1", "angle 2", "angular velocity 1", "angular velocity 2"),
    actions=3,
    steps=500,
    gymnasium_id="Acrobot-v1",
)
