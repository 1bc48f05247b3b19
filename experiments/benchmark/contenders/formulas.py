"""The peers' arithmetic, written once for any array module `xp` (NumPy, jax.numpy or torch).

This module shares no code with torchswarm, so a change in torchswarm cannot affect the peers' timings.
"""

import math
from types import ModuleType
from typing import Any, Literal, NamedTuple

Array = Any  # an array of `xp`
Layers = list[tuple[Array, Array]]  # the weight and the bias of each layer

# The memory layout of a batch of weight matrices:
# - "rows": [policies, outputs, inputs], which is the layout that vmap produces.
# - "lanes": [outputs, inputs, policies], so that the innermost loop runs over policies.
# - "scalars": stored like "lanes", with the loop over units unrolled, so all operations are elementwise.
# - "columns": [policies, inputs, outputs], multiplied by the array module's matrix product.
WeightLayout = Literal["rows", "lanes", "scalars", "columns"]

RASTRIGIN_BOUND = 5.12  # the conventional domain is [-5.12, 5.12] in each dimension

# Constriction PSO with c1 = c2 = 2.05 (Clerc and Kennedy, 2002), in inertia form.
INERTIA = 0.7298  # the constriction factor χ
ACCELERATION = 1.4962  # χ * 2.05, for both the cognitive and the social term

# The pendulum's limits and time step, as in Gymnasium's Pendulum-v1.
MAX_SPEED = 8.0  # rad/s
MAX_TORQUE = 2.0  # N m
TIME_STEP = 0.05  # s


def compute_rastrigin(xp: ModuleType, x: Array) -> Array:
    return (x * x - 10 * xp.cos(2 * math.pi * x)).sum(-1) + 10 * x.shape[-1]


class SwarmArrays(NamedTuple):
    """The state of a batch of global-best swarms."""

    position: Array  # [runs, particles, dimensions]
    velocity: Array  # [runs, particles, dimensions]
    best_position: Array  # [runs, particles, dimensions], the personal bests
    best_cost: Array  # [runs, particles]


def initialize_swarm(xp: ModuleType, uniform_samples: Array) -> SwarmArrays:
    """Return swarms at rest, with `uniform_samples` in [0, 1) mapped to Rastrigin's domain."""
    position = (2 * uniform_samples - 1) * RASTRIGIN_BOUND
    return SwarmArrays(position, xp.zeros_like(position), position, compute_rastrigin(xp, position))


def update_swarm(
    xp: ModuleType, swarm: SwarmArrays, run_indices: Array, cognitive_random: Array, social_random: Array
) -> SwarmArrays:
    """Run one iteration of global-best PSO. `run_indices` is `arange(runs)`."""
    position, velocity, best_position, best_cost = swarm
    leader = best_position[run_indices, best_cost.argmin(1)][:, None]
    velocity = INERTIA * velocity + ACCELERATION * (
        cognitive_random * (best_position - position) + social_random * (leader - position)
    )
    position = xp.clip(position + velocity, -RASTRIGIN_BOUND, RASTRIGIN_BOUND)
    cost = compute_rastrigin(xp, position)
    is_improved = cost < best_cost
    best_position = xp.where(is_improved[..., None], position, best_position)
    return SwarmArrays(position, velocity, best_position, xp.minimum(cost, best_cost))


def unpack_layers(weights: Array, layer_sizes: list[tuple[int, int]], layout: WeightLayout) -> Layers:
    """Split `weights` [policies, parameters] into each layer's weight and bias, arranged in `layout`."""
    layers = []
    weight_start = 0
    for input_count, output_count in layer_sizes:
        bias_start = weight_start + input_count * output_count
        bias_end = bias_start + output_count
        weight = weights[:, weight_start:bias_start]
        bias = weights[:, bias_start:bias_end]
        if layout == "rows":
            layers.append((weight.reshape(-1, output_count, input_count), bias))
        elif layout == "columns":
            layers.append((weight.reshape(-1, output_count, input_count).swapaxes(1, 2), bias))
        else:
            layers.append((weight.T.reshape(output_count, input_count, -1), bias.T))
        weight_start = bias_end
    return layers


def apply_mlp(xp: ModuleType, layers: Layers, inputs: list[Array], layout: WeightLayout) -> list[Array]:
    """Map one [policies] array per input to one per output. Hidden layers use tanh; the last is linear."""
    is_policy_major = layout in ("rows", "columns")
    x: Array = xp.stack(inputs, -1) if is_policy_major else inputs
    for depth, (weight, bias) in enumerate(layers, start=1):
        activate = xp.tanh if depth < len(layers) else lambda value: value
        if layout == "rows":
            x = activate((weight * x[:, None]).sum(-1) + bias)
        elif layout == "columns":
            x = activate(xp.einsum("pi,pio->po", x, weight) + bias)
        elif layout == "lanes":
            x = activate(sum((weight[:, i] * x[i] for i in range(len(x))), bias))
        else:
            x = [
                activate(sum((weight[unit, i] * x[i] for i in range(len(x))), bias[unit]))
                for unit in range(len(bias))
            ]
    if is_policy_major:
        return list(x.T)
    return list(x)


class PendulumArrays(NamedTuple):
    """The state of a batch of pendulums.

    Storing cos θ and sin θ prevents a fusing compiler from recomputing them for every hidden unit.
    """

    theta: Array  # the angle from upright
    omega: Array  # the angular velocity
    cos_theta: Array
    sin_theta: Array
    total_reward: Array


def compute_upright_reward(xp: ModuleType, theta: Array) -> Array:
    """Return 1 − |θ|/π, with θ wrapped to [−π, π] by rounding, which is faster than a remainder."""
    turns = theta * (0.5 / math.pi)
    return 1 - 2 * xp.abs(turns - xp.round(turns))


def initialize_pendulum(xp: ModuleType, template: Array) -> PendulumArrays:
    """Return pendulums that hang at rest, in the shape and dtype of `template`."""
    theta = xp.full_like(template, math.pi)
    omega = xp.zeros_like(template)
    return PendulumArrays(theta, omega, xp.cos(theta), xp.sin(theta), xp.zeros_like(template))


def step_pendulum(
    xp: ModuleType, state: PendulumArrays, layers: Layers, layout: WeightLayout
) -> PendulumArrays:
    """Add the current reward, evaluate the policies, and take one semi-implicit Euler step."""
    theta, omega, cos_theta, sin_theta, total_reward = state
    total_reward = total_reward + compute_upright_reward(xp, theta)
    (output,) = apply_mlp(xp, layers, [cos_theta, sin_theta, omega / MAX_SPEED], layout)
    angular_acceleration = 15 * sin_theta + 3 * MAX_TORQUE * xp.tanh(output)
    omega = xp.clip(omega + TIME_STEP * angular_acceleration, -MAX_SPEED, MAX_SPEED)
    theta = theta + TIME_STEP * omega
    return PendulumArrays(theta, omega, xp.cos(theta), xp.sin(theta), total_reward)
