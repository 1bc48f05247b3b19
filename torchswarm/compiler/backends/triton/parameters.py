"""Collects the tensors and integers that generated kernels take as parameters, and allocates scratch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor

from torchswarm.compiler.backends.triton import kernel
from torchswarm.compiler.backends.triton.primitives import format_tuple
from torchswarm.compiler.ir.loop_program import Buffer, LoopProgram
from torchswarm.compiler.runtime.steps import TensorBinding

# The float32 elements in one 16-byte access. Triton vectorizes an access only if it can prove that the sizes
# and strides are multiples of this.
_VECTOR_LENGTH = 4


class KernelParameters:
    """The named parameters of the kernels for one sequence of loop programs, with their values.

    Sizes and strides are parameters and not constants, so one compiled kernel serves all sizes. The
    expressions that this class returns refer to two variables that the kernel must define: `run`, the index
    of the run, and `thread_block`, the index in the grid.

    Args:
        bindings: The caller's tensors, by name.
        active: An int32 flag for each run.
        row_count: The number of rows in each run.
        block_rows: The number of rows that a thread block processes at a time.
        thread_blocks_per_run: The number of thread blocks that divide the rows of each run.
    """

    def __init__(
        self,
        bindings: Mapping[str, TensorBinding],
        active: Tensor,
        row_count: int,
        block_rows: int,
        thread_blocks_per_run: int,
    ) -> None:
        self.run_count = len(active)
        self.thread_blocks_per_run = thread_blocks_per_run
        self._block_rows = block_rows
        self._bindings = bindings
        self._device = active.device
        self._pointers: dict[str, Tensor] = {"active": active}
        self._integers = {
            "run_count": self.run_count,
            "row_count": row_count,
            "block_rows": block_rows,
            "thread_blocks_per_run": thread_blocks_per_run,
            "iteration_count": 1,
        }
        self._binding_addresses: dict[str, str] = {}  # the pointer expression for each name in `bindings`
        self._signatures: dict[str, tuple[list[str], list[str]]] = {}  # each kernel's pointers and integers

    def add_program(self, program: LoopProgram) -> str:
        """Adds the program's parameters, and returns its phases' `buffers, arguments` as source text."""
        buffers = []
        for index, (buffer, dtype) in enumerate(zip(program.buffers, program.code.buffers, strict=True)):
            if buffer.name is not None:
                buffers.append(self._add_binding(buffer.name))
            elif buffer.data is not None:
                buffers.append(self._add_constant(program, index, buffer.data))
            else:
                buffers.append(self._add_scratch(buffer, dtype))

        lane_axis_lengths = {
            program.extents[statement.extents[statement.lane_axis]]
            for phase in program.code.phases
            for statement in phase.statements
            if len(statement.extents) > 1
        }
        arguments = []
        for argument in program.arguments:
            is_row_length = argument.dtype == torch.int64 and argument.value in lane_axis_lengths
            arguments.append(self._add_integer(argument.bits, hint_alignment=is_row_length))
        if not arguments:
            arguments.append("row_count")  # an unused element, so that the tuple is not empty
        return f"{format_tuple(buffers)}, {format_tuple(arguments)}"

    def emit_kernel(self, name: str, body: Sequence[str]) -> str:
        """Returns a kernel's source. It omits the parameters that `body` does not use, to launch faster."""
        identifiers = set(re.findall(r"\w+", " ".join(body)))
        pointers = [pointer for pointer in self._pointers if pointer in identifiers]
        integers = [integer for integer in self._integers if integer in identifiers]
        self._signatures[name] = (pointers, integers)
        return kernel.emit_kernel(name, pointers, integers, body)

    def set_iteration_count(self, iteration_count: int) -> None:
        self._integers["iteration_count"] = iteration_count

    def get_arguments(self, kernel_name: str) -> list[Tensor | int]:
        """Returns the current values of the parameters of a kernel from `emit_kernel`."""
        pointers, integers = self._signatures[kernel_name]
        return [*map(self._pointers.__getitem__, pointers), *map(self._integers.__getitem__, integers)]

    def _add_binding(self, name: str) -> str:
        """Returns the pointer expression for the current run's part of a bound tensor."""
        if name in self._binding_addresses:
            return self._binding_addresses[name]
        binding = self._bindings[name]
        tensor = binding.tensor
        address = self._add_pointer(tensor)
        run_axis = 0
        if binding.entry is not None:
            entry_indices = self._add_pointer(binding.entry)
            max_entry_index = self._add_integer(len(tensor) - 1)
            entry_index = f"tl.minimum(tl.maximum(tl.load({entry_indices} + run), 0), {max_entry_index})"
            address += f" + {entry_index} * {self._add_integer(tensor.stride(0))}"
            run_axis = 1
        if binding.per_run:
            shape = binding.shape
            has_aligned_rows = (
                tensor.is_floating_point() and len(shape) > 1 and shape[-1] % _VECTOR_LENGTH == 0
            )
            run_stride = self._add_integer(tensor.stride(run_axis), hint_alignment=has_aligned_rows)
            address += f" + run * {run_stride}"
        self._binding_addresses[name] = address
        return address

    def _add_constant(self, program: LoopProgram, buffer_index: int, data: Tensor) -> str:
        """Copies `data` to the device only once per program, because a copy would stall the stream."""
        key = (self._device, buffer_index)
        if key not in program.compiled:
            program.compiled[key] = data.to(self._device)
        return self._add_pointer(program.compiled[key])

    def _add_scratch(self, buffer: Buffer, dtype: torch.dtype) -> str:
        """Allocates an instance of `buffer` for each run or, if it is per row, for each thread block."""
        if buffer.per_row:
            instance_size = buffer.size * self._block_rows
            instance_count = self.run_count * self.thread_blocks_per_run
            instance_index = "thread_block"
        else:
            instance_size = buffer.size
            instance_count = self.run_count
            instance_index = "run"
        stride = triton.cdiv(instance_size, _VECTOR_LENGTH) * _VECTOR_LENGTH
        pointer = self._add_pointer(torch.empty(instance_count * stride, dtype=dtype, device=self._device))
        return f"{pointer} + {instance_index} * {self._add_integer(stride, hint_alignment=True)}"

    def _add_pointer(self, tensor: Tensor) -> str:
        name = f"pointer{len(self._pointers)}"
        self._pointers[name] = tensor
        return name

    def _add_integer(self, value: int, hint_alignment: bool = False) -> str:
        """Returns an expression for `value`.

        With `hint_alignment`, a multiple of `_VECTOR_LENGTH` is passed as the quotient and multiplied in the
        kernel, which proves its divisibility to the compiler.
        """
        name = f"integer{len(self._integers)}"
        if hint_alignment and value % _VECTOR_LENGTH == 0:
            self._integers[name] = value // _VECTOR_LENGTH
            return f"({name} * {_VECTOR_LENGTH})"
        self._integers[name] = value
        return name
