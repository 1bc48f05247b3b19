from pathlib import Path

import numpy as np
import pytest

from torchswarm.analysis import targets
from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report import league, plots
from torchswarm.studies.report.findings import describe_findings


def make_trials(task, method, error, evaluation_count=200, **fields):
    curve = np.array([[1e3, error]])
    fields = {"suite": "bbob", "is_error": True, "budget": 200, "x": np.zeros((1, 2))} | fields
    algorithm = "pso" if method.startswith("torchswarm") else method
    return Trials(
        task,
        method,
        curve[:, -1],
        np.array([evaluation_count]),
        curve,
        np.array([1, evaluation_count]),
        algorithm=algorithm,
        **fields,
    )


LEAGUE_TRIALS = [
    make_trials("a", "torchswarm", 0.0),
    make_trials("a", "torchswarm_half", 1.0, 100),
    make_trials("a", "jso", 1e-9),
    make_trials("b", "torchswarm", 100.0),
    make_trials("b", "torchswarm_half", 1e3, 100),
    make_trials("b", "jso", 10.0),
]


def test_an_error_reaches_the_targets_at_or_above_it():
    errors = np.array([0, 1e-8, 1.1e-8, 1, 100, 101, np.inf, np.nan])
    assert (51 * targets.compute_fraction_reached(errors)).round().tolist() == [51, 51, 50, 11, 1, 0, 0, 0]


def test_tables_match_manual_calculation():
    fractions, ranks, losses, task_losses = (
        table.frame for table in league.build_league_tables(LEAGUE_TRIALS)
    )
    assert fractions.iloc[0, 3:].tolist() == pytest.approx([52 / 102, 11 / 102, 57 / 102])
    assert ranks.iloc[0].to_dict() == {
        "suite": "bbob",
        "dim": 2,
        "evaluations": 200,
        "torchswarm": 1.75,
        "jso": 1.25,
    }
    assert losses[["method", "best peer"]].to_numpy().tolist() == [
        ["torchswarm", "jso"],
        ["torchswarm_half", "jso"],
    ]
    assert task_losses["task"].tolist() == ["b"]


def test_findings_do_not_count_a_tied_cell_as_a_win():
    tied_trials = [make_trials("a", method, 0.0) for method in ("torchswarm", "jso")]
    untied_trials = [
        make_trials("b", method, error, suite="sbox") for method, error in (("torchswarm", 1.0), ("jso", 0.0))
    ]
    assert describe_findings(Results("league", tied_trials))[0].startswith("No method")
    assert describe_findings(Results("league", tied_trials + untied_trials)) == [
        "jso reaches the most targets in 1 of 2 cells."
    ]


def test_errors_are_relative_to_best_value_if_optimum_is_unknown():
    all_trials = [
        make_trials("a", method, best, is_error=False) for method, best in (("torchswarm", -6), ("jso", -7))
    ]
    assert league.build_league_tables(all_trials)[0].frame.iloc[0, 3:].tolist() == pytest.approx([11 / 51, 1])


def test_the_ecdf_is_drawn_against_evaluations_per_dimension():
    (plot,) = plots.build_plots(Results("league", LEAGUE_TRIALS))
    last_points = [line.get_xydata()[-1].tolist() for line in plot.figure.axes[0].lines]
    assert np.allclose(last_points, [[100, 52 / 102], [50, 11 / 102], [100, 57 / 102]])


def test_table_is_built_from_stored_league_results():
    stored = Results.load(Path(__file__).parents[2] / "formats" / "run_v2")
    fractions = league.build_league_tables(stored.trials)[0].frame
    assert fractions.iloc[0].tolist() == ["bbob", 2, 100, pytest.approx(30 / 102), pytest.approx(33 / 102)]
