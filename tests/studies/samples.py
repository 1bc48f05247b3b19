"""Synthetic results with the structure of the real studies' results."""

import math

import numpy as np

from torchswarm.analysis.interaction import compute_diversity_curve
from torchswarm.studies.records import TRAINING_KEYS, BestPolicy, Results, Training, Trials

TOPOLOGIES = ("global", "local", "dynamic")
METHODS = (*TOPOLOGIES, "random", "ppo")
VALUE_RANGES = {  # the typical initial and final value of each function
    "sphere": (1e5, 0.05),
    "schwefel_2_21": (90, 25),
    "schwefel_2_22": (1e78, 400),
    "rastrigin": (800, 100),
    "griewank": (30, 0.01),
    "schwefel": (19000, 8500),
}
INFO = {"seed": 0, "overrides": ["trials=3"], "versions": {"torch": "2.13"}, "device": "cpu", "seconds": 12.5}

_DECISION_INTERVAL = 10  # iterations between two choices of a topology


def make_trials(task, method, best, *, start=None, iterations=6, particles=10, **other_fields):
    """Return trials whose curves move monotonically from `start` to exactly `best`, or stay at `best`."""
    best = np.asarray(best, dtype=float)
    exponents = np.linspace(1, 0, iterations)[:-1] ** 4
    with np.errstate(all="ignore"):
        factors = np.ones_like(exponents) if start is None else (start / best[:, None]) ** exponents
        curve = np.c_[best[:, None] * factors, best]
    curve_evaluations = particles * np.arange(1, iterations + 1)
    evaluations = np.full(len(best), curve_evaluations[-1])
    return Trials(task, method, best, evaluations, curve, curve_evaluations, **other_fields)


def make_training(name, updates=30, seed=0):
    rng = np.random.default_rng(seed)
    rows = [
        {"update": update} | {key: float(np.tanh(update / 10) + 0.05 * rng.normal()) for key in TRAINING_KEYS}
        for update in range(1, updates + 1)
    ]
    return Training(name, rows, f"controllers/{name}.pt")


def make_scenario_results(functions=tuple(VALUE_RANGES), runs=50, iterations=1000, particles=20):
    rng = np.random.default_rng(0)
    all_trials = []
    for task in functions:
        initial_value, final_value = VALUE_RANGES[task]
        sigma = 1.5 if final_value < 1 else 0.15
        for index, method in enumerate(METHODS):
            best = final_value * rng.lognormal(-0.1 * index, sigma, runs)
            trials = make_trials(
                task, method, best, start=initial_value, iterations=iterations, particles=particles
            )
            trials.topology_names = TOPOLOGIES
            trials.topologies = _sample_topologies(rng, method, runs, iterations)
            leaders = _sample_leaders(rng, trials.topologies, particles)
            trials.leaders = leaders[best.argmin()]
            trials.diversity_iterations, trials.diversity = compute_diversity_curve(leaders)
            all_trials.append(trials)
    trainings = [make_training("rastrigin"), make_training("schwefel_2_22", seed=1)]
    return Results("scenario", all_trials, trainings, info={"name": "scenario1", **INFO})


def _sample_topologies(rng, method, runs, iterations):
    """Return indices into `TOPOLOGIES`, [runs, iterations]. "ppo" prefers the global topology at first."""
    decision_count = math.ceil(iterations / _DECISION_INTERVAL)
    if method in TOPOLOGIES:
        decisions = np.full((runs, decision_count), TOPOLOGIES.index(method))
    else:
        decisions = rng.integers(len(TOPOLOGIES), size=(runs, decision_count))
    if method == "ppo":
        decisions[rng.random(decisions.shape) > np.linspace(0, 2, decision_count)] = 0
    return decisions.repeat(_DECISION_INTERVAL, axis=1)[:, :iterations]


def _sample_leaders(rng, topologies, particles):
    """Return each particle's leader, [runs, iterations, particles]."""
    runs, iterations = topologies.shape
    local_leaders = (np.arange(particles) + rng.integers(-1, 2, (runs, 1, particles))) % particles
    global_leaders = rng.integers(particles, size=(runs, iterations, 1))
    dynamic_leaders = rng.integers(particles, size=(runs, iterations, particles))
    return np.choose(topologies[..., None], [global_leaders, local_leaders, dynamic_leaders])


def make_best_policy(task="pendulum_swingup", method="b", steps=200):
    times = np.linspace(0, 10, steps)

    def make_episode(angles):
        speeds = np.gradient(angles, times)
        return {"state0": angles, "state1": speeds, "action0": 2 * np.tanh(speeds), "reward": np.cos(angles)}

    swinging_angles = np.pi + times * np.sin(4 * times)
    balancing_angles = 2 * np.pi - 1.2 * np.exp(4 * (2 - times))
    return BestPolicy(
        task,
        method,
        hidden="8",
        trial=3,
        score=0.8312,
        replay=0.8311,
        file="policies/best.pt",
        before=make_episode(np.pi + np.sin(4 * times)),
        after=make_episode(np.where(times < 2, swinging_angles, balancing_angles)),
    )


def make_pendulum_results(runs=11, steps=200):
    rng = np.random.default_rng(0)
    all_trials = [
        make_trials(
            "pendulum_swingup",
            method,
            0.833 - spread * rng.random(runs) ** 2,
            start=0.3,
            maximize=True,
            hidden=hidden,
            iterations=5000 // particles,
            particles=particles,
        )
        for method, particles, spread in (("a", 10, 0.27), ("b", 50, 0.04))
        for hidden in ("8", "16", "32")
    ]
    policy = make_best_policy(steps=steps)
    return Results("pendulum", all_trials, policies=[policy], info={"name": "pendulum", **INFO})


def make_policy_results(steps=200):
    """Return the results of one trial on one policy task, as from the default experiment."""
    trials = make_trials(
        "pendulum_swingup", "pso", [0.8312], start=0.3, iterations=100, maximize=True, hidden="8"
    )
    policy = make_best_policy(method="pso", steps=steps)
    return Results("compare", [trials], policies=[policy], info={"name": "policy", **INFO})


def make_benchmark_results(
    task_count=48, methods=(*METHODS, "learned", "cmaes", "snes", "pgpe"), runs=50, iterations=500
):
    rng = np.random.default_rng(0)
    all_trials = [
        make_trials(
            f"bbob_f{task_index % 24 + 1}_d{10 + task_index // 24 * 10}",
            method,
            rng.lognormal(rng.normal(-method_index / 3), 1, runs),
            start=1e4,
            iterations=iterations,
        )
        for task_index in range(task_count)
        for method_index, method in enumerate(methods)
    ]
    return Results("compare", all_trials, info={"name": "bbob", **INFO})
