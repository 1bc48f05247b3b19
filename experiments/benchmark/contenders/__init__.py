"""Each library's implementation of the workloads. A module is imported only when it is measured.

`variants` defines the interface of an entry point. Importing this package sets the environment variables
that the peers read at import.
"""

import os
from pathlib import Path

# XLA compiles a CPU loop into a single kernel only if one pass accesses fewer bytes than this threshold.
# With the default of 1 KiB, every loop in this package pays for one dispatch per operation. With much more
# than this empirical value, large operations are no longer multithreaded.
_XLA_SMALL_LOOP_BYTES = 4 * 2**20


def enable_jax_cache(cache_directory: str) -> None:
    """Make JAX store every executable in `cache_directory`, in the processes that import JAX later."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _set_peer_environment() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with torch
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(CORE_COUNT))  # lets JAX shard a batch over the cores
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in xla_flags:
        loop_option = f"xla_cpu_small_while_loop_byte_threshold={_XLA_SMALL_LOOP_BYTES}"
        os.environ["XLA_FLAGS"] = f"{xla_flags} --xla_backend_extra_options={loop_option}".strip()
    os.environ["LOG_CFG"] = str(Path(__file__).with_name("pyswarms_logging.yaml"))


CORE_COUNT = _count_cores()
_set_peer_environment()
