"""The top of a report: its findings, its command, and its links."""

import base64
import csv
import html
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from tests.studies import samples
from tests.studies.helpers import SPHERE, read_rows, write_file
from tests.studies.samples import make_trials
from torchswarm.analysis.figures import curves
from torchswarm.studies.records import Results
from torchswarm.studies.report import write_report
from torchswarm.studies.report.findings import describe_findings

VALUES = np.arange(1.0, 13)
CUSTOM_EXPERIMENT = """
study: scenario
trials: 3
tasks: [mine]
methods: [random, ppo]
agents: {mine: [mine]}
ppo:
  {updates: 2, swarms: 6, every: 4, actions: [global, {_target_: mine.star}], reward: {_target_: mine.reward},
   features: [spread, {_target_: mine.idle}]}
swarm: {particles: 5, iterations: 13}
define:
  tasks:
    mine: {function: {_target_: mine.cost}, bounds: [-5, 5], dim: 3}
"""
CUSTOM_MODULE = """
import torch, torchswarm as ts
star = ts.Topology("star", lambda n: torch.zeros(n, 1, dtype=torch.int64))
def cost(x): return (x**2).sum(-1) - 50
def idle(state): return state.idle
def reward(before, after): return before - after
"""


def read_page(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def read_command(directory):
    words = shlex.split(
        html.unescape(re.search(r'<pre id="command".*?>(.*?)</pre>', read_page(directory))[1])
    )
    assert words[:3] == ["python", "-m", "torchswarm.train"]
    return words[3:]


def describe_comparison(**values):
    return " ".join(
        describe_findings(Results("compare", [make_trials("f", name, best) for name, best in values.items()]))
    )


def test_findings_state_winner_margin_and_significance():
    assert describe_comparison(local=2 * VALUES, ppo=VALUES) == (
        "ppo is best, with a median of 6.5, against 13 for local. ppo beats local at 99.9% (p = 0.00049)."
    )
    assert "12 trials can't tell ppo from local" in describe_comparison(local=VALUES[::-1] + 0.1, ppo=VALUES)
    assert "With 3 trials each" in describe_comparison(local=VALUES[:3] + 1, ppo=VALUES[:3])


def test_reported_command_reproduces_a_run_with_a_custom_agent(train):
    write_file(Path("mine.py"), CUSTOM_MODULE)
    write_file(Path("my conf/experiment/own.yaml"), CUSTOM_EXPERIMENT)
    first = train("+experiment=own seed=3", "--config-dir=my conf")
    repeated = train("wandb.mode=disabled", *read_command(first))
    assert first != repeated
    assert read_rows(first) == read_rows(repeated)
    assert "In new runs on mine, its training function, the agent “mine”" in read_page(first)
    assert Results.load(first).trials[0].topology_names == ("global", "star")


def test_sweep_page_names_the_best_setting_and_has_bidirectional_links(train):
    directory = train(f"-m {SPHERE.replace('iterations=25', 'iterations=5,40')}")
    text = html.unescape(read_page(directory))
    assert "swarm.iterations=40 is best" in text
    assert "swarm.iterations=40 had 280 evaluations and swarm.iterations=5 35" in text
    assert "swarm.iterations=5,40" in read_command(directory)
    jobs = [directory / html.unescape(link) for link in re.findall(r'href="(\./[^"]*)"', text)]
    assert len(jobs) == 2
    for job in (Path(unquote(str(job))) for job in jobs):
        (back_link,) = re.findall(r'href="(\./[^"]*)"', job.read_text(encoding="utf-8"))
        assert (job.parent / back_link).samefile(directory / "report.html")


def test_tables_and_figures_can_be_downloaded_and_have_no_type_3_font(tmp_path):
    samples.make_scenario_results().save(tmp_path)
    report = write_report(tmp_path)
    files = dict(re.findall(r'download="([^"]*)" href="data:[^,]*,([^"]*)"', read_page(tmp_path)))
    assert len(files) == len(report.tables) + len(report.figures)
    assert base64.b64decode(files["results.csv"]) == (tmp_path / "tables/results.csv").read_bytes()
    assert b"/Type3" not in base64.b64decode(files["curves.pdf"])
    assert (
        read_page(tmp_path).index('id="findings"')
        < read_page(tmp_path).index("<table")
        < read_page(tmp_path).index("<nav")
    )


def test_axis_limits_exclude_a_steep_start():
    values = np.append(10.0 ** np.linspace(60, 3, 8), np.linspace(900, 300, 92))[None]
    figure = curves.plot_median_curves(
        {"f": {"a": curves.TrialCurves(np.arange(100), values)}}, {"a": "k"}, {}
    )
    lower_limit, upper_limit = figure.axes[0].get_ylim()
    assert lower_limit < 300 < 900 < upper_limit < 1e4


def test_findings_use_the_same_test_as_the_tables():
    pair = [
        make_trials("f", name, best[:8], maximize=True) for name, best in (("a", VALUES), ("b", 2 * VALUES))
    ]
    assert "b beats a at 95%" in describe_findings(Results("pendulum", pair))[-1]
    assert "a beats b at 99.9%" in describe_comparison(a=VALUES[:10], b=np.arange(20.0, 50))


def test_a_sweep_over_tasks_compares_its_methods_on_each(train):
    directory = train("-m tasks=sphere,ackley methods=local,global task.dim=2 swarm.iterations=3")
    assert {
        (row["task"], row["method"])
        for row in csv.DictReader((directory / "tables/results.csv").read_text().splitlines())
    } == {(task, f"methods={method}") for task in ("sphere", "ackley") for method in ("local", "global")}
