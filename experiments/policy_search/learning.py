"""The return of each method's final policy against the time of the search, over a sequence of budgets."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import torchswarm as ts
from experiments.benchmark import report
from experiments.benchmark.contenders import jax_search, torchswarm_search
from experiments.benchmark.contenders.variants import SearchResult
from experiments.benchmark.tables import TORCHSWARM
from experiments.benchmark.workloads import PolicySearchWorkload
from experiments.policy_search.cases import SearchCase
from experiments.policy_search.throughput import FLOAT32, PEER, format_label

_MIN_BUDGET = 1250  # steps
_MAX_BUDGET = 10**8  # steps
_BUDGET_FACTOR = 2**0.5

# Takes a workload and returns a compiled search, which takes a seed.
SearchFactory = Callable[[PolicySearchWorkload], Callable[[int], SearchResult]]


class BudgetResult(NamedTuple):
    """The searches of one method with one budget."""

    seconds: float  # the median
    step_count: float  # the median
    scores: list[float]  # for each seed, the final policy's mean return over the task's 100 test episodes

    @property
    def median_score(self) -> float:
        return statistics.median(self.scores)


Curves = dict[str, list[BudgetResult]]  # by method, in the order of increasing budgets


def generate_budgets() -> Iterator[int]:
    budget = float(_MIN_BUDGET)
    while budget <= _MAX_BUDGET:
        yield round(budget)
        budget *= _BUDGET_FACTOR


def measure_budget(
    search: Callable[[int], SearchResult], task: ts.PolicyTask, seeds: Sequence[int]
) -> BudgetResult:
    """Time `search` for each seed. Every method's policy is scored by torchswarm, on the same episodes."""
    durations = []
    results = []
    for seed in seeds:
        start_time = time.perf_counter()
        results.append(search(seed))
        durations.append(time.perf_counter() - start_time)
    weights = torch.stack([torch.as_tensor(result.weights).cpu().double() for result in results])
    scores = task.score(weights).nan_to_num(-torch.inf).tolist()
    step_count = statistics.median(result.step_count for result in results)
    return BudgetResult(statistics.median(durations), step_count, scores)


def measure_curves(case: SearchCase, device: str, seed_count: int, max_seconds: float) -> Curves:
    """Measure each method with growing budgets, until its median policy reaches the target."""
    workload = case.build_workload(device)
    task = torchswarm_search.create_task(workload)

    def prepare_torchswarm(dtype: str, workload: PolicySearchWorkload) -> Callable[[int], SearchResult]:
        search = partial(torchswarm_search.run_search, task, replace(workload, dtype=dtype))
        search(0)  # another budget may give another population, which needs other kernels
        return search

    factories: dict[str, SearchFactory] = {
        TORCHSWARM: partial(prepare_torchswarm, "float64"),
        FLOAT32: partial(prepare_torchswarm, "float32"),
        PEER: partial(jax_search.prepare_search, **jax_search.select_fastest_options(workload)),
    }

    curves: Curves = {}
    for method, prepare_search in factories.items():
        curves[method] = []
        for budget in generate_budgets():
            search = prepare_search(replace(workload, max_steps=budget))
            result = measure_budget(search, task, range(seed_count))
            curves[method].append(result)
            if result.median_score >= case.target or result.seconds >= max_seconds:
                break
    return curves


def format_target_table(curves_by_case: dict[SearchCase, Curves]) -> str:
    """Return the Markdown table of each method's smallest sufficient budget."""
    methods = list(next(iter(curves_by_case.values())))
    header = ["case", "target"]
    for method in methods:
        header += [f"{method}: ms", "k steps", "seeds"]
    grid = [[*header, "speed-up"]]
    for case, curves in curves_by_case.items():
        cells = [format_label(case.build_workload("cpu")), f"{case.target:g}"]
        for method in methods:
            cells += _format_result(curves[method][-1], case.target)
        grid.append([*cells, _format_speedup(curves[TORCHSWARM][-1], curves[PEER][-1], case.target)])
    note = (
        "The median warm time and steps with the smallest budget at which the median final policy reaches "
        'the target on 100 unseen episodes, and the seeds that reach it. Budgets grow by √2. ">" marks the '
        "largest budget tried, where none was sufficient. JAX is tuned for each case, and torchswarm is not."
    )
    return f"### Time to a target return\n\n{note}\n\n{report.format_grid(grid)}"


def _format_result(result: BudgetResult, target: float) -> list[str]:
    prefix = "" if result.median_score >= target else "> "
    success_count = sum(score >= target for score in result.scores)
    return [
        prefix + report.format_number(result.seconds * 1e3),
        prefix + report.format_number(result.step_count / 1e3),
        f"{success_count}/{len(result.scores)}",
    ]


def _format_speedup(result: BudgetResult, peer_result: BudgetResult, target: float) -> str:
    """Return the peer's time divided by torchswarm's, which is only a bound if one of them failed."""
    speedup = report.format_number(peer_result.seconds / result.seconds, suffix="×")
    has_peer_succeeded = peer_result.median_score >= target
    if result.median_score >= target:
        return speedup if has_peer_succeeded else f"> {speedup}"
    return f"< {speedup}" if has_peer_succeeded else report.format_number(None)
