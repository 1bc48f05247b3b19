"""The simulators of the policy search benchmark, written once for any array module `xp`.

torchswarm runs its built-in Pendulum-v1 and CartPole-v1, so only JAX uses the versions here. Both libraries
run the reacher and the lander from this source. A state, an action or an observation is a tuple with one
array [episodes] per variable.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from experiments.benchmark.contenders.formulas import MAX_SPEED, MAX_TORQUE, TIME_STEP, Array

Arrays = tuple[Array, ...]
Transition = tuple[Arrays, Array, Array]  # the next state, the reward, and whether the episode terminated

_REACHER_TIME_STEP = 0.04  # s
_REACHER_LINK_LENGTH = 0.5  # m; each link has a point mass of 1 kg at its end
_REACHER_MAX_TORQUE = 4.0  # N m
_REACHER_DAMPING = 1.0  # N m s

_LANDER_TIME_STEP = 0.05  # s
_LANDER_GRAVITY = 1.6  # m/s²
_LANDER_MAX_THRUST = 4.0  # m/s²
_LANDER_MAX_ANGULAR_ACCELERATION = 4.0  # rad/s²
_LANDER_MAX_DISTANCE = 6.0  # m from the pad along either axis; an episode terminates beyond this


class ControlTask(NamedTuple):
    """The arguments of a `ts.Simulator`, whose functions take `xp` first."""

    step: Callable[[ModuleType, Arrays, Arrays], Transition]
    observe: Callable[[ModuleType, Arrays], Arrays]
    start: tuple[tuple[float, float], ...]
    max_action: float | None  # each action is in [-max_action, max_action]; None means two discrete actions
    can_terminate: bool


def _observe_pendulum(xp: ModuleType, state: Arrays) -> Arrays:
    angle, velocity = state
    return xp.cos(angle), xp.sin(angle), velocity / MAX_SPEED


def _step_pendulum(xp: ModuleType, state: Arrays, action: Arrays) -> Transition:
    """Gymnasium's Pendulum-v1."""
    angle, velocity = state
    (torque,) = action
    wrapped_angle = angle - math.tau * xp.round(angle * (1 / math.tau))
    reward = -(wrapped_angle**2 + 0.1 * velocity**2 + 0.001 * torque**2)
    velocity = xp.clip(velocity + TIME_STEP * (15 * xp.sin(angle) + 3 * torque), -MAX_SPEED, MAX_SPEED)
    return (angle + TIME_STEP * velocity, velocity), reward, False


def _observe_state(_xp: ModuleType, state: Arrays) -> Arrays:
    return state


def _step_cartpole(xp: ModuleType, state: Arrays, action: Arrays) -> Transition:
    """Gymnasium's CartPole-v1."""
    position, velocity, angle, angular_velocity = state
    sin = xp.sin(angle)
    cos = xp.cos(angle)
    center_of_mass_offset = 0.05 / 1.1
    force_per_mass = (2 * action[0] - 1) * (10 / 1.1) + center_of_mass_offset * angular_velocity**2 * sin
    angular_acceleration = (9.8 * sin - cos * force_per_mass) / (2 / 3 - center_of_mass_offset * cos**2)
    acceleration = force_per_mass - center_of_mass_offset * angular_acceleration * cos
    position = position + 0.02 * velocity
    angle = angle + 0.02 * angular_velocity
    velocity = velocity + 0.02 * acceleration
    angular_velocity = angular_velocity + 0.02 * angular_acceleration
    terminated = (xp.abs(position) > 2.4) | (xp.abs(angle) > math.radians(12))
    return (position, velocity, angle, angular_velocity), 1.0, terminated


def _compute_target_offset(xp: ModuleType, state: Arrays) -> Arrays:
    """Return the vector from the reacher's fingertip to its target."""
    shoulder, elbow, _, _, target_x, target_y = state
    tip_x = _REACHER_LINK_LENGTH * (xp.cos(shoulder) + xp.cos(shoulder + elbow))
    tip_y = _REACHER_LINK_LENGTH * (xp.sin(shoulder) + xp.sin(shoulder + elbow))
    return target_x - tip_x, target_y - tip_y


def _observe_reacher(xp: ModuleType, state: Arrays) -> Arrays:
    shoulder, elbow, *velocities_and_target = state
    joint_features = (xp.cos(shoulder), xp.sin(shoulder), xp.cos(elbow), xp.sin(elbow))
    return *joint_features, *velocities_and_target, *_compute_target_offset(xp, state)


def _step_reacher(xp: ModuleType, state: Arrays, action: Arrays) -> Transition:
    """A horizontal two-link arm. The reward is minus the distance to the target, less a control cost."""
    shoulder, elbow, shoulder_velocity, elbow_velocity, target_x, target_y = state
    offset_x, offset_y = _compute_target_offset(xp, state)
    reward = -xp.sqrt(offset_x**2 + offset_y**2) - 0.01 * (action[0] ** 2 + action[1] ** 2)

    link_inertia = _REACHER_LINK_LENGTH**2
    coriolis_factor = link_inertia * xp.sin(elbow)
    shoulder_torque = _REACHER_MAX_TORQUE * action[0] - _REACHER_DAMPING * shoulder_velocity
    shoulder_torque += coriolis_factor * elbow_velocity * (2 * shoulder_velocity + elbow_velocity)
    elbow_torque = _REACHER_MAX_TORQUE * action[1] - _REACHER_DAMPING * elbow_velocity
    elbow_torque -= coriolis_factor * shoulder_velocity**2

    # The mass matrix is link_inertia * [[1 + 2 * coupling, coupling], [coupling, 1]].
    coupling = 1 + xp.cos(elbow)
    impulse_factor = _REACHER_TIME_STEP / (link_inertia * (1 + 2 * coupling - coupling**2))
    shoulder_change = impulse_factor * (shoulder_torque - coupling * elbow_torque)
    elbow_change = impulse_factor * ((1 + 2 * coupling) * elbow_torque - coupling * shoulder_torque)
    shoulder_velocity = xp.clip(shoulder_velocity + shoulder_change, -10, 10)
    elbow_velocity = xp.clip(elbow_velocity + elbow_change, -10, 10)
    shoulder = shoulder + _REACHER_TIME_STEP * shoulder_velocity
    elbow = elbow + _REACHER_TIME_STEP * elbow_velocity
    return (shoulder, elbow, shoulder_velocity, elbow_velocity, target_x, target_y), reward, False


def _observe_lander(xp: ModuleType, state: Arrays) -> Arrays:
    x, height, x_velocity, vertical_velocity, angle, angular_velocity, wind = state
    return x, height, x_velocity, vertical_velocity, xp.cos(angle), xp.sin(angle), angular_velocity, wind


def _step_lander(xp: ModuleType, state: Arrays, action: Arrays) -> Transition:
    """A planar rocket in a constant wind. A slow, upright touchdown at x = 0 earns up to 100."""
    x, height, x_velocity, vertical_velocity, angle, angular_velocity, wind = state
    throttle = (action[0] + 1) / 2
    thrust = _LANDER_MAX_THRUST * throttle
    x_velocity = x_velocity + _LANDER_TIME_STEP * (wind - thrust * xp.sin(angle))
    vertical_velocity = vertical_velocity + _LANDER_TIME_STEP * (thrust * xp.cos(angle) - _LANDER_GRAVITY)
    angular_velocity = angular_velocity + _LANDER_TIME_STEP * _LANDER_MAX_ANGULAR_ACCELERATION * action[1]
    x = x + _LANDER_TIME_STEP * x_velocity
    height = height + _LANDER_TIME_STEP * vertical_velocity
    angle = angle + _LANDER_TIME_STEP * angular_velocity

    has_landed = height <= 0
    has_escaped = (xp.abs(x) > _LANDER_MAX_DISTANCE) | (height > _LANDER_MAX_DISTANCE)
    landing_error = x**2 + x_velocity**2 + vertical_velocity**2 + angle**2
    reward = xp.where(has_landed, 100 / (1 + landing_error), 0.0) - 0.05 * throttle
    next_state = (x, height, x_velocity, vertical_velocity, angle, angular_velocity, wind)
    return next_state, reward, has_landed | has_escaped


CONTROL_TASKS = {
    "Pendulum-v1": ControlTask(
        _step_pendulum, _observe_pendulum, ((-math.pi, math.pi), (-1, 1)), MAX_TORQUE, can_terminate=False
    ),
    "CartPole-v1": ControlTask(
        _step_cartpole, _observe_state, ((-0.05, 0.05),) * 4, None, can_terminate=True
    ),
    "reacher": ControlTask(
        _step_reacher,
        _observe_reacher,
        start=((-0.5, 0.5), (0.5, 1.5), (0, 0), (0, 0), (-0.2, 0.7), (-0.7, 0.7)),
        max_action=1.0,
        can_terminate=False,
    ),
    "lander": ControlTask(
        _step_lander,
        _observe_lander,
        start=((-2, 2), (3, 4), (-0.5, 0.5), (-1, 0), (-0.3, 0.3), (-0.3, 0.3), (-0.2, 0.2)),
        max_action=1.0,
        can_terminate=True,
    ),
}
