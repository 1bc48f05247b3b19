"""Emits the loop in which each lane iterates on a local fit, and takes the next task as soon as it ends."""

from __future__ import annotations

from typing import Any

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm import openmp, primitives
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder
from torchswarm.compiler.backends.llvm.values import I64, Value
from torchswarm.fitting.cpu.scratch import ScratchLayout, load_arguments
from torchswarm.fitting.levenberg_marquardt import Outcome, State, Task, get_layout
from torchswarm.fitting.tracing import trace_step
from torchswarm.status import Status

_NO_TASK = -1
# The step runs on this many registers of lanes at a time. More compile slowly. Chosen empirically.
_STEP_REGISTERS = 2


def emit_task_loop(scratch_layout: ScratchLayout, module: ir.Module, name: str) -> None:
    """Adds the function `name`, whose parameter is the address of the `Arguments`."""
    with FunctionBuilder(module, name, 1) as function:
        _TaskLoopEmitter(function, scratch_layout).emit_loop()


class _TaskLoopEmitter:
    def __init__(self, function: FunctionBuilder, scratch_layout: ScratchLayout) -> None:
        self._function = function
        self._scratch_layout = scratch_layout
        self._layout = get_layout(scratch_layout.parameter_count)
        self._dtype = scratch_layout.dtype
        self._lane_count = scratch_layout.lane_count
        arguments = self._arguments = load_arguments(function)
        self._thread_index, self._thread_count = openmp.emit_team_query(function, arguments.thread_count)
        self._scratch_address = arguments.scratch_address + self._thread_index * arguments.scratch_bytes
        self._scratch = scratch_layout.make_scratch(function, self._scratch_address)
        self._lane_tasks = function.allocate_array(torch.int64, self._lane_count)
        self._started_count = function.make_variable(0)
        self._running_count = function.make_variable(0)

    def emit_loop(self) -> None:
        function = self._function
        with function.emit_loop(0, self._lane_count) as lane:
            self._lane_tasks[lane] = _NO_TASK
            self._scratch.state[lane] = int(Status.CONVERGED)  # the status is the first column
        has_tasks = function.make_variable(function.constant(True, torch.bool))
        with function.emit_loop(0, torch.iinfo(torch.int64).max, condition=has_tasks):
            with (
                function.emit_loop(0, self._lane_count) as lane,
                function.emit_if(self._scratch.state[lane].compare("ne", int(Status.RUNNING))),
            ):
                self._emit_task_end(lane)
                self._emit_task_start(lane)
            has_tasks.value = self._running_count.value > 0
            with function.emit_if(has_tasks.value):
                function.emit_call(
                    self._arguments.sample_loop_address, function.parameters[0], self._scratch_address
                )
                self._emit_step()

    def _emit_task_end(self, lane: Value) -> None:
        function = self._function
        task_index = self._lane_tasks[lane]
        width = self._layout.get_width(Outcome)
        outcomes = function.make_array(self._arguments.outcomes_address, self._dtype)
        with function.emit_if(task_index.compare("ne", _NO_TASK)):
            for column in range(width):
                outcomes[task_index * width + column] = self._scratch.state[lane + column * self._lane_count]
            self._running_count.value = self._running_count.value - 1

    def _emit_task_start(self, lane: Value) -> None:
        """Threads take turns in blocks of tasks. With no task left, a lane repeats the last one."""
        function = self._function
        arguments = self._arguments
        layout = self._layout
        scratch = self._scratch
        lane_count = self._lane_count
        started_count = self._started_count.value
        self._started_count.value = started_count + 1
        block_index = started_count // lane_count * self._thread_count + self._thread_index
        task_index = block_index * lane_count + started_count % lane_count
        is_task = task_index < arguments.task_count
        self._lane_tasks[lane] = is_task.select(task_index, task_index.coerce_operand(_NO_TASK))
        self._running_count.value = self._running_count.value + is_task.cast(I64)
        task_index = task_index.minimum(arguments.task_count - 1)

        for column in range(layout.get_width(State)):
            scratch.state[lane + column * lane_count] = 0
        tasks = function.make_array(arguments.tasks_address, self._dtype)
        task_width = layout.get_width(Task)
        for column in range(task_width):
            value = tasks[task_index * task_width + column]
            scratch.task[lane + column * lane_count] = value
            if column < layout.parameter_count:  # the start is the first trial
                scratch.state[lane + (layout.get_width(Outcome) + column) * lane_count] = value
        fit_index = function.make_array(arguments.fit_indices_address, torch.int64)[task_index]
        row_offset = fit_index * arguments.row_length
        rows = function.make_array(arguments.rows_address, self._dtype)
        with function.emit_loop(0, arguments.row_length) as offset:
            scratch.row[offset * lane_count + lane] = rows[row_offset + offset]

    def _emit_step(self) -> None:
        function = self._function
        lane_count = self._lane_count
        step_lanes = _STEP_REGISTERS * self._scratch_layout.register_lanes
        program = trace_step(self._layout.parameter_count, self._dtype)
        with function.emit_loop(0, lane_count, step_lanes) as lane:
            inputs: dict[str, Any] = {
                name: [
                    matrix.load(lane + column * lane_count, step_lanes) for column in range(len(node_indices))
                ]
                for (name, node_indices), matrix in zip(program.inputs, self._scratch, strict=False)
            }
            # The program has no run-time arguments, so any array serves as their table.
            (next_state,) = primitives.emit_program(function, program, self._lane_tasks, **inputs)
            for column, value in enumerate(next_state):
                self._scratch.state.store(lane + column * lane_count, value.broadcast(step_lanes))
