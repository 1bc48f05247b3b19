"""Compares optimizers that decide by themselves when to stop, on BBOB's 24 functions.

No method gets a budget, a target or the optimum, and each sees BBOB's own values, with their offsets.
torchswarm and SciPy's two methods run with their defaults. pycma runs as IPOP-CMA-ES with 4 restarts, from
random points and with a step size of 2. There are 3 instances of each function in 2 and 5 dimensions, and one
in 20.

The targets are COCO's 51 errors from 100 to 1e-8, and an error of at most 1e-4 solves a function. A false
claim is a report of convergence on a function that is not solved: `converged` for torchswarm, `success` for
SciPy, and for pycma any ending but a limit. The trials are stored, so only `--methods` are run again.
"""

import argparse
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

import cma
import ioh
import numpy as np
import pandas as pd
from scipy import optimize

import torchswarm as ts

_TRIALS_PATH = Path(__file__).parents[1] / "docs" / "benchmarks" / "data" / "convergence_trials.csv"
_INSTANCE_COUNTS = {2: 3, 5: 3, 20: 1}  # by dimension
_FUNCTION_IDS = range(1, 25)
_TARGETS = np.logspace(2, -8, 51)
_SOLVED_ERROR = 1e-4
_CMA_RESTARTS = 4
_CMA_STEP_SIZE = 2.0
_CMA_MAX_EVALUATIONS = 1_000_000
_TRIAL_KEYS = ["dim", "function", "instance"]

# Minimizes a BBOB problem within bounds [D, 2] with a seed, and returns whether it reports convergence.
Method = Callable[[ioh.problem.BBOB, np.ndarray, int], bool]


def run_torchswarm(problem: ioh.problem.BBOB, bounds: np.ndarray, seed: int) -> bool:
    result = ts.minimize(
        lambda x: np.array(problem(x)), bounds.tolist(), numpy=True, vectorized=True, seed=seed
    )
    return bool(result.converged)


def run_differential_evolution(problem: ioh.problem.BBOB, bounds: np.ndarray, seed: int) -> bool:
    return bool(optimize.differential_evolution(problem, bounds, rng=seed).success)


def run_dual_annealing(problem: ioh.problem.BBOB, bounds: np.ndarray, seed: int) -> bool:
    return bool(optimize.dual_annealing(problem, bounds, rng=seed).success)


def run_pycma(problem: ioh.problem.BBOB, bounds: np.ndarray, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    options = {"bounds": bounds[0].tolist(), "seed": seed, "verbose": -9, "maxfevals": _CMA_MAX_EVALUATIONS}
    _, strategy = cma.fmin2(
        problem, lambda: rng.uniform(*(0.8 * bounds.T)), _CMA_STEP_SIZE, options, restarts=_CMA_RESTARTS
    )
    return not strategy.stop().keys() & {"maxfevals", "maxiter"}


METHODS: dict[str, tuple[str, Method]] = {  # each with its package
    "torchswarm": ("torchswarm", run_torchswarm),
    "differential_evolution": ("scipy", run_differential_evolution),
    "dual_annealing": ("scipy", run_dual_annealing),
    "pycma": ("cma", run_pycma),
}


def run_trials(method_name: str) -> pd.DataFrame:
    package, method = METHODS[method_name]
    rows = []
    for dim, instance_count in _INSTANCE_COUNTS.items():
        for function_id in _FUNCTION_IDS:
            for instance in range(1, instance_count + 1):
                problem = ioh.problem.BBOB.create(function_id, instance, dim)
                claims_convergence = method(problem, np.tile([-5.0, 5.0], (dim, 1)), instance)
                rows.append(
                    {
                        "method": method_name,
                        "version": importlib.metadata.version(package),
                        "dim": dim,
                        "function": function_id,
                        "instance": instance,
                        "evaluations": problem.state.evaluations,
                        "error": problem.state.current_best.y - problem.optimum.y,
                        "claims_convergence": claims_convergence,
                    }
                )
    return pd.DataFrame(rows)


def summarize_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """The last column is the geometric mean of torchswarm's evaluations ÷ the method's, where both solve."""
    trials = trials.set_index(_TRIAL_KEYS)
    trials["is_solved"] = trials.error <= _SOLVED_ERROR
    rows = []
    for dim in _INSTANCE_COUNTS:
        trials_by_method = {name: trials[trials.method == name].loc[dim] for name in METHODS}
        own_trials = trials_by_method["torchswarm"]
        for name, method_trials in trials_by_method.items():
            ratios = own_trials.evaluations / method_trials.evaluations
            shared_ratios = ratios[own_trials.is_solved & method_trials.is_solved]
            false_claims = method_trials.claims_convergence & ~method_trials.is_solved
            rows.append(
                {
                    "D": dim,
                    "Method": name,
                    "Targets": f"{(method_trials.error.to_numpy()[:, None] <= _TARGETS).mean():.3f}",
                    "False claims": f"{false_claims.mean():.0%}",
                    "Median evaluations": f"{method_trials.evaluations.median():,.0f}",
                    "Our evaluations ÷ theirs": f"{np.exp(np.log(shared_ratios).mean()):.2f}",
                }
            )
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["torchswarm"])
    parser.add_argument("--trials-file", type=Path, default=_TRIALS_PATH)
    arguments = parser.parse_args()
    for name in arguments.methods:
        trials = run_trials(name)
        if arguments.trials_file.exists():
            stored_trials = pd.read_csv(arguments.trials_file)
            trials = pd.concat([stored_trials[stored_trials.method != name], trials])
        trials.to_csv(arguments.trials_file, index=False, float_format="%.4g")
    print(summarize_trials(pd.read_csv(arguments.trials_file)).to_string(index=False))


if __name__ == "__main__":
    main()
