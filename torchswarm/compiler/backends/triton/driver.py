"""Launches loop programs on a GPU: small runs as one fused kernel, and large runs as one kernel per group.

`entry_points` describes the two kinds of kernel.

The constants below define a small run, whose objective must also be fused. A large run takes three launches
per iteration, and two more for the dynamic topology. The default controller takes about 25, which compile in
about 30 s on one thread. Kernels are compiled per objective, network and tile shape, of which there are
eight. Division and square roots are correctly rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
import triton
from torch import Tensor

from torchswarm.compiler.backends.triton.entry_points import KernelSet
from torchswarm.compiler.backends.triton.graphs import GraphReplayer
from torchswarm.compiler.backends.triton.parameters import KernelParameters
from torchswarm.compiler.backends.triton.tiles import TILE_SIZE
from torchswarm.compiler.ir.loop_program import LoopProgram, group_phases
from torchswarm.compiler.runtime.steps import TensorBinding

# Up to this many elements in a run's largest statement, one thread block should finish an iteration sooner
# than several launches would. An estimate.
_SMALL_RUN_ELEMENTS = 4096
# The same limit for a batch of at least `_SATURATING_RUN_COUNT` runs. An estimate.
_SMALL_RUN_ELEMENTS_WHEN_SATURATED = 32768
# The number of runs that occupies every multiprocessor of a large GPU with one thread block per run.
_SATURATING_RUN_COUNT = 128
# The maximum number of groups in the fused kernel, which takes far longer to compile than the groups'
# separate kernels do. An estimate.
_MAX_FUSED_GROUPS = 20
# The maximum number of iterations in one launch, because a GPU that drives a display terminates kernels that
# run for seconds. An estimate.
_MAX_ITERATIONS_PER_LAUNCH = 1024
# Beyond this grid size, each thread block processes several blocks of rows and reuses its scratch memory.
# An estimate.
_MAX_GRID_SIZE = 4096
# The number of tiles in a block of rows. An estimate.
_TILES_PER_ROW_BLOCK = 2
# The minimum number of rows in a block, unless the run has fewer. An estimate.
_MIN_BLOCK_ROWS = 2


class TritonLauncher:
    """Runs a sequence of loop programs on fixed tensors."""

    def __init__(
        self,
        programs: Sequence[LoopProgram],
        bindings: Mapping[str, TensorBinding],
        active: Tensor,
        row_count: int,
    ) -> None:
        self._replayer: GraphReplayer | None = None
        if _should_fuse(programs, len(active), row_count):
            parameters = KernelParameters(
                bindings, active, row_count, block_rows=row_count, thread_blocks_per_run=1
            )
            self._kernels = KernelSet(programs, parameters)
        else:
            self._kernels = _build_row_parallel_kernels(programs, bindings, active, row_count)
            self._replayer = GraphReplayer(self._kernels.launch_groups, active.device)

    def __call__(self, iterations: int = 1) -> None:
        """Runs the programs `iterations` times for each run, or until the run becomes inactive."""
        if self._replayer is not None:
            self._replayer(iterations)
            return
        for completed_iterations in range(0, iterations, _MAX_ITERATIONS_PER_LAUNCH):
            self._kernels.launch_fused(min(iterations - completed_iterations, _MAX_ITERATIONS_PER_LAUNCH))


def _should_fuse(programs: Sequence[LoopProgram], run_count: int, row_count: int) -> bool:
    """Whether to give each run one thread block of the fused kernel."""
    if row_count == 0:
        return True
    element_count = max(max(row_count * program.work.per_row, program.work.other) for program in programs)
    is_saturated = run_count >= _SATURATING_RUN_COUNT
    max_element_count = _SMALL_RUN_ELEMENTS_WHEN_SATURATED if is_saturated else _SMALL_RUN_ELEMENTS
    return element_count <= max_element_count and len(group_phases(programs)) <= _MAX_FUSED_GROUPS


def _build_row_parallel_kernels(
    programs: Sequence[LoopProgram], bindings: Mapping[str, TensorBinding], active: Tensor, row_count: int
) -> KernelSet:
    """Returns kernels that divide the rows of each run among several thread blocks."""
    row_elements = triton.next_power_of_2(max(1, *(program.work.per_row for program in programs)))
    block_rows = max(_TILES_PER_ROW_BLOCK * TILE_SIZE // row_elements, _MIN_BLOCK_ROWS)
    block_rows = min(block_rows, row_count)
    thread_blocks_per_run = min(triton.cdiv(row_count, block_rows), triton.cdiv(_MAX_GRID_SIZE, len(active)))
    return KernelSet(
        programs, KernelParameters(bindings, active, row_count, block_rows, thread_blocks_per_run)
    )


def create_launcher(
    programs: Sequence[LoopProgram], bindings: Mapping[str, TensorBinding], active: Tensor, row_count: int
) -> TritonLauncher:
    """Returns a launcher that runs `programs` in order. `active` is an int32 flag for each run."""
    return TritonLauncher(programs, bindings, active, row_count)


def create_repeater(launch_iteration: Callable[[], None], active: Tensor) -> Callable[[int], None]:
    """Returns a function that makes the launches a given number of times, by replaying a CUDA graph."""
    # One iteration may be thousands of launches, if a very wide policy is launched step by step.
    return GraphReplayer(launch_iteration, active.device, long_graph_iterations=1)


def run_once(program: LoopProgram, row_count: int, tensors: Mapping[str, Tensor]) -> None:
    """Runs `program` once, as a single run, on contiguous tensors with any number of rows."""
    device = next(iter(tensors.values())).device
    active_key = (device, "active")
    if active_key not in program.compiled:
        program.compiled[active_key] = torch.ones(1, dtype=torch.int32, device=device)
    bindings = {name: TensorBinding(tensor.view(-1), per_run=False) for name, tensor in tensors.items()}
    kernels = _build_row_parallel_kernels([program], bindings, program.compiled[active_key], row_count)
    kernels.launch_groups()
