"""Runs Python code in new processes."""

import os
import subprocess
import sys

TIMEOUT_SECONDS = 120


def start_python(code, cwd=None, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    """Asserts that `process` succeeds, and returns its stripped stdout and its stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr
    return stdout.strip(), stderr


def run_python(code, cwd=None, **environment):
    return wait_for_output(start_python(code, cwd, **environment))
