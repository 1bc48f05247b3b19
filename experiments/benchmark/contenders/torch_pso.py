"""Global-best PSO in plain torch, with each iteration under torch.compile and a search as one CUDA graph."""

import torch

from experiments.benchmark.contenders.cuda_graph import capture_cuda_graph
from experiments.benchmark.contenders.formulas import SwarmArrays, initialize_swarm, update_swarm
from experiments.benchmark.contenders.variants import TimedCall, Variants
from experiments.benchmark.workloads import PSOWorkload


def build_variants(workload: PSOWorkload) -> Variants:
    return {"": lambda: _prepare_call(workload)}


def _prepare_call(workload: PSOWorkload) -> TimedCall:
    def run_iteration(swarm: SwarmArrays) -> SwarmArrays:
        run_indices = torch.arange(workload.run_count, device=workload.device)
        cognitive_random = torch.rand_like(swarm.position)
        social_random = torch.rand_like(swarm.position)
        return update_swarm(torch, swarm, run_indices, cognitive_random, social_random)

    torch.compiler.reset()  # earlier workloads would count toward the recompilation limit
    run_compiled_iteration = torch.compile(run_iteration, fullgraph=True, dynamic=False)
    dtype = getattr(torch, workload.dtype)

    @torch.no_grad()
    def run_search() -> torch.Tensor:
        swarm = initialize_swarm(torch, torch.rand(workload.shape, dtype=dtype, device=workload.device))
        # `best_position` aliases `position`, which would trigger a second compilation.
        swarm = swarm._replace(best_position=swarm.best_position.clone())
        for _ in range(workload.iteration_count - 1):
            swarm = run_compiled_iteration(swarm)
        return swarm.best_cost.amin(1)

    return capture_cuda_graph(run_search, workload.device)
