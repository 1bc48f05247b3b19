"""`objectives=` through `minimize`, `Swarm`, EvoTorch, simulators and plots."""

import dataclasses
import itertools
import math

import moocore
import numpy as np
import pytest
import torch
from evotorch import Problem
from scipy.optimize import LinearConstraint, NonlinearConstraint

import torchswarm as ts
from torchswarm.policies.simulators.pendulum import SWINGUP, SWINGUP_WITH_ENERGY

BOUNDS = [(-2, 3)] * 3
SMALL = {"objectives": 2, "max_evaluations": 303}


def compute_distances(x):
    """The Pareto set is the segment from (0, 0, 0) to (1, 1, 1), on which the values add up to √3."""
    return torch.stack([(x**2).sum(-1), ((x - 1) ** 2).sum(-1)], -1).sqrt()


def assert_valid_front(result, function=compute_distances):
    assert result.success
    assert moocore.is_nondominated(result.fun.numpy()).all()
    torch.testing.assert_close(result.fun, function(result.x))


def test_default_budget_gives_an_even_front_of_true_values():
    result = ts.minimize(compute_distances, BOUNDS, objectives=2)
    assert_valid_front(result)
    assert (result.nfev, result.status) == (20_000, ts.Status.BUDGET_EXHAUSTED)
    assert result.x.shape == (100, 3)
    assert result.fun.sum(1).max() < 1.002 * math.sqrt(3)
    assert 0 < result.fun[:, 0].diff().min() < result.fun[:, 0].diff().max() < 2 * math.sqrt(3) / 100


def test_directions_and_units_do_not_change_the_search():
    factors = torch.tensor([-(2.0**30), 2.0**-30], dtype=torch.float64)
    expected = ts.minimize(compute_distances, BOUNDS, **SMALL)
    actual = ts.minimize(lambda x: compute_distances(x) * factors, BOUNDS, maximize=[True, False], **SMALL)
    assert torch.equal(actual.x.flip(0), expected.x)
    assert torch.equal(actual.fun.flip(0), expected.fun * factors)


def test_run_does_not_depend_on_its_batch():
    batch = ts.minimize(compute_distances, BOUNDS, runs=3, **SMALL)
    single = ts.minimize(compute_distances, BOUNDS, first_run=2, **SMALL)
    assert torch.equal(batch.x[2], single.x)
    assert not torch.equal(batch.x[0][0], single.x[0])


def test_saved_swarm_continues_exactly_and_detects_a_changed_objective(tmp_path):
    swarm = ts.Swarm(BOUNDS, **SMALL)
    for _ in range(20):
        swarm.tell(compute_distances(swarm.ask()))
    swarm.ask()
    swarm.save(tmp_path / "swarm.pt")
    result = ts.Swarm.load(tmp_path / "swarm.pt").run(compute_distances)
    assert torch.equal(result.x, ts.minimize(compute_distances, BOUNDS, **SMALL).x)
    with pytest.raises(ValueError, match="objective changed"):
        ts.Swarm.load(tmp_path / "swarm.pt").run(lambda x: compute_distances(x) + torch.tensor([0, 1]))


def test_kernels_match_eager_torch():
    options = {"objectives": 2, "particles": 8, "iterations": 6, "front_size": 4, "runs": 4}
    actual = ts.minimize(compute_distances, BOUNDS, **options)
    with ts.use_backend("eager"):
        expected = ts.minimize(compute_distances, BOUNDS, **options)
    torch.testing.assert_close(actual.x, expected.x)


def test_fused_objective_runs_in_the_kernel():
    fused = ts.fuse(compute_distances)
    assert_valid_front(ts.minimize(fused, BOUNDS, **SMALL))
    assert fused.with_objectives(2).get_program(3, torch.float64, "llvm") is not None
    assert_valid_front(ts.minimize(fused, BOUNDS, constraints=lambda x: -x[:, 0], **SMALL))


@pytest.mark.parametrize("keep_feasible", [False, True])
def test_front_follows_an_active_constraint(keep_feasible):
    constraint = NonlinearConstraint(lambda x: x[0], 1.5, np.inf, keep_feasible=keep_feasible)
    result = ts.minimize(
        compute_distances, BOUNDS, objectives=2, constraints=constraint, max_evaluations=2000
    )
    assert_valid_front(result)
    assert 1.5 <= result.x[:, 0].min() <= result.x[:, 0].median() < 1.51
    torch.testing.assert_close(result.fun.amin(0).tolist(), [1.5, 0.5], atol=0.02, rtol=0)


def test_linear_equality_holds_on_the_whole_front():
    result = ts.minimize(compute_distances, BOUNDS, equalities=LinearConstraint([1, -1, 0], 1, 1), **SMALL)
    assert_valid_front(result)
    assert len(result.x) > 10
    assert (result.x[:, 0] - result.x[:, 1] - 1).abs().max() < 1e-9


def test_front_spans_a_nonlinear_equality():
    """On the unit sphere, the squared distance from (2, 0, 0) is 1 to 5 along the arc to (0, 1, 0)."""

    def compute_values(x):
        return ((x[:, None] - 2 * torch.eye(2, 3)) ** 2).sum(-1)

    options = {"objectives": 2, "max_evaluations": 2000, "equalities": lambda x: (x**2).sum(-1) - 1}
    result = ts.minimize(compute_values, BOUNDS, **options)
    assert_valid_front(result, compute_values)
    assert (result.x.norm(dim=1) - 1).abs().max() < 1e-6
    assert result.x[:, 2].abs().median() < 0.05
    assert result.fun.amin(0).max() < 1.01


def test_told_equalities_are_rejected():
    swarm = ts.Swarm(BOUNDS, **SMALL)
    points = swarm.ask()
    with pytest.raises(ValueError, match="equalities can't be told"):
        swarm.tell(compute_distances(points), equalities=points[:, 0])


def test_named_discrete_variables_give_the_exact_front():
    prices = {"wood": 1, "steel": 3, "gold": 50}
    strengths = {"wood": 1.0, "steel": 4.5, "gold": 2.0}

    def evaluate_design(design):
        return design["count"] * prices[design["material"]], design["count"] * strengths[design["material"]]

    variables = {"count": ts.Integer(1, 9), "material": ts.Choice(list(prices))}
    options = {"objectives": 2, "maximize": (False, True), "vectorized": False, "max_evaluations": 60}
    result = ts.minimize(evaluate_design, variables, **options)
    designs = [dict(zip(variables, row, strict=True)) for row in itertools.product(range(1, 10), prices)]
    expected = moocore.filter_dominated(np.array([*map(evaluate_design, designs)]), maximise=[False, True])
    assert result.fun.tolist() == sorted(expected.tolist())
    assert [list(evaluate_design(design)) for design in result.x] == result.fun.tolist()


def test_workers_skip_failed_points():
    def compute_values(x):
        if x[0] > 2:
            raise RuntimeError("diverged")
        return [x[0] ** 2, (x[0] - 1) ** 2]

    options = {"vectorized": False, "workers": 2, "on_error": "skip", "max_evaluations": 60}
    result = ts.minimize(compute_values, BOUNDS, objectives=2, **options)
    assert result.failed_evaluations > 0
    assert_valid_front(result, lambda x: (x[:, :1] - torch.tensor([0, 1])) ** 2)


def test_each_row_of_data_has_its_own_front():
    data = torch.tensor([[0.0], [1.0]])
    result = ts.minimize(lambda x, shift: compute_distances(x - shift[:, None]), BOUNDS, data=data, **SMALL)
    for points, values, shift in zip(result.x, result.fun, data, strict=True):
        torch.testing.assert_close(values, compute_distances(points - shift))


def test_history_holds_every_value_and_each_objectives_best():
    result = ts.minimize(compute_distances, BOUNDS, x0=[1, 1, 1], record_positions=True, **SMALL)
    table = result.history.to_dataframe()
    values = torch.tensor(table[["value0", "value1"]].to_numpy())
    assert len(table) == 303
    torch.testing.assert_close(values, compute_distances(torch.tensor(table[["x0", "x1", "x2"]].to_numpy())))
    assert torch.equal(result.history.best[-1], result.fun.amin(0))
    assert result.fun[-1, 1] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"target": 0.0},
        {"patience": 5},
        {"tolerance": 1e-3},
        {"topology": "local"},
        {"move": ts.moves.Covariance()},
        {"inertia": 0.5},
        {"walls": "wrap"},
        {"speed_limit": 0.1},
        {"noisy": True},
        {"jac": "autograd"},
        {"actors": 2},
        {"y0": [[1, 2]], "x0": [[0, 0, 0]]},
        {"maximize": [True]},
        {"maximize": "no"},
        {"objectives": 11},
        {"objectives": 3},
        {"front_size": 1},
        {"front_size": 9, "objectives": None},
        {"bounds": [(0, math.inf)] * 3, "x0": [1, 1, 1]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_unsupported_argument_is_rejected_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ts.minimize(**{"f": compute_distances, "bounds": BOUNDS} | SMALL | options)


def test_values_in_the_wrong_layout_are_rejected():
    with pytest.raises(ValueError, match="stack the objectives along the last axis"):
        ts.minimize(lambda x: (x[:, 0], x[:, 1]), BOUNDS, **SMALL)
    with pytest.raises(ValueError, match="objectives=2 does not match"):
        ts.minimize(ts.functions.sphere, BOUNDS, **SMALL)


@pytest.mark.parametrize("box", [{"bounds": (-2, 3)}, {"initial_bounds": (2, 3)}], ids=["bounded", "open"])
def test_evotorch_problem_gives_a_front(box):
    def compute_values(x):
        return compute_distances(x) * torch.tensor([1, -1])

    problem = Problem(
        ["min", "max"],
        compute_values,
        solution_length=3,
        vectorized=True,
        dtype=torch.float64,
        eval_dtype=torch.float64,
        seed=0,
        **box,
    )
    searcher = ts.PSO(problem, popsize=20)
    searcher.run(100)
    front = searcher.status["front"]
    values = front.access_evals()
    torch.testing.assert_close(values, compute_values(front.access_values(keep_evals=True)))
    assert len(front) > 50
    assert (values[:, 0] - values[:, 1]).median() < 1.02 * math.sqrt(3)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_each_reward_sums_as_it_would_alone(backend):
    def select_reward(index):
        def step(state, action):
            next_state, rewards = SWINGUP_WITH_ENERGY.step(state, action)
            return next_state, rewards[index]

        return dataclasses.replace(SWINGUP, step=step, start=start)

    start = ((2, 3), (-1, 1))
    options = {"hidden": 2, "episodes": 3, "steps": 10}
    task = ts.PolicyTask(dataclasses.replace(SWINGUP_WITH_ENERGY, start=start), **options)
    weights = torch.randn(2, 4, task.dim, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    with ts.use_backend("eager"):
        expected = torch.stack(
            [ts.PolicyTask(select_reward(index), **options)(weights) for index in (0, 1)], -1
        )
    with ts.use_backend(backend):
        torch.testing.assert_close(task(weights), expected)


def test_policy_search_trades_uprightness_against_energy():
    task = ts.PolicyTask(SWINGUP_WITH_ENERGY, hidden=2)
    result = ts.minimize(task, max_evaluations=5000)
    torch.testing.assert_close(result.fun, task(result.x))
    torch.testing.assert_close(result.score, result.fun)
    assert moocore.is_nondominated(result.fun.numpy(), maximise=True).all()
    assert result.fun[0, 1] > -0.01
    assert result.fun[-1, 0] > 0.5


@pytest.mark.parametrize(("rewards", "message"), [(1, "needs rewards=2"), (3, "step returns 2")])
def test_wrong_reward_count_is_rejected(rewards, message):
    with pytest.raises(ValueError, match=message):
        ts.minimize(ts.PolicyTask(dataclasses.replace(SWINGUP_WITH_ENERGY, rewards=rewards)), iterations=2)


@pytest.mark.parametrize("objectives", [2, 3, 5])
def test_plot_front_draws_every_point(objectives, tmp_path):
    values = torch.rand(7, objectives)
    result = ts.Result(values, values, nfev=7, nit=1, success=True, message="")
    (panel,) = ts.plot_front(result, tmp_path / "front.png").axes
    (collection,) = panel.collections
    assert len(collection.get_segments() if objectives > 3 else collection.get_offsets()) == 7
    assert (tmp_path / "front.png").stat().st_size
    with pytest.raises(ValueError, match="several objectives"):
        ts.plot_front(dataclasses.replace(result, fun=1.0))
