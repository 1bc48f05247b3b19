"""The packed form of a wide network's weights, and the code that converts a weight vector to that form.

A hidden layer's units are divided into tiles of a few vectors. A tile is a matrix [fan_in + 1, tile units]:
a row for each input, and then the biases. The output layer keeps its orientation, with each row padded to
whole vectors and followed by one vector that holds the row's bias. Every vector is aligned.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.values import (
    I8,
    I32,
    LLVM_TYPES,
    Value,
    emit_external_call,
    make_index_vector,
)
from torchswarm.policies.cpu.network import CACHE_LINE_BYTES, ActivationEmitter, LayerSlice, NetworkSpec

# The maximum width of a tile, in registers. AVX2 has 16, and the inputs need some.
_MAX_TILE_REGISTERS = 12
# The operands of `llvm.prefetch` that mean: for reading, into every cache level, as data.
_PREFETCH_OPTIONS = (I32(0), I32(3), I32(1))


class TiledLayer(NamedTuple):
    """A packed hidden layer."""

    source: LayerSlice
    byte_offset: int  # in the packed network
    dtype: torch.dtype
    tile_count: int
    tile_units: int  # a multiple of `PackedNetwork.vector_length`

    @property
    def tile_size(self) -> int:
        """The number of weights in a tile."""
        return (self.source.fan_in + 1) * self.tile_units

    @property
    def padded_units(self) -> int:
        return self.tile_count * self.tile_units


class PackedNetwork:
    """The layout of one network.

    Attributes:
        vector_length: The number of elements of the inner dtype in a register.
        hidden_layers: The tiles of each hidden layer.
        output_layer: The position of the output layer in the weight vector.
        output_byte_offset: Its position in the packed network.
        output_row_size: The number of elements in one of its rows, including the padding and the bias.
        byte_count: The size of the packed network, a multiple of the register size.
    """

    def __init__(self, spec: NetworkSpec) -> None:
        self.vector_length = spec.register_bytes // spec.inner_dtype.itemsize
        *hidden_layers, self.output_layer = spec.layers
        self.hidden_layers: list[TiledLayer] = []
        byte_offset = 0
        for index, source in enumerate(hidden_layers):
            dtype = spec.dtype if index == 0 else spec.inner_dtype
            max_tile_units = _MAX_TILE_REGISTERS * spec.register_bytes // dtype.itemsize
            tile_count = math.ceil(source.fan_out / max_tile_units)
            tile_units = self._round_up_to_vectors(math.ceil(source.fan_out / tile_count))
            layer = TiledLayer(source, byte_offset, dtype, tile_count, tile_units)
            self.hidden_layers.append(layer)
            byte_offset += tile_count * layer.tile_size * dtype.itemsize
        self.output_byte_offset = byte_offset
        self.output_row_size = self._round_up_to_vectors(self.output_layer.fan_in) + self.vector_length
        output_bytes = self.output_layer.fan_out * self.output_row_size * spec.inner_dtype.itemsize
        self.byte_count = byte_offset + output_bytes

    def _round_up_to_vectors(self, element_count: int) -> int:
        return math.ceil(element_count / self.vector_length) * self.vector_length


class PackingEmitter:
    """Emits the code that packs one network."""

    def __init__(self, function: FunctionBuilder, spec: NetworkSpec, activation: ActivationEmitter) -> None:
        self._function = function
        self._dtype = spec.dtype
        self._inner_dtype = spec.inner_dtype
        self._activation = activation
        self._layout = PackedNetwork(spec)

    def emit_packing(self, source_address: Value, packed_address: Value) -> None:
        """Packs the weight vector at `source_address`."""
        for layer in self._layout.hidden_layers:
            tiles = self._function.make_array(packed_address + layer.byte_offset, layer.dtype)
            self._emit_hidden_layer(layer, source_address, tiles)
        rows = self._function.make_array(packed_address + self._layout.output_byte_offset, self._inner_dtype)
        self._emit_output_layer(source_address, rows)

    def _emit_hidden_layer(self, layer: TiledLayer, source_address: Value, tiles: Memory) -> None:
        """Transposes the matrix in square blocks of one vector per side."""
        function = self._function
        weights = function.make_array(source_address, self._dtype)
        length = self._layout.vector_length
        source = layer.source
        itemsize = self._dtype.itemsize

        def load_scaled(offset: Value, active_count: Value | None) -> Value:
            vector = weights.load(offset, length, active_count)
            return self._activation.emit_weight_scaling(vector.cast(LLVM_TYPES[layer.dtype]))

        with function.emit_loop(0, layer.padded_units, length) as first_unit:
            column_offset = first_unit // layer.tile_units * layer.tile_size + first_unit % layer.tile_units
            units = [first_unit + index for index in range(length)]
            bias_count = None
            if layer.padded_units > source.fan_out:
                # The padding repeats the last unit's row, so that no load leaves the matrix.
                units = [unit.minimum(source.fan_out - 1) for unit in units]
                bias_count = function.constant(source.fan_out) - first_unit
            biases = load_scaled(first_unit + source.bias_offset, bias_count)
            tiles.store(column_offset + source.fan_in * layer.tile_units, biases)

            row_offsets = [unit * source.fan_in + source.matrix_offset for unit in units]
            for first_input, input_count in iterate_chunks(function, source.fan_in, length):
                active_count = make_active_count(function, input_count, length)
                # The hardware prefetcher does not follow these interleaved rows, so fetch the next ones here.
                prefetch_offset = (first_unit + length) * source.fan_in + first_input * length
                prefetch_address = source_address + (prefetch_offset + source.matrix_offset) * itemsize
                _emit_prefetch(prefetch_address, input_count * length * itemsize)
                rows = [load_scaled(offset + first_input, active_count) for offset in row_offsets]
                for index, column in enumerate(_transpose_vectors(rows)[:input_count]):
                    tiles.store(column_offset + (first_input + index) * layer.tile_units, column)

    def _emit_output_layer(self, source_address: Value, rows: Memory) -> None:
        function = self._function
        weights = function.make_array(source_address, self._dtype)
        length = self._layout.vector_length
        source = self._layout.output_layer
        row_size = self._layout.output_row_size
        with function.emit_loop(0, source.fan_out) as unit:
            source_offset = unit * source.fan_in + source.matrix_offset
            for first_input, input_count in iterate_chunks(function, source.fan_in, length):
                active_count = make_active_count(function, input_count, length)
                vector = weights.load(source_offset + first_input, length, active_count)
                rows.store(unit * row_size + first_input, vector)
            bias = weights.load(unit + source.bias_offset, length, function.constant(1))
            rows.store((unit + 1) * row_size - length, bias)


def iterate_chunks(function: FunctionBuilder, length: int, chunk_size: int) -> Iterator[tuple[Value, int]]:
    """Yields (start, size) once inside a loop over the whole chunks of `length`, and once for a remainder."""
    remainder = length % chunk_size
    if length >= chunk_size:
        with function.emit_loop(0, length - remainder, chunk_size) as start:
            yield start, chunk_size
    if remainder:
        yield function.constant(length - remainder), remainder


def make_active_count(function: FunctionBuilder, element_count: int, vector_length: int) -> Value | None:
    """Returns the `active_count` with which `Memory.load` reads at most `element_count` elements."""
    if element_count >= vector_length:
        return None
    return function.constant(element_count)


def _emit_prefetch(address: Value, byte_count: int) -> None:
    """Starts loading a range into the cache. An invalid address is ignored."""
    for byte_offset in range(0, byte_count, CACHE_LINE_BYTES):
        pointer = address.ir_builder.inttoptr((address + byte_offset).raw, I8.as_pointer())
        emit_external_call(
            address.ir_builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *_PREFETCH_OPTIONS]
        )


def _transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix whose size is a power of two.

    Each stage swaps the off-diagonal blocks of one size, which takes about one instruction per vector.
    """
    size = len(rows)
    vectors = list(rows)
    distance = size // 2
    while distance:
        # In a shuffle, the indices from `size` upward select from the second operand.
        upper_indices = [lane + size - distance if lane & distance else lane for lane in range(size)]
        lower_indices = [index + distance for index in upper_indices]
        for row in range(size):
            if not row & distance:
                upper = vectors[row]
                lower = vectors[row + distance]
                vectors[row] = _shuffle_vectors(upper, lower, upper_indices)
                vectors[row + distance] = _shuffle_vectors(upper, lower, lower_indices)
        distance //= 2
    return vectors


def _shuffle_vectors(first: Value, second: Value, indices: Sequence[int]) -> Value:
    return first.wrap_raw(first.ir_builder.shuffle_vector(first.raw, second.raw, make_index_vector(indices)))
