"""evosax's PSO, with the whole search compiled as one `scan` and vectorized over runs."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import PSO

from experiments.benchmark.contenders import jax_polynomial
from experiments.benchmark.contenders.formulas import (
    ACCELERATION,
    INERTIA,
    RASTRIGIN_BOUND,
    compute_rastrigin,
)
from experiments.benchmark.contenders.jax_batch import compile_batch
from experiments.benchmark.contenders.variants import (
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
)
from experiments.benchmark.workloads import PSOWorkload

# From this many coordinates on, the cost of evosax's two random numbers per particle is negligible with
# either PRNG. Chosen empirically.
_LARGE_SWARM_COORDINATES = 1_000_000


def build_variants(workload: PSOWorkload) -> Variants:
    return build_named_variants(partial(_prepare_call, jnp), workload, _list_options(workload))


def build_polynomial_variants(workload: PSOWorkload) -> Variants:
    return build_named_variants(partial(_prepare_call, jax_polynomial), workload, _list_options(workload))


def _list_options(workload: PSOWorkload) -> list[VariantOptions]:
    option_sets: list[VariantOptions] = [{"prng": "threefry2x32"}]
    if workload.coordinate_count < _LARGE_SWARM_COORDINATES:
        option_sets.append({"prng": "unsafe_rbg"})
    if workload.run_count > 1:
        option_sets += [options | {"shard": True} for options in option_sets]
    return option_sets


def _prepare_call(xp: ModuleType, workload: PSOWorkload, prng: str, shard: bool = False) -> TimedCall:
    compute_costs = partial(compute_rastrigin, xp)
    bounds = (-RASTRIGIN_BOUND, RASTRIGIN_BOUND)

    def run_search(run_index: jax.Array) -> jax.Array:
        pso = PSO(workload.particle_count, jnp.zeros(workload.dimension, workload.dtype))
        params = pso.default_params.replace(
            inertia_coeff=INERTIA, cognitive_coeff=ACCELERATION, social_coeff=ACCELERATION
        )

        def run_iteration(state: Any, key: jax.Array) -> tuple[Any, None]:
            population, state = pso.ask(key, state, params)
            state, _ = pso.tell(key, population, compute_costs(population), state, params)
            return state, None

        keys = jax.random.split(jax.random.key(run_index, impl=prng), workload.iteration_count)
        population_shape = (workload.particle_count, workload.dimension)
        population = jax.random.uniform(keys[0], population_shape, workload.dtype, *bounds)
        initial_state = pso.init(keys[0], population, compute_costs(population), params)
        final_state, _ = jax.lax.scan(run_iteration, initial_state, keys[1:])
        return final_state.best_fitness

    def run_searches(run_indices: jax.Array) -> jax.Array:
        if workload.run_count == 1:  # vmap would turn the slices of a single run into gathers
            return run_search(run_indices[0])[None]
        return jax.vmap(run_search)(run_indices)

    run_indices = np.arange(workload.run_count, dtype=np.uint32)
    return compile_batch(run_searches, run_indices, workload, shard)
