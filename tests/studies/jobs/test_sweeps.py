import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import wandb

from tests.studies.helpers import (
    SIGINT_STATUS,
    SPHERE,
    raise_signal_at_step,
    read_all_files,
    read_best_values,
    read_run_info,
    read_wandb_records,
    write_file,
)
from torchswarm import report
from torchswarm.studies.trials.trial_runner import TrialRunner

FAILING_MODULE = """
import os, signal

def compute_cost(x, seed):
    if seed == 1:
        raise ArithmeticError("the solver diverged")
    if seed == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return (x**2).sum(-1)
"""
FIXED_MODULE = FAILING_MODULE.replace("seed == 1", "False")
COMMAND = f"{SPHERE} task.bounds=[-1,2] +task.function={{_target_:objective.compute_cost,seed:${{seed}}}}"
SHORT_COMMAND = f"--config-dir=conf +experiment=custom {COMMAND} swarm.iterations=5"
SWEEP_COMMAND = f"-m {SHORT_COMMAND} seed=0,1,2,3 hydra.sweep.dir=sweep"


def read_statuses(sweep_directory):
    """Return each job's status in the sweep's report, by the job's overrides."""
    return pd.read_csv(sweep_directory / "tables/runs.csv").set_index("run")["status"]


def rebuild_runs_table(sweep_directory):
    assert report.main([str(sweep_directory)]) == 0
    return pd.read_csv(Path(sweep_directory, "tables/runs.csv"))


def replace_objective(source):
    Path("objective.py").write_text(source)
    del sys.modules["objective"]


def test_failed_job_does_not_stop_the_sweep_and_each_job_has_a_wandb_run(train, tmp_path, capsys):
    write_file(tmp_path / "objective.py", FAILING_MODULE)
    sweep = train(f"-m {COMMAND} seed=0,1,2 wandb.mode=offline", expected_status=1)
    wandb.teardown()
    assert "failed: 1 (seed=1)" in capsys.readouterr().err
    statuses = read_statuses(sweep)
    assert statuses.index[-1] == "seed=1"
    assert "the solver diverged" in statuses["seed=1"]
    assert "Traceback" in (sweep / "1/run.log").read_text()
    assert not (sweep / "1/results.csv").exists()
    assert read_best_values(sweep / "2") == read_best_values(train(f"{COMMAND} seed=2"))
    assert read_best_values(sweep / "2") != read_best_values(sweep / "0")

    records_by_job = [read_wandb_records(sweep / str(job_number)) for job_number in range(3)]
    wandb_runs = [records["run"][0] for records in records_by_job]
    assert [records["exit"][0]["exit_code"] for records in records_by_job] == [0, 1, 0]
    assert len({run["run_id"] for run in wandb_runs}) == 3
    assert {run["run_group"] for run in wandb_runs} == {sweep.name}
    for seed, run in enumerate(wandb_runs):
        assert f"seed={seed}" in run["display_name"]
        assert run["config"]["update"]["task"]["function"]["seed"] == seed

    replace_objective(FIXED_MODULE)
    train("accept_changes=true", f"resume={sweep}")
    assert read_best_values(sweep / "1") == read_best_values(train(f"{COMMAND} seed=1"))


@pytest.mark.parametrize(
    ("plugin", "launcher_overrides"),
    [("joblib", "+launcher=joblib hydra.launcher.n_jobs=2"), ("submitit", "+launcher=local")],
    ids=["joblib", "submitit"],
)
def test_parallel_launcher_divides_the_cores_and_survives_a_killed_job(
    train, tmp_path, monkeypatch, capfd, plugin, launcher_overrides
):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    write_file(tmp_path / "conf/objective.py", FAILING_MODULE)
    write_file(tmp_path / "conf/experiment/Custom.yml", "trials: 2")
    monkeypatch.setenv("TORCHSWARM_CORES", "2")
    command = f"--config-dir=conf +experiment=custom {COMMAND} device=cpu"
    sweep = train(f"-m {command} {launcher_overrides} seed=7,0,1", expected_status=1)
    stderr = capfd.readouterr().err
    assert "failed: 0 (seed=7), 2 (seed=1)" in stderr
    assert "Traceback" not in stderr
    statuses = read_statuses(sweep)
    assert "killed" in statuses["seed=7"]
    assert "the solver diverged" in statuses["seed=1"]
    assert statuses["seed=0"] == "finished"
    assert read_run_info(sweep / "1")["threads"] == 1
    assert read_best_values(sweep / "1") == read_best_values(train(command))


def test_invalid_config_or_system_exit_does_not_stop_later_batches(train, tmp_path):
    write_file(tmp_path / "objective.py", FAILING_MODULE.replace("ArithmeticError", "SystemExit"))
    sweep = train(f"-m {COMMAND} seed=-1,1,0 hydra.sweeper.max_batch_size=1", expected_status=1)
    statuses = read_statuses(sweep)
    assert statuses["seed=0"] == "finished"
    assert statuses["seed=1"] == "failed: SystemExit: the solver diverged"
    assert statuses["seed=-1"].startswith("failed: seed")


@pytest.fixture
def interrupted_sweep(train, tmp_path, monkeypatch, one_iteration_per_step):
    """The directory of `SWEEP_COMMAND`, interrupted during the second of four jobs."""
    write_file(tmp_path / "objective.py", FIXED_MODULE)
    write_file(tmp_path / "conf/experiment/custom.yaml", "trials: 2\nname: job${hydra:job.num}")
    raise_signal_at_step(monkeypatch, TrialRunner, 7)
    train(SWEEP_COMMAND, expected_status=SIGINT_STATUS)
    directory = Path("sweep")
    assert [path.parent.name for path in directory.glob("*/results.csv")] == ["0"]
    return directory


@pytest.mark.parametrize("restart_mode", ["resume", "repeat the command", "resume release 0.1.0"])
def test_interrupted_sweep_runs_the_remaining_jobs(train, interrupted_sweep, restart_mode):
    expected_values = read_best_values(train(f"{SHORT_COMMAND} seed=3 name=reference"))
    first_job_files = read_all_files(interrupted_sweep / "0")
    if restart_mode == "resume":
        Path("conf/experiment/custom.yaml").write_text("trials: 9")  # the stored job records take precedence
        train("resume=sweep")
    elif restart_mode == "repeat the command":
        train(SWEEP_COMMAND)
    else:
        shutil.rmtree(interrupted_sweep / ".torchswarm")
        train("resume=sweep")
    assert rebuild_runs_table(interrupted_sweep)["status"].tolist() == ["finished"] * 4
    assert read_best_values(interrupted_sweep / "3") == expected_values
    assert read_run_info(interrupted_sweep / "3")["name"] == "job3"
    assert read_all_files(interrupted_sweep / "0") == first_job_files


def test_release_0_1_sweep_starts_no_new_jobs_after_a_config_change(train, interrupted_sweep, capsys):
    shutil.rmtree(interrupted_sweep / ".torchswarm")
    Path("conf/experiment/custom.yaml").write_text("trials: 9")
    train("resume=sweep", expected_status=1)
    assert "config files changed" in capsys.readouterr().err
    assert sorted(path.parent.name for path in interrupted_sweep.glob("*/results.npz")) == ["0", "1"]


def test_code_change_within_a_sweep_requires_accept_changes(train, interrupted_sweep, capsys):
    replace_objective(FAILING_MODULE.replace("seed == 1", "seed == 9"))
    train("resume=sweep", expected_status=1)
    assert capsys.readouterr().err.count("objective.py changed since") == 3
    train("resume=sweep accept_changes=true")
    statuses = rebuild_runs_table(interrupted_sweep)["status"]
    assert statuses.str.contains("objective.py changed").tolist() == [False, True, True, True]


def test_reused_sweep_directory_reports_only_the_new_jobs(train, capsys):
    directory = Path("sweep")
    command = f"-m {SPHERE} hydra.sweep.dir=sweep"
    train(f"{command} seed=0,1,2")
    write_file(directory / "2/notes.txt", "written by the user")
    assert len(rebuild_runs_table(directory)) == 3
    files_before = read_all_files(directory)
    for seeds, message in (("0,1,2", "finished sweep"), ("0,1", "another sweep"), ("5,6,7", "another sweep")):
        train(f"{command} seed={seeds}", expected_status=1)
        assert message in capsys.readouterr().err
    train(f"{SPHERE} hydra.run.dir=sweep overwrite=true", expected_status=1)
    train(f"-m {SPHERE} hydra.sweep.dir=sweep/0 overwrite=true", expected_status=1)
    assert read_all_files(directory) == files_before

    train(f"{command} seed=0,1,2,3")  # adding jobs is allowed
    train(f"{command} seed=5,6 overwrite=true")
    remaining_names = {path.name for path in directory.glob("[!.]*")}
    assert remaining_names - {"report.html", "tables", "figures"} == {"0", "1", "2", "multirun.yaml"}
    assert [path.name for path in directory.glob("2/[!.]*")] == ["notes.txt"]
    assert rebuild_runs_table(directory)["run"].tolist() == ["seed=5", "seed=6"]


@pytest.mark.parametrize("name", ["multirun.yaml", "1/config.yaml"])
def test_sweep_does_not_overwrite_user_files(train, capsys, name):
    user_path = Path("sweep", name)
    write_file(user_path, "owner: user")
    train(f"-m {SPHERE} seed=0,1 hydra.sweep.dir=sweep overwrite=true", expected_status=1)
    assert user_path.name in capsys.readouterr().err
    assert read_all_files(Path("sweep")) == {user_path: b"owner: user"}
