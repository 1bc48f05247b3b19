"""Fixtures that isolate the tests from the side effects of the peer libraries."""

import sys

import pytest


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path_factory, monkeypatch):
    """Run the test in a temporary directory, and check that nothing creates files in it."""
    working_directory = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(working_directory)
    yield
    assert not list(working_directory.iterdir())


@pytest.fixture(autouse=True)
def _reset_absl_log_stream():
    """Detach absl's log handler from pytest's capture stream, which Hydra's logging setup would close."""
    yield
    absl_logging = sys.modules.get("absl.logging")
    if absl_logging is not None:
        absl_logging.get_absl_handler().python_handler.stream = sys.__stderr__
