"""Tests that take `device` run on a GPU or, with TRITON_INTERPRET=1, in the interpreter on CPU tensors."""

import os

import pytest

pytest.importorskip("triton")

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if _IS_INTERPRETED:
    from tests.cuda import interpreter_patches

    interpreter_patches.apply_patches()


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    if _IS_INTERPRETED:
        metafunc.parametrize("device", ["cpu"])
    else:
        metafunc.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture
def large_swarm_path(monkeypatch):
    """Sends even a dozen particles down the path of large swarms, with one kernel per group of phases.

    Each thread block then processes several blocks of rows.
    """
    from torchswarm.compiler.backends.triton import driver

    monkeypatch.setattr(driver, "_SMALL_RUN_ELEMENTS", 0)
    monkeypatch.setattr(driver, "TILE_SIZE", 2)
    monkeypatch.setattr(driver, "_MAX_GRID_SIZE", 4)
