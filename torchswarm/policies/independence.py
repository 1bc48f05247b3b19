"""Checks that a simulator treats the episodes of a batch independently."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.frontend.random_mode import CounterRandomMode
from torchswarm.compiler.runtime.verification import get_fractions
from torchswarm.policies.networks import Network
from torchswarm.policies.simulator import Simulator

# The number of probe episodes, which are simulated both alone and among padding episodes. Empirical.
_PROBE_COUNT = 13
# The number of padding episodes on each side of the probes. Empirical.
_PADDING_COUNT = 9
# Scale factors for the padding's states, because a dependence may appear only in rare states. Empirical.
_PADDING_SCALES = (1, 30, 1000)
# Not tighter, because an iterative solver may continue until its whole batch has converged. Empirical.
_RELATIVE_TOLERANCE = 1e-3
# Two samples of this size from one distribution have disjoint ranges with probability 1e-11.
_NOISE_TRIAL_COUNT = 20

# The results [episodes, components] of one step, by the name that the error message uses.
_Sample = dict[str, Tensor]


class _Discrepancy(NamedTuple):
    result_name: str
    value_alone: float
    value_with_padding: float


def require_independent_episodes(simulator: Simulator, network: Network, template: Tensor) -> None:
    """Raises `ValueError` if one episode's step or observation depends on the other episodes of its batch.

    The simulator is called with the dtype and the device of `template`.
    """
    episode_count = _PROBE_COUNT + 2 * _PADDING_COUNT
    low, high = template.new_tensor(simulator.start_ranges).T
    fractions = get_fractions((episode_count, len(low) + network.sizes[-1]), template.dtype, template.device)
    state_fractions, output_fractions = fractions.tensor_split([len(low)], 1)
    outputs = 4 * output_fractions - 2  # in [−2, 2]
    noise_keys = torch.arange(episode_count, dtype=torch.int32, device=template.device)
    probes = slice(_PADDING_COUNT, -_PADDING_COUNT)

    def simulate_rows(states: Tensor, rows: slice) -> _Sample:
        state = states[rows].clone().unbind(1)
        key = noise_keys[rows]
        with CounterRandomMode((key, key), state[0], steps=torch.zeros_like(key)):
            observation = simulator.compute_observation(state)
            action = network.actions.decode_components(outputs[rows].clone().unbind(1))
            result = simulator.compute_step(state, action)
        return {
            "observation": _stack_columns(observation, state[0]),
            "next state": _stack_columns(result.state, state[0]),
            "reward": _stack_columns([result.reward], state[0]),
            "terminated flag": _stack_columns([result.terminated], state[0]),
        }

    def simulate_with_padding(states: Tensor) -> _Sample:
        return {name: values[probes] for name, values in simulate_rows(states, slice(None)).items()}

    initial_states = low + state_fractions * (high - low)
    for scale in _PADDING_SCALES:
        padded_states = (low + high) / 2 + scale * (state_fractions - 0.5) * (high - low + 1)
        padded_states[probes] = initial_states[probes]
        discrepancy = None
        # The padding may be invalid for this simulator. The rollout raises any other error again.
        with contextlib.suppress(Exception), _restore_random_state(template.device):
            discrepancy = _compare_simulations(
                functools.partial(simulate_rows, initial_states, probes),
                functools.partial(simulate_with_padding, padded_states),
            )
        if discrepancy is not None:
            raise ValueError(
                f"simulator {simulator.name!r} mixes the episodes of its batch: the "
                f"{discrepancy.result_name} of one episode is {discrepancy.value_alone:.6g} in one batch and "
                f"{discrepancy.value_with_padding:.6g} in another. The first axis of each tensor runs "
                "over episodes, so reduce over other axes only, as in x.sum(-1) for a vector [n, k]"
            )


def _stack_columns(columns: Sequence[Tensor | float], template: Tensor) -> Tensor:
    tensors = [torch.as_tensor(column, device=template.device).detach().double() for column in columns]
    return torch.stack([tensor.expand_as(template) for tensor in tensors], 1)


def _compare_simulations(
    simulate_alone: Callable[[], _Sample], simulate_with_padding: Callable[[], _Sample]
) -> _Discrepancy | None:
    """Returns a result that differs between the two simulations by more than their noise, if any."""
    alone = [simulate_alone()]
    padded = [simulate_with_padding()]
    if _find_disjoint_ranges(alone, padded) is None:
        return None
    order = [(alone, simulate_alone), (padded, simulate_with_padding)]
    for _ in range(_NOISE_TRIAL_COUNT):
        for samples, simulate in order:
            samples.append(simulate())
        order.reverse()  # so that a stateful simulator biases neither sample
    return _find_disjoint_ranges(alone, padded)


def _find_disjoint_ranges(alone_samples: list[_Sample], padded_samples: list[_Sample]) -> _Discrepancy | None:
    """Returns the first result whose ranges in the two lists are further apart than the tolerance."""
    for name in alone_samples[0]:
        alone = torch.stack([sample[name] for sample in alone_samples])
        padded = torch.stack([sample[name] for sample in padded_samples])
        gap = torch.maximum(alone.amin(0) - padded.amax(0), padded.amin(0) - alone.amax(0))
        tolerance = _RELATIVE_TOLERANCE * alone.abs().mean((0, 1)) + torch.finfo(torch.float32).eps
        is_disjoint = gap > tolerance
        if is_disjoint.any():
            return _Discrepancy(name, float(alone[0][is_disjoint][0]), float(padded[0][is_disjoint][0]))
    return None


@contextlib.contextmanager
def _restore_random_state(device: torch.device) -> Iterator[None]:
    """Restores the global generators on exit, so that this check does not change a seeded search."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cuda_devices = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=cuda_devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
