"""Descriptions of the work that contenders are timed on.

Workloads are plain, hashable data, so that a new process can unpickle them without importing torch.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np


class EnvironmentSize(NamedTuple):
    observation_count: int
    output_count: int  # of the policy network
    step_count: int  # the time limit of an episode


BUILTIN_ENVIRONMENTS = {
    "pendulum_swingup": EnvironmentSize(observation_count=3, output_count=1, step_count=200),
    "Pendulum-v1": EnvironmentSize(observation_count=3, output_count=1, step_count=200),
    "CartPole-v1": EnvironmentSize(observation_count=4, output_count=2, step_count=500),
    "Acrobot-v1": EnvironmentSize(observation_count=6, output_count=3, step_count=500),
    "MountainCarContinuous-v0": EnvironmentSize(observation_count=2, output_count=1, step_count=999),
}
_ENVIRONMENT_SIZES = {
    **BUILTIN_ENVIRONMENTS,
    "puck": EnvironmentSize(observation_count=4, output_count=2, step_count=200),  # see contenders.user_code
    "reacher": EnvironmentSize(observation_count=10, output_count=2, step_count=100),  # see control_tasks
    "lander": EnvironmentSize(observation_count=8, output_count=2, step_count=200),  # see control_tasks
}

# A PSO workload iterates until it has made this many coordinate updates, up to _MAX_ITERATIONS.
# The values were chosen empirically.
_CPU_COORDINATE_UPDATES = 10_000_000
_GPU_COORDINATE_UPDATES = 10_000_000_000
_MAX_ITERATIONS = 1000

# The JAX search is timed only with populations for which the budget covers this many full generations.
MIN_GENERATIONS = 10


@dataclass(frozen=True)
class RolloutWorkload:
    """One episode for each policy in a batch of tanh MLPs."""

    policy_count: int
    hidden_sizes: tuple[int, ...] = (8,)
    environment: str = "pendulum_swingup"
    dtype: str = "float32"
    device: str = "cpu"

    @property
    def step_count(self) -> int:
        return _ENVIRONMENT_SIZES[self.environment].step_count

    @property
    def layer_sizes(self) -> list[tuple[int, int]]:
        """The (input count, output count) of each layer."""
        size = _ENVIRONMENT_SIZES[self.environment]
        return list(pairwise((size.observation_count, *self.hidden_sizes, size.output_count)))

    @property
    def parameter_count(self) -> int:
        return sum((input_count + 1) * output_count for input_count, output_count in self.layer_sizes)

    def generate_weights(self) -> np.ndarray:
        """Return weights of shape [policy_count, parameter_count].

        The seed is fixed, because the weights determine the lengths of the episodes.
        """
        rng = np.random.default_rng(0)
        weights = rng.standard_normal((self.policy_count, self.parameter_count), dtype=np.float32)
        return weights.astype(self.dtype, copy=False)


class StrategySettings(NamedTuple):
    """The hyperparameters of the JAX evolution strategy. The scales are in units of 1/√(a layer's inputs)."""

    population: int = 64
    sigma: float = 0.3  # the standard deviation of the perturbations
    learning_rate: float = 0.1  # Adam's initial step size, which decays linearly to 0 over the budget
    initial_scale: float = 1.0  # the standard deviation of the hidden layers' initial weights
    uses_ranks: bool = False  # centered ranks, instead of dividing by the return differences' deviation


@dataclass(frozen=True)
class PolicySearchWorkload:
    """A whole search for a tanh MLP policy, within a budget of simulated steps."""

    environment: str
    hidden_sizes: tuple[int, ...]
    max_steps: int
    dtype: str = "float64"  # torchswarm's; the JAX search always uses float32
    device: str = "cpu"
    max_time: float | None = None  # seconds after which torchswarm stops, even if steps remain
    strategy: StrategySettings = StrategySettings()  # noqa: RUF009 (the tuple is immutable)

    def replace_strategy(self, **changes: Any) -> Self:
        return replace(self, strategy=self.strategy._replace(**changes))

    def build_rollout_workload(self, policy_count: int) -> RolloutWorkload:
        """Return the rollouts of one generation of the JAX search."""
        return RolloutWorkload(policy_count, self.hidden_sizes, self.environment, device=self.device)


@dataclass(frozen=True)
class PSOWorkload:
    """Independent PSO runs on Rastrigin's function."""

    run_count: int
    particle_count: int
    dimension: int
    dtype: str = "float32"
    device: str = "cpu"
    topology: str | None = "global"  # None selects the library's default
    min_iterations: int = 16
    draws: str = "coordinate"  # torchswarm's `draws` option; evosax always draws per particle

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.run_count, self.particle_count, self.dimension

    @property
    def coordinate_count(self) -> int:
        return self.run_count * self.particle_count * self.dimension

    @property
    def iteration_count(self) -> int:
        """The number of evaluations of the swarm, including the initial one.

        The count falls with the swarm's size, so that all workloads amortize their setup similarly.
        """
        update_count = _CPU_COORDINATE_UPDATES if self.device == "cpu" else _GPU_COORDINATE_UPDATES
        iteration_count = min(update_count // self.coordinate_count, _MAX_ITERATIONS)
        return max(iteration_count, self.min_iterations)


@dataclass(frozen=True)
class CurveFitWorkload:
    """Local fits of one of the models in `experiments.curve_fits`."""

    case_name: str
    fit_count: int
    dtype: str = "float32"
    device: str = "cpu"


@dataclass(frozen=True)
class BudgetWorkload:
    """Independent runs of an optimizer with default options, on Rastrigin's function in NumPy."""

    run_count: int
    dimension: int
    evaluation_count: int  # per run
    dtype: str = "float64"
    device: str = "cpu"


@dataclass(frozen=True)
class FeatureWorkload(BudgetWorkload):
    """Independent runs on a sphere function, with one problem feature such as constraints or noise."""

    feature: str = "plain"  # see contenders.problem_features


@dataclass(frozen=True)
class VariablesWorkload(BudgetWorkload):
    """As `BudgetWorkload`, with declared variables."""

    variable_type: str = "plain"  # see contenders.optimizer_overhead


@dataclass(frozen=True)
class GymnasiumWorkload:
    """A search for a linear policy in a Gymnasium environment."""

    environment: str
    step_count: int  # the budget of environment steps
    dtype: str = "float64"
    device: str = "cpu"


@dataclass(frozen=True)
class StartupWorkload:
    """The first result of `entry_point` on `inner_workload`, in a new process."""

    entry_point: str
    inner_workload: RolloutWorkload | PSOWorkload | PolicySearchWorkload
    warm_cache: bool = False  # whether torchswarm's kernel cache is filled beforehand

    @property
    def device(self) -> str:
        return self.inner_workload.device


Workload = (
    RolloutWorkload
    | PolicySearchWorkload
    | PSOWorkload
    | CurveFitWorkload
    | BudgetWorkload
    | GymnasiumWorkload
    | StartupWorkload
)
