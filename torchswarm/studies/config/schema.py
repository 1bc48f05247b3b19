"""Every config key of an experiment, with its type and its default.

Hydra validates against these dataclasses, so each field name is a public key. A key that takes several forms
is annotated `Any`, because OmegaConf supports no unions of containers.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Any, get_type_hints

from torchswarm.api.options import Options
from torchswarm.problem.execution import DEFAULT_EXECUTION, Execution
from torchswarm.studies.config.secrets import Secrets
from torchswarm.studies.records import STUDIES
from torchswarm.training.general import GeneralTraining
from torchswarm.training.paper import PaperTraining
from torchswarm.validation import validate_choice, validate_integer, validate_real, validate_seed

WANDB_MODES = ("auto", "online", "offline", "disabled")

SWARM_ALGORITHM = "pso"
EVOTORCH_ALGORITHMS = ("cmaes", "snes", "pgpe")
# The optimizers of SciPy, minionpy and fcmaes, which run their own loops.
PEER_ALGORITHMS = ("scipy_de", "dual_annealing", "arrde", "lsrtde", "jso", "bipop", "rcmaes", "biteopt")
EXTERNAL_ALGORITHMS = (*EVOTORCH_ALGORITHMS, *PEER_ALGORITHMS)

# These keys set how a run is executed, and not what it computes, so they may change when it is resumed.
EXECUTION_KEYS = (
    "device",
    "threads",
    "workers",
    "actors",
    "timeout",
    "on_error",
    "batch",
    "checkpoint_seconds",
    "wandb",
    "resume",
    "overwrite",
    "accept_changes",
)
# The top-level keys whose nested keys are compared and reported one by one.
SECTIONS = ("task", "swarm", "ppo", "controller")

_OPTIONS_SET_BY_EXPERIMENT = ("runs", "first_run", "seed", "device", "history", "record_positions")
OPTION_KEYS = tuple(
    option.name for option in fields(Options) if option.name not in _OPTIONS_SET_BY_EXPERIMENT
)
SWARM_KEYS = (*OPTION_KEYS, "noisy")

_MIN_STDEV = 1e-12  # an arbitrary limit that excludes 0
_MIN_POPULATION_SIZE = 4  # CMA-ES's default in one dimension
_MAX_COUNT = 2**29  # of `instance` and `fresh_episodes`; test episode IDs start at 2**30 and must fit int32


def _create_options_schema() -> type:
    """A dataclass with the `OPTION_KEYS` of `Options`, so that their defaults are defined once."""
    types = get_type_hints(Options)
    defaults = vars(Options()) | {"dtype": str(Options.dtype).removeprefix("torch.")}  # YAML needs text
    return make_dataclass("_OptionsSchema", [(key, types[key], defaults[key]) for key in OPTION_KEYS])


_OptionsSchema: Any = _create_options_schema()


@dataclass
class MethodConfig(_OptionsSchema):
    """The keys under `swarm` and `define.methods.NAME`: those of `Options`, and the following.

    The experiment itself sets `runs`, `first_run`, `seed`, `device`, `history` and `record_positions`. A
    method that sets its own `particles` keeps the shared number of evaluations, unless it also sets a budget.
    """

    noisy: bool | None = None
    algorithm: str = SWARM_ALGORITHM  # pso, or another library's algorithm
    popsize: int | None = None  # for EvoTorch; by default its own, or `particles` for PGPE
    stdev: float = 0.2  # for EvoTorch: the initial standard deviation, in box widths
    budget_share: float = 1.0  # the fraction of a task's `evaluations_per_dim` that the method gets

    def __post_init__(self) -> None:
        validate_choice("algorithm", self.algorithm, (SWARM_ALGORITHM, *EXTERNAL_ALGORITHMS))
        if not 0 < validate_real("budget_share", self.budget_share) <= 1:
            raise ValueError(f"budget_share={self.budget_share!r} must be above 0 and at most 1")
        validate_real("stdev", self.stdev, minimum=_MIN_STDEV)
        if self.popsize is not None:
            validate_integer("popsize", self.popsize, minimum=_MIN_POPULATION_SIZE)

    @property
    def is_external(self) -> bool:
        """Whether the algorithm is another library's, and not a swarm."""
        return self.algorithm in EXTERNAL_ALGORITHMS


@dataclass
class TaskConfig:
    """The keys under `task` and `define.tasks.NAME`. Those without a comment are as in `minimize`.

    `bounds` defaults to the function's box, or to ±10 for a policy's weights. It may have an entry per trial,
    and `.inf` is an infinite bound. A variable is written `rate: {_target_: torchswarm.Real, low: 1e-6, high:
    1, log: true}`.

    A list in `dim` or `evaluations_per_dim` creates tasks such as `NAME_d10` and `NAME_e100`. With
    `evaluations_per_dim`, curves have 20 points per decade, and no topologies or leaders.

    A policy trains on new episodes, within only the bounds that are set, if `swarm.max_steps` or `noisy` is
    set. Otherwise all methods run the same fixed episodes. A trial with no feasible point has an infinite
    `best`.
    """

    function: Any = None  # the name of a built-in function or of a suite, or a `_target_`
    policy: Any = None  # the name of a built-in simulator, a Gymnasium id, or a `_target_`
    bounds: Any = None  # [low, high], a pair per variable, or a mapping or a list of variables as `_target_`s
    x0: Any = None
    y0: Any = None
    integers: Any = None
    constraints: Any = None  # a `_target_`, or a list of them
    equalities: Any = None  # a `_target_`, or a list of them
    data: Any = None  # a row for each trial, or a `_target_` that returns the rows
    noisy: bool = False
    objectives: int | None = None  # with several, a trial's value is the hypervolume of its front
    optimum: float | None = None  # the best value, if known; it scales the reward of an agent trained here

    # For functions.
    dim: Any = None  # the number of variables, or a list of numbers to run
    maximize: Any = False  # true or false, or a list with one of those for each objective
    jac: Any = None  # autograd, true or a `_target_`; only the methods with a smooth move use it
    vectorized: bool | None = None  # also for policies, where true selects a Gymnasium `VectorEnv`
    numpy: bool | None = None
    shift: int | None = None  # the seed of a Formula's shift
    rotate: int | None = None  # the seed of a Formula's rotation
    instance: int = 1  # the instance number of a suite's function
    evaluations_per_dim: Any = None  # a budget that replaces the methods' own, or a list of budgets to run

    # For policies. Those without a comment are as in `PolicyTask`.
    hidden: Any = 8  # the layer sizes, or a list of them to run; 16x16 is two layers, and none is linear
    activation: str = "tanh"
    module: Any = None  # the `_target_` of an nn.Module, which replaces `hidden` and `activation`
    env_kwargs: Any = None
    episodes: int | None = None
    steps: int | None = None
    fresh_episodes: int = 100  # the number of episodes, unseen in the search, that score the best policy

    def __post_init__(self) -> None:
        validate_integer("instance", self.instance, maximum=_MAX_COUNT)
        validate_integer("fresh_episodes", self.fresh_episodes, maximum=_MAX_COUNT)
        if self.shift is not None:
            validate_integer("shift", self.shift, minimum=0)
        if self.rotate is not None:
            validate_integer("rotate", self.rotate, minimum=0)


@dataclass
class Definitions:
    """The keys under `define`: by name, a task's overrides of `task` and a method's overrides of `swarm`."""

    tasks: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Any] = field(default_factory=dict)


@dataclass
class WandbConfig:
    """The keys under `wandb`."""

    # auto, online, offline or disabled. auto follows WANDB_MODE, and is otherwise online only after a login.
    mode: str = "auto"
    project: str | None = None
    entity: str | None = None
    group: str | None = None  # in a sweep, by default the name of the sweep's directory

    def __post_init__(self) -> None:
        validate_choice("mode", self.mode, WANDB_MODES)


@dataclass
class Config:
    """The top-level keys."""

    name: str | None = None  # by default the name of the experiment file
    study: str = "compare"  # the report: compare, scenario, pendulum (one policy task), league or controller
    seed: int = 0  # as in `minimize`
    trials: int = 1  # the number of trials of each method on each task

    tasks: Any = None  # one name or a list; by default those under `define`, or else pendulum_swingup
    methods: Any = None  # one name or a list; by default those under `define`, or else pso
    task: TaskConfig = field(default_factory=TaskConfig)
    swarm: MethodConfig = field(default_factory=MethodConfig)
    define: Definitions = field(default_factory=Definitions)

    # For each function that an agent trains on, the tasks that the agent then controls.
    agents: dict[str, list[str]] = field(default_factory=dict)
    ppo: PaperTraining = field(default_factory=PaperTraining)
    controller: GeneralTraining = field(default_factory=GeneralTraining)

    device: str = "auto"  # as in `minimize`
    threads: int | None = None  # torch's thread count
    workers: int | None = None  # as in `minimize`; trials that have begun keep their swarm size
    actors: int | None = None  # as in `minimize`
    timeout: float | None = None  # as in `minimize`
    on_error: str = "raise"  # as in `minimize`; the log reports the failed evaluations
    batch: int | None = None  # the maximum number of simultaneous trials; by default all that fit in memory
    checkpoint_seconds: float = 30.0  # the interval between checkpoints
    wandb: WandbConfig = field(default_factory=WandbConfig)
    resume: str | None = None  # the directory of the run or sweep to continue
    overwrite: bool = False  # whether to replace a run that is in the output directory
    accept_changes: bool = False  # whether to continue after the user's code or a controller's file changed

    secrets: Secrets = field(default_factory=Secrets, compare=False, metadata={"omegaconf_ignore": True})

    def __post_init__(self) -> None:
        validate_choice("study", self.study, STUDIES)
        validate_seed(self.seed)
        validate_integer("trials", self.trials)
        validate_real("checkpoint_seconds", self.checkpoint_seconds, minimum=0)
        for name in ("threads", "actors", "batch"):
            value = getattr(self, name)
            if value is not None:
                validate_integer(name, value)
        self.build_execution()

    def build_execution(self) -> Execution:
        return DEFAULT_EXECUTION.override(self.workers, self.timeout, self.on_error, self.actors)

    def to_resolved_dict(self) -> dict[str, Any]:
        """All keys with their values, including those read from environment variables."""
        return {key: value for key, value in asdict(self).items() if key != "secrets"}

    def to_public_dict(self) -> dict[str, Any]:
        """The form to store or upload, in which `${oc.env:...}` interpolations stay unresolved."""
        return self.secrets.restore_interpolations(self.to_resolved_dict())

    def find_changed_key(self, stored_values: Mapping[str, str]) -> str | None:
        """The first key of `stored_values`, from `flatten_result_keys`, that has another value here.

        Only stored keys are compared, as a release may add keys. Releases up to 0.2.0 stored resolved values.
        """
        public_values = flatten_result_keys(self.to_public_dict())
        resolved_values = flatten_result_keys(self.to_resolved_dict())
        for key, value in stored_values.items():
            if value not in (public_values.get(key), resolved_values.get(key)):
                return key
        return None


def flatten_result_keys(config: Mapping[str, Any]) -> dict[str, str]:
    """The values on which results depend, each as JSON under its dotted key. Checkpoints store these."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if key in SECTIONS:
            values |= {f"{key}.{name}": nested_value for name, nested_value in value.items()}
        elif key not in EXECUTION_KEYS:
            values[key] = value
    return {key: json.dumps(value, default=str) for key, value in values.items()}
