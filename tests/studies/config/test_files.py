"""Finding and reading config files, in a checkout and in a wheel."""

import codecs
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.studies.helpers import read_best_values, read_rows, write_file
from torchswarm.studies.config.files import BUILT_IN_DIRECTORY

HEADER = "# @package _global_\n"
BODY = "# café\ntasks: ackley\ntask: {dim: 3}\nswarm: {iterations: 9, topology: local}\n"
EXPERIMENT = HEADER + BODY

# Arguments: the expected package directory, and then the config group selections to compose.
WHEEL_SCRIPT = """
import pathlib, runpy, sys, torchswarm
from torchswarm.studies import launch
from torchswarm.studies.config import files

package_directory, *selections = sys.argv[1:]
assert pathlib.Path(torchswarm.__file__).parent == pathlib.Path(package_directory)
assert files.BUILT_IN_DIRECTORY.parent == pathlib.Path(package_directory)
for selection in selections:
    assert launch.main([selection, "--cfg=job"]) == 0
sys.argv[1:] = ["--config-dir", "conf", "+experiment=custom", "wandb.mode=disabled"]
runpy.run_module("torchswarm.train", run_name="__main__")
"""


def write_experiment(config_directory, file_name, content):
    (config_directory / "experiment").mkdir(parents=True, exist_ok=True)
    (config_directory / "experiment" / file_name).write_bytes(content)


def test_experiment_file_is_read_with_any_encoding_suffix_and_header(train, tmp_path):
    variants = {
        "BOM and CRLF": ("custom.yaml", codecs.BOM_UTF8 + EXPERIMENT.replace("\n", "\r\n").encode()),
        "UTF-16": ("custom.yaml", EXPERIMENT.encode("utf-16")),
        "UTF-16-BE": ("custom.yaml", codecs.BOM_UTF16_BE + EXPERIMENT.encode("utf-16-be")),
        "yml suffix": ("custom.yml", EXPERIMENT.encode()),
        "upper case": ("Custom.YAML", EXPERIMENT.encode()),
        "no header": ("custom.yaml", BODY.encode()),
    }
    reference = train("tasks=ackley task.dim=3 swarm.iterations=9 swarm.topology=local")
    for variant, (file_name, content) in variants.items():
        write_experiment(tmp_path / variant, file_name, content)
        directory = train("+experiment=custom", f"--config-dir={variant}")
        assert read_best_values(directory) == read_best_values(reference), variant


@pytest.mark.parametrize(
    ("file_names", "content", "message"),
    [
        (["Pendulum.yml"], EXPERIMENT.encode(), "shadowed by the built-in experiment"),
        (["custom.yaml", "custom.yml"], EXPERIMENT.encode(), "have the same name"),
        (["custom.yaml"], EXPERIMENT.encode("cp1252"), "not UTF-8"),
        (["custom.yaml"], EXPERIMENT.encode("utf-16-le"), "not UTF-8"),
        (["custom.yaml"], b"swarm:\n\tparticles: 3\n", "not valid YAML"),
        (["custom.yaml"], b"swarm: {partcles: 3}\n", "swarm.partcles is not a config key"),
        (["custom.yaml"], codecs.BOM_UTF8, "custom.yaml is empty"),
    ],
    ids=["shadowed", "duplicate", "cp1252", "utf-16-le", "tab", "unknown-key", "empty"],
)
def test_invalid_experiment_file_is_rejected(train, tmp_path, capsys, file_names, content, message):
    for file_name in file_names:
        write_experiment(tmp_path / "conf", file_name, content)
    train(f"+experiment={Path(file_names[0]).stem} --config-dir=conf", expected_status=1)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_package_header_is_read_in_any_encoding(train, tmp_path, encoding):
    (tmp_path / "conf/size").mkdir(parents=True)
    (tmp_path / "conf/size/small.yaml").write_bytes("# @package swarm\r\niterations: 2\r\n".encode(encoding))
    assert read_rows(train("--config-dir=conf +size=small"))[0]["evaluations"] == "80"


def test_wheel_runs_in_another_working_directory(tmp_path):
    for module_name in ("hatchling", "hydra_plugins.hydra_joblib_launcher", "submitit"):
        pytest.importorskip(module_name)
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=Path(__file__).parents[3], check=True, capture_output=True)
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)

    project = tmp_path / "my project"
    write_file(project / "conf/objective.py", "def compute_cost(x):\n    return (x**2).sum(-1)\n")
    task = "{function: {_target_: objective.compute_cost}, bounds: [[1, 2], [1, 2]]}"
    write_file(
        project / "conf/experiment/custom.yaml", f"define: {{tasks: {{square: {task}}}}}\nmethods: local"
    )
    selections = [f"+{path.parent.name}={path.stem}" for path in BUILT_IN_DIRECTORY.glob("*/*.yaml")]
    assert len(selections) >= 14

    command = [sys.executable, "-c", WHEEL_SCRIPT, site_directory / "torchswarm", *selections]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    process = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (directory,) = project.glob("outputs/*_custom")
    assert read_best_values(directory) == [pytest.approx(2)]
    assert read_rows(directory)[0]["task"] == "square"
    assert (directory / "figures/curves.png").is_file()
