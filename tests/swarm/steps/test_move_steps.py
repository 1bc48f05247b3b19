"""How the engine runs a user's `Move`."""

import copy
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.engines import CPU_BACKENDS
from tests.swarm.documented_move import SOURCE, Gaussian, compute_mixed_move_positions

BOUNDS = [(-5, 5)] * 3
OBJECTIVE = ts.functions.sphere.shifted(3).transformed(optimum=[1, 2, -3])


def test_documented_move_is_fused_and_equals_eager(caplog):
    assert SOURCE.count("\n") <= 60
    fused_positions = compute_mixed_move_positions("llvm", "cpu", runs=14, iterations=12)
    eager_positions = compute_mixed_move_positions("eager", "cpu", runs=14, iterations=12)
    torch.testing.assert_close(fused_positions, eager_positions)
    assert "can't be fused" not in caplog.text


def test_run_that_switches_moves_is_independent_of_its_batch():
    batch_positions = compute_mixed_move_positions("llvm", "cpu", runs=5, iterations=20)
    single_positions = compute_mixed_move_positions("llvm", "cpu", runs=1, iterations=20, first_run=4)
    assert batch_positions[4].equal(single_positions)


def test_documented_move_matches_a_numpy_reference():
    swarm = ts.Swarm(BOUNDS, particles=10, move=Gaussian(rate=0.4))
    initial_points = swarm.ask()
    initial_costs = OBJECTIVE(initial_points)
    swarm.tell(initial_costs)
    mean = initial_points[initial_costs.argmin()].numpy()
    covariance = np.eye(3) * 2.5**2
    weights = np.arange(5, 0, -1) / 15
    for _ in range(8):
        points = swarm.ask().numpy()
        costs = OBJECTIVE(points)
        swarm.tell(costs)
        elite_steps = points[np.argsort(costs.numpy(), kind="stable")[:5]] - mean
        sample_covariance = sum(
            weight * np.outer(step, step) for weight, step in zip(weights, elite_steps, strict=True)
        )
        covariance = 0.6 * covariance + 0.4 * sample_covariance
        mean = mean + weights @ elite_steps
    move_state = swarm.engine.state.moves[0].state
    np.testing.assert_allclose(move_state.mean[0], mean)
    np.testing.assert_allclose(move_state.covariance[0], covariance)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_restart_resets_the_personal_bests_and_keeps_the_best_point(backend):
    with ts.use_backend(backend):
        controller = ts.Timetable([ts.Action(), ts.Action(restart=True)], every=40)
        swarm = ts.Swarm(BOUNDS, iterations=80, topology=controller, history=True)
        before = swarm.run(OBJECTIVE, 41)
        after = swarm.run(OBJECTIVE, 1)
    assert before.fun < 1e-3 < swarm.engine.state.best_cost.min()
    assert after.x.tolist() == before.x.tolist()
    assert after.fun == before.fun == OBJECTIVE(after.x)
    assert (swarm.run(OBJECTIVE).history.best.diff() <= 0).all()


@pytest.mark.parametrize("saved_iteration", [0, 1, 2, 7])
def test_swarm_with_a_user_move_resumes_exactly(saved_iteration, tmp_path):
    path = tmp_path / "swarm.pt"
    options = {"iterations": 40, "runs": 2, "move": Gaussian(smallest=0.02)}
    swarm = ts.Swarm(BOUNDS, **options)
    for _ in range(saved_iteration):
        swarm.tell(OBJECTIVE(swarm.ask()))
    swarm.save(path)
    with pytest.raises(ValueError, match="the stored moves are Gaussian"):
        ts.Swarm.load(path)
    expected = ts.minimize(OBJECTIVE, BOUNDS, **options)
    for resumed in (copy.deepcopy(swarm), ts.Swarm.load(path, move=Gaussian())):
        assert resumed.run(OBJECTIVE).x.equal(expected.x)


class BranchingMove(ts.Move):
    """Branches on a tensor's value, which neither a kernel nor `vmap` can do."""

    class State(NamedTuple):
        radius: torch.Tensor

    def start(self, run, p):
        return self.State(run.low.new_ones(()))

    def ask(self, run, p, state):
        radius = state.radius if run.stall[run.champion] == 0 else state.radius / 2
        return run.best_position[run.champion] + radius * torch.randn_like(run.position), self.State(radius)


def test_unfusable_move_runs_eagerly_and_logs_the_reason(caplog):
    assert ts.minimize(OBJECTIVE, BOUNDS, move=BranchingMove(), runs=5, iterations=60).fun.max() < 1e-6
    assert "BranchingMove.ask runs in eager torch" in caplog.text


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_move_reads_the_current_value_of_a_captured_variable(backend):
    captured_values = [1.0]

    class ConstantMove(ts.Move):
        def ask(self, run, p, state):
            return torch.full_like(run.position, captured_values[0]), state

    with ts.use_backend(backend):
        swarm = ts.Swarm(BOUNDS, move=ConstantMove())
        swarm.tell(OBJECTIVE(swarm.ask()))  # the first positions are random
        for value, expected_coordinate in ((1.0, 1.0), (2.0, 2.0), (9.0, 5.0)):  # 9 is clipped to the box
            captured_values[0] = value
            points = swarm.ask()
            swarm.tell(OBJECTIVE(points))
            assert (points == expected_coordinate).all()


class WrongShapeMove(ts.Move):
    def ask(self, run, p, state):
        return run.position[0], state


class StateDroppingMove(Gaussian):
    def tell(self, run, p, state):
        return None


@pytest.mark.parametrize(
    ("create_options", "message"),
    [
        (lambda: {"move": WrongShapeMove()}, r"WrongShapeMove.ask must give position as a tensor \[40, 3\]"),
        (lambda: {"move": StateDroppingMove()}, "StateDroppingMove must keep the state"),
        (lambda: {"move": ts.Move()}, "must define `ask`"),
        (lambda: {"move": Gaussian}, "an instance"),
        (lambda: {"move": Gaussian(rate=math.nan)}, "rate=nan"),
        (lambda: {"move": Gaussian(speed=1)}, "speed"),
        (lambda: {"move": Gaussian(), "inertia": 0.5}, "inertia can't be set with a move"),
        (
            lambda: {"move": Gaussian(), "topology": ts.Timetable([ts.Action("local", ts.Coefficients())])},
            "move",
        ),
    ],
)
def test_invalid_move_raises_a_descriptive_error(create_options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        ts.minimize(OBJECTIVE, BOUNDS, iterations=3, **create_options())


def test_move_state_larger_than_memory_is_rejected():
    class QuadraticStateMove(Gaussian):
        def start(self, run, p):
            return (run.low[:, None] * run.low,)

    with pytest.raises(MemoryError, match="the moves' state"):
        ts.Swarm(np.tile([0, 1], (300_000, 1)), particles=2, move=QuadraticStateMove())
