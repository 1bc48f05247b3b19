"""Helpers for the tests of the command line."""

import csv
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict

# The arguments of two small experiments.
SPHERE = "tasks=sphere task.dim=3 swarm.particles=7 swarm.iterations=25 methods=local"
SCENARIO = (
    "+experiment=scenario1 trials=4 task.dim=3 swarm.particles=5 swarm.iterations=24 "
    "ppo.updates=3 ppo.swarms=8 ppo.every=4"
)

SIGINT_STATUS = 128 + signal.SIGINT
SIGTERM_STATUS = 128 + signal.SIGTERM


def read_rows(run_directory, **column_values):
    """Return the rows of results.csv that have `column_values`, as dicts of strings."""
    with open(run_directory / "results.csv", newline="") as file:
        return [row for row in csv.DictReader(file) if column_values.items() <= row.items()]


def read_best_values(run_directory, **column_values):
    return [float(row["best"]) for row in read_rows(run_directory, **column_values)]


def read_run_info(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def read_all_files(directory):
    """Return the bytes of each file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_wandb_records(run_directory):
    """Return the records of the latest offline W&B run, as a list for each record type."""
    from wandb.util import get_core_path

    path = max(run_directory.glob("wandb/offline-run-*/*.wandb"))
    # `wandb leet inspect` runs the same command, after a second or more of imports.
    command = [
        get_core_path(),
        "leet",
        "inspect",
        "--no-observability",
        "--json",
        "--run-file",
        path,
        run_directory / "wandb",
    ]
    records = defaultdict(list)
    for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines():
        record = json.loads(line)
        records[record["type"]].append(record[record["type"]])
    return records


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def run_in_subprocess(command_line, cwd, **environment):
    """Run `python -m torchswarm.train` with extra `environment` variables, and capture the output."""
    command = [sys.executable, "-m", "torchswarm.train", *command_line.split()]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


def raise_signal_at_step(monkeypatch, task_class, step_number, signal_number=signal.SIGINT):
    """Raise a signal at the start of call `step_number` to `task_class.step`, counted from 1.

    Returns a list to which each step appends the name of its task.
    """
    original_step = task_class.step
    steps = []

    def count_step(task):
        steps.append(task.name)
        if len(steps) == step_number:
            signal.raise_signal(signal_number)
        original_step(task)

    monkeypatch.setattr(task_class, "step", count_step)
    return steps
