"""The tables that the check times. On a CPU, they shrink to a rehearsal."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from experiments.benchmark import report
from experiments.benchmark.suites import cases
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Row, Table
from experiments.benchmark.workloads import (
    CurveFitWorkload,
    PolicySearchWorkload,
    PSOWorkload,
    RolloutWorkload,
)
from experiments.policy_search import throughput

_MAX_SEARCH_SECONDS = 1.0  # bounds the duration of a row, however slow torchswarm's search is
_REHEARSAL_STEPS = 20_000

# The searches, as (environment, hidden sizes, budget in steps), with the most informative first.
_NARROW_SEARCHES = (
    ("Pendulum-v1", (8,), 10**10),
    ("Pendulum-v1", (8,), 2 * 10**6),
    ("lander", (8,), 10**9),
)
_WIDE_SEARCHES = (
    ("reacher", (64, 64), 2 * 10**8),
    ("Pendulum-v1", (128, 128), 5 * 10**7),
    ("Pendulum-v1", (32, 32), 5 * 10**8),
    ("reacher", (64, 64), 10**6),
    ("Pendulum-v1", (256, 256), 10**7),
)


class Benchmark(NamedTuple):
    table: Table
    format_table: Callable[[Table, Sequence[Row]], str] = report.format_markdown


def build_benchmarks(device: str) -> dict[str, Benchmark]:
    """Return the benchmark of each timed stage, by the stage's name."""
    return {
        "searches": _build_search_benchmark("Whole policy searches", _NARROW_SEARCHES, device),
        "rollouts": _build_rollout_benchmark(device),
        "wide_searches": _build_search_benchmark("Whole searches, wide networks", _WIDE_SEARCHES, device),
        "pso": _build_pso_benchmark(device),
        "fits": _build_fit_benchmark(device),
    }


def _build_search_benchmark(
    title: str, searches: Sequence[tuple[str, tuple[int, ...], int]], device: str
) -> Benchmark:
    workloads = [
        PolicySearchWorkload(*search, device=device, max_time=_MAX_SEARCH_SECONDS) for search in searches
    ]
    if device == "cpu":
        workloads = [replace(workloads[0], max_steps=_REHEARSAL_STEPS)]
    return Benchmark(throughput.build_rate_table(title, workloads), throughput.format_rate_table)


def _build_rollout_benchmark(device: str) -> Benchmark:
    workload = RolloutWorkload(2**20 if device == "cuda" else 16, device=device)
    peers = {"JAX": Contender("jax_rollout.build_variants", workload)}
    rollout_cases = [cases.build_rollout_case(workload, peers)]
    if device == "cuda":
        rollout_cases.append(cases.build_rollout_case(replace(workload, dtype="float64"), peers={}))
    return Benchmark(Table("Pendulum rollouts", cases.STEP_RATE_UNIT, rollout_cases))


def _build_pso_benchmark(device: str) -> Benchmark:
    if device == "cuda":
        pso_cases = []
        for shape in (cases.LARGE_SHAPE, cases.SMALL_SHAPE, cases.BATCHED_SHAPE):
            workload = PSOWorkload(*shape, device=device)
            peers = {"JAX": Contender("jax_pso.build_variants", workload)}
            pso_cases.append(cases.build_pso_case(workload, peers))
    else:  # on a CPU, the unrolled variants of the JAX peer take minutes
        pso_cases = [cases.build_pso_case(PSOWorkload(1, 4, 2), peers={})]
    note = "Runs × particles × dimensions, including setup."
    return Benchmark(Table("Global-best PSO on Rastrigin", cases.ITERATION_TIME_UNIT, pso_cases, note))


def _build_fit_benchmark(device: str) -> Benchmark:
    fit_count = 2**21 if device == "cuda" else 2**10
    fit_cases = [
        Case(
            f"{fit_count:,} fits, {dtype}",
            {
                TORCHSWARM: Contender(
                    "curve_fits.build_variants", CurveFitWorkload("spot", fit_count, dtype, device)
                )
            },
            lambda seconds: fit_count / seconds / 1e6,
        )
        for dtype in cases.DTYPES
    ]
    note = "One start for each fit, including the standard errors."
    return Benchmark(Table("Local 5 × 5 Gaussian fits", "million fits/s", fit_cases, note, summary=None))
