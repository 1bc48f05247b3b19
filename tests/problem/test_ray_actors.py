"""Tests of `actors=`. Ray is only started inside a network namespace, and is mocked elsewhere."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import torchswarm as ts
from torchswarm.problem import ray_actors

# A command prefix that runs its arguments in a network namespace with only the loopback interface.
IN_NETWORK_NAMESPACE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

OBJECTIVE_MODULE = """
import os, pathlib

def compute_sphere(point):
    pathlib.Path(os.environ["HOME"], f"pid-{os.getpid()}").touch()
    return sum(float(value) ** 2 for value in point)
"""
CLUSTER_SCRIPT = """
import csv, os, pathlib, sys, tempfile, time
import gymnasium
import ray
import torchswarm as ts
from torchswarm.problem import ray_actors
from torchswarm.studies import launch
from torchswarm.studies.report import plots

sys.path.append("my modules")
from user_objective import compute_sphere

def pop_evaluating_pids():
    marker_files = list(pathlib.Path.home().glob("pid-*"))
    for path in marker_files:
        path.unlink()
    return {int(path.name.removeprefix("pid-")) for path in marker_files}

def create_marked_environment():
    environment = gymnasium.make("MountainCar-v0")
    marker_directory = pathlib.Path(tempfile.mkdtemp(prefix="open-", dir=pathlib.Path.home()))
    environment.close = marker_directory.rmdir
    return environment

options = dict(bounds=[(-1, 2)] * 3, iterations=4, topology="local", vectorized=False)
local = ts.minimize(compute_sphere, particles=7, **options)
assert pop_evaluating_pids() == {os.getpid()}
original_home = os.environ["HOME"]

with ray_actors.start_cluster(2):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    distributed = ts.minimize(compute_sphere, particles=7, actors=2, **options)
    assert (distributed.fun, distributed.x.tolist()) == (local.fun, local.x.tolist())
    assert len(pop_evaluating_pids() - {os.getpid()}) == 2
    assert ray.is_initialized()  # minimize leaves a running cluster running

    def hang_or_raise(point):
        if point[0] == 0:
            time.sleep(600)
        return 1 / int(point[0] - 1)

    x0 = [[0.0] * 3, [1.0] * 3, [2.0] * 3]
    failing_options = options | dict(x0=x0, particles=3, iterations=1, timeout=2, on_error="skip")
    result = ts.minimize(hang_or_raise, actors=2, **failing_options)
    assert (result.fun, result.failed_evaluations) == (1, 2), result

    task = ts.PolicyTask(create_marked_environment, hidden=(), steps=10)
    local = ts.minimize(task, max_steps=1000)
    task.close()
    distributed = ts.minimize(task, max_steps=1000, actors=2)
    assert (distributed.x.tolist(), distributed.steps) == (local.x.tolist(), local.steps)
    assert not list(pathlib.Path.home().glob("open-*"))

    task = ts.PolicyTask(create_marked_environment, hidden=(), steps=2, episodes=1)
    ts.minimize(task, iterations=2, noisy=False, actors=2)
    assert not list(pathlib.Path.home().glob("open-*"))

    plots.build_plots = lambda results: []  # figures are slow
    command_line = (
        "tasks=sphere +task.function._target_=user_objective.compute_sphere task.bounds=[-1,2] task.dim=3 "
        "task.vectorized=false methods=local swarm.particles=1 swarm.iterations=4 actors=2 "
        "wandb.mode=disabled hydra.run.dir=run"
    )
    assert launch.main(command_line.split()) == 0
    assert os.getpid() not in pop_evaluating_pids()

(row,) = csv.DictReader(open("run/results.csv"))
assert float(row["best"]) == ts.minimize(compute_sphere, particles=1, **options).fun
assert not ray.is_initialized()
assert os.environ["HOME"] == original_home
"""


class RayInitCall(NamedTuple):
    arguments: dict[str, object]
    environment: dict[str, str]
    allows_remote_nodes: bool
    bootstrap_config: str


@pytest.fixture
def ray_init_calls(monkeypatch):
    """Replaces `ray.init` by a function that appends a `RayInitCall` to the returned list."""
    import ray
    from ray._private import ray_constants

    calls = []

    def record_call(**arguments):
        bootstrap_config = Path("~/ray_bootstrap_config.yaml").expanduser().read_text()
        calls.append(
            RayInitCall(arguments, dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, bootstrap_config)
        )

    monkeypatch.setattr(ray, "init", record_call)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    return calls


def can_create_network_namespace():
    try:
        return subprocess.run([*IN_NETWORK_NAMESPACE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def test_actors_share_the_evaluations_and_change_no_result(tmp_path):
    if not can_create_network_namespace():
        pytest.skip("needs unshare, ip and permission to create a network namespace")
    (tmp_path / "my modules").mkdir()
    (tmp_path / "my modules/user_objective.py").write_text(OBJECTIVE_MODULE)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's default priority, concurrent tests starve the actors
    }
    command = [*IN_NETWORK_NAMESPACE, sys.executable, "-c", CLUSTER_SCRIPT]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stderr


def test_cluster_starts_on_loopback_only_and_restores_the_environment(ray_init_calls):
    original_environment = dict(os.environ)
    with ray_actors.start_cluster(3):
        assert dict(os.environ) == original_environment
    (call,) = ray_init_calls
    assert call.arguments["address"] == "local"
    assert call.arguments["include_dashboard"] is False
    assert call.arguments["num_cpus"] == 3
    assert call.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert call.environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert call.allows_remote_nodes is False
    assert call.bootstrap_config == "{}"


def test_ray_is_not_started_for_fewer_than_two_actors(ray_init_calls):
    for actor_count in (None, 1):
        assert ts.minimize(lambda x: x.sum(-1), [(0, 1)], iterations=2, actors=actor_count).success
    with pytest.raises(ValueError, match="actors=0"):
        ts.minimize(lambda x: x.sum(-1), [(0, 1)], actors=0)
    assert not ray_init_calls
