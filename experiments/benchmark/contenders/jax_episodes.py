"""A generation's episodes for the JAX policy search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmark.contenders import jax_polynomial
from experiments.benchmark.contenders.control_tasks import CONTROL_TASKS, Arrays
from experiments.benchmark.contenders.formulas import WeightLayout, apply_mlp, unpack_layers
from experiments.benchmark.contenders.jax_batch import find_largest_divisor
from experiments.benchmark.workloads import RolloutWorkload

# A GPU synchronizes with the host to test for termination, so it tests only after this many steps. The value
# divides every episode length.
_GPU_TERMINATION_INTERVAL = 50
_MIN_OBSERVATION_VARIANCE = 1e-4  # limits the amplification of a constant observation; chosen empirically


class _Episodes(NamedTuple):
    """Storing the observation prevents XLA from recomputing it for every hidden unit."""

    step_index: jax.Array
    state: Arrays
    observation: jax.Array  # [observations, episodes]
    is_running: jax.Array
    returns: jax.Array
    step_counts: jax.Array
    observation_sums: jax.Array  # [2, observations, episodes]: Σx and Σx²


def draw_start_states(rollouts: RolloutWorkload, key: jax.Array, episode_count: int) -> jax.Array:
    """Return initial states [episode_count, state variables]."""
    low, high = np.array(CONTROL_TASKS[rollouts.environment].start, np.float32).T
    return jax.random.uniform(key, (episode_count, len(low)), minval=low, maxval=high)


def fold_normalization(
    rollouts: RolloutWorkload, policies: jax.Array, observation_sums: jax.Array, step_count: jax.Array
) -> jax.Array:
    """Convert `policies` [n, parameters] for standardized observations to policies for raw observations."""
    mean, mean_square = observation_sums / jnp.maximum(step_count, 1)
    variance = jnp.where(step_count > 0, jnp.maximum(mean_square - mean**2, _MIN_OBSERVATION_VARIANCE), 1)
    ((weight, bias),) = unpack_layers(policies, rollouts.layer_sizes[:1], "rows")
    weight = weight * jax.lax.rsqrt(variance)
    bias = bias - (weight * mean).sum(-1)
    first_layer = jnp.concatenate([weight.reshape(len(policies), -1), bias], 1)
    return jnp.concatenate([first_layer, policies[:, first_layer.shape[1] :]], 1)


def run_episodes(
    rollouts: RolloutWorkload,
    policies: jax.Array,
    start_states: jax.Array,
    *,
    layout: WeightLayout,
    unroll: int = 1,
    max_block_size: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each policy's return, the observations' Σx and Σx², and the number of live steps.

    With `max_block_size`, blocks of at most that many policies run one after another, so that a block's
    weights stay in the cache.
    """
    block_size = find_largest_divisor(len(policies), max_block_size or len(policies))
    blocks = [rows.reshape(-1, block_size, rows.shape[1]) for rows in (policies, start_states)]
    episodes = jax.lax.map(lambda block: _run_block(rollouts, layout, unroll, *block), blocks)
    return episodes.returns.ravel(), episodes.observation_sums.sum((0, -1)), episodes.step_counts.sum()


def _run_block(
    rollouts: RolloutWorkload, layout: WeightLayout, unroll: int, policies: jax.Array, start_states: jax.Array
) -> _Episodes:
    task = CONTROL_TASKS[rollouts.environment]
    xp = jax_polynomial if rollouts.device == "cpu" else jnp
    layers = unpack_layers(policies, rollouts.layer_sizes, layout)

    def run_step(episodes: _Episodes) -> _Episodes:
        outputs = apply_mlp(xp, layers, list(episodes.observation), layout)
        if task.max_action is None:
            action: Arrays = (jnp.where(outputs[1] > outputs[0], 1.0, 0.0),)
        else:
            action = tuple(task.max_action * jnp.tanh(output) for output in outputs)
        state, reward, terminated = task.step(xp, episodes.state, action)

        def mask_terminated(values: jax.Array | float) -> jax.Array | float:
            return jnp.where(episodes.is_running, values, 0) if task.can_terminate else values

        powers = jnp.stack([episodes.observation, episodes.observation**2])
        return _Episodes(
            step_index=episodes.step_index + 1,
            state=state,
            observation=jnp.stack(task.observe(xp, state)),
            is_running=episodes.is_running & jnp.logical_not(terminated),
            returns=episodes.returns + mask_terminated(reward),
            step_counts=episodes.step_counts + mask_terminated(1.0),
            observation_sums=episodes.observation_sums + mask_terminated(powers),
        )

    def run_steps(episodes: _Episodes, step_count: int) -> _Episodes:
        return jax.lax.fori_loop(0, step_count, lambda _, carry: run_step(carry), episodes, unroll=unroll)

    def should_continue(episodes: _Episodes) -> jax.Array:
        return (episodes.step_index < rollouts.step_count) & episodes.is_running.any()

    state = tuple(start_states.T)
    observation = jnp.stack(task.observe(xp, state))
    zeros = jnp.zeros(len(policies))
    is_running = jnp.ones(len(policies), bool)
    observation_sums = jnp.zeros((2, *observation.shape))
    episodes = _Episodes(jnp.int32(0), state, observation, is_running, zeros, zeros, observation_sums)
    if not task.can_terminate:
        return run_steps(episodes, rollouts.step_count)
    if rollouts.device == "cpu":
        return jax.lax.while_loop(should_continue, run_step, episodes)
    return jax.lax.while_loop(
        should_continue, lambda carry: run_steps(carry, _GPU_TERMINATION_INTERVAL), episodes
    )
