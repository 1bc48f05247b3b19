"""A joblib backend with one loky executor per worker.

In the shared executor that joblib uses by default, one killed worker terminates all other workers.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.core.utils import JobReturn
from joblib import cpu_count
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.parallel import BatchedCalls, ThreadingBackend

from torchswarm.studies.jobs.isolation import report_terminated_job


class IsolatedBackend(ThreadingBackend):
    """Each of joblib's threads submits jobs to its own process, and replaces the process after a crash."""

    uses_threads = False
    supports_sharedmem = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._executors: dict[int, ProcessPoolExecutor] = {}  # by thread ID
        self._lock = threading.Lock()
        self._is_terminated = False

    def submit(self, func: BatchedCalls, callback: Callable[..., None] | None = None) -> Any:
        return super().submit(partial(self._run_batch, func), callback)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._shut_down(kill_workers=True)

    def terminate(self) -> None:
        self._shut_down(kill_workers=False)

    def _shut_down(self, kill_workers: bool) -> None:
        with self._lock:
            self._is_terminated = True
        for executor in list(self._executors.values()):
            executor.shutdown(kill_workers=kill_workers)
        super().terminate()

    def _run_batch(self, batch: BatchedCalls) -> list[JobReturn]:
        return [self._run_job(partial(function, *args, **kwargs)) for function, args, kwargs in batch.items]

    def _run_job(self, job: Callable[[], JobReturn]) -> JobReturn:
        try:
            return self._get_executor().submit(job).result()
        except BrokenProcessPool as error:
            self._executors.pop(threading.get_ident()).shutdown()
            return report_terminated_job(error)

    def _get_executor(self) -> ProcessPoolExecutor:
        """Return the calling thread's executor, which is created on first use."""
        thread_id = threading.get_ident()
        with self._lock:
            if self._is_terminated:
                raise RuntimeError("the sweep was interrupted before this job started")
            if thread_id not in self._executors:
                self._executors[thread_id] = ProcessPoolExecutor(max_workers=1, env=self._get_thread_limits())
            return self._executors[thread_id]

    def _get_thread_limits(self) -> dict[str, str]:
        """Return OMP_NUM_THREADS and similar variables for a worker, as joblib sets them for loky."""
        thread_count = str(max(1, cpu_count() // self._n_jobs))
        return {name: os.environ.get(name, thread_count) for name in self.MAX_NUM_THREADS_VARS}
