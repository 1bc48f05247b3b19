"""Random simulators for training the controller of policy search. None is one of Gymnasium's.

Together they cover unstable dynamics, gaits, survival bonuses, sparse rewards and crashes. All ranges and
coefficients in this module were chosen empirically.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchswarm.policies.simulator import Simulator, StartRange, StepResult, TensorTuple
from torchswarm.training.problems.distributions import draw_bernoulli, draw_element, draw_log_uniform

_DT = 0.05  # the time step of all simulators but the hopper
_EPISODE_LENGTHS = (200, 400, 700)
_ACTION_RANGE = (-1, 1)

_HOPPER_DT = 0.007
_HOPPER_SUBSTEPS = 2  # integration steps per action
_GRAVITY = 9.8
_LEG_DAMPING = 2
_FRICTION_COEFFICIENT = 0.8
_FRICTION_SLOPE = 3  # the friction saturates at the slip speed 1 / _FRICTION_SLOPE
_FRICTION_STIFFNESS = 2.4  # the product of those two


def draw_balancer(rng: Generator) -> Simulator:
    """Draws coupled masses, some of them unstable, that must be held near 0 against noise."""
    mass_count, motor_count = draw_element(rng, [(2, 1), (3, 2), (5, 3)])
    coupling = 0.7 * _draw_normal_weights(rng, mass_count, mass_count)
    stiffness = coupling + torch.from_numpy(np.diag(rng.uniform(-3, 1.5, mass_count)))
    motor_gains = draw_log_uniform(rng, 2, 8) * _draw_normal_weights(rng, motor_count, mass_count)
    damping = draw_log_uniform(rng, 0.1, 1)
    noise_level = draw_log_uniform(rng, 0.03, 0.5)
    control_cost = draw_log_uniform(rng, 0.003, 0.1)
    if draw_bernoulli(rng, 0.6):
        survival_bonus = 1.0
        fall_penalty = 0.0
    else:
        survival_bonus = 0.0
        fall_penalty = draw_log_uniform(rng, 50, 300)

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        position, velocity = state
        control = torch.stack(action, -1)
        force = (
            position.sin() @ stiffness.to(position)
            + control @ motor_gains.to(position)
            - damping * velocity
            + noise_level * torch.randn_like(velocity)
        )
        velocity = velocity + _DT * force
        position = position + _DT * velocity
        has_fallen = position.abs().amax(-1) > 1
        reward = (
            survival_bonus
            - position.square().mean(-1)
            - control_cost * control.square().sum(-1)
            - fall_penalty * has_fallen
        )
        return StepResult((position, velocity), reward, has_fallen)

    near_zero = [(-0.2, 0.2)] * mass_count
    return Simulator(
        "balancer",
        step=step,
        start=[near_zero, near_zero],
        actions=[_ACTION_RANGE] * motor_count,
        steps=_draw_episode_length(rng),
    )


def draw_crawler(rng: Generator) -> Simulator:
    """Draws a body that gains speed only from cyclic joint motion. It can veer off course, or topple."""
    joint_count = int(rng.choice([2, 3, 5]))
    coupling = 2 * _draw_normal_weights(rng, joint_count, joint_count)
    # An antisymmetric form, so that the thrust follows the area that the joints' cycle encloses.
    propulsion = _draw_normal_weights(rng, joint_count, joint_count)
    propulsion = propulsion - propulsion.T
    propulsion = propulsion * (draw_log_uniform(rng, 0.5, 2) / propulsion.norm())
    shift_gains, turn_gains, tilt_gains = (
        draw_log_uniform(rng, 0.2, 2) * _draw_normal_weights(rng, joint_count) for _ in range(3)
    )
    motor_gain = draw_log_uniform(rng, 5, 30)
    damping = draw_log_uniform(rng, 1, 5)
    stiffness = draw_log_uniform(rng, 0.5, 8)
    if draw_bernoulli(rng, 0.5):  # the body can topple
        gravity = draw_log_uniform(rng, 1, 6)
        survival_bonus = draw_log_uniform(rng, 0.3, 2)
        tilt_reward = draw_log_uniform(rng, 1, 5)  # falling forward is a local optimum
        max_tilt = 0.6
    else:
        gravity = -3  # restores the upright position
        survival_bonus = 0
        tilt_reward = 0
        max_tilt = 1e3
    control_cost = draw_log_uniform(rng, 1e-3, 0.05)

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        angles, rates, speed, heading, tilt, tilt_rate = state
        control = torch.stack(action, -1)
        torques = motor_gain * control - damping * rates - stiffness * angles + angles @ coupling.to(angles)
        rates = rates + _DT * torques
        next_angles = (angles + _DT * rates).clamp(-1, 1)
        rates = (next_angles - angles) / _DT  # the joint limits stop the motion
        angles = next_angles

        thrust = ((angles @ propulsion.to(angles)) * rates).sum(-1)
        speed = speed + _DT * (thrust - speed)
        turn_rate = rates @ turn_gains.to(angles) + 0.1 * speed * (angles @ turn_gains.to(angles))
        heading = heading + _DT * turn_rate
        tilt_torque = gravity * tilt.sin() + 3 * (control @ tilt_gains.to(angles)) - tilt_rate
        tilt_rate = tilt_rate + _DT * tilt_torque
        tilt = tilt + _DT * tilt_rate

        forward_speed = (speed + rates @ shift_gains.to(angles)) * heading.cos() + tilt_reward * tilt_rate
        reward = survival_bonus + forward_speed - control_cost * control.square().sum(-1)
        return StepResult((angles, rates, speed, heading, tilt, tilt_rate), reward, tilt.abs() > max_tilt)

    near_zero = (-0.05, 0.05)
    joint_ranges = [near_zero] * joint_count
    return Simulator(
        "crawler",
        step=step,
        start=[joint_ranges, joint_ranges, near_zero, near_zero, near_zero, near_zero],
        actions=[_ACTION_RANGE] * joint_count,
        steps=_draw_episode_length(rng),
    )


def draw_hopper(rng: Generator) -> Simulator:
    """Draws a body on one or two spring legs of rest length 1, which falls unless the control is precise."""
    leg_count = int(rng.choice([1, 1, 2]))
    hip_distance = rng.uniform(0, 0.15)  # from the body's center
    hip_offsets = torch.from_numpy(np.array([0.0] if leg_count == 1 else [-hip_distance, hip_distance]))
    stiffness = draw_log_uniform(rng, 60, 150)
    max_thrust = draw_log_uniform(rng, 15, 40)
    max_torque = draw_log_uniform(rng, 2, 6)
    body_inertia = draw_log_uniform(rng, 0.1, 0.4)
    leg_inertia = draw_log_uniform(rng, 0.02, 0.06)
    hip_damping = draw_log_uniform(rng, 0.1, 0.4)
    max_pitch = rng.uniform(0.25, 0.6)
    survival_bonus = draw_log_uniform(rng, 0.5, 1.5)

    def integrate_substep(state: TensorTuple, hip_control: Tensor, thrust_control: Tensor) -> TensorTuple:
        height, pitch, forward_speed, vertical_speed, pitch_rate, leg_angles, leg_rates = state
        hips = hip_offsets.to(leg_angles)
        sin = leg_angles.sin()
        cos = leg_angles.cos()
        hip_heights = height[..., None] + hips * pitch[..., None]
        lengths = (hip_heights / cos.clamp(min=0.3)).clamp(min=0.3)  # from hip to ground, along each leg
        extension_speeds = vertical_speed[..., None] * cos - forward_speed[..., None] * sin
        slip_speeds = forward_speed[..., None] * cos + vertical_speed[..., None] * sin + lengths * leg_rates

        leg_forces = stiffness * (1 - lengths) + max_thrust * thrust_control - _LEG_DAMPING * extension_speeds
        has_contact = lengths < 1
        axial_forces = leg_forces.clamp(min=0) * has_contact
        friction = -_FRICTION_COEFFICIENT * axial_forces * (_FRICTION_SLOPE * slip_speeds).clamp(-1, 1)
        hip_torques = max_torque * hip_control - hip_damping * (leg_rates - pitch_rate[..., None])
        vertical_forces = axial_forces * cos + friction * sin
        forward_forces = friction * cos - axial_forces * sin

        dt = _HOPPER_DT
        forward_speed = forward_speed + dt * forward_forces.sum(-1)
        vertical_speed = vertical_speed + dt * (vertical_forces.sum(-1) - _GRAVITY)
        pitch_rate = pitch_rate + dt / body_inertia * (hips * vertical_forces - hip_torques).sum(-1)
        # The friction is stiff, so the legs take an implicit step.
        effective_inertia = leg_inertia + dt * _FRICTION_STIFFNESS * axial_forces * lengths**2
        leg_rates = leg_rates + dt * (hip_torques + lengths * friction) / effective_inertia
        height = height + dt * vertical_speed
        pitch = pitch + dt * pitch_rate
        leg_angles = leg_angles + dt * leg_rates
        return height, pitch, forward_speed, vertical_speed, pitch_rate, leg_angles, leg_rates

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        control = torch.stack(action, -1)
        for _ in range(_HOPPER_SUBSTEPS):
            state = integrate_substep(state, control[..., :leg_count], control[..., leg_count:])
        height, pitch, forward_speed, _, _, leg_angles, _ = state
        has_fallen = (height < 0.6) | (pitch.abs() > max_pitch) | (leg_angles.abs().amax(-1) > 1.2)
        reward = survival_bonus + forward_speed - 1e-3 * control.square().sum(-1)
        return StepResult(state, reward, has_fallen)

    height_range = (1.02, 1.05)
    near_zero = (-0.01, 0.01)
    leg_ranges = [near_zero] * leg_count
    return Simulator(
        "hopper",
        step=step,
        start=[height_range, near_zero, near_zero, near_zero, near_zero, leg_ranges, leg_ranges],
        actions=[_ACTION_RANGE] * (2 * leg_count),
        steps=int(rng.choice([500, 800])),
    )


def draw_boat(rng: Generator) -> Simulator:
    """Draws a boat that must dock slowly at the origin, in a current that it does not observe.

    The discrete action fires one of the thrusters, and the last action fires none.
    """
    thruster_count = int(rng.choice([3, 5]))
    thruster_positions = np.arange(thruster_count) + rng.uniform(-0.2, 0.2, thruster_count)
    angles = torch.from_numpy(2 * np.pi * thruster_positions / thruster_count)
    thrusts = draw_log_uniform(rng, 0.5, 2) * torch.stack([angles.cos(), angles.sin()], 1)
    current_strength = draw_log_uniform(rng, 0.03, 0.25)
    drag = draw_log_uniform(rng, 0.03, 0.5)
    fuel_cost = draw_log_uniform(rng, 0.003, 0.05)
    docking_tolerance = draw_log_uniform(rng, 0.15, 0.4)  # for both the distance and the speed
    docking_reward = draw_log_uniform(rng, 10, 60)  # also the penalty for any other termination
    shaping_weight = draw_log_uniform(rng, 3, 30)

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        position, velocity, current = state
        fired = torch.stack([action[0] == index for index in range(thruster_count)], -1).to(position)
        force = fired @ thrusts.to(position) + current - drag * velocity + 0.2 * torch.randn_like(velocity)
        next_velocity = velocity + _DT * force
        next_position = position + _DT * next_velocity

        distance = next_position.norm(dim=-1)
        speed = next_velocity.norm(dim=-1)
        progress = position.norm(dim=-1) + velocity.norm(dim=-1) - distance - speed
        is_terminated = (next_position[..., 0] < 0) | (distance > 3)
        is_docked = (distance < docking_tolerance) & (speed < docking_tolerance)
        terminal_reward = docking_reward * is_terminated * (2 * is_docked - 1)
        reward = shaping_weight * progress - fuel_cost * fired.sum(-1) + terminal_reward
        return StepResult((next_position, next_velocity, current), reward, is_terminated)

    def observe(state: TensorTuple) -> TensorTuple:
        position, velocity, _ = state
        return position, velocity

    start: list[StartRange] = [
        [(1, 1.5), (-0.7, 0.7)],
        [(-0.4, 0.4), (-0.4, 0.4)],
        [(-1.3 * current_strength, -0.7 * current_strength), (-current_strength / 3, current_strength / 3)],
    ]
    return Simulator(
        "boat",
        step=step,
        start=start,
        actions=thruster_count + 1,
        steps=_draw_episode_length(rng),
        observe=observe,
    )


def draw_reacher(rng: Generator) -> Simulator:
    """Draws an arm of two links and total length 1, whose tip must reach a target."""
    upper_length = rng.uniform(0.3, 0.7)
    motor_gain = draw_log_uniform(rng, 4, 20)
    damping = draw_log_uniform(rng, 1, 6)
    gravity = draw_log_uniform(rng, 0.1, 3)
    control_cost = draw_log_uniform(rng, 0.003, 0.1)
    target_limit = rng.uniform(0.2, 0.7)

    def compute_tip_error(angles: Tensor, target: Tensor) -> Tensor:
        upper_angle = angles[..., 0]
        lower_angle = angles.sum(-1)
        tip_x = upper_length * upper_angle.cos() + (1 - upper_length) * lower_angle.cos()
        tip_y = upper_length * upper_angle.sin() + (1 - upper_length) * lower_angle.sin()
        return torch.stack([tip_x, tip_y], -1) - target

    def step(state: TensorTuple, action: TensorTuple) -> StepResult:
        angles, rates, target = state
        control = torch.stack(action, -1)
        rates = rates + _DT * (motor_gain * control - damping * rates - gravity * angles.cos())
        angles = angles + _DT * rates
        reward = -compute_tip_error(angles, target).norm(dim=-1) - control_cost * control.square().sum(-1)
        return StepResult((angles, rates, target), reward)

    def observe(state: TensorTuple) -> TensorTuple:
        angles, rates, target = state
        return angles.cos(), angles.sin(), rates, compute_tip_error(angles, target)

    start: list[StartRange] = [
        [(-0.3, 0.3), (0.5, 1.5)],
        [(0, 0), (0, 0)],
        [(-target_limit, target_limit)] * 2,
    ]
    return Simulator(
        "reacher", step=step, start=start, actions=[_ACTION_RANGE] * 2, steps=200, observe=observe
    )


def _draw_normal_weights(rng: Generator, *shape: int) -> Tensor:
    """Draws normal weights of variance 1 / shape[0], so that `x @ weights` has entries of the size of x's."""
    return torch.from_numpy(rng.normal(size=shape) / np.sqrt(shape[0]))


def _draw_episode_length(rng: Generator) -> int:
    return int(rng.choice(_EPISODE_LENGTHS))
