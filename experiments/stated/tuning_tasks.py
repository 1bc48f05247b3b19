"""Synthetic hyperparameter tuning tasks with real, integer and categorical variables.

The constants in the regret functions only define each task's landscape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import torchswarm as ts

Variable = ts.Real | ts.Integer | ts.Choice
Hyperparameters = dict[str, Any]


class TuningTask(NamedTuple):
    space: dict[str, Variable]
    compute_regret: Callable[[Hyperparameters], float]  # has the minimum 0


def _compute_network_regret(params: Hyperparameters) -> float:
    """Imitate neural network training, where the best learning rate depends on the optimizer."""
    log_rate = math.log10(params["rate"])
    best_log_rate = {"sgd": -1.3, "adam": -3.1, "lion": -4.2}[params["method"]]
    rate_penalty = 0.4 * (log_rate - best_log_rate) ** 2
    divergence_penalty = 3.0 if log_rate > best_log_rate + 1.5 else 0.0
    capacity = math.log2(params["width"]) + 0.5 * params["depth"]
    size_penalty = 0.1 * (capacity - 9) ** 2 + 0.03 * (params["depth"] - 4) ** 2
    optimizer_penalty = {"sgd": 0.4, "adam": 0, "lion": 0.15}[params["method"]]
    activation_penalty = {"relu": 0.1, "tanh": 0.5, "gelu": 0}[params["unit"]]
    categorical_penalty = optimizer_penalty + activation_penalty
    dropout_penalty = 2 * (params["dropout"] - 0.2) ** 2
    return rate_penalty + divergence_penalty + size_penalty + categorical_penalty + dropout_penalty


def _compute_boosting_regret(params: Hyperparameters) -> float:
    """Imitate gradient boosting, where the learning rate trades off against the number of trees."""
    rate = params["rate"]
    rate_error = math.log10(rate * params["trees"] / 20) ** 2 + 0.05 * math.log10(rate / 0.05) ** 2
    rate_penalty = 1 - math.exp(-rate_error)
    tree_penalty = 0.02 * abs(params["depth"] - 6) + 0.03 * max(0, math.log10(params["penalty"])) ** 2
    subsample_penalty = (params["rows"] - 0.8) ** 2
    booster_penalty = 0.1 if params["kind"] == "linear" else 0.0
    return rate_penalty + tree_penalty + subsample_penalty + booster_penalty


def _compute_kernel_regret(params: Hyperparameters) -> float:
    """Imitate a support vector machine, whose accuracy has a ridge along constant C * gamma."""
    peak_accuracy = {"rbf": 1.0, "poly": 0.85, "sigmoid": 0.6, "linear": 0.7}[params["kernel"]]
    if params["kernel"] == "linear":
        return 1 - peak_accuracy * 0.9
    log_product = math.log10(params["C"] * params["gamma"])
    log_gamma = math.log10(params["gamma"])
    return 1 - peak_accuracy * math.exp(-((log_product + 1) ** 2) / 4 - (log_gamma + 3) ** 2 / 12)


def _compute_branin_regret(params: Hyperparameters) -> float:
    """Branin's function, with a categorical variable that shifts y and adds a penalty."""
    x = params["x"]
    y = params["y"] + {"a": 2, "b": 0, "c": -3, "d": 1}[params["shift"]]
    value = (y - 5.1 / (4 * math.pi**2) * x * x + 5 / math.pi * x - 6) ** 2
    value += 10 * (1 - 1 / (8 * math.pi)) * (math.cos(x) + 1)
    return value + {"a": 1.5, "b": 4, "c": 0, "d": 0.7}[params["shift"]]


def _compute_ackley_regret(params: Hyperparameters) -> float:
    """Ackley's function of three real and two integer variables."""
    real_offsets = [params["a"] - 1.3, params["b"] + 2.1, params["c"] - 0.4]
    integer_offsets = [(params["i"] - 7) / 2, (params["j"] - 13) / 2]
    x = np.array(real_offsets + integer_offsets)
    root_mean_square = np.sqrt(np.mean(x**2))
    mean_cosine = np.cos(math.tau * x).mean()
    return float(20 + math.e - 20 * np.exp(-0.2 * root_mean_square) - np.exp(mean_cosine))


_RECIPE_STEP_COUNT = 5
_RECIPE_CHOICES = list("abcdefgh")
# [steps, choices]: each row is a permutation of evenly spaced costs from 0 to 1.
_RECIPE_COSTS = np.random.default_rng(0).permuted(
    np.tile(np.linspace(0, 1, len(_RECIPE_CHOICES)), (_RECIPE_STEP_COUNT, 1)), axis=1
)


def _compute_recipe_regret(params: Hyperparameters) -> float:
    """A purely categorical function, in which two pairs of variables interact."""
    costs = [_RECIPE_COSTS[i, _RECIPE_CHOICES.index(params[f"step{i}"])] for i in range(_RECIPE_STEP_COUNT)]
    return float(sum(costs) + costs[0] * costs[1] + abs(costs[2] - costs[3]))


def _compute_low_effective_dimension_regret(params: Hyperparameters) -> float:
    """A function of 11 variables, of which 8 have little effect."""
    major_penalty = 4 * abs(params["x0"] - 0.27) + 9 * (params["x1"] - 0.81) ** 2
    minor_penalty = 0.02 * sum((params[f"x{i}"] - 0.1 * i) ** 2 for i in range(2, 10))
    mode_penalty = 0.0 if params["mode"] == "fast" else 0.3
    return major_penalty + minor_penalty + mode_penalty


def _compute_rosenbrock_regret(params: Hyperparameters) -> float:
    """log(1 + Rosenbrock's function), of two real, one integer and one log-scaled variable."""
    x = [params["u"], params["v"], params["k"] / 4, math.log10(params["s"])]
    return math.log1p(sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2 for i in range(3)))


TASKS = {
    "network": TuningTask(
        {
            "rate": ts.Real(1e-6, 1, log=True),
            "method": ts.Choice(["sgd", "adam", "lion"]),
            "width": ts.Integer(8, 1024, log=True),
            "depth": ts.Integer(1, 8),
            "unit": ts.Choice(["relu", "tanh", "gelu"]),
            "dropout": ts.Real(0, 0.8),
        },
        _compute_network_regret,
    ),
    "boosting": TuningTask(
        {
            "rate": ts.Real(1e-3, 1, log=True),
            "trees": ts.Integer(10, 2000, log=True),
            "depth": ts.Integer(1, 15),
            "penalty": ts.Real(1e-4, 1e3, log=True),
            "rows": ts.Real(0.2, 1),
            "kind": ts.Choice(["tree", "linear"]),
        },
        _compute_boosting_regret,
    ),
    "kernel": TuningTask(
        {
            "C": ts.Real(1e-3, 1e5, log=True),
            "gamma": ts.Real(1e-7, 10, log=True),
            "kernel": ts.Choice(["linear", "rbf", "sigmoid", "poly"]),
        },
        _compute_kernel_regret,
    ),
    "branin": TuningTask(
        {"x": ts.Real(-5, 10), "y": ts.Real(0, 15), "shift": ts.Choice(list("abcd"))},
        _compute_branin_regret,
    ),
    "ackley": TuningTask(
        {
            "a": ts.Real(-5, 5),
            "b": ts.Real(-5, 5),
            "c": ts.Real(-5, 5),
            "i": ts.Integer(0, 20),
            "j": ts.Integer(0, 20),
        },
        _compute_ackley_regret,
    ),
    "recipe": TuningTask(
        {f"step{i}": ts.Choice(_RECIPE_CHOICES) for i in range(_RECIPE_STEP_COUNT)},
        _compute_recipe_regret,
    ),
    "few_matter": TuningTask(
        {
            **{f"x{i}": ts.Real(0, 1) for i in range(10)},
            "mode": ts.Choice(["safe", "fast", "lean"]),
        },
        _compute_low_effective_dimension_regret,
    ),
    "valley": TuningTask(
        {"u": ts.Real(-2, 2), "v": ts.Real(-2, 2), "k": ts.Integer(-8, 8), "s": ts.Real(1e-2, 1e2, log=True)},
        _compute_rosenbrock_regret,
    ),
}
