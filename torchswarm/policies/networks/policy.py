"""One trained policy as an ordinary `nn.Module`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchswarm.policies.networks.base import Network

# Converts an element of any Gymnasium observation space to a vector.
ObservationFlattener = Callable[[Any], ArrayLike]


class Policy(nn.Module):
    """Maps raw observations [..., in] to actions [..., *shape], in the shape and dtype of the action space.

    A recurrent policy keeps its hidden state between calls, until `reset`.

    Args:
        network: The architecture.
        weights: The network's weights [dim], which are copied.
        flatten_observation: Applied to an observation whose last axis is not the network's input size.
    """

    def __init__(
        self, network: Network, weights: Tensor, flatten_observation: ObservationFlattener | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.layers = network.build_module(weights.detach())
        self._flatten_observation = flatten_observation
        self.reset()

    def reset(self) -> None:
        """Clears the hidden state. Call this before each episode."""
        self._hidden_state: Sequence[Any] = ()

    def forward(self, observation: Any) -> Tensor:
        network = self.network
        is_flat = getattr(observation, "shape", ())[-1:] == network.sizes[:1]
        if self._flatten_observation is not None and not is_flat:
            observation = self._flatten_observation(observation)
        observation = torch.as_tensor(observation).to(next(self.parameters()))
        inputs = torch.stack(network.scale_observation(observation.unbind(-1)), -1)
        outputs = self.layers(inputs.reshape(-1, inputs.shape[-1]), *self._hidden_state)
        if network.is_recurrent:
            outputs, *self._hidden_state = outputs
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[-1])
        return network.actions.format_actions(network.actions.decode_outputs(outputs))
