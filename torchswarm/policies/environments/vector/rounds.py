"""Assigns a batch of episodes to the slots and seeds of consecutive rounds."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np


class EpisodeRound(NamedTuple):
    jobs: np.ndarray  # the flat index of the episode in each of the first slots; the other slots are padding
    seed: int | list[int]


def plan_rounds_with_seed_lists(seeds: np.ndarray, size: int) -> list[EpisodeRound]:
    """Gives each episode its own entry of `seeds` [episodes], in an environment of `size` slots."""
    return [
        EpisodeRound(jobs, np.resize(seeds[jobs], size).tolist()) for jobs in _split_jobs(len(seeds), size)
    ]


def plan_rounds_with_one_seed(seeds: np.ndarray, size: int) -> list[EpisodeRound]:
    """Fills the slots in order, so that all episodes differ, even those with equal `seeds`.

    A mirrored pair could share a slot of two rounds with one seed. That doubles the calls of `step`, and gave
    no significantly better returns per step on Pendulum, Acrobot and CartPole, in 64 runs each.
    """
    first_seed = _hash_seeds(seeds)
    return [
        EpisodeRound(jobs, _hash_seeds(np.array([first_seed, index])))
        for index, jobs in enumerate(_split_jobs(len(seeds), size))
    ]


def _split_jobs(job_count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(job_count), range(size, job_count, size))


def _hash_seeds(seeds: np.ndarray) -> int:
    """Returns a 31-bit seed, because some simulators take a signed 32-bit integer."""
    return zlib.crc32(seeds.astype("<u4").tobytes()) >> 1
