"""A traced function as loops over buffers, from which each back end generates its own code."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import INDEX_DTYPE, Argument, Node, ScalarProgram


class Store(NamedTuple):
    """A write of one element. `target` and `value` are indices into `LoopCode.nodes`."""

    target: int  # a "load" node, which gives the buffer and the offset
    value: int
    reduction: str | None  # the primitive that reduces `value` over the statement's last axis


class Statement(NamedTuple):
    """A loop nest, with one loop for each "axis" node. `extents` and `condition` are node indices."""

    extents: tuple[int, ...]
    row_axis: int | None  # the loop that covers only the caller's block of rows
    reduces: bool  # whether the last axis is reduced
    lane_axis: int  # the best axis to vectorize
    condition: int | None  # nothing is stored where this is false; it is constant along `lane_axis`
    stores: tuple[Store, ...]


class Phase(NamedTuple):
    """Statements that run in parallel on blocks of rows if `by_rows`, and otherwise on one worker."""

    by_rows: bool
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class LoopCode:
    """The part of a program that is compiled. Sizes and floats are arguments, so one kernel serves all."""

    nodes: tuple[Node, ...]
    buffers: tuple[torch.dtype, ...]
    guard: int | None  # a boolean node; a run is skipped if its value is false
    phases: tuple[Phase, ...]
    compiled: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)  # the back ends' cache

    @functools.cached_property
    def axes(self) -> list[int]:
        """A bit mask for each node, in which bit k is set if the node depends on the loop counter k."""
        masks: list[int] = []
        for node in self.nodes:
            mask = 1 << node.value if node.op == "axis" else 0
            for arg in node.args:
                mask |= masks[arg]
            masks.append(mask)
        return masks

    def get_dependencies(self, roots: Iterable[int], skip_unlikely: bool = False) -> list[int]:
        """Returns the node indices `roots` and all that they depend on, in topological order.

        With `skip_unlikely`, the unlikely operand of a "where_unlikely" node does not count as a dependency.
        """
        dependencies = set(roots)
        for index in range(max(dependencies, default=0), -1, -1):
            if index not in dependencies:
                continue
            node = self.nodes[index]
            if skip_unlikely and node.op == "where_unlikely":
                condition, _, likely_value = node.args
                dependencies.update((condition, likely_value))
            else:
                dependencies.update(node.args)
        return sorted(dependencies)

    def get_phase_buffers(self, phase_index: int) -> list[int]:
        """Returns the indices of the buffers that a phase or the guard reads or writes."""
        roots = [self.guard]
        for statement in self.phases[phase_index].statements:
            roots.append(statement.condition)
            for store in statement.stores:
                roots += [store.target, store.value]
        dependencies = self.get_dependencies(root for root in roots if root is not None)
        nodes = [self.nodes[index] for index in dependencies]
        return sorted({node.value for node in nodes if node.op == "load"})

    def has_unit_stride(self, node_index: int, axis: int) -> bool:
        """Returns whether the offset `node_index` increases by 1 with each step along `axis`."""
        node = self.nodes[node_index]
        varying_args = [arg for arg in node.args if self.axes[arg] >> axis & 1]
        if len(varying_args) == 1:
            (arg,) = varying_args
            if node.op == "add" or (node.op == "sub" and arg == node.args[0]):
                return self.has_unit_stride(arg, axis)
        return node.op == "axis" and node.value == axis


class Buffer(NamedTuple):
    """A tensor of the caller (`name`), a constant (`data`), or otherwise scratch memory."""

    name: str | None = None
    data: Tensor | None = None
    shape: tuple[int, ...] = ()  # of scratch memory
    per_row: bool = False  # whether the scratch memory lasts for one block, and has `shape` for each row

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_equivalent(self, other: Buffer) -> bool:
        if self.data is not None and other.data is not None:
            return self.data.nan_to_num().equal(other.data.nan_to_num())
        return self == other


class PhaseAccess(NamedTuple):
    """The named tensors that a phase accesses, which determine where barriers are needed."""

    writes: frozenset[str]
    cross_row_reads: frozenset[str]  # read at a row other than the one that is being computed


class WorkSize(NamedTuple):
    """The number of elements in a program's largest statement."""

    per_row: int  # for one row, among the phases that are parallel over rows
    other: int  # among the other phases


class CustomKernel(NamedTuple):
    """A function that is written for one back end. It takes `arrays`, `sizes` and `programs` by keyword."""

    function: Any  # generates LLVM IR, or is a Triton function
    arrays: Mapping[str, Array]
    sizes: Mapping[str, int]
    programs: Mapping[str, ScalarProgram]  # without run-time arguments
    by_rows: bool  # whether `function` also takes a range of rows, `first` and `end`

    @property
    def identity(self) -> str:
        """Text that identifies the generated code in the kernel cache."""
        return f"{self.function.__module__}.{self.function.__name__} {self.programs}"


@dataclass(frozen=True, eq=False)
class LoopProgram:
    """A function of one run: its code, with the sizes and numbers that the code is called with.

    With `custom_kernel`, that kernel is the only phase.
    """

    code: LoopCode
    arguments: tuple[Argument, ...]
    buffers: tuple[Buffer, ...]
    accesses: tuple[PhaseAccess, ...]  # one for each phase
    extents: Mapping[int, int]  # of each loop, by node index; a loop over rows counts as 1
    rows: int  # the row count that the program was traced with
    custom_kernel: CustomKernel | None = None
    compiled: dict[Any, Any] = field(default_factory=dict)  # the back ends' cache for these sizes

    def replace_sizes(self, actual_sizes: Mapping[int, int]) -> LoopProgram:
        """Returns a copy in which each placeholder size is replaced by `actual_sizes[placeholder]`."""

        def resolve_size(size: Any) -> Any:
            return actual_sizes.get(size, size)

        def resolve_argument(argument: Argument) -> Argument:
            if argument.dtype != INDEX_DTYPE:
                return argument
            return Argument(INDEX_DTYPE, resolve_size(argument.value))

        def resolve_buffer(buffer: Buffer) -> Buffer:
            return buffer._replace(shape=tuple(map(resolve_size, buffer.shape)))

        return replace(
            self,
            arguments=tuple(map(resolve_argument, self.arguments)),
            buffers=tuple(map(resolve_buffer, self.buffers)),
            extents={index: resolve_size(extent) for index, extent in self.extents.items()},
            rows=resolve_size(self.rows),
            compiled={},
        )

    def wrap_custom_kernel(self, kernel: CustomKernel) -> LoopProgram:
        """Returns a program that runs `kernel` under this program's guard.

        The kernel's buffers and arguments follow those of the guard.
        """
        arrays = kernel.arrays.values()
        names = frozenset(str(array.name) for array in arrays)
        guard_names = frozenset(buffer.name for buffer in self.buffers if buffer.name is not None)
        dtypes = (*self.code.buffers, *(array.dtype for array in arrays))
        return LoopProgram(
            code=LoopCode(self.code.nodes, dtypes, self.code.guard, (Phase(kernel.by_rows, ()),)),
            arguments=(*self.arguments, *(Argument(INDEX_DTYPE, size) for size in kernel.sizes.values())),
            buffers=(*self.buffers, *(Buffer(array.name) for array in arrays)),
            accesses=(PhaseAccess(names, names | guard_names),),
            extents={},
            rows=self.rows,
            custom_kernel=kernel,
        )

    def get_kernel_keywords(self, buffers: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        """Returns the custom kernel's keyword arguments, from a back end's buffers and arguments."""
        assert self.custom_kernel is not None
        array_names = self.custom_kernel.arrays
        size_names = self.custom_kernel.sizes
        keywords = dict(zip(array_names, buffers[-len(array_names) :], strict=True))
        keywords.update(zip(size_names, arguments[-len(size_names) :], strict=True))
        return keywords

    @functools.cached_property
    def work(self) -> WorkSize:
        per_row = 0
        other = 0
        for phase in self.code.phases:
            for statement in phase.statements:
                size = math.prod(self.extents[index] for index in statement.extents)
                if phase.by_rows:
                    per_row = max(per_row, size)
                else:
                    other = max(other, size)
        return WorkSize(per_row, other)

    def is_equivalent(self, other: LoopProgram) -> bool:
        """Returns whether both programs have the same code, arguments and buffers."""
        if self.code != other.code or self.arguments != other.arguments:
            return False
        return all(map(Buffer.is_equivalent, self.buffers, other.buffers))


class PhaseCall(NamedTuple):
    """One phase of one program in a sequence of programs."""

    program_index: int
    phase_index: int


class PhaseGroup(NamedTuple):
    """Consecutive phases with no barrier between them.

    With `by_rows`, all the phases run on one block of rows before the next, while the block is in the cache.
    """

    by_rows: bool
    calls: list[PhaseCall]


def group_phases(programs: Sequence[LoopProgram]) -> list[PhaseGroup]:
    """Splits the phases of consecutive programs into groups, which barriers separate."""
    groups: list[PhaseGroup] = []
    writes: set[str] = set()
    cross_row_reads: set[str] = set()
    for program_index, program in enumerate(programs):
        for phase_index, phase in enumerate(program.code.phases):
            access = program.accesses[phase_index]
            has_hazard = (
                phase_index > 0
                or not writes.isdisjoint(access.cross_row_reads)
                or not cross_row_reads.isdisjoint(access.writes)
            )
            if not groups or groups[-1].by_rows != phase.by_rows or (phase.by_rows and has_hazard):
                groups.append(PhaseGroup(phase.by_rows, []))
                writes.clear()
                cross_row_reads.clear()
            groups[-1].calls.append(PhaseCall(program_index, phase_index))
            writes |= access.writes
            cross_row_reads |= access.cross_row_reads
    return groups
