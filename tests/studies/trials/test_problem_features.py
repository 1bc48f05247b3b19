"""Named variables, equalities, data, noise and step budgets in experiments."""

import math
from pathlib import Path

import numpy as np
import pytest

from tests.studies.helpers import (
    SIGINT_STATUS,
    raise_signal_at_step,
    read_best_values,
    read_rows,
    write_file,
)
from torchswarm.studies.records import Results
from torchswarm.studies.trials.trial_runner import TrialRunner

USER_MODULE = """
import math
import torch

generator = torch.Generator().manual_seed(0)

def compute_tuning_loss(point):
    return (math.log10(point["rate"]) + 3) ** 2 + (point["depth"] - 5) ** 2 + (point["kind"] == "relu")

def compute_sum(x):
    return x.sum(-1)

def compute_circle_residual(x):
    return (x**2).sum(-1) - 1

def compute_circle_gradient(x):
    return 2 * x

def compute_squared_distance(x, centers):
    return ((x - centers[:, None]) ** 2).sum(-1)

def compute_noisy_sphere(x):
    return compute_circle_residual(x) + 1 + torch.randn(len(x), generator=generator)
"""
TUNING_EXPERIMENT = """
tasks: custom
task:
  function: {_target_: user_code.compute_tuning_loss}
  vectorized: false
  bounds:
    rate: {_target_: torchswarm.Real, low: 1e-6, high: 1, log: true}
    depth: {_target_: torchswarm.Integer, low: 1, high: 8}
    kind: {_target_: torchswarm.Choice, values: [relu, tanh]}
"""
FITTING_EXPERIMENT = """
tasks: custom
task:
  function: {_target_: user_code.compute_squared_distance}
  data: {_target_: numpy.load, file: centers.npy}
  bounds: [[[0, 5], [0, 5]], [[0, 2], [0, 5]], [[0, 9], [0, 9]]]
  x0: [[0, 0], [1, 1], [9, 9]]
"""
STEP_BUDGET_EXPERIMENT = """
tasks: custom
task:
  policy: {_target_: tests.policies.environments.SlideEnv}
  env_kwargs: {offset: 7.0}
  hidden: none
  steps: 20
  fresh_episodes: 10
swarm: {max_steps: 6000}
"""


@pytest.fixture(autouse=True)
def user_files(tmp_path):
    write_file(tmp_path / "user_code.py", USER_MODULE)
    np.save(tmp_path / "centers.npy", [[1.0, 2], [3, 4], [5, 6]])


def format_experiment(function_name, task_keys):
    """The YAML of an experiment on a function of `USER_MODULE` in two dimensions."""
    return f"tasks: custom\ntask: {{function: {{_target_: user_code.{function_name}}}, dim: 2, {task_keys}}}"


def test_named_variables_work_with_every_kind_of_method_and_appear_in_results(run_experiment, capsys):
    run_directory = run_experiment(
        TUNING_EXPERIMENT, "methods=[learned,cmaes,scipy_de] swarm.max_evaluations=120 trials=2"
    )
    for row in read_rows(run_directory):
        rate_loss = (math.log10(float(row["x.rate"])) + 3) ** 2
        depth_loss = (int(row["x.depth"]) - 5) ** 2
        kind_loss = row["x.kind"] == "relu"
        assert float(row["best"]) == pytest.approx(rate_loss + depth_loss + kind_loss)
    assert max(read_best_values(run_directory, method="learned")) < 1e-4
    assert "x.kind" in capsys.readouterr().out


@pytest.mark.parametrize("budget_override", ["swarm.max_evaluations=600", "task.evaluations_per_dim=300"])
def test_nonlinear_equality_is_satisfied(run_experiment, budget_override):
    yaml_text = format_experiment(
        "compute_sum", "bounds: [-2, 2], equalities: {_target_: user_code.compute_circle_residual}"
    )
    run_directory = run_experiment(yaml_text, f"trials=2 {budget_override}")
    assert read_best_values(run_directory) == pytest.approx([-math.sqrt(2)] * 2, abs=1e-5)


@pytest.mark.parametrize("jac", ["autograd", "{_target_: user_code.compute_circle_gradient}"])
def test_jac_is_used_by_the_methods_that_have_a_smooth_move(run_experiment, jac):
    yaml_text = format_experiment("compute_circle_residual", f"bounds: [-2, 3], jac: {jac}")
    run_directory = run_experiment(yaml_text, "methods=[learned,global] trials=2 swarm.max_evaluations=40")
    assert read_best_values(run_directory, method="learned") == pytest.approx([-1, -1], abs=1e-15)


def test_linear_equality_is_satisfied_with_an_infinite_bound(run_experiment):
    constraint = "{_target_: scipy.optimize.LinearConstraint, A: [1, 1], lb: 100, ub: 100}"
    yaml_text = format_experiment(
        "compute_circle_residual", f"bounds: [0, .inf], x0: [1, 1], constraints: {constraint}"
    )
    assert read_best_values(run_experiment(yaml_text, "swarm.max_evaluations=800")) == pytest.approx([4999])


@pytest.mark.parametrize("overrides", ["", "batch=2", "methods=cmaes"])
def test_each_row_of_data_is_a_trial(run_experiment, overrides):
    run_directory = run_experiment(FITTING_EXPERIMENT, f"swarm.max_evaluations=800 {overrides}")
    (trials,) = Results.load(run_directory).trials
    expected = np.array([[1, 2], [2, 4], [5, 6]])  # the second center is outside its trial's bounds
    assert trials.x == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("one_iteration_per_step")
def test_resume_rejects_changed_data(run_experiment, train, monkeypatch, capsys):
    raise_signal_at_step(monkeypatch, TrialRunner, 3)
    run_directory = run_experiment(FITTING_EXPERIMENT, "swarm.iterations=20", expected_status=SIGINT_STATUS)
    data_path = Path("centers.npy")
    original_data = data_path.read_bytes()
    np.save(data_path, np.ones((3, 2)))
    train(f"resume={run_directory}", expected_status=1)
    assert "the data of custom changed" in capsys.readouterr().err

    data_path.write_bytes(original_data)
    train(f"resume={run_directory}")
    uninterrupted_directory = run_experiment(FITTING_EXPERIMENT, "swarm.iterations=20")
    assert read_best_values(run_directory) == read_best_values(uninterrupted_directory)


def test_noisy_task_reports_unbiased_values_and_rejects_external_algorithms(run_experiment, capsys):
    yaml_text = format_experiment("compute_noisy_sphere", "bounds: [-2, 2], noisy: true")
    run_directory = run_experiment(yaml_text, "trials=30 swarm.max_evaluations=1000")
    assert np.mean(read_best_values(run_directory)) == pytest.approx(0.05, abs=0.15)
    run_experiment(yaml_text, "methods=cmaes", expected_status=1)
    assert "algorithm=cmaes can't run on a noisy task" in capsys.readouterr().err


@pytest.mark.usefixtures("one_iteration_per_step")
def test_step_budget_gives_curves_by_steps_and_an_animation_and_resumes(run_experiment, train, monkeypatch):
    overrides = "trials=2 threads=1"
    run_directory = run_experiment(STEP_BUDGET_EXPERIMENT, overrides)
    (trials,) = Results.load(run_directory).trials
    assert trials.unit == "steps"
    assert trials.curve_evaluations[-1] == 6000
    assert trials.score.min() > 17
    assert (run_directory / "figures/episode_custom.gif").read_bytes().startswith(b"GIF")

    raise_signal_at_step(monkeypatch, TrialRunner, 14)
    interrupted_directory = run_experiment(STEP_BUDGET_EXPERIMENT, overrides, expected_status=SIGINT_STATUS)
    train(f"resume={interrupted_directory}")
    assert read_rows(interrupted_directory) == read_rows(run_directory)


def test_sweep_can_give_one_task_different_data(train):
    write_file(Path("fitting.py"), "def compute_cost(x, center): return (x[..., 0] - center[:, None]) ** 2")
    definition = "+define.tasks.fit={function:{_target_:fitting.compute_cost},bounds:[0,3],dim:1}"
    sweep_directory = train(f"-m {definition} task.data=[1.0],[2.0] methods=global swarm.iterations=60")
    best_points = [Results.load(sweep_directory / job).trials[0].x.item() for job in ("0", "1")]
    assert best_points == pytest.approx([1, 2], abs=0.01)
