"""The option `jac`, in each form and with each other feature of a problem."""

import math
import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.optimize import LinearConstraint, NonlinearConstraint, rosen, rosen_der

import torchswarm as ts

BOUNDS = [(-2, 2)] * 6
BUDGET = {"max_evaluations": 600}
rosenbrock = ts.functions.rosenbrock


def compute_batch_gradient(x):
    return rosen_der(np.asarray(x).T).T


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (rosenbrock, {"jac": "autograd"}),
        (lambda x: rosenbrock.reference(x), {"jac": "autograd", "vectorized": False}),
        (rosenbrock, {"jac": compute_batch_gradient, "numpy": True}),
        (lambda x: (rosen(x.T), compute_batch_gradient(x)), {"jac": True, "numpy": True}),
        (rosen, {"jac": rosen_der, "vectorized": False, "numpy": True}),
        (lambda x: (rosen(x), list(rosen_der(x))), {"jac": True, "vectorized": False, "numpy": True}),
        (lambda x: -rosenbrock.reference(x), {"jac": "autograd", "maximize": True}),
        (rosenbrock, {"jac": "autograd", "on_error": "skip"}),
    ],
)
def test_each_form_of_jac_solves_rosenbrock(f, options):
    result = ts.minimize(f, BOUNDS, **BUDGET, **options)
    assert abs(result.fun) < 1e-20
    assert 0 < result.njev < result.nfev == 600


def test_njev_counts_the_calls_of_jac():
    points = []
    result = ts.minimize(
        rosen, BOUNDS, jac=lambda x: points.append(x) or rosen_der(x), vectorized=False, numpy=True, **BUDGET
    )
    assert result.njev == len(points)


def test_autograd_works_in_inference_mode_and_leaves_parameters_unchanged():
    center = torch.ones(6, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        result = ts.minimize(lambda x: (x - center).square().sum(-1), BOUNDS, jac="autograd", **BUDGET)
    assert result.fun < 1e-20
    assert center.grad is None


VARIABLES = {"rate": ts.Real(1e-8, 1, log=True), "depth": ts.Integer(1, 9), "shift": ts.Real(-5, 5)}


def compute_named_cost(p):
    return (p["rate"] ** 0.25 - 0.1) ** 2 + (p["shift"] - p["depth"] / 3) ** 2 + (p["depth"] - 4) ** 2


def compute_named_gradient(p):
    rate_derivative = 0.5 * (p["rate"] ** 0.25 - 0.1) * p["rate"] ** -0.75
    return {"shift": 2 * (p["shift"] - p["depth"] / 3), "rate": rate_derivative}


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("jac", ["autograd", compute_named_gradient])
def test_named_logarithmic_and_integer_variables(jac, vectorized):
    result = ts.minimize(compute_named_cost, VARIABLES, jac=jac, vectorized=vectorized, **BUDGET)
    assert result.x == pytest.approx({"rate": 1e-4, "depth": 4, "shift": 4 / 3}, rel=1e-8)


@pytest.mark.parametrize("jac", ["autograd", lambda x, rows: 2 * (x - rows[:, None])])
def test_each_run_gets_the_gradient_for_its_data(jac):
    centers = torch.linspace(-1, 1, 18, dtype=torch.float64).view(3, 6)
    result = ts.minimize(
        lambda x, rows: (x - rows[:, None]).square().sum(-1),
        BOUNDS,
        jac=jac,
        data=centers,
        max_evaluations=40,
    )
    torch.testing.assert_close(result.x, centers, rtol=0, atol=1e-12)


def test_resumed_single_run_matches_run_in_batch(tmp_path):
    options = {"bounds": BOUNDS, "particles": 6, "iterations": 120}
    rastrigin = ts.functions.rastrigin
    swarm = ts.Swarm(**options, first_run=2)
    swarm.run(rastrigin, 31, jac="autograd")
    swarm.save(tmp_path / "swarm.pt")
    loaded = pickle.loads(pickle.dumps(ts.Swarm.load(tmp_path / "swarm.pt")))
    with pytest.raises(ValueError, match="jac must be given always or never"):
        loaded.run(rastrigin)
    with pytest.raises(RuntimeError, match="takes no gradients"):
        loaded.ask()
    resumed_result = loaded.run(rastrigin, jac="autograd")
    assert resumed_result.x.equal(ts.minimize(rastrigin, **options, runs=3, jac="autograd").x[2])
    assert resumed_result.njev == ts.minimize(rastrigin, **options, first_run=2, jac="autograd").njev


def test_search_without_budget_converges():
    result = ts.minimize(lambda x: (x - 1).square().sum(-1), BOUNDS, jac="autograd")
    assert result.converged
    assert result.fun < 1e-20
    assert result.nfev < 3000


# Problem 71 of Hock and Schittkowski (1981), whose optimum is 17.0140173.
def compute_hs71_cost(x):
    return x[..., 0] * x[..., 3] * x[..., :3].sum(-1) + x[..., 2]


def compute_hs71_gradient(x):
    total = x[:3].sum()
    return np.array([x[3] * (x[0] + total), x[0] * x[3], x[0] * x[3] + 1, x[0] * total])


@pytest.mark.parametrize("has_jacobians", [True, False])
def test_scipy_method_passes_on_the_jacobians(has_jacobians):
    calls = []
    constraints = [
        NonlinearConstraint(np.prod, 25, np.inf),
        {"type": "eq", "fun": lambda x, total: x @ x - total, "args": (40,)},
        LinearConstraint(np.ones(4), 0, 20),
    ]
    if has_jacobians:
        constraints[0].jac = lambda x: calls.append("product") or x.prod() / x
        constraints[1]["jac"] = lambda x, total: calls.append("sphere") or 2 * x
    result = scipy.optimize.minimize(
        lambda x: calls.append("cost") or (compute_hs71_cost(x), compute_hs71_gradient(x)),
        [1, 5, 5, 1],
        jac=True,
        bounds=[(1, 5)] * 4,
        constraints=constraints,
        method=ts.scipy_method,
        options={"maxfev": 300},
    )
    assert result.success
    assert result.fun == pytest.approx(17.0140173, abs=1e-6)
    assert calls.count("cost") <= result.nfev
    assert ({"product", "sphere"} <= set(calls)) == has_jacobians


def test_autograd_differentiates_the_constraints():
    point_counts = []

    def compute_constraints(x):
        point_counts.append(len(x))
        return torch.stack([25 - x.prod(-1), x[:, 0] - 10], -1)

    result = ts.minimize(
        compute_hs71_cost,
        [(1, 5)] * 4,
        jac="autograd",
        constraints=compute_constraints,
        equalities=lambda x: x.square().sum(-1) - 40,
        max_evaluations=100,
    )
    assert result.fun == pytest.approx(17.0140173, abs=1e-6)
    assert sum(point_counts) <= 150  # no finite differences


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (rosenbrock, {"jac": "exact"}, "jac='exact' must be"),
        (rosenbrock, {"jac": lambda x: x[:, :5]}, r"gradient must have shape \[2, 6\].* not \[2, 5\]"),
        (rosenbrock, {"jac": lambda x: x.T}, r"gradient must have shape \[2, 6\].* not \[6, 2\]"),
        (lambda x: x.sum(-1), {"jac": True}, r"must return \(value, gradient\)"),
        (lambda x: x.detach().sum(-1), {"jac": "autograd"}, "autograd found no gradient"),
        (lambda x: np.sum(x, axis=1), {"jac": "autograd"}, "takes NumPy arrays"),
        (rosen, {"jac": "autograd", "numpy": True}, "numpy=True can't be set"),
        (rosenbrock, {"jac": "autograd", "noisy": True}, "noisy=True"),
        (rosenbrock, {"jac": "autograd", "actors": 2}, "actors=2"),
        (rosenbrock, {"jac": "autograd", "topology": "global"}, "uses no gradients"),
        (rosenbrock, {"jac": "autograd", "integers": list(range(6))}, "all variables are integers"),
        (
            rosenbrock,
            {"jac": "autograd", "constraints": NonlinearConstraint(sum, -math.inf, 1, jac=np.diag)},
            r"jac must have shape \[1, 6\]",
        ),
    ],
)
def test_unsupported_input_is_refused_by_name(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.minimize(f, BOUNDS, max_evaluations=100, **options)
