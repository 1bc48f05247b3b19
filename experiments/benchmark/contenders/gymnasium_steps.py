"""Gymnasium steps in a complete policy search, and in baseline loops that only call `env.step`."""

import time
from typing import Any, NamedTuple

import gymnasium
import torch

import torchswarm as ts
from experiments.benchmark.contenders.variants import ElapsedTime, TimedCall, Variants, build_single_variant
from experiments.benchmark.workloads import GymnasiumWorkload

_MAX_EPISODE_STEPS = 300
_PARTICLE_COUNT = 12


class _RecordedEpisode(NamedTuple):
    seed: int
    actions: list[Any]


def build_search_variants(workload: GymnasiumWorkload) -> Variants:
    """Time a policy search with torchswarm."""
    task = ts.PolicyTask(workload.environment, hidden=(), steps=_MAX_EPISODE_STEPS)

    def time_search() -> ElapsedTime:
        start_time = time.perf_counter()
        step_count = _run_search(task, workload)
        return _scale_to_budget(time.perf_counter() - start_time, step_count, workload)

    return build_single_variant(time_search)


def build_random_action_variants(workload: GymnasiumWorkload) -> Variants:
    """Time `env.step` on random actions that are sampled beforehand."""
    env = gymnasium.make(workload.environment, max_episode_steps=_MAX_EPISODE_STEPS)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(workload.step_count)]

    def run_steps() -> None:
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return build_single_variant(run_steps, warm_up=False)


def build_replay_variants(workload: GymnasiumWorkload) -> Variants:
    """Time `env.step` on the episodes of a recorded search.

    Random actions are not an exact baseline, because the cost of a step depends on the simulated contacts.
    """

    def prepare_call() -> TimedCall:
        episodes, step_count = _record_search(workload)
        env = gymnasium.make(workload.environment, disable_env_checker=True)

        def time_replay() -> ElapsedTime:
            start_time = time.perf_counter()
            for seed, actions in episodes:
                env.reset(seed=seed)
                for action in actions:
                    env.step(action)
            return _scale_to_budget(time.perf_counter() - start_time, step_count, workload)

        return time_replay

    return {"": prepare_call}


def _run_search(task: ts.PolicyTask, workload: GymnasiumWorkload) -> int:
    """Run a policy search, and return the number of environment steps that it took."""
    result = ts.minimize(task, max_steps=workload.step_count, particles=_PARTICLE_COUNT)
    assert isinstance(result.steps, int)
    return result.steps


def _scale_to_budget(seconds: float, step_count: int, workload: GymnasiumWorkload) -> ElapsedTime:
    """Convert the duration of `step_count` steps to the duration of `workload.step_count` steps."""
    return ElapsedTime(seconds * workload.step_count / step_count)


def _record_search(workload: GymnasiumWorkload) -> tuple[list[_RecordedEpisode], int]:
    """Run a policy search, and return its episodes and its step count."""
    episodes: list[_RecordedEpisode] = []

    class RecordingWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
        def reset(self, **options: Any) -> Any:
            self.episode = _RecordedEpisode(options["seed"], [])
            episodes.append(self.episode)
            return super().reset(**options)

        def step(self, action: Any) -> Any:
            self.episode.actions.append(action)
            return super().step(action)

    def make_environment() -> RecordingWrapper:
        return RecordingWrapper(gymnasium.make(workload.environment))

    task = ts.PolicyTask(make_environment, hidden=(), steps=_MAX_EPISODE_STEPS)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # disables the rollout worker processes, whose episodes would not be recorded
    try:
        step_count = _run_search(task, workload)
    finally:
        torch.set_num_threads(thread_count)
    return episodes, step_count
