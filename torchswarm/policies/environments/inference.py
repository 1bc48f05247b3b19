"""Computes the actions of all the Gymnasium episodes that one process runs concurrently."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import FLOAT_DTYPES
from torchswarm.compiler.runtime.steps import RunBatch, Step, StepSequence, TensorBinding
from torchswarm.policies.networks.base import HiddenState, Network, StepFunction
from torchswarm.policies.networks.mlp import MLPNetwork
from torchswarm.threads import use_threads

# The maximum number of concurrent episodes in a process. Each episode occupies one slot. Empirical.
SLOT_COUNT = 16


class _SlotBuffers(NamedTuple):
    """The first axis of each tensor runs over the slots."""

    weights: Tensor  # [slots, dim]
    observations: Tensor  # [slots, in]
    sums: Tensor  # [slots, 2, in]: Σx and Σx² of the observations, in float64
    actions: Tensor  # [slots, components]


class BatchedPolicyInference:
    """Evaluates one policy per slot, through NumPy views of preallocated tensors.

    The caller writes `weights`, `observations` and `active_mask`. Then `compute_actions()` writes `actions`
    and adds the observations to `sums`.
    """

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def __init__(
        self, network: Network, dtype: torch.dtype, backend: str, slot_count: int = SLOT_COUNT
    ) -> None:
        create_zeros = functools.partial(torch.zeros, slot_count, dtype=dtype, device="cpu")
        input_count = network.sizes[0]
        buffers = _SlotBuffers(
            weights=create_zeros(network.dim),
            observations=create_zeros(input_count),
            sums=create_zeros(2, input_count, dtype=torch.float64),
            actions=network.actions.decode_outputs(create_zeros(network.actions.output_count)).contiguous(),
        )
        active_mask = create_zeros(dtype=torch.int32)
        self._buffers = buffers
        self.weights = buffers.weights.numpy()
        self.observations = buffers.observations.numpy()
        self.sums = buffers.sums.numpy()
        self.actions = buffers.actions.numpy()
        self.active_mask = active_mask.numpy()
        self.hidden_state: HiddenState = None
        self.is_compiled = isinstance(network, MLPNetwork) and backend == "llvm" and dtype in FLOAT_DTYPES
        self.compute_actions: Callable[[], object]
        if self.is_compiled:  # a kernel launch has less overhead than one torch call
            bindings = {name: TensorBinding(tensor) for name, tensor in records.get_leaves(buffers).items()}
            sequence = StepSequence(
                RunBatch(buffers, bindings, active_mask, 0, backend), [_build_inference_step(network)]
            )
            self.compute_actions = functools.partial(sequence.get_runner(), 1)
        else:
            step_function = network.bind_weights(buffers.weights)
            self.compute_actions = functools.partial(self._compute_actions_eagerly, network, step_function)

    def _compute_actions_eagerly(self, network: Network, step_function: StepFunction) -> None:
        with use_threads(1):  # so that matrix products round identically in every process
            updated, self.hidden_state = _run_network(
                network, step_function, self._buffers, self.hidden_state
            )
        self.sums[:] = updated.sums.numpy()
        self.actions[:] = updated.actions.numpy()


def _run_network(
    network: Network, step_function: StepFunction, buffers: _SlotBuffers, hidden_state: HiddenState
) -> tuple[_SlotBuffers, HiddenState]:
    """Returns `buffers` with new sums and actions, and the next hidden state."""
    outputs, hidden_state = step_function(buffers.observations[:, None], hidden_state)
    observations = buffers.observations.double()
    sums = buffers.sums + torch.stack([observations, observations * observations], 1)
    actions = network.actions.decode_outputs(outputs[:, 0])
    return buffers._replace(sums=sums, actions=actions), hidden_state


@functools.lru_cache(64)
def _build_inference_step(network: MLPNetwork) -> Step:
    """Returns `_run_network` for a single slot, which the compiler maps over the slots."""

    def update_slot(slot: _SlotBuffers) -> _SlotBuffers:
        batch = _SlotBuffers(*(tensor[None] for tensor in slot))
        updated, _ = _run_network(network, network.bind_weights(batch.weights), batch, None)
        return slot._replace(sums=updated.sums[0], actions=updated.actions[0])

    return Step("policy inference", update_slot)
