import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.studies.helpers import SIGINT_STATUS, SPHERE, raise_signal_at_step, read_all_files, write_file
from torchswarm.controllers import learned
from torchswarm.studies.records import Results
from torchswarm.studies.store.source_checksums import SourceTracker
from torchswarm.studies.trials.trial_runner import TrialRunner

pytestmark = pytest.mark.usefixtures("one_iteration_per_step")

PROJECT_FILES = {
    "project/__init__.py": "",
    "project/cost.py": """
import importlib
from . import scale

def compute_cost(x):
    if len(x) < 0:
        import never_imported
    return scale.FACTOR * importlib.import_module("dynamically_imported").square(x).sum(-1)
""",
    "project/scale.py": "FACTOR = 2",
    "never_imported.py": "",
    "dynamically_imported.py": "from torch import square",
    "unrelated.py": "",
    "envs.py": """
import gymnasium
gymnasium.registry.pop("Custom-v0", None)
gymnasium.register("Custom-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
""",
}
FUNCTION_COMMAND = f"{SPHERE} +task.function._target_=project.cost.compute_cost task.bounds=[-1,2]"
POLICY_COMMAND = (
    "tasks=envs:Custom-v0 task.episodes=1 task.fresh_episodes=1 swarm.particles=3 swarm.iterations=5"
)
RUN_DIRECTORY = Path("run")


@pytest.fixture
def start_and_interrupt(train, monkeypatch):
    """A function that writes the project, and leaves an unfinished run of a command in `RUN_DIRECTORY`."""

    def run_until_interrupt(command):
        for name, text in PROJECT_FILES.items():
            write_file(Path(name), text)
        raise_signal_at_step(monkeypatch, TrialRunner, 3)
        train(f"{command} hydra.run.dir=run", expected_status=SIGINT_STATUS)
        # The next command imports the modules again, as a new process would.
        for name in ("project", "project.cost", "project.scale", "dynamically_imported", "envs"):
            sys.modules.pop(name, None)

    return run_until_interrupt


def assert_continuing_is_rejected(train, capsys, command, changed_path):
    files_before = read_all_files(RUN_DIRECTORY)
    for restart_command in ("resume=run", f"{command} hydra.run.dir=run"):
        train(restart_command, expected_status=1)
        assert f"error: {changed_path.resolve()} changed since the run began" in capsys.readouterr().err
        assert read_all_files(RUN_DIRECTORY) == files_before


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        (FUNCTION_COMMAND, "project/cost.py"),
        (FUNCTION_COMMAND, "project/scale.py"),
        (FUNCTION_COMMAND, "never_imported.py"),
        (FUNCTION_COMMAND, "dynamically_imported.py"),
        (POLICY_COMMAND, "envs.py"),
    ],
)
def test_changed_module_requires_accept_changes(train, start_and_interrupt, capsys, command, file_name):
    start_and_interrupt(command)
    path = Path(file_name)
    path.write_text(PROJECT_FILES[file_name] + "\nEDITED = True\n")
    assert_continuing_is_rejected(train, capsys, command, path)
    train("resume=run accept_changes=true")
    assert str(path.resolve()) in Path("run/report.html").read_text(encoding="utf-8")
    assert "accept_changes: false" in Path("run/config.yaml").read_text()


def test_changed_controller_file_is_rejected(train, start_and_interrupt, capsys):
    command = f"{SPHERE} methods=custom.pt"
    shutil.copy(learned.DEFAULT_CONTROLLER_PATH, "custom.pt")
    start_and_interrupt(command)
    shutil.copy(Path(__file__).parents[2] / "formats/controller_v1.pt", "custom.pt")
    assert_continuing_is_rejected(train, capsys, command, Path("custom.pt"))
    # The checkpoint contains the state of the first controller, so the run must start again.
    train(f"{command} hydra.run.dir=run overwrite=true")
    assert "changed files" not in Results.load(RUN_DIRECTORY).info
    assert "accept_changes: false" in Path("run/config.yaml").read_text()


def test_generated_modules_are_not_tracked(tmp_path, monkeypatch):
    sources = SourceTracker()
    module = ModuleType("generated")
    module.__file__ = str(tmp_path / "generated.py")
    write_file(tmp_path / "generated.py", "")
    monkeypatch.setitem(sys.modules, "generated", module)
    assert not sources.add_new_imports()
    assert sources.checksums == {}


def test_unrelated_files_and_timestamps_are_ignored(train, start_and_interrupt):
    start_and_interrupt(FUNCTION_COMMAND)
    Path("unrelated.py").write_text("EDITED = True")
    Path("project/cost.py").write_text(PROJECT_FILES["project/cost.py"])
    train("resume=run")
    assert "changed files" not in Results.load(RUN_DIRECTORY).info


def test_installed_package_is_tracked_as_a_whole(train, start_and_interrupt, monkeypatch, tmp_path, capsys):
    package_directory = tmp_path / "site/packaged"
    write_file(package_directory / "__init__.py", "def compute_cost(x):\n    return x.square().sum(-1)\n")
    (tmp_path / "site/packaged-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    start_and_interrupt(FUNCTION_COMMAND.replace("project.cost", "packaged"))
    write_file(package_directory / "added.py", "ADDED = True")
    del sys.modules["packaged"]
    train("resume=run", expected_status=1)
    assert f"{package_directory} changed" in capsys.readouterr().err
