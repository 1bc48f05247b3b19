"""pyswarms on a NumPy objective. pyswarms has no batch axis, so the runs are sequential."""

from functools import partial

import numpy as np
from pyswarms.backend.topology import Ring, Star, VonNeumann
from pyswarms.single import GeneralOptimizerPSO

from experiments.benchmark.contenders.formulas import (
    ACCELERATION,
    INERTIA,
    RASTRIGIN_BOUND,
    compute_rastrigin,
)
from experiments.benchmark.contenders.variants import Variants, build_single_variant
from experiments.benchmark.workloads import PSOWorkload


class _StarWithoutNeighborTable(Star):
    def __init__(self) -> None:
        super().__init__()
        # If this attribute is None, pyswarms fills it with an N×N table that is never read.
        self.neighbor_idx = np.empty(0)


class _OptimizerWithoutHistory(GeneralOptimizerPSO):
    def _populate_history(self, hist: object) -> None:
        """Skip the history of all positions and velocities, which no other contender records."""


_TOPOLOGY_FACTORIES = {
    "global": _StarWithoutNeighborTable,
    "local": partial(Ring, static=True),
    "von_neumann": VonNeumann,
}
_PSO_OPTIONS = {
    "w": INERTIA,
    "c1": ACCELERATION,
    "c2": ACCELERATION,
    "k": 3,  # the size of a ring neighborhood, including the particle itself
    "p": 2,  # neighbors are selected by Euclidean distance
    "r": 1,  # the range of a von Neumann neighborhood
}


def build_variants(workload: PSOWorkload) -> Variants:
    upper_bounds = np.full(workload.dimension, RASTRIGIN_BOUND)

    def run_search() -> float:
        topology = _TOPOLOGY_FACTORIES[workload.topology or "global"]()
        optimizer = _OptimizerWithoutHistory(
            workload.particle_count,
            workload.dimension,
            dict(_PSO_OPTIONS),
            topology,
            bounds=(-upper_bounds, upper_bounds),
            bh_strategy="nearest",
        )
        objective = partial(compute_rastrigin, np)
        best_cost, _ = optimizer.optimize(objective, workload.iteration_count, verbose=False)
        return best_cost

    def run_searches() -> np.ndarray:
        return np.array([run_search() for _ in range(workload.run_count)])

    return build_single_variant(run_searches, warm_up=False)
