"""Experiments on tasks with several objectives."""

import json

import moocore
import numpy as np
import pandas as pd
import pytest
import torch

import torchswarm as ts
from tests.studies.helpers import SIGINT_STATUS, raise_signal_at_step, read_wandb_records
from torchswarm.studies.records import Results
from torchswarm.studies.report.plots import build_plots
from torchswarm.studies.trials.trial_runner import TrialRunner

TASK = (
    f"tasks=pair +define.tasks.pair.function._target_={__name__}.compute_values task.bounds=[-2,3] "
    "task.dim=3 task.objectives=2 task.maximize=[false,true] "
    "swarm.max_evaluations=300 swarm.front_size=20 trials=3"
)


def compute_values(x):
    return torch.stack([(x**2).sum(-1), -((x - 1) ** 2).sum(-1)], -1)


def test_report_and_wandb_show_the_fronts_and_their_hypervolumes(train):
    run_directory = train(f"{TASK} wandb.mode=offline")
    results = Results.load(run_directory)
    (trials,) = results.trials
    options = {"objectives": 2, "maximize": [False, True], "front_size": 20, "max_evaluations": 300}
    fronts = [values.numpy() for values in ts.minimize(compute_values, [(-2, 3)] * 3, runs=3, **options).fun]
    np.testing.assert_array_equal(trials.fronts[:, -1], fronts)

    costs = np.array(fronts) * [1, -1]
    best_costs = moocore.filter_dominated(costs.reshape(-1, 2))
    normalized = (costs - best_costs.min(0)) / (1.1 * np.ptp(best_costs, axis=0))
    np.testing.assert_allclose(trials.best, [moocore.hypervolume(front, ref=1) for front in normalized])
    assert (trials.curve[:, 0] < trials.best).all()
    assert trials.curve_evaluations[-1] == 300

    assert len(pd.read_csv(next(run_directory.rglob("fronts.csv")))) == 20
    assert {"front_pair", "curves"} <= {figure.name for figure in build_plots(results)}
    logged = json.dumps(read_wandb_records(run_directory)["history"])
    assert "curve/pair/pso" in logged
    assert "tables/fronts" in logged


def test_resumed_run_gives_the_same_fronts(train, monkeypatch):
    (expected,) = Results.load(train(TASK)).trials
    raise_signal_at_step(monkeypatch, TrialRunner, 15)
    run_directory = train(TASK, expected_status=SIGINT_STATUS)
    train(f"resume={run_directory}")
    np.testing.assert_array_equal(Results.load(run_directory).trials[0].fronts, expected.fronts)


def test_sweep_scores_all_jobs_against_one_reference_point(train):
    sweep_directory = train(f"-m {TASK} seed=0,1")
    assert len(pd.read_csv(next(sweep_directory.glob("*/fronts.csv")))) == 20


def test_pendulum_energy_experiment_gives_a_front_of_policies(train):
    run_directory = train("+experiment=pendulum_energy trials=1 task.hidden=2 swarm.max_evaluations=500")
    (trials,) = Results.load(run_directory).trials
    assert list(trials.maximized_objectives) == [True, True]
    assert trials.front_points.shape == (1, 100, 11)
    assert 0 < trials.best[0] < 1


@pytest.mark.parametrize("override", ["methods=cmaes", "task.noisy=true", "swarm.topology=local"])
def test_unsupported_key_is_rejected(train, capsys, override):
    train(TASK.replace(" swarm.front_size=20", ""), override, expected_status=1)
    assert "can't be set with objectives=2" in capsys.readouterr().err
