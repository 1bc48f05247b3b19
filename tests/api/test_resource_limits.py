"""Sizes that exceed the memory are rejected at once, and no call deadlocks or wastes resources."""

import gc
import os
import subprocess
import sys

import gymnasium
import pytest
import torch

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere

FORK_SCRIPT = """
import multiprocessing, torch, torchswarm as ts

def minimize_sphere():
    return ts.minimize(lambda x: (x**2).sum(-1), [(-5, 5)] * 1000, iterations=3, seed=0).fun

def minimize_in_forked_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(minimize_sphere).get(60)

torch.set_num_threads(2)
torch.ones(10**6).sum()  # starts OpenMP's threads before any kernel is loaded
assert minimize_in_forked_child() == minimize_sphere() == minimize_in_forked_child()
assert torch.get_num_threads() == 2
"""


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: ts.PolicyTask("CartPole-v1", episodes=10**9),
        lambda: ts.PolicyTask("CartPole-v1", ()).score(torch.zeros(10), 10**9),
        lambda: ts.PolicyTask("CartPole-v1", ()).replay(torch.zeros(10), 10**9),
        lambda: ts.PolicyTask("CartPole-v1", (), episodes=10**5)(torch.zeros(10).expand(10**7, 10)),
        lambda: ts.Swarm([(0, 1)], inertia=lambda progress: 1 / 0, iterations=10**8),
    ],
    ids=["task", "score", "replay", "call", "schedule"],
)
def test_excessive_count_is_rejected_with_a_memory_estimate(allocate):
    with pytest.raises(MemoryError, match=r"(episodes|iterations)=10+ .*needs about [\d,.]+ GB"):
        allocate()


def test_excessive_swarm_size_is_rejected_with_a_memory_estimate():
    message = r"particles=1000000000 × 1000 dimensions needs about 32,\d+\.\d GB"
    with pytest.raises(MemoryError, match=message):
        ts.minimize(compute_shifted_sphere, [(0, 1)] * 1000, particles=10**9)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_finishes_after_the_parent_used_openmp():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True, timeout=150)


def test_environment_pool_is_bounded_stays_open_and_steps_only_active_episodes():
    events = []

    class RecordingWrapper(gymnasium.Wrapper):
        def step(self, action):
            events.append("step")
            return super().step(action)

        def close(self):
            events.append("close")

    def create_environment():
        return RecordingWrapper(gymnasium.make("CartPole-v1").unwrapped)

    gymnasium.register("RecordedCartPole-v0", create_environment, max_episode_steps=99)
    task = ts.PolicyTask("RecordedCartPole-v0", (), episodes=3)
    weights = torch.randn(9, task.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    events.clear()
    mean_returns = task(weights)
    gc.collect()
    assert len(mean_returns.unique()) > 3
    step_count = round(3 * float(mean_returns.sum()))  # CartPole's reward is 1 per step
    assert events == ["step"] * step_count

    worst_weights = weights[mean_returns.argmin()]
    returns = task.rollout.compute_returns(worst_weights, range(300))
    assert returns[-2:].equal(task.rollout.compute_returns(worst_weights, range(298, 300)))
    assert len(task.rollout._runner._get_environments(1)) <= 256
