"""The interface between contenders and the timing code.

1. An entry point takes a workload and returns `Variants`: alternative implementations by name, the simplest
   first.
2. Calling a variant compiles it, warms it up, and returns a `TimedCall`.
3. The `TimedCall` does the measured work. It usually returns each policy's fitness or each run's best cost.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from experiments.benchmark.workloads import Workload

TimedCall = Callable[[], object]
Variants = dict[str, Callable[[], TimedCall]]
VariantOptions = dict[str, str | int | bool]  # the keyword arguments that distinguish a variant


class ElapsedTime(NamedTuple):
    """The result of a `TimedCall` that measures its own duration."""

    seconds: float


def load_entry_point(entry_point: str) -> Callable[[Workload], Variants]:
    """Import and return the function that `entry_point` names, as "module.function" in this package."""
    module_name, function_name = entry_point.split(".")
    return getattr(import_module(f"{__package__}.{module_name}"), function_name)


def warm_up_call(call: TimedCall) -> TimedCall:
    """Run `call` once, and return it."""
    call()
    return call


def build_single_variant(call: TimedCall, *, warm_up: bool = True) -> Variants:
    """Return `call` as the only variant, which has an empty name."""
    if warm_up:
        return {"": lambda: warm_up_call(call)}
    return {"": lambda: call}


def build_named_variants(
    prepare_call: Callable[..., TimedCall], workload: Workload, option_sets: Iterable[Mapping[str, object]]
) -> Variants:
    """Return one variant `prepare_call(workload, **options)` per option set, named "key=value ..."."""
    variants: Variants = {}
    for options in option_sets:
        name = " ".join(f"{key}={value}" for key, value in options.items())
        variants[name] = partial(prepare_call, workload, **options)
    return variants


class SearchResult(NamedTuple):
    """The result of a policy search."""

    weights: Any  # an array of the final policy's weights, as `ts.PolicyTask` orders them
    step_count: int  # the simulated steps, without those of episodes that had already terminated


def build_rate_call(search: Callable[[], SearchResult], max_steps: int) -> TimedCall:
    """Return a call that scales the time of `search` to exactly `max_steps` steps. `search` must block."""

    def time_search() -> ElapsedTime:
        start_time = time.perf_counter()
        step_count = search().step_count
        return ElapsedTime((time.perf_counter() - start_time) * max_steps / step_count)

    return time_search
