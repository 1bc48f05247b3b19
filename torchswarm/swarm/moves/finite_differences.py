"""The size and direction of finite-difference steps.

An objective may compute in float32 although its points are float64, as a neural network does. Differences
spaced for float64 would then measure only rounding error, so the precision is inferred from the costs.

That inference fails after further float64 arithmetic, where `dtype=torch.float32` usually needs fewer
evaluations.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves.run_tensors import get_dimension, make_particle_indices, make_scalar

# Multiplying by 15 lengthens a significand by up to four bits. Small integers and round numbers still fit in
# float32 afterwards, but the results of float32 arithmetic do not.
_SPARE_BITS_MULTIPLIER = 15


def compute_epsilon_power(run: Run, exponent: float) -> Tensor:
    """Returns ε ** exponent, where ε is the machine epsilon of the precision that the run's costs show."""
    native_power = make_scalar(run, torch.finfo(run.low.dtype).eps ** exponent)
    if run.low.dtype == torch.float32:
        return native_power
    costs = run.best_score.cost
    is_rounded = _are_exact_in_float32(costs) & ~_are_exact_in_float32(_SPARE_BITS_MULTIPLIER * costs)
    return native_power.where(~is_rounded, torch.finfo(torch.float32).eps ** exponent)


def _are_exact_in_float32(values: Tensor) -> Tensor:
    return (values.float().double() == values).all()


def should_repeat_batch(run: Run, evaluated_count: Tensor, is_repeat: Tensor) -> Tensor:
    """Whether a stencil's batch lacks the value of the base point or of a forward step.

    `evaluated_count` is the stencil's size before the batch. A batch is repeated only once, and not if all of
    its points failed, because such failures are unlikely to be random.
    """
    has_failed = run.score.violation == math.inf
    is_needed = evaluated_count + make_particle_indices(run) <= get_dimension(run)
    return (has_failed & is_needed).any() & ~has_failed.all() & (is_repeat == 0)


def orient_spacing(run: Run, point: Tensor, spacing: Tensor) -> Tensor:
    """Returns ±spacing for each variable [D], signed to lead from `point` away from the nearer bound."""
    is_nearer_low = point - run.low < run.high - point
    return spacing.where(is_nearer_low, -spacing)
