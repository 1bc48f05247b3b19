"""Bounds that are declared with `Real`, `Integer` and `Choice`."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts

VARIABLES = {
    "rate": ts.Real(1e-6, 1, log=True),
    "depth": ts.Integer(1, 8),
    "kind": ts.Choice(["relu", "tanh"]),
}
OPTIMUM = {"rate": pytest.approx(1e-3, rel=0.05), "depth": 5, "kind": "tanh"}
GLOBAL_SWARM = {"topology": "global", "particles": 12, "iterations": 60}


def compute_loss(point):
    assert [type(value) for value in point.values()] == [float, int, str]
    return (math.log10(point["rate"]) + 3) ** 2 + (point["depth"] - 5) ** 2 + (point["kind"] == "relu")


def compute_numeric_losses(columns):
    return (columns["rate"].log10() + 3) ** 2 + (columns["depth"] - 5) ** 2


def compute_losses(columns):
    return compute_numeric_losses(columns) + torch.as_tensor(columns["kind"] == "relu")


def test_function_of_a_dict_is_optimized_in_few_evaluations():
    result = ts.minimize(compute_loss, VARIABLES, vectorized=False, max_evaluations=60)
    assert result.x == OPTIMUM
    assert result.fun == compute_loss(result.x)
    assert result.nfev == 60


def test_vectorized_function_gets_a_column_for_each_name():
    result = ts.minimize(compute_losses, VARIABLES, runs=3, **GLOBAL_SWARM)
    assert result.x == [OPTIMUM] * 3
    assert result.fun.tolist() == pytest.approx([compute_loss(point) for point in result.x])


def test_numpy_function_gets_integer_and_object_arrays():
    def compute_numpy_losses(columns):
        assert columns["depth"].dtype == np.int64
        assert columns["kind"].dtype == object
        rate_loss = (np.log10(columns["rate"]) + 3) ** 2
        return rate_loss + (columns["depth"] - 5) ** 2 + (columns["kind"] == "relu")

    assert ts.minimize(compute_numpy_losses, VARIABLES, numpy=True, **GLOBAL_SWARM).x == OPTIMUM


def test_scalar_function_that_gets_a_batch_raises_with_a_hint():
    with pytest.raises(ValueError, match="ambiguous") as error_info:
        ts.minimize(lambda point: point["rate"] + (1 if point["kind"] == "relu" else 0), VARIABLES)
    assert "vectorized=False" in error_info.value.__notes__[0]


def test_list_with_a_choice_gives_lists():
    def compute_list_loss(values):
        return compute_loss(dict(zip(VARIABLES, values, strict=True)))

    result = ts.minimize(compute_list_loss, list(VARIABLES.values()), vectorized=False, **GLOBAL_SWARM)
    assert result.x == list(OPTIMUM.values())


def test_list_without_a_choice_gives_vectors():
    variables = [ts.Real(1e-3, 10, log=True), ts.Integer(2, 8), (1, 2)]
    assert ts.minimize(ts.functions.sphere, variables, **GLOBAL_SWARM).x.tolist() == [1e-3, 2, 1]


def test_fused_function_of_a_dict_runs_in_the_kernel(caplog, monkeypatch):
    variables = {name: VARIABLES[name] for name in ("rate", "depth")}
    expected = ts.minimize(compute_numeric_losses, variables, **GLOBAL_SWARM)
    monkeypatch.setattr("torchswarm.problem.evaluator.ProblemEvaluator.evaluate", None)
    result = ts.minimize(ts.fuse(compute_numeric_losses), variables, **GLOBAL_SWARM)
    assert result.x == pytest.approx(expected.x)
    assert not caplog.text


@given(st.floats(-200, 200), st.floats(0, 60), st.sampled_from(["float32", "float64"]), st.integers(0, 99))
def test_points_stay_within_their_declared_ranges(low_exponent, range_exponent, dtype, seed):
    if dtype == "float32":
        low_exponent /= 12
    low = 10.0**low_exponent
    high = low * 10 ** (0.1 + range_exponent / 6)
    variables = [
        ts.Real(low, high, log=True),
        ts.Integer(1, 1000, log=True),
        ts.Integer(-2, 2),
        ts.Choice([None, 1.5]),
    ]
    swarm = ts.Swarm(variables, topology="global", particles=9, dtype=dtype, seed=seed, walls="clip")
    sign = (-1) ** seed  # drives the real variable to either bound
    for _ in range(6):
        points = swarm.ask()
        for real, log_integer, integer, choice in points:
            assert low <= real <= high
            assert log_integer in range(1, 1001)
            assert integer in range(-2, 3)
            assert choice in (None, 1.5)
        swarm.tell([sign * math.log(point[0]) - point[1] for point in points])


def test_logarithmic_variable_is_sampled_log_uniformly():
    points = ts.Swarm([ts.Real(1e-8, 1, log=True)], particles=2000, topology="global").ask()
    frequencies = points.log10().histc(bins=4, min=-8, max=0) / len(points)
    assert frequencies.tolist() == pytest.approx([0.25] * 4, abs=0.04)


def test_order_of_choices_does_not_affect_the_difficulty():
    """If the search used the declared order, the unimodal order would be much easier."""

    def compute_mean_result(costs):
        options = {"runs": 600, "particles": 4, "iterations": 8, "topology": "global"}
        result = ts.minimize(lambda point: point["cost"], {"cost": ts.Choice(costs)}, **options)
        return result.fun.mean().item()

    unimodal_costs = [abs(index - 20.25) for index in range(40)]
    shuffled_costs = np.random.default_rng(0).permutation(unimodal_costs)
    assert compute_mean_result(unimodal_costs) == pytest.approx(compute_mean_result(shuffled_costs), rel=0.2)


def test_run_is_independent_of_its_batch():
    options = {"vectorized": False, "max_evaluations": 24}
    batch_result = ts.minimize(compute_loss, VARIABLES, runs=3, **options)
    single_result = ts.minimize(compute_loss, VARIABLES, first_run=2, **options)
    assert batch_result.x[2] == single_result.x


def test_x0_has_the_same_form_as_a_result():
    x0 = [{"rate": 1e-3, "depth": 5, "kind": "tanh"}, {"kind": "relu", "rate": 1, "depth": 8}]
    second_run_points = ts.Swarm(VARIABLES, x0=x0, runs=2).ask()[1]
    assert second_run_points[:2] == [pytest.approx(point) for point in x0]
    assert ts.Swarm(list(VARIABLES.values()), x0=[1.0, 2, "relu"]).ask()[0] == [1, 2, "relu"]


def test_ask_and_tell_resumes_exactly(tmp_path):
    swarm = ts.Swarm(VARIABLES, max_evaluations=42)
    while not swarm.done:
        swarm.ask()
        swarm.save(tmp_path / "swarm.pt")
        swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        swarm.tell([compute_loss(point) for point in swarm.ask()])
    assert swarm.result.x == ts.minimize(compute_loss, VARIABLES, vectorized=False, max_evaluations=42).x


def test_loading_choices_of_objects_requires_the_same_bounds(tmp_path):
    path = tmp_path / "swarm.pt"
    variables = {"function": ts.Choice([math.sin, math.exp]), "x": ts.Real(0, 6)}
    swarm = ts.Swarm(variables, **GLOBAL_SWARM)
    swarm.run(lambda point: point["function"](point["x"]), 5, vectorized=False)
    swarm.save(path)
    with pytest.raises(ValueError, match="pass the same `bounds`"):
        ts.Swarm.load(path)
    with pytest.raises(ValueError, match="differs from the stored bounds"):
        ts.Swarm.load(path, bounds=variables | {"x": ts.Real(0, 7)})
    assert ts.Swarm.load(path, bounds=variables).ask() == copy.deepcopy(swarm).ask() == swarm.ask()


def test_constraints_get_the_same_dicts_as_the_objective():
    result = ts.minimize(
        compute_loss,
        VARIABLES,
        constraints=lambda point: point["depth"] - 3,
        vectorized=False,
        **GLOBAL_SWARM,
    )
    assert result.x == OPTIMUM | {"depth": 3}


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ts.Real(0, 1, log=True), "low above 0"),
        (lambda: ts.Real(2, 1), "low must not be above high"),
        (lambda: ts.Real("low", 1), "low='low'"),
        (lambda: ts.Choice([]), "at least one"),
        (lambda: ts.Choice("abc"), "list of values"),
        (lambda: ts.Choice({"a", "b"}), "list of values"),
        (lambda: ts.Swarm({}), "one or more variables"),
        (lambda: ts.Swarm(ts.Real(0, 1)), "list or a dict"),
        (lambda: ts.Swarm({"a": ts.Integer(0.2, 0.8)}), r"bounds\['a'\].*no integer"),
        (lambda: ts.Swarm({"a": ["x", "y"]}), r"bounds\['a'\].*Choice"),
        (lambda: ts.Swarm(VARIABLES, integers=[0]), "use Integer"),
        (lambda: ts.Swarm(VARIABLES, x0={"rate": 1}), "x0 names"),
        (lambda: ts.Swarm(VARIABLES, x0={"rate": 1, "depth": 1, "kind": "gelu"}), r"x0\['kind'\].*gelu"),
        (lambda: ts.Swarm(VARIABLES, x0={"rate": 2, "depth": 1, "kind": "relu"}), r"x0\['rate'\].*outside"),
        (lambda: ts.minimize(ts.functions.sphere, VARIABLES), "plain vectors"),
    ],
)
def test_invalid_declaration_raises_a_descriptive_error(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()
