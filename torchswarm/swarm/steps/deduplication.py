"""Avoids duplicate evaluations where every variable is discrete.

A proposed point that the run has already evaluated is perturbed, round after round, until it is new.
`indexed_deduplication` does the same in the CPU's kernels.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.frontend.random import RandomStream, compute_threefry, to_integer_below, to_uniform
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import CHOICE, LOG_INTEGER, State, VisitedHashes
from torchswarm.swarm.steps import repetition

# The constants below were chosen empirically.
_MAX_HASHES = 4096  # the size of the ring buffer; each new point is compared with every entry
RANDOM_ROUNDS = 24  # the rounds of random steps, after which a duplicate enumerates the grid
ROUNDS_PER_STEP_SIZE = 6  # the rounds after which the maximum random step grows by 1
MAX_ROUNDS = RANDOM_ROUNDS + 1000

_MIN_INT32 = -(2**31)
MAX_POINT_COUNT = 2**30  # the count is reset here, so that it can't overflow


def get_hash_capacity(settings: Settings) -> int:
    """Returns the length of `VisitedHashes.hashes`, which holds at least one iteration."""
    return max(
        min(settings.particles * settings.iterations + settings.known_points, _MAX_HASHES), settings.particles
    )


def _get_visited(state: State) -> VisitedHashes:
    assert state.visited is not None
    return state.visited


def has_variable_type(state: State, variable_type: int) -> Tensor:
    assert state.constants.variable_types is not None
    return state.constants.variable_types == variable_type


def decode_integers(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the integer points [N, D] of the positions, and each variable's minimum and maximum."""

    def undo_logarithms(values: Tensor) -> Tensor:
        return values.exp().where(has_variable_type(state, LOG_INTEGER), values)

    minimum = undo_logarithms(state.low).ceil()
    maximum = undo_logarithms(state.high).floor()
    return undo_logarithms(state.position).round().clamp(minimum, maximum), minimum, maximum


def compute_hash_terms(points: Tensor) -> Tensor:
    """Returns an int32 hash [N, D] of each coordinate of the integer `points`."""
    zero = torch.zeros_like(points[0, 0], dtype=torch.int32)
    words, _ = compute_threefry((zero, zero), points.long().int(), make_index_range(points.shape[1], points))
    return words


def hash_points(points: Tensor) -> Tensor:
    """Returns an int32 hash [N] of each of the integer `points` [N, D]."""
    return compute_hash_terms(points).sum(1).int()


def has_unvisited_points(state: State) -> Tensor:
    """Whether the run has evaluated fewer points than the grid has."""
    _, minimum, maximum = decode_integers(state)
    return _get_visited(state).point_count < (maximum - minimum + 1).prod()


def _begin_deduplication(state: State) -> State:
    return replace(state, remaining_rounds=torch.where(has_unvisited_points(state), MAX_ROUNDS, 0))


def _find_duplicates(state: State, points: Tensor) -> Tensor:
    """Returns a mask [N] of the points that were visited, or that equal an earlier point of the batch."""
    hashes = hash_points(points)
    # Equal hashes give the lowest int32 here, and `amin` is faster than `any`. An unused entry of the buffer
    # matches as rarely as any other hash does.
    was_visited = ((hashes[:, None] ^ _get_visited(state).hashes) ^ _MIN_INT32).amin(1) == _MIN_INT32
    particle_indices = make_index_range(len(points), hashes)
    is_earlier = particle_indices < particle_indices[:, None]
    return was_visited | ((hashes[:, None] == hashes) & is_earlier).any(1)


def _take_random_step(
    state: State, points: Tensor, minimum: Tensor, maximum: Tensor, round_index: Tensor
) -> Tensor:
    """Changes one random variable of each point: an integer to a nearby value, and a choice to any value."""
    particles, dim = points.shape
    particle_indices = make_index_range(particles, points)[:, None]
    stream = RandomStream.DEDUPLICATION - round_index
    variable_words, value_words = compute_threefry((state.key[0], state.key[1]), particle_indices, stream)
    uniform = to_uniform(value_words, points)
    max_step = (1 + round_index // ROUNDS_PER_STEP_SIZE).to(points)
    direction = torch.where(uniform < 0.5, -1, 1)
    nearby_values = points + direction * (1 + ((2 * uniform - 1).abs() * max_step).floor())
    random_values = minimum + (uniform * (maximum - minimum + 1)).floor()
    new_values = random_values.where(has_variable_type(state, CHOICE), nearby_values).clamp(minimum, maximum)
    changed_variable = to_integer_below(variable_words, make_size_scalar(dim, round_index), points)
    return new_values.where(make_index_range(dim, points) == changed_variable, points)


def _get_next_grid_points(points: Tensor, minimum: Tensor, maximum: Tensor) -> Tensor:
    """Increments each point as a mixed-radix number, whose lowest digit is the first variable."""
    variable_indices = make_index_range(points.shape[1], points)
    dim = make_size_scalar(points.shape[1], variable_indices)
    incremented_variable = variable_indices.where(points < maximum, dim).amin(1, keepdim=True)
    incremented = points + (variable_indices == incremented_variable)
    return minimum.where(variable_indices < incremented_variable, incremented)


def _perturb_duplicates(state: State) -> State:
    """Runs one round, which moves each duplicate to another point. A round without duplicates is the last."""
    points, minimum, maximum = decode_integers(state)
    round_index = MAX_ROUNDS - repetition.get_remaining_rounds(state)
    is_duplicate = _find_duplicates(state, points)
    random_points = _take_random_step(state, points, minimum, maximum, round_index)
    next_points = _get_next_grid_points(points, minimum, maximum)
    new_points = random_points.where(round_index < RANDOM_ROUNDS, next_points)
    new_positions = new_points.log().where(has_variable_type(state, LOG_INTEGER), new_points)
    return replace(
        state,
        position=new_positions.where(is_duplicate[:, None] & (new_positions != points), state.position),
        remaining_rounds=repetition.end_rounds_if(state, ~is_duplicate.any()),
    )


def _record_visited_points(state: State) -> State:
    """Writes the hashes of the batch over the oldest entries of the ring buffer."""
    visited = _get_visited(state)
    points, _, _ = decode_integers(state)
    batch_hashes = hash_points(points)
    particle_count = make_size_scalar(len(batch_hashes), batch_hashes)
    capacity = make_size_scalar(len(visited.hashes), batch_hashes)
    # Each entry's distance from the write position is the index of the particle that overwrites the entry.
    offsets = make_index_range(len(visited.hashes), batch_hashes) - visited.point_count % capacity
    offsets = offsets.where(offsets >= 0, offsets + capacity)
    is_overwritten = offsets < particle_count
    hashes = batch_hashes[offsets.where(is_overwritten, 0)].where(is_overwritten, visited.hashes)
    point_count = visited.point_count + particle_count
    point_count = point_count.where(point_count < MAX_POINT_COUNT, capacity)
    return replace(state, visited=VisitedHashes(hashes, point_count))


def record_known_points(state: State, positions: Tensor, particle_count: int) -> None:
    """Appends `positions` [R, n, D] to the first iteration's points in the buffers of the batch `state`."""
    visited = _get_visited(state)
    positions = positions[:, : max(0, visited.hashes.shape[1] - particle_count)]
    runs, count, _ = positions.shape
    if count:
        points = positions.exp().where(has_variable_type(state, LOG_INTEGER), positions).round()
        hashes = hash_points(points.flatten(0, 1)).view(runs, count)
        visited.hashes[:, particle_count : particle_count + count] = hashes
        visited.point_count.fill_(particle_count + count)


PROPOSAL_STEPS = (
    Step("beginning the deduplication", _begin_deduplication),
    repetition.repeat_step(Step("perturbing duplicates", _perturb_duplicates), MAX_ROUNDS),
)
UPDATE_STEPS = (Step("recording the visited points", _record_visited_points),)
