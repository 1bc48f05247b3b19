"""Compares torchswarm with SciPy's and pymoo's differential evolution on CEC 2006 problems g01 to g13."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pymoo.core.problem import Problem as PymooProblem
from pymoo.problems import get_problem

import torchswarm as ts

DEFAULT_TRIAL_COUNT = 10
MAX_EVALUATIONS = 40_000
EQUALITY_TOLERANCE = 1e-4  # the largest |h(x)| that satisfies an equality
SUCCESS_TOLERANCE = 1e-4  # the largest error of a solved run, relative if |optimum| > 1

# The best known costs with EQUALITY_TOLERANCE, by problem number (Liang et al., 2006).
BEST_KNOWN_COSTS = {
    1: -15,
    2: -0.8036191041,
    3: -1.0005001,
    4: -30665.5386717833,
    5: 5126.4967140071,
    6: -6961.8138755802,
    7: 24.3062090682,
    8: -0.0958250414,
    9: 680.6300573744,
    10: 7049.2480205287,
    11: 0.7499,
    12: -1,
    13: 0.053941514,
}

_SCIPY_MEMBERS_PER_VARIABLE = 15  # the default `popsize` of SciPy's differential_evolution


class _G11Problem(PymooProblem):
    """Problem g11. pymoo's version has an inequality instead of the equality."""

    def __init__(self) -> None:
        super().__init__(n_var=2, n_eq_constr=1, xl=-1.0, xu=1.0)

    def _evaluate(self, x: np.ndarray, out: dict[str, np.ndarray]) -> None:
        out["F"] = x[:, 0] ** 2 + (x[:, 1] - 1) ** 2
        out["H"] = x[:, 1] - x[:, 0] ** 2


class _G12Problem(PymooProblem):
    """Problem g12. pymoo's version loops over all 729 spheres, which would dominate the measured times."""

    def __init__(self) -> None:
        super().__init__(n_var=3, n_ieq_constr=1, xl=0.0, xu=10.0)

    def _evaluate(self, x: np.ndarray, out: dict[str, np.ndarray]) -> None:
        nearest_center = x.round().clip(1, 9)
        out["F"] = ((x - 5) ** 2).sum(1) / 100 - 1
        out["G"] = ((x - nearest_center) ** 2).sum(1) - 0.0625


def _load_pymoo_problem(number: int) -> PymooProblem:
    if number == 11:
        return _G11Problem()
    if number == 12:
        return _G12Problem()
    return get_problem(f"g{number}")


class BatchValues(NamedTuple):
    costs: np.ndarray  # [points, 1]
    inequalities: np.ndarray  # [points, inequalities]
    equalities: np.ndarray  # [points, equalities]


class CECProblem:
    """A pymoo problem that caches its last batch, so that cost and constraints share one evaluation."""

    def __init__(self, number: int) -> None:
        self.pymoo_problem = _load_pymoo_problem(number)
        self.bounds = np.stack(self.pymoo_problem.bounds(), 1)
        self._cache_key = b""
        self._cached_values: BatchValues | None = None

    def evaluate_points(self, points: np.ndarray) -> BatchValues:
        cache_key = points.tobytes()
        if self._cached_values is None or cache_key != self._cache_key:
            values = self.pymoo_problem.evaluate(np.array(points), return_values_of=["F", "G", "H"])
            self._cached_values = BatchValues(*values)
            self._cache_key = cache_key
        return self._cached_values

    def compute_costs(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_points(points).costs

    def compute_inequalities(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_points(points).inequalities

    def compute_equalities(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_points(points).equalities

    def compute_all_constraints(self, points: np.ndarray) -> np.ndarray:
        """Return [points, constraints] values that are at most 0 where feasible, including the equalities."""
        values = self.evaluate_points(points)
        return np.hstack([values.inequalities, np.abs(values.equalities) - EQUALITY_TOLERANCE])


Method = Callable[[CECProblem, int], np.ndarray]  # maps a problem and a seed to the best point


def _run_torchswarm(problem: CECProblem, seed: int) -> np.ndarray:
    has_inequalities = problem.pymoo_problem.n_ieq_constr > 0
    has_equalities = problem.pymoo_problem.n_eq_constr > 0
    result = ts.minimize(
        problem.compute_costs,
        problem.bounds,
        constraints=problem.compute_inequalities if has_inequalities else None,
        equalities=problem.compute_equalities if has_equalities else None,
        equality_tolerance=EQUALITY_TOLERANCE,
        max_evaluations=MAX_EVALUATIONS,
        numpy=True,
        seed=seed,
    )
    return result.x.numpy()


def _run_scipy_de(problem: CECProblem, seed: int) -> np.ndarray:
    from scipy.optimize import NonlinearConstraint, differential_evolution

    dimension = len(problem.bounds)

    # SciPy passes one point [dimension], or a batch [dimension, points].
    def compute_costs(x: np.ndarray) -> np.ndarray:
        return problem.compute_costs(x.T)[:, 0]

    def compute_constraints(x: np.ndarray) -> np.ndarray:
        values = problem.compute_all_constraints(x.T.reshape(-1, dimension))
        return values.T.reshape(-1, *x.shape[1:])

    result = differential_evolution(
        compute_costs,
        problem.bounds,
        constraints=NonlinearConstraint(compute_constraints, -np.inf, 0),
        maxiter=MAX_EVALUATIONS // (_SCIPY_MEMBERS_PER_VARIABLE * dimension) - 1,
        tol=0,
        polish=False,  # the final local search would exceed MAX_EVALUATIONS
        vectorized=True,
        updating="deferred",
        seed=seed,
    )
    return result.x


def _run_pymoo_de(problem: CECProblem, seed: int) -> np.ndarray:
    from pymoo.algorithms.soo.nonconvex.de import DE
    from pymoo.optimize import minimize

    algorithm = DE(CR=0.9, F=0.7, variant="DE/rand/1/bin", pop_size=50)
    termination = ("n_eval", MAX_EVALUATIONS)
    result = minimize(problem.pymoo_problem, algorithm, termination, seed=seed, return_least_infeasible=True)
    return result.X


METHODS: dict[str, Method] = {
    "torchswarm": _run_torchswarm,
    "scipy_de": _run_scipy_de,
    "pymoo_de": _run_pymoo_de,
}


def _run_trial(method: Method, problem: CECProblem, optimum: float, seed: int) -> dict[str, float]:
    start_time = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        best_point = method(problem, seed)
    cpu_seconds = time.process_time() - start_time

    batch = best_point[None]
    is_feasible = problem.compute_all_constraints(batch).max() <= 0
    error = problem.compute_costs(batch).item() - optimum
    is_solved = is_feasible and error <= SUCCESS_TOLERANCE * max(1, abs(optimum))
    return {"feasible": is_feasible, "solved": is_solved, "seconds": cpu_seconds}


def generate_tables(methods: Mapping[str, Method], trial_count: int) -> Iterator[pd.DataFrame]:
    """Yield the feasibility rate, the success rate and the median CPU time: per problem, then overall."""
    rows = []
    for number, optimum in BEST_KNOWN_COSTS.items():
        problem = CECProblem(number)
        for method_name, method in methods.items():
            for seed in range(trial_count):
                outcome = _run_trial(method, problem, optimum, seed)
                rows.append({"problem": f"g{number:02}", "method": method_name, **outcome})
    trials = pd.DataFrame(rows)
    aggregations = {"feasible": "mean", "solved": "mean", "seconds": "median"}
    yield trials.groupby(["problem", "method"]).agg(aggregations).unstack()
    yield trials.groupby("method").agg(aggregations)
