"""The boundary rules, which the option `walls` names. They handle a coordinate that leaves the box."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import where_unlikely

TensorPair = tuple[Tensor, Tensor]
UniformSampler = Callable[[], Tensor]  # returns a uniform random number for each coordinate

OPEN = "open"  # no boundary: the box only determines the initial positions
PROBE = "probe"  # applies `probe_boundary`, and then bounces

# The constants of `probe_boundary`, which were chosen empirically.
_NEAR_DISTANCE = 1e-3  # in box widths: the distance within which a point counts as at the boundary
_MAX_PROBE_SPEED = 0.1  # in box widths per iteration; a faster particle is still exploring, and bounces
_PROBING_FRACTION = 0.2  # the fraction of the particles that may probe in an iteration
_MIN_RELATIVE_STEP = 512  # in machine epsilons of the box's width: the least step that counts as significant
_MIN_ABSOLUTE_STEP = 0.01  # a step that is significant in any box, as a very wide one often means no bound
_STALL_THRESHOLD = 40  # the iterations without improvement after which a particle tries smaller steps too


# Each rule maps a position and a velocity to new ones. `apply_boundary_rule` then clips the position.


def _keep_velocity(
    position: Tensor, velocity: Tensor, low: Tensor, high: Tensor, draw_uniforms: UniformSampler
) -> TensorPair:
    return position, velocity


def _reverse_velocity(
    position: Tensor, velocity: Tensor, low: Tensor, high: Tensor, draw_uniforms: UniformSampler
) -> TensorPair:
    return position, -velocity


def _reflect_position(
    position: Tensor, velocity: Tensor, low: Tensor, high: Tensor, draw_uniforms: UniformSampler
) -> TensorPair:
    width = high - low
    offset = (position - low) - 2 * width * torch.floor((position - low) / (2 * width))  # modulo 2 widths
    return high - (offset - width).abs(), torch.where(offset > width, -velocity, velocity)


def _wrap_position(
    position: Tensor, velocity: Tensor, low: Tensor, high: Tensor, draw_uniforms: UniformSampler
) -> TensorPair:
    width = high - low
    return position - width * torch.floor((position - low) / width), velocity


def _resample_position(
    position: Tensor, velocity: Tensor, low: Tensor, high: Tensor, draw_uniforms: UniformSampler
) -> TensorPair:
    return low + draw_uniforms() * (high - low), torch.zeros_like(velocity)


BOUNDARY_RULES = {
    PROBE: _reverse_velocity,
    "bounce": _reverse_velocity,
    "clip": _keep_velocity,
    "reflect": _reflect_position,
    "wrap": _wrap_position,
    "resample": _resample_position,
}


def clip_to_box(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clips `values`, and turns NaN into `low`. A box of zero width gives NaN, by dividing 0 by 0."""
    values = torch.where(values > low, values, low)
    return torch.where(values < high, values, high)


def apply_boundary_rule(
    rule_name: str,
    position: Tensor,
    velocity: Tensor,
    low: Tensor,
    high: Tensor,
    draw_uniforms: UniformSampler,
) -> TensorPair:
    """Returns the position and the velocity, after the rule has acted on each coordinate outside the box."""
    if rule_name == OPEN:
        return position, velocity
    is_outside = (position < low) | (position > high)
    new_position, new_velocity = BOUNDARY_RULES[rule_name](position, velocity, low, high, draw_uniforms)
    position = clip_to_box(torch.where(is_outside, new_position, position), low, high)
    return position, torch.where(is_outside, new_velocity, velocity)


def compute_probe_depth(uniform: Tensor) -> Tensor:
    """Maps a uniform random number to a distance from the boundary, in box widths.

    The 32nd power spreads the distances over many orders of magnitude. A distance above 1 means no probe.
    """
    return ((uniform * (1 / _PROBING_FRACTION)) ** 16) ** 2


def probe_boundary(
    motion: TensorPair,
    attractors: TensorPair,
    box: TensorPair,
    is_chosen: Tensor,
    depth: Tensor,
    stall: Tensor,
) -> TensorPair:
    """Handles the slow coordinates whose two attractors are both at the same boundary.

    Bouncing would keep such a coordinate from converging, so the coordinate stops at the boundary. A stopped
    swarm can't find an optimum just inside, so the chosen coordinate is placed at `depth` from the boundary.

    Args:
        motion: The positions and the velocities [N, D].
        attractors: The personal bests of the particles and of their leaders [N, D].
        box: `low` and `high`.
        is_chosen: A mask of the coordinates that may probe.
        depth: The result of `compute_probe_depth`.
        stall: The iterations since each personal best improved.

    Returns:
        The new positions and velocities.
    """
    position, velocity = motion
    personal_best, leader_best = attractors
    low, high = box
    width = high - low
    near_distance = _NEAR_DISTANCE * width
    is_at_low = (personal_best - low) + (leader_best - low) <= near_distance
    is_at_high = (high - personal_best) + (high - leader_best) <= near_distance
    is_at_boundary = (is_at_low | is_at_high) & (velocity.abs() <= _MAX_PROBE_SPEED * width)

    # A step too small to change the cost would be accepted with the gains of other coordinates, and would
    # miss an optimum on the boundary. Such a step is taken only once the particle has stalled.
    step = depth * width
    is_significant = (1 + depth * (1 / _MIN_RELATIVE_STEP) > 1) | (step >= _MIN_ABSOLUTE_STEP)
    step = torch.where(is_significant | (stall >= _STALL_THRESHOLD), step, 0.0)
    is_probing = is_at_boundary & is_chosen & (depth < 1)
    new_position = torch.where(is_probing, torch.where(is_at_low, low + step, high - step), position)
    is_outside = (position < low) | (position > high)
    new_velocity = torch.where(is_probing | (is_at_boundary & is_outside), 0.0, velocity)

    # This cheap necessary condition lets a kernel skip the work above for most coordinates.
    is_leader_near = (leader_best - low <= near_distance) | (high - leader_best <= near_distance)
    position = where_unlikely(is_leader_near, new_position, position)
    return position, where_unlikely(is_leader_near, new_velocity, velocity)
