"""Tests of the detection of a container's memory limit."""

import pytest
import torch

import torchswarm as ts
from torchswarm import memory

# In both hierarchies, the limit is 300 MB, and 50 MB of the 250 MB in use are reclaimable page cache.
CGROUP_V1_FILES = {
    "cgroup": "5:cpu,cpuacct:/job/step\n4:memory:/job/step\n0::/",
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "memory/job/step/memory.usage_in_bytes": 10**8,
    "memory/job/memory.limit_in_bytes": 3 * 10**8,
    "memory/job/memory.usage_in_bytes": 25 * 10**7,
    "memory/job/memory.stat": "inactive_file 0\ntotal_inactive_file 50000000",
}
CGROUP_V2_FILES = {
    "cgroup": "0::/hidden/from/the/container",
    "hidden/memory.max": "max",
    "memory.max": 3 * 10**8,
    "memory.current": 25 * 10**7,
    "memory.stat": "anon 200000000\nactive_file 20000000\ninactive_file 30000000",
}


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES], ids=["v1", "v2"])
def test_available_memory_respects_the_cgroup_limit(files, tmp_path, monkeypatch):
    for name, content in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_available_memory(torch.device("cpu")) == 10**8
    with pytest.raises(MemoryError, match=r"0\.3 GB, but cpu has 0\.1 GB free"):
        ts.Swarm([(0, 1)] * 1000, particles=10**4)
