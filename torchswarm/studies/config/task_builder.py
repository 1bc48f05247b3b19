"""Builds the `Task`s that one entry of `tasks` stands for: functions, suite functions or policies."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchswarm import memory
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.objectives.formula import Formula
from torchswarm.objectives.functions import FUNCTIONS
from torchswarm.policies.search_box import FIXED_EPISODE_BOUNDS
from torchswarm.policies.simulator import Simulator
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.studies.config import suites, targets
from torchswarm.studies.config.schema import Config, TaskConfig
from torchswarm.studies.config.task import Task, build_configured_problem
from torchswarm.studies.config.task_bounds import TaskBounds, build_bounds, count_variables
from torchswarm.studies.config.task_config import get_task_key, resolve_task_config
from torchswarm.studies.config.validation import to_unique_list, wrap_config_errors
from torchswarm.validation import validate_integer

_BYTES_PER_ROTATION_ENTRY = 40  # an estimate of the peak while a rotation matrix is generated


def build_tasks(name: str, config: Config) -> list[Task]:
    """One task for each size and each budget of `name`, and for each function if `name` is a suite."""
    task_config = resolve_task_config(name, config)
    key = get_task_key(name, config)
    with wrap_config_errors(key):
        if task_config.policy is not None:
            tasks = list(_build_policy_tasks(name, task_config, key, config.seed))
        else:
            tasks = []
            for task in _build_function_tasks(name, task_config, key):
                tasks += _expand_budgets(task, key)
        for task in tasks:
            if task.row_count and config.trials not in (1, task.row_count):
                raise ValueError(
                    f"{name} has a row for each of {task.row_count} trials, but trials={config.trials}"
                )
    return tasks


def _expand_budgets(task: Task, key: str) -> list[Task]:
    """A copy of `task` for each value of `evaluations_per_dim`."""
    if task.config.evaluations_per_dim is None:
        return [task]
    tasks = []
    for evaluations_per_dim in to_unique_list(task.config.evaluations_per_dim, f"{key}.evaluations_per_dim"):
        budget = validate_integer("evaluations_per_dim", evaluations_per_dim) * task.dim
        tasks.append(replace(task, name=f"{task.name}_e{evaluations_per_dim}", budget=budget))
    return tasks


def _build_function_tasks(name: str, config: TaskConfig, key: str) -> Iterator[Task]:
    if isinstance(config.function, str) and (match := suites.NAME_PATTERN.fullmatch(config.function)):
        suite, function_number = match.groups()
        yield from _build_suite_tasks(name, suite, function_number, config, key)
        return
    function = _load_function(config.function, key)
    if not isinstance(function, Formula):
        _reject_shift_and_rotation(name, config)
    for requested_dim in to_unique_list(config.dim, f"{key}.dim"):
        bounds = build_bounds(config, getattr(function, "box", None), requested_dim, name)
        dim = count_variables(bounds)
        objective = function
        if isinstance(function, Formula):
            objective = _transform_formula(function, name, dim, config)
        data = config.data
        if targets.is_target(data):
            data = targets.build_target(data, f"{key}.data", call_functions=True)
        task_name = f"{name}_d{dim}" if isinstance(config.dim, list) else name
        yield _build_task(task_name, objective, bounds, config, key, data)


def _load_function(function_config: object, key: str) -> Callable[..., Any]:
    """`function_config` is the name of a built-in function, or a `_target_`."""
    if isinstance(function_config, str):
        if function_config not in FUNCTIONS:
            raise ValueError(
                f"function={function_config!r} must be one of {', '.join(FUNCTIONS)}, or a _target_"
            )
        return FUNCTIONS[function_config]
    function = targets.build_target(function_config, f"{key}.function", call_functions=False)
    if not callable(function):
        raise ValueError(f"function={function!r:.60} is not callable")
    return function


def _reject_shift_and_rotation(name: str, config: TaskConfig) -> None:
    if config.shift is not None or config.rotate is not None:
        raise ValueError(f"shift and rotate need a Formula, and {name} is not a Formula")


def _transform_formula(formula: Formula, name: str, dim: int, config: TaskConfig) -> Formula:
    """Applies the `shift` and the `rotate` of `config`."""
    if config.rotate is not None:
        _require_rotation_memory(name, dim)
    formula.check_dimensions(dim)
    if config.shift is not None:
        formula = formula.shifted(dim, config.shift)
    if config.rotate is not None:
        formula = formula.rotated(dim, config.rotate)
    return formula


def _require_rotation_memory(name: str, dim: int) -> None:
    description = f"rotating {name} in {dim:,} dimensions"
    memory.require_memory(_BYTES_PER_ROTATION_ENTRY * dim * dim, CPU, description)


def _build_suite_tasks(
    name: str, suite: str, function_number: str | None, config: TaskConfig, key: str
) -> Iterator[Task]:
    """For each size, the task of one function of `suite`, or of all if `function_number` is None."""
    _reject_shift_and_rotation(name, config)
    if config.data is not None:
        raise ValueError(f"data needs a user-defined function, and {name} belongs to the suite {suite}")
    for dim in to_unique_list(config.dim, f"{key}.dim"):
        if dim is None and np.ndim(config.bounds) == 2:
            dim = len(config.bounds)
        if dim is not None:
            dim = validate_integer("dim", dim)
            _require_rotation_memory(name, dim)  # the suites rotate their functions
        if function_number is None:
            numbers = {f"{suite}_f{number}": number for number in suites.get_function_numbers(suite)}
        else:
            numbers = {name: int(function_number)}
        for function_name, number in numbers.items():
            function = suites.SuiteFunction(suite, number, config.instance, dim)
            yield _build_suite_task(function_name, function, config, key)


def _build_suite_task(name: str, function: suites.SuiteFunction, config: TaskConfig, key: str) -> Task:
    dim = len(function.bounds)
    if function.has_integer_variables:
        config = replace(config, integers=list(range(dim)))
    objective = FunctionAdapter(function, name, CallConvention(vectorized=True, numpy=True))
    bounds = build_bounds(config, function.bounds, dim, name)
    task = _build_task(f"{name}_d{dim}", objective, bounds, config, key)
    return replace(task, suite_function=function)


def _build_policy_tasks(name: str, config: TaskConfig, key: str, seed: int) -> Iterator[Task]:
    """One task for each entry of `hidden`."""
    environment = _load_environment(config.policy, f"{key}.policy", bool(config.vectorized))
    module = None
    if config.module is not None:
        with torch.random.fork_rng(devices=[]):  # a resumed run must get the same initial weights
            torch.manual_seed(seed)
            module = targets.build_target(config.module, f"{key}.module", call_functions=True)
    for hidden in to_unique_list(config.hidden, f"{key}.hidden"):
        if isinstance(hidden, str):
            hidden = _parse_hidden_sizes(hidden)
        policy = PolicyTask(
            environment,
            hidden,
            activation=config.activation,
            module=module,
            episodes=config.episodes,
            steps=config.steps,
            env_kwargs=config.env_kwargs,
            vectorized=bool(config.vectorized),
            seed=seed,
        )
        policy.close()  # all tasks are built before any runs, and only one simulator may be open at a time
        bounds = build_bounds(config, FIXED_EPISODE_BOUNDS, policy.dim, name)
        yield _build_task(name, policy, bounds, replace(config, maximize=True), key)


def _parse_hidden_sizes(text: str) -> list[int | str]:
    """Parses "16x16" or "none". A size that is not a number stays text, for `PolicyTask` to reject."""
    if text == "none":
        return []
    return [int(size) if size.isdecimal() else size for size in text.split("x")]


def _load_environment(policy_config: Any, key: str, vectorized: bool) -> str | Simulator | Callable[..., Any]:
    """A name as it is. For a `_target_`, its `Simulator` or a factory of its Gymnasium environment."""
    if isinstance(policy_config, str):
        return policy_config
    if vectorized:  # the factory needs `num_envs`, so it can't be called yet
        return _bind_factory(policy_config, key)
    environment = targets.build_target(policy_config, key, call_functions=True)
    if isinstance(environment, Simulator):
        return environment
    if not hasattr(environment, "action_space"):
        raise ValueError(f"policy={environment!r:.60} is neither a Simulator nor a Gymnasium environment")
    environment.close()
    return _bind_factory(policy_config, key)


def _bind_factory(policy_config: Any, key: str) -> Callable[..., Any]:
    """The class or function of a `_target_`, with the other keys as its keyword arguments."""
    if targets.is_target(policy_config):
        policy_config = policy_config | {"_partial_": True}
    return targets.build_target(policy_config, key, call_functions=True)


def _build_task(
    name: str,
    objective: Callable[..., Any],
    bounds: TaskBounds,
    config: TaskConfig,
    key: str,
    data: object = None,
) -> Task:
    constraints = _build_constraints(config.constraints, f"{key}.constraints")
    equalities = _build_constraints(config.equalities, f"{key}.equalities")
    problem = build_configured_problem(
        objective,
        bounds,
        config,
        constraints,
        equalities,
        jac=_build_jac(config, key),
        data=data,
        noisy=False,
        name=name,
    )
    problem.domain.get_limits(torch.float64)  # raises if the bounds are too large
    if isinstance(problem.objective, FunctionAdapter):
        # Trials are batched in any grouping, so the rows of stopped trials can be skipped too.
        problem.objective.is_rowwise = True
    return Task(name, problem, config, constraints, equalities)


def _build_jac(config: TaskConfig, key: str) -> object:
    """`config.jac` is a `_target_`, or a value that `minimize` takes."""
    if config.jac and (config.noisy or config.evaluations_per_dim is not None):
        raise ValueError(
            "jac can't be set with noisy, nor with evaluations_per_dim, which counts only values"
        )
    if targets.is_target(config.jac):
        return targets.build_target(config.jac, f"{key}.jac", call_functions=False)
    return config.jac


def _build_constraints(constraints_config: object, key: str) -> list[object]:
    """`constraints_config` is None, one `_target_`, or a list of them."""
    if not constraints_config:
        return []
    return [
        targets.build_target(entry, key, call_functions=False)
        for entry in to_unique_list(constraints_config, key)
    ]
