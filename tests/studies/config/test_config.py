"""Errors in a config, and in how the command is started."""

from pathlib import Path

import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from tests.studies.helpers import SPHERE


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("swarm.partcles=3", "swarm.partcles is not a config key; did you mean particles?"),
        ("+swarm.partcles=3", "swarm.partcles is not a config key; did you mean particles?"),
        ("+sed=3", "sed is not a config key"),
        ("+swarm.runs=3", "swarm.runs is not a config key"),
        ("trials=many", "trials: Value 'many'"),
        ("trials=0", "trials=0"),
        ("trials=2000000000", " GB"),
        ("seed=${nope}", "seed: "),
        ("swarm.particles=0", "swarm.particles=0"),
        ("swarm.topology=rign", "swarm.topology='rign'"),
        ("swarm.topology=[[1],[0]]", "particles=40"),
        ("ppo.updates=0", "ppo.updates=0"),
        ("methods=locl", "did you mean local?"),
        ("methods=missing.pt", "missing.pt"),
        ("tasks=spere", "did you mean sphere?"),
        ("tasks=sphere", "task.dim"),
        ("tasks=sphere task.dim=2 task.bounds=[3,1]", "task.bounds[0] = (3.0, 1.0)"),
        (
            "tasks=sphere task.dim=100000 methods=cmaes",
            "cmaes in 100,000 dimensions, with a population of 38",
        ),
        ("tasks=sphere task.dim=9 methods=snes swarm.popsize=2000000000", " GB"),
        ("tasks=sphere task.dim=9 methods=pgpe swarm.iterations=2000000000", " GB"),
        ("tasks=sphere task.dim=2000000000", "2,000,000,000 dimensions needs about 400.0 GB"),
        ("tasks=sphere task.dim=200000 task.rotate=1", "rotating sphere in 200,000 dimensions needs"),
        ("tasks=3 task.dim=200000", " GB"),
        ("task.hidden=40000x40000", " GB"),
        ("tasks=CartPole-v1 task.fresh_episodes=500000000", "fresh_episodes=500000000 needs about"),
        ("tasks=CartPole-v1 task.episodes=1000000000", " GB"),
        ("+experiment=scenario1 ppo.swarms=100000000", "swarms=100000000"),
        ("+experiment=controller controller.hidden=1000000", " GB"),
        ("actors=100000", "actors=100000 needs about"),
        ("on_error=ignore", "must be one of raise, skip"),
        ("tasks=sphere task.dim=100000 swarm.particles=100000000", " GB"),
        ("+define.tasks.f.function._target_=nowhere.f", "define.tasks.f.function._target_=nowhere.f"),
        ("+experiment=pendulum methods=b +define.methods.a.inertai=1", "define.methods.a"),
        ("+experiment=scenario1 +define.methods.locl.particles=3", "locl is not among the methods that run"),
        ("+experiment=scenario1 tasks=ackley", "agents"),
        ("+experiment=pendulm", "pendulum_ppo"),
        ("resume=nowhere", "is not a run directory"),
        ("resume=nowhere seed=1", "seed=1 cannot be given with resume"),
    ],
)
def test_invalid_config_is_rejected_before_any_output(train, capsys, command, message):
    assert train(command, expected_status=1) is None
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert len(stderr.splitlines()) == 1
    assert message in stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_prints_a_one_line_error(train, capsys):
    train("device=cuda", expected_status=1)
    assert capsys.readouterr().err == "error: device=cuda was asked for, but torch finds 0 CUDA GPUs\n"


def test_each_run_has_its_own_output_directory(train):
    assert train(SPHERE) != train(SPHERE)


def test_missing_launcher_error_names_the_extra(train, monkeypatch, capsys):
    Plugins.instance()  # registers the launchers
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "joblib.yaml")
    train("-m +launcher=joblib seed=0,1", expected_status=1)
    assert "install the sweeps extra" in capsys.readouterr().err


def test_read_only_working_directory_error_suggests_hydra_run_dir(train, monkeypatch, capsys):
    def raise_permission_error(path, *args, **kwargs):  # chmod would have no effect for root
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", raise_permission_error)
    train("seed=0", expected_status=1)
    assert "hydra.run.dir" in capsys.readouterr().err
