"""torchswarm's whole policy search, with its default options."""

import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

import torchswarm as ts
from experiments.benchmark.contenders.control_tasks import CONTROL_TASKS
from experiments.benchmark.contenders.variants import (
    ElapsedTime,
    SearchResult,
    Variants,
    build_rate_call,
    build_single_variant,
)
from experiments.benchmark.workloads import BUILTIN_ENVIRONMENTS, PolicySearchWorkload
from torchswarm.compiler.runtime.steps import BoundKernel
from torchswarm.problem import compiled_rollouts

_Launch = Callable[[], None]


def create_task(workload: PolicySearchWorkload) -> ts.PolicyTask:
    """Return the task of a built-in simulator, or of a `ts.Simulator` as a user would define it."""
    if workload.environment in BUILTIN_ENVIRONMENTS:
        return ts.PolicyTask(workload.environment, workload.hidden_sizes)
    control_task = CONTROL_TASKS[workload.environment]
    assert control_task.max_action is not None
    rollouts = workload.build_rollout_workload(1)
    _, action_count = rollouts.layer_sizes[-1]
    simulator = ts.Simulator(
        workload.environment,
        step=partial(control_task.step, torch),
        observe=partial(control_task.observe, torch),
        start=control_task.start,
        actions=[(-control_task.max_action, control_task.max_action)] * action_count,
        steps=rollouts.step_count,
    )
    return ts.PolicyTask(simulator, workload.hidden_sizes)


def run_search(task: ts.PolicyTask, workload: PolicySearchWorkload, seed: int = 0) -> SearchResult:
    result = ts.minimize(
        task,
        max_steps=workload.max_steps,
        max_time=workload.max_time,
        seed=seed,
        device=workload.device,
        dtype=workload.dtype,
    )
    assert result.steps is not None
    return SearchResult(result.x, int(result.steps))


def build_variants(workload: PolicySearchWorkload) -> Variants:
    search = partial(run_search, create_task(workload), workload)
    return build_single_variant(build_rate_call(search, workload.max_steps))


def build_first_call_variants(workload: PolicySearchWorkload) -> Variants:
    return build_single_variant(partial(run_search, create_task(workload), workload), warm_up=False)


def build_rollout_time_variants(workload: PolicySearchWorkload) -> Variants:
    """Time only the search's launches of the rollout kernel, with a clock around each launch on a CPU."""
    task = create_task(workload)
    durations: list[float] = []

    def launch_and_time(launch: _Launch) -> None:
        start_time = time.perf_counter()
        launch()
        durations.append(time.perf_counter() - start_time)

    def time_rollouts() -> ElapsedTime:
        durations.clear()
        step_count = _run_instrumented_search(task, workload, launch_and_time).step_count
        if not durations:
            raise RuntimeError("the search launched no rollout kernel")
        return ElapsedTime(sum(durations) * workload.max_steps / step_count)

    return build_single_variant(time_rollouts)


def build_doubled_rollout_variants(workload: PolicySearchWorkload) -> Variants:
    """Time a search that launches each rollout kernel twice, which leaves its result unchanged.

    The additional time is that of the rollouts. Unlike a clock, the second launch is captured in CUDA graphs.
    """

    def launch_twice(launch: _Launch) -> None:
        launch()
        launch()

    search = partial(_run_instrumented_search, create_task(workload), workload, launch_twice)
    return build_single_variant(build_rate_call(search, workload.max_steps))


def _run_instrumented_search(
    task: ts.PolicyTask, workload: PolicySearchWorkload, wrapper: Callable[[_Launch], None]
) -> SearchResult:
    """Run a search that calls `wrapper(launch)` instead of each `launch` from `EpisodeKernel.bind`."""

    def create_wrapped_kernel(launch: _Launch) -> BoundKernel:
        return BoundKernel(partial(wrapper, launch))

    with mock.patch.object(compiled_rollouts, "BoundKernel", create_wrapped_kernel):
        return run_search(task, workload)
