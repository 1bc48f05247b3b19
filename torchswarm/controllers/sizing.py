"""Chooses the swarm size for a budget, and the settings that depend on the problem's domain."""

from __future__ import annotations

import math
from dataclasses import replace

from torchswarm.space.domain import Domain
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.steps.boundaries import PROBE

# The constants below were chosen empirically, unless a comment gives another reason.
_MIN_PARTICLES = 5  # a line search needs a few points
_LARGE_BUDGET_PER_DIM = 3000  # from this many evaluations per dimension on, the swarm size doubles
_DOUBLING_BUDGET_FACTOR = 9  # the size doubles again each time that the budget grows by this factor
_MAX_DOUBLINGS = 4
_MAX_ITERATIONS = 2**30  # the iteration count must fit in an int32
_NOISY_SIZE_FACTOR = 2  # larger batches average the noise
_MIN_NOISY_ITERATIONS = 4

_MAX_SURROGATE_DIM = 32
_MAX_SURROGATE_EVALUATIONS = 600
_SURROGATE_PARTICLES = 4

_MIN_DESCENTS = 2
_MAX_DESCENTS = 8
_MIN_DESCENT_ITERATIONS = 200  # with true gradients, each particle gets this many iterations...
_DESCENT_ITERATIONS_PER_DIM = 10  # ...plus this many for each dimension

_POINTS_PER_WORKER = 4  # a batch ends with its slowest call, so several points per worker even out durations
# A small budget gets fewer points per worker, to keep this many iterations. With fewer, a search reaches a
# given value later, although its workers are busier: `python -m experiments.parallel_workers` measures that.
_MIN_PARALLEL_ITERATIONS = 50

_POLICY_GROUP_SIZE = 6  # a policy search's size is a multiple of three mirrored pairs, if the budget allows
_POLICY_GROUP_DIVISOR = 50  # the number of groups is the square root of the episode budget, divided by this
_MIN_EPISODES_FOR_TWO_GROUPS = 200
_SIMD_GROUP_SIZE = 16  # two AVX2 registers of float32, or one of AVX-512; a partly used one costs as much
_MIN_EPISODES_FOR_SIMD_GROUPS = 400
_MAX_POLICY_ITERATIONS = 2000  # a larger budget buys more particles instead, which fill many cores or a GPU
_LARGE_POLICY_GROUP_SIZE = 48  # then the size is a multiple of this, and so of the CPU's SIMD lanes
_MAX_POLICY_COORDINATES = 2**24  # particles × weights, which bounds the memory of one run
_MIN_POLICY_ITERATIONS = 3
_MIN_BATCHED_ITERATIONS = 800  # a swarm grows to fill a batched simulator as long as this many remain
_MAX_BATCHED_PARTICLES = 4096  # environments, each of which may need megabytes


def should_use_surrogate(domain: Domain, evaluations: int) -> bool:
    """Whether the problem looks like hyperparameter tuning, whose evaluations justify a surrogate model.

    The signs are declared or discrete variables, few dimensions, and a small budget of `evaluations`.
    """
    has_typed_variables = domain.variables is not None or not domain.is_continuous
    is_small = domain.dim <= _MAX_SURROGATE_DIM and evaluations <= _MAX_SURROGATE_EVALUATIONS
    return has_typed_variables and is_small


def adapt_settings(domain: Domain, settings: Settings) -> Settings:
    """Enables adaptive bounds if `domain` has a very wide range, and deduplication if it is all integer."""
    adapts_bounds = settings.walls == PROBE and bool(domain.get_wide_mask(settings.dtype).any())
    deduplicates = bool(domain.is_integer.all()) and not settings.noisy
    return replace(settings, adapts_bounds=adapts_bounds, avoids_duplicates=deduplicates)


def choose_particle_count(
    dim: int, evaluations: int, uses_surrogate: bool = False, is_noisy: bool = False
) -> int:
    """Returns the swarm size for a budget of `evaluations` in `dim` dimensions."""
    if uses_surrogate:
        return min(_SURROGATE_PARTICLES, evaluations)
    particle_count = _choose_noise_free_particle_count(dim, evaluations)
    if is_noisy:
        return min(_NOISY_SIZE_FACTOR * particle_count, max(1, evaluations // _MIN_NOISY_ITERATIONS))
    return particle_count


def choose_open_particle_count(dim: int) -> int:
    """Returns the swarm size for a search whose length is unknown, which must also suit a long search."""
    return _choose_noise_free_particle_count(dim, _LARGE_BUDGET_PER_DIM * dim)


def choose_descent_count(dim: int, evaluations: int | None) -> int:
    """Returns the swarm size with true gradients, where each particle needs many iterations of its own."""
    if evaluations is None:
        return _MAX_DESCENTS
    affordable_count = evaluations // (_MIN_DESCENT_ITERATIONS + _DESCENT_ITERATIONS_PER_DIM * dim)
    count = min(max(affordable_count, _MIN_DESCENTS), _MAX_DESCENTS, evaluations)
    return max(count, -(-evaluations // _MAX_ITERATIONS))


def choose_parallel_particle_count(workers_per_run: float, evaluations: int) -> int:
    """Returns the smallest swarm size that keeps the workers busy, for a budget of `evaluations`."""
    if workers_per_run <= 1:
        return 1
    affordable_points = int(evaluations / (_MIN_PARALLEL_ITERATIONS * workers_per_run))
    points_per_worker = max(1, min(_POINTS_PER_WORKER, affordable_points))
    return min(math.ceil(points_per_worker * workers_per_run), evaluations)


def choose_policy_particle_count(episodes: int, dim: int) -> int:
    """Returns the swarm size of a policy search whose budget is `episodes` episodes of full length."""
    min_group_count = 2 if episodes >= _MIN_EPISODES_FOR_TWO_GROUPS else 1
    group_count = max(round(math.sqrt(episodes) / _POLICY_GROUP_DIVISOR), min_group_count)
    particle_count = min(_POLICY_GROUP_SIZE * group_count, _LARGE_POLICY_GROUP_SIZE)
    large_count = min(episodes // _MAX_POLICY_ITERATIONS, _MAX_POLICY_COORDINATES // dim)
    particle_count = max(particle_count, large_count - large_count % _LARGE_POLICY_GROUP_SIZE)
    return max(1, min(particle_count, episodes // _MIN_POLICY_ITERATIONS))


def round_to_simd_groups(particle_count: int, episodes: int) -> int:
    """Rounds the result of `choose_policy_particle_count` to whole SIMD vectors of rollouts."""
    if episodes < _MIN_EPISODES_FOR_SIMD_GROUPS:
        return particle_count
    return _SIMD_GROUP_SIZE * round(particle_count / _SIMD_GROUP_SIZE)


def choose_batched_particle_count(episodes: int, dim: int, capacity: int) -> int:
    """As `choose_policy_particle_count`, if evaluating up to `capacity` points costs about as much as one."""
    particle_count = min(episodes // _MIN_BATCHED_ITERATIONS, capacity, _MAX_BATCHED_PARTICLES)
    particle_count -= particle_count % _POLICY_GROUP_SIZE
    return max(particle_count, choose_policy_particle_count(episodes, dim))


def _choose_noise_free_particle_count(dim: int, evaluations: int) -> int:
    """About CMA-ES's population size, rounded so that a gradient's dim + 1 points fill whole iterations."""
    target_size = 5 + 3 * math.log(dim)
    large_budget = _LARGE_BUDGET_PER_DIM * dim
    if evaluations >= large_budget:
        doubling_count = 1 + int(math.log(evaluations / large_budget, _DOUBLING_BUDGET_FACTOR))
        target_size *= 2 ** min(doubling_count, _MAX_DOUBLINGS)

    iterations_per_gradient = round((dim + 1) / target_size)
    if iterations_per_gradient:
        rounded_size = math.ceil((dim + 1) / iterations_per_gradient)
    else:
        rounded_size = min(2 * dim + 1, round(target_size))

    size_for_max_iterations = (evaluations + _MAX_ITERATIONS - 1) // _MAX_ITERATIONS
    min_size = max(_MIN_PARTICLES, round(target_size / 2), size_for_max_iterations)
    return min(max(rounded_size, min_size), evaluations)
