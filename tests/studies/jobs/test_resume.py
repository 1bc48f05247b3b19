import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.studies.helpers import (
    SCENARIO,
    SIGINT_STATUS,
    SIGTERM_STATUS,
    SPHERE,
    raise_signal_at_step,
    read_all_files,
    read_rows,
    read_run_info,
    run_in_subprocess,
    write_file,
)
from torchswarm.studies.records import Results
from torchswarm.studies.store import checkpoints
from torchswarm.studies.trials.agent_training import AgentTraining
from torchswarm.studies.trials.trial_runner import TrialRunner

pytestmark = pytest.mark.usefixtures("one_iteration_per_step")

SELF_KILLING_MODULE = """
import os, signal
call_count = 0

def compute_cost(x):
    global call_count
    call_count += 1
    if call_count == int(os.environ.get("KILL_AT_CALL", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return (x**2).sum(-1)
"""


def assert_same_results(resumed_directory, reference_directory):
    results = Results.load(resumed_directory)
    reference = Results.load(reference_directory)
    assert results.trainings == reference.trainings
    for trials, reference_trials in zip(results.trials, reference.trials, strict=True):
        for name, value in vars(trials).items():
            expected = getattr(reference_trials, name)
            if name == "diversity" and value is not None:  # the rounding depends on the batch size
                assert value == pytest.approx(expected, rel=1e-12)
            else:
                assert np.array_equal(value, expected), name
    assert not (resumed_directory / "checkpoint").exists()


def test_scenario_resumes_from_the_state_after_any_save(train, monkeypatch, tmp_path):
    """Saves are atomic, so a killed process leaves one of these states."""
    expected_save_count = 1 + 3 + 2 * 2 * 24  # the start, 3 updates, and 2 methods × 2 batches × 24 steps
    tested_indices = {*range(5), *range(13, expected_save_count, 13), expected_save_count - 1}
    save_checkpoint = checkpoints.save_checkpoint
    saved_paths = []
    copies = []

    def save_and_copy(path, checkpoint):
        save_checkpoint(path, checkpoint)
        if len(saved_paths) in tested_indices:
            copies.append(shutil.copytree(path.parents[1], tmp_path / f"killed {len(saved_paths)}"))
        saved_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_checkpoint", save_and_copy)
        reference = train(f"{SCENARIO} tasks=griewank methods=[dynamic,ppo] batch=3 checkpoint_seconds=0")
    assert len(saved_paths) == expected_save_count
    for directory in copies:
        (directory / "checkpoint/.0001.pt.part").write_bytes(b"partially written")
        train("checkpoint_seconds=30 batch=null", f"resume={directory}")
        assert_same_results(directory, reference)
    assert len(os.listdir("outputs")) == 1


@pytest.mark.parametrize("method", ["learned", "cmaes", "snes", "pgpe"])
def test_sigint_saves_a_checkpoint_and_no_step_is_repeated(train, monkeypatch, capsys, method):
    command = f"{SPHERE} methods={method} trials=2"
    steps = raise_signal_at_step(monkeypatch, TrialRunner, 12)
    directory = train(command, expected_status=SIGINT_STATUS)
    assert f"resume={directory}" in capsys.readouterr().out
    assert len(steps) == 12
    train("", f"resume={directory}")
    step_count_with_resume = len(steps)
    assert_same_results(directory, train(command))
    assert len(steps) == 2 * step_count_with_resume
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigterm_saves_ppo_training(train, monkeypatch):
    command = f"{SCENARIO} tasks=sphere methods=ppo"
    steps = raise_signal_at_step(monkeypatch, AgentTraining, 2, signal.SIGTERM)
    directory = train(command, expected_status=SIGTERM_STATUS)
    train("", f"resume={directory}")
    assert len(steps) == 3
    assert_same_results(directory, train(command))


def test_killed_process_resumes_from_another_working_directory(train, tmp_path, monkeypatch, capsys):
    write_file(tmp_path / "self_killing.py", SELF_KILLING_MODULE)
    task = "+task.function._target_=self_killing.compute_cost task.bounds=[-1,2]"
    command = f"{SPHERE} {task} methods=[global,random] trials=2"
    process = run_in_subprocess(
        f"{command} checkpoint_seconds=0 wandb.mode=disabled", tmp_path, KILL_AT_CALL="40"
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    (directory,) = tmp_path.glob("outputs/*")
    reference = train(command)
    del sys.modules["self_killing"]
    monkeypatch.chdir(tmp_path / "outputs")
    train("", f"resume={directory.name}")
    assert_same_results(directory, reference)
    assert "sphere: global: resumed at 100%" in capsys.readouterr().out

    files_before = read_all_files(directory)
    train("", f"resume={directory.name}")
    assert "already finished" in capsys.readouterr().out
    assert read_all_files(directory) == files_before


def truncate_checkpoint(directory):
    path = directory / "checkpoint/0002.pt"
    path.write_bytes(path.read_bytes()[:500])


def increase_checkpoint_version(directory):
    path = directory / "checkpoint/0002.pt"
    torch.save(torch.load(path) | {"version": 99}, path)


def change_stored_seed(directory):
    path = directory / "config.yaml"
    path.write_text(path.read_text().replace("seed: 0", "seed: 1"))


def corrupt_run_info(directory):
    (directory / "run.json").write_text("{")


@pytest.mark.parametrize(
    ("modify_files", "message"),
    [
        (truncate_checkpoint, "0002.pt is damaged"),
        (increase_checkpoint_version, "version 99"),
        (change_stored_seed, "another config"),
        (corrupt_run_info, "damaged"),
    ],
)
def test_damaged_or_mismatched_files_are_rejected_and_kept(train, monkeypatch, capsys, modify_files, message):
    raise_signal_at_step(monkeypatch, TrialRunner, 30)
    directory = train(f"{SPHERE} methods=[global,local]", expected_status=SIGINT_STATUS)
    modify_files(directory)
    files_before = read_all_files(directory)
    train("", f"resume={directory}", expected_status=1)
    assert message in capsys.readouterr().err
    assert read_all_files(directory) == files_before


def test_unfinished_run_continues_only_with_the_same_config(train, monkeypatch):
    directory = Path("run")
    command = f"{SPHERE} hydra.run.dir=run"
    steps = raise_signal_at_step(monkeypatch, TrialRunner, 10)
    train(command, expected_status=SIGINT_STATUS)
    files_before = read_all_files(directory)
    train(f"{command} seed=1", expected_status=1)
    assert read_all_files(directory) == files_before
    train(command)
    assert len(steps) == 25
    assert read_rows(directory) == read_rows(train(SPHERE))


def test_duration_includes_the_time_before_resuming(train, monkeypatch):
    raise_signal_at_step(monkeypatch, TrialRunner, 1)
    directory = train(SPHERE, expected_status=SIGINT_STATUS)
    (directory / "run.json").write_text(json.dumps(read_run_info(directory) | {"seconds": 1e4}))
    train("", f"resume={directory}")
    assert Results.load(directory).info["seconds"] > 1e4
