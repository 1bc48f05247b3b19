"""Distributes a costly objective over Ray actors. Nothing here imports or starts Ray unless asked to.

This is the only module that uses Ray's private interfaces.
"""

from __future__ import annotations

import contextlib
import logging
import os
import random
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.objectives.objective import Objective
from torchswarm.policies.episodes import EpisodeResults
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.data import Data
from torchswarm.validation import validate_integer

_REAL_HOME_VARIABLE = "TORCHSWARM_REAL_HOME"  # tells the actors which directory the scratch home replaces
_CLOSE_TIMEOUT_SECONDS = 5.0


def is_distributed(actors: int | None) -> bool:
    return actors is not None and validate_integer("actors", actors) > 1


@contextlib.contextmanager
def start_cluster(actors: int | None) -> Iterator[None]:
    """Uses the Ray that is running. Otherwise starts one on the loopback interface, for this block alone."""
    if not is_distributed(actors) or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="torchswarm-ray-") as home:
        # Without this file in its home, Ray probes cloud metadata addresses to learn where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with _set_environment(
            **{_REAL_HOME_VARIABLE: os.path.expanduser("~")},
            HOME=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            PYTHONUSERBASE=site.getuserbase(),
            PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)),
        ):
            import ray
            from ray._private import ray_constants

            # Ray reads the variable on import, and EvoTorch may have imported it already.
            before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
            _reset_token_cache()
            ray.init(address="local", include_dashboard=False, num_cpus=actors, logging_level=logging.WARNING)
        try:
            yield
        finally:
            ray.shutdown()
            _reset_token_cache()
            ray_constants.ENABLE_RAY_CLUSTER = before


def _reset_token_cache() -> None:
    """Ray caches the token that it keeps in its home, and a cluster with another home needs its own."""
    from ray import _raylet

    if loader := getattr(_raylet, "AuthenticationTokenLoader", None):  # older releases have no tokens
        loader.instance().reset_cache()


@contextlib.contextmanager
def distribute_objective(objective: Objective, actors: int | None) -> Iterator[Objective]:
    """Yields an objective whose `actors` each evaluate a part of the points, on the CPU."""
    if actors is None or not is_distributed(actors):
        yield objective
        return
    if isinstance(objective, PolicyTask):
        remote: _RemoteObjective = _RemotePolicyTask(objective, actors)
    else:
        remote = _RemoteObjective(objective, actors)
    with start_cluster(actors), contextlib.closing(remote):
        yield remote


class ActorWorker:
    """A `WorkerHandle` on one of Ray's actors."""

    def __init__(self) -> None:
        import ray

        actor_class: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_FunctionActor)
        self._actor = actor_class.remote()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._actor.call_with_state.remote(function, *arguments).future()

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)


class _FunctionActor:
    """Runs in one of Ray's processes, with the same state as a local worker."""

    def __init__(self) -> None:
        _restore_home()
        self._functions: dict[int, Any] = {}

    def call_with_state(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._functions, *arguments)


def _restore_home() -> None:
    if home := os.environ.pop(_REAL_HOME_VARIABLE, None):
        os.environ["HOME"] = home


class _Actor:
    """Runs in one of Ray's processes, with a copy of the objective."""

    def __init__(self, objective: Any, seed: int) -> None:
        _restore_home()
        self._objective = objective
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def call_method(self, name: str, *arguments: object) -> object:
        return getattr(self._objective, name)(*arguments)


class _RemoteObjective(Objective):
    """The actors start at the first evaluation."""

    def __init__(self, objective: Objective, actor_count: int) -> None:
        self._objective = objective
        self._actor_count = actor_count
        self._actors: list[Any] = []

    def evaluate(self, points: Tensor, data: Data | None = None) -> Tensor:
        point_chunks = self._split_rows(points)
        data_chunks: list[Data | None] = [None] * len(point_chunks)
        if data is not None:  # a chunk may end within a run, so each point gets its own row
            runs = torch.arange(data.row_count).repeat_interleave(len(points) // data.row_count)
            data = data.to(points.dtype, CPU)
            data_chunks = [data.select_rows(rows) for rows in self._split_rows(runs)]
        costs = self._call_actors("evaluate", list(zip(point_chunks, data_chunks, strict=True)))
        return torch.cat([chunk.double() for chunk in costs]).to(points.device)

    def close(self) -> None:
        """Closes the actors' environments, which killing the actors would not do."""
        if not self._actors:
            return
        import ray

        calls = [actor.call_method.remote("close") for actor in self._actors]
        ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_TIMEOUT_SECONDS)
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

    def _split_rows(self, tensor: Tensor) -> list[Tensor]:
        """Copies, as a view would be pickled with all of its base."""
        return [chunk.clone() for chunk in tensor.cpu().chunk(self._actor_count)]

    def _call_actors(self, method_name: str, arguments: list[tuple[object, ...]]) -> list[Any]:
        import ray

        if not self._actors:
            actor_class: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor)
            with torch.random.fork_rng(devices=[]):  # so that `torch.manual_seed` reproduces a noisy run
                seeds = torch.randint(2**32, (self._actor_count,), device="cpu").tolist()
            self._actors = [actor_class.remote(self._objective, seed) for seed in seeds]
        calls = zip(self._actors, arguments, strict=False)
        return ray.get([actor.call_method.remote(method_name, *values) for actor, values in calls])


class _RemotePolicyTask(_RemoteObjective):
    def __init__(self, task: PolicyTask, actor_count: int) -> None:
        super().__init__(task, actor_count)
        self.episode_length = task.episode_length
        self.observation_count = task.observation_count

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        chunks = zip(self._split_rows(weights), self._split_rows(episode_ids), strict=True)
        results = self._call_actors("run_episodes", [(*chunk, step_limit) for chunk in chunks])
        return EpisodeResults(*(torch.cat(field).to(weights.device) for field in zip(*results, strict=True)))

    def verify_episodes(self, weights: Tensor) -> None:
        """Each actor verifies its own compiled code as it is called."""


@contextlib.contextmanager
def _set_environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
