"""Resolves devices, and selects the back end for each: LLVM kernels, Triton kernels, or eager torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType

import torch

from torchswarm import torch_internals
from torchswarm.compiler.frontend.symbols import active_tracer
from torchswarm.validation import validate_choice

log = logging.getLogger(__name__)

# By back end: the name of the subpackages that hold its custom kernels.
COMPILED_BACKENDS = {"llvm": "cpu", "triton": "cuda"}
BACKEND_NAMES = (*COMPILED_BACKENDS, "eager")
FLOAT_DTYPES = (torch.float32, torch.float64)
CPU = torch.device("cpu")

# Each check returns the reason why Triton kernels can't be used on a GPU, or None. The checks run swarms,
# which this package can't import, so `torchswarm.devices` registers them.
triton_checks: list[Callable[[torch.device], str | None]] = []


@dataclass(eq=False)
class _BackendOverride:
    """An open `use_backend` block. It is compared by identity, as generators may exit in any order."""

    backend: str


_environment_backend = os.environ.get("TORCHSWARM_BACKEND") or None
_overrides: ContextVar[tuple[_BackendOverride, ...]] = ContextVar("torchswarm_backends", default=())


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Validates a user's `device`. None is the CPU, and "auto" is a GPU that can run kernels, or the CPU."""
    if device is None:
        return CPU
    if is_auto_device(device):
        gpu = get_auto_gpu(device)
        return gpu if gpu is not None and can_run_kernels(gpu) else CPU
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device={device!r} is not a torch device; try 'cpu', 'cuda' or 'auto'") from None
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        return device
    gpu_count = torch.cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise ValueError(f"device={device} was asked for, but torch finds {gpu_count} CUDA GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def is_auto_device(device: object) -> bool:
    """Returns whether `device` is "auto", or "auto:N", where N is the index of the GPU that may be used."""
    return isinstance(device, str) and re.fullmatch(r"auto(:(0|[1-9][0-9]?))?", device) is not None


def get_auto_gpu(device: object) -> torch.device | None:
    """Returns the GPU that "auto" or "auto:N" refers to, or None if CUDA is not available."""
    if not torch.cuda.is_available():
        return None
    return resolve_device(str(device).replace("auto", "cuda"))


def can_run_kernels(gpu: torch.device) -> bool:
    """Returns whether `gpu` would run Triton kernels, rather than eager torch."""
    if requested := _get_requested_backend():
        return requested == "triton"
    return _passes_triton_checks(gpu)


@functools.cache
def _passes_triton_checks(gpu: torch.device) -> bool:
    fault = torch_internals.find_compatibility_fault() or _find_triton_fault(gpu)
    if fault:
        log.warning("device=auto takes the CPU rather than %s: %s", gpu, fault)
    return not fault


def _find_triton_fault(gpu: torch.device) -> str | None:
    for check in triton_checks:
        if fault := check(gpu):
            return fault
    return None


def find_jit_fault() -> str | None:
    """Returns the reason why this process can't run generated machine code, such as PR_SET_MDWE, or None."""
    from llvmlite import binding  # slow to import

    try:
        binding.check_jit_execution()
    except OSError as error:
        return f"the system denies executable memory: {os.strerror(error.errno or 0)}"
    return None


def get_backend(device: torch.device) -> str:
    """Returns the name of the back end for `device`. Each choice is logged once."""
    return _select_backend(device, _get_requested_backend())


def _get_requested_backend() -> str | None:
    overrides = _overrides.get()
    return overrides[-1].backend if overrides else _environment_backend


@functools.cache
def _select_backend(device: torch.device, requested: str | None) -> str:
    if requested not in (None, *BACKEND_NAMES):
        raise ValueError(f"TORCHSWARM_BACKEND={requested!r} is not one of {', '.join(BACKEND_NAMES)}")
    if requested == "llvm" and device.type != "cpu":
        raise ValueError(f"the llvm back end can't run on device={device}")
    if requested != "eager" and (fault := _find_compiler_fault(device, requested)):
        log.warning("Running on %s with eager (%s).", device, fault)
        return "eager"
    if requested:
        backend = requested
        reason = "as requested"
    else:
        backend = "llvm" if device.type == "cpu" else "triton"
        reason = f"fused {device.type.upper()} kernels"
    log.info("Running on %s with %s (%s).", device, backend, reason)
    return backend


def _find_compiler_fault(device: torch.device, requested: str | None) -> str | None:
    """Returns the reason why no compiled back end can run on `device`, or None."""
    if fault := torch_internals.find_compatibility_fault():
        return fault
    if requested == "triton":  # the checks themselves request Triton
        return None
    if device.type == "cpu":
        return find_jit_fault()
    if device.type == "cuda":
        return _find_triton_fault(device)
    return "there are no kernels for this kind of device"


def reset_backend_choice() -> None:
    """Makes `get_backend` select again, after the process's permissions may have changed."""
    _select_backend.cache_clear()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces one back end for the swarms created and the tasks called inside the block, in this thread only.

    Args:
        name: "llvm" for CPU kernels, "triton" for CUDA kernels, or "eager" for eager torch.
    """
    override = _BackendOverride(validate_choice("backend", name, BACKEND_NAMES))
    _overrides.set((*_overrides.get(), override))
    try:
        yield
    finally:
        _overrides.set(tuple(other for other in _overrides.get() if other is not override))


@functools.cache
def get_driver(backend: str) -> ModuleType:
    """Returns the module that launches loop programs on a compiled back end, and imports it on first use."""
    return importlib.import_module(f"torchswarm.compiler.backends.{backend}.driver")


@functools.cache
def get_backend_module(backend: str, package: str, name: str) -> ModuleType:
    """Returns the module `name` with the custom kernels of `package` for a compiled back end.

    The module is imported on first use, because LLVM and Triton are slow to import.
    """
    return importlib.import_module(f"torchswarm.{package}.{COMPILED_BACKENDS[backend]}.{name}")


def is_kernel_compatible(tensor: torch.Tensor) -> bool:
    """Returns whether a kernel may read `tensor`: it has memory, and no autograd or tracer records it."""
    return (
        tensor.dtype in FLOAT_DTYPES
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not torch.compiler.is_compiling()
        and active_tracer.get() is None
        and torch_internals.has_storage(tensor)
    )
