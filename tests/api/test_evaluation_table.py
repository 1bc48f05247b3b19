"""`History.to_dataframe`."""

import math

import numpy as np
import pytest
from scipy.optimize import NonlinearConstraint

import torchswarm as ts

BOUNDS = [(-1, 2)] * 2
SMALL_SEARCH = {"particles": 5, "iterations": 6, "topology": "local", "record_positions": True}


def test_rows_are_the_calls_in_the_users_variables():
    calls = []

    def compute_cost(point):
        calls.append(point | {"value_": math.nan})
        calls[-1]["value_"] = point["value"] / (point["depth"] - 1)
        return calls[-1]["value_"]

    variables = {"value": ts.Real(0.1, 1, log=True), "depth": ts.Integer(1, 3), "name": ts.Choice(["a", "b"])}
    options = SMALL_SEARCH | {"vectorized": False, "on_error": "skip"}
    result = ts.minimize(compute_cost, variables, **options)
    table = result.history.to_dataframe()
    assert list(table) == ["run", "iteration", "value", "depth", "name", "value_", "violation", "failed"]
    np.testing.assert_equal(table[list(calls[0])].to_dict("records"), calls)
    assert table["depth"].dtype == np.int64
    assert table["failed"].sum() == result.failed_evaluations > 0


@pytest.mark.parametrize(
    "options",
    [
        SMALL_SEARCH | {"runs": 4, "first_run": 3, "patience": 1},
        SMALL_SEARCH | {"noisy": True, "iterations": 30},
        {"max_evaluations": 23, "x0": [0.5, 0.5], "y0": 1e3, "record_positions": True},
    ],
)
def test_each_run_has_a_row_for_each_evaluation(options):
    result = ts.minimize(lambda x: x[:, 0] * x[:, 1], BOUNDS, **options)
    table = result.history.to_dataframe()
    assert table.groupby("run").size().tolist() == result.evaluations.tolist()
    assert table["run"].min() == options.get("first_run", 0)
    assert (table["value"] == table["x0"] * table["x1"]).all()


def test_point_that_keep_feasible_excludes_has_no_value():
    constraint = NonlinearConstraint(lambda point: point[0], -np.inf, 0.5, keep_feasible=True)
    result = ts.minimize(lambda x: x[:, 1], BOUNDS, constraints=constraint, **SMALL_SEARCH)
    table = result.history.to_dataframe()
    assert (table["violation"] == (table["x0"] - 0.5).clip(lower=0)).all()
    assert (table["value"].isna() == (table["x0"] > 0.5)).all()
    assert not table["failed"].any()


def test_table_survives_save_and_load(tmp_path):
    objective = ts.functions.sphere
    swarm = ts.Swarm(BOUNDS, **SMALL_SEARCH)
    swarm.run(objective, 2)
    swarm.save(tmp_path / "swarm.pt")
    table = ts.Swarm.load(tmp_path / "swarm.pt").run(objective).history.to_dataframe()
    assert table.equals(swarm.run(objective).history.to_dataframe())
    np.testing.assert_allclose(table["value"], table["x0"] ** 2 + table["x1"] ** 2)


def test_missing_record_is_named():
    with pytest.raises(ValueError, match="record_positions=True"):
        ts.minimize(lambda x: x[:, 0], BOUNDS, iterations=2, history=True).history.to_dataframe()
