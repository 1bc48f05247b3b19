"""The entry point of every launch: a compiled loop that calls the phases for each run and iteration.

The OpenMP team is divided into subteams, and each subteam processes whole runs. Usually every thread is a
subteam of its own. If there are too few runs for that, the team is one subteam: its threads divide the rows
of each run, and synchronize at a barrier after each group of phases.
"""

from __future__ import annotations

import functools

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import jit, openmp
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, load_record
from torchswarm.compiler.backends.llvm.phases import PhaseParameters
from torchswarm.compiler.backends.llvm.tables import CallRecord, GroupRecord, JobRecord
from torchswarm.compiler.backends.llvm.values import Value


@functools.cache
def get_main_loop() -> openmp.ParallelFunction:
    """Returns the compiled loop, whose parameter is the address of a `JobRecord`."""
    [[address]] = jit.compile_kernels(jit.KernelSource("main loop", [_emit_main_loop]))
    return openmp.ParallelFunction(address)


def _emit_partition(item_count: Value, part_index: Value, part_count: Value) -> tuple[Value, Value]:
    """Returns the start and the exclusive end of one of `part_count` nearly equal ranges of items."""
    start = item_count * part_index // part_count
    end = item_count * (part_index + 1) // part_count
    return start, end


def _emit_main_loop(module: ir.Module, name: str) -> None:
    with FunctionBuilder(module, name, parameter_count=1) as builder:
        job = load_record(JobRecord, builder.make_array(builder.parameters[0], torch.int64, invariant=True))
        thread_index, team_size = openmp.emit_team_query(builder, job.thread_count)

        zero = builder.constant(0)
        one = builder.constant(1)
        splits_rows = job.splits_rows > 0
        index_in_subteam = splits_rows.select(thread_index, zero)
        subteam_size = splits_rows.select(team_size, one)
        subteam_index = splits_rows.select(zero, thread_index)
        subteam_count = splits_rows.select(one, team_size)

        thread_first_row, thread_end_row = _emit_partition(job.row_count, index_in_subteam, subteam_size)
        active_flags = builder.make_array(job.active_address, torch.int32)
        groups = builder.make_array(job.groups_address, torch.int64)

        def emit_group(group_index: Value, run_index: Value) -> None:
            """Calls all the phases of a group on one block of this thread's rows, then on the next block."""
            group = load_record(GroupRecord, groups, group_index * len(GroupRecord._fields))
            is_row_parallel = group.block_rows > 0
            block_rows = group.block_rows.maximum(1)
            # Otherwise the range is [index_in_subteam, 1), so only the subteam's first thread runs the group.
            start = is_row_parallel.select(thread_first_row, index_in_subteam)
            end = is_row_parallel.select(thread_end_row, one)
            with (
                builder.emit_loop(start, end, block_rows) as first_row,
                builder.emit_loop(0, group.call_count) as call_index,
            ):
                calls = builder.make_array(group.calls_address, torch.int64)
                call = load_record(CallRecord, calls, call_index * len(CallRecord._fields))
                parameters = PhaseParameters(
                    table_address=call.table_address,
                    run_index=run_index,
                    thread_index=thread_index,
                    subteam_index=subteam_index,
                    first_row=first_row,
                    end_row=end.minimum(first_row + block_rows),
                    block_rows=block_rows,
                )
                builder.emit_call(call.function_address, *parameters)

        first_run, end_run = _emit_partition(job.run_count, subteam_index, subteam_count)
        with builder.emit_loop(first_run, end_run) as run_index:
            is_active = builder.make_variable(active_flags[run_index] > 0)
            with builder.emit_loop(0, job.iteration_count, condition=is_active):
                with builder.emit_loop(0, job.group_count) as group_index:
                    emit_group(group_index, run_index)
                    with builder.emit_if(splits_rows):
                        openmp.emit_barrier(builder)
                is_active.value = active_flags[run_index] > 0
