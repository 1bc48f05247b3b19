"""Checks `Differential` against a reference population that is kept in Python lists."""

import itertools

import numpy as np
import pytest

import torchswarm as ts

PARTICLE_COUNT = 3
DIMENSION = 4
INITIAL_SIZE = 8
ITERATIONS = 30
ADAPTATION_RATE = 0.15
rosenbrock = ts.functions.rosenbrock


def is_valid_trial(trial, target, scale_factor, population, archive):
    """Whether `trial` is a crossover of `target` with some current-to-pbest/1 mutant."""
    is_crossed = trial != target
    for best, first, second in itertools.product(population, population, [*population, *archive]):
        mutant = target + scale_factor * (best - target + first - second)
        if np.allclose(trial[is_crossed], mutant[is_crossed], rtol=0, atol=1e-12):
            return True
    return False


def compute_scheduled_size(iteration):
    return PARTICLE_COUNT + int((INITIAL_SIZE - PARTICLE_COUNT) * (1 - iteration / ITERATIONS))


def compute_lehmer_mean(values):
    return (values**2).sum() / values.sum()


@pytest.mark.parametrize("seed", range(3))
def test_population_matches_reference(seed):
    swarm = ts.Swarm(
        [(-2, 2)] * DIMENSION,
        particles=PARTICLE_COUNT,
        iterations=ITERATIONS,
        move=ts.moves.Differential(INITIAL_SIZE),
        walls="open",
        seed=seed,
    )
    swarm.run(rosenbrock, 1)
    state = swarm.engine.state.moves[0].state
    size = compute_scheduled_size(1)
    population = [None] * size
    archive = [None] * size
    costs = [np.inf] * size
    cursor = 0
    mean_scale_factor = 0.5
    mean_crossover_rate = 0.8

    for iteration in range(1, ITERATIONS):
        trials = swarm.ask().numpy()
        trial_costs = rosenbrock(trials).tolist()
        scale_factors = state.scale_factors[0].numpy().copy()
        crossover_rates = state.crossover_rates[0].numpy().copy()
        is_initializing = any(member is None for member in population)
        previous_population = population.copy()
        previous_archive = archive.copy()

        successes = []
        for index, (trial, trial_cost) in enumerate(zip(trials, trial_costs, strict=True)):
            member = (cursor + index) % len(population)
            target = population[member]
            if not is_initializing:
                assert is_valid_trial(
                    trial, target, scale_factors[index], previous_population, previous_archive
                )
                if trial_cost < costs[member]:
                    successes.append(index)
            if is_initializing or trial_cost <= costs[member]:
                archive[member] = trial if is_initializing else target
                population[member] = trial
                costs[member] = trial_cost

        if successes:
            rate = ADAPTATION_RATE * PARTICLE_COUNT / len(population)
            mean_scale_factor += rate * (compute_lehmer_mean(scale_factors[successes]) - mean_scale_factor)
            mean_crossover_rate += rate * (
                compute_lehmer_mean(crossover_rates[successes]) - mean_crossover_rate
            )
        if len(population) > compute_scheduled_size(iteration) and np.isfinite(costs).all():
            worst_member = np.argmax(costs)
            for values in (population, archive, costs):
                values[worst_member] = values[-1]
                values.pop()
        cursor = (cursor + PARTICLE_COUNT) % len(population)

        swarm.tell(trial_costs)
        members = state.queue[0, : state.population_size[0]]
        assert state.score.cost[0, members].tolist() == costs
        assert state.mean_scale_factor.item() == pytest.approx(mean_scale_factor)
        assert state.mean_crossover_rate.item() == pytest.approx(mean_crossover_rate)

    assert len(population) == PARTICLE_COUNT
    assert np.array_equal(state.points[0, members], population)
