"""Decodes a swarm's positions, and evaluates a problem's constraints and objective there."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torchswarm import memory
from torchswarm.problem.batch import PointBatch
from torchswarm.problem.constraints import ConstraintValues
from torchswarm.problem.decoding_program import DecodingProgram
from torchswarm.problem.derivative_evaluator import DerivativeEvaluator
from torchswarm.problem.equality_projection import EqualityProjection
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.problem.host_evaluation import bind_objective
from torchswarm.problem.policy_evaluation import RolloutCompiler, play_episodes, require_episode_player
from torchswarm.problem.problem import Problem
from torchswarm.space.space import Space
from torchswarm.swarm.evaluation import (
    CompiledEvaluation,
    Evaluation,
    EvaluationRequest,
    ProgramEvaluation,
)
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import State

_NO_CONSTRAINTS = ConstraintValues()


class ProblemEvaluator:
    """The `Evaluator` of a `Problem`, for a swarm with this `space` and these `settings`.

    With `decodes=False`, the problem's functions get the rows as they are, so those must be points.
    """

    def __init__(self, problem: Problem, space: Space, settings: Settings, decodes: bool = True) -> None:
        assert problem.objective is not None
        self.objective = problem.objective
        self.traces = self.objective.traces
        self._constraints = problem.constraints
        self._pointwise_functions = list(problem.get_pointwise_functions().values())
        self._space = space
        self._settings = settings
        self._dtype = settings.dtype
        self._data = problem.data and problem.data.to(settings.dtype, space.device)
        self._hard_bounds = None if problem.hard_bounds is None else problem.hard_bounds.to(space.low)
        self._player = require_episode_player(problem) if settings.episodes_per_point else None
        self._decodes = decodes and not space.is_identity

        self._derivatives = None if problem.gradient is None else DerivativeEvaluator(problem, space)
        self._projection = None
        equalities = self._constraints and self._constraints.select_equalities()
        needs_projection = settings.noisy or settings.objective_count > 1  # no move then follows an equality
        if equalities and needs_projection and self._player is None and decodes:
            self._projection = EqualityProjection(equalities, space, settings, self._data)

        # Constraints, projections and the order of choices are applied between kernels.
        has_choices = decodes and problem.domain.is_choice.any()
        is_restricted = self._constraints is not None or self._hard_bounds is not None
        is_restricted = is_restricted or self._derivatives is not None
        self._can_fuse = not is_restricted and space.linear is None and not has_choices
        has_names = decodes and problem.domain.structured_variables is not None
        self._takes_positions = not self._decodes and not has_names and self._data is None
        self._decoding_program = None
        if self._can_fuse and decodes and not self._takes_positions:
            self._decoding_program = DecodingProgram.from_objective(
                self.objective, space, self._data, settings
            )
        # Whether the objective's values at all points are the whole evaluation. That case has a short path.
        extras = self._constraints, self._data, self._player, self._derivatives
        self._is_unconditional = all(extra is None for extra in extras) and not self._pointwise_functions
        self._rollout_compiler = None
        if self._can_fuse:
            self._rollout_compiler = RolloutCompiler.from_objective(
                self.objective, space, settings, self._takes_positions
            )

    @property
    def episode_length(self) -> int:
        assert self._player is not None
        return self._player.episode_length

    def get_compiled_evaluation(self, backend: str) -> CompiledEvaluation | None:
        if self._rollout_compiler is not None:
            return self._rollout_compiler.get_compiled_evaluation(backend)
        if self._decoding_program is not None:
            program = self._decoding_program.get_program(backend)
            return None if program is None else ProgramEvaluation(program, self._decoding_program.inputs)
        if self._can_fuse and self._takes_positions:
            program = self.objective.get_program(self._space.dim, self._dtype, backend)
            return None if program is None else ProgramEvaluation(program)
        return None

    def bind_host_evaluation(self, state: State) -> Callable[[], None] | None:
        """Returns the `write_costs` of `run_host_loop`, or None if an iteration needs all of `evaluate`."""
        adapter = self.objective
        if type(self) is not ProblemEvaluator or type(adapter) is not FunctionAdapter:
            return None
        extras = self._constraints, self._data, self._hard_bounds, self._space.linear, self._derivatives
        if not adapter.is_resolved or any(extra is not None for extra in extras):
            return None
        may_be_compiled = self.traces is not None and self._can_fuse
        may_have_stopped_runs = self._settings.runs > 1 and self._settings.stopping.stops_runs_separately
        if may_be_compiled or (adapter.is_rowwise and may_have_stopped_runs):
            return None
        costs = state.raw_values.flatten(0, 1)
        if not self._decodes:
            return bind_objective(adapter, state.position.flatten(0, 1), costs, None)
        decoder = self._space.get_compiled_decoder(state.position)
        if decoder is None:
            return None
        return bind_objective(adapter, decoder.points, costs, decoder.update_points)

    def evaluate(self, positions: Tensor, request: EvaluationRequest) -> Evaluation:
        if self._hard_bounds is not None:
            positions.clamp_(*self._hard_bounds)
        self._project_onto_equalities(positions, request)
        points = positions
        if self._decodes:
            points = self._space.to_points(positions)
        elif self.objective.may_modify_points:
            points = memory.copy_tensor(positions)
        if self._is_unconditional and request.is_active is None and request.is_known is None:
            return Evaluation(self.objective.evaluate(points))
        batch = PointBatch(points, self._data)
        constraints = _NO_CONSTRAINTS
        if self._constraints is not None:
            constraints = self._constraints.evaluate(batch, request.is_active)
        if request.episodes is not None:
            assert self._player is not None
            returns, statistics = play_episodes(self._player, batch.points, request.episodes)
            for function in self._pointwise_functions:
                function.clear_finished_values()
            return Evaluation(returns, *constraints, episodes=statistics)

        costs = None
        derivatives = None
        if request.derivatives is not None:
            assert self._derivatives is not None
            costs, derivatives = self._derivatives.evaluate(
                batch, request.derivatives, request.is_active, constraints.is_excluded
            )
        if costs is None:
            selection = self._select_points(batch, request, constraints.is_excluded)
            if selection.points.shape[0]:
                costs = self.objective.evaluate(selection.points, selection.data)
            else:
                costs = batch.points.new_empty(0, *self._settings.value_shape)
            costs = selection.scatter(costs)
        for function in self._pointwise_functions:
            function.clear_finished_values()
        return Evaluation(costs, *constraints, derivatives=derivatives)

    def _project_onto_equalities(self, positions: Tensor, request: EvaluationRequest) -> None:
        if self._projection is not None:
            self._projection.project(positions, request.is_known)

    def _select_points(
        self, batch: PointBatch, request: EvaluationRequest, is_skipped: Tensor | None
    ) -> PointBatch:
        """Returns the points that the objective must evaluate."""
        if request.is_known is not None:
            is_skipped = request.is_known if is_skipped is None else is_skipped | request.is_known
        skips_rows = self.objective.is_rowwise or is_skipped is not None
        return batch.select(request.is_active if skips_rows else None, is_skipped)

    def evaluate_constraints(self, points: Tensor) -> ConstraintValues:
        """At `points` [runs * n, D], which are already decoded."""
        if self._constraints is None:
            return _NO_CONSTRAINTS
        return self._constraints.evaluate(PointBatch(points, self._data))

    def verify(self, positions: Tensor, box_width: Tensor) -> None:
        """Compares the compiled objective with eager torch at `positions` [runs, n, D]."""
        if self._decoding_program is not None:
            self._decoding_program.verify(positions, box_width)
        points = self._space.to_points(positions.contiguous(), best=True) if self._decodes else positions
        if self._player is not None:
            self._player.verify_episodes(points)
        else:
            self.objective.verify(points, 1.0 if self._decodes else box_width)
