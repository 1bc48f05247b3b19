"""Runs each interface on the fake GPU, which raises an error if its tensors are mixed with CPU tensors."""

import copy
import dataclasses
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from evotorch import Problem
from evotorch.algorithms import SNES
from scipy.optimize import LinearConstraint

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere
from tests.devices.fake_gpu import CPU
from tests.studies.conftest import train  # noqa: F401
from tests.studies.helpers import read_best_values
from torchswarm.training import general

BOUNDS = [(-5, 5)] * 3
INTEGER_VARIABLES = [ts.Integer(0, 2), ts.Integer(1, 9, log=True)]
BUDGET = {"particles": 6, "iterations": 3}


@pytest.mark.parametrize(
    "options",
    [
        {"f": ts.functions.ackley.rotated(3), "runs": 2, "record_positions": True, "record_leaders": True},
        {"topology": "random", "integers": [0], "x0": [1, 2, 3], "dtype": "float32"},
        {"topology": "dynamic", "constraints": lambda x: x[:, 0], "inertia": (0.9, 0.4)},
        {"topology": "global", "constraints": LinearConstraint(np.ones(3), 0, 9), "progress": True},
        {"f": lambda x: np.sum(np.asarray(x) ** 2, 1), "topology": "local", "callback": lambda result: False},
        {"topology": "local", "vectorized": False, "runs": 4, "target": 12.0, "history": True},
        {"equalities": [LinearConstraint(np.ones(3), 1, 1), lambda x: x[:, 0] * x[:, 1]]},
        {"jac": "autograd", "runs": 2},
        {
            "jac": lambda x: 2 * (x - 1),
            "constraints": [LinearConstraint(np.ones((300, 3)), ub=1), lambda x: x[:, 0]],
        },
        {"noisy": True, "equalities": lambda x: x[:, 0] * x[:, 1] - 1},
        {"f": lambda x: (x[:, :2] - x[:, 1:].abs()) ** 2, "objectives": 2, "front_size": 3, "history": True},
        {"noisy": True, "bounds": [(0, np.inf)] * 3, "x0": [1, 2, 3]},
        {"bounds": INTEGER_VARIABLES, "runs": 2, "move": ts.moves.AxisSearch()},
        {"bounds": INTEGER_VARIABLES, "iterations": 2, "move": ts.moves.Surrogate()},  # slow in eager torch
        {
            "f": lambda x, centers: compute_shifted_sphere(x - centers[:, None]),
            "data": np.eye(3),
            "bounds": [BOUNDS] * 3,
            "target": 12.0,
        },
    ],
)
def test_minimize_gives_the_same_result_as_on_the_cpu(gpu, options):
    arguments = {"f": compute_shifted_sphere, "bounds": BOUNDS} | BUDGET | options
    with ts.use_backend("eager"):
        actual = ts.minimize(device="cuda", **arguments)
        expected = ts.minimize(device="cpu", **arguments)
    assert actual.x.is_cuda
    torch.testing.assert_close(actual.x.cpu(), expected.x)


def test_named_variables_give_the_same_result_as_on_the_cpu(gpu):
    def compute_cost(point):
        return point["a"] + point["b"]

    variables = {"a": ts.Real(0.1, 9, log=True), "b": ts.Choice([4, 2.5]), "c": ts.Choice(["x", "y"])}
    options = {"x0": {"a": 1, "b": 4, "c": "y"}, "topology": "global", "runs": 2, **BUDGET}
    actual = ts.minimize(compute_cost, variables, device=gpu, **options)
    expected = ts.minimize(compute_cost, variables, device="cpu", **options)
    assert actual.x == [pytest.approx(point) for point in expected.x]


@pytest.mark.parametrize("task_name", ["Pendulum-v1", "MountainCar-v0"], ids=["built_in", "gymnasium"])
def test_policy_is_trained_scored_and_saved(gpu, task_name, tmp_path):
    task = ts.PolicyTask(task_name, hidden=2, episodes=2, steps=2)
    weights = ts.minimize(task, [(-1, 1)] * task.dim, device=gpu, topology="global", **BUDGET).x
    assert task.replay(weights, 2) == pytest.approx(float(task.score(weights, 2)), rel=1e-5)
    task.save(weights, tmp_path / "policy.pt")
    assert next(ts.load_policy(tmp_path / "policy.pt").parameters()).is_cpu


def test_swarm_accepts_tensors_and_lists_and_loads_on_either_device(gpu, tmp_path):
    swarm = ts.Swarm(torch.tensor(BOUNDS, device=gpu), record_positions=True, **BUDGET)
    for convert in (torch.clone, torch.Tensor.tolist):
        x = swarm.ask()
        swarm.tell(convert(compute_shifted_sphere(x)), convert(x[:, 0]))
    swarm.save(tmp_path / "swarm.pt")
    for device_type in ("cuda", "cpu"):
        loaded = ts.Swarm.load(tmp_path / "swarm.pt", device_type)
        result = loaded.run(compute_shifted_sphere, constraints=lambda x: x[:, 0])
        assert result.history.positions.device.type == device_type
    assert pickle.loads(pickle.dumps(swarm)).ask().is_cuda


def test_every_tensor_passed_to_a_triton_kernel_is_on_the_gpu(gpu, monkeypatch):
    kernel_module = pytest.importorskip("torchswarm.compiler.backends.triton.kernel")
    kernel_arguments = []

    def record_arguments(function, program_count, arguments, options):
        kernel_arguments.extend(arguments)

    monkeypatch.setattr(kernel_module, "submit_kernel", record_arguments)
    task = ts.PolicyTask("Pendulum-v1", hidden=2)
    with ts.use_backend("triton"):
        ts.minimize(ts.functions.ackley.rotated(3), BOUNDS, device=gpu, topology="dynamic", **BUDGET)
        task(torch.zeros(task.dim, device=gpu))
    assert {value.device for value in kernel_arguments if isinstance(value, torch.Tensor)} == {gpu}


@pytest.mark.parametrize(
    "bounds_options",
    [
        {"bounds": (-5, 5)},
        {"bounds": (-5, 5), "initial_bounds": (-1, 1)},
        {"bounds": (-np.inf, 5), "initial_bounds": (-1, 1)},
    ],
)
def test_searcher_reports_its_best_solution_on_the_gpu(gpu, bounds_options):
    problem = Problem(
        "min",
        compute_shifted_sphere,
        solution_length=3,
        vectorized=True,
        device="cuda",
        seed=0,
        **bounds_options,
    )
    searcher = ts.PSO(problem, popsize=6, topology="local")
    searcher.run(3)
    best_point = searcher.status["best"].values
    assert best_point.is_cuda
    assert float(compute_shifted_sphere(best_point)) == pytest.approx(searcher.status["best_eval"])


@pytest.mark.parametrize("create_searcher", [partial(SNES, stdev_init=5), ts.PSO], ids=["SNES", "PSO"])
def test_policy_problem_builds_its_best_policy_on_the_gpu(gpu, create_searcher):
    problem = ts.PolicyProblem("pendulum_swingup", hidden=2, steps=2, seed=0, device="cuda")
    searcher = create_searcher(problem, popsize=6)
    searcher.run(2)
    policy = problem.to_policy(searcher.status["best"])
    assert policy(torch.zeros(3, device=gpu)).is_cuda


def test_ppo_continues_on_the_gpu_from_a_cpu_snapshot(gpu):
    settings = general.GeneralTraining(updates=2, epochs=1, minibatches=2, lessons=1, swarms=2)
    cpu_trainer = general.build_trainer(settings, 0, CPU)
    gpu_trainer = general.build_trainer(settings, 0, gpu)
    draw_problems = cpu_trainer.curriculum

    def draw_small_problem(rng):
        problem = draw_problems(rng)[0]
        small_settings = dataclasses.replace(problem.settings, particles=5, iterations=4)
        return [problem._replace(settings=small_settings)]

    for trainer in (cpu_trainer, gpu_trainer):
        trainer.curriculum = draw_small_problem
        trainer.validation_curriculum = draw_small_problem
    with ts.use_backend("eager"):
        cpu_trainer.run_update()
        gpu_trainer.load_state_dict(copy.deepcopy(cpu_trainer.state_dict()))
        expected_metrics = cpu_trainer.run_update()
        actual_metrics = gpu_trainer.run_update()
    assert actual_metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-6)
    assert gpu_trainer.ppo.actor[0].is_cuda
    assert gpu_trainer.build_controller().weights[0].is_cpu


@pytest.mark.parametrize(
    ("command_line", "expected_row_count"),
    [
        ("+experiment=scenario1 tasks=[sphere] task.dim=2 methods=[ppo] ppo.updates=1 ppo.swarms=4", 2),
        ("tasks=Pendulum-v1 task.hidden=2 task.steps=2 methods=[global,cmaes,snes,pgpe]", 8),
    ],
    ids=["scenario", "policies"],
)
def test_experiment_finishes_on_the_gpu(gpu, train, command_line, expected_row_count):  # noqa: F811
    run_directory = train(f"{command_line} trials=2 swarm.particles=4 swarm.iterations=3 device=cuda")
    assert "cuda:0" in (run_directory / "run.log").read_text()
    best_values = read_best_values(run_directory)
    assert len(best_values) == expected_row_count
    assert np.isfinite(best_values).all()
