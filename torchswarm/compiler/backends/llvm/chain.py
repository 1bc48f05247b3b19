"""Joins several single-threaded launches into one built-in Python function.

An iteration of a small swarm takes about as long as two calls through `ctypes`. A built-in function, which
CPython's stable ABI creates from the address of machine code, costs a tenth of one such call. It holds the
GIL, so it is only for short launches.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import jit
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, load_record
from torchswarm.compiler.backends.llvm.main_loop import get_main_loop
from torchswarm.compiler.backends.llvm.tables import WORD_BYTES, ChainRecord, JobRecord
from torchswarm.compiler.backends.llvm.values import I64

_METH_NOARGS = 4  # from CPython's methodobject.h

_create_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function_address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


class _ChainData(bytes):
    """A `ChainRecord`, and then its `JobRecord`s. This is the `self` of a built-in function."""

    owners: object  # of the memory to which the records point


def create_chain(jobs: Sequence[JobRecord], owners: object) -> Callable[[], None]:
    """Returns a function that runs `jobs` in order, and keeps `owners` alive. Ctrl-C can't interrupt it."""
    header = ChainRecord(get_main_loop().address, len(jobs), none_address=id(None))
    words = [word for record in (header, *jobs) for word in record]
    data = _ChainData(np.array(words, np.int64))
    data.owners = owners
    return _create_builtin_function(ctypes.addressof(_get_method_definition()), data, None)


@functools.cache  # the definition must outlive every function that was created from it
def _get_method_definition() -> _MethodDefinition:
    payload_offset = bytes.__basicsize__ - 1  # the basic size includes the terminating null byte
    emit_function = functools.partial(_emit_method, payload_offset)
    [[address]] = jit.compile_kernels(jit.KernelSource(f"launch chain {payload_offset}", [emit_function]))
    return _MethodDefinition(b"run_launches", address, _METH_NOARGS, None)


def _emit_method(payload_offset: int, module: ir.Module, name: str) -> None:
    """Adds a `PyCFunction`, whose first parameter is a `_ChainData` with its bytes at `payload_offset`."""
    with FunctionBuilder(module, name, parameter_count=2, return_type=I64) as builder:
        header_address = builder.parameters[0] + payload_offset
        header = load_record(ChainRecord, builder.make_array(header_address, torch.int64))
        first_job_address = header_address + WORD_BYTES * len(ChainRecord._fields)
        with builder.emit_loop(0, header.job_count) as job_index:
            job_address = first_job_address + job_index * (WORD_BYTES * len(JobRecord._fields))
            builder.emit_call(header.main_loop_address, job_address)
        builder.ir_builder.ret(header.none_address.raw)  # None is immortal, and needs no new reference
