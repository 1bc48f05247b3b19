"""`ts.scipy_method` as the method of `scipy.optimize.minimize` and `basinhopping`."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import torchswarm as ts

BOUNDS = [(-5, 5)] * 2


def compute_distance(x, centre=1.0):
    assert type(x) is np.ndarray
    assert x.shape == (2,)
    return ((x - centre) ** 2).sum()


def run_minimize(fun=compute_distance, x0=(3, 3), options=None, **keywords):
    options = {"maxfev": 500} if options is None else options
    return optimize.minimize(fun, x0, method=ts.scipy_method, options=options, **keywords)


def test_unbounded_search_with_args_returns_numpy_values():
    result = run_minimize(args=(40.0,), options={})
    assert type(result) is optimize.OptimizeResult
    assert type(result.x) is np.ndarray
    assert type(result.fun) is np.float64
    assert (result.success, result.status) == (True, 0)
    assert result.message.startswith("Converged")
    assert result.x == pytest.approx([40, 40])


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([(2, None), (None, 0)], [2, 0]),
        (optimize.Bounds(2, 4), [2, 2]),
        ([(2, 4)], [2, 2]),
        (([2, 3], [4, 5]), [2, 4]),  # ts.minimize rejects this form as ambiguous
    ],
)
def test_bounds_have_scipy_meaning(bounds, expected):
    assert run_minimize(bounds=bounds).x == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({"type": "ineq", "fun": lambda x, total: x.sum() - total, "args": (4,)}, [2, 2]),
        ({"type": "ineq", "fun": lambda x: x.sum()}, [1, 1]),
        ({"type": "EQ", "fun": lambda x: x.sum()}, [0, 0]),
        ([{"type": "ineq", "fun": lambda x: x - [2, 3]}], [2, 3]),
        (optimize.LinearConstraint([1, 1], 4, 4), [2, 2]),
        ((optimize.NonlinearConstraint(np.sum, -np.inf, 0),), [0, 0]),
    ],
)
def test_constraints_have_scipy_meaning(constraints, expected):
    result = run_minimize(bounds=BOUNDS, constraints=constraints)
    assert result.success
    assert result.x == pytest.approx(expected, abs=1e-3)


def test_infeasible_problem_fails():
    result = run_minimize(bounds=BOUNDS, constraints={"type": "ineq", "fun": lambda x: x[0] - 6})
    assert (result.success, result.status) == (False, 1)
    assert result.violation == pytest.approx(1)


@given(
    x0=st.tuples(st.floats(-10, 10), st.floats(-10, 10)),
    low=st.floats(-5, 5),
    width=st.floats(0.1, 5),
    maxfev=st.integers(50, 100),
)
def test_result_respects_bounds_and_budget_and_is_no_worse_than_x0(x0, low, width, maxfev):
    points = []

    def record_distance(x):
        points.append(x.copy())
        return compute_distance(x)

    high = low + width
    result = run_minimize(record_distance, x0, {"maxfev": maxfev}, bounds=[(low, high)] * 2)
    assert result.nfev == len(points) == maxfev
    assert low <= np.min(points) <= np.max(points) <= high
    assert result.fun == compute_distance(result.x)
    assert result.fun <= compute_distance(np.clip(x0, low, high))


def test_point_callback_gets_copies_and_its_return_value_is_ignored():
    points = []

    def overwrite_point(xk):
        points.append(xk.copy())
        xk[:] = np.nan
        return True

    result = run_minimize(callback=overwrite_point)
    assert len(points) == result.nit > 1
    assert points[-1].tolist() == result.x.tolist() == run_minimize().x.tolist()


def test_result_callback_stops_the_search_as_in_scipy():
    def stop_search(intermediate_result):
        assert intermediate_result.fun == compute_distance(intermediate_result.x)
        raise StopIteration

    result = run_minimize(callback=stop_search)
    expected = optimize.minimize(compute_distance, [3, 3], method="Nelder-Mead", callback=stop_search)
    assert result.nit == 1
    for name in ("success", "status", "message"):
        assert result[name] == expected[name]


def test_tol_stops_early_but_not_at_x0():
    result = run_minimize(optimize.rosen, np.zeros(10), {}, tol=1e-6)
    assert result.message.startswith("Converged")
    assert result.fun < 1e-6


@pytest.mark.parametrize(
    ("options", "expected_nit", "expected_nfev"),
    [
        ({"maxiter": 3.0, "maxfev": np.inf}, 3, 120),
        ({"maxiter": 3, "maxfev": 20}, 1, 20),
        ({"iterations": 3, "particles": 5, "maxiter": None}, 3, 15),
    ],
)
def test_budget_options(options, expected_nit, expected_nfev):
    result = run_minimize(options=options)
    assert (result.nit, result.nfev) == (expected_nit, expected_nfev)


@pytest.mark.parametrize(("maximize", "select_best"), [(False, min), (True, max)])
def test_several_runs_give_the_best_run(maximize, select_best):
    options = {"runs": 3, "iterations": 2, "maximize": maximize, "history": True}
    result = run_minimize(bounds=BOUNDS, options=options)
    expected = ts.minimize(compute_distance, BOUNDS, x0=[3, 3], vectorized=False, numpy=True, **options)
    assert result.fun == compute_distance(result.x) == select_best(expected.fun.tolist())
    assert result.nfev == 240
    assert type(result.history.best) is np.ndarray


def test_disp_prints_a_summary(capsys):
    run_minimize(options={"maxfev": 50, "disp": True})
    assert "Function evaluations: 50" in capsys.readouterr().out


@pytest.mark.parametrize("keywords", [{"hess": np.diag}, {"hessp": np.dot}, {"options": {"colour": 1}}])
def test_unused_arguments_warn_as_in_scipy(keywords):
    with pytest.warns(Warning, match="does not use|Unknown solver") as expected_warnings:
        optimize.minimize(compute_distance, [3, 3], method="Powell", **keywords)
    with pytest.warns(expected_warnings[0].category) as actual_warnings:
        assert run_minimize(**keywords).success
    assert str(actual_warnings[0].message) == str(expected_warnings[0].message).replace(
        "Powell", "torchswarm"
    )
    assert actual_warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"constraints": np.sum}, TypeError, "must be a dict"),
        ({"constraints": {"type": "le", "fun": np.sum}}, ValueError, "'eq' or 'ineq'"),
        ({"constraints": {"type": "eq"}}, ValueError, "must be callable"),
        ({"bounds": [(0, 1)] * 3}, ValueError, "x0 has 2 variables"),
        ({"bounds": [(1, 0)] * 2}, ValueError, "low above high"),
        ({"options": {"maxiter": 2, "iterations": 3}}, ValueError, "iterations twice"),
        ({"options": {"data": np.ones((2, 1))}}, ValueError, "args="),
    ],
)
def test_invalid_arguments_are_rejected(keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        run_minimize(**keywords)


def test_basinhopping_may_step_outside_bounds_and_off_integers():
    options = {"maxfev": 700, "integers": [0]}
    minimizer_kwargs = {"method": ts.scipy_method, "args": (7.0,), "bounds": BOUNDS, "options": options}
    result = optimize.basinhopping(
        compute_distance, [0, 0], niter=3, minimizer_kwargs=minimizer_kwargs, seed=0
    )
    assert (result.minimization_failures, result.nfev) == (0, 2800)
    assert result.x == pytest.approx([5, 5])


def test_importing_torchswarm_does_not_import_scipy_optimize():
    script = "import sys, torchswarm; assert 'scipy.optimize' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
