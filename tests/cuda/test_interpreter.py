"""Runs the kernel tests in Triton's interpreter, which needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = TEST_DIRECTORY.parents[1]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="already running in the interpreter")
@pytest.mark.parametrize(
    "filename",
    [
        "test_task_kernels.py",
        "test_swarm_kernels.py",
        "test_wide_rollouts.py",
        "test_policy_search.py",
        "test_fit_kernels.py",
    ],
)
def test_kernels_match_reference_in_interpreter(filename):
    """Triton chooses between compiling and interpreting at import time, so this test needs a subprocess."""
    pytest_options = ["-q", "-m", "not cuda", "--tb=short", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", str(TEST_DIRECTORY / filename), *pytest_options]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    process = subprocess.run(command, env=environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
