"""Divides a batch of rollouts into blocks, and the blocks among threads. No return depends on this."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchswarm.compiler.backends.llvm import openmp
from torchswarm.policies.cpu.network import NetworkSpec
from torchswarm.policies.cpu.wide_packing import PackedNetwork
from torchswarm.policies.kernel import RolloutBatch

# With less work than this (weights × steps), waking a thread costs more than it saves. Empirical.
_MIN_WORK_PER_THREAD = 150_000
# The size of a typical L1 data cache, in which a block's weights should fit.
_L1_CACHE_BYTES = 32 * 1024
# Half of a small L2 cache. Larger blocks of wide networks suffer conflict misses. Empirical.
_L2_BUDGET_BYTES = 256 * 1024

# The preferred width of a block of narrow networks, in registers. Several hide a step's latency. Empirical.
_PREFERRED_NARROW_REGISTERS = 4
# The width if the weights do not fit in the L1 cache at the preferred width. Empirical.
_REDUCED_NARROW_BYTES = 128
# Fewer lanes save too little time to justify compiling another variant of the kernel. Empirical.
_MIN_NARROW_LANES = 8
# The latency of a step costs about as much as this many more registers of lanes. Empirical.
_STEP_LATENCY_REGISTERS = 1

# Sharing a step's latency among this many wide networks repays reading them from the L2 cache. Empirical.
_MIN_WIDE_LANES = 4
# More lanes than this bring no further gain. Empirical.
_MAX_WIDE_LANES = 8


class BlockPlan(NamedTuple):
    """The launch parameters of the episode loop."""

    lanes: int  # a power of two, as LLVM compiles other vector lengths poorly. Each value is a compilation.
    block_size: int  # the number of rollouts in a block, at most `lanes`
    thread_count: int


def plan_blocks(network: NetworkSpec, batch: RolloutBatch) -> BlockPlan:
    """Returns the plan that is estimated to finish `batch` first."""
    rollout_count = max(1, batch.rollout_count)
    work = rollout_count * batch.max_step_limit * network.dim
    thread_count = openmp.get_thread_count(work // _MIN_WORK_PER_THREAD)
    if network.is_wide:
        lanes, max_block_size = _choose_wide_block(network, batch.episodes_per_policy)
        block_count = thread_count * _count_blocks_per_thread(rollout_count, max_block_size, thread_count)
        block_size = math.ceil(rollout_count / block_count)
    else:
        lanes = _choose_narrow_lanes(network, rollout_count, thread_count)
        block_size = lanes
    return BlockPlan(lanes, block_size, min(thread_count, math.ceil(rollout_count / block_size)))


def _count_blocks_per_thread(rollout_count: int, block_size: int, thread_count: int) -> int:
    return math.ceil(rollout_count / (block_size * thread_count))


def _choose_wide_block(network: NetworkSpec, episodes_per_policy: int) -> tuple[int, int]:
    """Returns the number of lanes, which depends only on `network`, and the maximum size of a block."""
    network_bytes = PackedNetwork(network).byte_count
    l1_capacity = _L1_CACHE_BYTES // network_bytes
    if l1_capacity > _MIN_WIDE_LANES:
        lanes = _MAX_WIDE_LANES
        policy_count = l1_capacity
    else:
        lanes = _MIN_WIDE_LANES
        policy_count = max(1, _L2_BUDGET_BYTES // network_bytes)
    return lanes, min(lanes, policy_count * episodes_per_policy)


def _choose_narrow_lanes(network: NetworkSpec, rollout_count: int, thread_count: int) -> int:
    """Returns the number of lanes that minimizes the estimated time of the busiest thread."""
    block_bytes = _PREFERRED_NARROW_REGISTERS * network.register_bytes
    if block_bytes * network.dim > _L1_CACHE_BYTES:
        block_bytes = _REDUCED_NARROW_BYTES
    register_lanes = network.register_bytes // network.dtype.itemsize
    candidates = [block_bytes // network.dtype.itemsize]
    while candidates[-1] > max(_MIN_NARROW_LANES, register_lanes):
        candidates.append(candidates[-1] // 2)

    def estimate_time(lanes: int) -> int:
        block_count = _count_blocks_per_thread(rollout_count, lanes, thread_count)
        return block_count * (lanes + _STEP_LATENCY_REGISTERS * register_lanes)

    return min(candidates, key=estimate_time)
