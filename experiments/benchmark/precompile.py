"""Fills the compilation caches in parallel before timing starts, as compilation dominates a GPU benchmark."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

import torchswarm as ts
from experiments.benchmark.contenders import CORE_COUNT, enable_jax_cache
from experiments.benchmark.contenders.variants import load_entry_point
from experiments.benchmark.tables import TORCHSWARM, Case, Contender

_GPU_BYTES_PER_WORKER = 6 * 2**30  # GPU memory that a worker needs for the largest workload


@contextlib.contextmanager
def precompile_contenders(cases: Iterable[Case], device: str) -> Iterator[None]:
    """Compile the contenders of `cases` in worker processes, and keep JAX's cache until the block exits.

    Does nothing on a CPU, or if there are resources for only one worker. JAX reads the location of its
    cache at import, so it must not have been imported yet.
    """
    worker_count = count_workers(device)
    if worker_count < 2:
        yield
        return

    peer_contenders, torchswarm_contenders = _partition_contenders(cases)
    with tempfile.TemporaryDirectory() as cache_directory:
        enable_jax_cache(cache_directory)
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
            for contender in peer_contenders:
                pool.submit(compile_variants, contender)
            # Triggers torchswarm's GPU self-test once, which every worker would otherwise repeat.
            ts.functions.sphere(torch.zeros(1, device=device))
            for contender in reversed(torchswarm_contenders):
                pool.submit(compile_variants, contender)
        yield


def count_workers(device: str) -> int:
    if device != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info()
    return min(CORE_COUNT, free_bytes // _GPU_BYTES_PER_WORKER)


def _partition_contenders(cases: Iterable[Case]) -> tuple[list[Contender], list[Contender]]:
    """Return the distinct contenders of `cases`: first the peers, then those that run torchswarm."""
    columns = {contender: column for case in cases for column, contender in case.contenders.items()}
    peer_contenders = []
    torchswarm_contenders = []
    for contender, column in columns.items():
        if column.startswith(TORCHSWARM):
            torchswarm_contenders.append(contender)
        else:
            peer_contenders.append(contender)
    return peer_contenders, torchswarm_contenders


def compile_variants(contender: Contender) -> None:
    """Run in a worker. An exception is discarded: it recurs, and is reported, when `contender` is timed."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already occupy all cores
    variants = load_entry_point(contender.entry_point)(contender.workload)
    for prepare_call in variants.values():
        prepare_call()
    torch.cuda.empty_cache()
