"""Emits and launches the kernels that call the phases of a sequence of loop programs.

Each group of phases must see all the stores of the previous group. There are two ways to ensure that:

- The fused kernel `run_iterations` gives each run one thread block, which executes whole iterations with
  barriers between the phases. The block's threads share one L1 cache, so they see each other's stores.
- The kernels `group0`, `group1`, ... are launched in turn, so thread blocks never wait for each other. A
  large reduction outside the rows has a kernel of its own, in which several thread blocks divide its outputs.

Triton compiles a kernel at its first launch, so only the kernels that are used get compiled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchswarm.compiler.backends.triton import kernel
from torchswarm.compiler.backends.triton.parameters import KernelParameters
from torchswarm.compiler.backends.triton.phases import get_segment_function, split_phase
from torchswarm.compiler.backends.triton.primitives import indent_lines
from torchswarm.compiler.backends.triton.statements import PHASE_PARAMETERS
from torchswarm.compiler.ir.loop_program import LoopProgram, group_phases

# The warps in a thread block of a group's kernel. `tiles.TILE_SIZE` is sized for this count.
_GROUP_WARP_COUNT = 4
# The warps in a thread block of the fused kernel: the most at which each thread can use all 255 registers.
_FUSED_WARP_COUNT = 8
# The thread blocks of one run in a distributed statement: a few for each multiprocessor of a large GPU.
_MAX_PART_COUNT = 512

_FUSED_KERNEL_NAME = "run_iterations"
# The start of every kernel, which assigns all the rows of one run to the thread block.
_PROLOGUE = (
    "thread_block = tl.program_id(0).to(tl.int64)",
    "run = thread_block",
    "first_row = thread_block * 0",
    "end_row = thread_block * 0 + row_count",
    "part = 0",
    "part_count = 1",
)
_IS_RUN_ACTIVE = "(tl.load(active + run) != 0)"


class _GroupKernel(NamedTuple):
    calls: list[str]
    by_rows: bool
    part_count: int  # as in `Segment`


class KernelSet:
    """The fused kernel and the groups' kernels for `programs`, bound to the values in `parameters`."""

    def __init__(self, programs: Sequence[LoopProgram], parameters: KernelParameters) -> None:
        self._parameters = parameters
        operands = [parameters.add_program(program) for program in programs]

        functions = {}
        self._groups: list[_GroupKernel] = []
        for group in group_phases(programs):
            can_extend_kernel = False
            for program_index, phase_index in group.calls:
                for segment in split_phase(programs[program_index], phase_index):
                    name = f"program{program_index}_{segment.name}"
                    functions[name] = get_segment_function(programs[program_index], segment)
                    if segment.part_count or not can_extend_kernel:
                        self._groups.append(_GroupKernel([], group.by_rows, segment.part_count))
                    call = f"{name}({operands[program_index]}, {', '.join(PHASE_PARAMETERS[2:])})"
                    self._groups[-1].calls.append(call)
                    can_extend_kernel = not segment.part_count

        all_calls = itertools.chain.from_iterable(group.calls for group in self._groups)
        source = parameters.emit_kernel(_FUSED_KERNEL_NAME, _emit_fused_body(all_calls))
        for index, kernel_group in enumerate(self._groups):
            source += parameters.emit_kernel(f"group{index}", _emit_group_body(kernel_group))
        self._module = kernel.load_module(source, **functions)

    def launch_fused(self, iterations: int) -> None:
        """Runs `iterations` iterations in one launch."""
        parameters = self._parameters
        parameters.set_iteration_count(iterations)
        function = getattr(self._module, _FUSED_KERNEL_NAME)
        arguments = parameters.get_arguments(_FUSED_KERNEL_NAME)
        launch = kernel.KernelLaunch(function, parameters.run_count, arguments, _FUSED_WARP_COUNT)
        launch()

    def launch_groups(self) -> None:
        """Runs one iteration, with one launch for each group of phases."""
        for launch in self._group_launches:
            launch()

    @functools.cached_property
    def _group_launches(self) -> list[kernel.KernelLaunch]:
        parameters = self._parameters
        launches = []
        for index, group in enumerate(self._groups):
            name = f"group{index}"
            grid_size = parameters.run_count
            if group.by_rows:
                grid_size *= parameters.thread_blocks_per_run
            elif group.part_count:
                grid_size *= min(group.part_count, _MAX_PART_COUNT)
            function = getattr(self._module, name)
            arguments = parameters.get_arguments(name)
            launches.append(kernel.KernelLaunch(function, grid_size, arguments, _GROUP_WARP_COUNT))
        kernel.compile_concurrently(launches)
        return launches


def _emit_fused_body(calls: Iterable[str]) -> list[str]:
    """Returns a loop that makes `calls` once per iteration, while the thread block's run is active."""
    loop_body = [
        # The shift always gives 0, but the compiler cannot prove that. So it does not hoist the addresses,
        # which depend on these two variables, out of the loop, where they would occupy registers.
        "first_row = remaining_iterations >> 32",
        "run = thread_block + first_row",
        *calls,
        "remaining_iterations -= 1",
    ]
    return [
        *_PROLOGUE,
        "remaining_iterations = first_row + iteration_count",
        f"while (remaining_iterations > 0) & {_IS_RUN_ACTIVE}:",
        *indent_lines(loop_body),
    ]


def _emit_group_body(group: _GroupKernel) -> list[str]:
    if group.by_rows:
        return _emit_row_parallel_body(group.calls)
    assignments = []
    if group.part_count:
        assignments = [
            "part_count = tl.num_programs(0) // run_count",
            "part = thread_block % part_count",
            "run = thread_block // part_count",
        ]
    return [*_PROLOGUE, *assignments, f"if {_IS_RUN_ACTIVE}:", *indent_lines(group.calls)]


def _emit_row_parallel_body(calls: Iterable[str]) -> list[str]:
    """Returns a grid-stride loop that makes `calls` on each of the thread block's blocks of rows."""
    loop_body = [
        "end_row = tl.minimum(first_row + block_rows, row_count)",
        *calls,
        "first_row += thread_blocks_per_run * block_rows",
    ]
    return [
        *_PROLOGUE,
        "run = thread_block // thread_blocks_per_run",
        "first_row = thread_block % thread_blocks_per_run * block_rows",
        f"while (first_row < row_count) & {_IS_RUN_ACTIVE}:",
        *indent_lines(loop_body),
    ]
