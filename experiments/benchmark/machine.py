"""Describes the hardware and the library versions that a benchmark runs on."""

import platform
from importlib import metadata
from pathlib import Path

import torch

_REPORTED_PACKAGES = (
    "torchswarm",
    "torch",
    "llvmlite",
    "triton",
    "numpy",
    "jax",
    "gymnax",
    "evosax",
    "evox",
    "pyswarms",
    "evotorch",
)


def describe_machine(device: str) -> str:
    """Return a Markdown list of the CPU, the GPU if `device` is "cuda", and the software versions."""
    lines = [f"CPU: {_get_processor_name()}, {torch.get_num_threads()} threads"]
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        lines.append(f"GPU: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    lines.append(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    lines.append(", ".join(f"{package} {_get_version(package)}" for package in _REPORTED_PACKAGES))
    return "\n".join(f"- {line}" for line in lines)


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")  # on Linux, platform.processor() returns only the architecture
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
