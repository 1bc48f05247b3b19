"""Coordinate search through the run's best point, which solves separable problems.

Each iteration samples one axis, and each axis has its own low-discrepancy (golden ratio) sequence.
Consecutive samples cycle through three scales: the whole axis, a radius that adapts as in compass search, and
a fixed window that contains the neighboring basins.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Move, Run
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
)
from torchswarm.swarm.ranking import Score

# The adaptive radius at the start and after a reset, in box widths. Chosen empirically.
_INITIAL_RADIUS = 0.02
# The radius is reset when it falls to the machine epsilon to this power. Chosen empirically.
_MIN_RADIUS_EXPONENT = 1.5
# Samples of the whole axis extend this many box widths beyond each bound, so that clipping puts some of them
# exactly on the bounds. Chosen empirically.
_BOUND_MARGIN = 0.03

# The sequence uses 16-bit fixed point: 40503 / 2**16 approximates (√5 − 1) / 2.
_SEQUENCE_MODULUS = 2**16
_GOLDEN_RATIO_INCREMENT = 40503

# The scales of the samples. The third is the fixed window.
_WHOLE_AXIS_SCALE = 0
_ADAPTIVE_SCALE = 1
_SCALE_COUNT = 3


class _AxisSamples(NamedTuple):
    """The samples of one iteration."""

    axis: Tensor
    scales: Tensor  # [N]
    fractions: Tensor  # [N]: each sample's position within the interval of its scale, in [0, 1)


class AxisSearch(Move):
    """Searches along one axis at a time through the best point, at three scales.

    Args:
        window: The half-width of the middle scale, in box widths.
    """

    independent = True

    class Parameters(NamedTuple):
        window: float = 0.15

    class State(NamedTuple):
        iteration: Tensor  # the number of iterations of this move
        radius: Tensor  # [D]: the adaptive radius of each axis, in box widths
        sequence_offset: Tensor  # [D]: the random shift of each axis's sequence
        previous_best: Score  # the run's best score when the batch was proposed
        progress: MoveProgress  # each sweep over all axes counts as a restart

    def start(self, run: Run, parameters: Parameters) -> State:
        return self.State(
            iteration=torch.zeros_like(run.age),
            radius=torch.full_like(run.low, _INITIAL_RADIUS),
            sequence_offset=torch.rand_like(run.low),
            previous_best=run.found.score,
            progress=MoveProgress.from_initial_step(run, _INITIAL_RADIUS),
        )

    def ask(self, run: Run, parameters: Parameters, state: State) -> tuple[Tensor, State]:
        axis, scales, fractions = _plan_samples(run, state)
        width = get_box_width(run)[axis]
        global_values = run.low[axis] + width * (fractions * (1 + 2 * _BOUND_MARGIN) - _BOUND_MARGIN)
        radii = state.radius[axis].where(scales == _ADAPTIVE_SCALE, parameters.window)
        local_values = run.found.position[axis] + width * (2 * fractions - 1) * radii
        values = global_values.where(scales == _WHOLE_AXIS_SCALE, local_values)
        points = values[:, None].where(make_variable_indices(run) == axis, run.found.position)
        return points, state._replace(previous_best=run.found.score)

    def tell(self, run: Run, parameters: Parameters, state: State) -> State:
        axis, scales, _ = _plan_samples(run, state)
        best_index = run.score.argmin()
        improved = run.score.select(best_index).is_better_than(state.previous_best)

        # The radius stays after a success at its own scale, and is reset after a success at another scale.
        radius = state.radius[axis]
        radius_after_success = radius.where(scales[best_index] == _ADAPTIVE_SCALE, _INITIAL_RADIUS)
        adaptive_sample_count = (scales == _ADAPTIVE_SCALE).sum().to(radius)
        radius_after_failure = radius / (1 + adaptive_sample_count / 2)
        radius = radius_after_success.where(improved, radius_after_failure)
        min_radius = torch.finfo(radius.dtype).eps ** _MIN_RADIUS_EXPONENT
        radius = radius.where(radius > min_radius, _INITIAL_RADIUS)

        iteration = state.iteration + 1
        return state._replace(
            iteration=iteration,
            radius=radius.where(make_variable_indices(run) == axis, state.radius),
            progress=MoveProgress(
                best=run.found.score,
                stall_count=torch.where(improved, 0, state.progress.stall_count + 1),
                restarts=iteration // get_dimension(run),
                step=radius,
            ),
        )


def _plan_samples(run: Run, state: AxisSearch.State) -> _AxisSamples:
    """Continues the sequence of this iteration's axis by N samples."""
    dimension = get_dimension(run)
    axis = state.iteration % dimension
    sweep = state.iteration // dimension
    first_index = (
        (sweep % _SEQUENCE_MODULUS) * (get_particle_count(run) % _SEQUENCE_MODULUS) % _SEQUENCE_MODULUS
    )
    sample_indices = first_index + make_particle_indices(run)
    fixed_point = sample_indices // _SCALE_COUNT * _GOLDEN_RATIO_INCREMENT % _SEQUENCE_MODULUS
    shifted = fixed_point.to(run.low) / _SEQUENCE_MODULUS + state.sequence_offset[axis]
    return _AxisSamples(axis, sample_indices % _SCALE_COUNT, shifted - shifted.floor())
