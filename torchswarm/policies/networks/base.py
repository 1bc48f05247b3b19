"""The interface of a policy network that is evaluated for a batch of weight vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from torchswarm.policies.action_spaces import ActionSpace
from torchswarm.space.normalization import InputLayer

# A recurrent module defines the structure of its own hidden state. None at the start of an episode.
HiddenState = Sequence[Any] | None
# Maps (inputs, hidden state) to (outputs, next hidden state).
StepFunction = Callable[[Tensor, HiddenState], tuple[Tensor, HiddenState]]


class Network:
    """Maps scaled observations to outputs, which `actions` decodes. The caller supplies the weights."""

    observation_scale: tuple[float, ...]
    actions: ActionSpace
    dim: int  # the number of weights
    is_recurrent = False
    runs_user_code = False

    @property
    def sizes(self) -> tuple[int, ...]:
        """The layer sizes, from the observations to the outputs."""
        raise NotImplementedError

    @property
    def input_layers(self) -> tuple[InputLayer, ...]:
        """The layers into which a normalization of the observations can be folded."""
        raise NotImplementedError

    def create_initial_weights(self) -> Tensor:
        """Returns the weights [dim] from which a search without bounds starts."""
        raise NotImplementedError

    def compute_fan_in(self) -> Tensor:
        """Returns, for each weight, the number of inputs of the unit that the weight belongs to: [dim]."""
        raise NotImplementedError

    def compute_outputs(
        self, weights: Tensor, inputs: Tensor, hidden_state: HiddenState
    ) -> tuple[Tensor, HiddenState]:
        """Maps `weights` [policies, dim] and `inputs` [policies, episodes, in] to [policies, episodes, out].

        The second result is the `hidden_state` for the next step.
        """
        raise NotImplementedError

    def bind_weights(self, weights: Tensor) -> StepFunction:
        """Returns `compute_outputs` for `weights`, which the caller may later overwrite in place."""
        return functools.partial(self.compute_outputs, weights)

    def build_module(self, weights: Tensor) -> nn.Module:
        """Returns a module from scaled observations to outputs, with a copy of `weights` [dim]."""
        raise NotImplementedError

    def scale_observation(self, observation: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Multiplies each component of `observation` by its factor in `observation_scale`."""
        pairs = zip(observation, self.observation_scale, strict=True)
        return tuple(value if factor == 1 else value * factor for value, factor in pairs)


# Builds a network from the observation scale and the action space.
NetworkFactory = Callable[[tuple[float, ...], ActionSpace], Network]
