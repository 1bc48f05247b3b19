"""`workers`, `timeout` and `on_error`, and the values of an interrupted batch."""

import copy
import math
import os
import signal
import statistics
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import NonlinearConstraint

import torchswarm as ts

BOUNDS = [(-1, 2)] * 3
SMALL_SEARCH = {"particles": 5, "iterations": 3, "topology": "local"}
# Three particles, of which the first coordinate tells an objective how to behave.
MARKED_SEARCH = {"x0": [[0.0, 1, 1], [1, 1, 1], [2, 1, 1]], "particles": 3, "topology": "local"}


def list_worker_processes() -> list[psutil.Process]:
    children = psutil.Process().children(recursive=True)
    running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if "popen_loky" in " ".join(child.cmdline())]


@pytest.fixture(autouse=True)
def require_no_new_worker():
    previous_workers = set(list_worker_processes())
    yield
    assert set(list_worker_processes()) <= previous_workers


def assert_same_result(actual: ts.Result, expected: ts.Result) -> None:
    torch.testing.assert_close((actual.x, actual.fun), (expected.x, expected.fun), rtol=0, atol=0)
    assert actual.nfev == expected.nfev


def test_workers_are_single_threaded_import_no_torch_and_change_no_result(tmp_path):
    def compute_cost(points):
        (tmp_path / f"{os.getpid()} {'torch' in sys.modules} {os.environ.get('OMP_NUM_THREADS')}").touch()
        return (points[:, 0] - 1) * points[:, 1]

    options = SMALL_SEARCH | {"runs": 2, "constraints": lambda points: points[:, 1:] - 1}
    result = ts.minimize(compute_cost, BOUNDS, workers=2, **options)
    records = [path.name.split() for path in tmp_path.iterdir()]
    assert {tuple(record[1:]) for record in records} == {("False", "1")}
    assert str(os.getpid()) not in [record[0] for record in records]
    assert_same_result(result, ts.minimize(compute_cost, BOUNDS, **options))


def test_worker_falls_back_to_tensors_and_its_imports_are_not_timed():
    def compute_cost(points, data):
        return (points - data[:, None]).square().sum(-1)

    options = SMALL_SEARCH | {"data": torch.tensor([[0.0, 1, 1], [1, 0, 1]])}
    result = ts.minimize(compute_cost, BOUNDS, timeout=2, **options)
    assert_same_result(result, ts.minimize(compute_cost, BOUNDS, **options))


def test_workers_take_named_variables_and_data():
    def compute_cost(point, row):
        return abs(point["rate"] - row) + point["depth"] + len(point["name"])

    variables = {"rate": ts.Real(0.1, 1, log=True), "depth": ts.Integer(1, 5), "name": ts.Choice(["a", "bb"])}
    options = SMALL_SEARCH | {"data": np.array([0.2, 0.7]), "vectorized": False}
    result = ts.minimize(compute_cost, variables, workers=2, **options)
    assert result.x == ts.minimize(compute_cost, variables, **options).x


def test_free_worker_takes_the_next_point(tmp_path):
    def compute_cost(point):
        if point[0] == 0:  # ends only after the other worker has evaluated all other points
            while len(list(tmp_path.iterdir())) < 5:
                time.sleep(0.01)
        (tmp_path / str(point[0])).touch()
        return point[0]

    options = MARKED_SEARCH | {"particles": 6, "iterations": 1}
    assert ts.minimize(compute_cost, BOUNDS, vectorized=False, workers=2, timeout=30, **options).nfev == 6


def test_hang_exception_and_dead_worker_are_skipped_and_counted(tmp_path):
    def compute_cost(point):
        if point[0] == 0:
            time.sleep(600)
        if point[0] == 1:
            os._exit(3)
        if point[0] == 2:
            sys.exit("the solver diverged")
        return point[0]

    options = MARKED_SEARCH | {"particles": 5, "iterations": 2}
    swarm = ts.Swarm(BOUNDS, workers=2, timeout=1.5, on_error="skip", **options)
    result = swarm.run(compute_cost, 1, vectorized=False)
    assert result.success
    assert result.failed_evaluations == 3
    for phrase in ("3 evaluations failed", "1 timed out", "1 lost the worker", "1 raised an exception"):
        assert phrase in result.message
    swarm.save(tmp_path / "swarm.pt")
    loaded = ts.Swarm.load(tmp_path / "swarm.pt")
    assert loaded.execution == swarm.execution
    assert loaded.failure_log == swarm.failure_log


def test_timeout_without_workers_raises_by_default():
    with pytest.raises(TimeoutError, match=r"timeout=0\.05 s") as caught:
        ts.minimize(lambda point: time.sleep(600), BOUNDS, vectorized=False, timeout=0.05)
    assert 'on_error="skip"' in caught.value.__notes__[0]


@pytest.mark.parametrize("is_interrupt", [False, True])
def test_values_from_workers_survive_an_error_or_ctrl_c(tmp_path, is_interrupt):
    parent_id = os.getpid()
    call_log = tmp_path / "calls"

    def compute_cost(point):
        with call_log.open("a") as file:
            print(point[0], file=file)
        return point[0]

    def fail_at_last_point(point):
        if point[0] < 2:
            return compute_cost(point)
        if is_interrupt:
            os.kill(parent_id, signal.SIGINT)
            time.sleep(600)
        raise KeyError("no licence")

    options = MARKED_SEARCH | {"iterations": 1, "vectorized": False}
    with pytest.raises(KeyboardInterrupt if is_interrupt else KeyError) as caught:
        ts.minimize(fail_at_last_point, BOUNDS, timeout=60, **options)
    if not is_interrupt:
        assert "fail_at_last_point" in str(caught.value.__cause__)
    caught.value.swarm.save(tmp_path / "swarm.pt")
    assert ts.Swarm.load(tmp_path / "swarm.pt").run(compute_cost, vectorized=False).fun == 0
    assert call_log.read_text().split() == ["0.0", "1.0", "2.0"]


@settings(max_examples=20, deadline=None)
@given(failing_calls=st.sets(st.integers(0, 59), max_size=6), numpy=st.sampled_from([None, True]))
def test_interrupted_search_evaluates_each_point_once(failing_calls, numpy):
    def run_search(failing_calls):
        evaluated_points = []
        remaining_failures = set(failing_calls)

        def compute_cost(point):
            if len(evaluated_points) in remaining_failures:
                remaining_failures.remove(len(evaluated_points))
                raise KeyboardInterrupt
            evaluated_points.append(point.tolist())
            return point[0] * point[1]

        swarm = ts.Swarm(BOUNDS, runs=2, **SMALL_SEARCH)
        while not swarm.done:
            try:
                swarm.run(compute_cost, constraints=compute_cost, vectorized=False, numpy=numpy)
            except KeyboardInterrupt as error:
                swarm = copy.deepcopy(error.swarm)
        return swarm.result, evaluated_points

    result, evaluated_points = run_search(failing_calls)
    expected_result, expected_points = run_search(())
    assert evaluated_points == expected_points
    assert_same_result(result, expected_result)


@pytest.mark.parametrize("vectorized", [True, False])
def test_skipped_exception_equals_nan(vectorized):
    def compute_cost(points):
        if (points[..., 0] > 1).any():
            raise ValueError("out of range")
        return points[..., 1]

    result = ts.minimize(compute_cost, BOUNDS, vectorized=vectorized, on_error="skip", **SMALL_SEARCH)
    expected = ts.minimize(lambda x: x[:, 1].where(x[:, 0] <= 1, math.nan), BOUNDS, **SMALL_SEARCH)
    assert_same_result(result, expected)
    assert result.failed_evaluations > 0


def test_search_in_which_everything_fails_names_the_first_exception(caplog):
    constraint = NonlinearConstraint(lambda point: point[7], [0, 0], [1, 1])
    result = ts.minimize(lambda points: 1 / 0, BOUNDS, on_error="skip", **SMALL_SEARCH)
    assert not result.success
    assert result.failed_evaluations == result.nfev
    assert "ZeroDivisionError in the objective" in result.message
    assert len(caplog.records) == 1
    result = ts.minimize(lambda x: x[:, 0], BOUNDS, constraints=constraint, on_error="skip", **SMALL_SEARCH)
    assert not result.success
    assert "IndexError in a constraint" in result.message


def test_random_failures_do_not_derail_the_local_search():
    generator = torch.Generator().manual_seed(0)

    def compute_cost(points):
        is_failure = torch.rand(len(points), generator=generator) < 0.02
        costs = 100 * (points[:, 1:] - points[:, :-1] ** 2) ** 2 + (1 - points[:, :-1]) ** 2
        return costs.sum(1).masked_fill(is_failure, math.nan)

    result = ts.minimize(compute_cost, [(-2, 2)] * 5, max_evaluations=500, runs=101)
    assert statistics.median(result.fun.tolist()) < 1e-6


def test_workers_size_the_swarm_unless_particles_is_set():
    def count_particles(**options):
        return ts.Swarm(BOUNDS, workers=8, **options).settings.particles

    assert count_particles(max_evaluations=5000) == 32
    assert count_particles(max_evaluations=100) == 8
    assert count_particles(max_evaluations=5000, runs=2) == 16
    assert count_particles(max_evaluations=5000, particles=3) == 3
    swarm = ts.Swarm(BOUNDS, max_evaluations=5000)
    with pytest.raises(TypeError, match="the objective can't be pickled"):
        swarm.run(lambda points, lock=threading.Lock(): points[:, 0], workers=8)  # noqa: B008
    assert swarm.settings.particles == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers=0 must be"),
        ({"workers": map}, "must be a positive integer"),
        ({"timeout": 0}, "timeout=0 must be"),
        ({"timeout": math.nan}, "timeout=nan must be"),
        ({"on_error": "ignore"}, "must be one of raise, skip"),
        ({"workers": 2, "actors": 2}, "can't both be set"),
        ({"timeout": 60}, r"must have shape \[1\].*vectorized=False"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ts.minimize(lambda point: point.sum(), BOUNDS, **options)


def test_policy_task_is_refused():
    with pytest.raises(ValueError, match="not to a PolicyTask"):
        ts.minimize(ts.PolicyTask("Pendulum-v1", hidden=()), max_steps=1000, on_error="skip")


def test_every_public_name_can_be_imported_lazily():
    for name in ts.__all__:
        if name not in ("PSO", "PolicyProblem", "SwarmEnv", "animate", "plot_convergence"):
            assert ts.__getattr__(name) is getattr(ts, name)
