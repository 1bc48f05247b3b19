"""Describes where each layer of an MLP is in the weight vector, and the dtype in which it is evaluated."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from torchswarm.policies.transition import PolicyTransition


class LayerSpec(NamedTuple):
    """A matrix [fan_out, fan_in] that starts at index `offset`, and is followed by a bias [fan_out]."""

    offset: int
    fan_in: int
    fan_out: int
    dtype: torch.dtype  # of the weighted sums
    result_dtype: torch.dtype  # to which the sums are converted, before any activation
    is_hidden: bool


def describe_layers(transition: PolicyTransition, dtype: torch.dtype) -> list[LayerSpec]:
    """Returns the layers of the network of `transition`, from the first to the last."""
    sizes = transition.network.sizes
    inner_dtype = transition.get_inner_dtype(dtype)
    layers = []
    offset = 0
    for index, (fan_in, fan_out) in enumerate(itertools.pairwise(sizes)):
        is_hidden = index < len(sizes) - 2
        sum_dtype = dtype if index == 0 else inner_dtype
        result_dtype = inner_dtype if is_hidden else dtype
        layers.append(LayerSpec(offset, fan_in, fan_out, sum_dtype, result_dtype, is_hidden))
        offset += (fan_in + 1) * fan_out
    return layers
