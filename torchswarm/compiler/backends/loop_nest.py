"""Queries on a statement's loop nest that both back ends use. Nodes are identified by their index."""

from __future__ import annotations

from torchswarm.compiler.ir.loop_program import LoopCode, Statement


def count_output_axes(statement: Statement) -> int:
    """Returns the number of loops that enclose the stores, which is all of them except a reduction's."""
    axis_count = len(statement.extents)
    return axis_count - 1 if statement.reduces else axis_count


def get_store_inputs(statement: Statement, code: LoopCode) -> list[int]:
    """Returns the value node and the offset node of each of the statement's stores."""
    return [index for store in statement.stores for index in (store.value, *code.nodes[store.target].args)]


def get_condition_at_depth(statement: Statement, code: LoopCode, depth: int) -> int | None:
    """Returns the statement's condition node if it must be tested inside exactly `depth` loops, else None.

    A condition is tested directly inside the innermost loop on which it depends.
    """
    condition = statement.condition
    if condition is not None and code.axes[condition].bit_length() == depth:
        return condition
    return None
