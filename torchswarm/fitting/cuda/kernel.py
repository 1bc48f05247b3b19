"""Runs whole local fits in one launch, with one fit in each thread and its state in registers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchswarm.compiler.backends.triton import kernel, primitives
from torchswarm.compiler.ir.scalars import Node
from torchswarm.fitting.levenberg_marquardt import LAG_COUNT, Outcome, State, Task, get_layout
from torchswarm.fitting.tracing import (
    RESIDUAL_OUTPUT,
    ROW_BUFFER,
    SampleProgram,
    TracedModel,
    list_summands,
    trace_step,
)
from torchswarm.policies.cuda.batch import load_rows

_POINTERS = ("tasks", "fit_indices", "outcomes", "rows", "constants", "argument_table")
_INTEGERS = ("task_count", "row_length", "sample_count")


@triton.jit
def run_local_fits(
    sum_samples: tl.constexpr,
    advance_state: tl.constexpr,
    tasks: tl.tensor,
    fit_indices: tl.tensor,
    outcomes: tl.tensor,
    rows: tl.tensor,
    constants: tl.tensor,
    argument_table: tl.tensor,
    task_count: tl.tensor,
    row_length: tl.tensor,
    sample_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    PARAMETER_COUNT: tl.constexpr,
    TASK_WIDTH: tl.constexpr,
    OUTCOME_WIDTH: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
) -> None:
    """Each thread block is one warp, which iterates until all of its fits have ended."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    is_running = index < task_count
    task_index = tl.minimum(index, task_count - 1)
    task = load_rows(tasks, task_index, TASK_WIDTH)
    row = rows + tl.load(fit_indices + task_index) * row_length
    zeros = tl.zeros(index.shape, tasks.dtype.element_ty)
    state = ()  # type: tl.tuple
    for column in tl.static_range(STATE_WIDTH):
        if column >= OUTCOME_WIDTH and column < OUTCOME_WIDTH + PARAMETER_COUNT:
            state += (task[column - OUTCOME_WIDTH],)  # the start is the first trial
        else:
            state += (zeros,)

    while tl.max(is_running.to(tl.int32), 0) > 0:
        sums = sum_samples(argument_table, constants, row, sample_count, state, zeros)
        state = advance_state(argument_table, task, state, sums)[0]
        has_ended = is_running & (state[0] != 0)  # the status is the first column
        if tl.max(has_ended.to(tl.int32), 0) > 0:
            for column in tl.static_range(OUTCOME_WIDTH):
                tl.store(outcomes + index * OUTCOME_WIDTH + column, state[column], has_ended)
        is_running = is_running ^ has_ended


class FitKernel:
    """The compiled local fits of one traced model."""

    def __init__(self, traced: TracedModel, device: torch.device) -> None:
        program = traced.program
        layout = get_layout(program.parameter_count)
        self._outcome_width = layout.get_width(Outcome)
        self._sample_count = traced.sample_count
        self._constants = traced.constants.to(device)
        self._argument_table = torch.tensor([argument.bits for argument in traced.arguments], device=device)

        sizes = (kernel.WARP_SIZE, program.parameter_count, *map(layout.get_width, (Task, Outcome, State)))
        call_arguments = ", ".join(map(str, ("sum_samples", "advance_state", *_POINTERS, *_INTEGERS, *sizes)))
        source = (
            _emit_sample_loop(program, len(traced.arguments))
            + primitives.emit_program("advance_state", trace_step(program.parameter_count, program.dtype))
            + kernel.emit_kernel("local_fits", _POINTERS, _INTEGERS, [f"run_local_fits({call_arguments})"])
        )
        self._entry_point = kernel.load_module(source, run_local_fits=run_local_fits).local_fits

    def __call__(self, rows: Tensor, tasks: Tensor, fit_indices: Tensor) -> Tensor:
        """Returns the `Outcome`s of `tasks`, whose data are `rows[fit_indices]`. All are contiguous."""
        outcomes = tasks.new_empty(len(tasks), self._outcome_width)
        pointers = (tasks, fit_indices, outcomes, rows, self._constants, self._argument_table)
        integers = (len(tasks), rows.shape[-1], self._sample_count)
        grid_size = triton.cdiv(len(tasks), kernel.WARP_SIZE)
        kernel.KernelLaunch(self._entry_point, grid_size, (*pointers, *integers), 1, contract=True)()
        return outcomes


def _emit_sample_loop(program: SampleProgram, argument_count: int) -> str:
    """Returns the source of `sum_samples`, which returns the `Sums` at the state's trial point."""
    layout = get_layout(program.parameter_count)

    def emit_expression(node: Node) -> str:
        if node.op == "axis":
            return "counter"
        if node.op == "input":
            return f"state[{layout.get_width(Outcome) + node.value}]"
        if node.op == "load":
            buffer = "row" if node.value == ROW_BUFFER else "constants"
            return f"tl.load({buffer} + {primitives.format_variable(node.args[0])})"
        return primitives.emit_node(node)

    def emit_assignments(indices: tuple[int, ...]) -> list[str]:
        return [f"{primitives.format_variable(k)} = {emit_expression(program.nodes[k])}" for k in indices]

    outputs = [primitives.format_variable(index) for index in program.outputs]
    residuals = [outputs[RESIDUAL_OUTPUT], *(f"residual{lag}" for lag in range(1, LAG_COUNT))]  # by lag
    summands = list_summands(program.parameter_count)
    sums = [f"sum{column}" for column in range(len(summands))]
    loop_body = emit_assignments(program.loop_indices)
    for total, (first, second, lag) in zip(sums, summands, strict=True):
        if second is None:
            loop_body.append(f"{total} += {outputs[first]}")
        else:
            loop_body.append(f"{total} += {outputs[first]} * {residuals[lag] if lag else outputs[second]}")
    loop_body += [f"{residuals[lag]} = {residuals[lag - 1]}" for lag in reversed(range(1, LAG_COUNT))]
    argument_loads = (f"tl.load(argument_table + {k})" for k in range(argument_count))
    body = [
        f"arguments = {primitives.format_tuple(argument_loads)}",
        *emit_assignments(program.invariant_indices),
        *(f"{variable} = zeros" for variable in (*sums, *residuals[1:])),
        "counter = tl.full((), 0, tl.int64)",
        "while counter < sample_count:",
        *primitives.indent_lines([*loop_body, "counter += 1"]),
        f"return {primitives.format_tuple(sums)}",
    ]
    parameters = ["argument_table", "constants", "row", "sample_count", "state", "zeros"]
    return primitives.emit_function("sum_samples", parameters, body)
