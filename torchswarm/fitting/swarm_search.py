"""The global search of the fits whose starts disagree: a swarm of local minima for each fit.

In each iteration the engine moves the particles, and each particle then descends to a local minimum, which
becomes its position. So the moves recombine minima, as in a memetic algorithm. Such a swarm collapses
quickly, so it is soon replaced by a new one around the best minimum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.api.swarm import Swarm
from torchswarm.fitting.levenberg_marquardt import Outcome
from torchswarm.fitting.search import Search
from torchswarm.fitting.starts import get_finite_bounds
from torchswarm.swarm.evaluation import Evaluation

# These constants were chosen empirically.
_PARTICLE_COUNT = 32
_ITERATION_COUNT = 2  # of one swarm
_MAX_SWARM_COUNT = 30
_MAX_FAILED_SWARMS = 6  # a fit ends after this many consecutive swarms without improvement
# The probability that a new particle keeps a parameter of the best minimum, for the first and last particle.
_INHERITANCE_RANGE = (0.3, 0.8)


def search_with_swarm(search: Search, fit_indices: Tensor) -> None:
    """Improves the outcomes of `search` at `fit_indices`, except for the fits that have no finite cost."""
    costs = search.solver.layout.get_costs(search.outcomes)
    fit_indices = fit_indices[costs[fit_indices].isfinite()]
    failure_counts = torch.zeros_like(fit_indices)
    generator = torch.Generator("cpu").manual_seed(search.seed)
    for _ in range(_MAX_SWARM_COUNT):
        if not len(fit_indices):
            break
        previous_costs = costs[fit_indices]
        _run_swarm(search, fit_indices, generator)
        failure_counts = (failure_counts + 1).where(costs[fit_indices] >= previous_costs, 0)
        is_open = failure_counts < _MAX_FAILED_SWARMS
        fit_indices = fit_indices[is_open]
        failure_counts = failure_counts[is_open]


def _run_swarm(search: Search, fit_indices: Tensor, generator: torch.Generator) -> None:
    layout = search.solver.layout
    box = search.solver.box.select_fits(fit_indices)
    best_points = search.get_best(fit_indices).point
    lower, upper = (bound[:, None] for bound in get_finite_bounds(box, best_points))
    probabilities = torch.linspace(*_INHERITANCE_RANGE, _PARTICLE_COUNT, device="cpu")[:, None]
    draws = torch.rand(_PARTICLE_COUNT, layout.parameter_count, generator=generator, device="cpu")
    is_inherited = draws < probabilities
    is_inherited[0] = True

    # The engine works in the unit cube, so that its runs differ only in their costs.
    engine = Swarm(
        torch.tensor([[0.0, 1.0]] * layout.parameter_count),
        runs=len(fit_indices),
        particles=_PARTICLE_COUNT,
        iterations=_ITERATION_COUNT,
        topology="global",
        seed=int(torch.randint(2**62, (), generator=generator, device="cpu")),
        dtype=best_points.dtype,
        device=best_points.device,
    ).engine
    # All runs draw the random numbers of run 0, so that a fit does not depend on its index in the batch.
    engine.state.run_number.zero_()
    engine.state.key.copy_(engine.state.key[0].clone())

    for iteration in range(_ITERATION_COUNT):
        positions = engine.propose_positions()
        starts = (lower + positions * (upper - lower)).clamp(lower, upper)
        if iteration == 0:
            starts = best_points[:, None].where(is_inherited.to(starts.device), starts)
        outcomes = search.run_starts(fit_indices, starts)
        minima = layout.split_columns(Outcome, outcomes).point
        positions.copy_(((minima - lower) / (upper - lower)).nan_to_num().clamp(0, 1))
        engine.update_state(Evaluation(layout.get_costs(outcomes).flatten()))
