"""The fixed topologies, and the graphs that users pass."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.swarm.topologies import TOPOLOGIES, build_graph_topology

ADJACENCY_LISTS = [[2], [], [0, 1]]


@given(st.integers(1, 200))
def test_fixed_graphs_are_symmetric_at_every_size(particles):
    for name in ("local", "von_neumann"):
        table = TOPOLOGIES[name].build_neighbor_table(particles)
        edges = {(i, j) for i, row in enumerate(table.tolist()) for j in row}
        assert edges == {(j, i) for i, j in edges}


def test_adjacency_lists_and_adjacency_matrix_give_the_same_table():
    matrix = torch.tensor([[False, False, True], [False, False, False], [True, True, False]])
    table_from_lists = build_graph_topology(ADJACENCY_LISTS).neighbours(3)
    table_from_matrix = build_graph_topology(matrix).neighbours(3)
    assert table_from_lists.equal(table_from_matrix)


def test_leaders_follow_a_user_graph():
    swarm = ts.Swarm([(0, 1)], particles=3, topology=ADJACENCY_LISTS)
    swarm.ask()
    swarm.tell([3, 1, 2])
    swarm.ask()
    assert swarm.engine.state.leader.tolist() == [[2, 1, 1]]
