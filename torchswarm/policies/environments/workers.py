"""Distributes a batch of episodes over this process and a pool. An idle process takes the next job."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import psutil
from joblib.externals.loky.backend import get_context

from torchswarm.policies.environments.runner import EpisodeBatch, EpisodeRows, EpisodeRunner
from torchswarm.process_pool import ProcessPool, Worker, can_start_workers
from torchswarm.threads import get_usable_thread_count, use_threads

log = logging.getLogger(__name__)

# The time spent in episodes before workers start, which is costly because each imports torch. Empirical.
_POOL_DELAY_SECONDS = 1.0
# The available memory that each worker requires. Empirical.
_WORKER_BYTES = 2**29
# The length of a probe episode, once every worker has run a whole one. Empirical.
_PROBE_STEPS = 4


class JobCounter:
    """The index of the next job and a cancellation flag, in shared memory."""

    def __init__(self) -> None:
        context = get_context()
        self._lock = context.Lock()
        self._next_job = context.RawValue("q", 0)
        self._cancelled = context.RawValue("b", False)

    def __getstate__(self) -> tuple[Any, bytes]:
        """Only multiprocessing's own pickler can send shared memory."""
        return self._lock, bytes(ForkingPickler.dumps((self._next_job, self._cancelled)))

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        self._lock, shared_values = state
        self._next_job, self._cancelled = ForkingPickler.loads(shared_values)

    def reset(self) -> None:
        self._next_job.value = 0

    def cancel(self) -> None:
        self._cancelled.value = True

    def is_cancelled(self) -> bool:
        return bool(self._cancelled.value)

    def take_jobs(self, job_count: int) -> Iterator[int]:
        """Yields job indices below `job_count`. Each index goes to exactly one process."""
        while True:
            with self._lock:
                job = self._next_job.value
                self._next_job.value = job + 1
            if job >= job_count:
                return
            yield job


class EpisodeWorkers:
    """Runs episodes in this process until workers are ready. No result depends on which process runs it.

    A worker imports Gymnasium again, without any patch that the user has applied. Every process therefore
    also runs the batch's first episode as a probe, and the pool is disabled if the results differ.
    """

    def __init__(self, runner: EpisodeRunner, is_enabled: bool) -> None:
        self._runner = runner
        self._is_enabled = is_enabled
        self._owner_process_id = os.getpid()
        self._pool: ProcessPool | None = None
        self._counter: JobCounter | None = None
        self._max_workers = 0
        self._elapsed_seconds = 0.0
        self._probed_workers: set[Worker] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return EpisodeWorkers, (self._runner, self._is_enabled)

    def run_batch(self, batch: EpisodeBatch) -> EpisodeRows:
        start_time = time.perf_counter()
        workers = self._get_ready_workers(batch)
        rows = None
        if workers:
            rows = self._distribute_batch(batch, workers)
        if rows is None:
            rows = self._runner.run_jobs(batch, iter(range(batch.seeds.size)))
        self._elapsed_seconds += time.perf_counter() - start_time
        return rows

    def close(self) -> None:
        """Cancels the running jobs and stops the workers. A forked process only drops its references."""
        if self._pool and self._counter and self._owner_process_id == os.getpid():
            self._counter.cancel()
            self._pool.close()
        self._pool = None
        self._counter = None
        self._elapsed_seconds = 0.0
        self._probed_workers.clear()

    def _get_ready_workers(self, batch: EpisodeBatch) -> list[Worker]:
        """Starts any missing workers in the background, and returns those that have finished starting."""
        worker_count = min(get_usable_thread_count(), batch.seeds.size) - 1
        if worker_count < 1 or not self._is_enabled or self._elapsed_seconds < _POOL_DELAY_SECONDS:
            return []
        if not can_start_workers():
            return []
        if self._pool is None:
            self._counter = JobCounter()
            probe = _build_probe(batch, _PROBE_STEPS)
            self._pool = ProcessPool(
                functools.partial(_open_worker_state, self._runner, self._counter, probe)
            )
            self._max_workers = psutil.virtual_memory().available // _WORKER_BYTES
        self._pool.start_workers(min(worker_count, self._max_workers))
        for worker in self._pool.workers:
            if worker.startup.done() and not worker.is_ready:
                self._disable_pool(f"a worker failed to start: {worker.startup.exception()}")
                return []
        return [worker for worker in self._pool.workers if worker.is_ready][:worker_count]

    def _distribute_batch(self, batch: EpisodeBatch, workers: list[Worker]) -> EpisodeRows | None:
        """Returns None if the probes differ. A worker's first probe is a whole episode."""
        assert self._counter is not None
        probe_steps = _PROBE_STEPS if self._probed_workers.issuperset(workers) else batch.step_limit
        self._probed_workers.update(workers)
        self._counter.reset()
        process_count = len(workers) + 1
        arguments = (batch, probe_steps, process_count)
        futures = [worker.submit(_run_probe_and_jobs, *arguments) for worker in workers]
        with use_threads(1):
            expected_probe, rows = _run_probe_and_jobs((self._runner, self._counter), *arguments)
        for future in futures:
            probe, worker_rows = future.result()
            if not np.array_equal(probe, expected_probe, equal_nan=True):
                self._disable_pool("a worker's result for the same episode differs from this process's")
                return None
            rows |= worker_rows
        return rows

    def _disable_pool(self, reason: str) -> None:
        log.warning("%s runs in one process, because %s", self._runner.name, reason)
        self._is_enabled = False
        self.close()


@contextlib.contextmanager
def _open_worker_state(
    runner: EpisodeRunner, counter: JobCounter, batch: EpisodeBatch
) -> Iterator[tuple[EpisodeRunner, JobCounter]]:
    runner.get_inference(batch)  # compiles the network's kernel before the worker counts as ready
    with contextlib.closing(runner):
        yield runner, counter


def _build_probe(batch: EpisodeBatch, step_limit: int) -> EpisodeBatch:
    """Returns the first episode of `batch`, truncated to `step_limit`."""
    step_limit = min(step_limit, batch.step_limit)
    return batch._replace(weights=batch.weights[:1], seeds=batch.seeds[:1, :1], step_limit=step_limit)


def _run_probe_and_jobs(
    state: tuple[EpisodeRunner, JobCounter], batch: EpisodeBatch, probe_steps: int, process_count: int
) -> tuple[np.ndarray, EpisodeRows]:
    """Returns the probe's row, and the rows of the jobs that this process took."""
    runner, counter = state
    probe_rows = runner.run_jobs(_build_probe(batch, probe_steps), iter([0]), 1, counter.is_cancelled)
    jobs = counter.take_jobs(batch.seeds.size)
    return probe_rows[0], runner.run_jobs(batch, jobs, process_count, counter.is_cancelled)
