"""Compares the Triton kernels on a device with eager torch on the CPU.

Usage: python -m torchswarm.api.cuda_comparison DEVICE [SHARD_INDEX SHARD_COUNT]

After a failure, the last line of output describes it.
"""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchswarm.api.swarm import Swarm
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.controllers.actions import Action, RandomChoice, Timetable
from torchswarm.controllers.learned import load_default_controller
from torchswarm.devices.self_test import MISMATCH_EXIT_CODE
from torchswarm.objectives import functions
from torchswarm.policies.task import PolicyTask
from torchswarm.space.variables import Integer, Real
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.moves import AxisSearch, Covariance, SequentialQuadratic, Surrogate
from torchswarm.swarm.settings import Coefficients

Case = Callable[[str], Tensor]  # from a device to the values that are compared

_ITERATIONS = 66  # enough for both of a large swarm's CUDA graphs to be captured and replayed
_WIDE_ROLLOUT_STEPS = 21  # the same, for the steps of a network that is too large for registers
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-8}


def _evaluate_random_points(
    objective: Callable[[Tensor], Tensor], dim: int, dtype: torch.dtype, device: str
) -> Tensor:
    points = torch.randn(70, dim, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return objective(points.to(device))


def _evaluate_random_policies(simulator: str, dtype: torch.dtype, device: str) -> Tensor:
    task = PolicyTask(simulator, hidden=4, episodes=2, steps=12)  # too short for chaos to amplify rounding
    return _evaluate_random_points(task, task.dim, dtype, device)


def _evaluate_wide_policies(hidden: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    task = PolicyTask("Pendulum-v1", hidden, episodes=2, steps=_WIDE_ROLLOUT_STEPS)
    # Larger weights would amplify the rounding errors.
    return _evaluate_random_points(
        lambda weights: task(weights / max(hidden) ** 0.5), task.dim, dtype, device
    )


def _run_swarm(particles: int, dim: int, topology: str | Controller, low: float, device: str) -> Tensor:
    """The objective is a maximum, which is exact, so both backends rank the particles identically."""
    bounds = [(low, 5)] * dim
    swarm = Swarm(
        bounds, particles=particles, runs=2, iterations=_ITERATIONS, topology=topology, device=device
    )
    swarm.run(functions.schwefel_2_21)
    return swarm.ask()


def _run_policy_search(device: str) -> Tensor:
    """Has enough iterations for a CUDA graph to be captured, and few enough for rounding to stay small."""
    task = PolicyTask("Pendulum-v1", hidden=4, steps=5)
    swarm = Swarm(task, max_steps=400, particles=6, runs=2, device=device)
    swarm.run(task, 13)
    return swarm.best_points.float()


def _run_every_move(device: str) -> Tensor:
    """Runs only a few iterations, as these moves amplify rounding errors."""
    controller = RandomChoice(load_default_controller().actions, every=3)
    swarm = Swarm([(-3, 5)] * 5, particles=6, runs=16, topology=controller, device=device)
    swarm.run(functions.schwefel_2_21, 6)
    return swarm.ask().float()


def _build_small_case(
    bounds: Any, iterations: int, equalities: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> Case:
    def run_case(device: str) -> Tensor:
        swarm = Swarm(bounds, particles=4, runs=2, device=device, **options)
        swarm.run(functions.schwefel_2_21, iterations, equalities=equalities)
        return swarm.ask().float()

    return run_case


def build_special_cases() -> dict[str, Case]:
    """Cases for the steps that only some problems need."""
    box = [(-3, 5)] * 2
    return {
        "open bounds": _build_small_case([(0, math.inf)] * 2, 2, x0=[1, 1e4], topology="global"),
        "noise": _build_small_case(box, 3, noisy=True, move=Covariance()),
        "a grid": _build_small_case([Integer(0, 5)] * 2, 1, move=AxisSearch()),
        "a model": _build_small_case([Integer(1, 40, log=True), Real(-1, 3)], 2, move=Surrogate()),
        "an equality": _build_small_case(box, 2, lambda x: x.prod(-1) - 1, move=SequentialQuadratic()),
    }


def build_cases() -> dict[str, Case]:
    extended = Coefficients(differential=0.4, share=0.6, particle_draws=1.0, recall=1.0, reseed=9.0)
    actions = [Action("dynamic", Coefficients()), Action("local", extended), Action("global", extended)]
    timetable = Timetable(actions, every=math.ceil(_ITERATIONS / len(actions)))
    return {
        "a formula": partial(_evaluate_random_points, functions.rastrigin.shifted(12), 12, torch.float32),
        "a rotated formula": partial(_evaluate_random_points, functions.ackley.rotated(7), 7, torch.float64),
        "a rollout": partial(_evaluate_random_policies, "pendulum_swingup", torch.float32),
        "a rollout that ends early": partial(_evaluate_random_policies, "CartPole-v1", torch.float64),
        "a wide rollout": partial(_evaluate_wide_policies, (64, 50), torch.float32),
        "a very wide rollout": partial(_evaluate_wide_policies, (140, 130), torch.float64),
        "a policy search": _run_policy_search,
        "a small swarm": partial(_run_swarm, 70, 7, timetable, -3),
        "a large swarm": partial(_run_swarm, 631, 7, timetable, -3),
        "a large swarm with the global topology": partial(_run_swarm, 141, 30, "global", -3),
        "a swarm at a bound": partial(_run_swarm, 20, 2, "global", 1),
        "the default controller's moves": _run_every_move,
        **build_special_cases(),
    }


def main(device: str, shard_index: int = 0, shard_count: int = 1) -> int:
    """Returns the exit code."""
    for name, run_case in list(build_cases().items())[shard_index::shard_count]:
        try:
            with use_backend("triton"):
                actual = run_case(device).cpu()
            with use_backend("eager"):
                expected = run_case("cpu")
        except Exception as error:
            traceback.print_exc()
            print(f"{name} raised {_describe_error(error)}")
            return 1
        tolerance = _TOLERANCES[expected.dtype]
        if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance):
            print(f"{name} differs from eager torch by {float((actual - expected).abs().max()):.3g}")
            return MISMATCH_EXIT_CODE
    return 0


def _describe_error(error: Exception) -> str:
    """On one line."""
    message = " ".join(str(error).split())
    description = f"{type(error).__name__}: {message:.200}"
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.filename.endswith("runtime/build.py") for frame in frames):
        return f"{description} (Triton needs a C compiler and Python.h)"
    return description


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
