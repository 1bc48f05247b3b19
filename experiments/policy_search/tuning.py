"""Tunes the JAX search's settings for the shortest time to a case's target return."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import torchswarm as ts
from experiments.benchmark.contenders import jax_search, torchswarm_search
from experiments.benchmark.contenders.variants import VariantOptions
from experiments.benchmark.workloads import PolicySearchWorkload, StrategySettings
from experiments.policy_search.cases import SearchCase
from experiments.policy_search.learning import BudgetResult, generate_budgets, measure_budget

_SCREENING_SEEDS = (1000,)
_VALIDATION_SEEDS = (1001, 1002, 1003, 1004, 1005)
_FINALIST_COUNT = 2  # the screened candidates that are validated
_MUTATION_DEVIATION = 0.5  # of the logarithm of each setting
# The ranges of the log-uniform distributions from which candidates are drawn.
_RANGES = {"sigma": (0.03, 4.0), "learning_rate": (0.05, 4.0), "initial_scale": (0.1, 3.0)}


class _Trial(NamedTuple):
    settings: StrategySettings
    result: BudgetResult


def tune_case(
    case: SearchCase, device: str, populations: list[int], candidate_count: int, max_seconds: float
) -> StrategySettings:
    """Return the settings that reach the target soonest, or else those with the best final return."""
    workload = case.build_workload(device)
    task = torchswarm_search.create_task(workload)
    rng = random.Random(0)
    trials: list[_Trial] = []

    def get_sort_key(trial: _Trial) -> tuple[bool, float]:
        has_failed = trial.result.median_score < case.target
        return has_failed, -trial.result.median_score if has_failed else trial.result.seconds

    for population in populations:
        stored_settings = case.strategy._replace(population=population)
        workload = replace(workload, strategy=stored_settings)
        options = jax_search.select_fastest_options(workload)
        for budget in generate_budgets():
            workload = replace(workload, max_steps=budget)
            trial = _tune_budget(workload, stored_settings, options, task, candidate_count, rng)
            trials.append(trial)
            workload = replace(workload, strategy=trial.settings)
            if trial.result.median_score >= case.target:
                max_seconds = min(max_seconds, trial.result.seconds)  # other populations must be faster
            if trial.result.seconds >= max_seconds:
                break
    return min(trials, key=get_sort_key).settings


def _tune_budget(
    workload: PolicySearchWorkload,
    stored_settings: StrategySettings,
    options: VariantOptions,
    task: ts.PolicyTask,
    candidate_count: int,
    rng: random.Random,
) -> _Trial:
    """Screen new settings on one seed, and validate the best ones on several.

    `workload.strategy`, the best for the previous budget, and `stored_settings` are always validated.
    """

    def run_trial(settings: StrategySettings, seeds: tuple[int, ...]) -> _Trial:
        search = jax_search.prepare_search(replace(workload, strategy=settings), **options)
        return _Trial(settings, measure_budget(search, task, seeds))

    candidates = [
        _draw_settings(workload.strategy, rng, is_mutation=index % 2 == 0) for index in range(candidate_count)
    ]
    screened = [run_trial(settings, _SCREENING_SEEDS) for settings in candidates]
    screened.sort(key=lambda trial: trial.result.median_score, reverse=True)
    finalists = [
        workload.strategy,
        stored_settings,
        *(trial.settings for trial in screened[:_FINALIST_COUNT]),
    ]
    validated = [run_trial(settings, _VALIDATION_SEEDS) for settings in dict.fromkeys(finalists)]
    return max(validated, key=lambda trial: trial.result.median_score)


def _draw_settings(best: StrategySettings, rng: random.Random, is_mutation: bool) -> StrategySettings:
    """Draw each value near that of `best` if `is_mutation`, and otherwise from its whole range."""
    values = {}
    for name, (low, high) in _RANGES.items():
        if is_mutation:
            logarithm = rng.gauss(math.log(getattr(best, name)), _MUTATION_DEVIATION)
        else:
            logarithm = rng.uniform(math.log(low), math.log(high))
        values[name] = float(f"{math.exp(logarithm):.2g}")
    return StrategySettings(best.population, **values, uses_ranks=rng.random() < 0.5)
