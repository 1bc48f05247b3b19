"""The box in which a policy's weights are searched, if the user gives no bounds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchswarm.policies.networks import MLPNetwork
from torchswarm.policies.task import PolicyTask
from torchswarm.space.normalization import InputLayer

# The bounds of each weight in Okada (2023), which suit a task whose episodes are all alike.
FIXED_EPISODE_BOUNDS = (-10.0, 10.0)
# The width of the box of a unit's weights, times the square root of its number of inputs. Empirical.
_BOX_WIDTH = 2.2
# Saturating hidden units get a box this many times as wide, or they would stay almost linear. Empirical.
_SATURATING_WIDTH_FACTOR = 5
# In a small network, the layer after those units gets a box this many times as wide. Empirical.
_OUTPUT_WIDTH_FACTOR = 2.5
# A small network has at most this many weights. Larger ones have few local optima. Empirical.
_MAX_SMALL_NETWORK_DIM = 400


class WeightNormalization(NamedTuple):
    """What a search needs to express its positions as changes to weights, on normalized observations."""

    base_weights: Tensor
    input_layers: tuple[InputLayer, ...]
    observation_count: int


class SearchBox(NamedTuple):
    bounds: np.ndarray  # [dim, 2]
    x0: Any
    normalization: WeightNormalization | None


def has_small_network(task: PolicyTask) -> bool:
    """Whether the policy is an MLP with hidden layers but few weights, which has many local optima."""
    return bool(task.hidden) and task.dim <= _MAX_SMALL_NETWORK_DIM


def choose_search_box(task: PolicyTask, x0: Any, plays_new_episodes: bool) -> SearchBox:
    """On new episodes, the box holds changes to the initial weights, and only sets the scale of the steps."""
    if not plays_new_episodes:
        return SearchBox(np.tile(FIXED_EPISODE_BOUNDS, (task.dim, 1)), x0, None)
    network = task.rollout.network
    widths = _BOX_WIDTH / network.compute_fan_in().float().sqrt().numpy()
    if x0 is not None:
        base_weights = task.validate_single_policy(x0).detach().clone()
        x0 = np.zeros(task.dim)
    else:
        base_weights = network.create_initial_weights()
        if isinstance(network, MLPNetwork) and network.activation in ("tanh", "sigmoid"):
            output_weight_count = (network.sizes[-2] + 1) * network.sizes[-1]
            widths[:-output_weight_count] *= _SATURATING_WIDTH_FACTOR
            if has_small_network(task):
                widths[-output_weight_count:] *= _OUTPUT_WIDTH_FACTOR
    normalization = WeightNormalization(base_weights, network.input_layers, task.observation_count)
    return SearchBox(np.outer(widths, [-0.5, 0.5]), x0, normalization)
