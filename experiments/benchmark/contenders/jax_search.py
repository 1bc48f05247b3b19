"""An evolution strategy for policies in float32 JAX, with the whole search compiled as one function.

The strategy uses mirrored sampling and Adam (Salimans et al., 2017), and normalizes observations (Mania et
al., 2018). In each generation, each mirrored pair shares a new initial state. The budget, sigma, the learning
rate and the initial scale are traced arguments, so they change without recompilation.
"""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from experiments.benchmark.contenders.formulas import WeightLayout
from experiments.benchmark.contenders.jax_batch import CPU_COMPILER_OPTIONS, find_largest_divisor
from experiments.benchmark.contenders.jax_episodes import draw_start_states, fold_normalization, run_episodes
from experiments.benchmark.contenders.variants import (
    SearchResult,
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
    build_rate_call,
    warm_up_call,
)
from experiments.benchmark.workloads import (
    MIN_GENERATIONS,
    PolicySearchWorkload,
    RolloutWorkload,
)

_SHARD_AXIS = "pairs"
_TRACED_ARGUMENT_COUNT = 4
_PRNG_IMPLEMENTATION = "unsafe_rbg"
_MOMENTUM_DECAY = 0.9  # Adam's β1 (Kingma and Ba, 2015)
_VARIANCE_DECAY = 0.999  # Adam's β2
_EPSILON = 1e-8  # prevents divisions by zero

# The following values were chosen empirically.
_MAX_NARROW_PARAMETERS = 200  # a larger network needs other layouts
_MAX_LANE_PARAMETERS = 2000  # 16 larger networks do not fit in a core's cache
_NARROW_CPU_POPULATIONS = (64, 512)
_WIDE_CPU_POPULATIONS = (64,)  # wide networks run in small blocks, so more policies are no faster
_CALIBRATION_STEPS = 200_000
_MAX_GPU_POPULATION = 2**18
_MAX_GPU_WEIGHTS = 2**27  # in a generation; 512 MiB


class _SearchState(NamedTuple):
    key: jax.Array
    mean: jax.Array  # [parameters], for normalized observations
    momentum: jax.Array
    variance: jax.Array
    observation_sums: jax.Array  # [2, observations]: Σx and Σx²
    step_count: jax.Array  # float32, as a budget may exceed int32
    generation: jax.Array


def build_variants(workload: PolicySearchWorkload) -> Variants:
    """Return a variant for each population that fits the budget and each way to execute it."""
    option_sets = [
        {"population": population, **options}
        for population in _list_populations(workload)
        for options in list_execution_options(workload.build_rollout_workload(population))
    ]
    return build_named_variants(_prepare_rate_call, workload, option_sets)


def build_strategy_variants(workload: PolicySearchWorkload) -> Variants:
    """Return a variant for each way to execute `workload.strategy`. A variant's call takes a seed."""
    rollouts = workload.build_rollout_workload(workload.strategy.population)
    return build_named_variants(prepare_search, workload, list_execution_options(rollouts))


def list_execution_options(rollouts: RolloutWorkload) -> list[VariantOptions]:
    """Return the candidates for the fastest way to run `rollouts`."""
    is_narrow = rollouts.parameter_count <= _MAX_NARROW_PARAMETERS
    if rollouts.device == "cuda":
        if is_narrow:
            return [{"layout": "scalars", "unroll": 5}, {"layout": "lanes", "unroll": 5}]
        return [{"layout": "rows", "unroll": 5}, {"layout": "columns", "unroll": 5}]
    if is_narrow:  # a generation may be shorter than the synchronization of the shards
        return [{"layout": "lanes", "block": 64, "shard": shard} for shard in (False, True)]
    if rollouts.parameter_count <= _MAX_LANE_PARAMETERS:
        return [{"layout": "lanes", "block": 16, "shard": True}]
    return [{"layout": "columns", "block": 1, "shard": True}]


def select_fastest_options(workload: PolicySearchWorkload) -> VariantOptions:
    """Return the execution options with which `workload.strategy` simulates the most steps per second."""
    option_sets = list_execution_options(workload.build_rollout_workload(workload.strategy.population))
    if len(option_sets) == 1:
        return option_sets[0]

    def measure_seconds(options: VariantOptions) -> float:
        search = prepare_search(replace(workload, max_steps=_CALIBRATION_STEPS), **options)
        return min(timeit.repeat(search, number=1))

    return min(option_sets, key=measure_seconds)


def prepare_search(
    workload: PolicySearchWorkload, /, **options: str | int | bool
) -> Callable[..., SearchResult]:
    """Compile the search, and return a function that runs it for a seed and waits for the result."""
    settings = workload.strategy
    rollouts = workload.build_rollout_workload(settings.population)
    executable = _compile_search(rollouts, settings.uses_ranks, **options)
    traced_values = (workload.max_steps, settings.sigma, settings.learning_rate, settings.initial_scale)
    traced_arguments = np.array(traced_values, np.float32)

    def run_search(seed: int = 0) -> SearchResult:
        weights, step_count = executable(np.uint32(seed), traced_arguments)
        return SearchResult(np.array(weights), int(step_count))

    return run_search


def _list_populations(workload: PolicySearchWorkload) -> list[int]:
    rollouts = workload.build_rollout_workload(1)
    max_population = max(2, workload.max_steps // (MIN_GENERATIONS * rollouts.step_count))
    if workload.device == "cuda":  # a GPU's rate grows with the population
        limit = min(max_population, _MAX_GPU_POPULATION, _MAX_GPU_WEIGHTS // rollouts.parameter_count)
        return [_round_down_to_power_of_two(limit)]
    max_population = _round_down_to_power_of_two(max_population)
    is_narrow = rollouts.parameter_count <= _MAX_NARROW_PARAMETERS
    populations = _NARROW_CPU_POPULATIONS if is_narrow else _WIDE_CPU_POPULATIONS
    return sorted({min(population, max_population) for population in populations})


def _round_down_to_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _prepare_rate_call(
    workload: PolicySearchWorkload, population: int, **options: str | int | bool
) -> TimedCall:
    search = prepare_search(workload.replace_strategy(population=population), **options)
    return warm_up_call(build_rate_call(search, workload.max_steps))


@cache
def _compile_search(
    rollouts: RolloutWorkload,
    uses_ranks: bool,
    layout: WeightLayout,
    unroll: int = 1,
    shard: bool = False,
    block: int | None = None,
) -> Callable[[np.uint32, np.ndarray], tuple[jax.Array, jax.Array]]:
    """With `shard`, each device samples and simulates its own pairs, and all of them update the mean."""
    devices = jax.devices(rollouts.device)
    shard_count = find_largest_divisor(rollouts.policy_count // 2, len(devices)) if shard else 1
    simulate = partial(run_episodes, rollouts, layout=layout, unroll=unroll, max_block_size=block)
    search = jax.shard_map(
        partial(_run_search, rollouts, uses_ranks, simulate, rollouts.policy_count // 2 // shard_count),
        mesh=Mesh(devices[:shard_count], (_SHARD_AXIS,)),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    compiler_options = CPU_COMPILER_OPTIONS if rollouts.device == "cpu" else None
    example_arguments = np.zeros(_TRACED_ARGUMENT_COUNT, np.float32)
    return jax.jit(search).lower(np.uint32(0), example_arguments).compile(compiler_options)


def _run_search(
    rollouts: RolloutWorkload,
    uses_ranks: bool,
    simulate: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array]],
    pair_count: int,
    seed: jax.Array,
    traced_arguments: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the final mean policy and the step count. `pair_count` is the number of pairs in this shard."""
    max_steps, sigma, learning_rate, initial_scale = traced_arguments
    scales, is_hidden_weight = _describe_parameters(rollouts)
    is_sharded = 2 * pair_count < rollouts.policy_count

    def run_generation(state: _SearchState) -> _SearchState:
        shard_key = jax.random.fold_in(state.key, state.generation * 1024 + jax.lax.axis_index(_SHARD_AXIS))
        noise_key, start_key = jax.random.split(shard_key)
        noise = jax.random.normal(noise_key, (pair_count, rollouts.parameter_count))
        perturbations = sigma * scales * noise
        policies = jnp.concatenate([state.mean + perturbations, state.mean - perturbations])
        policies = fold_normalization(rollouts, policies, state.observation_sums, state.step_count)
        start_states = jnp.tile(draw_start_states(rollouts, start_key, pair_count), (2, 1))
        returns, observation_sums, step_count = simulate(policies, start_states)

        returns = returns.reshape(2, pair_count)
        if is_sharded:
            returns = jax.lax.all_gather(returns, _SHARD_AXIS, axis=1, tiled=True)
        utilities = _compute_rank_differences(returns) if uses_ranks else _scale_differences(returns)
        first_pair = jax.lax.axis_index(_SHARD_AXIS) * pair_count
        gradient = jax.lax.dynamic_slice_in_dim(utilities, first_pair, pair_count) @ noise
        if is_sharded:
            totals = jax.lax.psum((gradient, observation_sums, step_count), _SHARD_AXIS)
            gradient, observation_sums, step_count = totals

        generation = state.generation + 1
        momentum = _MOMENTUM_DECAY * state.momentum + (1 - _MOMENTUM_DECAY) * gradient
        variance = _VARIANCE_DECAY * state.variance + (1 - _VARIANCE_DECAY) * gradient**2
        direction = momentum / (1 - _MOMENTUM_DECAY**generation)
        direction /= jnp.sqrt(variance / (1 - _VARIANCE_DECAY**generation)) + _EPSILON
        step_size = learning_rate * (1 - state.step_count / max_steps)
        return _SearchState(
            key=state.key,
            mean=state.mean + step_size * scales * direction,
            momentum=momentum,
            variance=variance,
            observation_sums=state.observation_sums + observation_sums,
            step_count=state.step_count + step_count,
            generation=generation,
        )

    initial_key, search_key = jax.random.split(jax.random.key(seed, impl=_PRNG_IMPLEMENTATION))
    mean = initial_scale * scales * is_hidden_weight * jax.random.normal(initial_key, scales.shape)
    observation_count, _ = rollouts.layer_sizes[0]
    zeros = jnp.zeros_like(mean)
    state = _SearchState(
        search_key, mean, zeros, zeros, jnp.zeros((2, observation_count)), jnp.float32(0), jnp.int32(0)
    )
    state = jax.lax.while_loop(lambda state: state.step_count < max_steps, run_generation, state)
    weights = fold_normalization(rollouts, state.mean[None], state.observation_sums, state.step_count)
    return weights[0], state.step_count


def _describe_parameters(rollouts: RolloutWorkload) -> tuple[np.ndarray, np.ndarray]:
    """Return each parameter's 1/√(its layer's inputs), and whether it is in a hidden layer's matrix."""
    scales: list[float] = []
    is_hidden_weight: list[bool] = []
    for depth, (input_count, output_count) in enumerate(rollouts.layer_sizes):
        is_hidden_layer = depth < len(rollouts.hidden_sizes)
        scales += [input_count**-0.5] * ((input_count + 1) * output_count)
        is_hidden_weight += [is_hidden_layer] * (input_count * output_count) + [False] * output_count
    return np.array(scales, np.float32), np.array(is_hidden_weight)


def _scale_differences(returns: jax.Array) -> jax.Array:
    """Return each pair's difference of `returns` [2, pairs], divided by the differences' root mean square."""
    differences = returns[0] - returns[1]
    return differences / (jnp.sqrt(jnp.mean(differences**2)) + _EPSILON)


def _compute_rank_differences(returns: jax.Array) -> jax.Array:
    """Return each pair's difference of the ranks of `returns` [2, pairs]. Equal returns get equal ranks."""
    # On a CPU, a sort anywhere in the loop slows the whole search by a third, so all pairs are compared.
    ranks = (returns[..., None] > returns.ravel()).mean(-1)
    return ranks[0] - ranks[1]
