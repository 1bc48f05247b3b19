"""The state of a batch of swarms, as tensors that the back ends update in place.

There are R runs of N particles in D dimensions, with C constraints and T iterations. Costs are minimised.
Counts, indices and flags are int32. A step of the engine sees the same records for one run, without the
axis R. The dotted path of each field is its key in a stored swarm, so renaming one needs a migration.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.records import Record
from torchswarm.compiler.runtime.steps import TensorBinding
from torchswarm.space.normalization import ObservationStatistics
from torchswarm.swarm.archive import ARCHIVE_AXES, Archive
from torchswarm.swarm.ranking import Score

# The types of variable.
REAL = 0
INTEGER = 1
CHOICE = 2
LOG_INTEGER = 3  # an integer whose position is its logarithm

# The phases of a noisy run.
SEARCHING = 0  # the moves propose the points
COMPARING = 1  # the candidates are evaluated repeatedly
ESTIMATING = 2  # only the incumbent is evaluated

# The axes of each field as one run sees it, in the letters of `compiler.frontend.sizes`. One trace of a step
# serves any lengths of these axes. The axes of the other fields have fixed lengths.
_FIELD_AXES = {
    "position": "ND",
    "best_position": "ND",
    "low": "D",
    "high": "D",
    "cost": "N",
    "violation": "N",
    "best_cost": "N",
    "best_violation": "N",
    "stall": "N",
    "failure_count": "N",
    "improvement_count": "N",
    "leader": "N",
    "fresh": "N",
    "found.position": "D",
    "graph.links": "NL",
    "graph.added": "N",
    "graph.dropped": "N",
    "constants.neighbor_indices": "KN",
    "constants.variable_types": "D",
    "constants.constraint_tolerances": "C",
    "constants.qp_rows": "M",
    "log.leaders": "N",
    "adaptive_bounds.lower_limit": "D",
    "adaptive_bounds.upper_limit": "D",
    "adaptive_bounds.origin": "D",
    "adaptive_bounds.scale": "D",
    "adaptive_bounds.is_open": "D",
    "visited.hashes": "V",
    "visited_index.newest_entries": "V",
    "visited_index.older_entries": "V",
    "visited_index.points": "ND",
    "visited_index.hash_terms": "ND",
    "visited_index.minimum": "D",
    "visited_index.maximum": "D",
    "visited_index.batch_hashes": "N",
    "visited_index.last_moved_round": "N",
    "convergence.best.position": "D",
    "reevaluation.incumbent": "D",
    "reevaluation.center": "D",
    "reevaluation.saved_position": "ND",
    "reevaluation.saved_cost": "N",
    "reevaluation.saved_violation": "N",
    "constraint_values": "NC",
    "derivatives.gradient": "ND",
    "derivatives.jacobian": "CD",
    "observation_statistics.sums": "-O",
    "observation_statistics.sums_of_best": "-O",
    "episodes.ids": "NE",
    "episodes.returns": "N",
    "episodes.step_counts": "N",
    "episodes.observation_sums": "-O",
    "objective_values": "N-",
    **ARCHIVE_AXES,
}


@dataclass(eq=False)
class RunConstants(Record):
    """The values that all runs share and no step changes. A run sees one entry of each table."""

    seed: Tensor  # [2]
    sign: Tensor  # −1 when maximising, and otherwise 1
    target: Tensor  # multiplied by `sign`; NaN without a target
    tolerance: Tensor
    speed_limit: Tensor  # in box widths
    iterations: Tensor  # the budget; [R] in a policy search, which re-plans it from the remaining steps
    patience: Tensor
    failure_threshold: Tensor
    # [T, 3], by age: the factors of inertia, cognitive and social. The last row applies to all later ages.
    schedule: Tensor
    topology_kind: Tensor  # [topologies]
    neighbor_indices: Tensor  # [topologies, K, N]: each particle and then its neighbours, in a fixed graph
    episodes_per_point: Tensor | None = None  # None unless a policy search plays new episodes each iteration
    variable_types: Tensor | None = None  # [D]; None if all variables are real
    constraint_tolerances: Tensor | None = None  # [C]: each equality's tolerance, and inf for an inequality
    qp_rows: Tensor | None = None  # arange(D + C), whose length sizes a quadratic program's rows


class BestPoint(NamedTuple):
    """The best point of each run, which a restart keeps."""

    position: Tensor  # [R, D]
    score: Score  # [R]


class DynamicGraph(NamedTuple):
    """The edges of the dynamic topology. −1 stands for no edge."""

    links: Tensor  # [R, N, slots]: the other ends of the edges that each particle owns
    added: Tensor  # [R, N]: the other end of the edge that each particle added in this iteration
    dropped: Tensor  # [R, N]: the same, for the edge that each particle removed


class AdaptiveBounds(NamedTuple):
    """Describes how the box [low, high] of each run follows the run's best point."""

    lower_limit: Tensor  # [R, D]: the box stays between the two limits
    upper_limit: Tensor
    origin: Tensor  # [R, D]: the value nearest to 0 within the limits
    scale: Tensor  # [R, D]: the expected magnitude of each variable, or 0 if its range is fixed
    is_open: Tensor  # [R, D]: whether the variable has an infinite bound
    last_change_age: Tensor  # [R]: the age at which the box last changed


class VisitedHashes(NamedTuple):
    """The points that a run on a discrete domain has evaluated."""

    hashes: Tensor  # [R, V]: a ring buffer with the hashes of the latest points
    point_count: Tensor  # [R]: all points so far, including those that have left the buffer


class VisitedIndex(NamedTuple):
    """A hash table of `VisitedHashes`, and the current batch, for CPU kernels. A file stores neither."""

    newest_entries: Tensor  # [R, V]: of each bucket; see `cpu.deduplication`
    older_entries: Tensor  # [R, V]: for each slot of the ring buffer, the next entry in its bucket
    indexed_count: Tensor  # [R]: the `point_count` that the table covers
    points: Tensor  # [R, N, D]: the integers that the positions stand for
    hash_terms: Tensor  # [R, N, D]
    minimum: Tensor  # [R, D]
    maximum: Tensor
    batch_hashes: Tensor  # [R, N]
    last_moved_round: Tensor  # [R, N]
    has_unvisited_points: Tensor  # [R]


class Convergence(NamedTuple):
    """The independent searches of a run whose length is unknown. Fields are [R] unless noted."""

    # The current search.
    best: BestPoint
    reference_score: Score  # the score of `best` at its last improvement by more than the tolerance
    stall_count: Tensor  # the iterations since then
    start_age: Tensor
    horizon: Tensor  # the iterations that the controller and the moves plan for
    probe_age: Tensor  # the age of the latest iteration that probes around `best`, or −1

    # The finished searches.
    record: Score  # the best of their results
    record_age: Tensor  # the age at which the first search ended at `record`, or 0
    confirmation_count: Tensor  # the later searches that ended at `record`
    is_multimodal: Tensor  # whether agreement alone is insufficient, as after searches have disagreed
    cost_scale: Tensor  # the range of the costs of random points, up to 1
    is_noisy: Tensor  # whether the best point gave another value when it was evaluated again
    has_converged: Tensor

    # The engine writes these two.
    is_stopping_enabled: Tensor
    decision_interval: Tensor


class SampleStatistics(NamedTuple):
    """The statistics [R, candidates] of the values drawn in the current phase of a noisy run."""

    valid_count: Tensor
    mean: Tensor
    squared_deviations: Tensor  # the sum of the squared deviations from `mean`
    violation_sum: Tensor
    failure_count: Tensor  # the values that were NaN or infinitely bad, which the other fields exclude


class Reevaluation(NamedTuple):
    """The state of a noisy run's repeated evaluations. Fields are [R] unless noted."""

    phase: Tensor
    last_phase: Tensor  # the phase of the previous iteration
    remaining_iterations: Tensor  # in this phase, including the current iteration
    incumbent: Tensor  # [R, D]: the winner of the last comparison
    center: Tensor  # [R, D]
    is_move_center: Tensor  # whether `center` is from `Move.centre`, and not a mean of personal bests
    has_shaped_costs: Tensor  # whether the search sees other costs than a comparison does
    samples: SampleStatistics
    noise_std: Tensor  # the standard deviation of one value
    standard_error: Tensor  # of the cost of `State.found`
    failure_fraction: Tensor  # among the samples at `State.found`
    saved_position: Tensor  # [R, N, D]: the search's `position` while the search is paused
    saved_cost: Tensor  # [R, N]
    saved_violation: Tensor  # [R, N]


@dataclass(eq=False)
class Derivatives(Record):
    """The true derivatives at the points that were last evaluated, for a move that reads them."""

    gradient: (
        Tensor  # [R, N, D]: of the minimised cost; a move that reads constraints gets only the first row
    )
    jacobian: Tensor | None  # [R, C, D]: of the constraints at the first point; None with discrete variables
    evaluation_count: Tensor  # [R], int64: the gradients so far


class StepCounters(NamedTuple):
    """The simulated steps [R] of a policy search on new episodes."""

    step_count: Tensor  # int64
    steps_per_iteration: Tensor  # float64: a moving average
    survival_bonus: Tensor  # float64: the reward per step that the search cancels


@dataclass(eq=False)
class EpisodeBuffers(Record):
    """Passes an iteration's episodes to the evaluator, and their results back. A file does not store them."""

    time_limit: Tensor  # [R]: the task's steps per episode
    max_steps: Tensor | None  # [R], int64: the budget, if there is one
    ids: Tensor  # [R, N, episodes]: each ID determines an initial state and the noise
    horizon: Tensor  # [R]: the steps after which the episodes are cut
    returns: Tensor  # [R, N]: the mean over each point's episodes
    step_counts: Tensor  # [R, N], int64: the sum over each point's episodes
    observation_sums: Tensor | None  # [R, 3, observations], if the search normalizes the observations


class MoveState(NamedTuple):
    """The tensors of one move."""

    parameters: Tensor  # [R, the number of fields in `Move.Parameters`]
    state: Any  # the record that `Move.start` returns, with the axis R in front of each tensor


@dataclass(eq=False)
class IterationLog(Record):
    """A row for each iteration. A step sees only the current row."""

    curve: Tensor  # [T, R]: the best feasible cost so far; [T, R, K] with several objectives
    topology: Tensor  # [T, R]
    leaders: Tensor | None  # [T, R, N]
    step_count: Tensor | None = None  # [T, R], in a policy search on new episodes


@dataclass(eq=False)
class State(Record):
    """The complete state of a batch of runs. The fields that `Run` also has use the same names."""

    position: Tensor  # [R, N, D]
    best_position: Tensor  # [R, N, D]: the personal bests
    low: Tensor  # [D], or [R, D] where the runs' boxes differ
    high: Tensor

    # For each particle: [R, N].
    cost: Tensor  # as the objective returned it
    violation: Tensor
    best_cost: Tensor  # negated when maximising; inf until the particle has had a finite cost
    best_violation: Tensor
    stall: Tensor  # the iterations since the personal best improved
    failure_count: Tensor  # as `stall`, but also reset when the particle adds a dynamic edge
    improvement_count: Tensor  # the improvements of the personal best so far
    leader: Tensor  # the index of the best particle in the neighbourhood
    fresh: Tensor  # whether the particle's current position is a new random one

    # For each run: [R].
    run_number: Tensor
    age: Tensor  # the completed iterations
    key: Tensor  # [R, 2]: the random key of this iteration
    active: Tensor  # 0 once the run has stopped
    champion: Tensor  # the index of the best particle
    found: BestPoint
    reference_score: Score  # the best score at the last improvement by more than the tolerance
    idle: Tensor  # the iterations since `reference_score` changed
    last_move: Tensor  # the index of the previous iteration's move, or −1 after a start
    started_moves: Tensor  # a bit for each move whose state is initialized

    # A controller writes these four, and the moves' parameters.
    topology: Tensor  # [R]: an index into the controller's topologies
    move: Tensor  # [R]: an index into `moves`
    restart: Tensor  # [R]: 1 gives every particle a new random position in the next iteration
    memory: Tensor  # [R, Controller.memory], float64: the controller's own state

    moves: tuple[MoveState, ...]  # the swarm's move, and then the controller's moves
    graph: DynamicGraph | None
    constants: RunConstants
    log: IterationLog | None
    adaptive_bounds: AdaptiveBounds | None = None
    visited: VisitedHashes | None = None
    visited_index: VisitedIndex | None = None
    reevaluation: Reevaluation | None = None
    convergence: Convergence | None = None
    constraint_values: Tensor | None = None  # [R, N, C], if a move reads them
    derivatives: Derivatives | None = None
    remaining_rounds: Tensor | None = None  # [R]: of the step that is being repeated
    # For a policy search on new episodes.
    step_counters: StepCounters | None = None
    episodes: EpisodeBuffers | None = None
    observation_statistics: ObservationStatistics | None = None
    is_annealing: bool = False  # `Settings.anneals`
    # With K > 1 objectives. `cost` is then the distance by which a point lies behind the archive's front.
    objective_values: Tensor | None = None  # [R, N, K], as the objective returned them
    archive: Archive | None = None

    @property
    def coefficients(self) -> Tensor:
        """The parameters of the swarm's move."""
        return self.moves[0].parameters

    @coefficients.setter
    def coefficients(self, parameters: Tensor) -> None:  # `state.coefficients *= 2` calls the setter
        self.moves = (self.moves[0]._replace(parameters=parameters), *self.moves[1:])

    @property
    def raw_values(self) -> Tensor:
        """What the objective returned at the points that were last evaluated."""
        return self.cost if self.objective_values is None else self.objective_values

    @property
    def score(self) -> Score:
        """The scores of the points that were last evaluated."""
        return Score.from_raw_values(self.violation, self.constants.sign * self.cost)

    @property
    def best_score(self) -> Score:
        """The scores of the personal bests."""
        return Score(self.best_violation, self.best_cost)

    def get_flags(self) -> tuple[bool, ...]:
        return (self.is_annealing,)

    def merge_champion(self, best: BestPoint) -> BestPoint:
        """Returns the champion's personal best if that is new and no worse than `best`, and else `best`."""
        score = self.best_score.select(self.champion)
        is_new_best = (self.stall[self.champion] == 0) & ~best.score.is_better_than(score)
        position = self.best_position[self.champion].where(is_new_best, best.position)
        return BestPoint(position, score.where(is_new_best, best.score))

    def get_search_view(self) -> State:
        """Returns the state as if the current independent search were the whole run, to be read only."""
        convergence = self.convergence
        if convergence is None:
            return self
        bounds = self.adaptive_bounds
        if bounds is not None:
            bounds = bounds._replace(last_change_age=bounds.last_change_age - convergence.start_age)
        return replace(
            self,
            found=convergence.best,
            reference_score=convergence.reference_score,
            idle=convergence.stall_count,
            age=self.age - convergence.start_age,
            constants=replace(self.constants, iterations=convergence.horizon),
            adaptive_bounds=bounds,
        )

    def get_search_guard(self) -> Tensor | None:
        """The `when` of a step that a noisy run skips while it re-evaluates points. None means always."""
        if self.reevaluation is None:
            return None
        return self.reevaluation.phase == SEARCHING

    def restrict_to_search(self, condition: Tensor) -> Tensor:
        """Returns `condition`, but false while a noisy run re-evaluates points."""
        is_searching = self.get_search_guard()
        if is_searching is None:
            return condition
        return condition & is_searching

    def bind_tensors(self, move_axes: Mapping[str, str] | None = None) -> dict[str, TensorBinding]:
        """Describes which part of each tensor a run sees. `move_axes` names the axes of the moves' states."""
        axes = _FIELD_AXES | dict(move_axes or {})
        table_indices = {
            "constants.schedule": self.age,
            "constants.topology_kind": self.topology,
            "constants.neighbor_indices": self.topology,
            "log.curve": self.age,
            "log.topology": self.age,
            "log.leaders": self.age,
            "log.step_count": self.age,
        }
        return {
            name: TensorBinding(
                tensor, _has_run_axis(name, tensor), table_indices.get(name), axes.get(name, "")
            )
            for name, tensor in records.get_leaves(self).items()
        }


def _has_run_axis(field_name: str, tensor: Tensor) -> bool:
    if field_name in ("low", "high"):
        return tensor.ndim > 1
    if field_name == "constants.iterations":
        return tensor.ndim > 0
    return not field_name.startswith("constants.")
