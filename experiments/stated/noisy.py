"""Compares torchswarm with pycma and its noise handler, on BBOB functions under four noise models.

A run is scored by the noise-free error of the point that it returns.

There are eight functions, two levels of each noise model, and 1,000 evaluations per dimension.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping

import ioh
import numpy as np
import pandas as pd

import torchswarm as ts
from torchswarm.analysis.targets import compute_fraction_reached

DEFAULT_TRIAL_COUNT = 2
DIMENSIONS = (5, 20)
EVALUATIONS_PER_DIMENSION = 1000
FUNCTION_IDS = (1, 7, 8, 10, 14, 17, 19, 21)  # the BBOB functions on which its noisy suite is based
NOISE_MODELS = ("gauss", "uniform", "cauchy", "additive")

BatchObjective = Callable[[np.ndarray], np.ndarray]
Method = Callable[[BatchObjective, int, int], np.ndarray]  # maps an objective, dimension and seed to a point


def apply_noise(
    errors: np.ndarray, noise_model: str, is_severe: bool, dimension: int, rng: np.random.Generator
) -> np.ndarray:
    """Return noisy observations of `errors`.

    "gauss", "uniform" and "cauchy", with their constants, are the models of Hansen, Finck, Ros and Auger
    (2009). "additive" adds Gaussian noise.
    """
    strength = 1.0 if is_severe else 0.01
    count = len(errors)
    if noise_model == "gauss":
        return errors * np.exp(strength * rng.normal(size=count))
    if noise_model == "uniform":
        exponent = strength * (0.49 + 1 / dimension) * rng.random(count)
        inflation = (1e9 / (errors + 1e-99)) ** exponent
        scaled_errors = errors * rng.random(count) ** strength
        return scaled_errors * inflation.clip(min=1)
    if noise_model == "cauchy":
        outlier_probability = 0.2 if is_severe else 0.05
        is_outlier = rng.random(count) < outlier_probability
        outliers = np.where(is_outlier, rng.standard_cauchy(count), 0.0)
        return errors + strength * (1000 + outliers).clip(min=0)
    return errors + strength * rng.normal(size=count)


def _run_torchswarm(objective: BatchObjective, dimension: int, seed: int) -> np.ndarray:
    result = ts.minimize(
        objective,
        [(-5, 5)] * dimension,
        noisy=True,
        numpy=True,
        max_evaluations=EVALUATIONS_PER_DIMENSION * dimension,
        seed=seed,
    )
    return result.x.numpy()


def _run_pycma(objective: BatchObjective, dimension: int, seed: int) -> np.ndarray:
    """Return the mean of the final search distribution, as pycma's authors recommend under noise."""
    import cma

    options = {
        "bounds": [-5, 5],
        "maxfevals": EVALUATIONS_PER_DIMENSION * dimension,
        "seed": seed + 1,
        "verbose": -9,
        "tolstagnation": np.inf,
        "tolflatfitness": np.inf,
    }
    initial_mean = np.random.default_rng(seed).uniform(-4, 4, dimension)
    initial_step_size = 2
    noise_handler = cma.NoiseHandler(dimension, maxevals=[1, 1, 30])
    _, strategy = cma.fmin2(
        lambda x: objective(x[None]).item(),
        initial_mean,
        initial_step_size,
        options,
        noise_handler=noise_handler,
    )
    return strategy.result.xfavorite


METHODS: dict[str, Method] = {"torchswarm": _run_torchswarm, "pycma": _run_pycma}


def _run_trial(
    method: Method, function_id: int, dimension: int, noise_model: str, is_severe: bool, seed: int
) -> float:
    """Return the fraction of COCO's targets that the returned point reaches."""
    problem = ioh.get_problem(function_id, 1 + seed, dimension)
    rng = np.random.default_rng(seed)

    def compute_errors(points: np.ndarray) -> np.ndarray:
        return np.maximum(np.array(problem(points)) - problem.optimum.y, 0)

    def compute_noisy_errors(points: np.ndarray) -> np.ndarray:
        return apply_noise(compute_errors(points), noise_model, is_severe, dimension, rng)

    best_point = method(compute_noisy_errors, dimension, seed)
    return compute_fraction_reached(compute_errors(best_point[None])).item()


def generate_tables(methods: Mapping[str, Method], trial_count: int) -> Iterator[pd.DataFrame]:
    """Yield the mean fraction of targets reached: per noise model, then per dimension."""
    rows = []
    conditions = itertools.product(DIMENSIONS, FUNCTION_IDS, NOISE_MODELS, (False, True), range(trial_count))
    for dimension, function_id, noise_model, is_severe, seed in conditions:
        for method_name, method in methods.items():
            fraction_reached = _run_trial(method, function_id, dimension, noise_model, is_severe, seed)
            rows.append(
                {
                    "dim": dimension,
                    "noise": noise_model,
                    "severe": is_severe,
                    "method": method_name,
                    "fraction_reached": fraction_reached,
                }
            )
    trials = pd.DataFrame(rows)
    yield trials.pivot_table("fraction_reached", index=["severe", "noise"], columns=["dim", "method"])
    yield trials.pivot_table("fraction_reached", index="dim", columns="method")
