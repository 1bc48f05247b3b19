"""Builds an LLVM function: control flow, mutable variables and memory accesses.

The Python code that uses a `FunctionBuilder` runs once, at compile time, and each call emits instructions.
Vectors are explicit, which keeps rows of any length vectorized and fixes the order of every sum.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm.jit import has_avx512
from torchswarm.compiler.backends.llvm.values import (
    I1,
    I8,
    I32,
    I64,
    LLVM_TYPES,
    Value,
    emit_external_call,
    make_constant,
    make_index_vector,
    mangle_type,
)

_VOID = ir.VoidType()
_UNALIGNED = I32(1)  # the alignment operand of a masked load or store, in bytes


class FunctionBuilder:
    """Adds a C function with int64 parameters to `module`.

    Use it as a context manager: leaving the block emits the `ret` of a function without a `return_type`.
    """

    def __init__(
        self, module: ir.Module, name: str, parameter_count: int, return_type: ir.Type = _VOID
    ) -> None:
        function = ir.Function(module, _make_function_type(parameter_count, return_type), name)
        function.attributes.add("nounwind")
        entry_block = function.append_basic_block()
        body = function.append_basic_block()
        # Stack slots are allocated in the entry block, where LLVM can promote them to registers.
        self._entry_builder = ir.IRBuilder(entry_block)
        self._entry_builder.position_before(self._entry_builder.branch(body))
        self.ir_builder = ir.IRBuilder(body)
        self.parameters = [Value(self.ir_builder, parameter) for parameter in function.args]

    def __enter__(self) -> FunctionBuilder:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self.ir_builder.block.is_terminated:
            self.ir_builder.ret_void()

    def constant(self, value: Value | float, dtype: torch.dtype = torch.int64) -> Value:
        """Returns a Python number as a scalar constant of `dtype`, and a `Value` unchanged."""
        if isinstance(value, Value):
            return value
        return Value(self.ir_builder, make_constant(LLVM_TYPES[dtype], value))

    def make_lane_indices(self, start: Value | int, lane_count: int) -> Value:
        """Returns the int32 vector `start`, `start + 1`, ..."""
        offsets = Value(self.ir_builder, make_index_vector(range(lane_count)))
        return offsets + self.constant(start).cast(I32)

    def make_variable(self, initial_value: Value | int) -> Variable:
        """Allocates a mutable variable with the type of `initial_value`."""
        initial_value = self.constant(initial_value)
        variable = Variable(self.ir_builder, self._entry_builder.alloca(initial_value.raw.type))
        variable.value = initial_value
        return variable

    def make_array(self, address: Value, dtype: torch.dtype, invariant: bool = False) -> Memory:
        """Returns the array at an int64 `address`.

        `invariant` tells LLVM that nothing writes to the array while the function runs.
        """
        element_type = I8 if dtype == torch.bool else LLVM_TYPES[dtype]
        pointer = self.ir_builder.inttoptr(address.raw, element_type.as_pointer())
        return Memory(self, pointer, element_type, invariant)

    def allocate_array(self, dtype: torch.dtype, length: int) -> Memory:
        """Allocates an uninitialized array on the stack."""
        element_type = LLVM_TYPES[dtype]
        pointer = self._entry_builder.alloca(element_type, length)
        return Memory(self, pointer, element_type, invariant=False)

    def emit_call(self, address: Value, *arguments: Value) -> None:
        """Calls the function at `address`, which takes int64 `arguments` and has no result."""
        function = self.ir_builder.inttoptr(address.raw, _make_function_type(len(arguments)).as_pointer())
        self.ir_builder.call(function, [argument.raw for argument in arguments])

    def emit_if(
        self, condition: Value, likely: bool | None = None
    ) -> contextlib.AbstractContextManager[object]:
        """Returns a context whose code runs if the scalar `condition` is true. `likely` is a branch hint."""
        return self.ir_builder.if_then(condition.raw, likely)

    def branch_on_full_vector(self, lane_count: int, active_count: Value | None) -> Iterator[Value | None]:
        """Yields, inside each branch, the `active_count` to pass to `Memory.store`.

        Masked stores are fast only with AVX-512. Other processors get one branch for a full vector, which
        yields None, and one for a partial vector.
        """
        if active_count is None or has_avx512():
            yield active_count
            return
        is_full = active_count >= lane_count
        with self.ir_builder.if_else(is_full.raw, likely=True) as (full_branch, partial_branch):
            with full_branch:
                yield None
            with partial_branch:
                yield active_count

    @contextlib.contextmanager
    def emit_loop(
        self, start: Value | int, end: Value | int, step: Value | int = 1, condition: Variable | None = None
    ) -> Iterator[Value]:
        """Emits a loop over `range(start, end, step)`, and yields the index inside the loop's body.

        The loop also exits before any iteration at which the boolean variable `condition` is false.
        """
        ir_builder = self.ir_builder
        counter = self.make_variable(start)
        header = ir_builder.append_basic_block()
        body = ir_builder.append_basic_block()
        exit_block = ir_builder.append_basic_block()
        ir_builder.branch(header)

        ir_builder.position_at_end(header)
        index = counter.value
        should_continue = index < end
        if condition is not None:
            should_continue &= condition.value
        ir_builder.cbranch(should_continue.raw, body, exit_block)

        ir_builder.position_at_end(body)
        yield index
        counter.value = index + step
        ir_builder.branch(header)

        ir_builder.position_at_end(exit_block)


def _make_function_type(parameter_count: int, return_type: ir.Type = _VOID) -> ir.FunctionType:
    return ir.FunctionType(return_type, [I64] * parameter_count)


class Variable:
    """A stack slot. Reading `value` emits a load, and assigning to `value` emits a store."""

    def __init__(self, ir_builder: ir.IRBuilder, pointer: ir.Value) -> None:
        self._ir_builder = ir_builder
        self._pointer = pointer

    @property
    def value(self) -> Value:
        return Value(self._ir_builder, self._ir_builder.load(self._pointer))

    @value.setter
    def value(self, value: Value) -> None:
        self._ir_builder.store(value.raw, self._pointer)


class Memory:
    """An array in the generated code. Indexing accesses one scalar; `load` and `store` access a vector.

    Offsets count elements. Booleans are stored as bytes. Where a method takes `active_count`, only that many
    leading lanes access memory, and None means all lanes.
    """

    def __init__(
        self, builder: FunctionBuilder, pointer: ir.Value, element_type: ir.Type, invariant: bool
    ) -> None:
        self._builder = builder
        self._ir_builder = builder.ir_builder
        self._pointer = pointer
        self._element_type = element_type
        self._invariant = invariant

    @property
    def itemsize(self) -> int:
        """The size of an element in bytes."""
        if self._element_type in (I64, ir.DoubleType()):
            return 8
        return 1 if self._element_type == I8 else 4

    def __getitem__(self, offset: Value | int) -> Value:
        raw = self._ir_builder.load(self._emit_pointer(offset))
        if self._invariant:
            raw.set_metadata("invariant.load", self._ir_builder.module.add_metadata([]))
        return self._wrap_loaded(raw)

    def __setitem__(self, offset: Value | int, value: Value | int) -> None:
        element = self._builder.constant(value).cast(self._element_type)
        self._ir_builder.store(element.raw, self._emit_pointer(offset))

    def load(self, offset: Value | int, lane_count: int, active_count: Value | None = None) -> Value:
        """Loads consecutive elements into a vector. Inactive lanes are 0."""
        vector_type = ir.VectorType(self._element_type, lane_count)
        pointer = self._emit_vector_pointer(offset, vector_type)

        def emit_masked_load(count: Value | None) -> Value:
            name = f"llvm.masked.load.{mangle_type(vector_type)}.p0"
            zeros = vector_type(None)
            arguments = [pointer, _UNALIGNED, self._emit_mask(lane_count, count).raw, zeros]
            return self._wrap_loaded(emit_external_call(self._ir_builder, name, vector_type, arguments))

        if self._element_type != I8:
            return emit_masked_load(active_count)
        # AVX2 has no masked load of bytes, so a full vector gets a branch of its own.
        result = self._builder.make_variable(self._builder.constant(False, torch.bool).broadcast(lane_count))
        for branch_count in self._builder.branch_on_full_vector(lane_count, active_count):
            result.value = emit_masked_load(branch_count)
        return result.value

    def store(self, offset: Value | int, value: Value, active_count: Value | None = None) -> None:
        """Stores a vector. `active_count` must come from `FunctionBuilder.branch_on_full_vector`."""
        value = value.cast(self._element_type)
        pointer = self._emit_vector_pointer(offset, value.raw.type)
        if active_count is not None and not has_avx512():
            self._store_partial_vector(offset, value, active_count)
            return
        name = f"llvm.masked.store.{mangle_type(value.raw.type)}.p0"
        mask = self._emit_mask(value.lane_count or 1, active_count)
        emit_external_call(self._ir_builder, name, ir.VoidType(), [value.raw, pointer, _UNALIGNED, mask.raw])

    def _store_partial_vector(self, offset: Value | int, value: Value, active_count: Value) -> None:
        """Emits one unmasked store for each set bit of `active_count`, which is less than the lane count.

        AVX2's masked store is very slow on AMD processors.
        """
        builder = self._builder
        next_offset = builder.make_variable(builder.constant(offset).cast(I64))
        while value.lane_count:
            half_count = value.lane_count // 2
            lower, upper = value.split_halves()
            remaining_lanes = builder.make_variable(lower)
            with builder.emit_if((active_count & half_count) > 0):
                pointer = self._emit_vector_pointer(next_offset.value, lower.raw.type)
                self._ir_builder.store(lower.raw, pointer, align=1)
                end_offset = next_offset.value + half_count
                remaining_lanes.value = upper
                next_offset.value = end_offset
            value = remaining_lanes.value

    def gather(self, offsets: Value, active_count: Value) -> Value:
        """Loads the element at each lane's offset. Inactive lanes read element 0.

        The loads are scalar, which is faster than the processor's gather instruction.
        """
        lane_count = offsets.lane_count or 1
        offsets = self._emit_mask(lane_count, active_count).select(offsets, offsets.coerce_operand(0))
        spilled_offsets = self._builder.allocate_array(torch.int64, lane_count)
        spilled_offsets.store(0, offsets)
        result = ir.VectorType(self._element_type, lane_count)(ir.Undefined)
        for lane in range(lane_count):
            element = self._ir_builder.load(self._emit_pointer(spilled_offsets[lane]))
            result = self._ir_builder.insert_element(result, element, I32(lane))
        return self._wrap_loaded(result)

    def _emit_pointer(self, offset: Value | int) -> ir.Value:
        return self._ir_builder.gep(self._pointer, [self._builder.constant(offset).cast(I64).raw])

    def _emit_vector_pointer(self, offset: Value | int, vector_type: ir.Type) -> ir.Value:
        return self._ir_builder.bitcast(self._emit_pointer(offset), vector_type.as_pointer())

    def _wrap_loaded(self, raw: ir.Value) -> Value:
        """Wraps the result of a load, and converts bytes to booleans."""
        value = Value(self._ir_builder, raw)
        return value.cast(I1) if self._element_type == I8 else value

    def _emit_mask(self, lane_count: int, active_count: Value | None) -> Value:
        """Returns a boolean vector that is true in the first `active_count` lanes."""
        if active_count is None:
            return self._builder.constant(True, torch.bool).broadcast(lane_count)
        index_type = I64 if self.itemsize == 8 else I32  # a mask as wide as the data needs no conversion
        lane_indices = self._builder.make_lane_indices(0, lane_count).cast(index_type)
        return lane_indices < active_count.cast(index_type)


def load_record(record_type: Any, table: Memory, start: Value | int = 0) -> Any:
    """Loads consecutive integers from `table` into the fields of the named tuple class `record_type`.

    The fields are declared as `int` for the Python code that fills the table; here each one is a `Value`.
    """
    field_count = len(record_type._fields)
    return record_type(*(table[start + index] for index in range(field_count)))
