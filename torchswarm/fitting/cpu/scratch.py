"""The arguments and the scratch memory that the generated functions share. Each lane holds one local fit."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchswarm.compiler.backends.llvm import jit
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory, load_record
from torchswarm.compiler.backends.llvm.values import Value
from torchswarm.fitting.levenberg_marquardt import LAG_COUNT, State, Sums, Task, get_layout
from torchswarm.fitting.tracing import FIRST_DERIVATIVE_OUTPUT

# The number of registers that hold all lanes. A model is a long chain of dependent operations, whose latency
# only other lanes can hide. Chosen empirically.
_REGISTERS_PER_VECTOR = 4
# The size of a block of samples' outputs, which should stay in an L1 cache of 32 KB.
_BLOCK_BYTES = 24 * 1024
_MIN_BLOCK_SAMPLES = 8  # fewer would not repay loading and storing the sums; chosen empirically


class Arguments(NamedTuple):
    """The run-time arguments of a launch, each an int64."""

    thread_count: int
    task_count: int
    tasks_address: int
    fit_indices_address: int
    outcomes_address: int
    rows_address: int
    row_length: int
    scratch_address: int
    scratch_bytes: int  # of one thread
    sample_loop_address: int
    accumulation_address: int
    sample_count: int
    constants_address: int
    model_arguments_address: int


def load_arguments(function: FunctionBuilder) -> Any:
    """Loads the `Arguments`, as `Value`s, from the address in the first parameter of `function`."""
    return load_record(Arguments, function.make_array(function.parameters[0], torch.int64, invariant=True))


class Scratch(NamedTuple):
    """One thread's matrices [columns, lanes]."""

    task: Memory
    state: Memory
    sums: Memory
    block: Memory  # the outputs of consecutive samples, after those of the `LAG_COUNT - 1` previous ones
    row: Memory  # the fit's data


class ScratchLayout(NamedTuple):
    """The sizes of the `Scratch`. Its `repr` is the cache key of the code that does not depend on a model."""

    parameter_count: int
    dtype: torch.dtype

    @property
    def register_lanes(self) -> int:
        return jit.get_register_bytes() // self.dtype.itemsize

    @property
    def lane_count(self) -> int:
        return _REGISTERS_PER_VECTOR * self.register_lanes

    @property
    def output_count(self) -> int:
        """The number of columns of `Scratch.block` for each sample."""
        return FIRST_DERIVATIVE_OUTPUT + self.parameter_count

    @property
    def block_samples(self) -> int:
        sample_bytes = self.output_count * self.lane_count * self.dtype.itemsize
        return max(_BLOCK_BYTES // sample_bytes, _MIN_BLOCK_SAMPLES)

    @property
    def widths(self) -> list[int]:
        """The number of columns of each matrix but the last."""
        record_widths = map(get_layout(self.parameter_count).get_width, (Task, State, Sums))
        return [*record_widths, (LAG_COUNT - 1 + self.block_samples) * self.output_count]

    def get_block_offset(self, sample: Value | int, output: int) -> Value | int:
        """Returns the offset in `Scratch.block` of an output of a sample, whose index may be negative."""
        return (sample * self.output_count + ((LAG_COUNT - 1) * self.output_count + output)) * self.lane_count

    def make_scratch(self, function: FunctionBuilder, address: Value) -> Scratch:
        matrices = []
        for width in (*self.widths, 0):
            matrices.append(function.make_array(address, self.dtype))
            address = address + width * self.lane_count * self.dtype.itemsize
        return Scratch(*matrices)
