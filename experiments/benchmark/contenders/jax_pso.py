"""Global-best PSO in plain JAX, with the whole search compiled as one `scan`."""

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmark.contenders.formulas import SwarmArrays, initialize_swarm, update_swarm
from experiments.benchmark.contenders.jax_batch import PRNG_IMPLEMENTATIONS, compile_batch
from experiments.benchmark.contenders.variants import (
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
)
from experiments.benchmark.workloads import PSOWorkload

# Below this many coordinates, kernel launches dominate, so unrolling is also tried. Chosen empirically.
_LARGE_SWARM_COORDINATES = 1_000_000


def build_variants(workload: PSOWorkload) -> Variants:
    option_sets: list[VariantOptions] = [{"prng": prng} for prng in PRNG_IMPLEMENTATIONS]
    if workload.coordinate_count < _LARGE_SWARM_COORDINATES:
        option_sets += [options | {"unroll": 8} for options in option_sets]
    return build_named_variants(_prepare_call, workload, option_sets)


def _prepare_call(workload: PSOWorkload, prng: str, unroll: int = 1) -> TimedCall:
    def run_iteration(swarm: SwarmArrays, key: jax.Array) -> tuple[SwarmArrays, None]:
        cognitive_random, social_random = jax.random.uniform(key, (2, *workload.shape), workload.dtype)
        run_indices = jnp.arange(workload.run_count)
        return update_swarm(jnp, swarm, run_indices, cognitive_random, social_random), None

    def run_search(seeds: jax.Array) -> jax.Array:
        keys = jax.random.split(jax.random.key(seeds[0], impl=prng), workload.iteration_count)
        initial_swarm = initialize_swarm(jnp, jax.random.uniform(keys[0], workload.shape, workload.dtype))
        final_swarm, _ = jax.lax.scan(run_iteration, initial_swarm, keys[1:], unroll=unroll)
        return final_swarm.best_cost.min(1)

    return compile_batch(run_search, np.zeros(1, np.uint32), workload)
