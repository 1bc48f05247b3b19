"""The base class of the moves that learn a D × D matrix."""

from __future__ import annotations

from torchswarm.swarm.move import Move

# The highest dimension at which a move keeps the full matrix by default. Chosen empirically.
_MAX_FULL_MATRIX_DIMENSION = 128


class MatrixMove(Move):
    """A move that keeps either a D × D matrix or a form whose memory is linear in D.

    Args:
        full: Whether to keep the full matrix. By default, true up to 128 dimensions.
    """

    independent = True

    def __init__(self, *, full: bool | None = None, **parameters: float) -> None:
        super().__init__(**parameters)
        self.full = full

    def sized(self, particles: int, dim: int, iterations: int) -> Move:
        if self.full is not None:
            return self
        return self.changed(full=dim <= _MAX_FULL_MATRIX_DIMENSION)
