"""With only `max_evaluations`, the swarm size is chosen for the problem and the whole budget is used."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.cost_functions import record_calls
from torchswarm.objectives.functions import rastrigin

BOUNDS = [rastrigin.box] * 5


def require_positive_first_coordinate(x):
    return -x[:, 0]


@given(
    budget=st.integers(1, 400),
    dim=st.sampled_from([2, 5, 20]),
    runs=st.sampled_from([1, 3]),
    constraints=st.sampled_from([None, require_positive_first_coordinate]),
)
def test_evaluation_count_equals_the_budget(budget, dim, runs, constraints):
    objective, batches = record_calls(rastrigin, describe=torch.clone)
    bounds = [rastrigin.box] * dim
    options = {"max_evaluations": budget, "runs": runs, "constraints": constraints, "history": True}
    result = ts.minimize(objective, bounds, vectorized=True, **options)

    evaluated_points = torch.cat(batches)
    assert len(evaluated_points) == budget * runs
    assert result.nfev == result.history.evaluations[-1] == budget
    assert result.evaluations.tolist() == [budget] * runs
    is_result = (evaluated_points == result.x.view(runs, 1, dim)).all(-1)
    assert is_result.any(-1).all()
    assert ts.minimize(rastrigin, bounds, **options).x.equal(result.x)


def test_only_the_last_batch_of_the_budget_is_truncated_even_after_loading(tmp_path):
    swarm = ts.Swarm(BOUNDS, max_evaluations=20)
    batch_sizes = []
    while not swarm.done:
        points = swarm.ask()
        batch_sizes.append(len(points))
        swarm.save(tmp_path / "swarm.pt")
        swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        swarm.tell(rastrigin(points))
    assert batch_sizes == [6, 6, 6, 2]
    assert swarm.run(rastrigin, 2).nfev == 32


@pytest.mark.parametrize(
    ("options", "expected_particles"),
    [
        ({}, 6),
        ({"x0": torch.zeros(30, 5)}, 30),
        ({"particles": 9}, 9),
        ({"iterations": 10}, 40),
        ({"topology": "global"}, 40),
        ({"inertia": 0.5}, 40),
    ],
)
def test_only_the_default_controller_chooses_the_swarm_size(options, expected_particles):
    assert ts.Swarm(BOUNDS, max_evaluations=500, **options).settings.particles == expected_particles


def test_policy_search_with_bounds_keeps_the_default_swarm_size():
    task = ts.PolicyTask("pendulum_swingup", 2)
    assert ts.minimize(task, [(-1, 1)] * task.dim, max_evaluations=200).nit == 5
