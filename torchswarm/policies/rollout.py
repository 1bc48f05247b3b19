"""Runs whole episodes of many policies in a `Simulator`, in a compiled kernel or in eager torch."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend import random
from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.frontend.random_mode import CounterRandomMode
from torchswarm.compiler.runtime.dispatch import COMPILED_BACKENDS, get_backend, is_kernel_compatible
from torchswarm.compiler.runtime.trace_cache import TraceCache
from torchswarm.policies import independence, verification
from torchswarm.policies.action_spaces import parse_actions
from torchswarm.policies.episodes import EpisodeResults, draw_initial_conditions
from torchswarm.policies.kernel import EpisodeKernel, RolloutBatch, compile_episode_kernel
from torchswarm.policies.networks import MLPNetwork, Network, NetworkFactory
from torchswarm.policies.simulator import Simulator
from torchswarm.policies.simulators import SIMULATORS
from torchswarm.policies.transition import InitialConditions, PolicyTransition

# The maximum number of values in one layer of an eager batch, which bounds memory use. Empirical.
_MAX_EAGER_LAYER_VALUES = 2**24
_MAX_CACHED_KERNELS = 32


class SimulatorRollout:
    """Evaluates policies in a simulator. An episode is determined by `seed` and by its integer ID."""

    flatten_observation = None  # a simulator's observations are already flat

    def __init__(
        self, simulator: Simulator, create_network: NetworkFactory, steps: int | None, seed: int
    ) -> None:
        self.simulator = simulator
        self.steps = steps or simulator.steps
        self.seed = seed
        self.start_bounds = torch.tensor(simulator.start_ranges, dtype=torch.float64, device="cpu").T
        self._conditions_cache: dict[tuple[range, torch.dtype, torch.device], InitialConditions] = {}
        self.network = create_network(self._resolve_observation_scale(), parse_actions(simulator.actions))
        self._transition = PolicyTransition(simulator, self.network)
        self._transition_with_sums = PolicyTransition(simulator, self.network, keeps_sums=True)
        self.traces: TraceCache[Any] = TraceCache(simulator.name, is_trusted=_is_built_in(simulator))
        self._is_independence_checked = self.traces.is_trusted

    @property
    def noisy(self) -> bool:
        """Whether episodes may differ. False only if a trace proves that they are identical."""
        if any(low != high for low, high in self.simulator.start_ranges):
            return True
        return self._detect_noise() is not False or not self.traces.is_guard_complete

    @property
    def can_terminate(self) -> bool:
        """Whether an episode may end before its time limit."""
        return (
            self.traces.get_or_build(self.simulator, "termination", self._transition.can_terminate)
            is not False
        )

    def compute_initial_states(self, episode_ids: range | Tensor) -> Tensor:
        """Returns the initial states [episodes, state_size], in float64."""
        return self._draw_conditions(episode_ids, self.start_bounds).states

    def get_kernel(
        self, backend: str, dtype: torch.dtype, *, keeps_sums: bool = False
    ) -> EpisodeKernel | None:
        """Returns a kernel for the simulator's current code and constants, or None if it must run eagerly."""
        if backend not in COMPILED_BACKENDS or not isinstance(self.network, MLPNetwork):
            return None
        key = (backend, dtype, keeps_sums)
        return self.traces.get_or_build(self.simulator, key, self._compile_kernel, backend, dtype, keeps_sums)

    def require_independent_episodes(self, template: Tensor) -> None:
        """Raises `ValueError` if the simulator mixes episodes. `template` gives the dtype and the device."""
        if not self._is_independence_checked:
            independence.require_independent_episodes(self.simulator, self.network, template)
            self._is_independence_checked = True

    def is_suitable_for_gpu(self, dtype: torch.dtype) -> bool:
        """Whether a GPU has kernels for the rollouts, as it has for any MLP in a traceable simulator."""
        return isinstance(self.network, MLPNetwork) and self._detect_noise() is not None

    def compute_returns(self, weights: Tensor, episode_ids: range) -> Tensor:
        """Returns the total rewards [..., episodes] of the policies [..., dim], all on the same episodes.

        With several rewards, the shape is [..., rewards, episodes].
        """
        conditions = self.get_conditions(episode_ids, weights)
        reward_count = self.simulator.rewards
        if reward_count == 1:
            return self._run_rollouts(weights, conditions, len(episode_ids), self.steps)
        states = weights.new_empty(*weights.shape[:-1], len(episode_ids), self.simulator.state_size)
        self._run_rollouts(weights, conditions, len(episode_ids), self.steps, None, states.flatten(0, -2))
        return states[..., -reward_count:].mT

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        """Runs each policy in `weights` [n, dim] on its own row of `episode_ids` [n, episodes]."""
        conditions = self._draw_conditions(episode_ids.flatten(), weights)
        sums = self.allocate_sums(episode_ids.numel(), weights)
        returns = self._run_rollouts(weights, conditions, episode_ids.shape[1], step_limit, sums)
        return EpisodeResults.from_episode_sums(returns, sums.unflatten(0, episode_ids.shape))

    def record_trajectory(self, weights: Tensor, episode_id: int) -> dict[str, Tensor]:
        """Returns one policy's rewards, states (before each step) and actions, each of shape [steps]."""
        conditions = self.get_conditions(range(episode_id, episode_id + 1), weights)
        snapshots = [self._transition.start_episodes(conditions, self.steps)]
        actions = []
        for episode, outputs in self._transition.iterate_steps(snapshots[0], weights[None], self.steps):
            snapshots.append(episode)
            actions.append(self.network.actions.decode_components(outputs.unbind(-1)))
        states = [episode.state for episode in snapshots[:-1]]
        trajectory = {"reward": torch.cat([episode.total_reward for episode in snapshots]).diff()}
        for name, rows in (("state", states), ("action", actions)):
            for index, column in enumerate(zip(*rows, strict=True)):
                trajectory[f"{name}{index}"] = torch.cat(column)
        return trajectory

    def verify_kernel(self, weights: Tensor, *, keeps_sums: bool = False) -> None:
        """Compares the kernel with eager torch, for a sample of the policies in `weights` [..., dim]."""
        if self.traces.is_trusted:
            return
        transition = self._transition_with_sums if keeps_sums else self._transition
        policies = weights.detach().reshape(-1, self.network.dim)
        conditions = self.get_conditions(range(verification.MAX_POLICY_COUNT), policies)
        get_kernel = functools.partial(self._find_kernel, weights, keeps_sums)
        verification.verify_episode_kernel(
            self.traces, get_kernel, transition, policies, conditions, self.steps
        )
        self._get_verified_keys().add(_make_kernel_key(weights, keeps_sums))

    def is_kernel_verified(self, template: Tensor, *, keeps_sums: bool) -> bool:
        """Whether `verify_kernel` has checked the current trace, for the dtype and device of `template`."""
        return _make_kernel_key(template, keeps_sums) in self._get_verified_keys()

    def _get_verified_keys(self) -> set[Hashable]:
        """The set is an entry of `traces`, so that it is discarded with the kernels."""
        keys = self.traces.get_or_build(self.simulator, "verified", set)
        return set() if keys is None else keys

    def _find_kernel(self, weights: Tensor, keeps_sums: bool) -> EpisodeKernel | None:
        if not is_kernel_compatible(weights):
            return None
        return self.get_kernel(get_backend(weights.device), weights.dtype, keeps_sums=keeps_sums)

    def _find_verified_kernel(self, weights: Tensor, keeps_sums: bool) -> EpisodeKernel | None:
        with self.traces.enter_search():
            kernel = self._find_kernel(weights, keeps_sums)
            if kernel is None or not weights.numel():
                return kernel
            if not self.traces.is_verification_due(_make_kernel_key(weights, keeps_sums)):
                return kernel
            self.verify_kernel(weights, keeps_sums=keeps_sums)
            return self._find_kernel(weights, keeps_sums)

    def _compile_kernel(self, backend: str, dtype: torch.dtype, keeps_sums: bool) -> EpisodeKernel:
        if SIMULATORS.get(self.simulator.name) is self.simulator:
            return _compile_built_in_kernel(self.simulator.name, self.network, keeps_sums, backend, dtype)
        transition = self._transition_with_sums if keeps_sums else self._transition
        return compile_episode_kernel(transition, backend, dtype)

    def _detect_noise(self) -> bool | None:
        """Returns whether the simulator draws random numbers, or None if it cannot be traced."""
        return self.traces.get_or_build(self.simulator, "noise", self._transition.uses_noise)

    @disable_autocast
    def _run_rollouts(
        self,
        weights: Tensor,
        conditions: InitialConditions,
        episodes_per_policy: int,
        step_limit: int,
        sums: Tensor | None = None,
        final_states: Tensor | None = None,
    ) -> Tensor:
        """Returns `RolloutBatch.returns`, from a kernel or else from eager torch."""
        self.require_independent_episodes(weights)
        kernel = self._find_verified_kernel(weights, keeps_sums=sums is not None)
        run_batch = self._run_eager_batches if kernel is None else functools.partial(_launch_kernel, kernel)
        return run_batch(weights, conditions, episodes_per_policy, step_limit, sums, final_states)

    def _run_eager_batches(
        self,
        weights: Tensor,
        conditions: InitialConditions,
        episodes_per_policy: int,
        step_limit: int,
        sums: Tensor | None,
        final_states: Tensor | None,
    ) -> Tensor:
        """The eager equivalent of an `EpisodeKernel`, in batches of bounded size."""
        transition = self._transition if sums is None else self._transition_with_sums
        policies = weights.reshape(-1, self.network.dim)
        batch_size = max(1, _MAX_EAGER_LAYER_VALUES // (episodes_per_policy * max(self.network.sizes)))
        returns = [weights.new_empty(0)]
        for first_policy in range(0, len(policies), batch_size):
            batch = policies[first_policy : first_policy + batch_size]
            first_rollout = first_policy * episodes_per_policy
            rollout_indices = first_rollout + torch.arange(
                len(batch) * episodes_per_policy, device=batch.device
            )
            rows = rollout_indices % len(conditions.states)
            batch_conditions = InitialConditions(conditions.states[rows], conditions.noise_keys[rows])
            final = transition.run_eagerly(batch_conditions, batch, step_limit)
            returns.append(final.total_reward)
            if sums is not None:
                sums[rollout_indices] = torch.stack(final.sums, 1)
            if final_states is not None:
                final_states[rollout_indices] = torch.stack(final.state, 1)
        return torch.cat(returns).view(*weights.shape[:-1], episodes_per_policy)

    def allocate_sums(self, rollout_count: int, template: Tensor) -> Tensor:
        """Returns an uninitialized `RolloutBatch.sums`."""
        return template.new_empty(rollout_count, self._transition_with_sums.sum_count, dtype=torch.float64)

    def get_conditions(self, episode_ids: range, template: Tensor) -> InitialConditions:
        """Returns the episodes' cached conditions, in the dtype and on the device of `template`."""
        key = (episode_ids, template.dtype, template.device)
        conditions = self._conditions_cache.get(key)
        if conditions is None:
            conditions = self._draw_conditions(episode_ids, template)
            self._conditions_cache[key] = conditions
        return conditions

    def _draw_conditions(self, episode_ids: range | Tensor, template: Tensor) -> InitialConditions:
        """Draws the states in float64 on the CPU, and converts them to the dtype and device of `template`."""
        if isinstance(episode_ids, range):
            episode_ids = torch.arange(episode_ids.start, episode_ids.stop, dtype=torch.int32, device="cpu")
        states, noise_keys = draw_initial_conditions(
            random.make_seed_key(self.seed), episode_ids, self.start_bounds, random.compute_threefry_on_host
        )
        return InitialConditions(states.to(template).contiguous(), noise_keys.to(template.device))

    def _resolve_observation_scale(self) -> tuple[float, ...]:
        """Returns one factor per observation component. Calls `observe` once, to count the components."""
        states, noise_keys = self.get_conditions(range(1), self.start_bounds)
        state = states.clone().unbind(-1)
        key_low, key_high = noise_keys.clone().unbind(-1)
        with CounterRandomMode(
            (key_low, key_high), torch.zeros_like(state[0]), steps=torch.zeros_like(key_low)
        ):
            observation_count = len(self.simulator.compute_observation(state))
        if self.simulator.observation_scale is None:
            return (1.0,) * observation_count
        scale = tuple(map(float, self.simulator.observation_scale))
        if len(scale) != observation_count:
            raise ValueError(
                f"observation_scale={scale} must hold a factor for each of {observation_count} observations"
            )
        return scale


@functools.lru_cache(_MAX_CACHED_KERNELS)
def _compile_built_in_kernel(
    name: str, network: Network, keeps_sums: bool, backend: str, dtype: torch.dtype
) -> EpisodeKernel:
    """A built-in simulator never changes, so tasks share its kernels instead of tracing it again."""
    return compile_episode_kernel(PolicyTransition(SIMULATORS[name], network, keeps_sums), backend, dtype)


def _make_kernel_key(template: Tensor, keeps_sums: bool) -> Hashable:
    """Returns the key under which `get_kernel` caches the kernel for weights like `template`."""
    return get_backend(template.device), template.dtype, keeps_sums


def _launch_kernel(
    kernel: EpisodeKernel,
    weights: Tensor,
    conditions: InitialConditions,
    episodes_per_policy: int,
    step_limit: int,
    sums: Tensor | None,
    final_states: Tensor | None,
) -> Tensor:
    """Runs one batch, whose rollouts all have the same `step_limit`, and returns their total rewards."""
    returns = weights.new_empty((*weights.shape[:-1], episodes_per_policy))
    step_limits = _get_step_limits(step_limit, weights.device)  # positive, so it also serves as `is_active`
    batch = RolloutBatch(
        weights.contiguous(), conditions, step_limits, step_limits, step_limit, returns, sums, final_states
    )
    kernel.bind(batch)()
    return returns


@functools.cache  # never evicted, as a captured CUDA graph may hold the address
def _get_step_limits(step_limit: int, device: torch.device) -> Tensor:
    return torch.full((1,), step_limit, dtype=torch.int32, device=device)


def _is_built_in(simulator: Simulator) -> bool:
    """Whether `step` and `observe` are both defined in torchswarm, so that they need no verification."""
    functions = [function for function in (simulator.step, simulator.observe) if function is not tuple]
    module_names = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
    return all(name.startswith("torchswarm.") for name in module_names)
