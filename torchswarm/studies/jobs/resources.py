"""Divides one machine's cores and GPUs between the jobs of a sweep.

With the `joblib` launcher, a job gets an equal part of the cores, or `threads`, and one GPU. With `local`, it
gets GPUs only if `hydra.launcher.gpus_per_node` is set. Jobs wait for a free GPU, or for a free core with
`device=cpu`.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from torchswarm.studies.config.schema import Config
from torchswarm.studies.store import layout

# The launching process stores its thread count in this variable, as joblib lowers that of the workers.
CORE_COUNT_VARIABLE = "TORCHSWARM_CORES"

_POLL_INTERVAL_SECONDS = 0.2  # between two attempts to acquire a slot


class Allocation(NamedTuple):
    slot_count: int  # the number of jobs that run concurrently
    threads_per_job: int


def compute_allocation(
    core_count: int, gpu_count: int, max_jobs: int | None, requested_threads: int | None
) -> Allocation:
    """Allow at most one job per GPU and one thread per core. `gpu_count` is 0 for jobs on the CPU."""
    limits = [core_count // (requested_threads or 1)]
    if gpu_count:
        limits.append(gpu_count)
    if max_jobs:
        limits.append(max_jobs)
    slot_count = max(1, min(limits))
    return Allocation(slot_count, requested_threads or max(1, core_count // slot_count))


@contextmanager
def reserve_resources(
    config: Config, launcher_config: Mapping[str, Any], sweep_directory: Path, job_count: int | None
) -> Iterator[Config]:
    """Wait for a free slot, and yield `config` with that slot's thread count and GPU.

    `launcher_config` is `hydra.launcher`. `job_count` is the sweep's number of jobs, if known.
    """
    launcher_class = launcher_config["_target_"].rpartition(".")[2]
    if launcher_class == "SlurmLauncher":  # Slurm allocates the cores, and exposes only the job's own GPUs
        yield replace(config, threads=config.threads or launcher_config["cpus_per_task"])
        return
    if launcher_class not in ("JoblibLauncher", "LocalLauncher"):
        yield config
        return
    core_count = int(os.environ.get(CORE_COUNT_VARIABLE) or torch.get_num_threads())
    gpu_count = _count_usable_gpus(config.device)
    job_limits = [limit for limit in (job_count, launcher_config.get("n_jobs")) if limit and limit > 0]
    max_jobs = min(job_limits, default=None)
    cores_per_job = config.threads or config.actors
    if cores_per_job is None and config.workers is not None:
        cores_per_job = config.build_execution().workers
    allocation = compute_allocation(core_count, gpu_count, max_jobs, cores_per_job)
    lock_directory = sweep_directory / layout.METADATA_DIRECTORY / "slots"
    with _acquire_slot(lock_directory, allocation.slot_count) as slot_index:
        device = f"{config.device}:{slot_index}" if gpu_count > 1 else config.device
        yield replace(config, threads=allocation.threads_per_job, device=device)


def _count_usable_gpus(device: str) -> int:
    if device in ("auto", "cuda"):
        return torch.cuda.device_count()
    return 1 if ":" in device else 0


@contextmanager
def _acquire_slot(lock_directory: Path, slot_count: int) -> Iterator[int]:
    """Hold one of `slot_count` file locks. The operating system releases the lock of a killed job."""
    lock_directory.mkdir(parents=True, exist_ok=True)
    while True:
        for slot_index in range(slot_count):
            try:
                lock = filelock.FileLock(lock_directory / str(slot_index)).acquire(blocking=False)
            except filelock.Timeout:
                continue
            with lock:
                yield slot_index
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
