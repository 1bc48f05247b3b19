"""The built-in moves, one per module, and their serialization.

A file stores a move as its class name and constructor arguments, so a saved swarm or controller contains no
code. The modules that define no move hold the numerical routines that the moves use.
"""

from __future__ import annotations

from typing import Any

from torchswarm.swarm.move import Move
from torchswarm.swarm.moves.axis_search import AxisSearch
from torchswarm.swarm.moves.covariance import Covariance
from torchswarm.swarm.moves.differential import Differential
from torchswarm.swarm.moves.gradient import Gradient
from torchswarm.swarm.moves.large_quadratic import LargeSequentialQuadratic
from torchswarm.swarm.moves.parallel_descents import ParallelDescents
from torchswarm.swarm.moves.pareto import ParetoSearch
from torchswarm.swarm.moves.quasi_newton import QuasiNewton
from torchswarm.swarm.moves.sequential_quadratic import SequentialQuadratic
from torchswarm.swarm.moves.surrogate import Surrogate

BUILT_IN_MOVES: dict[str, type[Move]] = {
    move_class.__name__: move_class
    for move_class in (
        Covariance,
        QuasiNewton,
        AxisSearch,
        Differential,
        SequentialQuadratic,
        Surrogate,
        Gradient,
    )
}

# The variants that `substitution` selects are stored too, and so is the move for several objectives.
_STORABLE_MOVES = BUILT_IN_MOVES | {
    move_class.__name__: move_class
    for move_class in (ParallelDescents, LargeSequentialQuadratic, ParetoSearch)
}


def is_storable(move: Move) -> bool:
    """Whether `to_dict` accepts `move`. A subclass of a built-in move is not storable."""
    return type(move) in _STORABLE_MOVES.values()


def to_dict(move: Move) -> dict[str, Any]:
    """Returns the class name of `move` under the key "kind", and its constructor arguments.

    Every instance attribute is stored as a constructor keyword, so the attribute names of the built-in moves
    (`full`, `members`) are part of the file formats.
    """
    class_name = type(move).__name__
    if not is_storable(move):
        raise ValueError(
            f"can't store the move {class_name}: it is not built in, and a file never holds code"
        )
    attributes = {name: value for name, value in vars(move).items() if name != "parameters"}
    return {"kind": class_name, **attributes, **move.parameters._asdict()}


def from_dict(description: dict[str, Any]) -> Move:
    """Constructs a move from the result of `to_dict`."""
    arguments = dict(description)
    move_class = _STORABLE_MOVES[arguments.pop("kind")]
    return move_class(**arguments)
