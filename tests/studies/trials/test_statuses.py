"""Trials without a budget stop at convergence, and every trial's status reaches the outputs."""

from pathlib import Path

import numpy as np
import pytest

import torchswarm as ts
from tests.studies.helpers import (
    SIGINT_STATUS,
    raise_signal_at_step,
    read_rows,
    read_wandb_records,
    write_file,
)
from torchswarm.studies.records import Results
from torchswarm.studies.report.metrics import build_summary_metrics
from torchswarm.studies.trials.trial_runner import TrialRunner

SPHERE = "tasks=sphere task.dim=3 task.bounds=[-5,5] trials=3"


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ("batch=2", {}),
        ("swarm.max_time=3600", {"max_time": 3600}),
        ("swarm.tolerance=0.01 swarm.max_evaluations=9000", {"tolerance": 0.01, "max_evaluations": 9000}),
        ("+define.methods.large.particles=30", {"particles": 30}),
    ],
)
def test_trials_converge_as_the_runs_of_minimize_do(train, overrides, options):
    expected = ts.minimize(ts.functions.sphere, [(-5, 5)] * 3, runs=3, history=True, **options)
    run_directory = train(f"{SPHERE} {overrides}")

    (trials,) = Results.load(run_directory).trials
    assert trials.converged.all()
    assert trials.evaluations.tolist() == expected.evaluations.tolist()
    assert trials.best.tolist() == expected.fun.tolist()
    iterations = trials.curve_evaluations // trials.curve_evaluations[0]
    assert np.array_equal(trials.curve, expected.history.best[:, iterations.clip(max=expected.nit) - 1])
    assert {(row["status"], row["converged"]) for row in read_rows(run_directory)} == {("CONVERGED", "True")}
    if "max_evaluations" not in options:
        assert trials.curve_evaluations[-2] < expected.nfev <= trials.curve_evaluations[-1]


@pytest.mark.usefixtures("one_iteration_per_step")
def test_resumed_trials_converge_at_the_same_point(train, monkeypatch):
    expected_rows = read_rows(train(SPHERE, "batch=2"))
    raise_signal_at_step(monkeypatch, TrialRunner, 30)
    run_directory = train(SPHERE, "batch=2", expected_status=SIGINT_STATUS)
    train(f"resume={run_directory}")
    assert read_rows(run_directory) == expected_rows


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ("swarm.max_evaluations=80", "BUDGET_EXHAUSTED"),
        ("task.evaluations_per_dim=20", "BUDGET_EXHAUSTED"),
        ("swarm.max_evaluations=4000 swarm.target=10", "TARGET_REACHED"),
        ("task.evaluations_per_dim=1000 swarm.target=10", "TARGET_REACHED"),
        ("swarm.max_evaluations=4000 swarm.patience=2 swarm.tolerance=1000", "STALLED"),
        ("swarm.max_evaluations=4000 swarm.max_time=1e-9", "TIME_LIMIT"),
        ("swarm.max_evaluations=80 +task.constraints._target_=limits.exceed_limit", "INFEASIBLE"),
    ],
)
def test_swarm_and_peer_report_the_same_status(train, overrides, expected_status):
    write_file(Path("limits.py"), "def exceed_limit(x):\n    return x[:, 0] + 100\n")
    rows = read_rows(train(f"{SPHERE} methods=[global,scipy_de] {overrides}"))
    assert [(row["status"], row["converged"]) for row in rows] == [(expected_status, "False")] * 6


def test_statuses_reach_the_report_and_wandb(train):
    run_directory = train(f"{SPHERE} methods=[learned,global] wandb.mode=offline")
    header, learned_row, global_row = (run_directory / "tables/statuses.csv").read_text().splitlines()
    assert header == "task,method,converged,budget exhausted,median evaluations"
    assert learned_row.startswith("sphere,learned,3,0,")
    assert global_row == "sphere,global,0,3,40000"
    metrics = build_summary_metrics(Results.load(run_directory))
    assert metrics["converged_fraction/sphere/learned"] == 1
    assert metrics["converged_fraction/sphere/global"] == 0
    records = str(read_wandb_records(run_directory))
    assert "converged_fraction/sphere/learned" in records
    assert "tables/statuses" in records
