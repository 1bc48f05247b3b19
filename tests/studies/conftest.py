import logging
import sys

import pytest

from torchswarm.api import run_loop
from torchswarm.studies import launch
from torchswarm.studies.report import plots


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A function that runs the command line in this process, in an empty working directory.

    Figures are disabled because they are slow, and so is W&B unless `command_line` sets `wandb.mode`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "build_plots", lambda results: [])
    monkeypatch.setattr("torchswarm.analysis.animation.save_swing_up", lambda _, path: path.write_bytes(b""))
    # Hydra would compose each config one more time, only to read `hydra.mode`, which no test sets.
    monkeypatch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *args, **kwargs: None)
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra reconfigures the root logger
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_command(command_line, *extra_arguments, expected_status=0):
        """Return the newest directory under outputs/, or None. Only `command_line` is split at spaces."""
        arguments = [*command_line.split(), *extra_arguments]
        if "wandb.mode" not in command_line:
            arguments.insert(0, "wandb.mode=disabled")
        options = [argument for argument in arguments if argument.startswith("-")]
        overrides = [argument for argument in arguments if not argument.startswith("-")]
        assert launch.main([*options, *overrides]) == expected_status
        return max(tmp_path.glob("outputs/*"), default=None)

    yield run_command
    _unload_modules_in(tmp_path)


def _unload_modules_in(directory):
    """Remove the modules that a test wrote from `sys.modules`, so that other tests can reuse the names."""
    for name, module in list(sys.modules.items()):
        file_name = getattr(module, "__dict__", {}).get("__file__")
        if str(directory) in str(file_name):
            del sys.modules[name]


@pytest.fixture
def one_iteration_per_step(monkeypatch):
    """Make each step of a `TrialRunner` one iteration, so that a test can stop a run at any iteration."""
    monkeypatch.setattr(run_loop, "_CHUNK_SECONDS", 0)
