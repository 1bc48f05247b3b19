"""Loads generated Triton source as a Python module, and launches its kernels."""

from __future__ import annotations

import contextlib
import linecache
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from torchswarm.compiler.backends.triton.libdevice import IS_INTERPRETED, libdevice
from torchswarm.compiler.backends.triton.primitives import emit_function
from torchswarm.compiler.runtime import cache, compilation_notice
from torchswarm.threads import get_usable_thread_count

WARP_SIZE = 32  # threads, on every NVIDIA GPU

_modules: dict[str, ModuleType] = {}
_modules_lock = threading.Lock()
_launched_kernel_ids: set[int] = set()  # `_modules` keeps the kernels alive, so no id is reused
_NULL_CONTEXT = contextlib.nullcontext()


def emit_kernel(name: str, pointers: Sequence[str], integers: Sequence[str], body: Sequence[str]) -> str:
    """Returns the source of a kernel whose parameters are `pointers` and then the int64 `integers`.

    The integers are excluded from Triton's specialization, which would recompile whenever one of them is 1.
    """
    parameters = [*pointers, *(f"{integer}: tl.int64" for integer in integers)]
    return emit_function(name, parameters, body, jit_options=f"do_not_specialize={list(integers)}")


def load_module(source: str, **module_globals: Any) -> ModuleType:
    """Executes `source` as a module, once per process.

    The module's globals include `triton`, `tl`, `libdevice` and `module_globals`, which are Triton functions
    and record classes.
    """
    qualified_names = []
    for key, value in module_globals.items():
        unwrapped = getattr(value, "fn", value)  # the Python function inside a `triton.jit` wrapper
        qualified_names.append(f"{key}={unwrapped.__module__}.{unwrapped.__name__}")
    name = "torchswarm_" + cache.compute_key(f"{qualified_names} {source}")

    with _modules_lock:
        if name not in _modules:
            module = ModuleType(name)
            vars(module).update(module_globals, triton=triton, tl=tl, libdevice=libdevice)
            # Triton reads a function's source with `inspect`, which finds this entry in place of a file.
            filename = f"{name}.py"
            linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
            exec(compile(source, filename, "exec"), vars(module))
            _modules[name] = module
    return _modules[name]


@dataclass(slots=True)
class KernelLaunch:
    """A launch. Calling it enqueues the kernel on the current stream of the first argument's device.

    Attributes:
        kernel: A `triton.jit` function.
        grid_size: The number of thread blocks.
        arguments: The kernel's arguments, of which the first is a tensor.
        warp_count: The number of warps in each thread block.
        contract: Whether the compiler may fuse products into sums. If so, two kernels may round differently.
    """

    kernel: triton.JITFunction
    grid_size: int
    arguments: Sequence[Any]
    warp_count: int
    contract: bool = False

    @property
    def options(self) -> dict[str, int | bool]:
        """The options for Triton's compiler."""
        return {
            "num_warps": self.warp_count,
            "num_stages": 1,  # no software pipelining, which could move a load ahead of a barrier
            "enable_fp_fusion": self.contract,
            "enable_reflect_ftz": False,  # keeps subnormal numbers, as the CPU does
        }

    def __call__(self) -> None:
        if self.grid_size:
            submit_kernel(self.kernel, self.grid_size, self.arguments, self.options)


def submit_kernel(
    kernel: triton.JITFunction, grid_size: int, arguments: Sequence[Any], options: Mapping[str, int | bool]
) -> None:
    """Enqueues `kernel`, which Triton compiles at its first launch, or runs it in the interpreter."""
    grid = (grid_size,)  # only the first axis of a grid may exceed 65,535
    if IS_INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **options)
        return

    device = arguments[0].device
    if device.type != "cuda":
        raise ValueError(f"the triton back end can't run on device={device} without TRITON_INTERPRET=1")
    is_first_launch = id(kernel) not in _launched_kernel_ids
    notice = compilation_notice.notify_if_slow() if is_first_launch else _NULL_CONTEXT
    with torch.cuda.device(device), notice:
        kernel[grid](*arguments, **options)
    if is_first_launch:
        _launched_kernel_ids.add(id(kernel))


def compile_concurrently(launches: Sequence[KernelLaunch]) -> None:
    """Compiles the launches' new kernels in a thread pool, as most of Triton's compiler releases the GIL.

    Compilation errors are ignored here, because the launch raises them again.
    """
    new_launches = [launch for launch in launches if _needs_compilation(launch)]
    if len(new_launches) > 1:
        with compilation_notice.notify_if_slow(), ThreadPoolExecutor(get_usable_thread_count()) as executor:
            for launch in new_launches:
                executor.submit(_compile_kernel, launch)


def _needs_compilation(launch: KernelLaunch) -> bool:
    return (
        not IS_INTERPRETED and launch.arguments[0].is_cuda and id(launch.kernel) not in _launched_kernel_ids
    )


def _compile_kernel(launch: KernelLaunch) -> None:
    with torch.cuda.device(launch.arguments[0].device):
        compiled = launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)
        compiled[1, 1, 1]  # indexing by a grid builds Triton's launcher stub, which runs a C compiler
