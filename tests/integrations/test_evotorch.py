"""Tests of the EvoTorch searcher `PSO` and of `PolicyProblem`."""

import copy
import math
from functools import partial

import pytest
import torch
from evotorch import Problem
from evotorch.algorithms import CMAES, PGPE, SNES
from evotorch.algorithms.restarter import IPOP, Restart
from evotorch.logging import PandasLogger, PicklingLogger
from evotorch.neuroevolution import GymNE, NEProblem

import torchswarm as ts


def compute_shifted_sphere(x):
    return ((x - 1) ** 2).sum(-1)


def create_problem(objective=compute_shifted_sphere, sense="min", dim=4, **options):
    """Returns a vectorized float64 problem. Without `options`, its bounds are (-5, 5)."""
    if not options:
        options = {"bounds": (-5, 5)}
    return Problem(
        sense, objective, solution_length=dim, vectorized=True, dtype=torch.float64, seed=0, **options
    )


@pytest.mark.parametrize("topology", ["global", "dynamic", "learned"])
def test_searcher_equals_minimize(topology):
    searcher = ts.PSO(create_problem(), popsize=9, topology=topology, seed=5)
    searcher.run(40)
    expected = ts.minimize(
        compute_shifted_sphere, [(-5, 5)] * 4, particles=9, iterations=40, topology=topology, seed=5
    )
    assert searcher.status["best_eval"] == expected.fun
    assert searcher.status["best"].values.tolist() == expected.x.tolist()


@pytest.mark.parametrize("store_solution_stats", [True, False])
def test_maximization_recovers_from_nan_in_the_first_iterations(store_solution_stats):
    call_count = 0

    def compute_fitness(x):
        nonlocal call_count
        call_count += 1
        is_defined = (x[:, 0] > 0) & (call_count > 2)
        return (5 - compute_shifted_sphere(x)).where(is_defined, math.nan)

    problem = create_problem(
        compute_fitness, "max", bounds=(-5, 5), store_solution_stats=store_solution_stats
    )
    searcher = ts.PSO(problem)
    logger = PandasLogger(searcher)
    searcher.run(80)

    log = logger.to_dataframe()
    best_fitness = searcher.status["best_eval"]
    assert 4.999 < best_fitness <= 5
    assert log.best_eval.iloc[-1] == best_fitness
    assert log.pop_best_eval[2:].max() == best_fitness
    assert 5 - compute_shifted_sphere(searcher.status["best"].values) == best_fitness


@pytest.mark.parametrize(
    ("options", "expected_coordinate"),
    [
        ({}, 1),
        ({"bounds": (-2, 0.5)}, 0.5),
        ({"bounds": (-math.inf, 0.5)}, 0.5),
    ],
)
def test_initial_bounds_only_initialize_and_bounds_are_enforced(options, expected_coordinate):
    searcher = ts.PSO(create_problem(initial_bounds=(-1, -0.5), **options), iterations=300)
    searcher.step()
    assert -1 <= searcher.population.values.min() < searcher.population.values.max() <= -0.5
    searcher.run(299)
    assert searcher.status["best"].values.tolist() == pytest.approx([expected_coordinate] * 4, abs=1e-4)


def test_hooks_and_pickling_logger_run_until_the_target_is_reached(tmp_path):
    searcher = ts.PSO(create_problem(), target=1e-3)
    final_statuses = []
    searcher.after_step_hook.append(lambda: {"doubled_step_count": 2 * searcher.step_count})
    searcher.end_of_run_hook.append(final_statuses.append)
    logger = PicklingLogger(
        searcher, interval=1000, directory=tmp_path, items_to_save=["best"], verbose=False
    )
    searcher.run(500)
    assert searcher.is_terminated
    assert [status["doubled_step_count"] for status in final_statuses] == [2 * searcher.step_count]
    assert searcher.step_count < 500
    assert compute_shifted_sphere(logger.unpickle_last_file()["best"]) <= 1e-3


def test_restart_draws_a_new_population_after_the_last_iteration():
    restarter = Restart(create_problem(), ts.PSO, {"popsize": 8, "iterations": 10})
    initial_coordinates = set()
    for _ in range(3):
        restarter.step()
        initial_coordinates.add(float(restarter.search_algorithm.population.values[0, 0]))
        restarter.run(9)
    assert restarter.num_restarts == 4
    assert len(initial_coordinates) == 3


def test_ipop_grows_the_population():
    restarter = IPOP(create_problem(), ts.PSO, {"popsize": 8, "topology": "global"})
    restarter.run(300)
    assert len(restarter.search_algorithm.population) > 8
    assert restarter.status["best_eval"] < 1e-8


def test_searcher_solves_an_ne_problem():
    inputs = torch.linspace(-1, 1, 9)[:, None]

    def compute_loss(network):
        return ((network(inputs) - 3 * inputs + 2) ** 2).mean()

    searcher = ts.PSO(NEProblem("min", "Linear(1, 1)", compute_loss, seed=0), popsize=15)
    searcher.run(60)
    assert searcher.status["best"].values.tolist() == pytest.approx([3, -2], abs=0.02)


def test_searcher_solves_a_gym_ne_problem():
    problem = GymNE("CartPole-v1", "Linear(obs_length, act_length)", episode_length=60)
    searcher = ts.PSO(problem, seed=0)
    searcher.run(4)
    assert searcher.status["best_eval"] == 60


@pytest.mark.parametrize(
    "create_searcher",
    [
        ts.PSO,
        partial(CMAES, stdev_init=5, popsize=50),
        partial(SNES, stdev_init=5, popsize=50),
        partial(PGPE, stdev_init=5, popsize=50, center_learning_rate=0.5, stdev_learning_rate=0.1),
    ],
    ids=["PSO", "CMAES", "SNES", "PGPE"],
)
def test_searchers_improve_a_policy_problem(create_searcher):
    problem = ts.PolicyProblem("pendulum_swingup", hidden=8, seed=1)
    searcher = create_searcher(problem)
    searcher.step()
    initial_mean_score = searcher.status["mean_eval"]
    searcher.run(40)
    best = searcher.status["best"]
    assert searcher.status["mean_eval"] > initial_mean_score
    assert problem.task(best.access_values(keep_evals=True)) == searcher.status["best_eval"] < 0.836
    assert problem.to_policy(best)(torch.zeros(3)).shape == (1,)


def test_unsupported_problems_and_options_are_rejected():
    integer_problem = Problem(
        "min", compute_shifted_sphere, solution_length=2, bounds=(0, 9), dtype=torch.int64
    )
    with pytest.raises(ValueError, match="real-valued"):
        ts.PSO(integer_problem)
    with pytest.raises(TypeError, match="maximize"):
        ts.PSO(create_problem(), maximize=True)


def test_searcher_accepts_variables_constraints_and_noise():
    generator = torch.Generator().manual_seed(0)

    def compute_noisy_cost(x):
        noise = 0.1 * torch.randn(len(x), dtype=x.dtype, generator=generator)
        return (x[:, 0].log10() + 3) ** 2 + (x[:, 1] - 5) ** 2 + x[:, 2] + noise

    problem = create_problem(compute_noisy_cost, dim=3, initial_bounds=(0, 1))
    variables = [ts.Real(1e-6, 1, log=True), ts.Integer(1, 8), ts.Choice(["a", "b"])]
    searcher = ts.PSO(
        problem, popsize=10, seed=0, variables=variables, constraints=lambda point: point[1] - 3, noisy=True
    )
    searcher.run(200)
    assert searcher.status["best"].values.tolist() == [pytest.approx(1e-3, rel=0.5), 3, 0]
    assert searcher.status["best_eval"] == pytest.approx(4, abs=0.08)


def test_searcher_satisfies_equalities():
    problem = create_problem(lambda x: x.sum(-1), dim=2, bounds=(-2, 2))
    searcher = ts.PSO(problem, popsize=6, seed=0, equalities=lambda x: (x**2).sum(-1) - 1)
    searcher.run(100)
    assert searcher.status["best_eval"] == pytest.approx(-math.sqrt(2), abs=1e-5)


def create_policy_searcher(name, **options):
    return ts.PSO(ts.PolicyProblem(name, hidden=4, steps=30, seed=0), popsize=12, seed=0, **options)


@pytest.mark.parametrize("name", ["pendulum_swingup", "Pendulum-v1"])
def test_policy_search_is_the_same_with_and_without_a_logger(name):
    unobserved = create_policy_searcher(name, topology="local")
    observed = create_policy_searcher(name, topology="local")
    logger = PandasLogger(observed)

    unobserved.run(25)
    observed.run(25)

    assert len(logger.to_dataframe()) == unobserved.step_count == unobserved.status["iter"] == 25
    assert unobserved.status["best_eval"] == observed.status["best_eval"]
    assert unobserved.status["best"].values.equal(observed.status["best"].values)
    assert unobserved.population.values.equal(observed.population.values)
    assert unobserved.population.evals.equal(observed.population.evals)


def test_policy_problem_with_random_starts_is_searched_as_minimize_does():
    searcher = create_policy_searcher("Pendulum-v1")
    searcher.run(30)
    expected = ts.minimize(searcher.problem.task, particles=12, iterations=30, dtype="float32")
    assert searcher.status["best"].values.equal(expected.x)
    assert searcher.status["best_eval"] == expected.fun


def test_population_on_new_episodes_holds_the_policies_that_were_played():
    searcher = create_policy_searcher("Pendulum-v1", iterations=50)
    searcher.run(5)
    episode_ids = searcher.swarm.engine.state.episodes.ids[0]
    for population in (searcher.population, copy.deepcopy(searcher).population):
        results = searcher.problem.task.run_episodes(population.values.clone(), episode_ids, 30)
        torch.testing.assert_close(results.returns.mean(1), population.evals[:, 0].clone(), rtol=1e-3, atol=0)


def test_policy_problem_keeps_fixed_episodes_on_request():
    searcher = create_policy_searcher("Pendulum-v1", noisy=False, topology="local")
    searcher.run(5)
    assert searcher.status["best_eval"] == searcher.problem.task(searcher.status["best"].values.clone())
