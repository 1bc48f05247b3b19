"""Runs every script in examples/. The scripts contain their own assertions."""

import runpy
from pathlib import Path

import pytest

EXAMPLE_PATHS = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.name)
def test_example_succeeds(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if path.stem == "stable_baselines":
        pytest.importorskip("stable_baselines3")
    namespace = runpy.run_path(str(path))
    assert namespace["result"].success
