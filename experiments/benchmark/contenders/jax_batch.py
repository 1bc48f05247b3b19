"""Compiles a batched JAX function, optionally sharded over cores and split into cache-sized blocks."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from experiments.benchmark.contenders.variants import TimedCall, VariantOptions
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload

PRNG_IMPLEMENTATIONS = ("threefry2x32", "unsafe_rbg")
SMALL_BATCH_SIZE = 256  # the largest CPU batch of policies that is not split into blocks; chosen empirically

CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # the default uses half of an AVX-512 register


def compile_batch(
    function: Callable[[jax.Array], jax.Array],
    batch: np.ndarray,
    workload: RolloutWorkload | PSOWorkload,
    shard: bool = False,
    max_block_size: int | None = None,
) -> TimedCall:
    """Compile `function`, and return a call that applies it to `batch` and waits for the result.

    Args:
        function: Maps the rows of `batch` to one number each, independently of each other.
        batch: The argument of `function`.
        workload: Determines the device and whether float64 is enabled.
        shard: Whether to distribute the rows over all devices. XLA's CPU backend multithreads only large
            single operations, so an unsharded loop of small operations leaves cores idle.
        max_block_size: If given, blocks of at most this many rows are processed one after another.
    """
    devices = jax.devices(workload.device)
    shard_count = find_largest_divisor(len(batch), len(devices)) if shard else 1

    def apply_in_blocks(rows: jax.Array) -> jax.Array:
        block_size = find_largest_divisor(len(rows), max_block_size or len(rows))
        if block_size == len(rows):
            return function(rows)
        blocks = rows.reshape(-1, block_size, *rows.shape[1:])
        return jax.lax.map(function, blocks).reshape(-1)

    if shard_count > 1:
        mesh = Mesh(devices[:shard_count], ("batch",))
        spec = PartitionSpec("batch")
        apply_to_batch = jax.shard_map(
            apply_in_blocks, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        placement = NamedSharding(mesh, spec)
    else:
        apply_to_batch = apply_in_blocks
        placement = devices[0]

    is_float64 = workload.dtype == "float64"
    compiler_options = CPU_COMPILER_OPTIONS if workload.device == "cpu" else None
    with jax.enable_x64(is_float64):
        device_batch = jax.device_put(batch, placement)
        executable = jax.jit(apply_to_batch).lower(device_batch).compile(compiler_options)

    def run_executable() -> jax.Array:
        with jax.enable_x64(is_float64):
            return executable(device_batch).block_until_ready()

    return run_executable


def list_batching_options(workload: RolloutWorkload) -> list[VariantOptions]:
    """Return the combinations of sharding and block size to try for `workload`, the simplest first."""
    if workload.device != "cpu":
        return [{}]
    if workload.policy_count <= SMALL_BATCH_SIZE:
        return [{}, {"shard": True}]
    return [{"shard": True, "block": block_size} for block_size in (64, 256)]


def find_largest_divisor(number: int, limit: int) -> int:
    """Return the largest divisor of `number` that does not exceed `limit`."""
    return next(divisor for divisor in range(min(number, limit), 0, -1) if number % divisor == 0)
