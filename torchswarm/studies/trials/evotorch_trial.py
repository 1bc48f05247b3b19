"""One trial of EvoTorch's CMA-ES, SNES or PGPE, with a swarm's bounds and budget.

The searchers have no bounds. They work in coordinates in which the task's bounds are 0 and 1, and
`map_into_unit_box` keeps the evaluated points inside.

A searcher uses the swarm's `dtype`, starts at `x0` or in the middle 80% of the box, and is mirrored smoothly
at the bounds. CMA-ES restarts with twice the population when it converges or breaks down, and needs about 16
× population × D² bytes.
"""

import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import evotorch
import numpy as np
import torch
from evotorch.algorithms import CMAES, PGPE, SNES
from torch import Tensor

from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials import memory_estimates
from torchswarm.studies.trials.external_trial import ExternalTrial
from torchswarm.threads import use_threads

logging.getLogger("evotorch").setLevel(logging.WARNING)  # at INFO, EvoTorch logs eight lines per problem

# The width of the zone at each bound in which `map_into_unit_box` is quadratic. Empirical.
_MARGIN = 0.05
# The range from which a searcher's initial center is drawn if there is no `x0`. Empirical.
_INITIAL_BOUNDS = (0.1, 0.9)
# Replaces a coordinate that is NaN or infinite.
_BOX_CENTER = 0.5

# CMA-ES restarts when it reaches any of these four limits.
_MIN_STDEV = 1e-13  # of its largest standard deviation. Empirical.
_MAX_STDEV = 1e3  # of its largest standard deviation. Empirical.
_MAX_STDEV_RATIO = 1e7  # of the largest to the smallest: a condition number of 1e14 (Auger and Hansen, 2005)
_COST_TOLERANCE = 1e-10  # of the relative range of its recent costs. Empirical.
# Each restart multiplies the population size by this (IPOP-CMA-ES: Auger and Hansen, 2005).
_POPULATION_GROWTH = 2

# The radius of PGPE's distribution in steps. The authors of its optimizer, ClipUp, advise a maximum speed of
# a fifteenth of the radius, and a step of half that speed.
_PGPE_STEPS_PER_RADIUS = 30
# The learning rate of PGPE's standard deviations. Empirical.
_PGPE_STDEV_LEARNING_RATE = 0.1


def map_into_unit_box(coordinates: Tensor) -> Tensor:
    """Maps all reals into [0, 1]: the identity inside, which turns smoothly into a mirror at each bound.

    Clipping would create plateaus outside the box, on which a search distribution drifts away.
    """
    # Reflect periodically into [-_MARGIN, 1 + _MARGIN].
    offsets = (coordinates + _MARGIN).remainder(2 + 4 * _MARGIN) - (1 + 2 * _MARGIN)
    reflected = 1 + _MARGIN - offsets.abs()
    # A parabola at each end meets the bound with slope 0.
    lower_depth = (_MARGIN - reflected).clamp(min=0)
    upper_depth = (reflected - (1 - _MARGIN)).clamp(min=0)
    return reflected + (lower_depth * lower_depth - upper_depth * upper_depth) / (4 * _MARGIN)


class _RankingProblem(evotorch.Problem):
    """Gives a searcher ranks instead of costs, so that every feasible point beats every infeasible one."""

    def __init__(self, compute_ranks: Callable[[Tensor], Tensor], dim: int, seed: int) -> None:
        super().__init__(
            "min",
            solution_length=dim,
            initial_bounds=_INITIAL_BOUNDS,
            dtype=torch.float64,
            seed=seed,
            store_solution_stats=False,
        )
        self._compute_ranks = compute_ranks

    def _evaluate_batch(self, batch: evotorch.SolutionBatch) -> None:
        """EvoTorch's hook for subclasses."""
        batch.set_evals(self._compute_ranks(batch.access_values(keep_evals=True)))


class EvoTorchTrial(ExternalTrial):
    """Each step is one generation. CMA-ES restarts with a larger population when it has converged."""

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        self._method = method
        self._dim = task.dim
        self._require_memory(method.config.popsize)  # before the counter allocates its log
        super().__init__(task, method, trials, device)
        self._space = self._counter.evaluator.space
        self._objective_thread_count = torch.get_num_threads()
        self._best_costs: list[float] = []  # of each generation since the last restart
        self._cost_range = math.inf  # within the last generation
        seed = np.random.SeedSequence(self._seed_entropy).generate_state(1)[0]
        self._problem = _RankingProblem(self._compute_ranks, task.dim, int(seed))
        self._searcher = self._create_searcher(method.config.popsize, self._get_initial_center())

    def step(self) -> None:
        generation_count = len(self._best_costs)
        try:
            with use_threads(1):  # more threads would change the rounding, and gain little
                self._searcher.step()
            needs_restart = isinstance(self._searcher, CMAES) and self._has_cmaes_converged()
        except torch.linalg.LinAlgError:
            if len(self._best_costs) == generation_count:  # the objective raised it, not CMA-ES's update
                raise
            needs_restart = True
        if needs_restart and not self.done:
            population_size = _POPULATION_GROWTH * self._searcher.popsize
            self._require_memory(population_size)
            self._searcher = self._create_searcher(population_size, None)
            self._best_costs = []

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Rebuilds the searcher's state by replaying the search with the stored values."""
        super().restore(snapshot)
        while self._counter.is_replaying:
            self.step()

    def _require_memory(self, population_size: int | None) -> None:
        method = self._method
        algorithm = method.config.algorithm
        if population_size is None and algorithm == "pgpe":
            population_size = method.settings.particles
        elif population_size is None:
            population_size = 4 + int(3 * math.log(self._dim))  # EvoTorch's default for CMA-ES and SNES
        memory_estimates.require_evotorch_memory(algorithm, self._dim, population_size, method.budget)

    def _get_initial_center(self) -> Tensor | None:
        """`x0` in the unit box's coordinates."""
        position = self._counter.evaluator.get_initial_position()
        if position is None:
            return None
        low = self._space.low.flatten()
        high = self._space.high.flatten()
        center = (position - low) / (high - low)  # NaN for a fixed variable
        return center.nan_to_num(_BOX_CENTER).to("cpu", torch.float64)

    def _create_searcher(self, population_size: int | None, center: Tensor | None) -> CMAES | SNES | PGPE:
        """Where an argument is None, the searcher's default applies."""
        config = self._method.config
        if config.algorithm == "pgpe":
            pair_count = math.ceil((population_size or self._method.settings.particles) / 2)
            radius = config.stdev * math.sqrt(self._dim)
            return PGPE(
                self._problem,
                popsize=2 * pair_count,  # PGPE samples in mirrored pairs
                center_learning_rate=radius / _PGPE_STEPS_PER_RADIUS,
                stdev_learning_rate=_PGPE_STDEV_LEARNING_RATE,
                stdev_init=config.stdev,
                center_init=center,
            )
        searcher_class = CMAES if config.algorithm == "cmaes" else SNES
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about EvoTorch's tensor copies
            return searcher_class(
                self._problem, popsize=population_size, stdev_init=config.stdev, center_init=center
            )

    def _has_cmaes_converged(self) -> bool:
        """Whether the distribution has collapsed, diverged or become NaN, or the costs no longer change."""
        cmaes = self._searcher
        scales = cmaes.A.numpy().diagonal()  # of the covariance's Cholesky factor
        has_valid_size = _MIN_STDEV < float(cmaes.sigma) * scales.max() < _MAX_STDEV
        has_valid_shape = scales.max() < _MAX_STDEV_RATIO * scales.min()
        if not (has_valid_size and has_valid_shape):
            return True
        window = 10 + 30 * self._dim // cmaes.popsize  # generations, after Auger and Hansen (2005)
        if len(self._best_costs) < window:
            return False
        recent_costs = self._best_costs[-window:]
        cost_range = max(self._cost_range, max(recent_costs) - min(recent_costs))
        return cost_range <= _COST_TOLERANCE * abs(recent_costs[-1])

    def _compute_ranks(self, population: Tensor) -> Tensor:
        """Evaluates `population` [n, D], and ranks it from 0. Members beyond the budget are ranked last."""
        space = self._space
        remaining_evaluations = self._counter.budget - self._counter.evaluation_count
        coordinates = population[:remaining_evaluations].nan_to_num(_BOX_CENTER, _BOX_CENTER, _BOX_CENTER)
        fractions = map_into_unit_box(coordinates).to(space.low)
        positions = space.low.lerp(space.high, fractions).clamp_(space.low, space.high)
        points = space.to_points(positions)
        with use_threads(self._objective_thread_count):
            costs, violations = self._counter.evaluate(points.cpu().numpy())
        order = np.lexsort((costs, violations))
        self._best_costs.append(float(costs[order[0]]))
        self._cost_range = float(costs.max()) - float(costs.min())
        ranks = np.arange(len(population), dtype=np.float64)
        ranks[order] = np.arange(len(order))
        return torch.from_numpy(ranks)
