"""The weights of a multilayer perceptron, as a flat list of each layer's matrix and bias in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchswarm.policies.networks.layers import Layer
from torchswarm.threads import use_threads

_HIDDEN_GAIN = math.sqrt(2)  # of the hidden layers' orthogonal initialization, as is usual for PPO


def to_layers(weights: Sequence[Tensor]) -> list[Layer]:
    return list(map(Layer, weights[::2], weights[1::2]))


def get_layer_sizes(weights: Sequence[Tensor]) -> list[int]:
    """Returns the input size and each layer's output size. Raises ValueError if the shapes do not chain."""
    sizes = [weights[0].shape[-1], *(len(bias) for bias in weights[1::2])]
    expected_shapes: list[tuple[int, ...]] = []
    for input_size, output_size in itertools.pairwise(sizes):
        expected_shapes += [(output_size, input_size), (output_size,)]
    shapes = [tuple(weight.shape) for weight in weights]
    if shapes != expected_shapes:
        raise ValueError(f"weights have the shapes {shapes}; expected {expected_shapes}")
    return sizes


@use_threads(1)
def initialize_weights(sizes: Sequence[int], output_gain: float, generator: torch.Generator) -> list[Tensor]:
    """Returns orthogonal matrices and zero biases. `sizes` is as `get_layer_sizes` returns it."""
    gains = [_HIDDEN_GAIN] * (len(sizes) - 2) + [output_gain]
    weights = []
    for (input_size, output_size), gain in zip(itertools.pairwise(sizes), gains, strict=True):
        matrix = torch.nn.init.orthogonal_(torch.empty(output_size, input_size), gain, generator)
        weights += [matrix, torch.zeros(output_size)]
    return weights
