"""The default policy network, a multilayer perceptron."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchswarm.policies.action_spaces import ActionSpace
from torchswarm.policies.networks.base import HiddenState, Network, StepFunction
from torchswarm.policies.networks.layers import ACTIVATIONS, Layer, apply_layers
from torchswarm.space.normalization import InputLayer


@dataclass(frozen=True)
class MLPNetwork(Network):
    """The weight vector holds each layer's matrix [out, in], followed by that layer's bias."""

    observation_scale: tuple[float, ...]
    actions: ActionSpace
    hidden: tuple[int, ...]  # the size of each hidden layer
    activation: str = "tanh"

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.observation_scale), *self.hidden, self.actions.output_count)

    @functools.cached_property
    def dim(self) -> int:  # type: ignore[override]
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(self.sizes))

    @property
    def input_layers(self) -> tuple[InputLayer, ...]:
        fan_in, fan_out = self.sizes[:2]
        return (InputLayer(0, fan_out, fan_in * fan_out),)

    def create_initial_weights(self) -> Tensor:
        """The first and last layers are zero. The others are random, to propagate the first one's outputs."""
        generator = torch.Generator().manual_seed(0)
        normal = torch.randn(self.dim, dtype=torch.float64, generator=generator, device="cpu")
        weights = normal / self.compute_fan_in().float().sqrt()
        first_layer_size = (self.sizes[0] + 1) * self.sizes[1]
        last_layer_size = (self.sizes[-2] + 1) * self.sizes[-1]
        weights[:first_layer_size] = 0
        weights[-last_layer_size:] = 0
        return weights

    def compute_fan_in(self) -> Tensor:
        parts = [
            torch.full(((fan_in + 1) * fan_out,), fan_in, device="cpu")
            for fan_in, fan_out in itertools.pairwise(self.sizes)
        ]
        return torch.cat(parts)

    def compute_outputs(
        self, weights: Tensor, inputs: Tensor, hidden_state: HiddenState
    ) -> tuple[Tensor, HiddenState]:
        return self.bind_weights(weights)(inputs, hidden_state)

    def bind_weights(self, weights: Tensor) -> StepFunction:
        layers = list(self._split_layers(weights))
        activation = ACTIVATIONS[self.activation].forward
        return lambda inputs, hidden_state: (apply_layers(layers, inputs, activation), None)

    def build_module(self, weights: Tensor) -> nn.Module:
        modules: list[nn.Module] = []
        for matrix, bias in self._split_layers(weights):
            fan_out, fan_in = matrix.shape
            linear = nn.Linear(fan_in, fan_out, device="meta")  # the meta device draws no random numbers
            linear.weight = nn.Parameter(matrix.clone())
            linear.bias = nn.Parameter(bias.clone())
            modules += [linear, ACTIVATIONS[self.activation]]
        return nn.Sequential(*modules[:-1])  # the output layer has no activation

    def _split_layers(self, weights: Tensor) -> Iterator[Layer]:
        """Yields each layer as views of `weights` [..., dim]."""
        remaining = weights
        for fan_in, fan_out in itertools.pairwise(self.sizes):
            matrix_size = fan_in * fan_out
            matrix, bias, remaining = remaining.tensor_split([matrix_size, matrix_size + fan_out], -1)
            yield Layer(matrix.unflatten(-1, (fan_out, fan_in)), bias)
