"""A comparison treats runs that differ only in their seed as one setting."""

import numpy as np
import pytest

from tests.studies import samples
from torchswarm.studies.records import Results
from torchswarm.studies.report import plots, write_sweep_report
from torchswarm.studies.report.pooling import pool_runs


@pytest.fixture(autouse=True)
def disable_plots(monkeypatch):
    monkeypatch.setattr(plots, "build_plots", lambda results: [])


def save_run(directory, seed, overrides, scores):
    trials = [samples.make_trials("cart", method, [score], maximize=True) for method, score in scores.items()]
    Results("compare", trials, info={"seed": seed, "overrides": overrides}).save(directory)


def test_sweep_over_setting_and_seed_ranks_the_settings(tmp_path):
    for hidden, scores in {2: [500, 100, 120], 8: [490, 495, 492]}.items():
        for seed, score in enumerate(scores):
            overrides = [f"task.hidden={hidden}", f"seed={seed}"]
            save_run(tmp_path / f"{hidden}{seed}", seed, overrides, {"pso": score})
    report = write_sweep_report(tmp_path)
    rows = report.tables["results"][["method", "trials", "median"]].to_numpy().tolist()
    assert rows == [["task.hidden=2", 3, 120], ["task.hidden=8", 3, 492]]
    assert report.tables["runs"]["run"][0] == "task.hidden=2 seed=0"
    page = report.html.read_text(encoding="utf-8")
    assert "task.hidden=8 is best, with a median of 492, against 120 for task.hidden=2" in page
    assert "pools the trials of 3 seeds" in page


def test_sweep_over_seed_alone_compares_the_methods(tmp_path):
    save_run(tmp_path / "0", 0, [], {"pso": 1, "snes": 5})
    save_run(tmp_path / "1", 1, ["seed=1"], {"pso": 3, "snes": 7})
    table = write_sweep_report(tmp_path).tables["results"]
    assert table[["task", "method", "mean"]].to_numpy().tolist() == [["cart", "pso", 2], ["cart", "snes", 6]]


def test_runs_with_the_same_seed_are_not_pooled(tmp_path):
    save_run(tmp_path / "after", 0, ["seed=0"], {"pso": 2})
    save_run(tmp_path / "before", 0, [], {"pso": 1})
    table = write_sweep_report(tmp_path).tables["results"]
    assert table[["method", "trials"]].to_numpy().tolist() == [["after", 1], ["before", 1]]


def test_pooled_trials_are_ordered_by_seed_and_resampled_to_the_longest_curve():
    long_trials = samples.make_trials(
        "f", "pso", [1], start=16, iterations=3, particles=10, score=np.array([7.0])
    )
    short_trials = samples.make_trials(
        "f", "pso", [2], start=8, iterations=2, particles=12, score=np.array([9.0])
    )
    long_run = Results("compare", [long_trials], info={"seed": 5})
    short_run = Results("compare", [short_trials], info={"seed": 4})
    (pooled,) = pool_runs([long_run, short_run])
    assert pooled.score.tolist() == [9, 7]
    assert pooled.curve_evaluations.tolist() == [10, 20, 30]
    assert pooled.curve.tolist() == [[8, 8, 2], long_trials.curve[0].tolist()]
