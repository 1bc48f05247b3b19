import logging
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from unittest.mock import MagicMock

import numpy as np
import pytest
import wandb

from tests.studies import samples
from tests.studies.helpers import SCENARIO, SIGINT_STATUS, SPHERE, raise_signal_at_step, read_wandb_records
from torchswarm.studies.jobs import tracking, wandb_connection
from torchswarm.studies.jobs.tracking import Tracker
from torchswarm.studies.records import Results
from torchswarm.studies.report import write_report
from torchswarm.studies.trials import monitor
from torchswarm.studies.trials.agent_training import AgentTraining
from torchswarm.studies.trials.trial_runner import TrialRunner

PPO_COMMAND = f"{SCENARIO} tasks=sphere methods=ppo hydra.run.dir=run"
OFFLINE_RUN_SCRIPT = """
from pathlib import Path
from torchswarm.studies.jobs.wandb_connection import WandbConnection, set_wandb_environment

with set_wandb_environment(Path.cwd()):
    connection = WandbConnection(Path.cwd(), "auto", outage_marker=None)
    connection.finish_run(connection.start_run(), error=None)
"""


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    """An empty home directory, with W&B offline and without credentials."""
    for variable in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(variable)
    directory = tmp_path / "home"
    directory.mkdir()
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield directory
    wandb.teardown()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The directory, the results and the report of a run with trials, trainings and a policy."""
    directory = tmp_path_factory.mktemp("run")
    results = samples.make_policy_results(steps=4)
    results.trials = [samples.make_trials("my task", "pso", [1, 2, 6], start=100)]
    results.trainings = [samples.make_training("rastrigin", 3), samples.make_training("sphere", 2)]
    results.notes = {"Timing": [{"part": "ppo", "seconds": 2.0}]}
    results.save(directory)
    for model in (*results.trainings, *results.policies):
        (directory / model.file).parent.mkdir(exist_ok=True)
        (directory / model.file).write_bytes(b"weights")
    return directory, Results.load(directory), write_report(directory)


@pytest.fixture
def mock_init(monkeypatch):
    """A mock of `wandb.init`, which returns a mock of a new online run."""
    monkeypatch.setattr(wandb, "init", MagicMock())
    wandb.init.return_value.offline = False
    wandb.init.return_value.resumed = False
    return wandb.init


@pytest.fixture
def log_every_iteration(monkeypatch, one_iteration_per_step):
    monkeypatch.setattr(monitor, "MIN_INTERVAL_SECONDS", 0)


def get_init_modes(mock_init):
    return [call.kwargs["mode"] for call in mock_init.call_args_list]


def get_logged_rows(mock_init):
    return [call.args[0] for call in mock_init.return_value.log.call_args_list]


def test_offline_run_contains_series_summary_media_and_artifacts(finished_run, home_directory, caplog):
    directory, results, report = finished_run
    caplog.set_level(logging.INFO, wandb_connection.__name__)
    with Tracker(directory, name="seed=0", group="sweep", config={"swarm": {"particles": 10}}) as tracker:
        for training in results.trainings * 2:  # repeated updates must be skipped
            for row in training.rows:
                tracker.log_update(training.name, row)
        (trials,) = results.trials
        tracker.log_curve("my_task/pso", "evaluations", trials.curve_evaluations, trials.curve, False)
        tracker.log_results(results, report)

    records = read_wandb_records(directory)
    run = records["run"][0]
    assert (run["display_name"], run["run_group"], run["project"]) == ("seed=0", "sweep", "torchswarm")
    assert run["config"]["update"]["swarm"] == {"particles": 10}
    assert records["exit"][0]["exit_code"] == 0

    axis_by_metric = {metric["name"]: metric.get("step_metric") for metric in records["metric"]}
    history = [record["item"] for record in records["history"]]

    def get_series(key):
        return [(row[axis_by_metric[key]], row[key]) for row in history if key in row]

    for training in results.trainings:
        assert get_series(f"ppo/kl/{training.name}") == [(row["update"], row["kl"]) for row in training.rows]
    assert get_series("curve/my_task/pso")[::5] == [(10, pytest.approx(100)), (60, 2)]

    summary = {key: value for record in records["summary"] for key, value in record["update"].items()}
    expected_summary = {
        "best": 1,
        "median": 2,
        "mean/my_task/pso": 3,
        "seconds": 12.5,
        "tables/trials.nrows": 3,
        "tables/timing.nrows": 1,
        "figures/boxes._type": "image-file",
        "figures/swing_up._type": "video-file",
    }
    assert {key: summary[key] for key in expected_summary} == expected_summary
    model_names = {artifact["name"] for artifact in records["artifact"] if artifact["type"] == "model"}
    assert model_names == {"policy-pendulum_swingup", "controller-rastrigin", "controller-sphere"}

    (message,) = [text for logger, _, text in caplog.record_tuples if logger == wandb_connection.__name__]
    assert f"wandb sync {directory}" in message
    assert not [path for path in home_directory.rglob("*") if path.is_file()]
    assert "WANDB_DATA_DIR" not in os.environ


def test_each_job_has_its_own_run_and_an_exception_sets_the_exit_code(tmp_path):
    with pytest.raises(KeyError), Tracker(tmp_path / "failed"):
        raise KeyError
    with Tracker(tmp_path / "finished"):
        pass
    failed_records = read_wandb_records(tmp_path / "failed")
    finished_records = read_wandb_records(tmp_path / "finished")
    assert failed_records["exit"][0]["exit_code"] == 1
    assert finished_records["exit"][0]["exit_code"] == 0
    assert failed_records["run"][0]["run_id"] != finished_records["run"][0]["run_id"]


@pytest.mark.parametrize(
    ("mode", "environment_mode", "is_logged_in", "expected_modes"),
    [
        ("auto", "", True, ["online"]),
        ("auto", "", False, ["offline"]),
        ("auto", "offline", True, ["offline"]),
        ("auto", "disabled", True, []),
        ("disabled", "", True, []),
        ("offline", "online", True, ["offline"]),
    ],
)
def test_mode_depends_on_the_config_the_environment_and_the_login(
    tmp_path, monkeypatch, mock_init, mode, environment_mode, is_logged_in, expected_modes
):
    monkeypatch.setenv("WANDB_MODE", environment_mode)
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: is_logged_in and not prompt and not verify)
    with Tracker(tmp_path, mode=mode) as tracker:
        tracker.log_update("agent", {"update": 1, "kl": 0.0})
    assert get_init_modes(mock_init) == expected_modes


def test_unknown_mode_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="got 'ofline'"):
        Tracker(tmp_path, mode="ofline")


def test_unreachable_server_falls_back_to_offline(tmp_path, monkeypatch, mock_init):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    mock_init.side_effect = [TimeoutError(), mock_init.return_value]
    with Tracker(tmp_path):
        assert mock_init.call_args.kwargs["mode"] == "offline"


@pytest.mark.parametrize("failing_function", ["init", "log", "log_artifact", "finish"])
def test_wandb_failure_is_only_a_warning(finished_run, mock_init, caplog, failing_function):
    directory, results, report = finished_run
    run = mock_init.return_value
    run.id = "abc"
    is_started = failing_function != "init"
    failing_mock = getattr(run, failing_function) if is_started else mock_init
    failing_mock.side_effect = RuntimeError("quota")
    with Tracker(directory) as tracker:
        tracker.log_results(results, report)
    assert "(quota). Local results are not affected" in caplog.text
    assert len(set(caplog.messages)) == len(caplog.messages)
    assert run.log_artifact.call_count == (4 if is_started else 0)
    assert run.finish.call_count == (1 if is_started else 0)


def test_long_table_is_split_into_parts(finished_run, mock_init, monkeypatch):
    directory, results, report = finished_run
    monkeypatch.setattr(tracking, "MAX_TABLE_ROWS", 2)
    with Tracker(directory) as tracker:
        tracker.log_results(results, report)
    logged_values = {key: value for row in get_logged_rows(mock_init) for key, value in row.items()}
    assert logged_values["tables/trials"].get_column("best") == [1, 2]
    assert logged_values["tables/trials_part_2"].get_column("best") == [6]


def test_sweep_stays_offline_after_an_outage_and_retries_on_resuming(train, monkeypatch, mock_init):
    def init_run(mode, **_):
        if mode == "online":
            raise wandb.errors.CommError("timed out")
        return mock_init.return_value

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    mock_init.side_effect = init_run
    raise_signal_at_step(monkeypatch, TrialRunner, 3)
    sweep = train(f"-m {SPHERE} swarm.iterations=1 seed=0,1,2 wandb.mode=auto", expected_status=SIGINT_STATUS)
    train(f"resume={sweep} wandb.mode=auto")
    assert get_init_modes(mock_init) == ["online", "offline", "offline", "offline", "online", "offline"]
    settings = mock_init.call_args_list[0].kwargs["settings"]
    assert (settings.init_timeout, settings.finish_timeout, settings.finish_timeout_raises) == (15, 60, True)


def test_finish_timeout_keeps_jobs_offline_for_the_retry_interval(tmp_path, mock_init, caplog):
    outage_marker = tmp_path / "outage"

    def run_empty_job():
        with Tracker(tmp_path, mode="online", outage_marker=outage_marker):
            pass

    mock_init.return_value.finish.side_effect = [TimeoutError(), None, None]
    run_empty_job()
    run_empty_job()
    os.utime(outage_marker, (0, 0))
    run_empty_job()
    assert get_init_modes(mock_init) == ["online", "offline", "online"]
    assert "timed out. To complete the upload: wandb sync" in caplog.text


@pytest.mark.parametrize("restart_command", ["resume=run", PPO_COMMAND])
def test_restarted_job_resumes_its_run_and_logs_each_point_once(
    train, monkeypatch, mock_init, log_every_iteration, restart_command
):
    run = mock_init.return_value
    raise_signal_at_step(monkeypatch, TrialRunner, 10)
    train(f"{PPO_COMMAND} wandb.mode=online", expected_status=SIGINT_STATUS)
    run.mark_preempting.assert_called_once()

    # The server's summary has the last logged value of each key.
    run.resumed = True
    run.summary = {key: value for row in get_logged_rows(mock_init) for key, value in row.items()}
    train(f"{restart_command} wandb.mode=online")
    rows = get_logged_rows(mock_init)
    assert [row["update"] for row in rows if "update" in row] == [1, 2, 3]
    assert [row["evaluations"] for row in rows if "curve/sphere/ppo" in row] == list(range(5, 121, 5))

    train(f"{PPO_COMMAND} wandb.mode=online overwrite=true")
    first_options, restart_options, overwrite_options = (call.kwargs for call in mock_init.call_args_list)
    assert restart_options["id"] == first_options["id"]
    assert restart_options["resume"] == "allow"
    assert overwrite_options["id"] != first_options["id"]


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (
            f"{SCENARIO} tasks=sphere methods=[local,ppo]",
            ["ppo/return/schwefel_2_22", "ppo/steps_per_second/schwefel_2_22", "curve/sphere/ppo"],
        ),
        (
            "+experiment=pendulum trials=2 task.hidden=8 swarm.max_evaluations=200",
            [
                "curve/pendulum_swingup/a",
                "curve/pendulum_swingup/b",
                "evaluations_per_second/pendulum_swingup/a",
            ],
        ),
    ],
    ids=["scenario", "pendulum"],
)
def test_each_point_reaches_the_offline_run_before_the_next_step(
    train, monkeypatch, log_every_iteration, command, keys
):
    runs = []
    received_values = defaultdict(list)
    original_init = wandb.init

    def init_and_record_run(**options):
        runs.append(original_init(**options))
        return runs[-1]

    def spy_on_step(task_class):
        original_step = task_class.step

        def read_summary_and_step(task):
            summary = runs[0].summary._as_dict()  # queries W&B's service process, which writes the run's file
            for key in summary.keys() & keys:
                received_values[key].append(summary[key])
            original_step(task)

        monkeypatch.setattr(task_class, "step", read_summary_and_step)

    monkeypatch.setattr(wandb, "init", init_and_record_run)
    spy_on_step(AgentTraining)
    spy_on_step(TrialRunner)
    directory = train(f"{command} wandb.mode=offline")
    history = [record["item"] for record in read_wandb_records(directory)["history"]]
    for key in keys:
        series = [row[key] for row in history if key in row]
        assert len(series) >= 3
        assert received_values[key][: len(series) - 1] == series[:-1]


@pytest.mark.parametrize(
    "command",
    [
        f"{SPHERE} trials=3 batch=2 swarm.target=0.5",
        f"{SPHERE} trials=2 methods=snes",
        f"{SPHERE} swarm.iterations=null task.evaluations_per_dim=30 trials=2 methods=[local,scipy_de]",
        "tasks=CartPole-v1 task.hidden=none task.steps=20 swarm.max_steps=20000 trials=2",
    ],
)
def test_logged_curve_is_the_median_of_the_stored_curves(train, mock_init, log_every_iteration, command):
    results = Results.load(train(f"{command} wandb.mode=offline"))
    rows = get_logged_rows(mock_init)
    for trials in results.trials:
        key = f"{trials.task}/{trials.method}"
        curve_rows = [row for row in rows if f"curve/{key}" in row]
        assert [row[trials.unit] for row in curve_rows] == trials.curve_evaluations.tolist()
        assert [row[f"curve/{key}"] for row in curve_rows] == pytest.approx(np.median(trials.curve, 0))
        assert any(row.get(f"{trials.unit}_per_second/{key}", 0) > 0 for row in rows)
        if trials.method != "scipy_de":  # a short trial of a peer optimizer is a single step
            assert sum(f"cursor/curve/{key}" in row for row in curve_rows) >= 3
    has_batch_median = any("batch_median" in key for row in rows for key in row)
    assert has_batch_median == ("CartPole" not in command)


def test_offline_run_opens_no_network_socket_and_prints_nothing(tmp_path):
    unshare = ["unshare", "--map-root-user", "--net"]  # a network namespace with only a loopback interface
    has_programs = shutil.which("unshare") and shutil.which("strace")
    if not has_programs or subprocess.call([*unshare, "strace", "-o", os.devnull, "true"]) != 0:
        pytest.skip("needs strace and a network namespace")
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "trace.txt"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    command = [*unshare, *strace, sys.executable, "-c", OFFLINE_RUN_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert "AF_INET" not in (tmp_path / "trace.txt").read_text()


def test_telemetry_is_disabled_before_the_first_wandb_call(tmp_path, monkeypatch, mock_init):
    telemetry_states = []
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setattr(
        wandb, "login", lambda **_: telemetry_states.append(wandb.env.error_reporting_enabled())
    )
    with Tracker(tmp_path):
        assert telemetry_states == [False]
    assert "WANDB_ERROR_REPORTING" not in os.environ
