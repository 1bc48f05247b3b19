"""Emits the statements of a loop program as Triton loops over two-dimensional tiles.

Triton may replicate a value across several threads, of which only one stores it. So a barrier separates the
loads from the stores to the caller's tensors, and another barrier ends each statement.

For the loop along axis k, the generated code has these variables: `step{k}` counts the loop's iterations,
`axis{k}` holds the indices, and `mask{k}` is true for the indices of a tile that are in range.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchswarm.compiler.backends.loop_nest import count_output_axes, get_condition_at_depth, get_store_inputs
from torchswarm.compiler.backends.triton.primitives import (
    INDENT,
    emit_literal,
    emit_node,
    emit_primitive,
    format_variable,
)
from torchswarm.compiler.backends.triton.tiles import choose_tile_shape, is_distributed
from torchswarm.compiler.ir.loop_program import LoopProgram, Statement
from torchswarm.compiler.ir.scalars import get_identity_element

# The parameters of every generated statement and phase. A distributed statement computes every
# `part_count`-th tile along its first axis, from the tile with the index `part`.
PHASE_PARAMETERS = ("buffers", "arguments", "first_row", "end_row", "block_rows", "part", "part_count")
BARRIER = "tl.debug_barrier()"


class _Accumulator(NamedTuple):
    """The tile in which one store's reduction is accumulated."""

    name: str
    op: str
    dtype: torch.dtype
    value_index: int  # of the node that is reduced


class TritonStatementEmitter:
    """Emits one function's body. Each node is hoisted to the outermost loop that can compute it.

    Nodes are identified by their index in `program.code.nodes`.

    Attributes:
        lines: The source that has been emitted so far.
    """

    def __init__(self, program: LoopProgram) -> None:
        self._program = program
        self._code = program.code
        self.lines: list[str] = []
        self._indent_level = 0
        self._emitted_nodes: set[int] = set()  # those whose variables are in scope
        self._open_axes: set[int] = set()
        self._tile_shape: dict[int, int] = {}  # from `choose_tile_shape`

    def emit_statement(self, statement: Statement) -> None:
        self._tile_shape = choose_tile_shape(self._program, statement)
        roots = get_store_inputs(statement, self._code)
        with contextlib.ExitStack() as scopes:
            for depth in range(count_output_axes(statement) + 1):
                if depth > 0:
                    scopes.enter_context(self._emit_axis_loop(statement, axis=depth - 1))
                condition = get_condition_at_depth(statement, self._code, depth)
                if condition is not None:
                    scopes.enter_context(self._emit_if(condition))
                self.emit_ready_nodes(roots)
            self._emit_stores(statement)
        self._emit_line(BARRIER)

    def emit_ready_nodes(self, roots: Iterable[int]) -> None:
        """Emits the roots and their dependencies, except those that depend on a loop that is not open."""
        unopened_axes = ~sum(1 << axis for axis in self._open_axes)
        for index in self._code.get_dependencies(roots):
            if index not in self._emitted_nodes and not self._code.axes[index] & unopened_axes:
                self._emitted_nodes.add(index)
                self._emit_line(f"{format_variable(index)} = {self._format_node(index)}")

    # Tiles

    def _format_mask(self, index: int) -> str | None:
        """Returns the mask for a node's elements, or None if the node depends on no tiled axis."""
        masks = [f"mask{axis}" for axis in self._tile_shape if self._code.axes[index] & (1 << axis)]
        return " & ".join(masks) if masks else None

    # Control flow

    def _emit_line(self, line: str) -> None:
        self.lines.append(INDENT * self._indent_level + line)

    @contextlib.contextmanager
    def _emit_scope(self, header: str) -> Iterator[None]:
        """Opens an indented block. The nodes that are emitted inside go out of scope at its end."""
        self._emit_line(header)
        outer_nodes = set(self._emitted_nodes)
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self._emitted_nodes = outer_nodes

    @contextlib.contextmanager
    def _emit_if(self, condition: int) -> Iterator[None]:
        """Opens a branch. A condition that varies within the tile is also merged into the tile's masks."""
        self.emit_ready_nodes([condition])
        test = format_variable(condition)
        if self._format_mask(condition) is not None:
            for axis in self._tile_shape.keys() & self._open_axes:
                self._emit_line(f"mask{axis} = mask{axis} & {test}")
                test = f"tl.max(mask{axis}.to(tl.int32)) > 0"
        with self._emit_scope(f"if {test}:"):
            yield

    @contextlib.contextmanager
    def _emit_axis_loop(self, statement: Statement, axis: int) -> Iterator[None]:
        """Opens the loop along `axis`, which advances by one tile or, on an untiled axis, by one element."""
        position = f"step{axis} * {self._tile_shape.get(axis, 1)}"
        if axis == statement.row_axis:
            position = f"first_row + {position}"
            end = "end_row"
        else:
            self.emit_ready_nodes([statement.extents[axis]])
            end = format_variable(statement.extents[axis])

        is_divided = axis == 0 and is_distributed(self._program, statement)
        self._emit_line(f"step{axis} = tl.full((), 0, tl.int64){' + part' if is_divided else ''}")
        with self._emit_scope(f"while {position} < {end}:"):
            self._open_axes.add(axis)
            if axis in self._tile_shape:
                *_, lane_axis = self._tile_shape
                expansion = "[None, :]" if axis == lane_axis else "[:, None]"
                self._emit_line(
                    f"axis{axis} = {position} + tl.arange(0, {self._tile_shape[axis]}){expansion}"
                )
                self._emit_line(f"mask{axis} = axis{axis} < {end}")
            else:
                self._emit_line(f"axis{axis} = {position}")
            yield
            self._emit_line(f"step{axis} += {'part_count' if is_divided else 1}")
            self._open_axes.remove(axis)

    # Nodes and stores

    def _format_node(self, index: int) -> str:
        node = self._code.nodes[index]
        if node.op == "load":
            address = self._format_address(index)
            mask = self._format_mask(index)
            return f"tl.load({address})" if mask is None else f"tl.load({address}, {mask}, 0)"
        if node.op == "axis":
            return f"axis{node.value}"
        if node.op == "first":
            return "first_row"
        if node.op == "block":
            return "block_rows"
        return emit_node(node)

    def _format_address(self, load_index: int) -> str:
        """Returns the pointer expression of a "load" node."""
        node = self._code.nodes[load_index]
        return f"buffers[{node.value}] + {format_variable(node.args[0])}"

    def _emit_stores(self, statement: Statement) -> None:
        """Stores the statement's results, inside the loops along all of its output axes."""
        if statement.reduces:
            results = self._emit_reduction(statement)
        else:
            results = [format_variable(store.value) for store in statement.stores]

        buffer_indices = [self._code.nodes[store.target].value for store in statement.stores]
        if any(self._program.buffers[index].name for index in buffer_indices):
            self._emit_line(BARRIER)
        is_full_reduction = statement.reduces and count_output_axes(statement) == 0
        for store, result in zip(statement.stores, results, strict=True):
            address = self._format_address(store.target)
            if is_full_reduction:  # the result is a 1 x 1 tile, and the pointer must have the same shape
                address += " + tl.zeros((1, 1), tl.int32)"
            self._emit_line(f"tl.store({address}, {result}, {self._format_mask(store.target)})")

    # Reductions

    def _emit_reduction(self, statement: Statement) -> list[str]:
        """Emits the loop along the statement's last axis, and returns the variable of each store's result."""
        axis = len(statement.extents) - 1
        is_across_lanes = axis in self._tile_shape
        *heights, width = self._tile_shape.values()
        height = math.prod(heights)  # 1 if only the lane axis is tiled
        accumulators = self._emit_accumulators(statement, height, width)

        with self._emit_axis_loop(statement, axis):
            self.emit_ready_nodes(accumulator.value_index for accumulator in accumulators)
            for name, op, dtype, value_index in accumulators:
                updated = emit_primitive(op, dtype, name, format_variable(value_index))
                if is_across_lanes:
                    updated = f"tl.where(mask{axis}, {updated}, {name})"
                self._emit_line(f"{name} = {updated}")

        if is_across_lanes:
            for accumulator in accumulators:
                if accumulator.op in ("add", "mul"):
                    self._emit_pairwise_reduction(accumulator, height, width)
                else:
                    self._emit_extremum_reduction(accumulator)
        return [accumulator.name for accumulator in accumulators]

    def _emit_accumulators(self, statement: Statement, height: int, width: int) -> Sequence[_Accumulator]:
        """Initializes one tile for each store with the identity element of the store's reduction."""
        accumulators = []
        for store_index, store in enumerate(statement.stores):
            name = f"accumulator{store_index}"
            op = str(store.reduction)
            dtype = self._code.nodes[store.target].dtype
            identity = emit_literal(get_identity_element(op, dtype), dtype)
            self._emit_line(f"{name} = tl.broadcast_to({identity}, ({height}, {width}))")
            accumulators.append(_Accumulator(name, op, dtype, store.value))
        return accumulators

    def _emit_pairwise_reduction(self, accumulator: _Accumulator, height: int, width: int) -> None:
        """Sums or multiplies the lanes in pairs, as a wide reduction's rounding depends on the layout."""
        name = accumulator.name
        while width > 1:
            width //= 2
            pairs = f"tl.reshape({name}, ({height}, {width}, 2))"
            if accumulator.op == "add":
                self._emit_line(f"{name} = tl.sum({pairs}, 2)")
            else:
                self._emit_line(f"{name}_left, {name}_right = tl.split({pairs})")
                self._emit_line(f"{name} = {name}_left * {name}_right")

    def _emit_extremum_reduction(self, accumulator: _Accumulator) -> None:
        """Reduces the lanes with "minimum", "maximum", or their boolean forms "and" and "or"."""
        name = accumulator.name
        function = "tl.min" if accumulator.op in ("minimum", "and") else "tl.max"
        if accumulator.dtype == torch.bool:
            result = f"{function}({name}.to(tl.int32), 1, keep_dims=True) != 0"
        else:
            result = f"{function}({name}, 1, keep_dims=True)"
        if accumulator.dtype.is_floating_point:
            has_nan = f"tl.max(({name} != {name}).to(tl.int32), 1, keep_dims=True) > 0"
            result = f"tl.where({has_nan}, {emit_literal(math.nan, accumulator.dtype)}, {result})"
        self._emit_line(f"{name} = {result}")
