"""Measures one contender: the shortest call of its fastest variant."""

import gc
import math
import time
from dataclasses import dataclass
from functools import cache

import torch

from experiments.benchmark.contenders.variants import ElapsedTime, TimedCall, load_entry_point
from experiments.benchmark.workloads import Workload

# The following values were chosen empirically.
MIN_CALL_COUNT = 3  # calls of each variant
MIN_SECONDS = 0.15  # total duration of each variant's calls
MAX_SECONDS = 3.0  # total duration that overrides MIN_CALL_COUNT, as a long call averages out its own noise
SLOW_VARIANT_RATIO = 3.0  # a variant this many times slower than the best so far ignores MIN_CALL_COUNT
COOLDOWN_SECONDS = 0.1  # delay before timing, while the previous contender's thread pool still spin-waits

_MAX_ERROR_LENGTH = 200  # characters of an exception's message that are reported


@dataclass(frozen=True)
class Timing:
    """The result of measuring a contender."""

    seconds: float | None = None  # None if no variant ran
    variant: str = ""  # the name of the fastest variant
    call_count: int = 0  # of the fastest variant
    errors: tuple[str, ...] = ()  # one message per failure
    is_installed: bool = True


@cache
def measure_contender(entry_point: str, workload: Workload) -> Timing:
    """Time every variant that `entry_point` builds for `workload`, and return the fastest.

    Exceptions are recorded in the result. The result is cached, so rows with the same contender share
    one measurement.
    """
    try:
        variants = load_entry_point(entry_point)(workload)
    except ModuleNotFoundError as error:
        return Timing(errors=(_format_error(error),), is_installed=False)
    except Exception as error:
        return Timing(errors=(_format_error(error),))

    gc.collect()
    time.sleep(COOLDOWN_SECONDS)
    best_seconds = math.inf
    best_variant = ""
    best_call_count = 0
    errors = []
    for variant, prepare_call in variants.items():
        try:
            durations = _time_repeated_calls(prepare_call(), workload.device, best_seconds)
        except Exception as error:
            prefix = f"{variant}: " if variant else ""
            errors.append(prefix + _format_error(error))
            continue
        if min(durations) < best_seconds:
            best_seconds = min(durations)
            best_variant = variant
            best_call_count = len(durations)

    if workload.device == "cuda":
        torch.cuda.empty_cache()  # JAX cannot use the memory that torch's allocator has reserved
    if best_call_count == 0:
        return Timing(errors=tuple(errors))
    return Timing(best_seconds, best_variant, best_call_count, tuple(errors))


def _time_repeated_calls(call: TimedCall, device: str, best_seconds: float) -> list[float]:
    """Return the durations of repeated calls. `best_seconds` is the time of the fastest variant so far."""
    durations: list[float] = []
    start_time = time.perf_counter()
    while True:
        durations.append(time_call(call, device))
        total_seconds = time.perf_counter() - start_time
        if total_seconds >= MAX_SECONDS:
            return durations
        is_slow_variant = min(durations) > SLOW_VARIANT_RATIO * best_seconds
        has_enough_calls = len(durations) >= MIN_CALL_COUNT or is_slow_variant
        if has_enough_calls and total_seconds >= MIN_SECONDS:
            return durations


def time_call(call: TimedCall, device: str) -> float:
    _synchronize_device(device)
    start_time = time.perf_counter()
    result = call()
    _synchronize_device(device)
    if isinstance(result, ElapsedTime):
        return result.seconds
    return time.perf_counter() - start_time


def _synchronize_device(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _format_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_ERROR_LENGTH]}"
