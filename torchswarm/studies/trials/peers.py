"""The peers, the optimizers of SciPy, minionpy and fcmaes, behind one signature."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from scipy import optimize

from torchswarm.studies.config import extras

type CostFunction = Callable[[np.ndarray], np.ndarray]  # from points [n, D] to finite costs [n]

# minionpy's name for each of its algorithms.
_MINION_NAMES = {
    "arrde": "ARRDE",
    "lsrtde": "LSRTDE",
    "jso": "jSO",
    "bipop": "BIPOP_aCMAES",
    "rcmaes": "RCMAES",
}


class Peer(Protocol):
    def __call__(
        self, compute_costs: CostFunction, bounds: np.ndarray, x0: np.ndarray | None, budget: int, seed: int
    ) -> None:
        """Minimizes once within `bounds` [D, 2]. A peer may stop before `budget`, or try to exceed it.

        There is no result: `compute_costs` records the best point, and raises to end the search.
        """


def load_peer(name: str) -> Peer:
    """The peer `name` of `PEER_ALGORITHMS`. Raises ValueError if its package is not installed."""
    if name in _MINION_NAMES:
        minionpy = extras.import_optional("minionpy", name)
        return partial(_run_minion, minionpy.Minimizer, _MINION_NAMES[name])
    if name == "biteopt":
        bitecpp = extras.import_optional("fcmaes.bitecpp", name)
        return partial(_run_biteopt, bitecpp.Bite_C)
    return {"scipy_de": _run_differential_evolution, "dual_annealing": _run_dual_annealing}[name]


def _run_differential_evolution(
    compute_costs: CostFunction, bounds: np.ndarray, x0: np.ndarray | None, budget: int, seed: int
) -> None:
    def compute_column_costs(columns: np.ndarray) -> np.ndarray:
        return compute_costs(columns.reshape(len(bounds), -1).T)

    optimize.differential_evolution(
        compute_column_costs, bounds, x0=x0, maxiter=budget, seed=seed, vectorized=True, updating="deferred"
    )


def _run_dual_annealing(
    compute_costs: CostFunction, bounds: np.ndarray, x0: np.ndarray | None, budget: int, seed: int
) -> None:
    def compute_cost(point: np.ndarray) -> float:
        return compute_costs(point[None])[0]

    optimize.dual_annealing(compute_cost, bounds, x0=x0, maxiter=budget, maxfun=budget, seed=seed)


def _run_minion(
    minimizer_class: type,
    algorithm: str,
    compute_costs: CostFunction,
    bounds: np.ndarray,
    x0: np.ndarray | None,
    budget: int,
    seed: int,
) -> None:
    def compute_cost_list(points: list[list[float]]) -> list[float]:
        return compute_costs(np.array(points).reshape(-1, len(bounds))).tolist()

    minimizer = minimizer_class(
        compute_cost_list,
        [tuple(pair) for pair in bounds.tolist()],
        x0=None if x0 is None else [x0.tolist()],
        algo=algorithm,
        maxevals=budget,
        seed=seed,
    )
    minimizer.optimize()


def _run_biteopt(
    optimizer_class: type,
    compute_costs: CostFunction,
    bounds: np.ndarray,
    x0: np.ndarray | None,
    budget: int,
    seed: int,
) -> None:
    optimizer = optimizer_class(
        len(bounds),
        optimize.Bounds(*bounds.T),
        x0,
        max_evaluations=budget,
        batch_size=1,  # BiteOpt adapts after every point, so larger batches would weaken it
        rg=np.random.default_rng(seed),
    )
    while True:
        points = optimizer.ask()
        if points is None or len(points) == 0:
            return
        optimizer.tell(compute_costs(points))
