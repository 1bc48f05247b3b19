"""The time per fit of each library, and the fraction of its fits that reach the best known minimum."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch

import torchswarm as ts
from experiments.benchmark.report import format_number
from experiments.curve_fits.models import Case

SUCCESS_TOLERANCE = 1e-3  # of the sum of squares, relative to the best known one
_BATCH_SAMPLES = 320_000  # in all fits of a case together
_MIN_FIT_COUNT = 2000
_SLOW_PEER_DIVISOR = 10  # the slow peers get only the first tenth of the fits
_SCIPY_FIT_COUNT = 50
_REFERENCE_STARTS = 64
_REFERENCE_SEED = 1  # other than the default, so that the reference has its own starts
_PEER_START_COUNT = 16
_BLOCK_SAMPLES = (1000, 6400, 25_600)  # the sizes of a JAX block to try, in samples of all fits and starts
_OPTIMISTIX_BLOCK_SAMPLES = 1600  # a block iterates until its slowest fit ends, so it is small
_MAX_ROUNDS = 7
_MAX_SECONDS_PER_CALL = 0.7  # a call is repeated until it has used this much CPU time

FitCall = Callable[[], np.ndarray]  # returns the sums of squares of the first fits


class Measurement(NamedTuple):
    seconds_per_fit: float
    costs: np.ndarray


def measure_calls(calls: Iterable[tuple[str, FitCall]]) -> dict[str, Measurement]:
    """Return the fastest run of each name's variants. The calls are interleaved in rounds."""
    remaining_seconds = dict.fromkeys(calls, _MAX_SECONDS_PER_CALL)
    best: dict[str, Measurement] = {}
    for _ in range(_MAX_ROUNDS):
        for (name, call), budget in remaining_seconds.items():
            if budget > 0:
                start_time = time.process_time()
                costs = call()
                seconds = time.process_time() - start_time
                remaining_seconds[name, call] -= seconds
                if name not in best or seconds / len(costs) < best[name].seconds_per_fit:
                    best[name] = Measurement(seconds / len(costs), costs)
    return best


def fit_with_scipy(case: Case, samples: np.ndarray) -> np.ndarray:
    """Call SciPy's `curve_fit` for each row, from the middle of the bounds."""
    model = partial(case.model, np)
    costs = np.full(len(samples), math.inf)
    for index, row in enumerate(samples):
        with contextlib.suppress(RuntimeError):  # SciPy raises if a fit does not converge
            point, _ = scipy.optimize.curve_fit(
                model, case.xdata, row, np.mean(case.bounds, 1), bounds=np.transpose(case.bounds)
            )
            costs[index] = np.sum((model(case.xdata, *point) - row) ** 2)
    return costs


def compare_libraries(case: Case) -> dict[str, str]:
    """Return the cells of the case's row, by column."""
    from experiments.curve_fits import jax_peers

    fit_count = max(_BATCH_SAMPLES // case.sample_count, _MIN_FIT_COUNT)
    truth, samples = case.generate_data(fit_count, seed=0)
    subset = samples[: fit_count // _SLOW_PEER_DIVISOR]
    model = partial(case.model, torch)
    fit = partial(ts.curve_fit, model, case.xdata, samples, case.bounds)
    reference = fit(starts=_REFERENCE_STARTS, x0=truth, seed=_REFERENCE_SEED)
    fit()  # compiles the stopping rule, and the swarm if a fit needs it

    def compile_peer_variants(name: str, start_count: int, rows: np.ndarray) -> list[tuple[str, FitCall]]:
        variants = []
        for block_size in sorted({math.ceil(size / case.sample_count) for size in _BLOCK_SAMPLES}):
            peer = jax_peers.build_levenberg_marquardt(case, start_count, block_size)
            variants.append((name, jax_peers.compile_fits(peer, rows, math.ceil(block_size / start_count))))
        return variants

    calls: list[tuple[str, FitCall]] = [("torchswarm", lambda: fit().fun.numpy())]
    calls += compile_peer_variants("JAX, 16 starts", _PEER_START_COUNT, subset)
    calls.append(("`starts=1`", lambda: fit(starts=1).fun.numpy()))
    calls += compile_peer_variants("JAX, 1 start", 1, samples)
    block_size = _OPTIMISTIX_BLOCK_SAMPLES // case.sample_count
    calls.append(("Optimistix", jax_peers.compile_fits(jax_peers.build_optimistix(case), subset, block_size)))
    calls.append(("SciPy", partial(fit_with_scipy, case, samples[:_SCIPY_FIT_COUNT])))
    measurements = measure_calls(calls)

    best_costs = reference.fun.numpy()
    for _, costs in measurements.values():
        best_costs[: len(costs)] = np.fmin(best_costs[: len(costs)], costs)
    cells = {"Model (parameters, samples)": f"{case.title} ({len(case.bounds)}, {case.sample_count:,})"}
    for name, (seconds, costs) in measurements.items():
        success_rate = np.mean(costs <= (1 + SUCCESS_TOLERANCE) * best_costs[: len(costs)])
        cells[name] = f"{format_number(1e6 * seconds)} ({100 * success_rate:.4g}%)"
    speedups = [
        measurements[peer].seconds_per_fit / measurements[own].seconds_per_fit
        for own, peer in (("torchswarm", "JAX, 16 starts"), ("`starts=1`", "JAX, 1 start"))
    ]
    return cells | {"Speed-ups": ", ".join(f"{speedup:.1f}×" for speedup in speedups)}
