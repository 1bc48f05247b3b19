"""Interaction networks and interaction diversity (Oliveira et al.).

`leaders[t, i]` is the index of particle i's best neighbor at iteration t, which may be i. Shapes use
R trials, T iterations and N particles.

Entry (i, j) of an interaction network counts the iterations of a window in which j ≠ i led i. It is
symmetrized, and divided by twice the window's length. The diversity is the weight of the network's maximum
spanning tree divided by N. It is averaged over trials and over windows of 2%, 4% and 10% of the run, at up to
50 points.
"""

import math
from itertools import pairwise

import numpy as np

# The paper does not give the windows of its diversity, so these two are torchswarm's choice.
MAX_MEASUREMENTS = 50  # of the diversity, evenly spaced over a run
WINDOW_BLOCK_COUNTS = (1, 2, 5)  # in intervals between measurements: 20, 40 and 100 of 1,000 iterations
_WINDOW_EDGE_TENTHS = (0, 1, 2, 3, 10)  # the paper's networks: iterations 0-99, 100-199, 200-299, 300-999
_MAX_CHUNK_ENTRIES = 1 << 18  # network entries per chunk of trials: 1 MiB as int32, which stays in cache


def get_paper_windows(iteration_count: int) -> list[tuple[int, int]]:
    """Return half-open windows over 0-10%, 10-20%, 20-30% and 30-100% of a run, omitting empty ones."""
    edges = sorted({iteration_count * tenths // 10 for tenths in _WINDOW_EDGE_TENTHS})
    return list(pairwise(edges))


def build_network(leaders: np.ndarray) -> np.ndarray:
    """Map `leaders` `[T, N]` to `[N, N]`: entry (i, j) counts the iterations in which i followed j ≠ i."""
    return _build_block_networks(leaders[None], len(leaders))[0, 0]


def compute_diversity(networks: np.ndarray, window_length: np.ndarray | int) -> np.ndarray:
    """Return the diversity `[...]` of `networks` `[..., N, N]`, each counted over `window_length` iterations.

    The diversity is 1 − A/N, where A is the area under the number of components that remain after removing
    the symmetrized, normalized edges of weight ≤ τ, for τ in [0, 1]. That number is N minus the number of
    edges of a maximum spanning tree that weigh more than τ. So N − A is the tree's weight.
    """
    particle_count = networks.shape[-1]
    weights = (networks + networks.swapaxes(-1, -2)).reshape(-1, particle_count, particle_count)
    tree_weights = _compute_spanning_tree_weights(weights).reshape(networks.shape[:-2])
    return tree_weights / (2 * window_length * particle_count)


def compute_diversity_curve(leaders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map `leaders` `[R, T, N]` to iteration counts `[W]` and the trials' mean diversity at each, `[W]`."""
    if leaders.ndim != 3 or 0 in leaders.shape:
        raise ValueError(f"leaders must be [trials, iterations, particles], got shape {leaders.shape}")
    trial_count, iteration_count, particle_count = leaders.shape
    block_length = math.ceil(iteration_count / MAX_MEASUREMENTS)
    edges = np.append(np.arange(0, iteration_count, block_length), iteration_count)
    stop_indices = np.arange(1, len(edges))
    total = np.zeros(len(stop_indices))
    chunk_size = max(1, _MAX_CHUNK_ENTRIES // (len(edges) * particle_count**2))
    for chunk_start in range(0, trial_count, chunk_size):
        blocks = _build_block_networks(leaders[chunk_start : chunk_start + chunk_size], block_length)
        cumulative = np.pad(blocks.cumsum(axis=1, dtype=np.int32), ((0, 0), (1, 0), (0, 0), (0, 0)))
        for block_count in WINDOW_BLOCK_COUNTS:
            start_indices = np.maximum(stop_indices - block_count, 0)
            networks = cumulative[:, 1:] - cumulative[:, start_indices]
            total += compute_diversity(networks, edges[1:] - edges[start_indices]).sum(axis=0)
    return edges[1:], total / (trial_count * len(WINDOW_BLOCK_COUNTS))


def _build_block_networks(leaders: np.ndarray, block_length: int) -> np.ndarray:
    """Map `leaders` `[R, T, N]` to `[R, blocks, N, N]`, with a network per `block_length` iterations."""
    trial_count, iteration_count, particle_count = leaders.shape
    if leaders.min() < 0 or leaders.max() >= particle_count:
        raise ValueError(f"leaders must be in 0..{particle_count - 1}, got {leaders.min()}..{leaders.max()}")
    block_count = math.ceil(iteration_count / block_length)
    block_indices = np.arange(trial_count)[:, None] * block_count + np.arange(iteration_count) // block_length
    particle_indices = np.arange(particle_count)
    flat_indices = (block_indices[..., None] * particle_count + particle_indices) * particle_count + leaders
    shape = (trial_count, block_count, particle_count, particle_count)
    networks = np.bincount(flat_indices.ravel(), minlength=math.prod(shape)).reshape(shape)
    networks[..., particle_indices, particle_indices] = 0
    return networks


def _compute_spanning_tree_weights(weights: np.ndarray) -> np.ndarray:
    """Return the weight of a maximum spanning tree of each graph in `weights` `[G, N, N]` (Prim's algorithm).

    A missing edge has weight 0, so a disconnected graph gives the weight of its spanning forest.
    """
    graph_count, node_count, _ = weights.shape
    graph_indices = np.arange(graph_count)
    is_unvisited = np.ones((graph_count, node_count), dtype=bool)
    max_edge_weights = np.zeros_like(weights[:, 0])  # from the tree to each node
    tree_weights = np.zeros(graph_count)
    for _ in range(node_count):
        next_nodes = np.where(is_unvisited, max_edge_weights, -1).argmax(axis=1)
        tree_weights += max_edge_weights[graph_indices, next_nodes]
        is_unvisited[graph_indices, next_nodes] = False
        np.maximum(max_edge_weights, weights[graph_indices, next_nodes], out=max_edge_weights)
    return tree_weights
