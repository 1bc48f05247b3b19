"""Lists an experiment's tasks, and resolves the config of each from its name and its overrides."""

from dataclasses import replace

from torchswarm.objectives.functions import FUNCTIONS
from torchswarm.policies.simulators import SIMULATORS
from torchswarm.studies.config import suites
from torchswarm.studies.config.schema import Config, TaskConfig
from torchswarm.studies.config.validation import (
    format_suggestion,
    get_definition,
    to_unique_list,
    validate_config,
)
from torchswarm.studies.errors import RunError

_DEFAULT_TASK = "pendulum_swingup"


def get_task_names(config: Config) -> list[str]:
    """The names of the tasks to run. An integer in `tasks` means the BBOB function of that number."""
    names = config.tasks
    if names is None:
        names = list(config.define.tasks) or _DEFAULT_TASK
    return [f"bbob_f{name}" if type(name) is int else str(name) for name in to_unique_list(names, "tasks")]


def get_task_key(name: str, config: Config) -> str:
    """The config key under which errors in the task `name` are reported."""
    return f"define.tasks.{name}" if config.define.tasks.get(name) else "task"


def resolve_task_config(name: str, config: Config) -> TaskConfig:
    """The shared `task` keys with the overrides of `name`. Exactly one of `function` and `policy` is set."""
    key = get_task_key(name, config)
    overrides = get_definition(config.define.tasks, name, "define.tasks")
    task_config = validate_config(TaskConfig, vars(config.task) | overrides, key)
    if task_config.function is not None and task_config.policy is not None:
        raise RunError(f"{key} has both a function and a policy")
    if task_config.function is not None or task_config.policy is not None:
        return task_config
    if name in FUNCTIONS or suites.NAME_PATTERN.fullmatch(name):
        return replace(task_config, function=name)
    if name not in SIMULATORS:
        _validate_gymnasium_id(name)
    return replace(task_config, policy=name)


def _validate_gymnasium_id(name: str) -> None:
    import gymnasium  # only tasks that are not built in pay for this import

    # "module:Name-v0" is registered only once Gymnasium imports that module.
    if name in gymnasium.registry or ":" in name:
        return
    suggestion = format_suggestion(name, [*FUNCTIONS, *SIMULATORS, *gymnasium.registry])
    raise RunError(
        f"tasks: {name} is neither built in nor a Gymnasium id, and define.tasks.{name} gives no "
        f"function or policy{suggestion}"
    )
