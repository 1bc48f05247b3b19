"""The processes in which Gymnasium environments run, their lifetime, and their rewards."""

import gc
import math
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.classic_control import MountainCarEnv
from torch import nn

import torchswarm as ts
from tests.policies.environments import RecordingEnv
from tests.policies.weights import draw_weights
from torchswarm.policies.environments import workers
from torchswarm.threads import use_threads


@pytest.fixture(autouse=True)
def _allow_workers(monkeypatch):
    monkeypatch.setattr(workers, "_POOL_DELAY_SECONDS", 0)
    with use_threads(2):
        yield


@pytest.fixture
def tracked_class():
    """An environment class that lists its open instances."""

    class TrackedEnv(RecordingEnv):
        open_ids = []  # noqa: RUF012

        def __init__(self, **keywords):
            super().__init__(**keywords)
            self.open_ids.append(id(self))

        def close(self):
            self.open_ids.remove(id(self))

    return TrackedEnv


def test_workers_preserve_results_even_if_gymnasium_is_patched(monkeypatch, caplog):
    task = ts.PolicyTask("MountainCar-v0", (5, 3), episodes=3, steps=30)
    weights = draw_weights(task, 40)
    episode_ids = torch.arange(120, dtype=torch.int32).view(40, 3)
    with use_threads(1):
        expected = task.rollout.run_episodes(weights, episode_ids, 30)
    task(weights)
    (worker,) = task.rollout._workers._pool.workers
    process_id = worker.startup.result(120)

    # This process takes only 7 jobs, so the worker must run the others.
    take_jobs = workers.JobCounter.take_jobs
    with monkeypatch.context() as patch:
        patch.setattr(workers.JobCounter, "take_jobs", lambda *arguments: islice(take_jobs(*arguments), 7))
        actual = task.rollout.run_episodes(weights, episode_ids, 30)
    assert actual.returns.equal(expected.returns)
    assert actual.sums.equal(expected.sums)
    assert not caplog.text

    # The worker does not see this patch.
    original_step = MountainCarEnv.step
    monkeypatch.setattr(
        MountainCarEnv, "step", lambda self, action: (original_step(self, action)[0], 2, False, False, {})
    )
    assert task(weights).unique().tolist() == [60]
    assert "runs in one process" in caplog.text
    assert not psutil.pid_exists(process_id)


def test_search_stops_its_workers():
    initial_children = set(multiprocessing.active_children())
    child_counts = []
    task = ts.PolicyTask("MountainCar-v0", (), steps=3)
    ts.minimize(
        task, iterations=2, callback=lambda _: child_counts.append(len(multiprocessing.active_children()))
    )
    assert max(child_counts) == len(initial_children) + 1
    assert set(multiprocessing.active_children()) <= initial_children


def test_only_self_contained_tasks_may_use_workers():
    class CustomLinear(nn.Linear):
        pass

    def can_use_workers(*arguments, **keywords):
        return ts.PolicyTask(*arguments, steps=2, **keywords).rollout._workers._is_enabled

    gymnasium.register(
        "UserRecorder-v0", "tests.policies.environments:RecordingEnv", disable_env_checker=True
    )
    assert can_use_workers("FrozenLake-v1", env_kwargs={"desc": ["SF", "FG"]})
    assert can_use_workers("MountainCar-v0", module=nn.Sequential(nn.Linear(2, 3)))
    assert not can_use_workers("MountainCar-v0", module=CustomLinear(2, 3))
    assert not can_use_workers("MountainCar-v0", env_kwargs={"goal_velocity": CustomLinear(1, 1)})
    assert not can_use_workers("UserRecorder-v0")
    assert not can_use_workers(lambda: gymnasium.make("MountainCar-v0"))


def test_changed_setting_applies_to_all_episodes():
    settings = {"reward": 0.5}
    task = ts.PolicyTask(lambda: RecordingEnv(get_reward=lambda: settings["reward"]), (), steps=2)
    assert task(draw_weights(task, 50)).unique().tolist() == [1]
    settings["reward"] = 1.0
    assert task(draw_weights(task, 50)).unique().tolist() == [2]


def test_all_environments_agree_on_a_setting_that_their_constructor_reads():
    settings = {"reward": 0.5}
    task = ts.PolicyTask(
        lambda: RecordingEnv(get_reward=settings["reward"].__float__), (), steps=2, episodes=1
    )
    assert task(draw_weights(task, 2)).unique().tolist() == [1]
    settings["reward"] = 1.0
    assert task(draw_weights(task, 50)).unique().tolist() == [2]


def test_environment_may_use_a_thread_pool_and_start_a_process():
    def start_process():
        return subprocess.run([sys.executable, "-S", "-c", ""], check=True).returncode + os.getpid()

    with ThreadPoolExecutor(1) as pool:
        task = ts.PolicyTask(
            RecordingEnv,
            (),
            steps=1,
            episodes=1,
            env_kwargs={"get_reward": lambda: pool.submit(start_process).result()},
        )
        for _ in range(2):
            assert task(draw_weights(task, 2)).tolist() == [os.getpid()] * 2


@pytest.mark.parametrize("options", [{}, {"noisy": False}, {"callback": lambda _: True}])
def test_search_closes_every_environment(tracked_class, options):
    task = ts.PolicyTask(tracked_class, (), steps=2)
    ts.minimize(task, iterations=3, **options)
    assert tracked_class.open_ids == []


def test_unfinished_search_keeps_its_environments(tracked_class):
    task = ts.PolicyTask(tracked_class, (), steps=2)
    swarm = ts.Swarm(task, iterations=3)
    swarm.run(task, 1)
    assert tracked_class.open_ids
    swarm.run(task)
    assert tracked_class.open_ids == []


def test_errors_and_garbage_collection_close_every_environment(tracked_class):
    task = ts.PolicyTask(tracked_class, (), steps=2, env_kwargs={"get_reward": lambda: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        task(draw_weights(task, 6))
    assert tracked_class.open_ids == []

    task = ts.PolicyTask(tracked_class, (), steps=2)
    with pytest.raises(ZeroDivisionError):
        ts.minimize(task, iterations=3, callback=lambda _: 1 / 0)
    assert tracked_class.open_ids == []

    task(draw_weights(task, 6))
    assert tracked_class.open_ids
    del task
    gc.collect()
    assert tracked_class.open_ids == []


def test_factory_that_reuses_an_instance_raises():
    environment = RecordingEnv()
    task = ts.PolicyTask(lambda: environment, (), steps=2)
    with pytest.raises(ValueError, match="the same environment twice"):
        task(draw_weights(task, 6))


@pytest.mark.parametrize(
    "reward", [np.array([1.5]), np.float32([[1.5]]), [1.5], torch.tensor([1.5]), np.float32(1.5)]
)
def test_reward_may_be_an_array_of_one_element(reward):
    task = ts.PolicyTask(lambda: RecordingEnv(get_reward=lambda: reward), (), steps=2)
    assert task(draw_weights(task, 1)).item() == 3


def test_nan_reward_propagates_to_the_return():
    task = ts.PolicyTask(lambda: RecordingEnv(get_reward=lambda: math.nan), (), steps=2)
    assert task(draw_weights(task, 6)).isnan().all()


@pytest.mark.parametrize("reward", [np.ones(2), None])
def test_non_scalar_reward_raises(reward):
    task = ts.PolicyTask(lambda: RecordingEnv(get_reward=lambda: reward), (), steps=2)
    with pytest.raises(ValueError, match=r"returned reward=.*expected one number"):
        task(draw_weights(task, 6))


def test_copyable_keywords_are_copied_for_each_environment():
    received = []

    def create_environment(lock, history):
        received.append((lock, history))
        return RecordingEnv()

    gymnasium.register("Locked-v0", create_environment, max_episode_steps=2)
    lock = threading.Lock()
    task = ts.PolicyTask("Locked-v0", (), env_kwargs={"lock": lock, "history": []})
    assert ts.minimize(task, iterations=2).fun == 2
    assert all(entry[0] is lock for entry in received)
    assert len({id(entry[1]) for entry in received}) == len(received)
