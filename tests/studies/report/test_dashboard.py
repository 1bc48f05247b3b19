import re
import socket
import sys
from types import SimpleNamespace

import pytest
import wandb

from torchswarm.dashboard import build_workspace, main

workspaces = pytest.importorskip("wandb_workspaces.workspaces")


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the dashboard opened a connection"))
    monkeypatch.setattr(wandb, "login", lambda **_: False)
    monkeypatch.delenv("WANDB_ENTITY", raising=False)


@pytest.mark.parametrize(
    ("key", "axes"),
    [
        ("curve/sphere/ppo", {"evaluations", "steps"}),
        ("ppo/clip_fraction/rastrigin", {"update"}),
        ("steps_per_second/hopper/pso", {"progress"}),
    ],
)
def test_logged_series_have_a_panel_on_their_own_axis(key, axes):
    panels = [panel for section in build_workspace("team", "swarms").sections for panel in section.panels]
    lines = [panel for panel in panels if getattr(panel, "metric_regex", None)]
    assert {panel.x for panel in lines if re.search(panel.metric_regex, key)} == axes


def test_layout_serializes_to_the_server_format():
    spec = build_workspace("team", "swarms")._to_model().spec.model_dump_json(by_alias=True)
    for expected in ("^curve/", "tables/results", "figures/swing_up", "figures/networks", "^ppo/kl/"):
        assert expected in spec


def test_saving_uses_the_default_entity(monkeypatch, capsys):
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(default_entity="me"))
    monkeypatch.setattr(
        workspaces.Workspace, "save", lambda self: SimpleNamespace(url=f"{self.entity}/{self.project}")
    )
    assert main(["--project", "swarms"]) == 0
    assert capsys.readouterr().out == "me/swarms\n"


def test_missing_default_entity_error_names_the_option(monkeypatch, capsys):
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(default_entity=None))
    monkeypatch.setattr(workspaces.Workspace, "save", lambda self: pytest.fail("the workspace was saved"))
    assert main([]) == 1
    assert "pass --entity" in capsys.readouterr().err


def test_without_a_login_only_a_dry_run_works(capsys):
    assert main(["--dry-run"]) == 0
    assert "PPO training: 8 panel(s)" in capsys.readouterr().out
    assert main([]) == 1
    assert "wandb login" in capsys.readouterr().err


def test_missing_library_error_names_the_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb_workspaces.reports.v2", None)
    assert main(["--dry-run"]) == 1
    assert "pip install wandb-workspaces" in capsys.readouterr().err
