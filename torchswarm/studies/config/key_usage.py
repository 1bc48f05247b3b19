"""Which config keys each task and each method reads."""

from torchswarm.api.options import Options
from torchswarm.studies.config import suites
from torchswarm.studies.config.method_config import AGENT_METHOD, get_method_names, resolve_method_config
from torchswarm.studies.config.schema import (
    EVOTORCH_ALGORITHMS,
    OPTION_KEYS,
    PEER_ALGORITHMS,
    SWARM_KEYS,
    Config,
    MethodConfig,
    TaskConfig,
)
from torchswarm.studies.config.task_config import get_task_names, resolve_task_config
from torchswarm.swarm.topologies import TOPOLOGIES
from torchswarm.training import general

_COMMON_TASK_KEYS = {"function", "policy", "bounds", "x0", "integers", "constraints", "equalities", "noisy"}
_POLICY_KEYS = {"hidden", "activation", "module", "env_kwargs", "episodes", "steps", "fresh_episodes"}
_FUNCTION_KEYS = {"dim", "maximize", "shift", "rotate", "evaluations_per_dim", "data", "y0", "jac"}

BUDGET_KEYS = {"iterations", "max_evaluations"}
_STOPPING_KEYS = {"particles", *BUDGET_KEYS, "max_time", "target", "patience", "tolerance"}
_PEER_KEYS = {"algorithm", "dtype", "equality_tolerance", *_STOPPING_KEYS}
_EVOLUTION_KEYS = {"popsize", "stdev", *_PEER_KEYS}

# Why a task or a method may not read a key, for error messages.
USAGE_HINTS = {
    **dict.fromkeys(_POLICY_KEYS, "the key is for policies"),
    **dict.fromkeys(_FUNCTION_KEYS, "the key is for functions"),
    **dict.fromkeys(("vectorized", "numpy"), "the key is for your own functions and constraints"),
    **dict.fromkeys(("popsize", "stdev"), f"the key is for {', '.join(EVOTORCH_ALGORITHMS)}"),
    **dict.fromkeys(BUDGET_KEYS, "task.evaluations_per_dim sets the budget"),
    "optimum": "the key is for the training of agents",
    "maximize": "policies are always maximised",
    "instance": "the key is for the BBOB functions and the other suites",
    "budget_share": "the key requires task.evaluations_per_dim",
    "tolerance": "the key requires patience, or the default controller on a noise-free function",
    "front_size": "the key is for tasks with several objectives",
    "failure_threshold": "the key is for the dynamic topology",
}


def is_training_agents(config: Config) -> bool:
    """Return whether the experiment trains PPO agents before running the trials."""
    return config.study == "scenario" and AGENT_METHOD in get_method_names(config)


def get_keys_read_by_task(task_name: str, config: Config) -> set[str]:
    """Return the keys of `TaskConfig` that the task reads.

    A key that the task ignores is included if the key's value describes what the task does anyway, such as
    `maximize=true` for a policy.
    """
    task = resolve_task_config(task_name, config)
    keys = _COMMON_TASK_KEYS | (_FUNCTION_KEYS if task.policy is None else _POLICY_KEYS)
    keys.add("objectives")
    calls_user_code = bool(task.constraints or task.equalities) or isinstance(task.function, dict)
    if task.maximize:
        keys.add("maximize")
    if calls_user_code or task.vectorized or task.policy is not None:
        keys.add("vectorized")
    if calls_user_code or not task.numpy:
        keys.add("numpy")
    if is_training_agents(config):
        keys.add("optimum")
    if suites.NAME_PATTERN.fullmatch(str(task.function)):
        keys.add("instance")
    return keys


def get_keys_read_by_method(method_name: str, config: Config) -> set[str]:
    """Return the keys of `MethodConfig` that the method reads on at least one task."""
    method = resolve_method_config(method_name, config)
    if method.algorithm in EVOTORCH_ALGORITHMS:
        keys = set(_EVOLUTION_KEYS)
    elif method.algorithm in PEER_ALGORITHMS:
        keys = set(_PEER_KEYS)
    else:
        keys = {"algorithm", *SWARM_KEYS}

    tasks = [resolve_task_config(task_name, config) for task_name in get_task_names(config)]
    task_sets_budget = [task.policy is None and task.evaluations_per_dim is not None for task in tasks]
    if any(task_sets_budget):
        keys.add("budget_share")
    if all(task_sets_budget):
        keys -= BUDGET_KEYS
    # A user's simulator may have several rewards.
    if not any(task.objectives or isinstance(task.policy, dict) for task in tasks):
        keys.discard("front_size")
    if method.patience is None and not any(_can_converge(method, task) for task in tasks):
        keys.discard("tolerance")

    non_dynamic_topologies = [*(TOPOLOGIES.keys() - {"dynamic"}), *general.BASELINES]
    if method_name == AGENT_METHOD and is_training_agents(config):
        keys.discard("topology")  # the trained agent selects the topology
    elif isinstance(method.topology, list) or method.topology in non_dynamic_topologies:
        keys.discard("failure_threshold")
    return keys


def _can_converge(method: MethodConfig, task: TaskConfig) -> bool:
    """Whether `adapt_method_to_task` lets the search test for convergence."""
    if task.policy is not None or task.evaluations_per_dim is not None or task.noisy or method.noisy:
        return False
    options = Options(**{key: getattr(method, key) for key in OPTION_KEYS})
    is_learned = options.topology == "learned" or (options.topology is None and not options.specifies_move)
    return is_learned and not method.is_external
