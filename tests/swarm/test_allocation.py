"""The size of a swarm's state."""

import pytest

from tests.engines import compute_final_state, create_cpu_engine, create_settings
from torchswarm.compiler.ir import records
from torchswarm.swarm.allocation import estimate_state_bytes

BASE_SIZES = {"particles": 40, "runs": 3, "iterations": 100, "dim": 30}


def measure_state_bytes(dim, **sizes):
    """Returns the actual and the estimated size of a state with the dynamic topology and a log."""
    settings = create_settings(**sizes, record_curve=True)
    tensors = records.get_leaves(create_cpu_engine(settings, "random", dim=dim).state)
    actual_bytes = sum(tensor.nbytes for tensor in tensors.values())
    return actual_bytes, estimate_state_bytes(settings, dim, dynamic=True)


def test_large_swarm_has_no_tensor_of_quadratic_size():
    particles = 50_000
    state = compute_final_state(create_settings(particles, iterations=5), "random", dim=2)
    assert max(tensor.numel() for tensor in state.values()) <= 9 * particles


@pytest.mark.parametrize("size_name", BASE_SIZES)
def test_memory_grows_at_most_linearly_and_stays_within_the_estimate(size_name):
    large_sizes = BASE_SIZES | {size_name: 10 * BASE_SIZES[size_name]}
    base_bytes, base_estimate = measure_state_bytes(**BASE_SIZES)
    large_bytes, large_estimate = measure_state_bytes(**large_sizes)
    assert base_bytes <= base_estimate
    assert large_bytes <= large_estimate
    assert large_bytes <= 10 * base_bytes
