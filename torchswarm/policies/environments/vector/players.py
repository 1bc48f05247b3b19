"""Runs one round of episodes, with the policies on the host or on the device of the environment's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.policies.environments.base import count_result_columns
from torchswarm.policies.environments.inference import BatchedPolicyInference
from torchswarm.policies.environments.vector.capabilities import Capabilities
from torchswarm.policies.environments.vector.instance import (
    VectorEnvironment,
    get_attribute,
    unpack_reset,
    validate_step,
)
from torchswarm.policies.environments.vector.observations import BatchFlattener, to_array
from torchswarm.policies.networks import Network

# The steps between two checks of whether all episodes have ended, each of which waits for the device. A round
# runs half as many unnecessary steps on average. Empirical.
_DEVICE_CHECK_PERIOD = 16


class RoundPlayer:
    """Runs the first episode of each slot, and ignores whatever the slot returns after that episode ends.

    A subclass holds the state of one round, and must copy what it keeps from the environment's buffers.
    """

    def __init__(
        self, name: str, network: Network, flatten: BatchFlattener, capabilities: Capabilities, size: int
    ) -> None:
        self._name = name
        self._network = network
        self._flatten = flatten
        self._capabilities = capabilities
        self._size = size

    @torch.no_grad()  # not inference mode, whose tensors a simulator could not update outside that mode
    def play_round(
        self, environment: VectorEnvironment, weights: Tensor, seed: int | list[int], step_limit: int
    ) -> Tensor:
        """Runs the policies `weights` [n, dim] in the first n slots. Returns their rows of results."""
        flatten = self._flatten
        needs_partial_resets = self._capabilities.needs_partial_resets
        shape = (self._size, self._network.sizes[0])
        self._start_round(environment, weights)
        # `VectorEnv.reset` is annotated with one seed, but Gymnasium's subclasses also accept a list.
        reset_result = environment.reset(seed=seed)  # type: ignore[arg-type]
        self._write_observations(unpack_reset(reset_result, flatten, shape, self._name))
        for step_count in range(1, step_limit + 1):
            result = environment.step(self._compute_actions())
            if step_count == 1:
                validate_step(result, self._size, self._name)
            observations, rewards, terminated, truncated, _ = result
            if self._record_step(step_count, rewards, terminated, truncated):
                break
            self._write_observations(flatten(observations))
            if needs_partial_resets and (reset_mask := self._get_reset_mask()) is not None:
                environment.reset(options={"reset_mask": reset_mask})
        return self._finish_round(step_limit)[: len(weights)]

    def _start_round(self, environment: VectorEnvironment, weights: Tensor) -> None:
        raise NotImplementedError

    def _write_observations(self, observations: Any) -> None:
        raise NotImplementedError

    def _compute_actions(self) -> np.ndarray | Tensor:
        """Returns a new array of actions, and adds the observations of the active slots to their sums."""
        raise NotImplementedError

    def _record_step(self, step_count: int, rewards: Any, terminated: Any, truncated: Any) -> bool:
        """Adds the rewards of the active slots. Returns whether all episodes are known to have ended."""
        raise NotImplementedError

    def _get_reset_mask(self) -> np.ndarray | Tensor | None:
        """Returns the slots whose episodes ended in the last step, or None if there are none."""
        raise NotImplementedError

    def _finish_round(self, step_limit: int) -> Tensor:
        raise NotImplementedError


class HostPlayer(RoundPlayer):
    """For arrays in host memory. With an MLP, a step takes one kernel launch and a few NumPy calls."""

    def __init__(
        self,
        name: str,
        network: Network,
        flatten: BatchFlattener,
        capabilities: Capabilities,
        inference: BatchedPolicyInference,
    ) -> None:
        super().__init__(name, network, flatten, capabilities, len(inference.weights))
        self._inference = inference
        self._actions = inference.actions.reshape(self._size, *network.actions.shape)
        self._is_done = np.zeros(self._size, bool)
        self._to_numpy: Callable[[Any], Any] = to_array
        self._from_numpy: Callable[[np.ndarray], Any] = np.asarray
        if capabilities.device is not None:
            self._to_numpy = _view_as_numpy
            self._from_numpy = torch.from_numpy

    def _start_round(self, environment: VectorEnvironment, weights: Tensor) -> None:
        inference = self._inference
        self._action_dtype = get_attribute(environment, "single_action_space").dtype
        self._active_count = len(weights)
        self._is_active = np.arange(self._size) < len(weights)
        self._rows = np.zeros((self._size, count_result_columns(self._network)))
        self._returns = np.zeros(self._size)
        inference.weights[: len(weights)] = weights.numpy(force=True)
        inference.weights[len(weights) :] = 0
        inference.sums[:] = 0
        inference.hidden_state = None
        inference.active_mask[:] = 1  # for one step, so that the padding gets valid actions

    def _write_observations(self, observations: Any) -> None:
        self._inference.observations[:] = self._to_numpy(observations)

    def _compute_actions(self) -> np.ndarray | Tensor:
        self._inference.compute_actions()
        return self._from_numpy(self._actions.astype(self._action_dtype))

    def _record_step(self, step_count: int, rewards: Any, terminated: Any, truncated: Any) -> bool:
        to_numpy = self._to_numpy
        np.add(self._returns, to_numpy(rewards), out=self._returns, where=self._is_active)
        np.logical_or(to_numpy(terminated), to_numpy(truncated), out=self._is_done)
        (ended_slots,) = (self._is_done & self._is_active).nonzero()
        if len(ended_slots) or step_count == 1:
            self._end_episodes(ended_slots, step_count)
        return not self._active_count

    def _get_reset_mask(self) -> np.ndarray | Tensor | None:
        return self._from_numpy(self._is_done.copy()) if self._is_done.any() else None

    def _finish_round(self, step_limit: int) -> Tensor:
        self._end_episodes(self._is_active.nonzero()[0], step_limit)
        self._rows[:, 0] = self._returns
        return torch.from_numpy(self._rows)

    def _end_episodes(self, slots: np.ndarray, step_count: int) -> None:
        """Copies the sums now, because an eager network continues to add to those of inactive slots."""
        self._rows[slots, 1] = step_count
        self._rows[slots, 2:] = self._inference.sums.reshape(self._size, -1)[slots]
        self._is_active[slots] = False
        self._active_count -= len(slots)
        self._inference.active_mask[:] = self._is_active


class DevicePlayer(RoundPlayer):
    """For tensors on an accelerator. Only partial resets make it wait for the device in every step."""

    def _start_round(self, environment: VectorEnvironment, weights: Tensor) -> None:
        device = self._capabilities.device
        slot_weights = torch.zeros(self._size, self._network.dim, dtype=weights.dtype, device=device)
        slot_weights[: len(weights)] = weights
        self._step_function = self._network.bind_weights(slot_weights)
        self._hidden_state: Any = None
        self._observations = slot_weights.new_empty(self._size, self._network.sizes[0])
        self._is_active = torch.arange(self._size, device=device) < len(weights)
        self._is_done = torch.zeros_like(self._is_active)
        self._rows = slot_weights.new_zeros(
            self._size, count_result_columns(self._network), dtype=torch.float64
        )
        self._returns = self._rows[:, 0]
        self._step_counts = self._rows[:, 1]
        self._sums, self._square_sums = self._rows[:, 2:].chunk(2, 1)

    def _write_observations(self, observations: Any) -> None:
        self._observations.copy_(observations)

    @disable_autocast
    def _compute_actions(self) -> Tensor:
        active_observations = self._observations.where(self._is_active[:, None], 0.0).double()
        self._sums.add_(active_observations)
        self._square_sums.addcmul_(active_observations, active_observations)
        # A recurrent module may keep its input as its hidden state.
        inputs = self._observations.clone() if self._network.is_recurrent else self._observations
        outputs, self._hidden_state = self._step_function(inputs[:, None], self._hidden_state)
        action_space = self._network.actions
        return action_space.format_actions(action_space.decode_outputs(outputs[:, 0]))

    def _record_step(self, step_count: int, rewards: Any, terminated: Any, truncated: Any) -> bool:
        self._returns.add_(self._to_device(rewards).where(self._is_active, 0))
        self._step_counts.add_(self._is_active)
        self._is_done = torch.logical_or(self._to_device(terminated), self._to_device(truncated))
        self._is_active.masked_fill_(self._is_done, False)
        return step_count % _DEVICE_CHECK_PERIOD == 0 and not self._is_active.any()

    def _get_reset_mask(self) -> Tensor | None:
        return self._is_done if self._is_done.any() else None

    def _finish_round(self, step_limit: int) -> Tensor:
        return self._rows

    def _to_device(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._capabilities.device)


def _view_as_numpy(values: Any) -> np.ndarray:
    """An environment whose observations are tensors may still return some of its results as NumPy arrays."""
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
