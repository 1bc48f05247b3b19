"""Runs kernels on torch's OpenMP thread pool, through the GNU OpenMP interface.

A second pool would busy-wait in competition with torch's whenever kernels and torch operations alternate.
Sharing the pool also makes `torch.set_num_threads` the only setting for the thread count. If torch's runtime
does not export the GNU interface, kernels run on one thread.
"""

from __future__ import annotations

import ctypes

import llvmlite.binding
from llvmlite import ir

from torchswarm import torch_internals
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder
from torchswarm.compiler.backends.llvm.values import I32, I64, Value, emit_external_call
from torchswarm.threads import get_usable_thread_count

_SYMBOL_PREFIX = "torchswarm_"  # of the names under which generated code calls the OpenMP runtime

_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# GOMP_parallel(function, data, thread_count, flags)
_GompParallel = ctypes.CFUNCTYPE(None, _KernelFunction, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# A symbol lookup in torch's extension module also searches the libraries that the module links.
_torch_library = ctypes.CDLL(torch_internals.EXTENSION_PATH)
_has_openmp = hasattr(_torch_library, "GOMP_parallel")


def _register_runtime_symbols() -> None:
    """Makes the OpenMP functions that kernels call visible to LLVM's linker."""
    for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"):
        # Without OpenMP, kernels never call the symbol, but the linker still needs some address for it.
        function = getattr(_torch_library, name) if _has_openmp else ctypes.pythonapi.Py_IsInitialized
        llvmlite.binding.add_symbol(_SYMBOL_PREFIX + name, ctypes.cast(function, ctypes.c_void_p).value)


_register_runtime_symbols()
if _has_openmp:
    _gomp_parallel = _GompParallel(("GOMP_parallel", _torch_library))


def get_max_thread_count() -> int:
    """Returns the size of the largest team on which a kernel can be launched now."""
    return get_usable_thread_count() if _has_openmp else 1


def get_thread_count(task_count: int) -> int:
    """Returns the number of threads for work that is large enough to split into `task_count` tasks."""
    if task_count > 1 and _has_openmp:
        return min(task_count, get_usable_thread_count())
    return 1


def emit_team_query(builder: FunctionBuilder, requested_thread_count: Value) -> tuple[Value, Value]:
    """Returns the calling thread's index and the team's size, which OpenMP may make less than requested."""
    thread_index = builder.make_variable(0)
    team_size = builder.make_variable(1)
    with builder.emit_if(requested_thread_count > 1):
        thread_index.value = _emit_integer_query(builder, "omp_get_thread_num")
        team_size.value = _emit_integer_query(builder, "omp_get_num_threads")
    return thread_index.value, team_size.value


def _emit_integer_query(builder: FunctionBuilder, name: str) -> Value:
    result = emit_external_call(builder.ir_builder, _SYMBOL_PREFIX + name, I32, [])
    return Value(builder.ir_builder, result).cast(I64)


def emit_barrier(builder: FunctionBuilder) -> None:
    """Emits a team barrier, which the kernel may reach only if it was launched on more than one thread."""
    emit_external_call(builder.ir_builder, _SYMBOL_PREFIX + "GOMP_barrier", ir.VoidType(), [])


class ParallelFunction:
    """The compiled function at `address`, whose only parameter is a pointer."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._function = _KernelFunction(address)

    def __call__(self, job: int | bytes, thread_count: int) -> None:
        """Runs the function on each thread of a team. `job` is the record to pass, or its address."""
        if thread_count > 1:
            _gomp_parallel(self._function, job, thread_count, 0)
        else:
            self._function(job)
