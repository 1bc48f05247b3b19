"""Tests once whether the Triton kernels agree with eager torch on a GPU, and caches the result.

The comparison runs in child processes. An invalid memory access corrupts a CUDA context permanently, and a
kernel that does not terminate can't be interrupted, so neither may happen in the user's process.

There are up to four child processes. ROCm, a compute capability below 7.0 and a missing Triton fail without
starting any.

The outcome is stored as `cuda_check_*` in the kernel cache. A pass or a wrong value is kept until the GPU,
driver, Python, torch, Triton, C compiler or kernel source changes. A timeout, after 10 minutes, is kept for a
day. An error, such as a missing C compiler or `Python.h`, is not kept.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import json
import logging
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import IO, NamedTuple

import torch

from torchswarm.compiler.runtime import cache
from torchswarm.threads import get_usable_thread_count

log = logging.getLogger(__name__)

MISMATCH_EXIT_CODE = 65  # of the comparison, if a kernel gave wrong values
_COMPARISON_ARGUMENTS = ("-m", "torchswarm.api.cuda_comparison")
_MIN_CAPABILITY = (7, 0)  # for relaxed atomics
_MAX_PROCESS_COUNT = 4  # each holds a CUDA context of about half a gigabyte
_TIMEOUT_SECONDS = 600  # nearly all of the time is compilation
_TIMEOUT_CACHE_SECONDS = 24 * 3600  # a timeout may only mean that the machine was busy
_KERNEL_PACKAGES = ("compiler", "fitting", "objectives", "policies", "swarm")


class _SelfTestResult(NamedTuple):
    fault: str | None
    cache_seconds: float  # 0 for an error, which the user may fix at any time


class _ChildProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    stdout: IO[str]
    stderr: IO[str]


@functools.cache
def find_triton_fault(gpu: torch.device) -> str | None:
    """The reason why the kernels can't be used on `gpu`, or None."""
    try:
        return _find_unsupported_feature(gpu) or _run_cached_comparison(gpu)
    except Exception as error:
        return f"the kernels could not be checked: {type(error).__name__}: {error}"


def _find_unsupported_feature(gpu: torch.device) -> str | None:
    if torch.version.hip:
        return "the kernels are written for CUDA, and this torch is built for ROCm"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    capability = torch.cuda.get_device_capability(gpu)
    if capability < _MIN_CAPABILITY:
        return "the kernels need compute capability {}.{}, not {}.{}".format(*_MIN_CAPABILITY, *capability)
    return None


def _run_cached_comparison(gpu: torch.device) -> str | None:
    entry_name = f"cuda_check_{_compute_fingerprint(gpu)}"
    if (content := cache.read_entry(entry_name)) is not None:
        entry = json.loads(content)
        if time.time() < entry["expires"]:
            return entry["fault"]
    log.warning("Checking the kernels on %s against eager torch, which compiles them first.", gpu)
    result = _run_comparison(gpu)
    if result.cache_seconds:
        entry = {"fault": result.fault, "expires": time.time() + result.cache_seconds}
        cache.write_entry(entry_name, json.dumps(entry).encode())
    return result.fault


def _run_comparison(gpu: torch.device) -> _SelfTestResult:
    """Divides the comparison's cases among child processes."""
    arguments = [*_COMPARISON_ARGUMENTS, str(gpu)]
    process_count = min(_MAX_PROCESS_COUNT, math.ceil(get_usable_thread_count() / 2))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with contextlib.ExitStack() as stack:
        children = [
            _start_child([*arguments, str(index), str(process_count)], stack)
            for index in range(process_count)
        ]
        for child in children:
            try:
                exit_code = child.process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                fault = f"the check of the kernels did not end in {_TIMEOUT_SECONDS} s"
                return _SelfTestResult(fault, _TIMEOUT_CACHE_SECONDS)
            if exit_code:
                reason = _read_last_line(child.stdout) or _read_last_line(child.stderr)
                fault = (
                    f"the kernels failed their check: {reason or f'exit status {exit_code}'}; "
                    f"to repeat the check, run python {' '.join(arguments)}"
                )
                return _SelfTestResult(fault, math.inf if exit_code == MISMATCH_EXIT_CODE else 0)
    return _SelfTestResult(None, math.inf)


def _start_child(arguments: list[str], stack: contextlib.ExitStack) -> _ChildProcess:
    """The child is killed when `stack` closes. Its output goes to files, as an unread pipe would block."""
    create_file = functools.partial(tempfile.TemporaryFile, "w+", errors="replace")
    stdout = stack.enter_context(create_file())
    stderr = stack.enter_context(create_file())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", *arguments]
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return _ChildProcess(process, stdout, stderr)


def _read_last_line(file: IO[str]) -> str:
    file.seek(0)
    return file.read().strip().rpartition("\n")[2]


def _compute_fingerprint(gpu: torch.device) -> str:
    """Hashes all that the result depends on. Triton builds its launchers with a C compiler and Python.h."""
    import triton

    root = Path(__file__).parents[1]
    sources = sorted(path for package in _KERNEL_PACKAGES for path in (root / package).rglob("*.py"))
    sources.append(root / "api" / "cuda_comparison.py")
    dependencies = (
        torch.cuda.get_device_name(gpu),
        torch.cuda.get_device_capability(gpu),
        _get_driver_version(),
        (torch.__version__, triton.__version__, sys.version),
        [shutil.which(name) for name in (os.environ.get("CC", "cc"), "gcc", "clang")],
        Path(sysconfig.get_path("include"), "Python.h").exists(),
        os.environ.get("TRITON_INTERPRET"),
        [path.read_bytes() for path in sources],
    )
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()[:24]


def _get_driver_version() -> tuple[int, str]:
    """The newest CUDA version that the driver supports, and the driver's release where Linux reports it."""
    cuda_version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
    release = ""
    with contextlib.suppress(OSError):
        release = Path("/proc/driver/nvidia/version").read_text()
    return cuda_version.value, release
