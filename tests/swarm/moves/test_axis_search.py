"""Checks `AxisSearch` against a scalar implementation of its sampling rule."""

import math

import numpy as np
import pytest

import torchswarm as ts

PARTICLE_COUNT = 7
DIMENSION = 3
LOW = -4.0
WIDTH = 10.0
GOLDEN_RATIO_INCREMENT = (math.sqrt(5) - 1) / 2
INITIAL_RADIUS = 0.02
WINDOW = 0.15
WHOLE_AXIS_SCALE = 0
ADAPTIVE_SCALE = 1
rastrigin = ts.functions.rastrigin


def compute_expected_coordinate(sample_index, sequence_offset, best_coordinate, radius):
    sequence_index, scale = divmod(sample_index, 3)
    fraction = (sequence_offset + sequence_index * GOLDEN_RATIO_INCREMENT) % 1
    if scale == WHOLE_AXIS_SCALE:
        return LOW + WIDTH * (1.06 * fraction - 0.03)
    half_width = radius if scale == ADAPTIVE_SCALE else WINDOW
    return best_coordinate + WIDTH * (2 * fraction - 1) * half_width


def test_points_and_radii_match_reference():
    bounds = [(LOW, LOW + WIDTH)] * DIMENSION
    swarm = ts.Swarm(bounds, particles=PARTICLE_COUNT, move=ts.moves.AxisSearch(), walls="open")
    swarm.run(rastrigin, 1)
    swarm.ask()
    offsets = swarm.engine.state.moves[0].state.sequence_offset[0].tolist()
    radii = [INITIAL_RADIUS] * DIMENSION
    for iteration in range(6 * DIMENSION):
        sweep, axis = divmod(iteration, DIMENSION)
        previous_result = swarm.result
        sample_indices = range(sweep * PARTICLE_COUNT, (sweep + 1) * PARTICLE_COUNT)
        expected = np.tile(previous_result.x, (PARTICLE_COUNT, 1))
        for point, sample_index in zip(expected, sample_indices, strict=True):
            point[axis] = compute_expected_coordinate(sample_index, offsets[axis], point[axis], radii[axis])
        points = swarm.ask()
        assert points.numpy() == pytest.approx(expected, abs=2e-3)  # the move's increment has 16 bits

        costs = rastrigin(points)
        swarm.tell(costs)
        scales = [sample_index % 3 for sample_index in sample_indices]
        if costs.min() >= previous_result.fun:
            radii[axis] /= 1 + scales.count(ADAPTIVE_SCALE) / 2
        elif scales[costs.argmin()] != ADAPTIVE_SCALE:
            radii[axis] = INITIAL_RADIUS
        assert swarm.engine.state.moves[0].state.radius[0].tolist() == pytest.approx(radii)


def test_solves_separable_multimodal_problem():
    result = ts.minimize(
        rastrigin.shifted(12), [rastrigin.box] * 12, move=ts.moves.AxisSearch(), particles=10, runs=8
    )
    assert result.fun.max() < 1e-8
