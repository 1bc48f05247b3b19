"""Runs Gymnasium episodes concurrently in one process, and owns their environments."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from torchswarm.policies.environments.conversion import convert_reward, to_gymnasium_action
from torchswarm.policies.environments.factory import Environment
from torchswarm.policies.environments.inference import SLOT_COUNT, BatchedPolicyInference
from torchswarm.policies.networks import Network
from torchswarm.policies.networks.policy import ObservationFlattener

# The fraction of its jobs that one of several processes starts at once, with a compiled network. Empirical.
_COMPILED_SLOT_FRACTION = 0.25
# The same fraction for an eager network, whose calls have more overhead to amortize. Empirical.
_EAGER_SLOT_FRACTION = 0.75
# With an eager network and fewer jobs than this, a process starts all of its jobs at once. Empirical.
_MIN_EAGER_JOBS_TO_DEFER = 8

# By job: the episode's return, its step count, Σx of each observation component, and each Σx².
EpisodeRows = dict[int, np.ndarray]


class EpisodeBatch(NamedTuple):
    """The episodes to run. A job is one episode, identified by its flat index into `seeds`."""

    weights: np.ndarray  # [policies, dim]
    seeds: np.ndarray  # [policies, episodes]
    step_limit: int
    backend: str


class EpisodeRunner:
    """The environments are closed by `close`, by garbage collection, or when the interpreter exits."""

    def __init__(
        self,
        name: str,
        create_environment: Callable[[], Environment],
        network: Network,
        flatten_observation: ObservationFlattener | None,
    ) -> None:
        self.name = name
        self.network = network
        self._create_environment = create_environment
        self._flatten_observation = flatten_observation
        self._inference_cache: dict[tuple[torch.dtype, str], BatchedPolicyInference] = {}
        # A forked process must not use the environments of its parent.
        self._environments_by_process: dict[int, list[Environment]] = {}
        weakref.finalize(self, _close_environments, self._environments_by_process)

    def __reduce__(self) -> tuple[object, ...]:
        return EpisodeRunner, (self.name, self._create_environment, self.network, self._flatten_observation)

    def close(self) -> None:
        _close_environments(self._environments_by_process)

    def get_inference(self, batch: EpisodeBatch) -> BatchedPolicyInference:
        """Returns the inference buffers for the dtype and backend of `batch`, creating them on first use."""
        key = (torch.from_numpy(batch.weights).dtype, batch.backend)
        if key not in self._inference_cache:
            self._inference_cache[key] = BatchedPolicyInference(self.network, *key)
        return self._inference_cache[key]

    @torch.inference_mode()
    def run_jobs(
        self,
        batch: EpisodeBatch,
        jobs: Iterator[int],
        process_count: int = 1,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> EpisodeRows:
        """Takes the next of `jobs` whenever a slot is free. `process_count` processes share `jobs`."""
        inference = self.get_inference(batch)
        slot_count = min(
            SLOT_COUNT, _choose_slot_count(batch.seeds.size, process_count, inference.is_compiled)
        )
        environments = self._get_environments(slot_count)
        action_space = environments[0].action_space
        flatten = self._flatten_observation
        total_rewards = [0.0] * slot_count
        start_steps = [0] * slot_count
        step = 0
        job_by_slot: dict[int, int] = {}
        rows: EpisodeRows = {}
        free_slots = list(range(slot_count))
        inference.active_mask[:] = 0
        while not is_cancelled():
            # The slots of a recurrent network share one hidden state, so their episodes start together.
            if free_slots and not (job_by_slot and self.network.is_recurrent):
                inference.hidden_state = None
                for slot, job in zip(free_slots, jobs, strict=False):
                    observation, _ = environments[slot].reset(seed=int(batch.seeds.flat[job]))
                    inference.observations[slot] = flatten(observation) if flatten else observation
                    inference.weights[slot] = batch.weights[job // batch.seeds.shape[1]]
                    inference.sums[slot] = 0
                    inference.active_mask[slot] = 1
                    job_by_slot[slot] = job
                    total_rewards[slot] = 0.0
                    start_steps[slot] = step
                free_slots = []
            if not job_by_slot:
                break
            inference.compute_actions()
            actions = to_gymnasium_action(inference.actions, action_space, SLOT_COUNT)
            step += 1
            for slot in tuple(job_by_slot):
                observation, reward, terminated, truncated, _ = environments[slot].step(actions[slot])
                inference.observations[slot] = flatten(observation) if flatten else observation
                total_rewards[slot] += convert_reward(reward, self.name)
                step_count = step - start_steps[slot]
                if terminated or truncated or step_count == batch.step_limit:
                    job = job_by_slot.pop(slot)
                    rows[job] = np.concatenate([[total_rewards[slot], step_count], *inference.sums[slot]])
                    free_slots.append(slot)
                    inference.active_mask[slot] = 0
        return rows

    def _get_environments(self, count: int) -> list[Environment]:
        """Returns at least `count` environments.

        If more are needed, all are recreated, so that they agree on any setting that a constructor reads.
        """
        process_id = os.getpid()
        if len(self._environments_by_process.get(process_id, ())) < count:
            self.close()
            environments: list[Environment] = []
            self._environments_by_process[process_id] = environments  # first, as a constructor may raise
            for _ in range(count):
                environments.append(self._create_environment())
            if len({id(environment.unwrapped) for environment in environments}) < count:
                raise ValueError(
                    f"{self.name} returned the same environment twice; expected a new one per call"
                )
        return self._environments_by_process[process_id]


def _close_environments(environments_by_process: dict[int, list[Environment]]) -> None:
    """Closes this process's environments, even if one of them raises."""
    with ExitStack() as stack:
        for environment in environments_by_process.pop(os.getpid(), ()):
            stack.callback(environment.close)


def _choose_slot_count(job_count: int, process_count: int, is_compiled: bool) -> int:
    """More slots amortize the network's calls. Fewer leave jobs for whichever process is idle first."""
    jobs_per_process = math.ceil(job_count / process_count)
    if process_count == 1:
        return jobs_per_process
    if is_compiled:
        return max(1, int(jobs_per_process * _COMPILED_SLOT_FRACTION))
    if jobs_per_process < _MIN_EAGER_JOBS_TO_DEFER:
        return jobs_per_process
    return int(jobs_per_process * _EAGER_SLOT_FRACTION)
