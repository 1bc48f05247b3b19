"""gymnax's simulators under vmap. Calling `step_env` directly avoids the cost of the automatic reset."""

from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp

from experiments.benchmark.contenders.formulas import (
    MAX_SPEED,
    WeightLayout,
    apply_mlp,
    compute_upright_reward,
    unpack_layers,
)
from experiments.benchmark.contenders.jax_batch import SMALL_BATCH_SIZE, compile_batch, list_batching_options
from experiments.benchmark.contenders.variants import (
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
)
from experiments.benchmark.workloads import RolloutWorkload


class _EpisodeBatch(NamedTuple):
    """The loop state of one episode per policy."""

    step_index: jax.Array
    observation: jax.Array
    env_state: Any
    is_active: jax.Array
    total_reward: jax.Array


def build_variants(workload: RolloutWorkload) -> Variants:
    can_terminate = "pendulum" not in workload.environment.lower()
    option_sets: list[VariantOptions] = [
        {"layout": "lanes", "early_exit": can_terminate, **batching_options}
        for batching_options in list_batching_options(workload)
    ]
    if can_terminate:
        option_sets.append(option_sets[0] | {"early_exit": False})
    # Larger CPU batches are faster with "lanes", which vectorizes over policies.
    if workload.policy_count <= SMALL_BATCH_SIZE or workload.device == "cuda":
        option_sets.append(option_sets[0] | {"layout": "rows"})
    return build_named_variants(_prepare_call, workload, option_sets)


def _prepare_call(
    workload: RolloutWorkload,
    layout: WeightLayout,
    early_exit: bool = False,
    shard: bool = False,
    block: int | None = None,
) -> TimedCall:
    """With `early_exit`, the loop stops once all episodes have ended, instead of at the time limit."""
    # The swing-up is Pendulum-v1 with a fixed initial state and a different reward.
    is_swingup = workload.environment == "pendulum_swingup"
    env_name = "Pendulum-v1" if is_swingup else workload.environment
    env, params = gymnax.make(env_name)
    action_space = env.action_space(params)

    def reset_environment(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, env_state = env.reset_env(key, params)
        if not is_swingup:
            return observation, env_state
        env_state = env_state.replace(
            theta=jnp.asarray(jnp.pi, workload.dtype), theta_dot=jnp.zeros((), workload.dtype)
        )
        return env.get_obs(env_state), env_state

    def run_episodes(weights: jax.Array) -> jax.Array:
        policy_count = len(weights)
        layers = unpack_layers(weights, workload.layer_sizes, layout)
        # The dynamics are deterministic, so all steps share one key, whose samples are constant-folded.
        key = jax.random.key(0)
        step_environments = jax.vmap(lambda env_state, action: env.step_env(key, env_state, action, params))

        def compute_actions(observation: jax.Array) -> jax.Array:
            inputs = list(observation.T)
            if env_name == "Pendulum-v1":
                inputs[2] /= MAX_SPEED
            outputs = apply_mlp(jnp, layers, inputs, layout)
            if len(outputs) > 1:
                return jnp.stack(outputs).argmax(0)
            return action_space.high * jnp.tanh(outputs[0])

        def step_batch(batch: _EpisodeBatch) -> _EpisodeBatch:
            actions = compute_actions(batch.observation)
            observation, env_state, reward, done, _ = step_environments(batch.env_state, actions)
            if is_swingup:
                reward = compute_upright_reward(jnp, batch.env_state.theta) / workload.step_count
            total_reward = batch.total_reward + jnp.where(batch.is_active, reward, 0)
            return _EpisodeBatch(
                step_index=batch.step_index + 1,
                observation=observation,
                env_state=env_state,
                is_active=batch.is_active & ~done,
                total_reward=total_reward,
            )

        def is_running(batch: _EpisodeBatch) -> jax.Array:
            return batch.is_active.any() & (batch.step_index < workload.step_count)

        observation, env_state = jax.vmap(reset_environment)(jax.random.split(key, policy_count))
        is_active = jnp.ones(policy_count, bool)
        total_reward = jnp.zeros(policy_count, workload.dtype)
        initial_batch = _EpisodeBatch(jnp.int32(0), observation, env_state, is_active, total_reward)
        if early_exit:
            final_batch = jax.lax.while_loop(is_running, step_batch, initial_batch)
        else:
            final_batch, _ = jax.lax.scan(
                lambda batch, _: (step_batch(batch), None), initial_batch, length=workload.step_count
            )
        return final_batch.total_reward

    return compile_batch(run_episodes, workload.generate_weights(), workload, shard, block)
