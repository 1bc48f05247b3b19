"""The objective of a policy search: the mean return of each policy in a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchswarm import memory, storage
from torchswarm.objectives.objective import Objective
from torchswarm.policies.episodes import FIRST_TEST_EPISODE, EpisodeResults
from torchswarm.policies.networks import MLPNetwork, ModuleNetwork, NetworkFactory, Policy
from torchswarm.policies.networks.layers import Activation, get_activation_name
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.serialization import save_policy
from torchswarm.policies.simulator import Simulator
from torchswarm.policies.simulators import SIMULATORS
from torchswarm.validation import validate_choice, validate_integer, validate_seed

if TYPE_CHECKING:
    from torchswarm.policies.environments import GymnasiumRollout, VectorRollout
    from torchswarm.policies.environments.factory import EnvironmentFactory
    from torchswarm.policies.environments.vector.instance import VectorFactory

# The default number of episodes per evaluation, if episodes are random. Empirical.
_DEFAULT_NOISY_EPISODES = 8
# An estimate of the host memory for one episode's initial state, random words and term of the mean.
_EPISODE_BYTES = 1000


class PolicyTask(Objective):
    """A control task: `task(weights)` maps policies [..., task.dim] to mean returns [...]. Higher is better.

    A simulator with several rewards gives mean returns [..., rewards], and is searched on fixed episodes.

    The activation's names are `tanh`, `relu`, `leaky_relu`, `elu`, `gelu`, `silu`, `softplus`, `sigmoid` and
    `identity`. In a search on new episodes, a simulator's kernel may evaluate a network's hidden units and
    the layers after them in float32. The simulator itself, `task(weights)` and `score` keep the full
    precision. Episodes are chaotic, so a few policies score differently in float32 and float64.

    Args:
        name: The name of a built-in simulator, a `Simulator`, any other Gymnasium id, or a function that
            creates a Gymnasium environment.
        hidden: The size of the hidden layer, or a sequence of sizes. () gives a linear policy.
        episodes: The number of episodes that each policy runs in a call. The default is 8 if episodes are
            random, and otherwise 1.
        seed: Determines each episode's initial state and noise.
        steps: Overrides the environment's time limit.
        activation: The activation of the hidden layers: a name, or torch's class, module or function.
        module: An `nn.Module` to use instead of the MLP.
        env_kwargs: Keyword arguments for a Gymnasium id or function.
        vectorized: Whether to use a Gymnasium `VectorEnv`, of NumPy arrays or of tensors. An id is passed to
            `gymnasium.make_vec`, and a function is called as `name(num_envs, **env_kwargs)`. The task chooses
            `num_envs`, unless `env_kwargs` has that key or the function ignores the value.
    """

    maximize = True
    particles = 40  # smaller swarms stagnate on the plateaus of a policy's return. Empirical.

    def __init__(
        self,
        name: str | Simulator | EnvironmentFactory | VectorFactory,
        hidden: int | Sequence[int] = 8,
        *,
        episodes: int | None = None,
        seed: int = 0,
        steps: int | None = None,
        activation: Activation = "tanh",
        module: nn.Module | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        vectorized: bool = False,
    ) -> None:
        hidden_sizes = hidden if isinstance(hidden, Sequence) else [hidden]
        self.hidden = tuple(validate_integer("hidden", size) for size in hidden_sizes)
        activation_name = get_activation_name(activation)
        create_network: NetworkFactory
        if module is None:
            create_network = functools.partial(MLPNetwork, hidden=self.hidden, activation=activation_name)
        elif hidden != 8 or activation != "tanh":
            raise ValueError("hidden and activation can't be set with module, which is the whole network")
        else:
            create_network = functools.partial(ModuleNetwork, module)
            self.hidden = ()

        self.name = _get_task_name(name)
        if steps is not None:
            steps = validate_integer("steps", steps)
        self.vectorized = validate_choice("vectorized", vectorized, (True, False))
        self.rollout = _build_rollout(
            name, dict(env_kwargs or {}), create_network, steps, validate_seed(seed), self.vectorized
        )
        if isinstance(self.rollout, SimulatorRollout):
            self.traces = self.rollout.traces
            self.objective_count = self.rollout.simulator.rewards
        if self.vector_rollout is not None:
            self.device = self.vector_rollout.device
        self.dim: int = self.rollout.network.dim

        self.has_explicit_episodes = episodes is not None
        default_episodes = _DEFAULT_NOISY_EPISODES if self.noisy else 1
        if episodes is None:
            episodes = default_episodes
        self.episodes = validate_integer("episodes", episodes, maximum=FIRST_TEST_EPISODE)
        _require_episode_memory(self.episodes)
        self._training_episode_ids = range(self.episodes)

    def __repr__(self) -> str:
        return f"PolicyTask({self.name!r}, hidden={self.hidden}, episodes={self.episodes})"

    @property
    def vector_rollout(self) -> VectorRollout | None:
        """`rollout`, if the task is `vectorized`."""
        return cast("VectorRollout", self.rollout) if self.vectorized else None

    @property
    def noisy(self) -> bool:
        """Whether episodes may differ from each other."""
        return self.rollout.noisy

    @property
    def episode_length(self) -> int:
        """The time limit of an episode, in steps."""
        return self.rollout.steps

    @property
    def observation_count(self) -> int:
        """The number of the network's inputs."""
        return self.rollout.network.sizes[0]

    def __call__(self, weights: Tensor | ArrayLike) -> Tensor:
        """Returns each policy's mean return over the training episodes."""
        returns = self._compute_returns(weights, self._training_episode_ids)
        if self.episodes == 1:
            return returns.squeeze_(-1)
        return compute_ordered_mean(returns)

    def score(self, weights: Tensor | ArrayLike, episodes: int = 100) -> Tensor:
        """Returns each policy's mean return over `episodes` test episodes, which training never uses."""
        return compute_ordered_mean(self._compute_returns(weights, self._get_test_episode_ids(episodes)))

    def replay(self, weights: Tensor | ArrayLike, episodes: int = 100) -> float:
        """Returns one policy's `score`, with the episodes run in Gymnasium instead of in the simulator."""
        from torchswarm.policies.environments import replay_episodes

        if self.objective_count > 1:
            raise ValueError(f"replay needs one reward, and {self.name} has rewards={self.objective_count}")
        if not isinstance(self.rollout, SimulatorRollout):
            return float(self.score(self.validate_single_policy(weights), episodes))
        policy = self.to_module(weights).cpu()
        returns = replay_episodes(self.rollout, policy, self._get_test_episode_ids(episodes))
        return sum(returns) / len(returns)

    def record_trajectory(self, weights: Tensor | ArrayLike) -> dict[str, Tensor]:
        """Runs one policy's first test episode. The keys are "reward", "state0", ... and "action0", ..."""
        if not isinstance(self.rollout, SimulatorRollout):
            raise ValueError(f"{self.name} runs in Gymnasium, which does not expose its state")
        return self.rollout.record_trajectory(self.validate_single_policy(weights), FIRST_TEST_EPISODE)

    def to_module(self, weights: Tensor | ArrayLike) -> Policy:
        """Returns a module from raw observation to action, whose `parameters_to_vector` is `weights`."""
        weights = self.validate_single_policy(weights)
        return Policy(self.rollout.network, weights, self.rollout.flatten_observation)

    def save(self, weights: Tensor | ArrayLike, path: storage.PathLike) -> None:
        """Writes one policy as tensors and plain values, which `load_policy` or `torch.load` can read."""
        save_policy(self.to_module(weights), self.name, path)

    def close(self) -> None:
        """Closes any Gymnasium environments and stops any worker processes. The task remains usable."""
        if not isinstance(self.rollout, SimulatorRollout):
            self.rollout.close()

    def finish_search(self) -> None:
        """A vector environment stays open, because creating it again may be slow or impossible."""
        if not self.vectorized:
            self.close()

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        """Runs each policy in `weights` [n, dim] on its own row of `episode_ids` [n, episodes]."""
        return self.rollout.run_episodes(weights, episode_ids, step_limit)

    def verify(self, points: Tensor, scale: Tensor | float = 1.0) -> None:
        """Compares the kernel that `__call__` uses with eager torch."""
        if isinstance(self.rollout, SimulatorRollout):
            self.rollout.verify_kernel(points)

    def verify_episodes(self, weights: Tensor) -> None:
        """Compares the kernel that `run_episodes` uses with eager torch."""
        if isinstance(self.rollout, SimulatorRollout):
            self.rollout.verify_kernel(weights, keeps_sums=True)

    def count_gpu_operations(self, dim: int, dtype: torch.dtype) -> int | None:
        if not self.rollout.is_suitable_for_gpu(dtype):
            return None
        return self.episodes * self.episode_length * dim

    def validate_single_policy(self, weights: Tensor | ArrayLike) -> Tensor:
        """Returns `weights` as a floating-point tensor. Raises `ValueError` unless the shape is [dim]."""
        weights = self._validate_weights(weights)
        if weights.ndim != 1:
            raise ValueError(f"weights must be one policy, of shape [{self.dim}], not {list(weights.shape)}")
        return weights

    def _validate_weights(self, weights: Tensor | ArrayLike) -> Tensor:
        if not (isinstance(weights, Tensor) and weights.is_floating_point()):
            weights = torch.as_tensor(weights, dtype=torch.float64)
        if weights.shape[-1:] != (self.dim,):
            raise ValueError(
                f"weights must have shape [..., {self.dim}] for {self}, not {list(weights.shape)}"
            )
        return weights

    def _compute_returns(self, weights: Tensor | ArrayLike, episode_ids: range) -> Tensor:
        weights = self._validate_weights(weights)
        policy_count = weights.numel() // self.dim
        rollout_count = policy_count * len(episode_ids)
        if rollout_count >= memory.LARGE_TENSOR_SIZE:
            description = f"running episodes={len(episode_ids)} with {policy_count} policies"
            memory.require_memory(rollout_count * weights.itemsize, weights.device, description)
        return self.rollout.compute_returns(weights, episode_ids)

    def _get_test_episode_ids(self, episode_count: int) -> range:
        episode_count = validate_integer("episodes", episode_count, maximum=FIRST_TEST_EPISODE - 1)
        if not self.noisy:
            episode_count = 1  # all episodes are identical
        _require_episode_memory(episode_count)
        return range(FIRST_TEST_EPISODE, FIRST_TEST_EPISODE + episode_count)


def compute_ordered_mean(returns: Tensor) -> Tensor:
    """Averages the last axis from left to right, so that the rounding does not depend on the batch size."""
    return functools.reduce(torch.add, returns.unbind(-1)) / returns.shape[-1]


def _require_episode_memory(episode_count: int) -> None:
    memory.require_memory(episode_count * _EPISODE_BYTES, torch.device("cpu"), f"episodes={episode_count}")


def _get_task_name(source: str | Simulator | Callable[..., object]) -> str:
    if isinstance(source, str):
        return source
    if isinstance(source, Simulator):
        return source.name
    if not callable(source):
        raise TypeError(
            f"name={source!r:.80} must be an id, a Simulator, or a function that creates an environment"
        )
    function = getattr(source, "func", source)  # unwraps a `functools.partial`
    return str(getattr(function, "__name__", type(source).__name__)).strip("<>")


def _build_rollout(
    source: str | Simulator | Callable[..., Any],
    env_kwargs: dict[str, Any],
    create_network: NetworkFactory,
    steps: int | None,
    seed: int,
    vectorized: bool,
) -> SimulatorRollout | GymnasiumRollout | VectorRollout:
    """With `env_kwargs` or `vectorized`, a built-in simulator's name refers to the Gymnasium id."""
    if isinstance(source, str) and source in SIMULATORS and not env_kwargs and not vectorized:
        source = SIMULATORS[source]
    name = _get_task_name(source)
    if isinstance(source, Simulator):
        if env_kwargs:
            raise ValueError(f"env_kwargs applies only to Gymnasium environments, and {name} is a Simulator")
        if vectorized:
            raise ValueError(f"vectorized applies only to Gymnasium environments, and {name} is a Simulator")
        return SimulatorRollout(source, create_network, steps, seed)

    import gymnasium  # deferred, because a simulator does not need Gymnasium

    from torchswarm.policies.environments import GymnasiumRollout, VectorRollout, build_environment_factory

    try:
        if vectorized:
            return VectorRollout(name, source, env_kwargs, create_network, steps, seed)
        create_environment = build_environment_factory(source, env_kwargs)
        return GymnasiumRollout(name, create_environment, create_network, steps, seed)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ValueError(f"{name!r} needs more packages, such as the `environments` extra: {error}") from None
    except gymnasium.error.Error as error:
        if vectorized:
            raise ValueError(f"{name!r} can't be created with vectorized=True: {error}") from None
        raise ValueError(
            f"{name!r} is not built in ({', '.join(SIMULATORS)}), and gymnasium.make failed: {error}"
        ) from None
