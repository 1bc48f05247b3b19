"""Startup costs, each timed in a new Python process."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.benchmark.contenders.variants import (
    ElapsedTime,
    TimedCall,
    Variants,
    build_single_variant,
    load_entry_point,
    warm_up_call,
)
from experiments.benchmark.workloads import StartupWorkload, Workload

_REPOSITORY_ROOT = Path(__file__).parents[3]

_IMPORT_SCRIPT = """
import time, torch
start_time = time.perf_counter()
import torchswarm
print(time.perf_counter() - start_time)
"""

# The script prints the time of its first result, so that the interpreter's shutdown is not measured.
_FIRST_RESULT_SCRIPT = """
import pickle, sys, time
from experiments.benchmark.contenders.variants import load_entry_point
workload = pickle.load(sys.stdin.buffer)
variants = load_entry_point(workload.entry_point)(workload.inner_workload)
prepare_call = next(iter(variants.values()))
call = prepare_call()
call()
print(time.time())
"""


def build_import_variants(_workload: Workload) -> Variants:
    """Time `import torchswarm` in a process that has already imported torch."""
    return build_single_variant(lambda: ElapsedTime(_run_script(_IMPORT_SCRIPT)), warm_up=False)


def build_first_result_variants(workload: StartupWorkload) -> Variants:
    """Time a new process until the first variant of `workload.entry_point` returns a result."""
    # A missing library raises ModuleNotFoundError here. In the child, it would look like any other failure.
    load_entry_point(workload.entry_point)

    def time_with_empty_cache() -> ElapsedTime:
        with TemporaryDirectory() as cache_directory:
            return _time_first_result(workload, cache_directory)

    def prepare_warm_cache() -> TimedCall:
        cache_directory = TemporaryDirectory()  # deleted when the returned call is garbage collected
        return warm_up_call(lambda: _time_first_result(workload, cache_directory.name))

    if workload.warm_cache:
        return {"": prepare_warm_cache}
    return build_single_variant(time_with_empty_cache, warm_up=False)


def _time_first_result(workload: StartupWorkload, cache_directory: str) -> ElapsedTime:
    start_time = time.time()
    result_time = _run_script(_FIRST_RESULT_SCRIPT, pickle.dumps(workload), TORCHSWARM_CACHE=cache_directory)
    return ElapsedTime(result_time - start_time)


def _run_script(script: str, stdin: bytes = b"", **environment_variables: str) -> float:
    """Run the Python source `script` in the repository root, and return the last number that it prints."""
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=stdin,
        capture_output=True,
        cwd=_REPOSITORY_ROOT,
        env=os.environ | environment_variables,
    )
    if process.returncode != 0:
        error_lines = process.stderr.decode(errors="replace").strip().splitlines()
        if error_lines:
            raise RuntimeError(error_lines[-1])
        raise RuntimeError(f"the child process exited with code {process.returncode}")
    return float(process.stdout.split()[-1])
