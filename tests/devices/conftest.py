"""Fixtures that install the fake GPU."""

import pytest
import torch

from tests.devices import fake_gpu
from torchswarm.compiler.runtime import dispatch
from torchswarm.devices import self_test


@pytest.fixture
def clear_device_caches():
    """A function that clears this process's cached device checks. It also runs before and after the test."""

    def clear_caches():
        dispatch._select_backend.cache_clear()
        dispatch._passes_triton_checks.cache_clear()
        self_test.find_triton_fault.cache_clear()

    clear_caches()
    yield clear_caches
    clear_caches()


@pytest.fixture
def unchecked_gpu(monkeypatch, clear_device_caches):
    """The fake GPU, whose first use starts the self-test."""
    if torch.cuda.is_available():
        pytest.skip("the fake GPU needs a machine without a CUDA device")
    with fake_gpu.install_fake_gpu(monkeypatch):
        yield fake_gpu.GPU


@pytest.fixture
def gpu(unchecked_gpu, monkeypatch):
    """The fake GPU, on which the Triton check fails, so that everything runs in eager torch."""
    monkeypatch.setattr(dispatch, "triton_checks", [lambda device: "the GPU is fake"])
    return unchecked_gpu
