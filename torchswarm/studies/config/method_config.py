"""Lists an experiment's methods, and resolves the config of each from its name and its overrides."""

from typing import Any

from torchswarm.controllers import registry
from torchswarm.studies.config.schema import EXTERNAL_ALGORITHMS, SWARM_ALGORITHM, Config, MethodConfig
from torchswarm.studies.config.validation import (
    format_suggestion,
    get_definition,
    to_unique_list,
    validate_config,
)
from torchswarm.studies.errors import RunError
from torchswarm.training import general

AGENT_METHOD = "ppo"  # in study=scenario, the method whose controller is a trained agent


def get_method_names(config: Config) -> list[str]:
    """The names of the methods to run."""
    names = config.methods
    if names is None:
        names = list(config.define.methods) or SWARM_ALGORITHM
    return [str(name) for name in to_unique_list(names, "methods")]


def get_method_key(name: str, config: Config) -> str:
    """The config key under which errors in the method `name` are reported."""
    return f"define.methods.{name}" if config.define.methods.get(name) else "swarm"


def get_method_overrides(name: str, config: Config) -> dict[str, Any]:
    """The keys of `swarm` that a method overrides: those that `name` implies, and those under `define`."""
    implied = _get_implied_overrides(name, config)
    return implied | get_definition(config.define.methods, name, "define.methods")


def resolve_method_config(name: str, config: Config) -> MethodConfig:
    """The shared `swarm` keys with the overrides of `name`, before `build_method` adjusts the budget."""
    values = vars(config.swarm) | get_method_overrides(name, config)
    return validate_config(MethodConfig, values, get_method_key(name, config))


def _get_implied_overrides(name: str, config: Config) -> dict[str, Any]:
    topology_names = [*registry.TOPOLOGY_NAMES, *general.BASELINES]
    if name in EXTERNAL_ALGORITHMS:
        return {"algorithm": name}
    if name in topology_names or name.endswith(".pt"):
        return {"algorithm": SWARM_ALGORITHM, "topology": name}
    if name == AGENT_METHOD and config.study == "scenario":
        return {"algorithm": SWARM_ALGORITHM, "topology": "local"}  # the trained agent replaces "local"
    if name == SWARM_ALGORITHM or name in config.define.methods:
        return {}
    known_names = [SWARM_ALGORITHM, *topology_names, *EXTERNAL_ALGORITHMS, *config.define.methods]
    suggestion = format_suggestion(name, known_names)
    raise RunError(f"methods: {name} is not one of {', '.join(known_names)}{suggestion}")
