"""The engine against a reference implementation, and its results across back ends, batches and threads."""

import dataclasses
import math

import pytest
import torch

import torchswarm as ts
from tests.engines import CPU_BACKENDS, HIGH, LOW, compute_final_state, create_settings, prevent_fusion
from torchswarm.compiler.frontend.random import compute_threefry, make_seed_key, to_uniform
from torchswarm.swarm.settings import Coefficients, compute_constriction
from torchswarm.swarm.steps import boundaries
from torchswarm.swarm.topologies import TOPOLOGIES

EXTENDED_COEFFICIENTS = Coefficients(
    0.3, 0.5, 1.0, differential=0.5, share=0.6, particle_draws=1.0, recall=1.0, reseed=4
)
FLOAT64_TEMPLATE = torch.zeros((), dtype=torch.float64)


def draw_uniform_pair(seed, run_number, iteration, particle, coordinate):
    """Returns the engine's two random numbers for one coordinate."""
    counters = torch.tensor([run_number, iteration, particle, coordinate], dtype=torch.int32)
    iteration_key = compute_threefry(make_seed_key(seed), *counters[:2])
    words = compute_threefry(iteration_key, *counters[2:])
    return [float(to_uniform(word, FLOAT64_TEMPLATE)) for word in words]


def compute_sphere(point):
    return sum(value**2 for value in point)


def run_textbook_swarm(topology, particles, dim, iterations, seed, run_number):
    """Runs the constricted swarm in plain Python. Returns the positions and the personal bests."""
    constriction = compute_constriction(2.05, 2.05)
    max_speed = 0.5 * (HIGH - LOW)
    positions = [
        [LOW + (HIGH - LOW) * draw_uniform_pair(seed, run_number, 0, i, d)[0] for d in range(dim)]
        for i in range(particles)
    ]
    velocities = [[0.0] * dim for _ in positions]
    bests = [position.copy() for position in positions]
    for iteration in range(1, iterations):
        for i, (x, v) in enumerate(zip(positions, velocities, strict=True)):
            ring_neighborhood = [bests[i - 1], bests[i], bests[(i + 1) % particles]]
            leader = min(bests if topology == "global" else ring_neighborhood, key=compute_sphere)
            for d in range(dim):
                r1, r2 = draw_uniform_pair(seed, run_number, iteration, i, d)
                acceleration = 2.05 * r1 * (bests[i][d] - x[d]) + 2.05 * r2 * (leader[d] - x[d])
                v[d] = min(max(constriction * (v[d] + acceleration), -max_speed), max_speed)
                x[d] += v[d]
                if not LOW <= x[d] <= HIGH:
                    x[d] = min(max(x[d], LOW), HIGH)
                    v[d] = -v[d]
        bests = [
            min(best, position.copy(), key=compute_sphere)
            for best, position in zip(bests, positions, strict=True)
        ]
    return positions, bests


def test_constriction_factor_has_the_published_value():
    assert compute_constriction(2.05, 2.05) == pytest.approx(0.7298, abs=1e-4)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("topology", ["global", "local"])
def test_engine_matches_the_textbook_swarm(backend, topology):
    positions, bests = run_textbook_swarm(topology, particles=5, dim=3, iterations=9, seed=7, run_number=1)
    settings = create_settings(particles=5, iterations=9, runs=2, seed=7)
    state = compute_final_state(settings, topology, backend, dim=3, objective=ts.functions.sphere)
    torch.testing.assert_close(state["position"][1], torch.tensor(positions, dtype=torch.float64))
    torch.testing.assert_close(state["best_position"][1], torch.tensor(bests, dtype=torch.float64))


@pytest.mark.parametrize("topology", [*TOPOLOGIES, "random"])
@pytest.mark.parametrize("particles", [1, 2, 7, 150])
@pytest.mark.parametrize("coefficients", [Coefficients(), EXTENDED_COEFFICIENTS], ids=["plain", "extended"])
def test_fused_state_equals_eager_state(topology, particles, coefficients):
    settings = create_settings(
        particles,
        iterations=16,
        runs=3,
        coefficients=coefficients,
        record_curve=True,
        record_leaders=True,
        patience=6,
    )
    fused_state = compute_final_state(settings, topology, "llvm")
    eager_state = compute_final_state(settings, topology, "eager")
    torch.testing.assert_close(fused_state, eager_state, equal_nan=True)


@pytest.mark.parametrize("rule_name", [*boundaries.BOUNDARY_RULES, boundaries.OPEN])
def test_fused_state_equals_eager_state_for_each_boundary_rule_in_float32(rule_name):
    settings = create_settings(
        particles=7, iterations=5, runs=3, walls=rule_name, speed_limit=None, dtype=torch.float32
    )
    fused_state = compute_final_state(settings, "local", "llvm")
    eager_state = compute_final_state(settings, "local", "eager")
    torch.testing.assert_close(fused_state, eager_state, equal_nan=True, rtol=1e-4, atol=1e-4)
    has_left_box = fused_state["position"].abs().max() > abs(LOW)
    assert has_left_box == (rule_name == boundaries.OPEN)


@pytest.mark.parametrize("topology", ["local", "dynamic", "random"])
@pytest.mark.parametrize("particles", [7, 700])
def test_run_is_independent_of_batch_thread_count_and_fusion(topology, particles):
    batch_settings = create_settings(particles, iterations=12, runs=5, seed=3)
    single_settings = dataclasses.replace(batch_settings, runs=1, first_run=3)
    original_thread_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 2, 3):
            torch.set_num_threads(thread_count)
            batch_state = compute_final_state(batch_settings, topology)
            single_state = compute_final_state(single_settings, topology)
            unfused_objective = prevent_fusion(ts.functions.rastrigin)
            unfused_state = compute_final_state(single_settings, topology, objective=unfused_objective)
            results.append(batch_state["best_position"][3])
            results.append(single_state["best_position"][0])
            results.append(unfused_state["best_position"][0])
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(result.equal(results[0]) for result in results)


def test_reseeding_keeps_the_best_point():
    settings = create_settings(
        particles=7, iterations=80, runs=3, coefficients=Coefficients(reseed=1), record_curve=True
    )
    state = compute_final_state(settings, "local")
    assert (state["log.curve"].diff(dim=0) <= 0).all()
    assert state["fresh"].any()
    assert state["log.curve"][-1].max() < math.inf
