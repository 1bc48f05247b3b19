"""The policy file format, which holds only tensors and plain values.

The network's keys are `task`, `sizes`, `activation` (None for a custom module), `observation_scale` and
`state_dict`. The action space's are `actions` (counts or ranges), `first_action`, `action_shape`,
`action_dtype` (None for the weights') and `unbounded_actions`.
"""

from __future__ import annotations

import copy
import math
from typing import Any

from torch import nn

from torchswarm import storage
from torchswarm.policies.action_spaces import load_action_space
from torchswarm.policies.networks import MLPNetwork, ModuleNetwork, Policy
from torchswarm.policies.networks.layers import get_activation_name


def _from_version_3(content: dict[str, Any]) -> dict[str, Any]:
    """Version 3 had one discrete action or a flat box, in which only an infinite range was unbounded."""
    actions = content["actions"]
    if isinstance(actions, int):
        return content | {"action_shape": (), "action_dtype": "int64"}
    is_unbounded = [not math.isfinite(high - low) for low, high in actions]
    return content | {
        "action_shape": (len(actions),),
        "action_dtype": None,
        "unbounded_actions": is_unbounded,
    }


# By format version: the migration to the next version.
_UPGRADES = {
    1: lambda content: content | {"activation": "tanh"},
    2: lambda content: content | {"first_action": 0},
    3: _from_version_3,
}


def save_policy(policy: Policy, task_name: str, path: storage.PathLike) -> None:
    """Writes `policy` to `path`. The stored activation is None for a custom module."""
    network = policy.network
    content = {
        "task": task_name,
        "sizes": network.sizes,
        "observation_scale": network.observation_scale,
        **network.actions.to_dict(),
        "activation": network.activation if isinstance(network, MLPNetwork) else None,
        "state_dict": dict(policy.layers.state_dict()),
    }
    storage.save_file(path, "policy", content)


def load_policy(path: storage.PathLike, module: nn.Module | None = None) -> Policy:
    """Loads a policy that `PolicyTask.save` wrote, as a module from observation to action.

    Args:
        path: The policy file.
        module: For a task that had a custom `module`, an instance with the same architecture, because the
            file holds no code. The instance is not modified.
    """
    content = storage.load_file(path, "policy", _UPGRADES)
    observation_scale = content["observation_scale"]
    actions = load_action_space(content)
    state_dict = content["state_dict"]
    if content["activation"] is not None:
        if module is not None:
            raise ValueError(f"{path} holds an MLP, so module must be None")
        hidden_sizes = content["sizes"][1:-1]
        mlp = MLPNetwork(observation_scale, actions, hidden_sizes, get_activation_name(content["activation"]))
        return Policy(mlp, nn.utils.parameters_to_vector(state_dict.values()))
    if module is None:
        raise ValueError(f"{path} holds the weights of a custom module; pass an instance as module=")
    module = copy.deepcopy(module)
    module.load_state_dict(state_dict, assign=True)
    network = ModuleNetwork(module, observation_scale, actions)
    return Policy(network, network.create_initial_weights().to(next(module.parameters())))
