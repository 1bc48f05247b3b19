"""User-defined objectives and simulators, each in idiomatic torch and in a manually simplified form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchswarm as ts
from experiments.benchmark.contenders.torchswarm_api import build_minimize_variants, build_rollout_variants
from experiments.benchmark.contenders.variants import Variants
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload

# The "puck" simulator pushes a body in the plane toward a goal. Its mass matrix depends on its position.
_DRAG_MATRIX = torch.tensor([[0.3, 0.1], [0.1, 0.2]])
_GOAL_POSITION = torch.tensor([1.0, -0.5])
_TIME_STEP = 0.1
_INITIAL_POSITION_RANGES = [(-1, 1), (-1, 1)]
_INITIAL_VELOCITY_RANGES = [(0, 0), (0, 0)]


class _PuckState(NamedTuple):
    """The fields are tensors [episodes, 2] in a step, and lists of ranges in the simulator's `start`."""

    position: Any
    velocity: Any


def build_fused_sphere_variants(workload: PSOWorkload) -> Variants:
    return build_minimize_variants(ts.fuse(lambda x: ((x - 1) ** 2).sum(-1)), workload)


def build_formula_sphere_variants(workload: PSOWorkload) -> Variants:
    return build_minimize_variants(ts.Formula(lambda x: (x - 1) ** 2), workload)


def build_fused_least_squares_variants(workload: PSOWorkload) -> Variants:
    matrix = _generate_matrix(workload)
    target = matrix.sum(0)
    return build_minimize_variants(ts.fuse(lambda x: ((x @ matrix - target) ** 2).sum(-1)), workload)


def build_formula_least_squares_variants(workload: PSOWorkload) -> Variants:
    objective = ts.functions.sphere.transformed(torch.ones(workload.dimension), _generate_matrix(workload))
    return build_minimize_variants(objective, workload)


def build_matrix_puck_variants(workload: RolloutWorkload) -> Variants:
    initial_ranges = _PuckState(_INITIAL_POSITION_RANGES, _INITIAL_VELOCITY_RANGES)
    return _build_puck_variants(_step_puck_with_matrices, initial_ranges, workload)


def build_scalar_puck_variants(workload: RolloutWorkload) -> Variants:
    initial_ranges = _INITIAL_POSITION_RANGES + _INITIAL_VELOCITY_RANGES
    return _build_puck_variants(_step_puck_with_scalars, initial_ranges, workload)


def _generate_matrix(workload: PSOWorkload) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(workload.dimension, workload.dimension, generator=generator)
    return matrix.to(workload.device, getattr(torch, workload.dtype))


def _build_puck_variants(
    step: Callable[..., Any], initial_ranges: _PuckState | list[tuple[int, int]], workload: RolloutWorkload
) -> Variants:
    simulator = ts.Simulator(
        "puck", step=step, start=initial_ranges, actions=[(-1, 1)] * 2, steps=workload.step_count
    )
    return build_rollout_variants(workload, simulator)


def _step_puck_with_matrices(state: _PuckState, action: tuple[Tensor, ...]) -> tuple[_PuckState, Tensor]:
    """Return the next state and the reward, which is the negative distance to the goal."""
    position, velocity = state
    mass_matrix = torch.eye(2).to(position) + position[:, :, None] * position[:, None]
    force = torch.stack(action, -1) - velocity @ _DRAG_MATRIX.to(velocity)
    acceleration = torch.linalg.solve(mass_matrix, force[..., None])[..., 0]
    velocity = velocity + _TIME_STEP * acceleration
    position = position + _TIME_STEP * velocity
    distance = (position - _GOAL_POSITION.to(position)).norm(dim=-1)
    return _PuckState(position, velocity), -distance


def _step_puck_with_scalars(
    state: tuple[Tensor, ...], action: tuple[Tensor, ...]
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The same step as `_step_puck_with_matrices`, with the linear system solved by Cramer's rule."""
    x, y, velocity_x, velocity_y = state
    mass_xx = 1 + x * x
    mass_xy = x * y
    mass_yy = 1 + y * y
    force_x = action[0] - (0.3 * velocity_x + 0.1 * velocity_y)
    force_y = action[1] - (0.1 * velocity_x + 0.2 * velocity_y)
    scale = _TIME_STEP / (mass_xx * mass_yy - mass_xy * mass_xy)
    velocity_x = velocity_x + scale * (mass_yy * force_x - mass_xy * force_y)
    velocity_y = velocity_y + scale * (mass_xx * force_y - mass_xy * force_x)
    x = x + _TIME_STEP * velocity_x
    y = y + _TIME_STEP * velocity_y
    distance = ((x - 1) ** 2 + (y + 0.5) ** 2).sqrt()
    return (x, y, velocity_x, velocity_y), -distance
