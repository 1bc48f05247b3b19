"""Chooses the tile of each statement, and the statements whose outputs several thread blocks divide.

Both depend only on the sizes of one run, so a sum has the same order in any batch and in any kernel.
"""

from __future__ import annotations

import math

import triton

from torchswarm.compiler.backends.loop_nest import count_output_axes
from torchswarm.compiler.ir.loop_program import LoopProgram, Statement

# The elements in a tile: one 16-byte access of float32 for each thread of four warps.
TILE_SIZE = 512

# A tile's width along the lane axis, by the maximum length of that axis. Each width is a separate kernel to
# compile, so there are few. An estimate.
_TILE_WIDTHS = {4: 4, 16: 16, 256: 64}
# The width for longer axes. An estimate.
_MAX_TILE_WIDTH = 256
# The width if the lane axis is the axis of rows. An estimate.
_ACROSS_ROWS_TILE_WIDTH = 128

# A reduction outside the rows waits for memory once per tile, so a long one gets a larger tile.
_LARGE_TILE_SIZE = 2048
_MIN_LARGE_SCALAR_REDUCTION = 4097  # elements, for a reduction with one result
_MIN_DISTRIBUTED_REDUCTION = 32769  # elements, for one with output axes; smaller ones save less than a launch


def is_distributed(program: LoopProgram, statement: Statement) -> bool:
    """Whether this is a large reduction outside the rows, whose first output axis thread blocks divide."""
    if statement.row_axis is not None or not statement.reduces or not count_output_axes(statement):
        return False
    return math.prod(_get_lengths(program, statement)) >= _MIN_DISTRIBUTED_REDUCTION


def count_parts(program: LoopProgram, statement: Statement) -> int:
    """Returns the number of thread blocks that a distributed statement can use."""
    tile_length = choose_tile_shape(program, statement).get(0, 1)
    return triton.cdiv(_get_lengths(program, statement)[0], tile_length)


def choose_tile_shape(program: LoopProgram, statement: Statement) -> dict[int, int]:
    """Returns the tile's length along each tiled axis.

    The last entry is the lane axis. The innermost other output axis precedes it, if there is one.
    """
    lengths = _get_lengths(program, statement)
    if not lengths:
        return {}
    output_axis_count = count_output_axes(statement)
    if is_distributed(program, statement) and lengths[-1] > _MAX_TILE_WIDTH:
        reduced_axis = output_axis_count
        return {reduced_axis - 1: _LARGE_TILE_SIZE // _MAX_TILE_WIDTH, reduced_axis: _MAX_TILE_WIDTH}

    lane_axis = statement.lane_axis
    other_axes = [axis for axis in range(output_axis_count) if axis != lane_axis]
    if not other_axes and lane_axis != statement.row_axis:
        is_large = not output_axis_count and lengths[-1] >= _MIN_LARGE_SCALAR_REDUCTION
        return {lane_axis: _LARGE_TILE_SIZE if is_large else TILE_SIZE}
    width = _ACROSS_ROWS_TILE_WIDTH if lane_axis == statement.row_axis else _choose_width(lengths[lane_axis])
    if not other_axes:
        return {lane_axis: width}
    return {other_axes[-1]: max(TILE_SIZE // width, 1), lane_axis: width}


def _get_lengths(program: LoopProgram, statement: Statement) -> list[int]:
    return [program.extents[extent] for extent in statement.extents]


def _choose_width(lane_length: int) -> int:
    for max_length, width in _TILE_WIDTHS.items():
        if lane_length <= max_length:
            return width
    return _MAX_TILE_WIDTH
