"""Emits each phase of a loop program as Triton functions, which the kernels of `entry_points` call."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import triton

from torchswarm.compiler.backends.triton import kernel
from torchswarm.compiler.backends.triton.primitives import (
    emit_function,
    emit_program,
    format_variable,
    indent_lines,
)
from torchswarm.compiler.backends.triton.statements import BARRIER, PHASE_PARAMETERS, TritonStatementEmitter
from torchswarm.compiler.backends.triton.tiles import count_parts, is_distributed
from torchswarm.compiler.ir.loop_program import LoopProgram, Statement

_MODULE_KEY = "triton module"  # in `LoopProgram.compiled`


class Segment(NamedTuple):
    """Consecutive statements of one phase. A distributed statement is a segment of its own."""

    name: str  # of its function, whose parameters are `PHASE_PARAMETERS`
    statements: tuple[Statement, ...]
    part_count: int  # the thread blocks that a distributed statement can use, and otherwise 0


def split_phase(program: LoopProgram, phase_index: int) -> list[Segment]:
    """Returns at least one segment. Each evaluates the program's guard, which no statement changes."""
    groups: list[tuple[list[Statement], int]] = []
    for statement in program.code.phases[phase_index].statements:
        if is_distributed(program, statement):
            groups.append(([statement], count_parts(program, statement)))
        elif groups and not groups[-1][1]:
            groups[-1][0].append(statement)
        else:
            groups.append(([statement], 0))
    return [
        Segment(f"phase{phase_index}_{index}", tuple(statements), part_count)
        for index, (statements, part_count) in enumerate(groups or [([], 0)])
    ]


def get_segment_function(program: LoopProgram, segment: Segment) -> triton.JITFunction:
    if _MODULE_KEY not in program.compiled:
        program.compiled[_MODULE_KEY] = _load_phase_module(program)
    return getattr(program.compiled[_MODULE_KEY], segment.name)


def _load_phase_module(program: LoopProgram) -> ModuleType:
    source = ""
    for phase_index in range(len(program.code.phases)):
        source += "".join(_emit_segment(program, segment) for segment in split_phase(program, phase_index))
    if program.custom_kernel is None:
        return kernel.load_module(source)
    return kernel.load_module(source, custom_kernel=program.custom_kernel.function)


def _emit_segment(program: LoopProgram, segment: Segment) -> str:
    """Returns the source of the segment's function, preceded by the functions that it calls."""
    code = program.code
    source = ""
    body = []
    for statement_index, statement in enumerate(segment.statements):
        name = f"{segment.name}_statement{statement_index}"
        emitter = TritonStatementEmitter(program)
        emitter.emit_statement(statement)
        source += emit_function(name, PHASE_PARAMETERS, emitter.lines)
        body.append(f"{name}({', '.join(PHASE_PARAMETERS)})")

    if program.custom_kernel is not None:
        for name, scalar_program in program.custom_kernel.programs.items():
            source += emit_program(name, scalar_program)
        body += [_emit_custom_kernel_call(program), BARRIER]

    if code.guard is not None:
        emitter = TritonStatementEmitter(program)
        emitter.emit_ready_nodes([code.guard])
        body = [*emitter.lines, f"if {format_variable(code.guard)}:", *indent_lines(body)]
    return source + emit_function(segment.name, PHASE_PARAMETERS, body)


def _emit_custom_kernel_call(program: LoopProgram) -> str:
    """Returns a call of the hand-written function with its arrays, sizes, scalar programs and rows."""
    assert program.custom_kernel is not None
    buffers = [f"buffers[{index}]" for index in range(len(program.buffers))]
    arguments = [f"arguments[{index}]" for index in range(len(program.arguments))]
    keywords = program.get_kernel_keywords(buffers, arguments)
    keywords |= {name: name for name in program.custom_kernel.programs}
    keywords |= {"first": "first_row", "end": "end_row"}
    keyword_list = ", ".join(f"{name}={expression}" for name, expression in keywords.items())
    return f"custom_kernel({keyword_list})"
