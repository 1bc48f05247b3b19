"""The peers, and the exact counting of evaluations on a task that sets its own budget."""

import importlib.util

import numpy as np
import pytest
import torch

from torchswarm.problem.problem import build_problem
from torchswarm.studies.config.method_builder import adapt_method_to_task, build_method
from torchswarm.studies.config.schema import PEER_ALGORITHMS, Config, MethodConfig, TaskConfig
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials import peer_trial
from torchswarm.studies.trials.trial_runner import TrialRunner

PACKAGE_BY_PEER = dict.fromkeys(PEER_ALGORITHMS, "minionpy") | {
    "scipy_de": "scipy",
    "dual_annealing": "scipy",
    "biteopt": "fcmaes",
}
for_each_peer = pytest.mark.parametrize(
    "method_name",
    [
        pytest.param(
            name,
            marks=pytest.mark.skipif(
                importlib.util.find_spec(package) is None, reason=f"{package} is not installed"
            ),
        )
        for name, package in PACKAGE_BY_PEER.items()
    ],
)


def compute_shifted_sphere(x):
    return ((x - 1) ** 2).sum(-1)


class RecordingObjective:
    """The shifted sphere, which keeps every point that it evaluates."""

    def __init__(self):
        self._batches = []

    def __call__(self, x):
        self._batches.append(x.clone())
        return compute_shifted_sphere(x)

    @property
    def points(self):
        return torch.cat(self._batches)


def build_runner(
    method_name,
    objective,
    budget,
    *,
    bounds=((-5, 5),) * 3,
    constraints=(),
    trial_count=1,
    budget_share=1.0,
    **task_keys,
):
    config = Config(trials=trial_count, swarm=MethodConfig(budget_share=budget_share))
    problem = build_problem(
        objective, bounds, constraints=constraints, vectorized=True, numpy=False, **task_keys
    )
    task = Task("test", problem, TaskConfig(**task_keys), constraints, budget=budget)
    method = adapt_method_to_task(build_method(method_name, config), task, config)
    return TrialRunner(task, method, config, torch.device("cpu"))


def run_to_completion(runner):
    while not runner.done:
        runner.step()
    return runner.build_record()


@for_each_peer
def test_peer_spends_exactly_its_budget_and_its_curve_matches_the_evaluations(method_name):
    objective = RecordingObjective()
    trials = run_to_completion(build_runner(method_name, objective, 1003, trial_count=2))
    points = objective.points.view(2, 1003, 3)
    running_minimum = np.minimum.accumulate(compute_shifted_sphere(points).numpy(), 1)
    assert points.abs().max() <= 5
    assert not torch.equal(points[0], points[1])
    assert trials.evaluations.tolist() == [1003, 1003]
    assert np.array_equal(trials.curve, running_minimum[:, trials.curve_evaluations - 1])
    assert np.array_equal(compute_shifted_sphere(torch.from_numpy(trials.x)), trials.best)
    assert trials.curve.shape[1] < 60
    assert trials.best.max() < 0.1


@for_each_peer
def test_peer_is_restarted_after_stopping_on_a_plateau(method_name):
    trials = run_to_completion(build_runner(method_name, lambda x: x[:, 0] * 0, 700))
    assert trials.evaluations.tolist() == [700]


@for_each_peer
def test_peer_resumes_exactly_and_evaluates_no_point_twice(method_name, monkeypatch):
    expected = run_to_completion(build_runner(method_name, compute_shifted_sphere, 200))
    objective = RecordingObjective()
    interrupted_runner = build_runner(method_name, objective, 200)
    with monkeypatch.context() as patch:  # ends each step after one new batch of points
        patch.setattr(peer_trial, "_MIN_STEP_SECONDS", 0)
        patch.setattr(peer_trial, "_MIN_STEP_TO_REPLAY_RATIO", 0)
        interrupted_runner.step()
        interrupted_runner.step()
    assert not interrupted_runner.done

    resumed_runner = build_runner(method_name, objective, 200)
    resumed_runner.restore(interrupted_runner.snapshot())
    assert np.array_equal(run_to_completion(resumed_runner).curve, expected.curve)
    assert len(objective.points) == 200


@for_each_peer
def test_peer_supports_constraints_integers_fixed_variables_nan_and_maximizing(method_name):
    def compute_fitness(x):
        return torch.where(x[:, 0] < -4, torch.nan, -compute_shifted_sphere(x))

    runner = build_runner(
        method_name,
        compute_fitness,
        600,
        bounds=[(-5, 5), (2, 2), (-5, 5)],
        constraints=[lambda x: x[:, 0].clamp(min=0)],
        maximize=True,
        integers=[2],
        x0=[-1, 2, 3],
    )
    trials = run_to_completion(runner)
    assert trials.x[0, 1:].tolist() == [2, 1]
    assert -2.5 < trials.best[0] <= -2


@for_each_peer
def test_objective_error_propagates_through_a_peer(method_name):
    with pytest.raises(ZeroDivisionError):
        run_to_completion(build_runner(method_name, lambda x: 1 / 0, 100))


@pytest.mark.parametrize("method_name", ["pso", "cmaes"])
def test_swarm_and_evotorch_are_counted_like_peers_within_budget_share(method_name):
    objective = RecordingObjective()
    trials = run_to_completion(build_runner(method_name, objective, 1010, budget_share=0.5))
    evaluation_count = len(objective.points)
    assert trials.evaluations[0] == evaluation_count
    assert 400 < evaluation_count <= 505
    assert trials.curve_evaluations[-1] == 505
    running_minimum = np.minimum.accumulate(compute_shifted_sphere(objective.points).numpy())
    indices = np.minimum(trials.curve_evaluations, evaluation_count) - 1
    assert np.array_equal(trials.curve[0], running_minimum[indices])
