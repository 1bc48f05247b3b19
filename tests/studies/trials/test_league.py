"""The league experiment, its benchmark suites, and the peers on the command line."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from tests.studies.helpers import (
    SIGINT_STATUS,
    raise_signal_at_step,
    read_best_values,
    read_rows,
    write_file,
)
from torchswarm.studies.config import suites
from torchswarm.studies.records import Results
from torchswarm.studies.trials.trial_runner import TrialRunner


def test_league_reports_and_resumes(train, monkeypatch):
    pytest.importorskip("ioh")
    command_line = (
        "+experiment=league tasks=[1,15] task.dim=2 task.evaluations_per_dim=[100,200] trials=2 "
        "methods=[torchswarm,torchswarm_half,scipy_de]"
    )
    run_directory = train(command_line)
    assert {"shares.csv", "mean_ranks.csv"} <= {path.name for path in (run_directory / "tables").iterdir()}
    budgets = {
        (trials.task, trials.method): trials.curve_evaluations[-1]
        for trials in Results.load(run_directory).trials
    }
    assert budgets["bbob_f15_d2_e200", "torchswarm_half"] == 200
    assert budgets["bbob_f15_d2_e200", "scipy_de"] == 400
    assert read_rows(train(f"{command_line} batch=1")) == read_rows(run_directory)

    raise_signal_at_step(monkeypatch, TrialRunner, 3)
    interrupted_directory = train(command_line, expected_status=SIGINT_STATUS)
    train(f"resume={interrupted_directory}")
    assert read_rows(interrupted_directory) == read_rows(run_directory)


def test_peer_runs_outside_the_league_and_stops_at_the_target(train, tmp_path):
    write_file(tmp_path / "objectives.py", "def compute_cost(x):\n    return ((x - 2) ** 2).sum()\n")
    run_directory = train(
        "tasks=custom +task.function._target_=objectives.compute_cost task.vectorized=false "
        "task.bounds=[-5,5] task.dim=2 methods=dual_annealing swarm.max_evaluations=400 swarm.target=1e-6"
    )
    assert read_best_values(run_directory)[0] <= 1e-6
    assert int(read_rows(run_directory)[0]["evaluations"]) < 400


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("tasks=sphere task.dim=2 methods=jso", "jso needs the minionpy package: install the league extra"),
        ("tasks=cec2017 task.dim=30", "install the league extra"),
        ("tasks=cec2017 task.dim=7", "dim=7"),
        ("tasks=sphere task.dim=2 study=league", "needs functions with task.evaluations_per_dim"),
        ("tasks=sphere task.dim=2 task.evaluations_per_dim=0", "evaluations_per_dim=0"),
        ("tasks=sphere task.dim=2 swarm.budget_share=0.5", "swarm.budget_share has no effect"),
        ("tasks=sphere task.dim=2 task.evaluations_per_dim=50 swarm.budget_share=2", "budget_share=2"),
        ("tasks=sphere task.dim=2 task.evaluations_per_dim=50 swarm.iterations=9", "sets the budget"),
        ("tasks=sphere task.dim=2 methods=scipy_de swarm.popsize=9", "swarm.popsize has no effect"),
    ],
)
def test_invalid_league_config_is_rejected(train, monkeypatch, capsys, command_line, message):
    monkeypatch.setitem(sys.modules, "minionpy", None)  # makes its import fail
    train(command_line, expected_status=1)
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize("suite", suites.SUITES)
def test_suite_costs_are_independent_of_the_batch(suite):
    pytest.importorskip("minionpy" if suite == "cec2017" else "ioh")
    dim = None if suite in ("cec2013", "graph") else 10
    function = suites.SuiteFunction(suite, suites.get_function_numbers(suite)[0], 1, dim)
    points = np.random.default_rng(0).uniform(*function.bounds.T, (3, len(function.bounds)))
    if function.has_integer_variables:
        points = points.round()
    costs = function(points)
    assert costs.tolist() == [function(point[None])[0] for point in points]
    assert np.isfinite(costs).all()
    if function.is_error:
        assert (costs > 0).all()


def test_maximized_suite_function_gives_the_error_from_its_maximum():
    pytest.importorskip("ioh")
    five_peaks = suites.SuiteFunction("cec2013", 1101, 1, None)
    assert five_peaks(np.array([[0.0], [2.5], [5.0]])).tolist() == [0, 200, 40]


@pytest.mark.parametrize(
    "overrides",
    [
        "task.evaluations_per_dim=29 methods=[local,scipy_de]",
        "swarm.max_evaluations=58 methods=[learned,scipy_de]",
    ],
)
def test_budget_is_not_rounded_to_a_multiple_of_particles(train, overrides):
    run_directory = train(f"tasks=rastrigin task.dim=2 {overrides}")
    assert [row["evaluations"] for row in read_rows(run_directory)] == ["58", "58"]


def test_function_in_two_task_entries_gets_two_names(train):
    run_directory = train(
        "tasks=[bbob_f3,second_instance] task.dim=2 methods=local swarm.iterations=2",
        "+define.tasks.second_instance={function:bbob,instance:2}",
    )
    assert len({row["task"] for row in read_rows(run_directory)}) == 1 + 24


@pytest.mark.skipif(importlib.util.find_spec("minionpy") is None, reason="minionpy is not installed")
def test_matplotlib_imports_after_minionpy():
    script = (
        "from torchswarm.studies.config import extras\n"
        "extras.import_optional('minionpy', 'this test')\n"
        "import matplotlib.backends.backend_pdf\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
