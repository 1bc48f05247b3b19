"""The interface between the engine and an evaluator: the request and the result of each iteration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.runtime.steps import BoundKernel
from torchswarm.swarm.derivatives import DerivativeRequest, DerivativeValues
from torchswarm.swarm.state import State


class EpisodePlan(NamedTuple):
    """The episodes of one iteration of a policy search."""

    episode_ids: Tensor  # [R * N, episodes]: they determine each episode's start state and noise
    horizons: Tensor  # [R], on the CPU: the steps after which a run's episodes are cut; 0 if it has stopped


class EpisodeStatistics(NamedTuple):
    """The totals of the episodes that one iteration played."""

    step_counts: Tensor  # [R, N]: summed over each point's episodes
    observation_sums: Tensor  # [R, 3, observations]: of 1, x and x²


class EvaluationRequest(NamedTuple):
    """Describes positions [R * points_per_run, D], which hold each run's rows in turn."""

    points_per_run: int
    is_active: Tensor | None = None  # [R]; None if no run can have stopped
    episodes: EpisodePlan | None = None
    is_known: Tensor | None = None  # [R * points_per_run]: the points at which not to call the objective
    derivatives: DerivativeRequest | None = None


class Evaluation(NamedTuple):
    """The values at n points. Those of stopped runs are ignored."""

    costs: Tensor  # [n], as the objective returned them, or [n, K] with several objectives
    inequalities: Tensor | None = None  # [n, k]: satisfied where ≤ 0
    equalities: Tensor | None = None  # [n, k]: satisfied where near 0
    is_excluded: Tensor | None = None  # [n]: the points whose cost `keep_feasible` forbade evaluating
    episodes: EpisodeStatistics | None = None
    derivatives: DerivativeValues | None = None


class BoundEvaluation(NamedTuple):
    """Launches that read the state's positions and write its costs, or fill its episode buffers."""

    stages: Sequence[LoopProgram | BoundKernel]
    tensors: Mapping[str, Tensor] | None = None  # [R, ...], which the programs access beside the state


class CompiledEvaluation(Protocol):
    """An evaluation that runs between the engine's compiled steps, in place of `Evaluator.evaluate`."""

    def is_equivalent(self, other: object) -> bool:
        """Whether the result of `other.bind` can be used in place of this object's."""

    def bind(self, state: State, backend: str) -> BoundEvaluation: ...


class ProgramEvaluation(NamedTuple):
    """A `CompiledEvaluation` by one program, which runs inside the swarm's kernel."""

    program: LoopProgram
    inputs: Mapping[str, Tensor] | None = None

    def is_equivalent(self, other: object) -> bool:
        if not isinstance(other, ProgramEvaluation) or other.inputs is not self.inputs:
            return False
        return other.program is self.program or other.program.is_equivalent(self.program)

    def bind(self, state: State, backend: str) -> BoundEvaluation:
        return BoundEvaluation([self.program], self.inputs)


class Evaluator(Protocol):
    """Evaluates an engine's positions."""

    @property
    def episode_length(self) -> int:
        """The time limit of an episode, in a policy search."""

    def get_compiled_evaluation(self, backend: str) -> CompiledEvaluation | None:
        """Returns None if the engine must call `evaluate`."""

    def evaluate(self, positions: Tensor, request: EvaluationRequest) -> Evaluation:
        """Returns the values at `positions`, which `request` describes."""


def compute_violation(
    inequalities: Tensor | None, equalities: Tensor | None, equality_tolerance: float
) -> Tensor | float:
    """Returns the constraints' excess summed over the last axis, or the number 0 without constraints."""
    violation: Tensor | float = 0.0
    if inequalities is not None:
        violation = inequalities.clamp(min=0).sum(-1)
    if equalities is not None:
        violation = violation + (equalities.abs() - equality_tolerance).clamp(min=0).sum(-1)
    return violation
