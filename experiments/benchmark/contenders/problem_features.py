"""The default optimizer on a sphere function with one problem feature, through `minimize` and `Swarm`."""

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import LinearConstraint
from torch import Tensor

import torchswarm as ts
from experiments.benchmark.contenders.variants import Variants, build_single_variant
from experiments.benchmark.workloads import FeatureWorkload

_DEFAULT_CENTER = 0.3  # each coordinate of the objective's minimum, unless the problem has data


def build_minimize_variants(workload: FeatureWorkload) -> Variants:
    options = _build_options(workload)
    return build_single_variant(lambda: ts.minimize(_compute_cost, **options).fun)


def build_ask_tell_variants(workload: FeatureWorkload) -> Variants:
    options = _build_options(workload)
    compute_inequalities = options.pop("constraints", None)
    compute_equalities = options.pop("equalities", None)
    centers = torch.from_numpy(options["data"]) if "data" in options else None

    def run_search() -> object:
        swarm = ts.Swarm(**options)
        while not swarm.done:
            points = swarm.ask()
            if isinstance(points, list):
                points = _stack_named_points(points, workload.run_count)
            costs = _compute_cost(points, centers)
            inequalities = compute_inequalities(points) if compute_inequalities else None
            equalities = compute_equalities(points) if compute_equalities else None
            swarm.tell(costs, inequalities, equalities)
        return swarm.result.fun

    return build_single_variant(run_search)


def _stack_named_points(points: list[Any], run_count: int) -> Tensor:
    """Convert a list of one dict per point, or one such list per run if `run_count` > 1, to a tensor."""
    points_by_run = points if run_count > 1 else [points]
    coordinates = [[list(point.values()) for point in run_points] for run_points in points_by_run]
    return torch.from_numpy(np.array(coordinates)).squeeze(0)


def _compute_cost(x: Tensor | dict[str, Tensor], centers: Tensor | None = None) -> Tensor:
    """Return the squared distance from each run's row of `centers`, or else from `_DEFAULT_CENTER`."""
    if isinstance(x, dict):
        x = torch.stack(list(x.values()), -1)
    center = _DEFAULT_CENTER if centers is None else centers[:, None]
    return ((x - center) ** 2).sum(-1)


def _compute_radius_constraint(x: Tensor) -> Tensor:
    """Return a value that is zero on the sphere of radius 0.5, and negative inside it."""
    return (x**2).sum(-1) - 0.25


def _build_options(workload: FeatureWorkload) -> dict[str, Any]:
    dimension = workload.dimension
    ones = np.ones(dimension)
    options_by_feature: dict[str, dict[str, Any]] = {
        "plain": {},
        "named": {"bounds": {f"x{i}": ts.Real(1e-3, 10, log=True) for i in range(dimension)}},
        "integers": {"bounds": [(-50, 50)] * dimension, "integers": range(dimension)},
        "open": {"bounds": [(0, math.inf)] * dimension, "x0": ones},
        "inequality": {"constraints": _compute_radius_constraint},
        "equality": {"equalities": _compute_radius_constraint},
        "linear": {"linear_equalities": LinearConstraint(ones, 1, 1)},
        "noisy": {"noisy": True},
        "data": {"data": np.random.default_rng(0).normal(size=(workload.run_count, dimension))},
    }
    base_options = {
        "bounds": [(-5, 5)] * dimension,
        "runs": workload.run_count,
        "max_evaluations": workload.evaluation_count,
    }
    return base_options | options_by_feature[workload.feature]
