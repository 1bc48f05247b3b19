"""Properties of every built-in move, and of any mixture of them."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.compiler.ir import records
from torchswarm.training import general

MIXED_MOVES = ts.RandomChoice(list(general.ACTIONS.values()), every=3)
parametrize_move_class = pytest.mark.parametrize(
    "move_class", ts.moves.BUILT_IN_MOVES.values(), ids=ts.moves.BUILT_IN_MOVES
)
rosenbrock = ts.functions.rosenbrock


@pytest.mark.parametrize(("particle_count", "dimension"), [(6, 5), (300, 3), (9, 130)])
def test_llvm_matches_eager(particle_count, dimension, caplog):
    def compute_points(backend):
        with ts.use_backend(backend):
            swarm = ts.Swarm([(-3, 4)] * dimension, particles=particle_count, runs=24, topology=MIXED_MOVES)
            swarm.run(ts.functions.sphere, 7)
            return swarm.ask()

    torch.testing.assert_close(compute_points("llvm"), compute_points("eager"), rtol=0, atol=1e-6)
    assert not caplog.text


@parametrize_move_class
def test_reloaded_single_run_matches_run_in_batch(move_class, tmp_path):
    options = {"bounds": [(-3, 4)] * 5, "particles": 6, "iterations": 90, "move": move_class()}
    swarm = ts.Swarm(**options, first_run=2)
    swarm.run(rosenbrock, 31)
    swarm.save(tmp_path / "swarm.pt")
    resumed_result = ts.Swarm.load(tmp_path / "swarm.pt").run(rosenbrock)
    batch_result = ts.minimize(rosenbrock, **options, runs=3)
    assert resumed_result.x.equal(batch_result.x[2])


@pytest.mark.parametrize("move_class", [ts.moves.Covariance, ts.moves.QuasiNewton, ts.moves.Differential])
def test_move_restarts_after_convergence(move_class):
    swarm = ts.Swarm([(-3, 4)] * 2, particles=6, iterations=1500, move=move_class(), record_positions=True)
    result = swarm.run(lambda x: (x**2).sum(-1) + 1)
    assert result.fun == 1
    assert result.history.positions[-500:].abs().max() > 1


@parametrize_move_class
def test_move_changes_only_best_particles_personal_best(move_class):
    swarm = ts.Swarm([(-3, 4)] * 5, particles=6, move=move_class())
    initial_points = swarm.ask()
    state = swarm.engine.state
    result = swarm.run(rosenbrock, 50)
    changed_particles = (state.best_position[0] != initial_points).any(1).nonzero().flatten().tolist()
    assert changed_particles == [rosenbrock(initial_points).argmin()]
    assert state.best_position[0, changed_particles[0]].equal(result.x)


@pytest.mark.parametrize("move_class", [type(move) for move in MIXED_MOVES.moves])
def test_memory_is_linear_in_high_dimensions(move_class):
    def measure_state_bytes(dimension):
        state = ts.Swarm([(0, 1)] * dimension, particles=20, iterations=50, move=move_class()).engine.state
        return sum(tensor.nbytes for tensor in records.get_leaves(state.moves).values())

    assert measure_state_bytes(4000) < 10.5 * measure_state_bytes(400)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([0.0, math.nan, math.inf, -1e300]), st.floats(-9, 12))
def test_points_stay_within_bounds_for_extreme_costs(seed, extreme_cost, bound_exponent):
    half_width = 10.0**bound_exponent
    bounds = [(-half_width, half_width)] * 4 + [(1, 1)]
    swarm = ts.Swarm(bounds, particles=6, runs=8, topology=MIXED_MOVES, seed=seed)
    for _ in range(60):
        points = swarm.ask()
        assert (points[..., :4].abs() <= half_width).all()
        assert (points[..., 4] == 1).all()
        costs = rosenbrock(points / half_width).where(points[..., 0] < 0, extreme_cost)
        swarm.tell(costs, points[..., 1] - points[..., 2])
