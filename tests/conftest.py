"""Isolates the tests from the network and the user's files, and configures them for parallel runs."""

import gc
import logging
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch

# The node IDs of the tests that take longest start with these prefixes. Those tests run first, so that no
# xdist worker is idle at the end while another finishes a long test.
_SLOW_TEST_PREFIXES = (
    "tests/cuda/test_interpreter.py",
    "tests/problem/test_ray_actors.py",
    "tests/test_docs.py",
    "tests/test_examples.py",
    "tests/test_formats.py",
    "tests/test_process_pool.py",
)

_temporary_home = tempfile.TemporaryDirectory(prefix="torchswarm-tests-")


def _isolate_environment():
    """Keeps this process and its children offline, and out of the user's home except for the kernel cache."""
    cache_directory = os.environ.setdefault("TORCHSWARM_CACHE", os.path.expanduser("~/.cache/torchswarm"))
    os.environ.setdefault("MPLCONFIGDIR", str(Path(cache_directory, "matplotlib")))
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.pop("WANDB_API_KEY", None)
    for name in ("HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = _temporary_home.name


def _configure_hypothesis():
    try:
        from hypothesis import settings
    except ImportError:  # the CUDA tests also run where Hypothesis is not installed
        return
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
    settings.load_profile("seeded")


_isolate_environment()
_configure_hypothesis()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # there is already one worker per core

gc.set_threshold(100_000, 20, 100)  # with the default thresholds, full collections take 7% of the time

# A shell's background job ignores SIGINT, but some tests wait for a KeyboardInterrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# This logger's output depends on how long a compilation takes, and some tests assert that nothing is logged.
logging.getLogger("torchswarm.compiler.runtime.compilation_notice").disabled = True


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(_SLOW_TEST_PREFIXES))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
