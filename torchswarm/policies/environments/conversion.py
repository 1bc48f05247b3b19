"""Converts action spaces, actions and rewards between Gymnasium and torchswarm."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from torchswarm.policies.action_spaces import ActionSpace, DiscreteActions, build_box_actions, get_torch_dtype


def convert_action_space(space: spaces.Space[Any], environment_name: str) -> ActionSpace:
    """Raises `ValueError` for a type of `space` that a network's outputs cannot encode."""
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(
            counts=(int(space.n),), starts=(int(space.start),), shape=(), dtype=torch.int64
        )
    if not isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(
            f"{environment_name} has the action space {space}; "
            "expected Discrete, MultiDiscrete, MultiBinary or Box"
        )
    dtype = get_torch_dtype(np.dtype(space.dtype).name)
    if isinstance(space, spaces.MultiDiscrete):
        counts = tuple(space.nvec.ravel().tolist())
        starts = tuple(space.start.ravel().tolist())
        return DiscreteActions(counts=counts, starts=starts, shape=space.shape, dtype=dtype)
    if isinstance(space, spaces.MultiBinary):
        return build_box_actions([(0, 1)] * spaces.flatdim(space), space.shape, dtype)
    bounds = list(zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True))
    return build_box_actions(bounds, space.shape, dtype)


def to_gymnasium_action(actions: np.ndarray, space: spaces.Space[Any], *batch_shape: int) -> Any:
    """Returns a copy of `actions` as elements of `space`, with the leading dimensions `batch_shape`."""
    assert space.shape is not None
    actions = actions.reshape((*batch_shape, *space.shape))
    if isinstance(space, spaces.Discrete):
        return actions.tolist()
    return actions.astype(space.dtype)


def convert_reward(reward: object, environment_name: str) -> float:
    """Accepts a number, or an array or sequence of one element. NaN and infinities are preserved."""
    if isinstance(reward, float):
        return float(reward)
    try:
        values = reward if isinstance(reward, torch.Tensor) else np.asarray(reward)
        return float(values.item())
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{environment_name} returned reward={reward!r:.80}; expected one number") from None
