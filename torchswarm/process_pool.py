"""A pool of local worker processes, on loky.

A worker is a new interpreter, so it inherits no lock or thread. It does not import the main script, which
therefore needs no `__main__` guard, and cloudpickle sends it lambdas and closures. Each worker has its own
executor, because loky fails all of an executor's calls when one of its processes dies or is killed.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import psutil

# The standalone `loky` replaces joblib's process context on import, which breaks the user's joblib calls.
from joblib.externals import loky

StateFactory = Callable[[], AbstractContextManager[Any]]

# The time that workers get to close their state before they are killed. Empirical.
_CLOSE_TIMEOUT_SECONDS = 5.0
# The interval at which a worker checks that its parent is running. Empirical.
_PARENT_POLL_SECONDS = 0.2
# The option of Linux's prctl(2) that sets the signal which a process receives when its parent exits.
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREAD_LIBRARIES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA", "NUMEXPR")
_SINGLE_THREAD_VARIABLES = {f"{library}_NUM_THREADS": "1" for library in _THREAD_LIBRARIES}
_SINGLE_THREAD_VARIABLES["VECLIB_MAXIMUM_THREADS"] = "1"
# With this, importing the package does not import torch, which would take most of a worker's startup.
_LAZY_IMPORT_VARIABLES = {"TORCHSWARM_LAZY_IMPORTS": "1"}

# Used in worker processes only.
_worker_state: Any = None
_worker_exit_stack = ExitStack()


def can_start_workers() -> bool:
    """Returns False in a daemonic process, which multiprocessing does not allow to have children."""
    return not multiprocessing.current_process().daemon


class Worker:
    """One process, which starts in the background and runs calls in order."""

    def __init__(self, create_state: StateFactory) -> None:
        self._executor = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=_initialize_worker,
            initargs=(os.getpid(), create_state),
            env=_SINGLE_THREAD_VARIABLES | _LAZY_IMPORT_VARIABLES,
        )
        launch = _get_launcher(os.getpid()).submit(self._executor.submit, os.getpid)
        self.startup: Future[int] = launch.result()  # resolves to the worker's process ID

    @property
    def is_ready(self) -> bool:
        return self.startup.done() and self.startup.exception() is None

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Calls `function(state, *arguments)`. If the process dies, the result is a `BrokenProcessPool`."""
        return self._executor.submit(_call_with_state, function, *arguments)

    def kill(self) -> None:
        """Kills the process and its descendants, without closing its state."""
        self._executor.shutdown(kill_workers=True)


class ProcessPool:
    """Workers that each enter the context manager `create_state()` at startup, and exit it when they stop.

    The workers stop on `close`, when the pool is garbage collected, and when this process exits or is killed.
    """

    def __init__(self, create_state: StateFactory) -> None:
        self._create_state = create_state
        self.workers: list[Worker] = []

    def start_workers(self, worker_count: int) -> None:
        """Grows the pool to `worker_count`, without waiting until the new workers are ready."""
        while len(self.workers) < worker_count:
            self.workers.append(Worker(self._create_state))

    def close(self) -> None:
        """Stops all workers. A worker still busy after `_CLOSE_TIMEOUT_SECONDS` does not close its state."""
        with ExitStack() as stack:
            pending = []
            while self.workers:
                worker = self.workers.pop()
                stack.callback(worker.kill)
                if worker.is_ready:
                    with suppress(RuntimeError):  # the worker has died, or the interpreter is exiting
                        pending.append(worker.submit(_close_state))
            wait(pending, _CLOSE_TIMEOUT_SECONDS)


@functools.cache
def _get_launcher(process_id: int) -> ThreadPoolExecutor:
    """Returns the thread that launches workers, which lives as long as the process `process_id`.

    Linux sends a worker its parent-death signal when the thread that launched the worker ends.
    """
    return ThreadPoolExecutor(1, "torchswarm-launcher", initializer=_block_stop_signals)


def _block_stop_signals() -> None:
    """Workers inherit this thread's signal mask, which protects them until their handlers are installed."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _initialize_worker(parent_process_id: int, create_state: StateFactory) -> None:
    global _worker_state
    _exit_with_parent(parent_process_id)
    _ignore_stop_signals()
    # loky would replace a worker whose memory grows by 300 MB, and the worker's state would be lost.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    atexit.register(_worker_exit_stack.close)
    _worker_state = _worker_exit_stack.enter_context(create_state())


def _exit_with_parent(parent_process_id: int) -> None:
    """Arranges for this worker to exit when the process `parent_process_id` does."""
    if sys.platform == "linux":  # unlike the thread below, this works while native code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_poll_parent, args=(parent_process_id,), daemon=True).start()


def _poll_parent(parent_process_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_process_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _ignore_stop_signals() -> None:
    """Terminals and schedulers signal a whole process group, and the parent decides whether to stop."""
    for signal_number in _STOP_SIGNALS:
        # SIG_IGN would be inherited by programs that the worker runs.
        signal.signal(signal_number, lambda *_: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _call_with_state[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(_worker_state, *arguments)


def _close_state(state: object) -> None:
    _worker_exit_stack.close()
    sys.stdout.flush()
