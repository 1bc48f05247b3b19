"""Checks that a large allocation fits in the available memory, and allocates large tensors quickly."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

LARGE_TENSOR_SIZE = 2**22  # elements from which a CPU tensor gets huge pages; chosen empirically
_MAX_UNCHECKED_BYTES = 64 * 2**20  # an allocation up to this size is assumed to fit; chosen empirically
_CACHE_LINE_BYTES = 64

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    """Where one version of Linux control groups reports memory."""

    limit_file: str
    usage_file: str
    statistics_prefix: str  # of the keys in memory.stat


# By the controller's name in the membership file, which is empty in version 2.
_CGROUP_LAYOUTS = {
    "": _CgroupLayout("memory.max", "memory.current", ""),
    "memory": _CgroupLayout("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_memory(device: torch.device) -> float:
    """Returns the number of bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free_bytes + cached_bytes
    import psutil

    return min([psutil.virtual_memory().available, *_read_cgroup_available_bytes()])


def _read_cgroup_available_bytes() -> Iterator[int]:
    """Yields the bytes remaining under each limit of a container or Slurm job, up to the root group's."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        group = Path(group_name.lstrip("/"))
        for controller in _CGROUP_LAYOUTS.keys() & controllers.split(","):
            layout = _CGROUP_LAYOUTS[controller]
            for ancestor in (group, *group.parents):
                directory = _CGROUP_ROOT / controller / ancestor
                with contextlib.suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                    limit = int((directory / layout.limit_file).read_text())
                    usage = int((directory / layout.usage_file).read_text())
                    yield max(0, limit - usage + _read_page_cache_bytes(directory, layout))


def _read_page_cache_bytes(directory: Path, layout: _CgroupLayout) -> int:
    """Returns the size of a group's page cache, which counts as used but is reclaimed on demand."""
    path = directory / "memory.stat"
    if not path.exists():
        return 0
    statistics = dict(line.split() for line in path.read_text().splitlines())
    keys = [layout.statistics_prefix + name for name in ("active_file", "inactive_file")]
    return sum(int(statistics.get(key, 0)) for key in keys)


def require_memory(byte_count: int, device: torch.device, description: str) -> None:
    """Raises `MemoryError` if `byte_count` does not fit on `device`. `description` names the allocation."""
    if byte_count <= _MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_available_memory(device)
    if byte_count > available_bytes:
        raise MemoryError(
            f"{description} needs about {byte_count / 1e9:,.1f} GB,"
            f" but {device} has {available_bytes / 1e9:,.1f} GB free"
        )


def allocate_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, except that NumPy allocates a large CPU tensor.

    NumPy requests huge pages and torch does not. With small pages, the page faults of the first access cost
    more than several iterations over the tensor.
    """
    element_count = math.prod(shape)
    if element_count < LARGE_TENSOR_SIZE or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    byte_count = element_count * dtype.itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    padding = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(buffer[padding : padding + byte_count]).view(dtype).view(shape)


def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.clone()`, except that a large copy uses huge pages."""
    if tensor.numel() < LARGE_TENSOR_SIZE:
        return tensor.clone()
    return allocate_zeros(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
