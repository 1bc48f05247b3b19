"""Detects how a vector environment treats seeds, time limits and finished episodes."""

from __future__ import annotations

import enum
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from torchswarm.policies.environments.conversion import to_gymnasium_action
from torchswarm.policies.environments.factory import get_time_limit
from torchswarm.policies.environments.vector.instance import (
    VectorEnvironment,
    get_attribute,
    unpack_reset,
    validate_step,
)
from torchswarm.policies.environments.vector.observations import BatchFlattener
from torchswarm.policies.networks import Network

# Two arbitrary seeds. The second has the 32nd bit set, as half of the episodes' seeds do.
_PROBE_SEEDS = (1, 2**31 + 1)


class SeedMode(enum.Enum):
    """What determines the episode in a slot."""

    PER_SLOT = enum.auto()  # the slot's entry in a list of seeds
    SHARED = enum.auto()  # one seed for all slots, the slot's index, and possibly `num_envs`
    IGNORED = enum.auto()  # `reset` gives different episodes for the same seed


class Capabilities(NamedTuple):
    seed_mode: SeedMode
    device: torch.device | None  # of the observations, if they are tensors
    needs_partial_resets: bool  # whether the caller must reset finished slots before the next step
    is_batched: bool  # False if each slot is an ordinary environment, so that more slots save no time


def detect_capabilities(
    environment: VectorEnvironment, flatten: BatchFlattener, network: Network, name: str
) -> Capabilities:
    """Resets `environment` a few times. Steps it once if its autoreset is disabled."""
    probe = _EnvironmentProbe(environment, flatten, network, name)
    is_batched = not isinstance(_unwrap(environment), SyncVectorEnv | AsyncVectorEnv)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        seed_mode = probe.detect_seed_mode(is_batched)
        needs_partial_resets = _is_autoreset_disabled(environment)
        if needs_partial_resets and is_batched:
            needs_partial_resets = probe.supports_partial_resets()
    return Capabilities(seed_mode, probe.device, needs_partial_resets, is_batched)


def find_time_limit(environment: VectorEnvironment) -> int | None:
    """Returns the number of steps after which `environment` truncates an episode, if it declares one."""
    unwrapped = _unwrap(environment)
    if isinstance(unwrapped, SyncVectorEnv):
        return get_time_limit(unwrapped.envs[0])
    spec = getattr(environment, "spec", None)
    if isinstance(unwrapped, AsyncVectorEnv):
        spec = unwrapped.get_attr("spec")[0]
    candidates = (
        getattr(unwrapped, "max_episode_steps", None),
        getattr(unwrapped, "max_episode_length", None),  # Isaac Lab
        getattr(spec, "kwargs", {}).get("max_episode_steps"),
        getattr(spec, "max_episode_steps", None),
        getattr(getattr(spec, "config", None), "max_episode_steps", None),  # EnvPool
    )
    return next((int(limit) for limit in candidates if limit), None)


class _EnvironmentProbe:
    """Compares the observations that an environment gives after various resets."""

    def __init__(
        self, environment: VectorEnvironment, flatten: BatchFlattener, network: Network, name: str
    ) -> None:
        self.device: torch.device | None = None
        self._environment = environment
        self._flatten = flatten
        self._network = network
        self._name = name
        self._size = int(get_attribute(environment, "num_envs"))

    def detect_seed_mode(self, is_batched: bool) -> SeedMode:
        observations = self._reset(seed=_PROBE_SEEDS[0])
        if not is_batched:
            return SeedMode.PER_SLOT
        if not _are_equal(observations, self._reset(seed=_PROBE_SEEDS[0])):
            return SeedMode.IGNORED
        if self._size > 1 and self._follows_seed_lists():
            return SeedMode.PER_SLOT
        return SeedMode.SHARED

    def supports_partial_resets(self) -> bool:
        """Whether a `reset_mask` preserves the other slots. If not, finished slots are stepped further."""
        actions = self._network.actions
        outputs = torch.ones(self._size, actions.output_count, dtype=torch.float64, device="cpu")
        action_space = get_attribute(self._environment, "single_action_space")
        action_array = to_gymnasium_action(actions.decode_outputs(outputs).numpy(), action_space, self._size)
        result = self._environment.step(self._from_numpy(np.asarray(action_array)))
        validate_step(result, self._size, self._name)
        expected = _copy_to_host(self._flatten(result[0]))
        try:
            actual = self._reset(options={"reset_mask": self._from_numpy(np.arange(self._size) == 0)})
        except Exception:  # an environment may reject the option with any error
            return False
        return _are_equal(actual[1:], expected[1:])

    def _follows_seed_lists(self) -> bool:
        """Whether swapping the seeds of the first two slots swaps their observations."""
        first_seed, second_seed = _PROBE_SEEDS
        other_seeds = [first_seed] * (self._size - 2)
        try:
            original = self._reset(seed=[first_seed, second_seed, *other_seeds])
            swapped = self._reset(seed=[second_seed, first_seed, *other_seeds])
        except Exception:  # an environment may reject a list with any error
            return False
        return _are_equal(original[[1, 0]], swapped[:2]) and not _are_equal(original[0], original[1])

    def _reset(self, **keywords: Any) -> np.ndarray:
        shape = (self._size, self._network.sizes[0])
        observations = unpack_reset(self._environment.reset(**keywords), self._flatten, shape, self._name)
        if isinstance(observations, Tensor):
            self.device = observations.device
        return _copy_to_host(observations)

    def _from_numpy(self, array: np.ndarray) -> np.ndarray | Tensor:
        return array if self.device is None else torch.as_tensor(array, device=self.device)


def _unwrap(environment: VectorEnvironment) -> object:
    return getattr(environment, "unwrapped", environment)


def _is_autoreset_disabled(environment: VectorEnvironment) -> bool:
    """The attribute takes precedence, because instances may share one `metadata` dictionary."""
    mode = getattr(_unwrap(environment), "autoreset_mode", None)
    if mode is None:
        mode = (getattr(environment, "metadata", None) or {}).get("autoreset_mode")
    return mode in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value)


def _copy_to_host(observations: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(observations, Tensor):
        observations = observations.double().numpy(force=True)
    return observations.astype(np.float64)


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)
