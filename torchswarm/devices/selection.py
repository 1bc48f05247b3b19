"""The rule by which `device="auto"` selects a GPU or the CPU.

It uses the kind and the size of the work, and never a clock, so a command always selects the same device.

`auto` (or `auto:1` for `cuda:1`) selects the GPU only if all of these hold:

- No function needs the host, as NumPy, one-point and Gymnasium objectives, `NonlinearConstraint` and `actors`
  do.
- A formula or simulator fuses, and a policy is an MLP.
- The work is at least 10⁷ multiplications per iteration and 10¹¹ in total, at 20 per coordinate plus a fused
  objective's.
- The GPU passes the self-test, and has enough free memory.

With a GPU present, the user's functions are first called on two or three uncounted points. If that raises a
device error, the other device is used.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.runtime import dispatch
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.devices import self_test
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.execution import DEFAULT_EXECUTION, Execution
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.problem.problem import Problem, build_space
from torchswarm.swarm.allocation import estimate_state_bytes
from torchswarm.swarm.evaluation import EvaluationRequest
from torchswarm.swarm.settings import Settings

log = logging.getLogger(__name__)

dispatch.triton_checks.append(self_test.find_triton_fault)

# Work is counted in multiplications, of which a CPU core does about 10¹⁰ a second.
_OPERATIONS_PER_COORDINATE = 20  # to move and evaluate it
_MIN_OPERATIONS_PER_ITERATION = 10**7  # a millisecond of a core; below that, launches cost as much
_MIN_TOTAL_OPERATIONS = 10**11  # ten seconds of a core; below that, starting CUDA and compiling cost as much


def find_tensor_device(*values: object) -> torch.device | None:
    """The device of the first of `values` that is a tensor outside the CPU."""
    return next((value.device for value in values if isinstance(value, Tensor) and not value.is_cpu), None)


def select_device(
    device: str | torch.device | None,
    problem: Problem,
    settings: Settings,
    execution: Execution = DEFAULT_EXECUTION,
) -> torch.device:
    """The device for a batch of runs. Any `device` but "auto" is only validated."""
    if not dispatch.is_auto_device(device):
        return dispatch.resolve_device(device)
    if not torch.cuda.is_available() or execution != DEFAULT_EXECUTION or _runs_on_host(problem, settings):
        return CPU
    if problem.objective is not None and problem.objective.device is not None:
        return problem.objective.device
    preferred = select_device_by_size(device, [(problem, settings)])
    if not _calls_user_functions(problem):
        return preferred
    # A user's function may turn out to need NumPy arrays, or to hold tensors of the other device.
    try:
        _evaluate_probe(problem, settings, preferred)
    except (RuntimeError, TypeError) as error:
        if "cuda" not in str(error).lower():  # torch names CUDA whenever devices are mixed
            raise
        log.info("device=auto avoids %s, where the objective raised: %s", preferred, error)
        return CPU if preferred != CPU else dispatch.get_auto_gpu(device) or CPU
    return CPU if _runs_on_host(problem, settings) else preferred


def select_device_by_size(
    device: str | torch.device | None, searches: Sequence[tuple[Problem, Settings]], repeats: int = 1
) -> torch.device:
    """The device for `searches` that run one after another, `repeats` times over. It calls no function."""
    if not dispatch.is_auto_device(device):
        return dispatch.resolve_device(device)
    if not torch.cuda.is_available() or any(_runs_on_host(*search) for search in searches):
        return CPU
    iteration_count = sum(settings.planned_iterations for _, settings in searches)
    operations = sum(
        settings.planned_iterations * _count_operations(problem, settings) for problem, settings in searches
    )
    if (
        operations < _MIN_OPERATIONS_PER_ITERATION * iteration_count
        or repeats * operations < _MIN_TOTAL_OPERATIONS
    ):
        return CPU  # small work ends here, before CUDA is started or its kernels are tested
    gpu = dispatch.get_auto_gpu(device)
    if gpu is None or not dispatch.can_run_kernels(gpu):
        return CPU
    size = max(estimate_state_bytes(settings, problem.domain.dim, True) for problem, settings in searches)
    return gpu if size <= memory.get_available_memory(gpu) else CPU


def _runs_on_host(problem: Problem, settings: Settings) -> bool:
    if problem.constraints is not None and problem.constraints.runs_on_host:
        return True
    objective = problem.objective
    return (
        objective is not None and objective.count_gpu_operations(problem.domain.dim, settings.dtype) is None
    )


def _count_operations(problem: Problem, settings: Settings) -> int:
    """In one iteration of all runs."""
    dim = problem.domain.dim
    operations_per_point = dim * _OPERATIONS_PER_COORDINATE
    if problem.objective is not None:
        operations_per_point += problem.objective.count_gpu_operations(dim, settings.dtype) or 0
    return settings.runs * settings.particles * operations_per_point


def _calls_user_functions(problem: Problem) -> bool:
    return isinstance(problem.objective, FunctionAdapter) or problem.constraints is not None


def _evaluate_probe(problem: Problem, settings: Settings, device: torch.device) -> None:
    """Evaluates two or three points of the first run, which count towards no budget."""
    problem = problem.select_runs(range(1))
    point_count = 3 if problem.domain.dim == 2 else 2  # a square batch could be mistaken for one point
    settings = replace(settings, runs=1, particles=point_count, episodes_per_point=0)
    space = build_space(problem, settings, device)
    if problem.initial_points is None:
        fractions = torch.linspace(0.25, 0.75, point_count).to(space.low)
        positions = space.low.lerp(space.high, fractions[:, None])
    else:
        first_start = space.encode_initial_points(problem.initial_points, 1).reshape(-1, space.dim)[0]
        positions = first_start.repeat(point_count, 1)
    if space.linear is not None:
        positions = space.project(positions[None], space.low, space.high)[0][0]
    ProblemEvaluator(problem, space, settings).evaluate(positions, EvaluationRequest(point_count))
