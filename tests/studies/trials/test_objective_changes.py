"""On resuming, a stored point reveals a change in a file that the objective reads."""

from pathlib import Path

import pytest
import torch

from tests.studies.helpers import (
    SCENARIO,
    SIGINT_STATUS,
    SPHERE,
    raise_signal_at_step,
    read_all_files,
    read_best_values,
    read_run_info,
    write_file,
)
from torchswarm.studies.trials.agent_training import AgentTraining
from torchswarm.studies.trials.trial_runner import TrialRunner

pytestmark = pytest.mark.usefixtures("one_iteration_per_step")

USER_MODULE = """
from pathlib import Path
import torch

def compute_cost(x, noise=0.0):
    center = float(Path("center.txt").read_text())
    return ((x - center) ** 2).sum(-1) + noise * torch.randn(len(x))
"""
TASK_OVERRIDES = "task.bounds=[-1,2] +task.function._target_=fitting.compute_cost"
COMMAND_LINE = f"{SPHERE} trials=2 {TASK_OVERRIDES}"
ORIGINAL_CENTER = "0.5"
CHANGED_CENTER = "0.7"


@pytest.fixture(autouse=True)
def user_files(tmp_path):
    write_file(tmp_path / "fitting.py", USER_MODULE)
    write_file(tmp_path / "center.txt", ORIGINAL_CENTER)


def write_center(center):
    Path("center.txt").write_text(center)


@pytest.mark.parametrize(
    ("overrides", "step_number"),
    [
        ("methods=local", 5),
        ("methods=[local,global] task.maximize=true", 25),  # only the finished method has a checkpoint
        ("methods=snes", 5),
        ("methods=scipy_de", 1),
        ("methods=local swarm.iterations=null task.evaluations_per_dim=40", 5),
    ],
)
def test_resume_rejects_a_changed_data_file(train, monkeypatch, capsys, overrides, step_number):
    command_line = f"{COMMAND_LINE} {overrides}"
    raise_signal_at_step(monkeypatch, TrialRunner, step_number)
    run_directory = train(command_line, expected_status=SIGINT_STATUS)
    files = read_all_files(run_directory)
    write_center(CHANGED_CENTER)
    train(f"resume={run_directory}", expected_status=1)
    assert "changed since the run began (a stored point with the value" in capsys.readouterr().err
    assert read_all_files(run_directory) == files

    write_center(ORIGINAL_CENTER)
    train(f"resume={run_directory}")
    assert read_best_values(run_directory) == read_best_values(train(command_line))


def test_resume_rejects_a_change_during_agent_training(train, monkeypatch, capsys):
    raise_signal_at_step(monkeypatch, AgentTraining, 1)
    command_line = f"{SCENARIO} {TASK_OVERRIDES} tasks=rastrigin methods=ppo"
    run_directory = train(command_line, expected_status=SIGINT_STATUS)
    write_center(CHANGED_CENTER)
    train(f"resume={run_directory}", expected_status=1)
    assert "the objective of rastrigin changed" in capsys.readouterr().err

    write_center(ORIGINAL_CENTER)
    train(f"resume={run_directory}")


def test_accepted_change_is_recorded_and_not_rejected_again(train, monkeypatch):
    raise_signal_at_step(monkeypatch, TrialRunner, 5)
    run_directory = train(COMMAND_LINE, expected_status=SIGINT_STATUS)
    write_center(CHANGED_CENTER)
    raise_signal_at_step(monkeypatch, TrialRunner, 1)
    train(f"resume={run_directory} accept_changes=true", expected_status=SIGINT_STATUS)
    train(f"resume={run_directory}")
    assert read_run_info(run_directory)["changed files"] == ["the objective of sphere"]


@pytest.mark.parametrize("noisy", ["true", "false"])
def test_stochastic_objective_is_not_reported_as_changed(train, monkeypatch, noisy):
    torch.manual_seed(0)
    raise_signal_at_step(monkeypatch, TrialRunner, 15)
    command_line = f"{COMMAND_LINE} +task.function.noise=1.0 task.noisy={noisy}"
    run_directory = train(command_line, expected_status=SIGINT_STATUS)
    train(f"resume={run_directory}")
    assert "changed files" not in read_run_info(run_directory)
