"""Schedules lazy arrays into loops: which arrays share a loop nest, and which nests are parallel over rows.

Rows are the particles of a swarm, or the points of a batch. An axis is recognized as the row axis by its
length.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchswarm.compiler.ir.arrays import Array, ElementEvaluator, Index, Shape
from torchswarm.compiler.ir.loop_program import (
    Buffer,
    LoopCode,
    LoopProgram,
    Phase,
    PhaseAccess,
    Statement,
    Store,
)
from torchswarm.compiler.ir.materialization import select_materialized_arrays, squeeze_shape
from torchswarm.compiler.ir.scalars import (
    INDEX_DTYPE,
    Scalar,
    ScalarBuilder,
    TraceError,
    export_nodes,
    sort_dependencies,
)


def schedule_loops(
    outputs: Mapping[Array, Array],
    row_count: int,
    guard: Array | None = None,
    *,
    only_rows: bool = False,
    use_hints: bool = True,
) -> LoopProgram:
    """Returns the program that computes `outputs`.

    Args:
        outputs: Maps named arrays to their new values.
        row_count: The length of the axes that workers can split among them, or 0.
        guard: A boolean scalar. The program does nothing if it is false.
        only_rows: Whether to recompute, rather than store, the expensive arrays that have no row axis.
        use_hints: Whether to follow `Array.should_materialize`.
    """
    outputs = {target: value for target, value in outputs.items() if 0 not in target.shape}
    materialized = select_materialized_arrays(outputs.values(), row_count if only_rows else None, use_hints)
    while True:
        scheduler = _Scheduler(materialized, row_count)
        conflicting_values = scheduler.add_outputs(outputs)
        if not conflicting_values:
            return scheduler.build_program(guard)
        materialized |= conflicting_values


def require_independent_rows(program: LoopProgram) -> LoopProgram:
    """Returns `program`, or raises `TraceError` unless each row's result depends only on that row."""
    phases = program.code.phases
    if len(phases) != 1 or not phases[0].by_rows or program.accesses[0].cross_row_reads:
        raise TraceError("the function mixes the points of its batch")
    return program


class _LoopNest(NamedTuple):
    """The properties that stores must have in common to share their loops. See `Statement`."""

    extents: Shape
    reduces: bool
    lane_axis: int
    condition: Scalar | None


class _StoredValue(NamedTuple):
    value: Scalar
    reduction: str | None = None


@dataclass(eq=False)
class _PendingStatement:
    """A `Statement` under construction."""

    nest: _LoopNest
    row_axis: int | None
    phase: int  # odd phases are parallel over rows, and even phases are serial
    level: int  # the order within the phase
    stores: dict[Scalar, _StoredValue] = field(default_factory=dict)  # by the "load" node of the target
    loads: set[Scalar] = field(default_factory=set)


class _Dependency(NamedTuple):
    """A statement that must run before a new store."""

    statement: _PendingStatement
    is_within_row: bool
    can_share_loops: bool


def _is_parallel_phase(phase: int) -> bool:
    return phase % 2 == 1


def _find_loads(*roots: Scalar | None) -> set[Scalar]:
    return {scalar for scalar in sort_dependencies(filter(None, roots)) if scalar.op == "load"}


def _compute_vectorization_cost(loads: Iterable[Scalar], axis: int) -> tuple[int, int]:
    """Returns a sort key that prefers few strided loads along `axis`, and then many contiguous loads."""
    strided_count = 0
    contiguous_count = 0
    for load in loads:
        if any(index.depends_on_axis(axis) for index in load.args[:-1]):
            strided_count += 1
        elif load.depends_on_axis(axis):
            contiguous_count += 1
    return strided_count, -contiguous_count


def _find_shared_condition(values: Mapping[Scalar, Scalar], lane_axis: int) -> Scalar | None:
    """Returns c if each target's value is `where(c, new, target)`, and c is constant along `lane_axis`.

    The stores can then be skipped wherever c is false.
    """
    conditions = set()
    for target, value in values.items():
        if value.op != "where" or value.args[2] is not target:
            return None
        conditions.add(value.args[0])
    condition = conditions.pop()
    if conditions or condition.depends_on_axis(lane_axis):
        return None
    return condition


class _Scheduler:
    """Assigns stores to statements, and statements to phases.

    Until `build_program`, the `value` of a "load" node is its array, and its `args` are an index for each
    axis that is longer than 1.
    """

    def __init__(self, materialized: set[Array], row_count: int) -> None:
        self._row_count = row_count
        self._builder = ScalarBuilder(has_static_shapes=False)
        self._evaluator = ElementEvaluator(self._builder, self._read_element)
        self._producers: dict[Array, _PendingStatement] = {}  # of the materialized arrays
        self._statements: dict[tuple[int, int, _LoopNest], _PendingStatement] = {}  # by phase, level and nest
        for array in sorted(materialized, key=lambda array: array.creation_order):
            self._materialize_array(array)

    def add_outputs(self, outputs: Mapping[Array, Array]) -> set[Array]:
        """Adds the stores to the caller's tensors.

        Returns the values that would read an element after it has been overwritten. If there are any, the
        schedule is invalid, and those values must be materialized.
        """
        groups: dict[Shape, dict[Array, Array]] = {}
        for target, value in outputs.items():
            groups.setdefault(squeeze_shape(target.shape), {})[target] = value

        overwritten: set[Array] = set()
        conflicting_values: set[Array] = set()
        for extents in sorted(groups, key=len, reverse=True):
            group = groups[extents]
            elements = {}
            for target, value in group.items():
                index = self._make_loop_index(target.shape)
                element = self._evaluator.evaluate_element(value, index)
                elements[self._make_load(target, index)] = element
                for load in _find_loads(element):
                    is_other_element = not self._is_current_element(load, extents)
                    if load.value in overwritten or (is_other_element and load.value in group):
                        conflicting_values.add(value)
            overwritten |= group.keys()
            self._add_output_stores(extents, elements)
        return conflicting_values

    def _add_output_stores(self, extents: Shape, elements: Mapping[Scalar, Scalar]) -> None:
        lane_axis = max(len(extents) - 1, 0)
        condition = _find_shared_condition(elements, lane_axis) if extents else None
        stores = {
            target: _StoredValue(element if condition is None else element.args[1])
            for target, element in elements.items()
        }
        self._add_stores(_LoopNest(extents, False, lane_axis, condition), stores)

    def _materialize_array(self, array: Array) -> None:
        """Adds the store that computes `array` into scratch memory."""
        extents = squeeze_shape(array.shape)
        index = self._make_loop_index(array.shape)
        last_axis = max(len(extents) - 1, 0)
        if array.reduction is None:
            assert array.rule is not None
            stored = _StoredValue(self._evaluator.run_generator(array.rule(self._builder, index)))
            nest = _LoopNest(extents, False, last_axis, self._evaluate_condition(array.condition))
        else:
            (source,) = array.sources
            op, source_axis = array.reduction
            reduced_axis = len(extents)
            counter = self._builder.make_loop_counter(reduced_axis)
            source_index = (*index[:source_axis], counter, *index[source_axis:])
            stored = _StoredValue(self._evaluator.evaluate_element(source, source_index), op)
            # On a tie, the innermost axis of the source is vectorized.
            has_inner_axes = bool(squeeze_shape(array.shape[source_axis:]))
            candidates = [last_axis, reduced_axis] if has_inner_axes else [reduced_axis, last_axis]
            loads = _find_loads(stored.value)
            lane_axis = min(candidates, key=lambda axis: _compute_vectorization_cost(loads, axis))
            nest = _LoopNest((*extents, source.shape[source_axis]), True, lane_axis, None)
        self._producers[array] = self._add_stores(nest, {self._make_load(array, index): stored})

    def _add_stores(self, nest: _LoopNest, stores: Mapping[Scalar, _StoredValue]) -> _PendingStatement:
        """Adds `stores` to the earliest statement that their dependencies allow, and returns it."""
        output_extents = nest.extents[:-1] if nest.reduces else nest.extents
        row_axis = output_extents.index(self._row_count) if self._row_count in output_extents else None
        is_parallel = row_axis is not None
        dependencies = self._find_dependencies(nest, row_axis, stores)

        phase = 0
        for earlier, is_within_row, _ in dependencies:
            needs_barrier = is_parallel and _is_parallel_phase(earlier.phase) and not is_within_row
            phase = max(phase, earlier.phase + 1 if needs_barrier else earlier.phase)
        if _is_parallel_phase(phase) != is_parallel:
            phase += 1
        level = 0
        for earlier, _, can_share_loops in dependencies:
            if earlier.phase == phase:
                level = max(level, earlier.level if can_share_loops else earlier.level + 1)

        new_statement = _PendingStatement(nest, row_axis, phase, level)
        statement = self._statements.setdefault((phase, level, nest), new_statement)
        for target, stored in stores.items():
            value = self._forward_stores(stored.value, statement)
            statement.stores[target] = _StoredValue(value, stored.reduction)
            statement.loads |= _find_loads(nest.condition, value)
        return statement

    def _find_dependencies(
        self, nest: _LoopNest, row_axis: int | None, stores: Mapping[Scalar, _StoredValue]
    ) -> list[_Dependency]:
        """Returns the statements that compute what `stores` read, and those that read what they overwrite."""
        dependencies = []
        for load in _find_loads(nest.condition, *(stored.value for stored in stores.values())):
            if producer := self._producers.get(load.value):
                can_share_loops = producer.nest == nest and not nest.reduces and load in producer.stores
                is_within_row = self._is_current_row(load, row_axis)
                dependencies.append(_Dependency(producer, is_within_row, can_share_loops))
        targets = {target.value for target in stores}
        for reader in self._statements.values():
            for load in reader.loads:
                if load.value in targets:
                    is_within_row = self._is_current_row(load, reader.row_axis)
                    dependencies.append(_Dependency(reader, is_within_row, can_share_loops=False))
        return dependencies

    def _forward_stores(self, value: Scalar, statement: _PendingStatement) -> Scalar:
        """Returns `value`, with each load of an element that `statement` stores replaced by that element."""
        replacements = {
            target: stored.value
            for target, stored in statement.stores.items()
            if target.value in self._producers
        }
        if not replacements.keys() & _find_loads(value):
            return value
        for scalar in sort_dependencies([value]):
            args = tuple([replacements[arg] for arg in scalar.args])
            replacements.setdefault(
                scalar, self._builder.make_node(scalar.op, scalar.dtype, args, scalar.value)
            )
        return replacements[value]

    def _evaluate_condition(self, condition: Array | None) -> Scalar | None:
        return None if condition is None else self._evaluator.evaluate_element(condition, ())

    def _read_element(self, array: Array, index: Index) -> Scalar | None:
        is_in_memory = array in self._producers or array.name is not None or array.data is not None
        return self._make_load(array, index) if is_in_memory else None

    def _make_loop_index(self, shape: Shape) -> Index:
        """Returns an index with a loop counter for each axis that is longer than 1, and 0 for the others."""
        counters = map(self._builder.make_loop_counter, range(len(shape)))
        return tuple(next(counters) if extent > 1 else 0 for extent in shape)

    def _make_load(self, array: Array, index: Index) -> Scalar:
        squeezed_index = [i for i, extent in zip(index, array.shape, strict=True) if extent > 1]
        return self._builder.make_node("load", array.dtype, self._builder.to_scalars(*squeezed_index), array)

    def _is_current_element(self, load: Scalar, extents: Shape) -> bool:
        """Returns whether `load` reads the element at the loop counters of a nest with `extents`."""
        array = load.value
        if squeeze_shape(array.shape) != extents:
            return False
        return load is self._make_load(array, self._make_loop_index(array.shape))

    def _is_current_row(self, load: Scalar, row_axis: int | None) -> bool:
        """Returns whether `load` reads the row at the loop counter `row_axis`."""
        extents = squeeze_shape(load.value.shape)
        if self._row_count not in extents:
            return False
        row = load.args[extents.index(self._row_count)]
        return row.op == "axis" and row.value == row_axis

    def build_program(self, guard: Array | None) -> LoopProgram:
        """Numbers the nodes and buffers, and returns the finished program."""
        statements = sorted(self._statements.values(), key=lambda pending: (pending.phase, pending.level))
        per_row_arrays = self._find_per_row_arrays()
        guard_value = self._evaluate_condition(guard)

        roots = [guard_value]
        for statement in statements:
            roots.append(statement.nest.condition)
            for target, stored in statement.stores.items():
                roots += [target, stored.value]
        lowered, buffer_arrays = self._lower_loads(filter(None, roots), per_row_arrays)
        loop_sizes = {statement: self._make_loop_sizes(statement) for statement in statements}
        lowered_roots = [lowered[root] for root in roots if root is not None]
        lowered_roots += [size for sizes in loop_sizes.values() for size in sizes]
        nodes, node_indices, arguments = export_nodes(lowered_roots)

        def get_node_index(scalar: Scalar) -> int:
            return node_indices[lowered[scalar]]

        def export_statement(statement: _PendingStatement) -> Statement:
            nest = statement.nest
            return Statement(
                extents=tuple(node_indices[size] for size in loop_sizes[statement]),
                row_axis=statement.row_axis,
                reduces=nest.reduces,
                lane_axis=nest.lane_axis,
                condition=None if nest.condition is None else get_node_index(nest.condition),
                stores=tuple(
                    Store(get_node_index(target), get_node_index(stored.value), stored.reduction)
                    for target, stored in statement.stores.items()
                ),
            )

        statements_by_phase: dict[int, list[_PendingStatement]] = {}
        extents = {}
        for statement in statements:
            statements_by_phase.setdefault(statement.phase, []).append(statement)
            for axis, size in enumerate(loop_sizes[statement]):
                extents[node_indices[size]] = (
                    1 if axis == statement.row_axis else statement.nest.extents[axis]
                )
        code = LoopCode(
            nodes=nodes,
            buffers=tuple(array.dtype for array in buffer_arrays),
            guard=None if guard_value is None else get_node_index(guard_value),
            phases=tuple(
                Phase(_is_parallel_phase(phase), tuple(map(export_statement, members)))
                for phase, members in statements_by_phase.items()
            ),
        )
        return LoopProgram(
            code=code,
            arguments=arguments,
            buffers=tuple(self._make_buffer(array, array in per_row_arrays) for array in buffer_arrays),
            accesses=tuple(
                self._summarize_access(members, guard_value) for members in statements_by_phase.values()
            ),
            extents=extents,
            rows=self._row_count,
        )

    def _find_per_row_arrays(self) -> set[Array]:
        """Returns the scratch arrays that only one parallel phase uses. They need only one block of rows."""
        phases_by_array = collections.defaultdict(set)
        for statement in self._statements.values():
            for load in (*statement.loads, *statement.stores):
                phases_by_array[load.value].add(statement.phase)
        return {
            array
            for array, producer in self._producers.items()
            if _is_parallel_phase(producer.phase) and len(phases_by_array[array]) == 1
        }

    def _lower_loads(
        self, roots: Iterable[Scalar], per_row_arrays: set[Array]
    ) -> tuple[dict[Scalar, Scalar], list[Array]]:
        """Rewrites every load to a buffer index and a flat offset.

        Returns the rewritten form of each scalar that `roots` depend on, and the array of each buffer.
        """
        buffer_indices: dict[Array, int] = {}
        lowered: dict[Scalar, Scalar] = {}
        for scalar in sort_dependencies(roots):
            args = tuple([lowered[arg] for arg in scalar.args])
            value = scalar.value
            if scalar.op == "load":
                array = scalar.value
                args = (self._compute_offset(array, args, array in per_row_arrays),)
                value = buffer_indices.setdefault(array, len(buffer_indices))
            lowered[scalar] = self._builder.make_node(scalar.op, scalar.dtype, args, value)
        return lowered, list(buffer_indices)

    def _compute_offset(self, array: Array, index: Sequence[Scalar], is_per_row: bool) -> Scalar:
        builder = self._builder
        extents = squeeze_shape(array.shape)
        offset = None
        for axis, (position, extent) in enumerate(zip(index, extents, strict=True)):
            size = builder.make_size(extent)
            if is_per_row and axis == extents.index(self._row_count):
                position = position - builder.make_node("first", INDEX_DTYPE)
                size = builder.make_node("block", INDEX_DTYPE)
            offset = position if offset is None else offset * size + position
        return builder.make_literal(0, INDEX_DTYPE) if offset is None else offset

    def _make_loop_sizes(self, statement: _PendingStatement) -> list[Scalar]:
        builder = self._builder
        return [
            builder.make_node("block", INDEX_DTYPE)
            if axis == statement.row_axis
            else builder.make_size(extent)
            for axis, extent in enumerate(statement.nest.extents)
        ]

    def _make_buffer(self, array: Array, is_per_row: bool) -> Buffer:
        if array not in self._producers:
            return Buffer(array.name, array.data)
        shape = list(array.shape)
        if is_per_row:
            shape.remove(self._row_count)
        return Buffer(shape=tuple(shape), per_row=is_per_row)

    def _summarize_access(self, statements: Iterable[_PendingStatement], guard: Scalar | None) -> PhaseAccess:
        writes: set[str] = set()
        # Each block of rows evaluates the guard, which may read any row.
        cross_row_reads = {load.value.name for load in _find_loads(guard)}
        for statement in statements:
            writes.update(target.value.name for target in statement.stores)
            for load in statement.loads:
                if not self._is_current_row(load, statement.row_axis):
                    cross_row_reads.add(load.value.name)
        # Scratch arrays and constants have no name.
        return PhaseAccess(frozenset(filter(None, writes)), frozenset(filter(None, cross_row_reads)))
