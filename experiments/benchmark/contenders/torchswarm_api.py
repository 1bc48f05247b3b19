"""torchswarm's rollouts and PSO, called through its public API only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torchswarm as ts
from experiments.benchmark.contenders.formulas import RASTRIGIN_BOUND, compute_rastrigin
from experiments.benchmark.contenders.variants import Variants, build_single_variant
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload

_compute_eager_rastrigin = partial(compute_rastrigin, torch)


def build_rollout_variants(workload: RolloutWorkload, simulator: ts.Simulator | None = None) -> Variants:
    """Time one episode per policy in `simulator`, which defaults to the built-in `workload.environment`."""
    environment = workload.environment if simulator is None else simulator
    task = ts.PolicyTask(environment, hidden=workload.hidden_sizes, episodes=1)
    weights = torch.from_numpy(workload.generate_weights()).to(workload.device)
    return build_single_variant(lambda: task(weights))


def build_minimize_variants(
    objective: Callable[[torch.Tensor], torch.Tensor], workload: PSOWorkload
) -> Variants:
    """Time `ts.minimize` on `objective`."""
    options = _build_options(workload)
    return build_single_variant(
        lambda: ts.minimize(objective, runs=workload.run_count, seed=0, **options).fun
    )


def build_fused_variants(workload: PSOWorkload) -> Variants:
    """Time `ts.minimize` on the built-in Rastrigin function, which is compiled into the PSO kernel."""
    return build_minimize_variants(ts.functions.rastrigin, workload)


def build_eager_variants(workload: PSOWorkload) -> Variants:
    """Time `ts.minimize` on Rastrigin's function in eager torch."""
    return build_minimize_variants(_compute_eager_rastrigin, workload)


def build_single_iteration_variants(workload: PSOWorkload) -> Variants:
    """Time `ts.minimize` for one iteration, which measures the fixed overhead of a call."""
    options = _build_options(workload)
    options["iterations"] = 1
    return build_single_variant(lambda: ts.minimize(ts.functions.rastrigin, **options).fun)


def build_ask_tell_variants(workload: PSOWorkload) -> Variants:
    """Time an ask/tell loop on Rastrigin's function in eager torch."""
    options = _build_options(workload)

    def run_search() -> torch.Tensor:
        swarm = ts.Swarm(**options)
        for _ in range(workload.iteration_count):
            costs = _compute_eager_rastrigin(swarm.ask())
            swarm.tell(costs)
        return costs.min()

    return build_single_variant(run_search)


def _build_options(workload: PSOWorkload) -> dict[str, Any]:
    options = {
        "bounds": [(-RASTRIGIN_BOUND, RASTRIGIN_BOUND)] * workload.dimension,
        "particles": workload.particle_count,
        "iterations": workload.iteration_count,
        "dtype": getattr(torch, workload.dtype),
        "device": workload.device,
        "draws": workload.draws,
    }
    if workload.topology is not None:
        options["topology"] = workload.topology
    return options
