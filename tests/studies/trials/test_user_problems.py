"""Experiments with a user's own objectives, constraints, simulators, topologies and experiment files."""

import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.studies.helpers import read_best_values, read_rows, write_file
from torchswarm.studies.records import Results

USER_MODULE = """
import numpy as np
import torch
import torchswarm as ts

evaluated_batches = []

def compute_sphere(x, center=0.0):
    evaluated_batches.append(x.clone())
    return ((x - center) ** 2).sum(-1)

def compute_numpy_sphere(x):
    return np.sum(np.asarray(x) ** 2, axis=1)

def compute_pointwise_sphere(x):
    return sum(float(value) ** 2 for value in x)

def compute_partly_nan_fitness(x):
    return torch.where(x[:, 0] < 0, torch.nan, 5 - (x**2).sum(-1))

def compute_sum_violation(x, minimum=2):
    return minimum - x.sum(-1)

class ScaledSphere:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return self.scale * (x**2).sum(-1)

def create_scaled_sphere(scale):
    return ScaledSphere(scale)

formula = ts.Formula(torch.square, box=(-3, 3))

def step_slider(state, action):
    position = state[0] + 0.1 * action[0]
    return (position,), -position.abs(), False

slider = ts.Simulator("slider", step=step_slider, start=[(-1, 1)], actions=[(-1, 1)], steps=20)

def build_ring_neighbors(particles):
    return (torch.arange(particles)[:, None] + torch.tensor([-1, 1])) % particles

ring = ts.Topology("user_ring", build_ring_neighbors)

class RingController(ts.Controller):
    def __init__(self):
        super().__init__([ring])
"""
# The traced form of this objective is wrong by 3, but only near the optimum.
MISCOMPILED_MODULE = """
import torchswarm as ts
from torchswarm.compiler.frontend.symbols import active_tracer

def compute_cost(x):
    cost = x.square().sum(-1)
    return cost - 3.0 * (active_tracer.get() is not None) * (cost < 0.01).to(x.dtype)

fused = ts.fuse(compute_cost)
"""
METHODS = ("local", "cmaes", "snes", "pgpe")


@pytest.fixture
def run_experiment(run_experiment, tmp_path):
    """Adds the module `user_code`, and runs on the CPU so that results equal those of `minimize`."""
    write_file(tmp_path / "user_code.py", USER_MODULE)
    return lambda yaml_text, overrides="": run_experiment(yaml_text, f"device=cpu {overrides}")


def get_evaluated_points():
    return torch.cat(sys.modules["user_code"].evaluated_batches)


def test_every_form_of_objective_gives_the_same_result(run_experiment):
    run_directory = run_experiment("""
methods: local
task: {dim: 2, bounds: [-3, 3]}
swarm: {particles: 7, iterations: 20}
define:
  tasks:
    torch: {function: {_target_: user_code.compute_sphere}}
    numpy: {function: {_target_: user_code.compute_numpy_sphere}, numpy: true}
    pointwise: {function: {_target_: user_code.compute_pointwise_sphere}, vectorized: false}
    class: {function: {_target_: user_code.ScaledSphere, scale: 1}}
    factory: {function: {_target_: user_code.create_scaled_sphere, scale: 1, _partial_: false}}
    formula: {function: {_target_: user_code.formula}, bounds: null}
    built_in: {function: sphere}
""")
    expected = ts.minimize(ts.functions.sphere, [(-3, 3)] * 2, particles=7, iterations=20, topology="local")
    assert read_best_values(run_directory) == pytest.approx([expected.fun] * 7)


def test_every_algorithm_supports_constraints_integers_and_maximizing(run_experiment):
    yaml_text = """
task: {dim: 2, bounds: [-5, 5]}
swarm: {particles: 20, iterations: 60}
define:
  tasks:
    constrained:
      function: {_target_: user_code.compute_sphere}
      constraints: {_target_: user_code.compute_sum_violation}
    infeasible:
      function: {_target_: user_code.compute_sphere}
      constraints: [{_target_: user_code.compute_sum_violation, minimum: 99}]
    integer: {function: {_target_: user_code.compute_sphere, center: 2.6}, integers: [0, 1]}
    maximized: {function: {_target_: user_code.compute_partly_nan_fitness}, maximize: true}
"""
    run_directory = run_experiment(yaml_text, f"methods=[{','.join(METHODS)}]")
    records = {(trials.task, trials.method): trials for trials in Results.load(run_directory).trials}
    for method in METHODS:
        assert 2 <= records["constrained", method].best[0] < 2.2
        assert records["infeasible", method].best[0] == math.inf
        assert records["integer", method].x.tolist() == [[3, 3]]
        assert 4.9 < records["maximized", method].best[0] <= 5


@pytest.mark.parametrize("method", METHODS)
def test_trial_stays_within_budget_and_bounds_and_reports_its_best_evaluation(run_experiment, method):
    yaml_text = """
define:
  tasks:
    custom: {function: {_target_: user_code.compute_sphere}, bounds: [[0.001, 0.5], [5, 30], [2, 2]]}
"""
    overrides = f"methods={method} swarm.particles=9 swarm.iterations=11"
    run_directory = run_experiment(yaml_text, overrides)
    points = get_evaluated_points()
    assert len(points) == 99
    assert read_rows(run_directory)[0]["evaluations"] == "99"
    assert (points >= points.new_tensor([0.001, 5, 2])).all()
    assert (points <= points.new_tensor([0.5, 30, 2])).all()
    (trials,) = Results.load(run_directory).trials
    running_minimum = (points**2).sum(-1).cummin(0).values
    assert trials.curve[0].tolist() == running_minimum[8::9].tolist()

    (two_trials,) = Results.load(run_experiment(yaml_text, f"{overrides} trials=2")).trials
    first_curve, second_curve = two_trials.curve.tolist()
    assert first_curve == trials.curve[0].tolist()
    assert first_curve != second_curve


@pytest.mark.parametrize("method", ["local", "cmaes"])
def test_trial_is_not_evaluated_after_reaching_the_target(run_experiment, method):
    yaml_text = "define: {tasks: {custom: {function: {_target_: user_code.compute_sphere}}}}"
    run_directory = run_experiment(
        yaml_text, f"task.dim=2 task.bounds=[-5,5] methods={method} trials=3 swarm.target=1e-4"
    )
    evaluation_counts = [int(row["evaluations"]) for row in read_rows(run_directory)]
    assert len(get_evaluated_points()) == sum(evaluation_counts)
    assert sum(evaluation_counts) < 10_000
    assert len(set(evaluation_counts)) > 1
    assert max(read_best_values(run_directory)) <= 1e-4


def test_every_form_of_ring_topology_gives_the_same_result(run_experiment):
    yaml_text = """
define:
  methods:
    local: {}
    object: {topology: {_target_: user_code.ring}}
    controller: {topology: {_target_: user_code.RingController}}
    graph: {topology: [[4, 1], [0, 2], [1, 3], [2, 4], [3, 0]]}
    global: {}
"""
    run_directory = run_experiment(yaml_text, "tasks=sphere task.dim=3 swarm.particles=5 swarm.iterations=20")
    *ring_values, global_value = read_best_values(run_directory)
    assert len(set(ring_values)) == 1
    assert global_value != ring_values[0]


def test_user_simulator_and_gymnasium_id_are_scored_on_fresh_episodes(run_experiment):
    run_directory = run_experiment("""
tasks: [slider, MountainCar-v0]
methods: local
task: {hidden: 3x2, episodes: 2, fresh_episodes: 5, steps: 12}
swarm: {particles: 6, iterations: 4}
define: {tasks: {slider: {policy: {_target_: user_code.slider}}}}
""")
    results = Results.load(run_directory)
    slider_trials, car_trials = results.trials
    slider_task = ts.PolicyTask(sys.modules["user_code"].slider, (3, 2), episodes=2, steps=12)
    assert slider_trials.score == pytest.approx(slider_task.score(slider_trials.x, 5).numpy())
    assert slider_trials.score != slider_trials.best
    assert car_trials.hidden == "3x2"
    assert car_trials.score.tolist() == [-12]
    slider_policy, car_policy = results.policies
    assert np.isnan(slider_policy.replay)  # the simulator has no Gymnasium equivalent
    assert car_policy.replay == -12


def test_documented_example_runs(train, tmp_path):
    page = (Path(__file__).parents[3] / "docs/experiments.md").read_text(encoding="utf-8")
    # Each code block that starts with a comment is a file, and the comment is its name.
    for file_name, content in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        write_file(tmp_path / file_name, content)
    run_directory = train("--config-dir=my_conf +experiment=mine")
    assert len(read_rows(run_directory)) == 2 * 3 * 3
    assert 3 <= min(read_best_values(run_directory, task="bowl")) < 3.1


def test_user_experiment_extends_a_built_in_one(run_experiment):
    run_directory = run_experiment("defaults: [pendulum, _self_]\ntrials: 2\ntask: {hidden: 8}")
    labels = [(row["method"], row["trial"]) for row in read_rows(run_directory)]
    assert labels[1:3] == [("a", "1"), ("b", "0")]


def test_agents_whose_names_differ_only_in_case_get_separate_files(train):
    run_directory = train(
        "study=scenario methods=[ppo] tasks=[Custom,custom] task.dim=3 swarm.particles=5 swarm.iterations=24",
        "ppo.updates=1",
        "ppo.swarms=8",
        "+define.tasks.Custom.function=sphere",
        "+define.tasks.custom.function=sphere",
        "+agents.Custom=[Custom]",
        "+agents.custom=[custom]",
    )
    file_names = sorted(path.name for path in (run_directory / "controllers").iterdir())
    assert file_names == ["Custom.pt", "custom_2.pt"]


@pytest.mark.parametrize("budget_override", ["swarm.iterations=40", "task.evaluations_per_dim=150"])
def test_miscompiled_objective_gives_the_eager_results(run_experiment, tmp_path, budget_override):
    write_file(tmp_path / "miscompiled.py", MISCOMPILED_MODULE)
    yaml_text = """
methods: local
task: {dim: 2, bounds: [-3, 3]}
swarm: {particles: 7}
define:
  tasks:
    fused: {function: {_target_: miscompiled.fused}}
    eager: {function: {_target_: miscompiled.compute_cost}}
"""
    fused_best, eager_best = read_best_values(run_experiment(yaml_text, budget_override))
    assert fused_best == eager_best
    assert 0 <= eager_best < 0.01


def test_vectorized_policy_takes_an_id_or_a_factory(run_experiment):
    run_directory = run_experiment("""
tasks: [CartPole-v1, factory]
methods: local
task: {vectorized: true, hidden: 3, episodes: 2, fresh_episodes: 5, steps: 30}
swarm: {particles: 6, iterations: 4}
define: {tasks: {factory: {policy: {_target_: gymnasium.make_vec, id: CartPole-v1}}}}
""")
    id_trials, factory_trials = Results.load(run_directory).trials
    assert id_trials.score.tolist() == factory_trials.score.tolist()
    assert 8 <= id_trials.score[0] <= 30
