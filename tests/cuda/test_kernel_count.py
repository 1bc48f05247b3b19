"""Each distinct kernel takes seconds to compile, so the kernel count must not grow with each new size."""

import functools
import itertools

import numpy as np
import pytest
import torch

import torchswarm as ts
from torchswarm.compiler.backends.triton import kernel
from torchswarm.training.problems import general_curriculum


@pytest.fixture
def submitted_kernels(monkeypatch):
    """The set of kernels that Triton would compile. Nothing is compiled or launched."""
    kernels = set()

    def record_kernel(function, grid_size, arguments, options):
        kernels.add(function)

    monkeypatch.setattr(kernel, "submit_kernel", record_kernel)
    with ts.use_backend("triton"):
        yield kernels


def run_search(dim, particles, topology):
    bounds = np.tile([-1, 1], (dim, 1))
    ts.minimize(ts.functions.sphere, bounds, particles=particles, iterations=2, topology=topology)


def build_neighbor_table(particles, degree):
    return torch.zeros(particles, degree, dtype=torch.int64)


def test_few_sizes_cover_every_kernel_of_the_curriculum(submitted_kernels):
    """Each objective function has its own kernels, so testing one function is enough."""
    for dim, particles in itertools.product((1, 3, 4, 7, 8, 31, 32, 300), (12, 2000)):
        run_search(dim, particles, "local")
    initial_kernel_count = len(submitted_kernels)

    training_problems = general_curriculum.draw_problems(np.random.default_rng(0), 90, 1)
    curriculum_sizes = {(drawn.problem.domain.dim, drawn.settings.particles) for drawn in training_problems}
    for dim, particles in curriculum_sizes:
        run_search(dim, particles, "local")
    assert len(submitted_kernels) == initial_kernel_count
    assert 0 < initial_kernel_count < len(curriculum_sizes)


@pytest.mark.parametrize(
    "sizes",
    [[(21, 301), (222, 4000)], [(1501, 133), (2047, 129)], [(2052, 129), (9000, 200), (60_000, 131)]],
    ids=str,
)
def test_large_swarm_sizes_are_not_compile_time_constants(submitted_kernels, sizes):
    kernel_counts = set()
    for degree, (dim, particles) in enumerate(sizes, start=1):
        custom_topology = ts.Topology("graph", functools.partial(build_neighbor_table, degree=degree))
        run_search(dim, particles, custom_topology)
        run_search(dim, particles, "dynamic")
        kernel_counts.add(len(submitted_kernels))
    assert len(kernel_counts) == 1
