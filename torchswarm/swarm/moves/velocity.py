"""The particle swarm update: a velocity attracted to each particle's personal best and to its leader's."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.random import (
    RandomStream,
    compute_threefry,
    compute_word_grid,
    to_extra_uniform,
    to_integer_below,
    to_uniform,
)
from torchswarm.swarm.move import Move, Run
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
)
from torchswarm.swarm.settings import Coefficients
from torchswarm.swarm.steps import boundaries

# The coefficients that only the extended update rule applies.
_EXTENDED_COEFFICIENTS = ("differential", "share", "particle_draws", "recall")
# The differential term has a uniform random factor from this value to 1 above it. Chosen empirically.
_MIN_DIFFERENTIAL_FACTOR = 0.5


class Velocity(Move):
    """Kennedy and Eberhart's velocity update, with an inertia weight.

    Args:
        extended: Whether to apply all `Coefficients`, and not only inertia, cognitive and social. It is
            implied by a value other than the default for any of the others.
        fixed: Whether the coefficients after `social` are constant, because no controller sets them.
            `particle_draws` then does not need the extended rule.
        coefficients: The fields of `Coefficients`.
    """

    Parameters = Coefficients  # type: ignore[assignment]
    confines = True

    class State(NamedTuple):
        velocity: Tensor  # [N, D]

    def __init__(self, extended: bool = False, fixed: bool = False, **coefficients: float) -> None:
        super().__init__(**coefficients)
        deciding_coefficients = self.parameters
        if fixed:
            deciding_coefficients = deciding_coefficients._replace(particle_draws=0.0)
        self.extended = extended or deciding_coefficients.extended
        self._always_draws_per_particle = self.parameters.particle_draws > 0 and not self.extended

    def fault(self, rows: Tensor) -> str | None:
        if message := super().fault(rows):
            return message
        if self.extended:
            return None
        coefficients = Coefficients(*rows.unbind(-1))
        defaults = Coefficients()
        for name in _EXTENDED_COEFFICIENTS:
            if (getattr(coefficients, name) != getattr(defaults, name)).any():
                return "a coefficient after `social`, which needs `extended = True` on the controller's class"
        return None

    def start(self, run: Run, parameters: Coefficients) -> State:
        return self.State(torch.zeros_like(run.position))

    def reseeds(self, run: Run, parameters: Coefficients, state: State) -> Tensor:
        return (run.stall >= parameters.reseed) & (make_particle_indices(run) != run.champion)

    def ask(self, run: Run, parameters: Coefficients, state: State) -> tuple[Tensor, State]:
        position = run.position
        velocity = state.velocity
        personal_best = run.best_position
        leader_best = run.best_position[run.leader]
        stall_count = run.stall[:, None]
        particles = make_particle_indices(run)[:, None]
        variables = make_variable_indices(run)

        # A kernel skips the random words per coordinate when the coefficients don't use them.
        is_partial_update = (parameters.share > 0) & (parameters.share < 1)
        needs_coordinate_words = ~(parameters.particle_draws > 0) | is_partial_update
        particle_count, dimension = position.shape
        coordinate_words = compute_word_grid(
            run.key, particle_count, dimension, needs_coordinate_words if self.extended else None
        )
        particle_words = compute_threefry(run.key, particles, RandomStream.ACCELERATION)
        attraction_words = particle_words if self._always_draws_per_particle else coordinate_words
        r1 = to_uniform(attraction_words[0], position)
        r2 = to_uniform(attraction_words[1], position)
        auxiliary_words = compute_threefry(run.key, particles, RandomStream.SPREAD)
        # One random coordinate of each particle always moves.
        is_forced = variables == to_integer_below(auxiliary_words[1], get_dimension(run), position)

        if run.walls == boundaries.PROBE:
            # A probing coordinate has no velocity, so this undoes a probe that did not improve the cost.
            position = torch.where(velocity == 0, personal_best, position)
        if self.extended:
            draws_per_particle = parameters.particle_draws > 0
            r1 = torch.where(draws_per_particle, to_uniform(particle_words[0], position), r1)
            r2 = torch.where(draws_per_particle, to_uniform(particle_words[1], position), r2)
            is_recalled = ((parameters.recall > 0) & (stall_count > 0)) | run.resumed
            position = torch.where(is_recalled, personal_best, position)
            velocity = torch.where(is_recalled, 0.0, velocity)

        # v ← w v + c1 r1 (personal best − x) + c2 r2 (leader's best − x)
        inertia_factor, cognitive_factor, social_factor = run.schedule
        inertia = parameters.inertia * inertia_factor
        cognitive = parameters.cognitive * cognitive_factor
        social = parameters.social * social_factor
        velocity = (
            cognitive * r1 * (personal_best - position)
            + inertia * velocity
            + social * r2 * (leader_best - position)
        )
        if self.extended:
            random_factor = _MIN_DIFFERENTIAL_FACTOR + to_uniform(auxiliary_words[0], position)
            velocity = velocity + parameters.differential * random_factor * _sample_best_difference(run)
            is_moving = (to_extra_uniform(coordinate_words, position) < parameters.share) | is_forced
            position = torch.where(is_moving, position, personal_best)
            velocity = torch.where(is_moving, velocity, 0.0)

        max_speed = run.speed_limit * get_box_width(run)
        velocity = boundaries.clip_to_box(velocity, -max_speed, max_speed)
        position = position + velocity
        if run.walls == boundaries.PROBE:
            depth = boundaries.compute_probe_depth(to_extra_uniform(auxiliary_words, position))
            position, velocity = boundaries.probe_boundary(
                (position, velocity),
                (personal_best, leader_best),
                (run.low, run.high),
                is_forced,
                depth,
                stall_count,
            )

        def draw_uniforms() -> Tensor:
            return to_uniform(compute_threefry(run.key, ~particles, variables)[0], run.position)

        position, velocity = boundaries.apply_boundary_rule(
            run.walls, position, velocity, run.low, run.high, draw_uniforms
        )
        return position, self.State(torch.where(run.fresh[:, None], 0.0, velocity))


def _sample_best_difference(run: Run) -> Tensor:
    """Returns, for each particle, the difference of the personal bests of two distinct random particles."""
    particle_count = get_particle_count(run)
    words = compute_threefry(run.key, make_particle_indices(run), RandomStream.PARTNERS)
    first_index = to_integer_below(words[0], particle_count, run.best_position)
    second_index = to_integer_below(words[1], particle_count - 1, run.best_position)
    second_index = torch.minimum(second_index + (second_index >= first_index), particle_count - 1)
    return run.best_position[first_index] - run.best_position[second_index]
