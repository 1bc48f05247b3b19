"""Replaces a smooth move by the variant that suits the problem's gradients, constraints and size."""

from __future__ import annotations

from collections.abc import Iterable

from torchswarm.swarm.move import Move
from torchswarm.swarm.moves.large_quadratic import LargeSequentialQuadratic
from torchswarm.swarm.moves.parallel_descents import ParallelDescents
from torchswarm.swarm.moves.quasi_newton import QuasiNewton
from torchswarm.swarm.moves.sequential_quadratic import MAX_QP_ROWS, SequentialQuadratic
from torchswarm.swarm.settings import ConstraintCounts, Settings


def is_smooth_move(move: Move) -> bool:
    """Whether `move` is a built-in descent method."""
    return type(move) in (QuasiNewton, ParallelDescents, SequentialQuadratic, LargeSequentialQuadratic)


def can_use_gradients(moves: Iterable[Move | None]) -> bool:
    """Whether any of a swarm's `moves` would read true gradients."""
    return any(move is not None and (is_smooth_move(move) or move.reads_derivatives) for move in moves)


def substitute_move(move: Move, settings: Settings, dim: int, constraints: ConstraintCounts) -> Move:
    """Returns `move`, or a move with the same parameters."""
    if not is_smooth_move(move):
        return move
    parameters = move.parameters._asdict()
    if isinstance(move, SequentialQuadratic) or (settings.uses_gradients and any(constraints)):
        if is_large_program(dim, constraints) and settings.solves_large_programs:
            return LargeSequentialQuadratic(**parameters)
        return move if isinstance(move, SequentialQuadratic) else SequentialQuadratic(**parameters)
    if settings.uses_gradients and isinstance(move, QuasiNewton):
        return ParallelDescents(full=move.full, **parameters)
    return move


def is_large_program(dim: int, constraints: ConstraintCounts) -> bool:
    return dim + sum(constraints) > MAX_QP_ROWS
