"""Emits the forward pass of a block of narrow MLPs, in which each SIMD lane has its own weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.values import LLVM_TYPES, Value
from torchswarm.policies.cpu.network import ActivationEmitter, LayerSlice, NetworkSpec

# A layer with at most this many inputs keeps them in registers. Empirical.
_MAX_REGISTER_INPUTS = 4
# An output layer with at most this many units is fused with the last hidden layer. Empirical.
_MAX_FUSED_OUTPUTS = 4
# The number of registers that accumulate independent dot products, to hide their latency. Empirical.
_ACCUMULATOR_REGISTERS = 8


class NarrowNetworkEmitter:
    """The `NetworkEmitter` of the narrow layout.

    The scratch memory has a region in `NetworkSpec.dtype` for the first layer, and one in the inner dtype for
    the others. A region holds one vector for each weight, followed by two buffers for the values of a layer.
    All offsets into a region count vectors of `lanes` elements.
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
        self._first_region = function.make_array(scratch_address, spec.dtype)
        inner_address = scratch_address + _count_region_elements(spec, lanes) * spec.dtype.itemsize
        self._inner_region = function.make_array(inner_address, spec.inner_dtype)
        self._lanes = lanes
        self._activation = activation
        self._layers = spec.layers
        self._register_bytes = spec.register_bytes
        self._dtype = spec.dtype
        self._inner_type = LLVM_TYPES[spec.inner_dtype]
        self._dim = spec.dim
        self._buffer_offsets = (spec.dim, spec.dim + max(spec.layer_sizes))

    @staticmethod
    def count_scratch_bytes(spec: NetworkSpec, lanes: int) -> int:
        return _count_region_elements(spec, lanes) * (spec.dtype.itemsize + spec.inner_dtype.itemsize)

    def emit_weight_packing(
        self, weights_address: Value, policy_indices: Memory, step_limits: Memory
    ) -> None:
        function = self._function
        weights = function.make_array(weights_address, self._dtype)
        for layer in self._layers:
            region = self._get_region(layer)
            with (
                function.emit_loop(0, self._lanes) as lane,
                function.emit_loop(layer.matrix_offset, layer.end_offset) as index,
            ):
                region[index * self._lanes + lane] = weights[policy_indices[lane] * self._dim + index]
            if layer is not self._layers[-1]:
                with function.emit_loop(layer.matrix_offset, layer.end_offset) as index:
                    scaled = self._activation.emit_weight_scaling(self._load_vector(layer, index))
                    region.store(index * self._lanes, scaled)

    def emit_forward_pass(self, inputs: Sequence[Value], done: Value, step_index: Value) -> list[Value]:
        *hidden_layers, output_layer = self._layers
        for index, value in enumerate(inputs):
            self._first_region.store(
                (self._buffer_offsets[0] + index) * self._lanes, value.broadcast(self._lanes)
            )
        if hidden_layers and output_layer.fan_out <= _MAX_FUSED_OUTPUTS:
            outputs = self._emit_with_fused_outputs(hidden_layers, output_layer)
        else:
            offset = self._emit_buffered_layers(self._layers) * self._lanes
            outputs = [
                self._inner_region.load(offset + index * self._lanes, self._lanes)
                for index in range(output_layer.fan_out)
            ]
        return [output.cast(LLVM_TYPES[self._dtype]) for output in outputs]

    def _emit_buffered_layers(self, layers: Sequence[LayerSlice]) -> int:
        """Emits `layers`, alternating between the buffers. Returns the offset of the last layer's values."""
        source_offset, target_offset = self._buffer_offsets
        for layer in layers:
            for unit, value in self._emit_weighted_sums(layer, source_offset):
                if layer is not self._layers[-1]:
                    value = self._activation.emit_activation(value)
                self._inner_region.store((target_offset + unit) * self._lanes, value)
            source_offset, target_offset = target_offset, source_offset
        return source_offset

    def _emit_with_fused_outputs(
        self, hidden_layers: Sequence[LayerSlice], output_layer: LayerSlice
    ) -> list[Value]:
        """Adds each unit of the last hidden layer to the outputs as it is computed, without storing it."""
        outputs = [
            self._function.make_variable(self._load_vector(output_layer, output_layer.bias_offset + index))
            for index in range(output_layer.fan_out)
        ]
        source_offset = self._emit_buffered_layers(hidden_layers[:-1])
        for unit, weighted_sum in self._emit_weighted_sums(hidden_layers[-1], source_offset):
            activated = self._activation.emit_activation(weighted_sum)
            for index, output in enumerate(outputs):
                output.value = self._load_weight(output_layer, index, unit) * activated + output.value
        return [output.value for output in outputs]

    def _emit_weighted_sums(self, layer: LayerSlice, source_offset: int) -> Iterator[tuple[Value, Value]]:
        """Yields (unit index, weighted sum). The caller's code is emitted inside the loop over the units."""
        if layer.fan_in <= _MAX_REGISTER_INPUTS:
            return self._emit_unrolled_sums(layer, source_offset)
        return self._emit_grouped_sums(layer, source_offset)

    def _emit_unrolled_sums(self, layer: LayerSlice, source_offset: int) -> Iterator[tuple[Value, Value]]:
        """Computes one unit per iteration, from inputs that stay in registers."""
        inputs = [self._load_vector(layer, source_offset + index) for index in range(layer.fan_in)]
        with self._function.emit_loop(0, layer.fan_out) as unit:
            total = self._load_vector(layer, layer.bias_offset + unit)
            for index, value in enumerate(inputs):
                total = self._load_weight(layer, unit, index) * value + total
            yield unit, total.cast(self._inner_type)

    def _emit_grouped_sums(self, layer: LayerSlice, source_offset: int) -> Iterator[tuple[Value, Value]]:
        """Computes a group of units per iteration, in one loop over the inputs, to hide the latency."""
        function = self._function
        vector_bytes = self._lanes * self._get_region(layer).itemsize
        full_group_size = max(1, _ACCUMULATOR_REGISTERS * self._register_bytes // vector_bytes)
        remainder = layer.fan_out % full_group_size
        boundary = layer.fan_out - remainder
        for start, end, group_size in ((0, boundary, full_group_size), (boundary, layer.fan_out, remainder)):
            if start == end:
                continue
            with function.emit_loop(start, end, group_size) as first_unit:
                units = [first_unit + index for index in range(group_size)]
                totals = [
                    function.make_variable(self._load_vector(layer, layer.bias_offset + unit))
                    for unit in units
                ]
                with function.emit_loop(0, layer.fan_in) as input_index:
                    value = self._load_vector(layer, source_offset + input_index)
                    for unit, total in zip(units, totals, strict=True):
                        total.value = self._load_weight(layer, unit, input_index) * value + total.value
                for unit, total in zip(units, totals, strict=True):
                    yield unit, total.value.cast(self._inner_type)

    def _load_weight(self, layer: LayerSlice, row: Value | int, column: Value | int) -> Value:
        return self._load_vector(layer, layer.matrix_offset + row * layer.fan_in + column)

    def _load_vector(self, layer: LayerSlice, offset: Value | int) -> Value:
        return self._get_region(layer).load(offset * self._lanes, self._lanes)

    def _get_region(self, layer: LayerSlice) -> Memory:
        """Returns the region that holds the weights and the inputs of `layer`."""
        return self._first_region if layer is self._layers[0] else self._inner_region


def _count_region_elements(spec: NetworkSpec, lanes: int) -> int:
    return (spec.dim + 2 * max(spec.layer_sizes)) * lanes
