"""Emits the statements of a loop program as SIMD loop nests."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory, Variable
from torchswarm.compiler.backends.llvm.jit import get_register_bytes
from torchswarm.compiler.backends.llvm.primitives import NodeEmitter, emit_primitive
from torchswarm.compiler.backends.llvm.values import I32, I64, LLVM_TYPES, Value
from torchswarm.compiler.backends.loop_nest import count_output_axes, get_condition_at_depth, get_store_inputs
from torchswarm.compiler.ir.loop_program import LoopCode, LoopProgram, Statement, Store
from torchswarm.compiler.ir.scalars import get_identity_element

# The lane count of reductions and of vectors across rows: one AVX-512 register of float32. It is the same on
# every processor, so the order of a sum is too.
DEFAULT_LANE_COUNT = 16
# The lane counts for rows of at most these lengths.
_SHORT_ROW_LANE_COUNTS = (4, 8)
# The lane count of a flattened loop. Several registers at a time hide the latency of a long dependency chain,
# such as a hash. Chosen empirically.
_FLATTENED_LANE_COUNT = 64
# The accumulators of a float sum, which are used in rotation to hide the add latency. Chosen empirically.
_SUM_ACCUMULATOR_COUNT = 3


def choose_lane_count(statement: Statement, program: LoopProgram) -> int:
    """Returns the vector width for `statement`.

    Short rows get narrow vectors. That does not change a sum, because the omitted lanes would hold zeros.
    """
    if not statement.extents:
        return DEFAULT_LANE_COUNT
    is_across_rows = statement.lane_axis == statement.row_axis
    if statement.reduces or is_across_rows:
        max_lane_count = DEFAULT_LANE_COUNT
    else:
        # With one register, the last vector of a row wastes fewer lanes, and masks need no packing.
        stored_sizes = [program.code.nodes[store.target].dtype.itemsize for store in statement.stores]
        element_bytes = 8 if 8 in stored_sizes else 4
        max_lane_count = get_register_bytes() // element_bytes

    length = program.rows if is_across_rows else program.extents[statement.extents[statement.lane_axis]]
    for lane_count in _SHORT_ROW_LANE_COUNTS:
        if length <= lane_count < max_lane_count:
            return lane_count
    return max_lane_count


class PhaseOperands(NamedTuple):
    """The memory and the block of rows on which one call of a phase operates."""

    arguments: Memory  # the `bits` of each run-time argument
    buffers: Mapping[int, Memory]  # by index in `LoopProgram.buffers`
    first_row: Value
    end_row: Value  # exclusive
    block_rows: Value  # the upper limit of `end_row - first_row`


class LLVMStatementEmitter:
    """Emits the statements of one phase. Each node is hoisted to the outermost loop that can compute it.

    Nodes are identified by their index in `code.nodes`.
    """

    def __init__(self, builder: FunctionBuilder, code: LoopCode, operands: PhaseOperands) -> None:
        self._builder = builder
        self._code = code
        self._operands = operands
        self._node_emitter = NodeEmitter(builder, code.nodes, operands.arguments)
        # The nodes that are already computed at the current position.
        self._values: dict[int, Value] = {}
        # The counter of each open loop, by axis. For the vectorized loop, this is the first lane's index.
        self._counters: dict[int, Value] = {}
        # The vector of each lane's index, for each vectorized axis.
        self._lane_indices: dict[int, Value] = {}
        self._lane_count = DEFAULT_LANE_COUNT
        # The number of elements that remain in the vectorized loop. Lanes beyond it are inactive.
        self._active_count = operands.end_row

    def emit_value(self, index: int) -> Value:
        """Returns the value of a node, and emits the node and its dependencies if necessary."""
        self._emit_ready_nodes([index])
        return self._values[index]

    def emit_statement(self, statement: Statement, lane_count: int) -> None:
        self._lane_count = lane_count
        self._values = {}
        self._counters = {}
        self._lane_indices = {}
        self._emit_loop_body(statement, depth=0)

    # Loop nests

    def _emit_loop_body(self, statement: Statement, depth: int) -> None:
        """Emits the code inside the statement's first `depth` loops, which are open."""
        with contextlib.ExitStack() as scopes:
            condition = get_condition_at_depth(statement, self._code, depth)
            if condition is not None:
                scopes.enter_context(self._builder.emit_if(self.emit_value(condition)))
            self._emit_ready_nodes(get_store_inputs(statement, self._code))
            if self._can_flatten(statement):
                self._emit_flattened_loop(statement)
            elif depth < count_output_axes(statement):
                with self._emit_axis_loop(statement, depth):
                    self._emit_loop_body(statement, depth + 1)
            else:
                self._emit_stores(statement)

    def _emit_loop_bounds(self, statement: Statement, axis: int) -> tuple[Value, Value]:
        if axis == statement.row_axis:
            return self._operands.first_row, self._operands.end_row
        return self._builder.constant(0), self.emit_value(statement.extents[axis])

    @contextlib.contextmanager
    def _emit_axis_loop(self, statement: Statement, axis: int) -> Iterator[None]:
        """Opens the loop along `axis`. The values that are computed inside go out of scope at its end."""
        builder = self._builder
        start, end = self._emit_loop_bounds(statement, axis)
        is_vectorized = axis == statement.lane_axis
        outer_values = dict(self._values)
        with contextlib.ExitStack() as loops:
            step = self._lane_count if is_vectorized else 1
            if axis == statement.lane_axis - 1 and not statement.reduces:
                # Visit alternate rows in two passes. A row's last vector overlaps the next row, whose loads
                # would otherwise stall until that store completes.
                start = loops.enter_context(builder.emit_loop(start, start + 2))
                step = 2
            counter = loops.enter_context(builder.emit_loop(start, end, step))
            self._counters[axis] = counter
            if is_vectorized:
                self._lane_indices[axis] = builder.make_lane_indices(counter, self._lane_count)
                self._active_count = end - counter
            yield
        self._values = outer_values
        del self._counters[axis]

    def _emit_stores(self, statement: Statement) -> None:
        """Stores the statement's results, inside the loops along all of its output axes."""
        if statement.reduces:
            results = self._emit_reduction(statement)
        else:
            results = [self._values[store.value] for store in statement.stores]
        buffers = [self._get_target_buffer(store) for store in statement.stores]
        offsets = [self._emit_first_lane(self._get_offset_node(store)) for store in statement.stores]

        if not statement.extents or statement.lane_axis == count_output_axes(statement):
            # There is no loop, or the lanes have been reduced, so the results are scalars.
            for buffer, offset, result in zip(buffers, offsets, results, strict=True):
                buffer[offset] = result
            return
        for active_count in self._builder.branch_on_full_vector(self._lane_count, self._active_count):
            for buffer, offset, result in zip(buffers, offsets, results, strict=True):
                buffer.store(offset, result.broadcast(self._lane_count), active_count)

    def _get_target_buffer(self, store: Store) -> Memory:
        return self._operands.buffers[self._code.nodes[store.target].value]

    def _get_offset_node(self, store: Store) -> int:
        return self._code.nodes[store.target].args[0]

    # Reductions

    def _emit_reduction(self, statement: Statement) -> list[Value]:
        """Emits the loop along the statement's last axis, and returns each store's reduced value."""
        axis = len(statement.extents) - 1
        is_across_lanes = axis == statement.lane_axis
        reductions = [(store, self._make_accumulators(store, is_across_lanes)) for store in statement.stores]
        with self._emit_axis_loop(statement, axis):
            self._emit_ready_nodes(store.value for store in statement.stores)
            for store, accumulators in reductions:
                self._update_accumulators(store, accumulators, is_across_lanes)

        results = []
        for store, accumulators in reductions:
            result = accumulators[0].value
            for accumulator in accumulators[1:]:  # only a sum has more than one
                result += accumulator.value
            while is_across_lanes and result.lane_count:
                result = emit_primitive(str(store.reduction), *result.split_halves())
            results.append(result)
        return results

    def _make_accumulators(self, store: Store, is_across_lanes: bool) -> list[Variable]:
        dtype = self._code.nodes[store.target].dtype
        op = str(store.reduction)
        identity = self._builder.constant(get_identity_element(op, dtype), dtype).broadcast(self._lane_count)
        is_float_sum = op == "add" and dtype.is_floating_point
        count = _SUM_ACCUMULATOR_COUNT if is_float_sum and not is_across_lanes else 1
        return [self._builder.make_variable(identity) for _ in range(count)]

    def _update_accumulators(self, store: Store, accumulators: Sequence[Variable], is_masked: bool) -> None:
        """Combines the store's value with the first accumulator, which then rotates to the last position.

        With `is_masked`, inactive lanes keep their previous value.
        """
        first, *others = [accumulator.value for accumulator in accumulators]
        updated = emit_primitive(str(store.reduction), first, self._values[store.value])
        if is_masked:
            is_active = self._builder.make_lane_indices(0, self._lane_count) < self._active_count.cast(I32)
            updated = is_active.select(updated, first)
        for accumulator, value in zip(accumulators, [*others, updated], strict=True):
            accumulator.value = value

    # Flattened loops

    def _can_flatten(self, statement: Statement) -> bool:
        """Whether the statement fills a matrix from only its loop counters and loop-invariant scalars.

        A block of random words is an example.
        """
        if len(statement.extents) != 2 or statement.reduces or statement.row_axis not in (0, None):
            return False
        code = self._code
        if statement.condition is not None and code.axes[statement.condition]:
            return False
        dependencies = code.get_dependencies([store.value for store in statement.stores])
        return not any(code.nodes[index].op == "load" and code.axes[index] for index in dependencies)

    def _emit_flattened_loop(self, statement: Statement) -> None:
        """Emits one loop over both axes, whose vectors span rows, so that short rows waste no lanes."""
        builder = self._builder
        first_row, end_row = self._emit_loop_bounds(statement, 0)
        _, row_length = self._emit_loop_bounds(statement, 1)
        # Evaluate the offsets at the first element, then discard the values that depend on those counters.
        self._counters = {0: first_row, 1: builder.constant(0)}
        start_offsets = [self.emit_value(self._get_offset_node(store)) for store in statement.stores]
        self._values = {index: value for index, value in self._values.items() if not self._code.axes[index]}

        float32 = LLVM_TYPES[torch.float32]
        column_count = row_length.cast(I32)
        reciprocal = builder.constant(1.0, torch.float32) / column_count.cast(float32)

        def unravel_index(flat_index: Value) -> tuple[Value, Value]:
            """Returns the row and column. The float32 division is exact for a `flat_index` of up to 64."""
            row = ((flat_index.cast(float32) + 0.5) * reciprocal).convert("fptosi", I32)
            return row, flat_index - row * column_count

        initial_rows, initial_columns = unravel_index(builder.make_lane_indices(0, _FLATTENED_LANE_COUNT))
        row_step, column_step = unravel_index(builder.constant(_FLATTENED_LANE_COUNT, torch.int32))
        rows = builder.make_variable(initial_rows + first_row.cast(I32))
        columns = builder.make_variable(initial_columns)
        element_count = (end_row - first_row) * row_length
        with builder.emit_loop(0, element_count, _FLATTENED_LANE_COUNT) as position:
            self._lane_indices = {0: rows.value, 1: columns.value}
            results = [
                self.emit_value(store.value).broadcast(_FLATTENED_LANE_COUNT) for store in statement.stores
            ]
            remaining_count = (element_count - position).minimum(_FLATTENED_LANE_COUNT)
            for active_count in builder.branch_on_full_vector(_FLATTENED_LANE_COUNT, remaining_count):
                for store, start_offset, result in zip(statement.stores, start_offsets, results, strict=True):
                    self._get_target_buffer(store).store(start_offset + position, result, active_count)

            next_columns = columns.value + column_step
            has_carry = next_columns >= column_count
            next_rows = rows.value + row_step + has_carry.cast(I32)
            next_columns = has_carry.select(next_columns - column_count, next_columns)
            rows.value = next_rows
            columns.value = next_columns

    # Nodes

    def _emit_ready_nodes(self, roots: Iterable[int]) -> None:
        """Emits the roots and their dependencies, except those that depend on a loop that is not open."""
        code = self._code
        roots = list(roots)
        unopened_axes = ~sum(1 << axis for axis in self._counters)
        ready_nodes = [
            index
            for index in code.get_dependencies(roots)
            if index not in self._values and not code.axes[index] & unopened_axes
        ]

        # In the innermost vectorized loop, the unlikely operands of "where_unlikely" go on a cold branch.
        unlikely_selects = []
        is_innermost = not any(code.axes[root] & unopened_axes for root in roots)
        if is_innermost and self._lane_indices:
            unlikely_selects = [index for index in ready_nodes if code.nodes[index].op == "where_unlikely"]
        if unlikely_selects:
            hot_nodes = set(code.get_dependencies(roots, skip_unlikely=True))
            ready_nodes = [index for index in ready_nodes if index in hot_nodes]

        for index in ready_nodes:
            if index in self._values:  # emitted by `_emit_unlikely_selects` during this loop
                continue
            if index in unlikely_selects:
                condition = code.nodes[index].args[0]
                same_condition = [
                    other for other in unlikely_selects if code.nodes[other].args[0] == condition
                ]
                self._emit_unlikely_selects(condition, same_condition)
            else:
                self._values[index] = self._emit_node(index)

    def _emit_unlikely_selects(self, condition_index: int, indices: Sequence[int]) -> None:
        """Emits the "where_unlikely" nodes at `indices`, which all have the same condition.

        Their unlikely operands are computed only for a vector in which the condition is true in some lane.
        """
        nodes = self._code.nodes
        condition = self._values[condition_index]
        results = {}
        for index in indices:
            likely_value = self.emit_value(nodes[index].args[2])
            results[index] = self._builder.make_variable(likely_value.broadcast(self._lane_count))

        outer_values = dict(self._values)
        is_true_in_any_lane = ~(~condition).all()
        with self._builder.emit_if(is_true_in_any_lane, likely=False):
            for index, result in results.items():
                unlikely_value = self.emit_value(nodes[index].args[1])
                result.value = emit_primitive("where", condition, unlikely_value, result.value)
        self._values = outer_values | {index: result.value for index, result in results.items()}

    def _emit_node(self, index: int) -> Value:
        """Emits one node, whose operands are already computed."""
        node = self._code.nodes[index]
        if node.op == "axis":
            if node.value in self._lane_indices:
                return self._lane_indices[node.value].cast(I64)
            return self._counters[node.value]
        if node.op == "first":
            return self._operands.first_row
        if node.op == "block":
            return self._operands.block_rows
        if node.op == "load":
            return self._emit_load(self._operands.buffers[node.value], node.args[0])
        return self._node_emitter.emit_node(index, self._values)

    def _emit_load(self, buffer: Memory, offset_index: int) -> Value:
        """Emits a scalar load, a contiguous vector load or a gather, as the offset node requires."""
        offset = self._values[offset_index]
        if offset.lane_count is None:
            return buffer[offset]
        if self._code.has_unit_stride(offset_index, *self._lane_indices):
            return buffer.load(self._emit_first_lane(offset_index), self._lane_count, self._active_count)
        return buffer.gather(offset, self._active_count)

    def _emit_first_lane(self, offset_index: int) -> Value:
        """Recomputes, in scalar instructions, the first lane of an offset node that has unit stride."""
        node = self._code.nodes[offset_index]
        offset = self._values[offset_index]
        if offset.lane_count is None:
            return offset
        if node.op == "axis":
            return self._counters[node.value]
        return emit_primitive(node.op, *map(self._emit_first_lane, node.args))
