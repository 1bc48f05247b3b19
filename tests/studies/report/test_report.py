import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.studies import samples
from torchswarm.report import main
from torchswarm.studies.records import Results
from torchswarm.studies.report import write_report, write_sweep_report


def save_and_report(results, directory):
    results.save(directory)
    return write_report(directory)


def save_job(directory, seed, best):
    info = {"seed": seed, "overrides": ["+experiment=mine", f"seed={seed}"]}
    Results("compare", [samples.make_trials("sphere", "pso", best)], info=info).save(directory)


def test_scenario_report_is_complete_and_self_contained(tmp_path):
    results = samples.make_scenario_results(["sphere"], runs=3, iterations=20, particles=5)
    report = save_and_report(results, tmp_path)
    assert list(report.figures) == ["boxes", "curves", "topologies", "networks", "diversity", "training"]
    for path in report.figures.values():
        assert path.read_bytes().startswith(b"\x89PNG")
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    links = re.findall(r'(?:src|href)="(.{5})', report.html.read_text(encoding="utf-8"))
    assert {link for link in links if link[0] != "#"} == {"data:"}
    stored = pd.read_csv(tmp_path / "tables/results.csv", converters={"mean": float})
    assert stored["mean"].tolist() == [trials.best.mean() for trials in results.trials]
    assert len(pd.read_csv(tmp_path / "tables/updates.csv")) == 60


def test_pendulum_report_has_the_animation_and_the_replay_score(tmp_path):
    report = save_and_report(samples.make_pendulum_results(runs=3, steps=5), tmp_path)
    assert list(report.figures) == ["boxes", "curves", "episodes"]
    assert report.gif.read_bytes().startswith(b"GIF")
    assert report.tables["policies"]["replay"].tolist() == [0.8311]
    assert "data:image/gif" in report.html.read_text(encoding="utf-8")


def test_many_tasks_get_an_overview(tmp_path):
    report = save_and_report(
        samples.make_benchmark_results(17, ("pso", "snes"), runs=2, iterations=3), tmp_path
    )
    assert (list(report.figures), list(report.tables)) == (
        ["ranks", "curves"],
        ["overall", "results", "methods"],
    )


def test_a_run_with_no_finite_value_has_a_report(tmp_path):
    all_trials = [
        samples.make_trials("f", method, [np.nan, np.inf], iterations=1) for method in ("pso", "snes")
    ]
    table = save_and_report(Results("compare", all_trials), tmp_path).tables["results"]
    assert (table["not finite"].tolist(), table["mark"][1]) == ([2, 2], "pso ties")


def test_user_text_is_escaped_in_html_csv_and_file_names(tmp_path):
    name = r"=<b>$\oops$/../x"
    policy = replace(samples.make_best_policy(steps=4), task=name, method=name)
    info = {"name": name, "overrides": [name]}
    results = Results(
        "compare", [samples.make_trials(name, name, [1])], [], [policy] * 2, info, {name: [{name: name}]}
    )
    (tmp_path / "config.yaml").write_text(name)
    report = save_and_report(results, tmp_path)
    html = report.html.read_text(encoding="utf-8")
    assert "<b>" not in html
    assert "<pre>=&lt;b&gt;" in html
    assert (tmp_path / "tables/b_oops_x.csv").read_text().splitlines() == [f"'{name}"] * 2
    assert list(report.figures) == ["curves", "episodes_b_oops_x", "episodes_b_oops_x_2"]
    assert report.gif is None


def test_a_sweep_compares_its_finished_runs(tmp_path):
    save_job(tmp_path / "2", 0, [1, 3])
    save_job(tmp_path / "10", 1, [5, 7])
    (tmp_path / "3").mkdir()
    (tmp_path / "tables").mkdir()  # left by an earlier comparison
    tables = write_sweep_report(tmp_path).tables
    assert tables["results"][["method", "mean"]].to_numpy().tolist() == [["pso", 4]]
    assert tables["runs"]["folder"].tolist() == ["2", "10", "3"]
    assert tables["runs"]["status"][2] == "failed or unfinished"


def test_command_continues_after_an_invalid_directory(tmp_path, capsys):
    run = tmp_path / "run"
    save_job(run, 0, [1])
    assert main([str(tmp_path / "missing"), str(run)]) == 1
    stdout, stderr = capsys.readouterr()
    assert stdout.strip() == str(run / "report.html")
    assert "missing is not a directory" in stderr
    assert main([str(run), "--compare", str(run)]) == 1
    assert "would replace its report" in capsys.readouterr().err
    assert main([str(run), "--compare", str(tmp_path / "both")]) == 0
    assert pd.read_csv(tmp_path / "both/tables/results.csv")["method"].tolist() == ["run"]


def test_empty_sweep_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="no finished run"):
        write_sweep_report(tmp_path)


def test_matplotlib_and_wandb_are_imported_lazily(tmp_path):
    save_job(tmp_path, 0, [1])
    script = """
import sys
import torchswarm.dashboard, torchswarm.report
assert not {"matplotlib", "wandb"} & set(sys.modules)
import matplotlib
before = dict(dict.items(matplotlib.rcParams))
assert torchswarm.report.main(sys.argv[1:]) == 0
assert "matplotlib.pyplot" not in sys.modules and dict(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
