"""EvoX's PSO in its standard workflow, eager or compiled, and vectorized if there are several runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import evox
import torch
from evox.algorithms import PSO
from evox.workflows import StdWorkflow

from experiments.benchmark.contenders.formulas import (
    ACCELERATION,
    INERTIA,
    RASTRIGIN_BOUND,
    compute_rastrigin,
)
from experiments.benchmark.contenders.variants import TimedCall, Variants, build_named_variants
from experiments.benchmark.workloads import PSOWorkload

_SearchFunction = Callable[[int], torch.Tensor]  # maps an iteration count to the best cost of each run

# From this many coordinates on, the eager variant is skipped: its temporary tensors make it far slower than
# the compiled variant, and it would dominate the benchmark's duration. Chosen empirically.
_LARGE_SWARM_COORDINATES = 1_000_000


class _RastriginProblem(evox.core.Problem):
    def evaluate(self, population: torch.Tensor) -> torch.Tensor:
        return compute_rastrigin(torch, population)


def build_eager_variants(workload: PSOWorkload) -> Variants:
    return build_named_variants(_prepare_call, workload, [{"compiled": False}])


def build_variants(workload: PSOWorkload) -> Variants:
    option_sets = [{"compiled": True}]
    if workload.coordinate_count < _LARGE_SWARM_COORDINATES:
        option_sets.insert(0, {"compiled": False})
    return build_named_variants(_prepare_call, workload, option_sets)


def _prepare_call(workload: PSOWorkload, compiled: bool) -> TimedCall:
    if compiled:
        torch.compiler.reset()  # earlier workloads would count toward the recompilation limit
    build_search = _build_single_search if workload.run_count == 1 else _build_batched_search
    # The inputs of the first step alias each other, so the second step triggers another compilation.
    warm_up_iterations = 3 if compiled else 1
    with _configure_torch(workload):
        workflow = StdWorkflow(_build_algorithm(workload), _RastriginProblem(), device=workload.device)
        run_search = build_search(workload, workflow, compiled)
        run_search(warm_up_iterations)

    def run_workload() -> torch.Tensor:
        with _configure_torch(workload):
            return run_search(workload.iteration_count)

    return run_workload


@contextmanager
def _configure_torch(workload: PSOWorkload) -> Iterator[None]:
    """Disable autograd, and set torch's default dtype, in which EvoX creates its tensors."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, workload.dtype))
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(previous_dtype)


def _build_algorithm(workload: PSOWorkload) -> PSO:
    upper_bounds = torch.full((workload.dimension,), RASTRIGIN_BOUND)
    return PSO(
        workload.particle_count,
        -upper_bounds,
        upper_bounds,
        w=INERTIA,
        phi_p=ACCELERATION,
        phi_g=ACCELERATION,
        device=workload.device,
    )


def _compile_step(step: Callable) -> Callable:
    """Use torch.compile directly. EvoX's wrapper adds overhead to fix indexing that its PSO does not use."""
    return torch.compile(step, dynamic=False)


def _build_single_search(workload: PSOWorkload, workflow: StdWorkflow, compiled: bool) -> _SearchFunction:
    step = workflow.step
    if compiled:
        step = _compile_step(step)

    def run_search(iteration_count: int) -> torch.Tensor:
        # `step` is compiled for this workflow object, so a new swarm is copied into it.
        for name, buffer in _build_algorithm(workload).named_buffers():
            setattr(workflow.algorithm, name, buffer)
        workflow.init_step()
        for _ in range(iteration_count - 1):
            step()
        return workflow.algorithm.global_best_fit[None]

    return run_search


def _build_batched_search(workload: PSOWorkload, workflow: StdWorkflow, compiled: bool) -> _SearchFunction:
    init_step = torch.vmap(evox.use_state(workflow.init_step), randomness="different")
    step = torch.vmap(evox.use_state(workflow.step), randomness="different")
    if compiled:
        step = _compile_step(step)

    def run_search(iteration_count: int) -> torch.Tensor:
        algorithms = [_build_algorithm(workload) for _ in range(workload.run_count)]
        _, buffers = torch.func.stack_module_state(algorithms)
        state = init_step({f"algorithm.{name}": buffer for name, buffer in buffers.items()})
        for _ in range(iteration_count - 1):
            state = step(state)
        return state["algorithm.global_best_fit"]

    return run_search
