"""One simulator written with vectors and matrices, and again with scalars."""

import dataclasses
from typing import Any, NamedTuple

import torch

import torchswarm as ts

DRAG = torch.tensor([[0.3, 0.1], [0.1, 0.2]], dtype=torch.float64)
GOAL = torch.tensor([1.0, -0.5], dtype=torch.float64)


class PuckState(NamedTuple):
    position: Any
    velocity: Any


def step_puck(state, action):
    position, velocity = state
    inertia = torch.eye(2).to(position) + position[:, :, None] * position[:, None]
    force = torch.stack(action, -1) - velocity @ DRAG.to(velocity)
    velocity = velocity + 0.1 * torch.linalg.solve(inertia, force[..., None])[..., 0]
    position = position + 0.1 * velocity
    distance = (position - GOAL.to(position)).norm(dim=-1)
    return PuckState(position, velocity), -distance, distance > 9


def step_scalar_puck(state, action):
    x, y, velocity_x, velocity_y = state
    inertia_xx = 1 + x * x
    inertia_xy = x * y
    inertia_yy = 1 + y * y
    force_x = action[0] - (0.3 * velocity_x + 0.1 * velocity_y)
    force_y = action[1] - (0.1 * velocity_x + 0.2 * velocity_y)
    determinant = inertia_xx * inertia_yy - inertia_xy * inertia_xy
    velocity_x = velocity_x + 0.1 * (inertia_yy * force_x - inertia_xy * force_y) / determinant
    velocity_y = velocity_y + 0.1 * (inertia_xx * force_y - inertia_xy * force_x) / determinant
    x = x + 0.1 * velocity_x
    y = y + 0.1 * velocity_y
    distance = ((x - 1) ** 2 + (y + 0.5) ** 2).sqrt()
    return (x, y, velocity_x, velocity_y), -distance, distance > 9


def step_noisy_puck(state, action):
    velocity = state.velocity + 0.1 * torch.randn_like(state.velocity)
    return step_puck(state._replace(velocity=velocity), action)


PUCK = ts.Simulator(
    "puck", step=step_puck, start=PuckState([(-1, 1)] * 2, [(0, 0)] * 2), actions=[(-1, 1)] * 2, steps=30
)
SCALAR_PUCK = dataclasses.replace(PUCK, step=step_scalar_puck, start=PUCK.start_ranges)
NOISY_PUCK = dataclasses.replace(PUCK, step=step_noisy_puck, start=PuckState([(0, 0)] * 2, [(0, 0)] * 2))
