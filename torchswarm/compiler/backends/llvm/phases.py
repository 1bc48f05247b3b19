"""Compiles each phase of a loop program into one function, which `main_loop` calls by address."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import jit
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.primitives import emit_program
from torchswarm.compiler.backends.llvm.statements import (
    LLVMStatementEmitter,
    PhaseOperands,
    choose_lane_count,
)
from torchswarm.compiler.backends.llvm.tables import BufferRecord
from torchswarm.compiler.backends.llvm.values import I64, Value
from torchswarm.compiler.ir.loop_program import Buffer, LoopProgram
from torchswarm.compiler.runtime.steps import TensorBinding

# What selects the instance of a buffer that a call accesses:
#   "thread"   scratch for one block of rows, with an instance for each thread
#   "subteam"  other scratch, with an instance for each set of threads that work on the same run
#   "run"      a tensor, indexed by the run
#   "entry"    a tensor, indexed by the run and by the run's entry index
type _BufferScope = Literal["thread", "subteam", "run", "entry"]

_BUFFER_RECORD_LENGTH = len(BufferRecord._fields)
_BUFFER_FIELD_OFFSETS = BufferRecord(*range(_BUFFER_RECORD_LENGTH))


class PhaseParameters(NamedTuple):
    """The parameters of every phase function, in order."""

    table_address: Value
    run_index: Value
    thread_index: Value
    subteam_index: Value
    first_row: Value
    end_row: Value  # exclusive
    block_rows: Value  # the upper limit of `end_row - first_row`


def compile_phases(programs: Sequence[LoopProgram], bindings: Mapping[str, TensorBinding]) -> list[list[int]]:
    """Returns the addresses of each program's phase functions, which are compiled if necessary."""
    keys = []
    new_sources = {}
    for program_index, program in enumerate(programs):
        code = program.code
        scopes = [_get_buffer_scope(buffer, bindings) for buffer in program.buffers]
        lane_counts = [
            choose_lane_count(statement, program) for phase in code.phases for statement in phase.statements
        ]
        key = (*scopes, *lane_counts)
        keys.append(key)
        if key not in code.compiled:
            kernel_identity = None if program.custom_kernel is None else program.custom_kernel.identity
            emitters = [
                functools.partial(_emit_phase, program, scopes, phase_index)
                for phase_index in range(len(code.phases))
            ]
            new_sources[program_index] = jit.KernelSource(f"{code} {key} {kernel_identity}", emitters)

    new_addresses = jit.compile_kernels(*new_sources.values())
    for program_index, addresses in zip(new_sources, new_addresses, strict=True):
        programs[program_index].code.compiled[keys[program_index]] = addresses
    return [program.code.compiled[key] for program, key in zip(programs, keys, strict=True)]


def _get_buffer_scope(buffer: Buffer, bindings: Mapping[str, TensorBinding]) -> _BufferScope:
    if buffer.name is None:
        # A constant has no name either. Its stride is 0, so its scope has no effect.
        return "thread" if buffer.per_row else "subteam"
    return "run" if bindings[buffer.name].entry is None else "entry"


def _emit_phase(
    program: LoopProgram, scopes: Sequence[_BufferScope], phase_index: int, module: ir.Module, name: str
) -> None:
    """Adds the function for one phase of `program` to `module`."""
    code = program.code
    if program.custom_kernel is None:
        buffer_indices = code.get_phase_buffers(phase_index)
    else:
        buffer_indices = list(range(len(program.buffers)))

    with FunctionBuilder(module, name, len(PhaseParameters._fields)) as builder:
        parameters = PhaseParameters(*builder.parameters)
        table = builder.make_array(parameters.table_address, torch.int64, invariant=True)
        buffers = {}
        for index in buffer_indices:
            record_start = len(program.arguments) + index * _BUFFER_RECORD_LENGTH
            address = _emit_buffer_address(builder, parameters, table, record_start, scopes[index])
            buffers[index] = builder.make_array(address, code.buffers[index])

        operands = PhaseOperands(
            table, buffers, parameters.first_row, parameters.end_row, parameters.block_rows
        )
        emitter = LLVMStatementEmitter(builder, code, operands)
        guard = builder.constant(True, torch.bool) if code.guard is None else emitter.emit_value(code.guard)
        with builder.emit_if(guard):
            if program.custom_kernel is not None:
                _emit_custom_kernel(builder, program, operands)
            for statement in code.phases[phase_index].statements:
                emitter.emit_statement(statement, choose_lane_count(statement, program))


def _emit_buffer_address(
    builder: FunctionBuilder,
    parameters: PhaseParameters,
    table: Memory,
    record_start: int,
    scope: _BufferScope,
) -> Value:
    """Returns the address of this call's instance of the buffer whose record is at `table[record_start]`."""
    if scope == "thread":
        instance_index = parameters.thread_index
    elif scope == "subteam":
        instance_index = parameters.subteam_index
    else:
        instance_index = parameters.run_index

    fields = _BUFFER_FIELD_OFFSETS
    address = table[record_start + fields.address]
    address += table[record_start + fields.stride] * instance_index
    if scope == "entry":
        entry_indices = builder.make_array(table[record_start + fields.entry_indices_address], torch.int32)
        entry_index = entry_indices[parameters.run_index].cast(I64)
        entry_index = entry_index.maximum(0).minimum(table[record_start + fields.max_entry_index])
        address += table[record_start + fields.entry_stride] * entry_index
    return address


def _emit_custom_kernel(builder: FunctionBuilder, program: LoopProgram, operands: PhaseOperands) -> None:
    """Calls the hand-written emitter of `program` with its arrays, sizes and scalar programs as keywords."""
    custom_kernel = program.custom_kernel
    assert custom_kernel is not None
    arguments = [operands.arguments[index] for index in range(len(program.arguments))]
    keywords = program.get_kernel_keywords(list(operands.buffers.values()), arguments)
    for name, scalar_program in custom_kernel.programs.items():
        keywords[name] = functools.partial(emit_program, builder, scalar_program, operands.arguments)
    custom_kernel.function(builder, **keywords)
