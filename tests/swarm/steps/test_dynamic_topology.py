"""The draws and the rewiring rule of the dynamic topology."""

import pytest
import torch

import torchswarm as ts
from tests.engines import CPU_BACKENDS, create_cpu_engine, create_settings, run_engine, tell_costs
from torchswarm.compiler.frontend.random import make_seed_key
from torchswarm.swarm.steps.dynamic_topology import draw_roulette_pair


def get_edges(state):
    """Returns the undirected edges of the first run."""
    links = state.graph.links[0].tolist()
    return {frozenset((owner, other)) for owner, row in enumerate(links) for other in row if other >= 0}


def test_roulette_draws_in_proportion_to_rank():
    draw_count = 90_000
    counters = torch.arange(draw_count, dtype=torch.int32)
    template = torch.zeros((), dtype=torch.float64)
    first, second = draw_roulette_pair(make_seed_key(0), counters, attempt=0, particles=5, template=template)
    frequencies = torch.maximum(first, second).bincount() / draw_count
    torch.testing.assert_close(frequencies, torch.arange(1, 6) / 15, atol=0.005, rtol=0)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_edges_and_leaders_follow_the_rewiring_rule(backend):
    particles = 9
    settings = create_settings(particles, iterations=60)
    engine = create_cpu_engine(settings, "dynamic", backend, dim=4)
    state = engine.state
    assert get_edges(state) == {frozenset((i, (i + 1) % particles)) for i in range(particles)}

    added_count = 0
    removed_count = 0
    run_engine(engine, ts.functions.rastrigin, 1)
    for _ in range(settings.iterations - 1):
        old_edges = get_edges(state)
        stall = state.stall[0].clone()
        is_stagnant = state.failure_count[0] > settings.failure_threshold
        positions = engine.propose_positions()
        edges = get_edges(state)

        for i, j in edges - old_edges:
            initiator, partner = (i, j) if stall[j] == 0 else (j, i)
            assert stall[partner] == 0
            assert is_stagnant[initiator]
            assert state.failure_count[0, initiator] == 0
        for i, j in old_edges - edges:
            assert is_stagnant[i]
            assert is_stagnant[j]
        for i in range(particles):
            neighborhood = {i}.union(*(edge for edge in edges if i in edge))
            assert state.leader[0, i] == min(neighborhood, key=lambda j: state.best_cost[0, j])

        added_count += len(edges - old_edges)
        removed_count += len(old_edges - edges)
        tell_costs(engine, ts.functions.rastrigin(positions).flatten())
    assert added_count > 5
    assert removed_count > 5
