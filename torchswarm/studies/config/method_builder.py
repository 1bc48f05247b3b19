"""Builds a `Method` from the config, and adapts it to a task."""

from dataclasses import replace
from typing import Any

from torchswarm.api.options import Options
from torchswarm.controllers.actions import RandomChoice
from torchswarm.controllers.learned import is_default_controller
from torchswarm.problem.problem import build_problem
from torchswarm.problem.several_objectives import refuse_arguments
from torchswarm.studies.config import targets
from torchswarm.studies.config.method import Method, PlanningOptions, plan_single_run
from torchswarm.studies.config.method_config import (
    get_method_key,
    get_method_overrides,
    resolve_method_config,
)
from torchswarm.studies.config.schema import OPTION_KEYS, Config, MethodConfig
from torchswarm.studies.config.task import Task
from torchswarm.studies.config.validation import to_unique_list, wrap_config_errors
from torchswarm.swarm.moves.substitution import can_use_gradients
from torchswarm.training import general
from torchswarm.training.controller_spec import ControllerSpec, build_controller_spec
from torchswarm.training.paper import PaperTraining

_PLACEHOLDER_PROBLEM = build_problem(None, [(0, 1)])  # lets options be validated before the task is known


def build_method(name: str, config: Config) -> Method:
    """The method `name`, validated independently of any task.

    A method that overrides `particles` but not the budget keeps the shared number of evaluations.
    """
    shared_evaluations = _count_shared_evaluations(config)
    method_config = resolve_method_config(name, config)
    overrides = get_method_overrides(name, config)
    has_default_budget = method_config.iterations is None and method_config.max_evaluations is None
    overrides_budget = "iterations" in overrides or "max_evaluations" in overrides
    if "particles" in overrides and not overrides_budget:
        # `MethodConfig` inherits these fields from a class that is created at run time.
        budget: dict[str, Any] = {"iterations": None, "max_evaluations": shared_evaluations}
        method_config = replace(method_config, **budget)
    key = get_method_key(name, config)
    with wrap_config_errors(key):
        options = _build_options(method_config, key)
        topology = _build_topology(method_config, config.ppo, key)
        options = replace(options, topology=topology, seed=config.seed)
        plan = plan_single_run(_PLACEHOLDER_PROBLEM, options)
    return Method(
        name, method_config, key, options, _PLACEHOLDER_PROBLEM, plan, has_default_budget=has_default_budget
    )


def adapt_method_to_task(method: Method, task: Task, config: Config) -> Method:
    """`method` with the problem of `task`, its budget if it has one, and a swarm size that suits both.

    Raises:
        ValueError: If `method` can't run on `task`.
    """
    noisy = task.config.noisy or method.config.noisy
    _validate_combination(method, task, bool(noisy))
    if task.budget is not None:
        evaluations = max(1, round(method.config.budget_share * task.budget))
        options = replace(method.options, iterations=None, max_evaluations=evaluations)
        method = replace(method, options=options, allotted_evaluations=evaluations)
    if method.config.is_external:
        return replace(method, problem=replace(task.problem, gradient=None))

    if task.policy is not None and (noisy or method.config.max_steps is not None):
        problem = task.build_problem_on_new_episodes(noisy)
    else:
        problem = replace(task.problem, noisy=bool(noisy))
    if noisy or not can_use_gradients([method.plan.move, *method.plan.controller.moves]):
        problem = replace(problem, gradient=None)  # the other methods of the experiment use `task.jac`
    method = replace(method, problem=problem).with_planning(PlanningOptions())
    if task.policy is not None:  # a policy task needs a budget, and runs its own environments in parallel
        return method
    worker_count = config.build_execution().workers
    if task.budget is not None:  # each trial's counter calls the objective separately
        return method.with_planning(PlanningOptions(worker_count))
    can_converge = is_default_controller(method.plan.controller) and not noisy
    return method.with_planning(PlanningOptions(worker_count / task.count_trials(config), can_converge))


def build_agent_spec(training: PaperTraining) -> ControllerSpec:
    """The actions, features and decision interval that the `ppo` keys give an agent."""
    actions = _build_entries(training.actions, "ppo.actions", call_functions=True)
    features = _build_entries(training.features, "ppo.features", call_functions=False)
    return build_controller_spec(actions, features, training.every, training.temperature)


def _build_entries(entries: object, key: str, *, call_functions: bool) -> list[Any] | None:
    """Builds each `_target_` among `entries`, which is None, one value or a list."""
    if entries is None:
        return None
    if not entries:
        return []
    built_entries = []
    for entry in to_unique_list(entries, key):
        if targets.is_target(entry):
            entry = targets.build_target(entry, key, call_functions=call_functions)
        built_entries.append(entry)
    return built_entries


def _validate_combination(method: Method, task: Task, is_noisy: bool) -> None:
    config = method.config
    if task.problem.objective_count > 1:
        refuse_arguments(
            task.problem.objective_count,
            noisy=is_noisy or None,
            evaluations_per_dim=task.budget,
            **{f"algorithm={config.algorithm}": config.is_external or None},
        )
    if is_noisy and task.budget is not None:
        raise ValueError(
            "evaluations_per_dim reports the best observed value, which noise biases, "
            "so a noisy task needs swarm.max_evaluations"
        )
    if task.config.y0 is not None and (config.is_external or task.budget is not None):
        raise ValueError("y0 is only for a swarm, on a task without evaluations_per_dim")
    if config.max_steps is not None and (task.policy is None or config.is_external):
        raise ValueError(f"max_steps={config.max_steps} is only for a swarm on a policy task")
    if config.is_external and is_noisy:
        raise ValueError(
            f"algorithm={config.algorithm} can't run on a noisy task: "
            "its result is the best observed value, which noise biases"
        )
    if config.is_external and task.problem.domain.is_unbounded:
        raise ValueError(f"algorithm={config.algorithm} needs finite bounds, and this task's are infinite")


def _count_shared_evaluations(config: Config) -> int:
    """The budget that the `swarm` keys give. Also validates those keys."""
    with wrap_config_errors("swarm"):
        options = replace(_build_options(config.swarm, "swarm"), topology="local")
        settings = plan_single_run(_PLACEHOLDER_PROBLEM, options).settings
    if config.swarm.iterations is None and config.swarm.max_evaluations:
        return config.swarm.max_evaluations
    return settings.particles * settings.iterations


def _build_options(config: MethodConfig, key: str) -> Options:
    """The options in `config`, with each `_target_` built except that of `topology`."""
    values = {name: getattr(config, name) for name in OPTION_KEYS}
    if config.patience is None:  # `with_planning` restores `tolerance` for a search that tests convergence
        values["tolerance"] = Options.tolerance
    for name, value in values.items():
        if name != "topology" and targets.is_target(value):  # a move, or a coefficient's schedule
            values[name] = targets.build_target(value, f"{key}.{name}", call_functions=False)
    return Options(**values)


def _build_topology(config: MethodConfig, training: PaperTraining, key: str) -> object:
    """The value of `minimize`'s option `topology`."""
    topology = config.topology
    if config.is_external:
        return "global"  # unused: these algorithms take only the dtype, budget and stopping criteria
    if isinstance(topology, dict):
        return targets.build_target(topology, f"{key}.topology", call_functions=True)
    if topology == "random":
        return RandomChoice(build_agent_spec(training).actions, training.every)
    if isinstance(topology, str):
        return general.BASELINES.get(topology, topology)
    return topology
