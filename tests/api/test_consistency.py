"""On random problems, every interface reports the cost and violation that the functions give at `x`."""

import numpy as np
import pytest
import torch
from evotorch import Problem

import torchswarm as ts
from torchswarm.controllers.registry import TOPOLOGY_NAMES

INTERFACES = ("minimize", "one_point", "numpy", "run", "ask_and_tell", "searcher")
MINIMIZE_OPTIONS = {"minimize": {}, "one_point": {"vectorized": False}, "numpy": {"numpy": True}}
ITERATIONS = 30


def draw_case(rng, interface):
    """Returns the lower bounds, the upper bounds and the options of a random problem."""
    runs = 1 if interface == "searcher" else int(rng.choice([1, 1, 3]))
    particles = int(rng.choice([1, 2, 5, 12]))
    dim = int(rng.choice([1, 2, 7, runs * particles]))  # the last value makes the batch square
    distinct_width_count = dim if rng.random() < 0.5 else 1
    width = 10 ** rng.uniform(-9, 12, distinct_width_count) * np.ones(dim)
    low = width * rng.choice([0, -1, -0.3, 40], dim)
    options = {
        "runs": runs,
        "particles": particles,
        "iterations": ITERATIONS,
        "seed": int(rng.integers(2**63)),
        "maximize": bool(rng.random() < 0.3),
        "patience": rng.choice([None, 5]),
    }
    return low, low + width, options


def save_and_load(swarm, path):
    swarm.save(path)
    return ts.Swarm.load(path)


def solve_with_searcher(objective, bounds, path, *, maximize, particles, runs, **options):
    assert runs == 1
    problem = Problem(
        "max" if maximize else "min",
        objective,
        solution_length=len(bounds),
        bounds=tuple(bounds.T),
        vectorized=True,
        dtype=torch.float64,
    )
    searcher = ts.PSO(problem, popsize=particles, **options)
    searcher.run(ITERATIONS)
    return save_and_load(searcher.swarm, path).result


def solve(interface, objective, constraint, bounds, options, path):
    """Every interface that exposes a swarm also saves it to `path` and loads it again."""
    if interface == "searcher":
        return solve_with_searcher(objective, bounds, path, **options)
    if interface in MINIMIZE_OPTIONS:
        return ts.minimize(
            objective, bounds, constraints=constraint, **MINIMIZE_OPTIONS[interface], **options
        )

    swarm = ts.Swarm(bounds, **options)
    if interface == "run":
        swarm.run(objective, ITERATIONS // 3, constraints=constraint)
        return save_and_load(swarm, path).run(objective, constraints=constraint)

    while not swarm.done:
        points = swarm.ask()
        if swarm.nit == 3:
            swarm = save_and_load(swarm, path)
        constraint_values = None if constraint is None else constraint(points)
        swarm.tell(objective(points), constraint_values)
    return swarm.result


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("topology", TOPOLOGY_NAMES)
@pytest.mark.parametrize("seed", range(4))
def test_result_agrees_with_the_users_functions(interface, topology, seed, tmp_path):
    rng = np.random.default_rng([seed, INTERFACES.index(interface), TOPOLOGY_NAMES.index(topology)])
    low, high, options = draw_case(rng, interface)
    options["topology"] = topology
    center = rng.uniform(-0.2, 1.2, len(low))
    max_mean = rng.uniform(-0.2, 0.8)  # below 0, no point is feasible

    def to_unit_box(x):
        return (np.asarray(x) - low) / (high - low)

    def compute_cost(x):
        return torch.as_tensor(((to_unit_box(x) - center) ** 2).sum(-1))

    def compute_constraints(x):
        unit_x = to_unit_box(x)
        return np.stack([unit_x.mean(-1) - max_mean, 0.1 - unit_x[..., 0]], -1)

    is_constrained = seed % 2 == 1 and interface != "searcher"
    constraint = compute_constraints if is_constrained else None
    bounds = np.stack([low, high], 1)
    result = solve(interface, compute_cost, constraint, bounds, options, tmp_path / "swarm.pt")

    x = result.x.numpy()
    expected_violation = compute_constraints(x).clip(min=0).sum(-1) if is_constrained else 0.0
    assert ((low <= x) & (x <= high)).all()
    np.testing.assert_allclose(result.fun, compute_cost(x), rtol=1e-12)
    np.testing.assert_allclose(result.violation, expected_violation, rtol=1e-12)
    assert result.success == (not np.any(expected_violation))
