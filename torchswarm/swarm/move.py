"""The interface of a move, which proposes a run's next points and learns from their costs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from torchswarm.compiler.frontend.random import WordPair
from torchswarm.swarm.archive import Archive
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.state import BestPoint, Derivatives
from torchswarm.swarm.steps import boundaries
from torchswarm.validation import validate_real


class RunConstraints(NamedTuple):
    """The C constraints of one run.

    Attributes:
        values: [N, C]: the values at the points that were last evaluated.
        tolerances: [C]: an equality is satisfied within its tolerance of 0. An inequality has the entry inf,
            and is satisfied where its value is at most 0.
        qp_rows: arange(D + C), whose length sizes a quadratic program's rows.
    """

    values: Tensor
    tolerances: Tensor
    qp_rows: Tensor


class Rounds(NamedTuple):
    """An iterative computation, whose number of rounds may differ between runs.

    Attributes:
        begin: Takes (run, p, state). Returns the state, and the number of rounds that may be needed.
        step: Takes (run, p, state, remaining rounds). Returns the state, and whether the computation is done.
        max_rounds: An upper limit on the number of rounds.
    """

    begin: Callable[..., tuple[Any, Tensor]]
    step: Callable[..., tuple[Any, Tensor]]
    max_rounds: int


class Run(NamedTuple):
    """One run of N particles in D dimensions, as a move sees it. Counts and indices are int32.

    Attributes:
        position: [N, D]: the points that were last evaluated.
        score: [N]: the violations and costs of `position`.
        best_position: [N, D]: each particle's best point since the run last started.
        best_score: [N]: the violations and costs of `best_position`.
        stall: [N]: the iterations since each personal best improved.
        leader: [N]: the index of the best particle in each particle's neighbourhood.
        champion: The index of the best particle.
        found: The `position` and the `score` of the best point so far, which a restart keeps.
        fresh: [N]: the particles that get random positions in this iteration, whatever the move proposes.
        resumed: Whether the previous iteration was another move's, or a start.
        low: [D]: the lower corner of the box.
        high: [D]: the upper corner of the box.
        walls: The name of the boundary rule.
        speed_limit: The maximum velocity, in box widths.
        schedule: [3]: the factors of inertia, cognitive and social in this iteration.
        age: The number of completed iterations.
        iterations: The budget of iterations.
        key: The random key of this iteration.
        kinds: [D]: 0 for a real, 1 for an integer, 2 for a choice and 3 for an integer's logarithm. None if
            all variables are real.
        constraints: The constraints' `values` and `tolerances`, for a move with `reads_constraints`.
        derivatives: With `jac`, the true `gradient` [N, D] at `position`, if `reads_derivatives`.
        noisy: Whether the costs are random.
        shared: Whether the points of a batch share their noise, so that batches can't be compared.
        annealing: Whether this is a search for a small policy network, which has many local optima.
        overruled: In a noisy run, whether a comparison has just preferred another point to the move's centre.
        gain: In a noisy run whose last comparison the centre has just won, the centre's advantage over the
            previous winner plus a standard error. Otherwise inf.
        archive: With several objectives, the run's non-dominated points.
        objective_values: With K objectives, [N, K]: the values at `position`.
    """

    position: Tensor
    score: Score
    best_position: Tensor
    best_score: Score
    stall: Tensor
    leader: Tensor
    champion: Tensor
    found: BestPoint
    fresh: Tensor
    resumed: Tensor

    low: Tensor
    high: Tensor
    walls: str
    speed_limit: Tensor
    schedule: Tensor
    age: Tensor
    iterations: Tensor
    key: WordPair
    kinds: Tensor | None = None
    constraints: RunConstraints | None = None
    noisy: bool = False
    shared: bool = False
    overruled: Tensor | None = None
    gain: Tensor | None = None
    annealing: bool = False
    derivatives: Derivatives | None = None
    archive: Archive | None = None
    objective_values: Tensor | None = None


class Move:
    """A search method, written as torch code for one run. Every back end can run it for a whole batch.

    `Parameters` is a named tuple of numbers. The constructor takes them as keywords and keeps them in
    `parameters`, a controller may set them for each run, and the methods get them as the tensors `p`. The
    move's `state` is any named tuple of tensors. The methods must not modify their arguments. `torch.rand`,
    `torch.randn` and related functions draw from the run's own counter-based stream.

    `ask` is skipped in iterations that start a run or re-evaluate noisy points. The state persists while
    other moves are active. The random functions are those of a `Simulator`, and `randperm`.

    Attributes:
        confines: Whether the move handles the bounds itself. Otherwise its points are clipped to the box.
        independent: Whether the move searches independently of the particles. Its points then replace only
            the champion's personal best.
        reads_constraints: Whether the move needs `Run.constraints`.
        reads_derivatives: Whether the move reads `Run.derivatives`, if there are any.
        mirrored: Whether the move compares points only within the pairs 0 and 1, 2 and 3, and so on.
    """

    class Parameters(NamedTuple):
        pass

    confines: ClassVar[bool] = False
    independent: ClassVar[bool] = False
    reads_constraints: ClassVar[bool] = False
    reads_derivatives: ClassVar[bool] = False
    mirrored: ClassVar[bool] = False

    def __init__(self, **parameters: float) -> None:
        self.parameters: Any = self.Parameters(**parameters)
        for name, value in parameters.items():
            if value != self.Parameters._field_defaults.get(name):  # a default may be infinite
                validate_real(name, value)

    def sized(self, particles: int, dim: int, iterations: int) -> Move:
        """Returns the variant of the move that suits a swarm of this size."""
        return self

    def changed(self, **attributes: Any) -> Self:
        """Returns a shallow copy of the move with these attributes replaced."""
        move = copy.copy(self)
        vars(move).update(attributes)
        return move

    def start(self, run: Run, p: Any) -> Any:
        """Returns the initial state, when a run first takes this move after a start or a restart."""
        return ()

    def ask(self, run: Run, p: Any, state: Any) -> tuple[Tensor, Any]:
        """Returns the next points [N, D], and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define `ask`")

    def tell(self, run: Run, p: Any, state: Any) -> Any:
        """Returns the new state, after the points are evaluated and the personal bests are updated."""
        return state

    def reseeds(self, run: Run, p: Any, state: Any) -> Tensor | bool:
        """Returns a mask [N] of the particles that get random positions. Called before `ask`."""
        return False

    def restarts(self, run: Run, p: Any, state: Any) -> Tensor | bool:
        """Returns whether the run should restart, keeping its best point. Called after `tell`."""
        return False

    def centre(self, run: Run, p: Any, state: Any) -> Tensor:
        """Returns the move's estimate [D] of the optimum, which a noisy run compares with its best points.

        Without this method, the run uses the mean of the better half of the personal bests.
        """
        raise NotImplementedError

    def loops(self) -> Sequence[Rounds]:
        """Returns the iterative computations that run before each `ask`, such as a linear solver."""
        return ()

    def period(self, particles: int, dim: int) -> int | None:
        """Returns the iterations between calls of `refresh`, or None for no calls."""
        return None

    def is_refresh_due(self, state: Any) -> Tensor | bool:
        """Returns whether `refresh` runs at the end of a period. `state` may have a leading axis of runs."""
        return True

    def refresh(self, run: Run, p: Any, state: Any) -> Any:
        """Returns the new state after a rare, expensive step, such as a factorisation. Never fused."""
        return state

    def fault(self, rows: Tensor) -> str | None:
        """Describes an invalid value in the parameters `rows` [R, P], or returns None if all are valid.

        Only a parameter's default may be infinite.
        """
        defaults = [self.Parameters._field_defaults.get(name, 0) for name in self.parameters._fields]
        is_valid = rows.isfinite() | (rows == rows.new_tensor(defaults))
        return None if is_valid.all() else "a value that is not finite"

    @property
    def built_in(self) -> bool:
        """Whether the class is torchswarm's."""
        return type(self).__module__.startswith("torchswarm.")

    @property
    def kind(self) -> tuple[Hashable, ...]:
        """A key that is equal for moves that differ only in `parameters`, and so share kernels and state."""
        attributes = [
            (name, _to_hashable(value)) for name, value in vars(self).items() if name != "parameters"
        ]
        return type(self), *attributes


def clip_points(run: Run, points: Tensor) -> Tensor:
    """Clips `points` [..., D] to the run's box, unless the boundary rule is "open"."""
    if run.walls == boundaries.OPEN:
        return points
    return boundaries.clip_to_box(points, run.low, run.high)


def _to_hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
