"""Compares torchswarm with Optuna's TPE and SciPy's differential evolution on small tuning budgets."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd

import torchswarm as ts
from experiments.stated.tuning_tasks import TASKS, TuningTask, Variable

DEFAULT_TRIAL_COUNT = 10
EVALUATION_BUDGETS = (50, 100, 300)
_MIN_REGRET = 1e-3  # smaller regrets are rounded up to this, as they have no practical value in tuning
_DE_MEMBERS_PER_VARIABLE = 3  # with SciPy's default of 15, the budgets would allow only a few generations

Method = Callable[[TuningTask, int], list[float]]  # maps a task and a seed to the regret at each budget


def _run_torchswarm(task: TuningTask, seed: int) -> list[float]:
    """torchswarm adapts its search to the budget, so each budget needs its own run. The peers' do not."""
    results = [
        ts.minimize(task.compute_regret, task.space, vectorized=False, max_evaluations=budget, seed=seed)
        for budget in EVALUATION_BUDGETS
    ]
    return [float(result.fun) for result in results]


def _run_optuna_tpe(task: TuningTask, seed: int) -> list[float]:
    import optuna

    def suggest_value(trial: optuna.Trial, name: str, variable: Variable) -> object:
        if isinstance(variable, ts.Choice):
            return trial.suggest_categorical(name, variable.values)
        if isinstance(variable, ts.Integer):
            return trial.suggest_int(name, variable.low, variable.high, log=variable.log)
        return trial.suggest_float(name, variable.low, variable.high, log=variable.log)

    def evaluate_trial(trial: optuna.Trial) -> float:
        params = {name: suggest_value(trial, name, variable) for name, variable in task.space.items()}
        return task.compute_regret(params)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(evaluate_trial, n_trials=EVALUATION_BUDGETS[-1])
    return _get_best_per_budget([trial.values[0] for trial in study.trials])


def _run_scipy_de(task: TuningTask, seed: int) -> list[float]:
    from scipy.optimize import differential_evolution

    regrets: list[float] = []

    def evaluate_point(unit_point: np.ndarray) -> float:
        params = {
            name: _decode_coordinate(variable, coordinate)
            for (name, variable), coordinate in zip(task.space.items(), unit_point, strict=True)
        }
        regret = task.compute_regret(params)
        regrets.append(regret)
        return regret

    dimension = len(task.space)
    differential_evolution(
        evaluate_point,
        [(0, 1)] * dimension,
        popsize=_DE_MEMBERS_PER_VARIABLE,
        maxiter=EVALUATION_BUDGETS[-1] // (_DE_MEMBERS_PER_VARIABLE * dimension),
        tol=0,
        polish=False,
        seed=seed,
    )
    return _get_best_per_budget(regrets)


def _decode_coordinate(variable: Variable, coordinate: float) -> object:
    """Map `coordinate` in [0, 1] to a value of `variable`."""
    if isinstance(variable, ts.Choice):
        choice_count = len(variable.values)
        return variable.values[min(int(coordinate * choice_count), choice_count - 1)]
    if variable.log:
        value = variable.low * (variable.high / variable.low) ** coordinate
    else:
        value = variable.low + coordinate * (variable.high - variable.low)
    return round(value) if isinstance(variable, ts.Integer) else value


def _get_best_per_budget(regrets: list[float]) -> list[float]:
    """Return the lowest regret within each budget, from one run's `regrets` in evaluation order."""
    return [min(regrets[:budget]) for budget in EVALUATION_BUDGETS]


METHODS: dict[str, Method] = {
    "torchswarm": _run_torchswarm,
    "tpe": _run_optuna_tpe,
    "scipy_de": _run_scipy_de,
}


def _compute_geometric_mean(values: pd.Series) -> float:
    return np.exp(np.log(values).mean())


def generate_tables(methods: Mapping[str, Method], trial_count: int) -> Iterator[pd.DataFrame]:
    """Yield the median regret per task, then the geometric mean of the regret over all tasks."""
    rows = [
        {"task": task_name, "method": method_name, "evaluations": budget, "regret": max(regret, _MIN_REGRET)}
        for task_name, task in TASKS.items()
        for method_name, method in methods.items()
        for seed in range(trial_count)
        for budget, regret in zip(EVALUATION_BUDGETS, method(task, seed), strict=True)
    ]
    trials = pd.DataFrame(rows)
    medians = trials.pivot_table(
        "regret", index="task", columns=["evaluations", "method"], aggfunc="median", sort=False
    )
    yield medians.sort_index(axis=1)
    yield trials.pivot_table("regret", index="evaluations", columns="method", aggfunc=_compute_geometric_mean)
