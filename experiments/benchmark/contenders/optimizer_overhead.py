"""An optimizer's overhead: the duration of a whole search minus the time spent in the objective.

Every objective is a shifted Rastrigin function. A fused one runs inside the kernel, so its time is included.
"""

import math
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchswarm as ts
from experiments.benchmark.contenders.formulas import RASTRIGIN_BOUND, compute_rastrigin
from experiments.benchmark.contenders.variants import ElapsedTime, Variants, build_single_variant
from experiments.benchmark.workloads import BudgetWorkload, VariablesWorkload

_Objective = Callable[[Any], Any]
_SHIFT = 1  # moves the optimum away from the center of the box
_INTEGER_BOUND = 50  # the grid then has more points than a budget has evaluations


def build_torchswarm_variants(workload: BudgetWorkload) -> Variants:
    return _build_minimize_variants(workload, _compute_array_costs, numpy=True, vectorized=True)


def build_tensor_variants(workload: BudgetWorkload) -> Variants:
    return _build_minimize_variants(workload, _compute_tensor_costs)


def build_pointwise_variants(workload: BudgetWorkload) -> Variants:
    return _build_minimize_variants(workload, _compute_point_cost, numpy=True, vectorized=False)


def build_fused_variants(workload: BudgetWorkload) -> Variants:
    objective = ts.fuse(lambda points: compute_rastrigin(torch, points - _SHIFT))
    bounds = _build_bounds(workload)
    return build_single_variant(lambda: ts.minimize(objective, bounds, **_get_budget_options(workload)))


def build_ask_tell_variants(workload: BudgetWorkload) -> Variants:
    bounds = _build_bounds(workload)

    def run_searches(objective: _Objective) -> object:
        swarm = ts.Swarm(bounds, **_get_budget_options(workload))
        while not swarm.done:
            swarm.tell(objective(swarm.ask()))
        return swarm.result

    return build_single_variant(lambda: _measure_overhead(run_searches, _compute_tensor_costs))


def build_rcmaes_variants(workload: BudgetWorkload) -> Variants:
    minionpy = import_module("minionpy")  # optional, and not needed by the other entry points
    bounds = _build_bounds(workload)
    evaluation_counts = []

    def compute_costs(points: list[list[float]]) -> list[float]:
        evaluation_counts.append(len(points))
        return _compute_array_costs(np.asarray(points)).tolist()

    def run_searches(objective: _Objective) -> None:
        for seed in range(1, workload.run_count + 1):
            minimizer = minionpy.Minimizer(
                objective, bounds, algo="RCMAES", maxevals=workload.evaluation_count, seed=seed
            )
            minimizer.optimize()

    def measure_scaled_overhead() -> ElapsedTime:
        """The peer may use slightly fewer or more evaluations than the budget."""
        evaluation_counts.clear()
        seconds = _measure_overhead(run_searches, compute_costs).seconds
        return ElapsedTime(seconds * workload.run_count * workload.evaluation_count / sum(evaluation_counts))

    return build_single_variant(measure_scaled_overhead)


def _build_minimize_variants(workload: BudgetWorkload, compute_costs: _Objective, **options: Any) -> Variants:
    bounds = _build_bounds(workload)

    def run_searches(objective: _Objective) -> object:
        return ts.minimize(objective, bounds, **_get_budget_options(workload), **options)

    return build_single_variant(lambda: _measure_overhead(run_searches, compute_costs))


def _get_budget_options(workload: BudgetWorkload) -> dict[str, Any]:
    return {"max_evaluations": workload.evaluation_count, "runs": workload.run_count}


def _build_bounds(workload: BudgetWorkload) -> Any:
    variable_type = workload.variable_type if isinstance(workload, VariablesWorkload) else "plain"
    names = [f"x{index}" for index in range(workload.dimension)]
    real = ts.Real(-RASTRIGIN_BOUND, RASTRIGIN_BOUND)
    integer = ts.Integer(-_INTEGER_BOUND, _INTEGER_BOUND)
    mixed = [ts.Real(1e-3, RASTRIGIN_BOUND, log=True), integer, ts.Choice([0, 1, 2, 4]), real]
    return {
        "plain": [(-RASTRIGIN_BOUND, RASTRIGIN_BOUND)] * workload.dimension,
        "named": dict.fromkeys(names, real),
        "integers": [integer] * workload.dimension,
        "mixed": {name: mixed[index % len(mixed)] for index, name in enumerate(names)},
    }[variable_type]


def _compute_array_costs(points: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
    if isinstance(points, dict):
        points = np.stack(list(points.values()), -1)
    return compute_rastrigin(np, points - _SHIFT)


def _compute_tensor_costs(
    points: Tensor | dict[str, Tensor] | list[dict[str, float]],
) -> Tensor | list[float]:
    if isinstance(points, list):  # from `Swarm.ask`, with named variables
        return [_compute_point_cost(point) for point in points]
    if isinstance(points, dict):
        points = torch.stack(list(points.values()), -1)
    return compute_rastrigin(torch, points - _SHIFT)


def _compute_point_cost(point: np.ndarray | dict[str, float]) -> float:
    values = point.values() if isinstance(point, dict) else point.tolist()
    return sum((value - _SHIFT) ** 2 + 10 - 10 * math.cos(math.tau * (value - _SHIFT)) for value in values)


def _measure_overhead(run_searches: Callable[[_Objective], object], compute_costs: _Objective) -> ElapsedTime:
    """Call `run_searches` with `compute_costs`, and return the time outside that function."""
    objective_seconds = 0.0

    def compute_timed_costs(points: Any) -> Any:
        nonlocal objective_seconds
        call_start_time = time.perf_counter()
        costs = compute_costs(points)
        objective_seconds += time.perf_counter() - call_start_time
        return costs

    start_time = time.perf_counter()
    run_searches(compute_timed_costs)
    return ElapsedTime(time.perf_counter() - start_time - objective_seconds)
