"""The built-in experiments, run through the command line."""

from importlib import metadata

import numpy as np
import pytest
import torch
import yaml

import torchswarm as ts
from tests.stored_files import POLICY_CONTROLLER_PATH
from tests.studies import samples
from tests.studies.helpers import SCENARIO, SPHERE, read_best_values, read_rows, read_run_info
from torchswarm import memory
from torchswarm.controllers import learned
from torchswarm.studies.records import Results
from torchswarm.studies.report import bbob
from torchswarm.studies.trials.trial_runner import TrialRunner
from torchswarm.swarm.settings import Settings
from torchswarm.training import general, paper
from torchswarm.training.controller_spec import ControllerSpec
from torchswarm.training.ppo import PPO


def test_default_experiment_trains_one_pendulum_policy(train, capsys):
    run_directory = train("swarm.iterations=30 seed=5 name=run${seed}")
    (row,) = read_rows(run_directory)
    assert row["task"] == "pendulum_swingup"
    assert row["method"] == "pso"
    assert row["hidden"] == "8"
    assert row["evaluations"] == "1200"
    assert f"{float(row['best']):.4g}" in capsys.readouterr().out

    config = yaml.safe_load((run_directory / "config.yaml").read_text())
    assert config["name"] == "run5"
    assert config["seed"] == 5
    assert config["swarm"]["particles"] == ts.Options.particles
    assert read_run_info(run_directory)["versions"]["torch"] == metadata.version("torch")
    assert " back end" in (run_directory / "run.log").read_text()
    assert (run_directory / "report.html").is_file()
    assert not (run_directory / "checkpoint").exists()


def test_trials_equal_the_runs_of_minimize_for_any_batch_size(train, monkeypatch):
    result = ts.minimize(
        ts.functions.sphere, [(-100, 100)] * 3, particles=7, iterations=25, topology="random", runs=5
    )
    expected = result.fun.tolist()
    command_line = f"{SPHERE} methods=random swarm.record_leaders=true device=cpu"
    unsplit_directory = train(f"{command_line} trials=5")
    assert read_best_values(unsplit_directory) == expected
    assert read_best_values(train(f"{command_line} trials=1")) == expected[:1]
    assert read_best_values(train(f"{command_line} trials=1 seed=1")) != expected[:1]

    batch_sizes = []
    start_batch = TrialRunner._start_batch

    def record_batch_size(runner, size):
        batch_sizes.append(size)
        return start_batch(runner, size)

    monkeypatch.setattr(TrialRunner, "_start_batch", record_batch_size)
    monkeypatch.setattr(memory, "get_available_memory", lambda device: 20_000)
    split_directory = train(f"{command_line} trials=5")
    assert batch_sizes == [1, 2, 2, 1]  # the first batch is that of `TrialRunner.validate`
    (split_trials,) = Results.load(split_directory).trials
    (unsplit_trials,) = Results.load(unsplit_directory).trials
    for name in ("curve", "x", "topologies", "leaders"):
        assert np.array_equal(getattr(split_trials, name), getattr(unsplit_trials, name))
    assert split_trials.diversity == pytest.approx(unsplit_trials.diversity)


def test_scenario_runs_each_agent_on_its_listed_tasks(train):
    run_directory = train(SCENARIO, "device=cpu")
    results = Results.load(run_directory)
    assert len(read_rows(run_directory)) == 6 * 5 * 4  # tasks, methods, trials
    update_counts = {training.name: len(training.rows) for training in results.trainings}
    assert update_counts == {"rastrigin": 3, "schwefel_2_22": 3}

    options = {"particles": 5, "iterations": 24, "runs": 4, "constriction": True}
    for task_name, agent_name in (("griewank", "rastrigin"), ("sphere", "schwefel_2_22")):
        function = getattr(ts.functions, task_name)
        controller_path = run_directory / "controllers" / f"{agent_name}.pt"
        expected = ts.minimize(function, [function.box] * 3, topology=controller_path, **options)
        assert read_best_values(run_directory, task=task_name, method="ppo") == expected.fun.tolist()

    for trials in results.trials:
        assert trials.leaders.shape == (24, 5)
        if trials.method in ("random", "ppo"):
            switch_iterations = np.diff(trials.topologies).any(0).nonzero()[0]
            assert set(switch_iterations) <= {4, 8, 12, 16, 20}
            assert trials.method == "ppo" or len(switch_iterations) > 2

    subset_directory = train(SCENARIO, "device=cpu", "tasks=griewank", "methods=[ppo,local]")
    expected_rows = read_rows(run_directory, task="griewank", method="ppo")
    assert read_rows(subset_directory, method="ppo") == expected_rows
    assert [training.name for training in Results.load(subset_directory).trainings] == ["rastrigin"]


def test_pendulum_experiment_reproduces_the_paper(train):
    run_directory = train("+experiment=pendulum")
    results = Results.load(run_directory)
    trials_by_label = {(trials.method, trials.hidden): trials for trials in results.trials}
    assert {label: trials.curve.shape for label, trials in trials_by_label.items()} == {
        (method, hidden): (11, iterations)
        for method, iterations in (("a", 500), ("b", 100))
        for hidden in ("8", "16", "32")
    }
    assert {row["evaluations"] for row in read_rows(run_directory)} == {"5000"}
    small_swarm_mean = np.mean(read_best_values(run_directory, method="a"))
    large_swarm_mean = np.mean(read_best_values(run_directory, method="b"))
    assert small_swarm_mean < large_swarm_mean

    (best_policy,) = results.policies
    assert best_policy.score == max(read_best_values(run_directory))
    assert 0.83 < best_policy.score < 0.836
    assert best_policy.replay == pytest.approx(best_policy.score, abs=1e-3)
    best_trials = trials_by_label[best_policy.method, best_policy.hidden]
    first_value = best_trials.curve[best_policy.trial, 0]
    assert best_policy.before["reward"].sum() == pytest.approx(first_value, abs=0.03)
    saved_policy = ts.load_policy(run_directory / best_policy.file)
    saved_weights = torch.nn.utils.parameters_to_vector(saved_policy.parameters())
    assert saved_weights.tolist() == best_trials.x[best_policy.trial].tolist()


@pytest.mark.parametrize(
    ("name", "threshold"), [("cartpole", 475), ("acrobot", -100), ("mountain_car", 90), ("pendulum_v1", -160)]
)
def test_policy_experiment_reaches_the_reward_threshold(train, monkeypatch, name, threshold):
    episode_count = 3  # the default of 100 takes seconds in Gymnasium
    replay = ts.PolicyTask.replay
    monkeypatch.setattr(
        ts.PolicyTask, "replay", lambda task, weights, _: replay(task, weights, episode_count)
    )
    results = Results.load(train(f"+experiment={name}"))
    (best_policy,) = results.policies
    (trials,) = results.trials
    assert best_policy.score >= threshold
    simulated_score = ts.PolicyTask(trials.task).score(trials.x[0], episode_count)
    assert best_policy.replay == pytest.approx(float(simulated_score), rel=0.1)


def test_pendulum_ppo_gives_every_method_the_same_budget(train):
    run_directory = train(
        "+experiment=pendulum_ppo trials=2 swarm.max_evaluations=200 define.methods.ppo.particles=20"
    )
    curves = {trials.method: trials.curve for trials in Results.load(run_directory).trials}
    assert list(curves) == ["ppo", "global", "local", "von_neumann", "dynamic", "tuned_ring", "cmaes"]
    assert curves["ppo"].shape == (2, 10)
    assert curves["tuned_ring"].shape == (2, 4)
    assert {row["evaluations"] for row in read_rows(run_directory)} == {"200"}


def test_controller_experiment_saves_the_trained_weights_and_can_start_from_them(train, monkeypatch):
    trainers = []

    def build_small_trainer(training, seed, device):
        small_training = paper.PaperTraining(updates=training.updates, swarms=8)
        settings = Settings(particles=5, iterations=21)
        problems = paper.build_problems(ts.functions.sphere, 3, settings, small_training)
        trainers.append(paper.build_trainer(problems, ControllerSpec(), small_training, seed, device))
        return trainers[-1]

    monkeypatch.setattr(general, "build_trainer", build_small_trainer)
    run_directory = train("+experiment=controller controller.updates=2")
    assert [row["update"] for row in Results.load(run_directory).trainings[0].rows] == [1, 2]
    controller_path = run_directory / "controller.pt"
    saved_weights = ts.Learned.load(controller_path).weights
    assert all(map(torch.equal, saved_weights, trainers[0].build_controller().weights))

    def compute_zero_loss(ppo, *samples):
        return sum(0 * weight.sum() for weight in ppo.actor + ppo.critic), torch.zeros(5)

    monkeypatch.setattr(PPO, "_compute_loss", compute_zero_loss)
    second_directory = train(
        f"+experiment=controller controller.updates=1 seed=1 controller.start={controller_path}"
    )
    second_weights = ts.Learned.load(second_directory / "controller.pt").weights
    assert all(map(torch.equal, second_weights, saved_weights))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"controller.start={POLICY_CONTROLLER_PATH}", "same actions and features"),
        (f"controller.start={learned.DEFAULT_CONTROLLER_PATH} controller.hidden=8", "hidden=64"),
        ("controller.start=missing.pt", "missing.pt"),
    ],
)
def test_controller_experiment_rejects_an_incompatible_start(train, capsys, overrides, message):
    train(f"+experiment=controller {overrides}", expected_status=1)
    assert message in capsys.readouterr().err


def test_bbob_reports_errors_from_the_optimum_and_a_subset_gives_equal_rows(train):
    ioh = pytest.importorskip("ioh")
    command_line = "+experiment=bbob trials=3 swarm.max_evaluations=200 task.instance=2"
    full_directory = train(command_line, "tasks=[1,15]", "task.dim=[2,5]")
    assert len(read_rows(full_directory)) == 2 * 2 * 9 * 3  # functions, dimensions, methods, trials
    assert len(Results.load(full_directory).notes["BBOB: geometric mean of median error"]) == 10

    subset_directory = train(command_line, "tasks=15", "task.dim=5", "methods=[learned,cmaes]")
    task_rows = read_rows(full_directory, task="bbob_f15_d5")
    assert read_rows(subset_directory) == [row for row in task_rows if row["method"] in ("learned", "cmaes")]
    problem = ioh.get_problem(15, 2, 5)
    for trials in Results.load(subset_directory).trials:
        assert trials.best == pytest.approx(np.array(problem(trials.x.tolist())) - problem.optimum.y)


def test_bbob_tables_match_known_values():
    medians_by_task = {
        "bbob_f1_d10": {"global": 0.0, "local": 1.0, "learned": 1e-6},
        "bbob_f2_d30": {"global": 9.0, "local": 4.0, "learned": 1e-2},
        "sphere": {"global": 1.0},
    }
    records = [
        samples.make_trials(task, method, [median])
        for task, medians in medians_by_task.items()
        for method, median in medians.items()
    ]
    means, ratios, losses = bbob.build_note_tables(records).values()
    assert means[-1]["method"] == "best fixed"
    assert means[-1]["all"] == pytest.approx(2e-4)
    assert ratios[-1] == pytest.approx({"method": "learned", "all": 0.5, "10-D": 100, "30-D": 0.0025})
    assert [(row["function"], row["topology"]) for row in losses] == [(1, "global")]
