"""Emits the forward pass of a block of wide MLPs, with SIMD lanes along the units of a layer.

The networks are evaluated one at a time, so a block can be as small as the cache requires. Each layer is
evaluated for all rollouts before the next layer, which lets the processor overlap their latencies.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory, Variable
from torchswarm.compiler.backends.llvm.values import LLVM_TYPES, Value
from torchswarm.policies.cpu.network import ActivationEmitter, NetworkSpec
from torchswarm.policies.cpu.wide_packing import (
    PackedNetwork,
    PackingEmitter,
    TiledLayer,
    iterate_chunks,
    make_active_count,
)

# The number of independent accumulators that saturate 2 FMA ports with a latency of 4 cycles.
_ACCUMULATOR_REGISTERS = 8
# A sum is not split into parts with fewer terms than this, as adding the parts has a cost too. Empirical.
_MIN_PARTIAL_SUM_TERMS = 4
# The loop over a tile's inputs is unrolled to at least this many vector products. Empirical.
_MIN_PRODUCTS_PER_ITERATION = 16


class WideNetworkEmitter:
    """The `NetworkEmitter` of the wide layout.

    The scratch memory holds two buffers per lane for the values of a hidden layer, and then a packed network
    per lane. Consecutive lanes with the same policy share one packed network.
    """

    def __init__(
        self,
        function: FunctionBuilder,
        spec: NetworkSpec,
        lanes: int,
        scratch_address: Value,
        activation: ActivationEmitter,
    ) -> None:
        self._function = function
        self._spec = spec
        self._lanes = lanes
        self._activation = activation
        self._layout = PackedNetwork(spec)
        self._buffer_size = _compute_buffer_size(self._layout)
        self._buffers = function.make_array(scratch_address, spec.inner_dtype)
        self._networks_address = scratch_address + 2 * lanes * self._buffer_size * spec.inner_dtype.itemsize
        self._network_addresses = function.allocate_array(torch.int64, lanes)
        self._used_lane_count = function.make_variable(0)
        self._is_done = function.allocate_array(torch.int32, lanes)
        self._inputs = function.allocate_array(spec.dtype, spec.layer_sizes[0] * lanes)
        self._outputs = function.allocate_array(spec.inner_dtype, spec.layer_sizes[-1] * lanes)

    @staticmethod
    def count_scratch_bytes(spec: NetworkSpec, lanes: int) -> int:
        layout = PackedNetwork(spec)
        return lanes * (2 * _compute_buffer_size(layout) * spec.inner_dtype.itemsize + layout.byte_count)

    def emit_weight_packing(
        self, weights_address: Value, policy_indices: Memory, step_limits: Memory
    ) -> None:
        function = self._function
        packer = PackingEmitter(function, self._spec, self._activation)
        packed_policy = function.make_variable(-1)
        packed_address = function.make_variable(self._networks_address - self._layout.byte_count)
        self._used_lane_count.value = function.constant(0)
        with function.emit_loop(0, self._lanes) as lane, function.emit_if(step_limits[lane] > 0):
            policy_index = policy_indices[lane]
            with function.emit_if(policy_index > packed_policy.value):
                packed_policy.value = policy_index
                packed_address.value += self._layout.byte_count
                source_address = weights_address + policy_index * (self._spec.dim * self._spec.dtype.itemsize)
                packer.emit_packing(source_address, packed_address.value)
            self._network_addresses[lane] = packed_address.value
            self._used_lane_count.value = lane + 1
        # The simulator also steps the lanes that are done, so their outputs must be defined.
        zeros = function.constant(0, self._spec.inner_dtype).broadcast(self._lanes)
        with function.emit_loop(0, self._spec.layer_sizes[-1]) as index:
            self._outputs.store(index * self._lanes, zeros)

    def emit_forward_pass(self, inputs: Sequence[Value], done: Value, step_index: Value) -> list[Value]:
        lanes = self._lanes
        self._is_done.store(0, done)
        for index, value in enumerate(inputs):
            self._inputs.store(index * lanes, value.broadcast(lanes))
        # Odd steps visit the tiles and lanes in reverse, so that they start with the weights that are still
        # cached. The order changes no result.
        is_reversed = (step_index & 1) > 0
        for depth, layer in enumerate(self._layout.hidden_layers):
            with (
                self._emit_reversible_loop(self._function.constant(layer.tile_count), is_reversed) as tile,
                self._emit_lane_loop(is_reversed) as lane,
            ):
                self._emit_tile(depth, tile, lane)
        with self._emit_lane_loop(is_reversed) as lane:
            self._emit_output_layer(lane)
        output_type = LLVM_TYPES[self._spec.dtype]
        output_count = self._spec.layer_sizes[-1]
        return [self._outputs.load(index * lanes, lanes).cast(output_type) for index in range(output_count)]

    @contextlib.contextmanager
    def _emit_reversible_loop(self, count: Value, is_reversed: Value) -> Iterator[Value]:
        with self._function.emit_loop(0, count) as index:
            yield is_reversed.select(count - 1 - index, index)

    @contextlib.contextmanager
    def _emit_lane_loop(self, is_reversed: Value) -> Iterator[Value]:
        """Emits a loop over the lanes whose episodes are not done."""
        with (
            self._emit_reversible_loop(self._used_lane_count.value, is_reversed) as lane,
            self._function.emit_if(self._is_done[lane] < 1, likely=True),
        ):
            yield lane

    def _emit_tile(self, depth: int, tile: Value, lane: Value) -> None:
        """Stores the activations of one tile of the hidden layer at `depth`."""
        function = self._function
        layer = self._layout.hidden_layers[depth]
        length = self._layout.vector_length
        fan_in = layer.source.fan_in
        tile_offset = tile * (layer.tile_size * layer.dtype.itemsize) + layer.byte_offset
        weights = function.make_array(self._network_addresses[lane] + tile_offset, layer.dtype)
        columns = range(0, layer.tile_units, length)

        # Input i is added to the partial sums at index i modulo their number.
        biases = [weights.load(fan_in * layer.tile_units + column, length) for column in columns]
        part_count = _count_partial_sums(layer, self._spec.register_bytes)
        partial_sums = self._make_partial_sums(biases, part_count)
        accumulator_count = part_count * len(columns)
        chunk_size = part_count * math.ceil(_MIN_PRODUCTS_PER_ITERATION / accumulator_count)
        for first_input, input_count in iterate_chunks(function, fan_in, chunk_size):
            for index in range(input_count):
                totals = partial_sums[index % part_count]
                input_index = first_input + index
                value = self._load_layer_input(depth, input_index, lane).broadcast(length)
                for column, total in zip(columns, totals, strict=True):
                    weight = weights.load(input_index * layer.tile_units + column, length)
                    total.value = weight.call_intrinsic("fmuladd", value, total.value)

        target_offset = self._get_buffer_offset(depth, lane) + tile * layer.tile_units
        for column, sums in zip(columns, _add_partial_sums(partial_sums), strict=True):
            weighted_sums = sums.cast(LLVM_TYPES[self._spec.inner_dtype])
            self._buffers.store(target_offset + column, self._activation.emit_activation(weighted_sums))

    def _emit_output_layer(self, lane: Value) -> None:
        """Computes each output as a dot product along its row, as there are usually few outputs."""
        function = self._function
        layout = self._layout
        length = layout.vector_length
        row_size = layout.output_row_size
        fan_in = layout.output_layer.fan_in
        rows_address = self._network_addresses[lane] + layout.output_byte_offset
        rows = function.make_array(rows_address, self._spec.inner_dtype)
        source_offset = self._get_buffer_offset(len(layout.hidden_layers) - 1, lane)
        unit_chunks = iterate_chunks(function, layout.output_layer.fan_out, _ACCUMULATOR_REGISTERS)
        for first_unit, unit_count in unit_chunks:
            units = [first_unit + index for index in range(unit_count)]
            part_count = min(_ACCUMULATOR_REGISTERS // unit_count, math.ceil(fan_in / length / 2))
            biases = [rows.load((unit + 1) * row_size - length, length) for unit in units]
            partial_sums = self._make_partial_sums(biases, part_count)
            for first_input, input_count in iterate_chunks(function, fan_in, part_count * length):
                for start, totals in zip(range(0, input_count, length), partial_sums, strict=False):
                    # The padding units are masked, because 0 times an infinite activation is NaN.
                    active_count = make_active_count(function, input_count - start, length)
                    values = self._buffers.load(source_offset + first_input + start, length, active_count)
                    for unit, total in zip(units, totals, strict=True):
                        weight = rows.load(unit * row_size + first_input + start, length)
                        total.value = weight.call_intrinsic("fmuladd", values, total.value)
            for unit, vector in zip(units, _add_partial_sums(partial_sums), strict=True):
                self._outputs[unit * self._lanes + lane] = _add_lanes(vector)

    def _make_partial_sums(self, biases: Sequence[Value], part_count: int) -> list[list[Variable]]:
        """Returns accumulators [part_count, len(biases)], whose sum over the first axis is `biases`."""
        negative_zero = biases[0].coerce_operand(-0.0)  # the identity of addition, which LLVM can eliminate
        partial_sums = [[self._function.make_variable(bias) for bias in biases]]
        for _ in range(1, part_count):
            partial_sums.append([self._function.make_variable(negative_zero) for _ in biases])
        return partial_sums

    def _load_layer_input(self, depth: int, index: Value, lane: Value) -> Value:
        if depth == 0:
            return self._inputs[index * self._lanes + lane]
        return self._buffers[self._get_buffer_offset(depth - 1, lane) + index]

    def _get_buffer_offset(self, depth: int, lane: Value) -> Value:
        """Returns the offset in the buffers of the values of the hidden layer at `depth`."""
        return (lane * 2 + depth % 2) * self._buffer_size


def _compute_buffer_size(layout: PackedNetwork) -> int:
    return max(layer.padded_units for layer in layout.hidden_layers)


def _count_partial_sums(layer: TiledLayer, register_bytes: int) -> int:
    """Returns the number of parts into which a tile's sums are split, to have enough accumulators."""
    tile_registers = layer.tile_units * layer.dtype.itemsize // register_bytes
    part_count = math.ceil(_ACCUMULATOR_REGISTERS / tile_registers)
    return max(1, min(part_count, layer.source.fan_in // _MIN_PARTIAL_SUM_TERMS))


def _add_partial_sums(partial_sums: Sequence[Sequence[Variable]]) -> list[Value]:
    """Reduces the accumulators of `_make_partial_sums` over their first axis."""
    return [_add_pairwise([part.value for part in parts]) for parts in zip(*partial_sums, strict=True)]


def _add_pairwise(terms: Sequence[Value]) -> Value:
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return _add_pairwise(terms[:middle]) + _add_pairwise(terms[middle:])


def _add_lanes(vector: Value) -> Value:
    while vector.lane_count is not None:
        lower, upper = vector.split_halves()
        vector = lower + upper
    return vector
