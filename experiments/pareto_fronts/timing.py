"""Times an iteration on DTLZ2 beside pymoo and EvoX, each of which evaluates its own implementation."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

import torchswarm as ts
from experiments.pareto_fronts.tables import format_header, format_row

OBJECTIVE_COUNT = 3
DIM = 12
PARTICLE_COUNTS = (100, 10_000)

# Each figure is the mean over at least this many evaluations, after at most as many for warming up.
_TIMED_EVALUATIONS = 5_000
_MAX_RVEA_PARTICLES = 1_000  # with 10,000, one iteration takes about a minute
_COMPILING_ITERATIONS = 3  # torchswarm has compiled all its kernels after these

Iterate = Callable[[int], object]  # runs a number of iterations


def evaluate_dtlz2(points: Tensor) -> Tensor:
    radius = 1 + ((points[:, OBJECTIVE_COUNT - 1 :] - 0.5) ** 2).sum(-1)
    first, second = (points[:, index] * (math.pi / 2) for index in range(2))
    directions = [first.cos() * second.cos(), first.cos() * second.sin(), first.sin()]
    return radius[:, None] * torch.stack(directions, -1)


def start_torchswarm(particles: int, *, is_fused: bool) -> Iterate:
    swarm = ts.Swarm([(0, 1)] * DIM, objectives=OBJECTIVE_COUNT, particles=particles, iterations=1000)
    iterate = functools.partial(swarm.run, ts.fuse(evaluate_dtlz2) if is_fused else evaluate_dtlz2)
    iterate(_COMPILING_ITERATIONS)
    return iterate


def start_pymoo(particles: int) -> Iterate:
    """NSGA-II is pymoo's fastest algorithm here. Its test for duplicates, which is quadratic, is off."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.problems import get_problem

    problem = get_problem("dtlz2", n_var=DIM, n_obj=OBJECTIVE_COUNT)
    algorithm = NSGA2(particles, eliminate_duplicates=False)
    algorithm.setup(problem, termination=("n_gen", 10**6), seed=0)
    algorithm.next()  # evaluates the initial population
    return functools.partial(_repeat_call, algorithm.next)


def start_evox(particles: int, *, name: str, is_compiled: bool) -> Iterate:
    from evox import algorithms
    from evox.core import compile as compile_step
    from evox.problems.numerical import DTLZ2
    from evox.workflows import StdWorkflow

    algorithm = getattr(algorithms, name)(
        pop_size=particles, n_objs=OBJECTIVE_COUNT, lb=torch.zeros(DIM), ub=torch.ones(DIM)
    )
    workflow = StdWorkflow(algorithm, DTLZ2(DIM, OBJECTIVE_COUNT))
    workflow.init_step()
    return functools.partial(_repeat_call, compile_step(workflow.step) if is_compiled else workflow.step)


def measure_iteration(start: Callable[[int], Iterate], particles: int) -> float:
    """Returns the seconds of an iteration."""
    iterate = start(particles)
    if particles <= _TIMED_EVALUATIONS:
        iterate(_TIMED_EVALUATIONS // particles)
    iteration_count = math.ceil(_TIMED_EVALUATIONS / particles)
    start_time = time.perf_counter()
    iterate(iteration_count)
    return (time.perf_counter() - start_time) / iteration_count


def print_table(compiles_evox: bool) -> None:
    contenders: dict[str, Callable[[int], Iterate]] = {
        "torchswarm": functools.partial(start_torchswarm, is_fused=False),
        "torchswarm, fused": functools.partial(start_torchswarm, is_fused=True),
        "pymoo NSGA-II": start_pymoo,
        "EvoX NSGA-II": functools.partial(start_evox, name="NSGA2", is_compiled=False),
        "EvoX RVEA": functools.partial(start_evox, name="RVEA", is_compiled=False),
    }
    if compiles_evox:
        contenders["EvoX RVEA, compiled"] = functools.partial(start_evox, name="RVEA", is_compiled=True)
    print(format_header(["ms per iteration", *(f"{count:,} particles" for count in PARTICLE_COUNTS)]))
    for name, start in contenders.items():
        cells = [name]
        for particles in PARTICLE_COUNTS:
            is_skipped = "RVEA" in name and particles > _MAX_RVEA_PARTICLES
            cells.append("not run" if is_skipped else f"{1000 * measure_iteration(start, particles):,.2f}")
        print(format_row(cells), flush=True)


def _repeat_call(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()
