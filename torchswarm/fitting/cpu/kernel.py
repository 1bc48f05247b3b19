"""Compiles and launches the local fits of a traced model, with one fit in each SIMD lane.

Only the loop over the samples depends on the model, so it is all that a new model has to compile.
"""

from __future__ import annotations

import array
import functools
import math

import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.backends.llvm import jit, openmp
from torchswarm.fitting.cpu.sample_loop import emit_accumulation, emit_sample_loop
from torchswarm.fitting.cpu.scratch import Arguments, ScratchLayout
from torchswarm.fitting.cpu.task_loop import emit_task_loop
from torchswarm.fitting.levenberg_marquardt import Outcome, get_layout
from torchswarm.fitting.tracing import TracedModel

# With fewer samples in all of its tasks, waking a thread costs more than it saves. Chosen empirically.
_MIN_SAMPLES_PER_THREAD = 2000


class FitKernel:
    """The compiled local fits of one traced model."""

    def __init__(self, traced: TracedModel, device: torch.device) -> None:
        program = traced.program
        scratch_layout = ScratchLayout(program.parameter_count, program.dtype)
        self._traced = traced
        self._lane_count = scratch_layout.lane_count
        self._scratch_width = sum(scratch_layout.widths)
        self._outcome_width = get_layout(program.parameter_count).get_width(Outcome)
        self._argument_table = array.array("q", [argument.bits for argument in traced.arguments])
        shared_emitters = [
            functools.partial(emit, scratch_layout) for emit in (emit_task_loop, emit_accumulation)
        ]
        (self._sample_loop_address,), (task_loop_address, self._accumulation_address) = jit.compile_kernels(
            jit.KernelSource(repr(program), [functools.partial(emit_sample_loop, program)]),
            jit.KernelSource(repr(scratch_layout), shared_emitters),
        )
        self._entry = openmp.ParallelFunction(task_loop_address)

    def __call__(self, rows: Tensor, tasks: Tensor, fit_indices: Tensor) -> Tensor:
        """Returns the `Outcome`s of `tasks`, whose data are `rows[fit_indices]`. All are contiguous."""
        traced = self._traced
        task_count, _ = tasks.shape
        _, row_length = rows.shape
        block_count = math.ceil(task_count / self._lane_count)
        thread_count = openmp.get_thread_count(
            min(block_count, task_count * traced.sample_count // _MIN_SAMPLES_PER_THREAD)
        )
        scratch_length = (self._scratch_width + row_length) * self._lane_count
        scratch_bytes = scratch_length * tasks.dtype.itemsize
        memory.require_memory(thread_count * scratch_bytes, tasks.device, f"a fit of {row_length:,} values")
        scratch = tasks.new_empty(thread_count, scratch_length)
        outcomes = tasks.new_empty(task_count, self._outcome_width)
        arguments = Arguments(
            thread_count=thread_count,
            task_count=task_count,
            tasks_address=tasks.data_ptr(),
            fit_indices_address=fit_indices.data_ptr(),
            outcomes_address=outcomes.data_ptr(),
            rows_address=rows.data_ptr(),
            row_length=row_length,
            scratch_address=scratch.data_ptr(),
            scratch_bytes=scratch_bytes,
            sample_loop_address=self._sample_loop_address,
            accumulation_address=self._accumulation_address,
            sample_count=traced.sample_count,
            constants_address=traced.constants.data_ptr(),
            model_arguments_address=self._argument_table.buffer_info()[0],
        )
        if task_count:
            self._entry(array.array("q", arguments).tobytes(), thread_count)
        return outcomes
