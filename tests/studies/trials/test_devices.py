"""The selection of a device for each task, and its record in the run's directory."""

from pathlib import Path

import pandas as pd
import torch

from tests.studies.helpers import SPHERE, read_run_info, write_file
from torchswarm.studies.trials import devices

USER_MODULE = """
import numpy as np

def compute_torch_cost(x):
    return x.square().sum(-1)

def compute_numpy_cost(x):
    return x.astype(np.float64).sum(axis=1)
"""
EXPERIMENT = """
methods: local
task: {dim: 3, bounds: [-1, 1]}
swarm: {iterations: 2}
define:
  tasks:
    sphere: {integers: [0]}
    torch: {function: {_target_: objectives.compute_torch_cost}}
    numpy: {function: {_target_: objectives.compute_numpy_cost}}
    pointwise: {function: {_target_: objectives.compute_torch_cost}, vectorized: false}
"""


def test_device_is_selected_and_reported_for_each_task(run_experiment, monkeypatch):
    requests = []

    def select_device(device, problem, settings, execution):
        requests.append((device, settings.runs))
        if problem.domain.is_integer.any():
            return torch.device("cpu", 0)  # a second device name that needs no GPU
        return torch.device("cpu")

    monkeypatch.setattr(devices, "select_device", select_device)
    write_file(Path("objectives.py"), USER_MODULE)
    run_directory = run_experiment(EXPERIMENT, "trials=2")
    assert requests == [("auto", 2)] * 4
    device_table = pd.read_csv(run_directory / "tables/devices.csv")
    assert device_table["device"].tolist() == ["cpu:0", "cpu", "cpu", "cpu"]


def test_device_table_is_omitted_for_a_single_device(train):
    run_directory = train(f"{SPHERE} device=cpu")
    assert read_run_info(run_directory)["devices"] == {"sphere: local": "cpu"}
    assert not (run_directory / "tables/devices.csv").exists()
