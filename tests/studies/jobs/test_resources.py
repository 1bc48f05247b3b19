from contextlib import ExitStack

import pytest
import torch

from torchswarm.studies.config.schema import Config
from torchswarm.studies.jobs import resources
from torchswarm.studies.jobs.resources import Allocation


@pytest.mark.parametrize(
    ("core_count", "gpu_count", "max_jobs", "requested_threads", "expected"),
    [
        (16, 0, 3, None, Allocation(slot_count=3, threads_per_job=5)),
        (16, 0, 100, None, Allocation(slot_count=16, threads_per_job=1)),
        (16, 0, None, None, Allocation(slot_count=16, threads_per_job=1)),
        (16, 0, 100, 4, Allocation(slot_count=4, threads_per_job=4)),
        (16, 2, 100, None, Allocation(slot_count=2, threads_per_job=8)),
        (2, 0, 5, 4, Allocation(slot_count=1, threads_per_job=4)),
    ],
)
def test_allocation_fits_the_cores_and_gpus(core_count, gpu_count, max_jobs, requested_threads, expected):
    assert resources.compute_allocation(core_count, gpu_count, max_jobs, requested_threads) == expected


def test_each_running_job_has_its_own_gpu_and_the_next_job_waits(tmp_path, monkeypatch):
    monkeypatch.setenv(resources.CORE_COUNT_VARIABLE, "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def reserve_slot():
        return resources.reserve_resources(Config(), {"_target_": "plugin.LocalLauncher"}, tmp_path, 4)

    with reserve_slot() as first_config, ExitStack() as second_job:
        second_config = second_job.enter_context(reserve_slot())
        # The second job ends while the third job waits.
        monkeypatch.setattr(resources.time, "sleep", lambda _: second_job.close())
        with reserve_slot() as third_config:
            configs = (first_config, second_config, third_config)
    assert [config.device for config in configs] == ["auto:0", "auto:1", "auto:1"]
    assert [config.threads for config in configs] == [4, 4, 4]


def test_slurm_job_uses_the_requested_cores(tmp_path):
    launcher_config = {"_target_": "plugin.SlurmLauncher", "cpus_per_task": 3}
    with resources.reserve_resources(Config(), launcher_config, tmp_path, 1) as config:
        assert config.threads == 3
        assert config.device == "auto"
