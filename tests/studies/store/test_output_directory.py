import re
import shutil
from pathlib import Path

import pytest

from tests.studies import samples
from tests.studies.helpers import (
    SCENARIO,
    SIGINT_STATUS,
    SPHERE,
    raise_signal_at_step,
    read_all_files,
    read_best_values,
    write_file,
)
from torchswarm import report
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.resume import run_resume_command
from torchswarm.studies.records import Results
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.studies.trials.trial_runner import TrialRunner

RUN_DIRECTORY = Path("run")
COMMAND = f"{SPHERE} hydra.run.dir=run"
USER_TEXT = "written by the user"


def list_file_names(directory):
    """Return the sorted relative paths of the files in `directory`, without torchswarm's metadata."""
    paths = [path for path in read_all_files(directory) if ".torchswarm" not in path.parts]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint/model.ckpt",
        "config.yaml",
        "run.json",
        "run.log",
        "report.html",
        "results.csv",
        "results.npz",
        "controller.pt",
        "tables/results.csv",
        "figures/curves.png",
        "policies/best.pt",
    ],
)
def test_run_rejects_a_directory_with_a_conflicting_user_file(train, capsys, name):
    write_file(Path(name), USER_TEXT)
    train(f"{SPHERE} hydra.run.dir=. overwrite=true", expected_status=1)
    assert f"contains {Path(name).parts[0]}," in capsys.readouterr().err
    assert read_all_files(Path()) == {Path(name): USER_TEXT.encode()}


def test_rejected_run_keeps_an_existing_empty_directory(train):
    RUN_DIRECTORY.mkdir()
    train(f"{COMMAND} trials=0", expected_status=1)
    assert RUN_DIRECTORY.is_dir()


def test_finished_run_is_replaced_completely_and_only_with_overwrite(train, capsys):
    train(f"{SCENARIO} tasks=sphere methods=ppo hydra.run.dir=run")
    user_files = ["checkpoint/model.ckpt", "controllers/user.pt", "notes.txt", "tables/user.csv"]
    for name in user_files:
        write_file(RUN_DIRECTORY / name, USER_TEXT)
    files_before = read_all_files(RUN_DIRECTORY)
    for overrides, message in (
        ("", "overwrite=true"),
        ("overwrite=true task.dim=0", "dim=0"),
        ("overwrite=true methods=run/controllers/schwefel_2_22.pt", "overwriting would remove"),
    ):
        train(f"{COMMAND} {overrides}", expected_status=1)
        assert message in capsys.readouterr().err
        assert read_all_files(RUN_DIRECTORY) == files_before

    train(f"{COMMAND} overwrite=true")
    assert list_file_names(RUN_DIRECTORY) == sorted(user_files + list_file_names(train(SPHERE)))
    assert "scenario1" not in (RUN_DIRECTORY / "run.log").read_text()


def test_modified_output_file_is_not_overwritten(train, capsys):
    train(COMMAND)
    write_file(RUN_DIRECTORY / "results.csv", USER_TEXT)
    files_before = read_all_files(RUN_DIRECTORY)
    train(f"{COMMAND} overwrite=true", expected_status=1)
    assert "contains results.csv" in capsys.readouterr().err
    assert read_all_files(RUN_DIRECTORY) == files_before


def test_conflict_during_a_run_keeps_the_user_file_and_the_checkpoints(
    train, monkeypatch, one_iteration_per_step
):
    steps = raise_signal_at_step(monkeypatch, TrialRunner, 3)
    train(COMMAND, expected_status=SIGINT_STATUS)
    user_path = RUN_DIRECTORY / "tables/results.csv"
    write_file(user_path, USER_TEXT)
    train("resume=run", expected_status=1)
    assert user_path.read_text() == USER_TEXT
    user_path.unlink()
    train("resume=run")
    assert len(steps) == 25


def test_lock_rejects_a_concurrent_run(train, monkeypatch, capsys):
    original_step = TrialRunner.step

    def resume_concurrently_and_step(runner):
        monkeypatch.setattr(TrialRunner, "step", original_step)
        with pytest.raises(RunError, match="in use by another run"):
            run_resume_command(["resume=run"])
        original_step(runner)

    monkeypatch.setattr(TrialRunner, "step", resume_concurrently_and_step)
    train(COMMAND)
    with OutputDirectory(RUN_DIRECTORY).hold_lock("run"):
        train(f"{COMMAND} overwrite=true", expected_status=1)
    assert "in use by another run" in capsys.readouterr().err
    assert read_best_values(RUN_DIRECTORY) == read_best_values(train(SPHERE))


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", ["report.html", "tables/results.csv"])
@pytest.mark.parametrize("arguments", [["run"], ["run", "--compare", "comparison"]])
def test_report_does_not_overwrite_user_files(capsys, name, arguments):
    samples.make_policy_results(steps=4).save(RUN_DIRECTORY)
    user_path = Path(arguments[-1], name)
    write_file(user_path, USER_TEXT)
    names_before = list_file_names(Path())
    assert report.main(arguments) == 1
    assert name in capsys.readouterr().err
    assert list_file_names(Path()) == names_before
    assert user_path.read_text() == USER_TEXT


@pytest.mark.usefixtures("train")
def test_rebuilding_a_report_removes_stale_files():
    samples.make_policy_results(steps=4).save(RUN_DIRECTORY)
    report.main(["run"])
    assert {"figures/swing_up.gif", "tables/policies.csv"} <= set(list_file_names(RUN_DIRECTORY))
    Results("compare", [samples.make_trials("f", "pso", [1])]).save(RUN_DIRECTORY)
    report.main(["run"])
    expected_names = ["report.html", "results.csv", "results.npz", "tables/results.csv"]
    assert list_file_names(RUN_DIRECTORY) == expected_names


def convert_to_release_0_1(directory):
    """Remove the list of managed files, and name each file in the report, as release 0.1.0 did."""
    shutil.rmtree(directory / ".torchswarm")
    html = (directory / "report.html").read_text()
    for suffix, subdirectory in (("csv", "tables"), ("pdf", "figures")):
        html = re.sub(rf'<a download="([\w-]+\.{suffix})".*?</a>', rf"<code>{subdirectory}/\1</code>", html)
    (directory / "report.html").write_text(html)


def test_files_of_release_0_1_are_managed_without_a_list(train):
    train("swarm.iterations=2 hydra.run.dir=run")
    write_file(RUN_DIRECTORY / "tables/user.csv", USER_TEXT)
    convert_to_release_0_1(RUN_DIRECTORY)
    assert report.main(["run"]) == 0
    convert_to_release_0_1(RUN_DIRECTORY)
    train(COMMAND, expected_status=1)
    train(f"{COMMAND} overwrite=true")
    assert list_file_names(RUN_DIRECTORY) == sorted(["tables/user.csv", *list_file_names(train(SPHERE))])
