"""Finds the keys that the user set but that have no effect on the experiment.

For example, nothing reads `task.hidden` without a policy, or `swarm.topology=local` with `methods=global`. In
a sweep, one job that reads the key is enough. The check covers the command line and the user's experiment
file. It skips inherited keys and unused definitions, and the whole file if the command line sets `tasks`,
`methods` or `study`.

Each `_explain_*` function returns the reason why a key has no effect, or None if the key has an effect.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from torchswarm.studies.config import files
from torchswarm.studies.config.key_usage import (
    BUDGET_KEYS,
    USAGE_HINTS,
    get_keys_read_by_method,
    get_keys_read_by_task,
    is_training_agents,
)
from torchswarm.studies.config.method_config import (
    AGENT_METHOD,
    get_method_names,
    get_method_overrides,
    resolve_method_config,
)
from torchswarm.studies.config.schema import SECTIONS, Config, MethodConfig, TaskConfig
from torchswarm.studies.config.task_config import get_task_names, resolve_task_config
from torchswarm.studies.config.validation import get_definition

_SUPERVISION_KEYS = ("workers", "timeout", "on_error")
_IGNORED_BY_CONTROLLER_STUDY = (
    "tasks",
    "methods",
    "task",
    "swarm",
    "define",
    "agents",
    "ppo",
    "trials",
    "batch",
    "actors",
    *_SUPERVISION_KEYS,
)
_RANDOM_TOPOLOGY_KEYS = ("ppo.every", "ppo.actions")  # topology=random reads these too
_KEY_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\.*([\w.]+)")  # captures the key of an interpolation


def find_unused_keys(config: Config, composed: DictConfig, hydra_config: DictConfig) -> dict[str, str]:
    """Return an error message for each unused key on the command line or in the user's experiment file.

    Keys that the file inherits are not checked. The file is not checked at all if the command line selects
    the tasks, the methods or the study, as a subset of an experiment rarely needs all of the keys.
    """
    overrides = dict(_flatten_config(_parse_value_overrides(hydra_config)))
    user_keys = [key for key, value in overrides.items() if value is not None]
    if not overrides.keys() & {"tasks", "methods", "study"}:
        user_keys += _get_experiment_file_keys(config, hydra_config)

    referenced_keys = _KEY_REFERENCE.findall(str(OmegaConf.to_container(composed)))
    messages = {}
    for key in user_keys:
        if _is_referenced(key, referenced_keys):  # the key has an effect through an interpolation
            continue
        reason = _explain_key(key, config)
        if reason:
            messages[key] = f"{key} has no effect: {reason}"
    return messages


def find_unused_launch_keys(hydra_config: DictConfig, *, is_sweep: bool) -> list[str]:
    """Return an error message for each override of Hydra's own keys that applies only to the other mode."""
    overrides: Any = OmegaConf.to_container(hydra_config.overrides)
    keys = {override.lstrip("+").partition("=")[0] for override in overrides["hydra"] + overrides["task"]}
    if is_sweep:
        if "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys:
            return ["hydra.run.dir has no effect with -m: set hydra.sweep.dir"]
        return []
    unused_keys = [
        key for key in keys if key in ("launcher", "hydra/launcher") or key.startswith("hydra.launcher.")
    ]
    if "hydra.sweep.dir" in keys and "hydra.run.dir" not in keys:
        unused_keys.append("hydra.sweep.dir")
    return [f"{key} has no effect without -m" for key in sorted(unused_keys)]


def _parse_value_overrides(hydra_config: DictConfig) -> dict[str, Any]:
    """Return the values that the command line sets, without deletions and config group selections."""
    arguments: Any = OmegaConf.to_container(hydra_config.overrides.task)
    group_names = hydra_config.runtime.choices
    return {
        override.key_or_group: override.value()
        for override in OverridesParser.create().parse_overrides(arguments)
        if not override.is_delete() and override.get_key_element().lstrip("+") not in group_names
    }


def _get_experiment_file_keys(config: Config, hydra_config: DictConfig) -> list[str]:
    """Return the keys to which the user's experiment file gives a value other than the default.

    The file may define tasks and methods that this run does not select, so those keys are omitted.
    """
    defaults = dict(_flatten_config(asdict(Config())))
    active_definitions = _get_active_definitions(config)
    keys = []
    for key, value in _flatten_config(files.read_user_experiment(hydra_config)):
        definition_key = ".".join(key.split(".")[:3])
        is_inactive = key.startswith("define.") and definition_key not in active_definitions
        if is_inactive and config.study != "controller":
            continue
        if value != defaults.get(key):
            keys.append(key)
    return keys


def _is_referenced(key: str, referenced_keys: list[str]) -> bool:
    """Return whether an interpolation refers to `key`, to a section that contains `key`, or to a subkey."""
    return any(f".{other}." in f".{key}." or other.startswith(f"{key}.") for other in referenced_keys)


def _flatten_config(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value. Mappings below the level of the schema's keys stay whole."""
    for name, value in values.items():
        key_parts = f"{prefix}{name}".split(".")
        depth = _get_schema_depth(key_parts[0])
        if len(key_parts) < depth and isinstance(value, Mapping):
            yield from _flatten_config(value, f"{prefix}{name}.")
        else:
            yield ".".join(key_parts[:depth]), value


def _get_schema_depth(top_level_key: str) -> int:
    if top_level_key == "define":
        return 4  # define.tasks.NAME.KEY
    if top_level_key in SECTIONS:
        return 2  # swarm.KEY
    return 1


def _get_active_definitions(config: Config) -> set[str]:
    """Return `define.tasks.NAME` and `define.methods.NAME` for each task and method that runs."""
    active_tasks = list(get_task_names(config))
    if is_training_agents(config):
        active_tasks.extend(config.agents)
    task_keys = {f"define.tasks.{name}" for name in active_tasks}
    return task_keys | {f"define.methods.{name}" for name in get_method_names(config)}


def _explain_key(key: str, config: Config) -> str | None:
    section, *subkeys = key.split(".")
    if config.study == "controller":
        if section in _IGNORED_BY_CONTROLLER_STUDY:
            return "study=controller generates its own problems and swarms from the keys under controller"
        return None
    if section == "controller":
        return "only study=controller trains the general controller"
    if section in _SUPERVISION_KEYS:
        return _explain_supervision_key(key, config)
    if section in ("ppo", "agents"):
        return _explain_training_key(key, config)
    if section == "define" and len(subkeys) >= 2:
        return _explain_definition_key(config, *subkeys)
    if section == "task" and subkeys:
        return _explain_shared_task_key(subkeys[0], config)
    if section == "swarm" and subkeys:
        return _explain_shared_method_key(subkeys[0], config)
    return None


def _explain_supervision_key(key: str, config: Config) -> str | None:
    names = get_task_names(config)
    if any(resolve_task_config(name, config).policy is None for name in names):
        return None
    return f"{key} applies to functions, and every task is a policy ({', '.join(names)})"


def _explain_training_key(key: str, config: Config) -> str | None:
    if is_training_agents(config):
        return None
    topologies = [resolve_method_config(name, config).topology for name in get_method_names(config)]
    if key in _RANDOM_TOPOLOGY_KEYS and "random" in topologies:
        return None
    return f"agents are trained only in study=scenario, for the method {AGENT_METHOD}"


def _explain_definition_key(config: Config, category: str, name: str, key: str | None = None) -> str | None:
    """Explain `define.CATEGORY.NAME.KEY`, where `category` is "tasks" or "methods"."""
    is_task = category == "tasks"
    if f"define.{category}.{name}" not in _get_active_definitions(config):
        active_names = get_task_names(config) if is_task else get_method_names(config)
        return f"{name} is not among the {category} that run ({', '.join(active_names)})"
    if key is None:
        return None
    schema = TaskConfig if is_task else MethodConfig
    read_keys = get_keys_read_by_task(name, config) if is_task else get_keys_read_by_method(name, config)
    is_valid_key = any(field.name == key for field in fields(schema))  # validation reports a misspelt key
    if is_valid_key and key not in read_keys:
        return _format_inapplicable_reason(key, [name])
    return None


def _explain_shared_task_key(key: str, config: Config) -> str | None:
    names = get_task_names(config)
    definitions = {
        name: get_definition(config.define.tasks, name, "define.tasks")
        for name in names
        if key in get_keys_read_by_task(name, config)
    }
    if not definitions:
        return _format_inapplicable_reason(key, names)
    return _explain_overridden_key(key, getattr(config.task, key), definitions)


def _explain_shared_method_key(key: str, config: Config) -> str | None:
    names = get_method_names(config)
    definitions = {
        name: get_method_overrides(name, config)
        for name in names
        if key in get_keys_read_by_method(name, config)
    }
    if not definitions:
        return _format_inapplicable_reason(key, names)
    # A method that sets `particles` but no budget gets swarm.particles × swarm.iterations evaluations.
    determines_budget = key == "particles" and (config.swarm.iterations or not config.swarm.max_evaluations)
    if determines_budget and any(BUDGET_KEYS.isdisjoint(definition) for definition in definitions.values()):
        return None
    return _explain_overridden_key(key, getattr(config.swarm, key), definitions)


def _explain_overridden_key(
    key: str, shared_value: object, definitions: Mapping[str, Mapping[str, Any]]
) -> str | None:
    """Explain a shared `key` that each of `definitions`, by task or method name, sets to another value."""
    if any(definition.get(key, shared_value) == shared_value for definition in definitions.values()):
        return None
    return f"the value is overridden by the {key} of {', '.join(definitions)}"


def _format_inapplicable_reason(key: str, names: list[str]) -> str:
    reason = f"{key} does not apply to {', '.join(names)}"
    return f"{reason}, as {USAGE_HINTS[key]}" if key in USAGE_HINTS else reason
