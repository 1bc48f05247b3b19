"""Searches the weights of a policy as if its observations were normalized.

Normalizing the inputs of a linear layer is equivalent to changing that layer. The normalization is therefore
folded into the weights when a position is decoded, and the policy itself reads raw observations.

In the functions here, `sums` [..., 3, observations] holds the sums of 1, x and x² over the observations x,
and its leading axes broadcast to those of the positions [..., D].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, materialize_tensor, where_unlikely

# An observation counts as constant if its standard deviation is below this fraction of its root mean square.
# The value was chosen empirically.
_MIN_RELATIVE_STD = 1e-7


class InputLayer(NamedTuple):
    """The location, in a flat vector of weights, of a linear layer that reads the observations."""

    matrix_offset: int  # the index of the first entry of the matrix [row_count, observations]
    row_count: int
    bias_offset: int


class ObservationStatistics(NamedTuple):
    """The sums [R, 3, observations] of each run, in float64."""

    sums: Tensor
    sums_of_best: Tensor  # the value of `sums` when the best point was last evaluated


class ObservationNormalizer:
    """Decodes positions into weights, with each run's own statistics of the observations.

    Args:
        base_weights: [D]: a position is a change to these weights.
        layers: The fields of each `InputLayer`.
        observation_count: The number of the network's inputs.

    Attributes:
        statistics: The tensors of the engine's state, which the engine assigns and updates in place.
    """

    statistics: ObservationStatistics

    def __init__(self, base_weights: Tensor, layers: Sequence[Sequence[int]], observation_count: int) -> None:
        self.base_weights = base_weights
        self.layers = tuple(InputLayer(*layer) for layer in layers)
        self.observation_count = observation_count

    def to_weights(self, positions: Tensor, *, best: bool = False) -> Tensor:
        """Decodes `positions` [..., D], which hold each run's rows in turn. `best` uses `sums_of_best`."""
        sums = self.statistics.sums_of_best if best else self.statistics.sums
        by_run = positions.reshape(len(sums), -1, len(self.base_weights))
        return decode_weights(by_run, self.base_weights, self.layers, sums[:, None]).view(positions.shape)

    def to_dict(self) -> dict[str, Any]:
        """Returns tensors and plain values."""
        return {
            "base": self.base_weights,
            "layers": [tuple(layer) for layer in self.layers],
            "observation_count": self.observation_count,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], template: Tensor) -> ObservationNormalizer:
        """The inverse of `to_dict`. The weights get the dtype and the device of `template`."""
        return cls(stored["base"].to(template), stored["layers"], stored["observation_count"])


def decode_weights(
    positions: Tensor, base_weights: Tensor, layers: Sequence[InputLayer], sums: Tensor
) -> Tensor:
    """Returns the weights, for raw observations, of the policies at `positions`."""
    mean, scale = _compute_mean_and_scale(sums)
    return base_weights + fold_normalization(positions, layers, mean, scale)


def convert_positions(
    positions: Tensor, layers: Sequence[InputLayer], old_sums: Tensor, new_sums: Tensor
) -> Tensor:
    """Returns the positions that encode, under `new_sums`, the policies that `positions` did before."""
    old_mean, old_scale = _compute_mean_and_scale(old_sums)
    new_mean, new_scale = _compute_mean_and_scale(new_sums)
    return fold_normalization(positions, layers, (old_mean - new_mean) / new_scale, old_scale / new_scale)


def fold_normalization(weights: Tensor, layers: Sequence[InputLayer], mean: Tensor, scale: Tensor) -> Tensor:
    """Returns weights that map x to what `weights` map (x − mean) / scale to."""
    mean = materialize_tensor(mean.to(weights))[..., None, :]
    index = make_index_range(weights.shape[-1], weights)
    scale = materialize_tensor(scale.to(weights))[..., None, :]
    for layer in layers:
        matrix_end = layer.matrix_offset + layer.row_count * mean.shape[-1]
        matrix = weights[..., layer.matrix_offset : matrix_end].unflatten(-1, (layer.row_count, -1)) / scale
        bias = weights[..., layer.bias_offset : layer.bias_offset + layer.row_count] - (matrix * mean).sum(-1)
        # All positions share the divisors, which is cheaper than gathering each position's `matrix`.
        scales = scale.expand(*scale.shape[:-2], layer.row_count, -1).flatten(-2)
        ones = torch.ones_like(index, dtype=weights.dtype)
        divisors = materialize_tensor(_replace_slice(ones, layer.matrix_offset, scales))
        is_in_matrix = (index >= layer.matrix_offset) & (index < matrix_end)
        weights = where_unlikely(is_in_matrix, weights / divisors, weights)
        weights = _replace_slice(weights, layer.bias_offset, bias)
    return weights


def _replace_slice(values: Tensor, start: int, replacement: Tensor) -> Tensor:
    """Replaces a short range of the last axis, so that a kernel copies the rest at full speed."""
    length = replacement.shape[-1]
    index = make_index_range(values.shape[-1], values) - start
    padded = materialize_tensor(replacement)[..., index.clamp(0, length - 1)]
    return where_unlikely((index >= 0) & (index < length), padded, values)


def _compute_mean_and_scale(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The scale is the standard deviation, or max(|mean|, 1) for a constant observation."""
    count, total, total_of_squares = sums.unbind(-2)
    count = count.clamp(min=1)
    mean = total / count
    mean_square = total_of_squares / count
    std = (mean_square - mean**2).clamp(min=0).sqrt()
    is_varying = std > _MIN_RELATIVE_STD * mean_square.sqrt()
    return mean, std.where(is_varying, mean.abs().clamp(min=1))
