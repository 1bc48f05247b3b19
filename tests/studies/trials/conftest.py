from pathlib import Path

import pytest

from tests.studies.helpers import write_file


@pytest.fixture
def run_experiment(train):
    """Runs a user's experiment file with the content `yaml_text`, and returns the run's directory."""

    def write_and_run(yaml_text, overrides="", expected_status=0):
        write_file(Path("conf/experiment/custom.yaml"), yaml_text)
        return train(f"--config-dir=conf +experiment=custom {overrides}", expected_status=expected_status)

    return write_and_run
