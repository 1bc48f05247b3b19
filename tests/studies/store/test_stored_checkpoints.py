"""Resumes the checkpoints that earlier releases wrote, which are in tests/formats."""

import shutil

import pytest

from tests.stored_files import EXPECTED_BEST_VALUES, FORMATS_DIRECTORY, load_best_values


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_each_checkpoint_version_resumes(version, train, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / f"checkpoint_v{version}", tmp_path / "run")
    train(f"resume={directory}")
    assert load_best_values(directory) == pytest.approx(EXPECTED_BEST_VALUES)
    assert "ppo: resumed at 50%" in (directory / "run.log").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "expected_values"),
    [
        ("default", [8.598017533579055, 4.972127616452141, 0.06792820505798987, 4.974790247647379]),
        ("training", EXPECTED_BEST_VALUES),
        ("counted", [8.954601409061297, 3.9798311905556716]),
        ("snes", [39.51661241796611, 17.51710332926258]),
    ],
)
def test_each_task_type_from_release_0_2_resumes(name, expected_values, train, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / f"checkpoint_v4_{name}", tmp_path / "run")
    train(f"resume={directory}")
    assert load_best_values(directory) == pytest.approx(expected_values)
    assert "resumed at" in (directory / "run.log").read_text(encoding="utf-8")


def test_policy_search_from_release_0_2_resumes(train, tmp_path):
    """The search continues with other samples than that release drew, which gave 52.7 and 60."""
    directory = shutil.copytree(FORMATS_DIRECTORY / "checkpoint_v4_policy", tmp_path / "run")
    train(f"resume={directory}")
    assert min(load_best_values(directory)) > 50
    assert "resumed at 7%" in (directory / "run.log").read_text(encoding="utf-8")
