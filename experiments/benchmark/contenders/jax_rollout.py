"""The pendulum swing-up in plain JAX, with the whole episode compiled as one `scan`."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp

from experiments.benchmark.contenders import jax_polynomial
from experiments.benchmark.contenders.formulas import (
    PendulumArrays,
    WeightLayout,
    initialize_pendulum,
    step_pendulum,
    unpack_layers,
)
from experiments.benchmark.contenders.jax_batch import compile_batch, list_batching_options
from experiments.benchmark.contenders.variants import (
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
)
from experiments.benchmark.workloads import RolloutWorkload

# With more parameters, the "scalars" layout takes too long to compile. Chosen empirically.
_MAX_SCALAR_LAYOUT_PARAMETERS = 200


def build_variants(workload: RolloutWorkload) -> Variants:
    return build_named_variants(partial(_prepare_call, jnp), workload, _list_options(workload))


def build_polynomial_variants(workload: RolloutWorkload) -> Variants:
    return build_named_variants(partial(_prepare_call, jax_polynomial), workload, _list_options(workload))


def _list_options(workload: RolloutWorkload) -> list[VariantOptions]:
    layouts = ["lanes"]
    if workload.parameter_count <= _MAX_SCALAR_LAYOUT_PARAMETERS:
        layouts.append("scalars")

    if workload.device == "cuda":
        # Unrolling saves kernel launches and memory accesses on a GPU. On a CPU it is slower.
        option_sets: list[VariantOptions] = [{"layout": "rows"}]
        for layout in layouts:
            for unroll in (1, 8):
                option_sets.append({"layout": layout, "unroll": unroll})
        return option_sets
    return [
        {"layout": layout, **batching_options}
        for layout in layouts
        for batching_options in list_batching_options(workload)
    ]


def _prepare_call(
    xp: ModuleType,
    workload: RolloutWorkload,
    layout: WeightLayout,
    unroll: int = 1,
    shard: bool = False,
    block: int | None = None,
) -> TimedCall:
    def run_episodes(weights: jax.Array) -> jax.Array:
        layers = unpack_layers(weights, workload.layer_sizes, layout)

        def run_step(state: PendulumArrays, _: None) -> tuple[PendulumArrays, None]:
            return step_pendulum(xp, state, layers, layout), None

        initial_state = initialize_pendulum(xp, weights[:, 0])
        final_state, _ = jax.lax.scan(run_step, initial_state, length=workload.step_count, unroll=unroll)
        return final_state.total_reward / workload.step_count

    return compile_batch(run_episodes, workload.generate_weights(), workload, shard, block)
