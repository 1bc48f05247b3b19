"""Policy networks whose weights are one flat vector, in the order of `parameters_to_vector`."""

from torchswarm.policies.networks.base import Network, NetworkFactory, StepFunction
from torchswarm.policies.networks.mlp import MLPNetwork
from torchswarm.policies.networks.module_network import ModuleNetwork
from torchswarm.policies.networks.policy import Policy

__all__ = ["MLPNetwork", "ModuleNetwork", "Network", "NetworkFactory", "Policy", "StepFunction"]
