"""Tests of `device="auto"`, on a fake GPU that passes the kernel check."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, NonlinearConstraint

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere
from tests.devices.fake_gpu import CPU, GPU
from torchswarm.compiler.runtime import dispatch
from torchswarm.devices import selection
from torchswarm.problem.problem import build_problem
from torchswarm.studies.trials.devices import build_trainer_on_selected_device
from torchswarm.swarm.settings import Settings
from torchswarm.threads import use_threads
from torchswarm.training import general

BOUNDS = [(-5, 5)] * 3
OPTIONS = {"particles": 6, "iterations": 3, "topology": "local"}
LARGE_SEARCH = Settings(particles=10_000, iterations=10_000)


@pytest.fixture(autouse=True)
def checked_devices(gpu, monkeypatch):
    """Makes `can_run_kernels` succeed, and lists the devices that it was called with."""
    devices = []

    def can_run_kernels(device):
        devices.append(device)
        return True

    monkeypatch.setattr(dispatch, "can_run_kernels", can_run_kernels)
    with use_threads(1):
        yield devices


@pytest.fixture
def _ignore_swarm_size(monkeypatch):
    """Makes even a few particles enough work for a GPU."""
    monkeypatch.setattr(selection, "_OPERATIONS_PER_COORDINATE", 10**12)


def select_device(objective, settings=LARGE_SEARCH, device="auto"):
    dim = getattr(objective, "dim", None) or 100
    return selection.select_device(device, build_problem(objective, [(-1, 1)] * dim), settings)


@pytest.mark.parametrize(
    ("task_name", "hidden", "dtype", "expected_device"),
    [
        ("Acrobot-v1", 8, torch.float32, GPU),
        ("Acrobot-v1", 8, torch.float64, GPU),
        ("Pendulum-v1", 8, torch.float64, GPU),
        ("Pendulum-v1", (16, 16), torch.float32, GPU),
        ("MountainCar-v0", 2, torch.float32, CPU),  # runs in Gymnasium
    ],
)
def test_policy_task_selects_the_gpu_only_if_it_has_a_kernel(task_name, hidden, dtype, expected_device):
    settings = Settings(10_000, 1000, dtype=dtype)
    assert select_device(ts.PolicyTask(task_name, hidden), settings) == expected_device


def test_formula_selects_the_gpu_only_if_it_can_be_fused():
    assert select_device(ts.functions.rastrigin) == GPU
    assert select_device(ts.Formula(lambda x: x * float(x.sum() > 0))) == CPU


def test_small_search_selects_the_cpu_without_checking_the_gpu(checked_devices):
    assert select_device(ts.functions.rastrigin, Settings(40, 1000)) == CPU
    assert select_device(ts.functions.rastrigin, Settings(10, 10**9)) == CPU
    assert select_device(ts.PolicyTask("pendulum_swingup"), Settings(50, 10**6)) == CPU
    assert not checked_devices


def test_gpu_without_enough_memory_is_not_selected():
    assert select_device(compute_shifted_sphere) == GPU
    assert select_device(compute_shifted_sphere, Settings(10**8, 1000)) == CPU


def test_explicit_device_is_used():
    assert select_device(compute_shifted_sphere, Settings(1, 1), "cuda") == GPU
    assert select_device(compute_shifted_sphere, device="cpu") == CPU
    assert select_device(compute_shifted_sphere, device="auto:0") == GPU
    with pytest.raises(ValueError, match="finds 1 CUDA"):
        select_device(compute_shifted_sphere, device="auto:1")


@pytest.mark.parametrize(("swarm_count", "expected_device"), [(2, CPU), (8192, GPU)])
def test_ppo_selects_the_gpu_for_many_swarms(swarm_count, expected_device):
    settings = general.GeneralTraining(lessons=3, swarms=swarm_count)
    devices = []

    def build_trainer(device):
        devices.append(device)
        return general.build_trainer(settings, 0, CPU)

    build_trainer_on_selected_device("auto", build_trainer)
    assert devices[-1] == expected_device


@pytest.mark.usefixtures("_ignore_swarm_size")
@pytest.mark.parametrize(
    ("objective", "options", "expected_device"),
    [
        (ts.functions.sphere, {}, GPU),
        (compute_shifted_sphere, {"constraints": lambda x: x[:, 0]}, GPU),
        (compute_shifted_sphere, {"vectorized": False}, CPU),
        (compute_shifted_sphere, {"numpy": True}, CPU),
        (compute_shifted_sphere, {"constraints": LinearConstraint(np.ones(3), 0, 9)}, GPU),
        (compute_shifted_sphere, {"constraints": NonlinearConstraint(np.sum, 0, 9)}, CPU),
        (lambda x: np.asarray(x).sum(1), {}, CPU),
        (lambda x: x.numpy().sum(1), {}, CPU),
        (lambda x: compute_shifted_sphere(x - torch.ones(3)), {}, CPU),
        (compute_shifted_sphere, {"constraints": lambda x: x @ torch.ones(3, dtype=x.dtype)}, CPU),
    ],
)
def test_minimize_selects_the_device_by_objective_and_loses_no_iteration(objective, options, expected_device):
    iteration_numbers = []

    def record_iteration(result):
        iteration_numbers.append(result.nit)

    options = OPTIONS | options | {"history": True}
    result = ts.minimize(objective, BOUNDS, device="auto", callback=record_iteration, **options)
    assert result.x.device == expected_device
    assert iteration_numbers == [1, 2, 3]
    expected = ts.minimize(objective, BOUNDS, device="cpu", **options)
    torch.testing.assert_close(result.history.best.cpu(), expected.history.best)


def test_small_swarm_moves_to_the_gpu_if_the_objective_needs_it():
    center = torch.ones(3, device=GPU)
    evaluated_batch_sizes = []

    def compute_cost(x):
        costs = compute_shifted_sphere(x - center)
        evaluated_batch_sizes.append(len(x))
        return costs

    assert ts.minimize(compute_cost, BOUNDS, device="auto", **OPTIONS).x.is_cuda
    assert evaluated_batch_sizes == [6, 6, 6]


@pytest.mark.usefixtures("_ignore_swarm_size")
def test_unrelated_error_is_raised_without_a_retry_on_the_cpu():
    devices = []

    def raise_error(x):
        devices.append(x.device)
        raise RuntimeError("the solver diverged")

    with pytest.raises(RuntimeError, match="diverged"):
        ts.minimize(raise_error, BOUNDS, device="auto", **OPTIONS)
    assert devices == [GPU]


def test_ask_selects_the_device_by_swarm_size():
    assert ts.Swarm(BOUNDS, device="auto", **OPTIONS).ask().is_cpu
    large_swarm = ts.Swarm(BOUNDS * 30, device="auto", particles=10**4, iterations=10**5, topology="local")
    assert large_swarm.ask().is_cuda


@pytest.mark.usefixtures("_ignore_swarm_size")
def test_swarm_selects_the_device_again_for_each_objective_and_after_loading(tmp_path):
    expected = ts.minimize(compute_shifted_sphere, BOUNDS, record_positions=True, device="cpu", **OPTIONS)
    original = ts.Swarm(BOUNDS, record_positions=True, device="auto", **OPTIONS)
    original.tell(compute_shifted_sphere(original.ask()))
    original.save(tmp_path / "swarm.pt")
    loaded = ts.Swarm.load(tmp_path / "swarm.pt", "auto")
    unpickled = pickle.loads(pickle.dumps(original))

    for swarm in (loaded, unpickled, original):
        assert swarm.run(lambda x: compute_shifted_sphere(np.asarray(x)), 1).x.is_cpu
        positions = swarm.run(compute_shifted_sphere).history.positions
        assert positions.is_cuda
        torch.testing.assert_close(positions.cpu(), expected.history.positions)
