"""The training of a controller for policy search."""

import numpy as np
import torch

import torchswarm as ts
from tests.stored_files import POLICY_CONTROLLER_PATH
from torchswarm.training import general, policy_search
from torchswarm.training.problems import policy_curriculum


def test_stored_policy_controller_matches_its_spec():
    controller = ts.Learned.load(POLICY_CONTROLLER_PATH)
    assert controller.features == policy_search.CONTROLLER_SPEC.features
    assert len(controller.actions) == len(policy_search.ACTIONS)


def test_newly_trained_controller_runs_a_policy_search(monkeypatch, tmp_path):
    monkeypatch.setattr(policy_curriculum, "_SIMULATOR_WEIGHTS", {"Pendulum-v1": 1})
    monkeypatch.setattr(policy_curriculum, "_HIDDEN_SIZE_WEIGHTS", {(8,): 1})
    monkeypatch.setattr(policy_curriculum, "_EPISODE_BUDGET_RANGE", (200, 201))
    # These small tasks must not enter the cache, which other tests share.
    monkeypatch.setattr(
        policy_curriculum, "_generate_problem", policy_curriculum._generate_problem.__wrapped__
    )
    training = general.GeneralTraining(problems="policies", updates=1, lessons=1, swarms=8)
    trainer = general.build_trainer(training, 0, torch.device("cpu"))
    assert np.isfinite(list(trainer.run_update().values())).all()
    trainer.build_controller().save(tmp_path / "controller.pt")

    task = ts.PolicyTask("Pendulum-v1")
    swarm = ts.Swarm(task, max_steps=40_000, topology=tmp_path / "controller.pt")
    assert all(move.mirrored for move in swarm.engine.moves)
    assert swarm.run(task).steps <= 40_000
