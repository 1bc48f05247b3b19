"""What the two layouts of a block's networks have in common: their description, interface and activation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from torchswarm.compiler.backends.llvm import elementary, primitives
from torchswarm.compiler.backends.llvm.builder import FunctionBuilder, Memory
from torchswarm.compiler.backends.llvm.values import Value
from torchswarm.compiler.ir.scalars import ScalarProgram

CACHE_LINE_BYTES = 64


class LayerSlice(NamedTuple):
    """The position of a layer in the weight vector."""

    matrix_offset: int
    fan_in: int
    fan_out: int

    @property
    def bias_offset(self) -> int:
        return self.matrix_offset + self.fan_in * self.fan_out

    @property
    def end_offset(self) -> int:
        return self.bias_offset + self.fan_out


class NetworkSpec(NamedTuple):
    """Everything about an MLP that determines the generated code."""

    layer_sizes: tuple[int, ...]  # from the inputs to the outputs
    activation_program: ScalarProgram | None  # None for tanh, which has a specialized implementation
    dtype: torch.dtype  # of the weight vector, the inputs and the outputs
    inner_dtype: torch.dtype  # of the activations and of the layers after the first
    is_wide: bool  # whether SIMD lanes run along a layer's units, rather than across policies
    register_bytes: int  # the size of the target's vector registers

    @property
    def layers(self) -> list[LayerSlice]:
        layers = []
        offset = 0
        for fan_in, fan_out in itertools.pairwise(self.layer_sizes):
            layers.append(LayerSlice(offset, fan_in, fan_out))
            offset = layers[-1].end_offset
        return layers

    @property
    def dim(self) -> int:
        """The length of the weight vector."""
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(self.layer_sizes))


class NetworkEmitter(Protocol):
    """Emits the code of a block's networks. Its inputs and outputs have one lane per rollout."""

    def emit_weight_packing(
        self, weights_address: Value, policy_indices: Memory, step_limits: Memory
    ) -> None:
        """Copies each lane's row of the matrix [policies, dim] at `weights_address` to the scratch memory.

        `policy_indices` and `step_limits` have one element per lane. A lane whose limit is 0 may be skipped.
        """

    def emit_forward_pass(self, inputs: Sequence[Value], done: Value, step_index: Value) -> list[Value]:
        """Returns one vector per output. The lanes in which `done` is true hold arbitrary values."""


class ActivationEmitter(NamedTuple):
    """Emits the activation of the hidden units."""

    function: FunctionBuilder
    program: ScalarProgram | None  # None for tanh
    arguments: Memory  # the runtime arguments of `program`

    def emit_weight_scaling(self, weights: Value) -> Value:
        """Returns a hidden layer's `weights` times the input scale that `emit_activation` expects."""
        if self.program is None:
            return weights * elementary.TANH_INPUT_SCALE
        return weights

    def emit_activation(self, weighted_sums: Value) -> Value:
        if self.program is None:
            return elementary.scaled_tanh(weighted_sums)
        return primitives.emit_program(self.function, self.program, self.arguments, x=weighted_sums)
