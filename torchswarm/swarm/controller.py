"""The base class of fixed, random and learned controllers."""

from __future__ import annotations

from collections.abc import Sequence

from torchswarm.compiler.runtime.steps import StepSequence
from torchswarm.swarm.move import Move
from torchswarm.swarm.settings import ConstraintCounts, Settings
from torchswarm.swarm.state import State
from torchswarm.swarm.topologies import Topology


class Controller:
    """Changes the topology, the move and the coefficients of each run between iterations.

    This base class keeps the first of its `topologies`. A subclass overrides `interval` and `steer`, and
    keeps its own state in `state.memory`, so that a saved swarm resumes exactly and one controller can
    serve many swarms.

    Attributes:
        extended: Whether the controller sets the coefficients after `social`.
        sets_coefficients: Whether the controller sets any coefficients.
        moves: The moves that the controller offers in addition to the swarm's move.
        memory: The number of columns of `state.memory`.
    """

    extended = False
    sets_coefficients = False
    moves: Sequence[Move] = ()
    memory = 0

    def __init__(self, topologies: Sequence[Topology]) -> None:
        self.topologies = tuple(topologies)

    @property
    def built_in(self) -> bool:
        """Whether the class is torchswarm's, so that the engine skips a validation that awaits the GPU."""
        return type(self).__module__.startswith("torchswarm.")

    def select_moves(self, settings: Settings, dim: int, constraints: ConstraintCounts) -> Sequence[Move]:
        """Returns `moves`, in which a move may be replaced by a better suited one with equal parameters."""
        return self.moves

    def interval(self, settings: Settings) -> int | None:
        """Returns the iterations between decisions, or None for no decisions.

        The first decision follows the first iteration.
        """
        return None

    def build_decision_steps(self, state: State, settings: Settings) -> Sequence[StepSequence] | None:
        """Returns steps that a built-in controller offers in place of `steer`, or None."""
        return None

    def steer(self, state: State, settings: Settings, iteration: int) -> None:
        """Makes a decision, by writing in place to any of these tensors.

        - `state.topology`: indices into `topologies`
        - `state.coefficients`
        - `state.move`: 0 for the swarm's move, and k for `moves[k - 1]`
        - `state.moves[k].parameters`
        - `state.restart`
        """
