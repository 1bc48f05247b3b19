"""Estimates how many GPU threads it takes to hold a policy in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from torchswarm.compiler.backends.triton.kernel import WARP_SIZE
from torchswarm.policies.cuda.layers import LayerSpec, describe_layers
from torchswarm.policies.transition import PolicyTransition

# CUDA's limit on the registers of one thread.
_MAX_REGISTERS_PER_THREAD = 255
_REGISTER_BYTES = 4
# The live values of a step, other than the weights, the state and the layers' values. Empirical.
_TEMPORARY_VALUE_COUNT = 40
# The numbers of threads that may share a rollout. With more, a thread could not use all of its registers.
_THREAD_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)
# The registers for a thread's share of the tiles, up to which fewer threads are preferred. An estimate.
_PREFERRED_WEIGHT_REGISTERS = 72
# The same quantity, beyond which too few registers remain for the simulator. An estimate.
_MAX_WEIGHT_REGISTERS = 160


class TilePlan(NamedTuple):
    """How many threads share the tiles of one rollout's weights."""

    threads_per_rollout: int

    @property
    def rollouts_per_block(self) -> int:
        """A thread block has at least one warp, which several rollouts may share."""
        return max(1, WARP_SIZE // self.threads_per_rollout)

    @property
    def warp_count(self) -> int:
        return max(1, self.threads_per_rollout // WARP_SIZE)


def pad_size(size: int) -> int:
    """Returns the length of the tile axis for `size` values.

    It is at least 2, because Triton removes a sum over one element, and `tiles` relies on the sum's layout.
    """
    return max(2, triton.next_power_of_2(size))


def fits_one_thread(transition: PolicyTransition, dtype: torch.dtype) -> bool:
    """Whether one thread can hold the weights, the state and a step's intermediate values."""
    network = transition.network
    layer_value_count = max(map(min, itertools.pairwise(network.sizes)))
    value_count = network.dim + transition.simulator.state_size + layer_value_count + _TEMPORARY_VALUE_COUNT
    return value_count * dtype.itemsize // _REGISTER_BYTES <= _MAX_REGISTERS_PER_THREAD


def plan_tiles(transition: PolicyTransition, dtype: torch.dtype) -> TilePlan | None:
    """Returns the plan for the network, or None if a thread block's registers cannot hold the network.

    Few threads are preferred, because each thread repeats the simulator's step. Once every unit has its own
    thread, more threads would also have to exchange partial sums, so they are added only if necessary.
    """
    layers = describe_layers(transition, dtype)
    max_unit_count = max(pad_size(layer.fan_out) for layer in layers)
    for thread_count in _THREAD_COUNTS:
        register_limit = _PREFERRED_WEIGHT_REGISTERS
        if thread_count >= min(max_unit_count, _THREAD_COUNTS[-1]):
            register_limit = _MAX_WEIGHT_REGISTERS
        if _count_weight_registers(layers, thread_count) <= register_limit:
            return TilePlan(thread_count)
    return None


def _count_weight_registers(layers: Sequence[LayerSpec], thread_count: int) -> int:
    """Returns the registers per thread that the padded matrices and biases occupy."""
    register_count = 0
    for layer in layers:
        bias_size = pad_size(layer.fan_out)
        matrix_size = pad_size(layer.fan_in) * bias_size
        value_count = math.ceil(matrix_size / thread_count) + math.ceil(bias_size / thread_count)
        register_count += value_count * layer.dtype.itemsize // _REGISTER_BYTES
    return register_count
