import json
import zipfile
from pathlib import Path

import pytest
import wandb
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.studies.helpers import (
    SIGINT_STATUS,
    SPHERE,
    raise_signal_at_step,
    read_best_values,
    read_run_info,
    read_wandb_records,
    write_file,
)
from torchswarm.studies.config.secrets import Secrets, find_secrets
from torchswarm.studies.trials.trial_runner import TrialRunner

TOKEN = "tok-93c1f07be2"
SERVICE_MODULE = """
import os
import torch
import torchswarm as ts

def compute_cost(x, token, header, copies, seed, fail=False):
    assert header == f"Bearer {token} for torchswarm" and copies == [[token]] and type(seed) is int
    if fail:
        raise PermissionError(f"token {token!r} was rejected")
    return (x**2).sum(-1)

def build_topology(token):
    assert token == os.environ["TOKEN"]
    return ts.Topology("star", lambda particles: torch.zeros(particles, 1, dtype=torch.int64))
"""
EXPERIMENT = """
name: run ${oc.env:TOKEN}
seed: ${oc.env:SEED}
swarm: {particles: 7, iterations: 10}
define:
  methods:
    star:
      topology: {token: "${oc.env:TOKEN}", _target_: service.build_topology}
  tasks:
    remote:
      bounds: [-1, 2]
      dim: 3
      function:
        _target_: service.compute_cost
        token: ${define.methods.star.topology.token}
        header: Bearer ${.token} for ${hydra:job.name}
        copies: ["${oc.decode:'[${oc.env:TOKEN}]'}"]
        seed: ${seed}
"""
COMMAND = "--config-dir=conf +experiment=service"


@pytest.fixture
def project(tmp_path, monkeypatch, one_iteration_per_step):
    """A project whose objective and topology read the environment variables TOKEN and SEED."""
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("SEED", "3")
    write_file(tmp_path / "service.py", SERVICE_MODULE)
    write_file(tmp_path / "conf/experiment/service.yaml", EXPERIMENT)


def assert_token_is_absent(directory, capsys):
    """Search the captured output and all files in `directory`, and return the output."""
    output = "".join(capsys.readouterr())
    assert TOKEN not in output
    for path in filter(Path.is_file, directory.rglob("*")):
        assert TOKEN.encode() not in path.read_bytes(), path
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                assert not any(TOKEN.encode() in archive.read(name) for name in archive.namelist()), path
    return output


@pytest.mark.parametrize("is_sweep", [False, True])
def test_token_is_in_no_output_and_is_resolved_on_resuming(train, project, monkeypatch, capsys, is_sweep):
    raise_signal_at_step(monkeypatch, TrialRunner, 4)
    options = "-m trials=1,2" if is_sweep else "wandb.mode=offline"
    directory = train(f"{COMMAND} {options}", expected_status=SIGINT_STATUS)
    assert_token_is_absent(directory, capsys)
    train(f"resume={directory}", "wandb.mode=disabled" if is_sweep else "wandb.mode=offline")
    wandb.teardown()
    assert_token_is_absent(directory, capsys)
    job_directory = directory / "1" if is_sweep else directory
    assert read_best_values(job_directory)[0] == read_best_values(train(COMMAND))[0]
    assert "Bearer ${.token} for torchswarm" in (job_directory / "config.yaml").read_text()
    if not is_sweep:
        wandb_config = read_wandb_records(directory)["run"][0]["config"]["update"]
        assert wandb_config["define"]["methods"]["star"]["topology"]["token"] == "${oc.env:TOKEN}"


@pytest.mark.parametrize(
    "override",
    [
        "+define.tasks.remote.function.fail=true",
        "-m +define.tasks.remote.function.fail=true",
        "trials=${oc.env:TOKEN}",
        "-m trials=${oc.env:TOKEN}",
        "swarm.walls=${oc.env:TOKEN}",
        "tasks=${oc.env:TOKEN}",
    ],
)
def test_error_messages_show_the_interpolation(train, project, tmp_path, capsys, override):
    train(f"{COMMAND} {override}", expected_status=1)
    assert "${oc.env:TOKEN}" in assert_token_is_absent(tmp_path, capsys)


def test_resuming_requires_the_same_variables(train, project, monkeypatch, capsys):
    raise_signal_at_step(monkeypatch, TrialRunner, 4)
    directory = train(COMMAND, expected_status=SIGINT_STATUS)
    monkeypatch.delenv("TOKEN")
    train(f"resume={directory}", expected_status=1)
    assert "Environment variable 'TOKEN' not found" in capsys.readouterr().err
    monkeypatch.setenv("TOKEN", "rotated-token")
    train(f"resume={directory}", expected_status=1)
    assert "the environment variable TOKEN changed" in capsys.readouterr().err
    train(f"resume={directory} accept_changes=true")
    assert read_run_info(directory)["changed files"] == ["the environment variable TOKEN"]


def test_escaped_interpolation_remains_literal_on_resuming(train, monkeypatch, one_iteration_per_step):
    write_file(Path("conf/experiment/escaped.yaml"), r"name: '\${price}'")
    raise_signal_at_step(monkeypatch, TrialRunner, 4)
    directory = train(f"--config-dir=conf +experiment=escaped {SPHERE}", expected_status=SIGINT_STATUS)
    train(f"resume={directory}")
    assert read_run_info(directory)["name"] == "${price}"


def test_only_keys_that_read_a_variable_remain_unresolved(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    values = {"a": {"b": "${oc.env:TOKEN}"}, "c": "${a}", "d": 1, "e": "${d}", "f": ["${oc.select:c.b}"]}
    config = OmegaConf.create(values)
    resolved = OmegaConf.to_container(config, resolve=True)
    assert find_secrets(config).restore_interpolations(resolved) == values | {"e": 1}


@given(st.text("abc\\\n'\"é(", min_size=8, max_size=100))
def test_quoted_and_truncated_values_are_redacted(value):
    secrets = Secrets()
    secrets.add_variables({"KEY": value}, value)
    for text in (value, repr(value), json.dumps(value), f"{value!r:.60}"):
        message = secrets.redact_text(f"key={text} is invalid")
        assert message.replace("'", "").replace('"', "") == "key=${oc.env:KEY} is invalid"


def test_short_values_and_the_output_directory_are_not_redacted_within_text():
    secrets = Secrets()
    secrets.add_variables({"SEED": "3", "HOME": "/home/ada"}, None)
    text = secrets.redact_text("line 31 of /home/ada/run/run.log: '3'", "/home/ada/run")
    assert text == "line 31 of /home/ada/run/run.log: '${oc.env:SEED}'"
