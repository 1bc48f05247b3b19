"""Dense layers and activation functions, which policies and controllers share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A key of `ACTIVATIONS`, or torch's class, module or function for that activation.
Activation = str | type[nn.Module] | Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, nn.Module] = {
    "tanh": nn.Tanh(),
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(),
    "elu": nn.ELU(),
    "gelu": nn.GELU(),
    "silu": nn.SiLU(),
    "softplus": nn.Softplus(),
    "sigmoid": nn.Sigmoid(),
    "identity": nn.Identity(),
}


def get_activation_name(activation: Activation) -> str:
    """Returns the key of `activation` in `ACTIVATIONS`. A module must have its default arguments."""
    for name, module in ACTIVATIONS.items():
        equivalents = (name, type(module), getattr(torch, name, name), getattr(nn.functional, name, name))
        is_equal_module = type(activation) is type(module) and repr(activation) == repr(module)
        if activation in equivalents or is_equal_module:
            return name
    raise ValueError(
        f"activation={activation!r:.80} must be one of {', '.join(ACTIVATIONS)}; for another, pass module="
    )


class Layer(NamedTuple):
    """The weights of a dense layer, for one network or for a batch of networks."""

    matrix: Tensor  # [out, in], or [networks, out, in]
    bias: Tensor  # [out], or [networks, out]


def apply_layers(
    layers: Iterable[Layer], inputs: Tensor, activation: Callable[[Tensor], Tensor] = torch.tanh
) -> Tensor:
    """Maps [..., in] to [..., out]; for a batch of networks, [networks, n, in] to [networks, n, out].

    `activation` is applied between layers, and not to the result.
    """
    values = inputs
    for index, (matrix, bias) in enumerate(layers):
        if index > 0:
            values = activation(values)
        if matrix.ndim == 2:
            values = torch.nn.functional.linear(values, matrix, bias)
        else:
            values = torch.baddbmm(bias[:, None], values, matrix.mT)
    return values
