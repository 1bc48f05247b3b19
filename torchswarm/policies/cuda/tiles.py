"""Triton functions that evaluate an MLP whose matrices are tiles in the registers of a thread block.

The last axis of every tile runs over the block's rollouts. A layer's values are a tile [units, rollouts].

Triton's releases differ in the layout of a load with several axes. So a tile is loaded as a vector, whose
consecutive elements go to consecutive threads, and is then reshaped. The order of its axes sets the layout:

- A hidden layer's matrix is [inputs, units, rollouts]. A thread holds all the weights of its units, so the
  weighted sums need no communication and each activation is computed once. The results are then broadcast
  to all the rollout's threads, through shared memory or by shuffles.
- The output layer's matrix is [units, inputs, rollouts]. A thread multiplies the values that it has just
  computed, and the sum across the threads leaves the outputs in all of them.

The compiler does not know the alignment of the weights, so that cannot change the layout or a sum's order.

All the threads of a rollout repeat the simulator's step, and must agree on the episode's end. So they need
identical outputs in whichever layout the compiler chooses, and every product is rounded before it is summed.
If a product were contracted into a sum across threads, one thread would compute fma(a, b, c * d) and another
fma(c, d, a * b).
"""

from __future__ import annotations

import triton
import triton.language as tl

from torchswarm.compiler.backends.triton.libdevice import libdevice
from torchswarm.policies.cuda.batch import BatchParameters, get_policy_indices, get_rollout_indices


@triton.jit
def _load_tile(
    batch: BatchParameters,
    OFFSET: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROLLOUTS_PER_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns a strided matrix of each policy, padded with zeros: [HEIGHT, WIDTH, rollouts], flattened."""
    policies = get_policy_indices(batch, get_rollout_indices(ROLLOUTS_PER_BLOCK, HEIGHT * WIDTH))
    elements = tl.arange(0, HEIGHT * WIDTH * ROLLOUTS_PER_BLOCK) // ROLLOUTS_PER_BLOCK
    rows = (elements // WIDTH).to(tl.int64)
    columns = (elements % WIDTH).to(tl.int64)
    offsets = OFFSET + rows * ROW_STRIDE + columns * COLUMN_STRIDE
    return tl.load(
        batch.weights + policies * batch.dim + offsets, (rows < ROW_COUNT) & (columns < COLUMN_COUNT), 0
    )


@triton.jit
def load_layer(
    batch: BatchParameters,
    OFFSET: tl.constexpr,
    FAN_IN: tl.constexpr,
    FAN_OUT: tl.constexpr,
    PADDED_IN: tl.constexpr,
    PADDED_OUT: tl.constexpr,
    ROLLOUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    IS_HIDDEN: tl.constexpr,
) -> tl.tuple:
    """Returns a layer's matrix and bias for the `ROLLOUTS` rollouts of the thread block."""
    if IS_HIDDEN:
        weights = _load_tile(batch, OFFSET, FAN_IN, FAN_OUT, 1, FAN_IN, PADDED_IN, PADDED_OUT, ROLLOUTS)
        matrix = tl.reshape(weights, (PADDED_IN, PADDED_OUT, ROLLOUTS))
    else:
        weights = _load_tile(batch, OFFSET, FAN_OUT, FAN_IN, FAN_IN, 1, PADDED_OUT, PADDED_IN, ROLLOUTS)
        matrix = tl.reshape(weights, (PADDED_OUT, PADDED_IN, ROLLOUTS))
    bias = _load_tile(batch, OFFSET + FAN_IN * FAN_OUT, 1, FAN_OUT, 0, 1, 1, PADDED_OUT, ROLLOUTS)
    return matrix.to(DTYPE), tl.reshape(bias, (PADDED_OUT, ROLLOUTS)).to(DTYPE)


@triton.jit
def stack_inputs(inputs: tl.tuple, PADDED_SIZE: tl.constexpr) -> tl.tensor:
    """Returns the vectors `inputs` as the rows of a tile, which is padded with zeros."""
    rows = tl.arange(0, PADDED_SIZE)[:, None]
    values = tl.zeros((PADDED_SIZE, inputs[0].shape[0]), inputs[0].dtype)
    for row in tl.static_range(len(inputs)):
        values = tl.where(rows == row, inputs[row][None, :], values)
    return values


@triton.jit
def apply_hidden_layer(layer: tl.tuple, values: tl.tensor) -> tl.tensor:
    """Returns the weighted sums."""
    matrix, bias = layer
    products = libdevice.mul_rn(matrix, tl.broadcast_to(values[:, None, :], matrix.shape))
    return tl.sum(products, 0) + bias


@triton.jit
def clear_padding(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Zeroes the rows from `SIZE` on, in which an infinite input has produced NaN."""
    if values.shape[0] > SIZE:
        values = tl.where(tl.arange(0, values.shape[0])[:, None] < SIZE, values, 0)
    return values


@triton.jit
def apply_output_layer(
    layer: tl.tuple, values: tl.tensor, SIZE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Returns one vector for each of the `SIZE` outputs."""
    matrix, bias = layer
    products = libdevice.mul_rn(matrix, tl.broadcast_to(values[None, :, :], matrix.shape))
    sums = tl.sum(products, 1) + bias
    rows = tl.arange(0, sums.shape[0])[:, None]
    outputs = ()  # type: tl.tuple
    for row in tl.static_range(SIZE):
        outputs += (tl.sum(tl.where(rows == row, sums, 0), 0).to(DTYPE),)
    return outputs
