"""Training a controller on a user's problems."""

import numpy as np
import pytest
import torch

import torchswarm as ts

BOUNDS = [(-5, 5)] * 6
SWARM_OPTIONS = {"particles": 8, "iterations": 41}
TRAINING_OPTIONS = {"updates": 8, "swarms": 16, "problems_per_update": 2, **SWARM_OPTIONS}
ONE_UPDATE_OPTIONS = TRAINING_OPTIONS | {"updates": 1}
# The first action stops every particle, and the second is the standard particle swarm.
STOP_OR_MOVE = [ts.Action("global", ts.Coefficients(0, 0, 0)), ts.Action("global", ts.Coefficients())]


def shifted_sphere(x):
    return ((x - 1) ** 2).sum(-1)


def build_wheel_neighbors(particle_count):
    hub = torch.zeros(particle_count).long()
    successors = (torch.arange(particle_count) + 1) % particle_count
    return torch.stack([hub, successors], 1)


@pytest.mark.parametrize(
    "problem",
    [
        (shifted_sphere, BOUNDS, 0.0),
        (lambda x: shifted_sphere(x) - 1e3, BOUNDS),
        {
            "f": lambda x: 7 - shifted_sphere(x),
            "bounds": BOUNDS,
            "maximize": True,
            "constraints": lambda x: x[:, 0],
        },
    ],
    ids=["known optimum", "negative", "maximized"],
)
def test_training_improves_on_costs_of_any_sign(problem):
    controller = ts.train_controller([problem], actions=STOP_OR_MOVE, **TRAINING_OPTIONS)
    assert controller.log[-1]["gain_low"] > 0
    assert controller.log[-1]["return"] > controller.log[0]["return"] > 0


def test_training_maximizes_user_reward():
    def reward_stagnation(cost_before, cost_after):
        return (cost_after == cost_before).double()

    controller = ts.train_controller(
        [(shifted_sphere, BOUNDS)], actions=STOP_OR_MOVE, reward=reward_stagnation, **TRAINING_OPTIONS
    )
    assert controller.log[-1]["gain_high"] < 0


def test_user_features_and_topologies_are_used_and_saved(tmp_path):
    batch_sizes = set()

    def compute_stalled_fraction(state):
        batch_sizes.add(len(state.run_number))
        return (state.stall > 0).double().mean(1)

    def find_best_points(controller):
        return ts.minimize(shifted_sphere, BOUNDS, topology=controller, runs=5, **SWARM_OPTIONS).x

    wheel = ts.Topology("wheel", build_wheel_neighbors)
    trained = ts.train_controller(
        lambda rng: (shifted_sphere, BOUNDS),
        actions=["global", wheel, ts.moves.Covariance()],
        features=["spread", compute_stalled_fraction],
        **ONE_UPDATE_OPTIONS,
    )
    assert batch_sizes == {16}

    path = tmp_path / "controller.pt"
    trained.save(path)
    with pytest.raises(ValueError, match="needs the feature own:compute_stalled_fraction"):
        ts.Learned.load(path)
    loaded = ts.Learned.load(path, [compute_stalled_fraction])
    assert find_best_points(loaded).equal(find_best_points(trained))

    # Another swarm size than that of the training needs the topology's function.
    loaded_with_topology = ts.Learned.load(path, [compute_stalled_fraction], [wheel])
    assert ts.minimize(shifted_sphere, BOUNDS, topology=loaded_with_topology, iterations=3).success


def test_seed_determines_weights():
    def train_first_matrix(seed):
        return ts.train_controller([(shifted_sphere, BOUNDS)], seed=seed, **ONE_UPDATE_OPTIONS).weights[0]

    expected = train_first_matrix(seed=1)
    assert train_first_matrix(seed=1).equal(expected)
    assert not train_first_matrix(seed=2).equal(expected)


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        ([], {}, "at least one problem"),
        ([shifted_sphere], {}, r"must be \(f, bounds\)"),
        ([(shifted_sphere, BOUNDS, 5.0)], {}, "optimum=5.0 is wrong"),
        ([(lambda x: shifted_sphere(x) * np.nan, BOUNDS)], {}, "never gave a finite value"),
        ([(shifted_sphere, BOUNDS)], {"runs": 3}, "runs can't be set"),
        ([(shifted_sphere, BOUNDS)], {"features": ["sprad"]}, "sprad"),
        ([(shifted_sphere, BOUNDS)], {"features": [lambda state: state.stall]}, "a value for each run"),
        (
            [(shifted_sphere, BOUNDS)],
            {"reward": lambda cost_before, cost_after: cost_after.sum()},
            "a finite number for each",
        ),
    ],
)
def test_invalid_input_is_rejected(problems, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.train_controller(problems, **(TRAINING_OPTIONS | options))
