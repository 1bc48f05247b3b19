"""The keys `workers`, `timeout`, `on_error` and `task.y0`."""

from pathlib import Path

import pytest

from tests.studies.helpers import SIGINT_STATUS, read_best_values, read_rows, write_file
from torchswarm.studies.records import Results

USER_MODULE = """
def compute_cost(point):
    if point[0] > 0.5:
        raise ValueError("the mesh is invalid")
    return float(point[1] ** 2)
"""
COMMAND_LINE = (
    "tasks=sphere +task.function._target_=simulator.compute_cost task.bounds=[-1,1] task.dim=2 "
    "task.vectorized=false methods=[local,scipy_de] swarm.particles=8 swarm.iterations=3 on_error=skip"
)


def test_failed_evaluations_are_skipped_with_and_without_workers(train):
    write_file(Path("simulator.py"), USER_MODULE)
    train(COMMAND_LINE, "hydra.run.dir=serial")
    train(COMMAND_LINE, "hydra.run.dir=parallel", "workers=2", "timeout=60")
    assert read_best_values(Path("parallel")) == read_best_values(Path("serial"))
    log_text = "".join(path.read_text() for path in Path("parallel").glob("*.log"))
    assert "evaluations failed" in log_text
    assert "the mesh is invalid" in log_text


INTERRUPTED_MODULE = """
from pathlib import Path

def compute_cost(point):
    log_path = Path("points.log")
    if Path("armed").exists() and log_path.exists() and len(log_path.read_text().splitlines()) >= 27:
        raise {exception}
    with log_path.open("a") as file:
        print(point.tolist(), file=file)
    return float((point**2).sum())
"""
INTERRUPTED_COMMAND_LINE = (
    "+task.function._target_=simulator.compute_cost task.vectorized=false task.numpy=true "
    "task.dim=2 task.bounds=[-1,1] trials=2"
)


@pytest.mark.parametrize(
    ("overrides", "exception", "exit_status"),
    [
        ("methods=global swarm.particles=5 swarm.iterations=6", "KeyboardInterrupt", SIGINT_STATUS),
        ("methods=global swarm.particles=5 swarm.iterations=6 workers=2", "OSError", 1),
        ("methods=global swarm.particles=5 task.evaluations_per_dim=15", "OSError", 1),
        ("methods=scipy_de swarm.particles=5 swarm.max_evaluations=40", "OSError", 1),
    ],
)
def test_interrupted_batch_loses_no_finished_evaluation(train, overrides, exception, exit_status):
    write_file(Path("simulator.py"), INTERRUPTED_MODULE.format(exception=exception))
    command_line = f"{INTERRUPTED_COMMAND_LINE} {overrides}"
    log_path = Path("points.log")
    expected_rows = read_rows(train(command_line.removesuffix(" workers=2")))
    expected_points = sorted(log_path.read_text().splitlines())

    log_path.unlink()
    Path("armed").touch()
    run_directory = train(command_line, expected_status=exit_status)
    Path("armed").unlink()
    train(f"resume={run_directory}", "workers=1")

    assert read_rows(run_directory) == expected_rows
    points = log_path.read_text().splitlines()
    # Resuming checks each trial's best point. A worker may be killed before it has sent its value.
    assert 0 <= len(points) - len(expected_points) <= 2 + ("workers" in overrides)
    assert set(points) == set(expected_points)


def test_workers_size_the_swarm_and_a_resumed_run_keeps_that_size(train):
    write_file(Path("simulator.py"), INTERRUPTED_MODULE.format(exception="OSError"))
    Path("armed").touch()
    command_line = f"{INTERRUPTED_COMMAND_LINE} trials=1 swarm.max_evaluations=400 workers=3"
    run_directory = train(command_line, expected_status=1)
    Path("armed").unlink()
    train(f"resume={run_directory}", "workers=1")
    (trials,) = Results.load(run_directory).trials
    assert trials.curve_evaluations[:2].tolist() == [6, 12]  # 5 particles without workers
    assert trials.evaluations.tolist() == [400]


def test_known_values_start_the_trials(train):
    command_line = "tasks=sphere task.dim=1 task.x0=[[1],[2],[3]] task.y0=[1,-7,9] trials=2 swarm.particles=2"
    assert list(read_best_values(train(command_line, "swarm.iterations=3"))) == [-7, -7]
    train(command_line, "methods=snes", expected_status=1)
