"""The engine, which advances a `State` through the steps of each iteration and calls the controller."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import get_backend
from torchswarm.compiler.runtime.steps import RunBatch, StepSequence, chain_sequences
from torchswarm.space.space import Space
from torchswarm.swarm import allocation, snapshots
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.decision_validation import validate_decision
from torchswarm.swarm.derivatives import apply_derivatives, plan_derivatives
from torchswarm.swarm.evaluation import (
    CompiledEvaluation,
    EpisodePlan,
    Evaluation,
    EvaluationRequest,
    Evaluator,
    compute_violation,
)
from torchswarm.swarm.host_loop import IterationChains, chain_iteration
from torchswarm.swarm.interrupts import defer_interrupts
from torchswarm.swarm.known_points import KnownPoints
from torchswarm.swarm.move import Move
from torchswarm.swarm.moves import surrogate
from torchswarm.swarm.moves.substitution import substitute_move
from torchswarm.swarm.moves.velocity import Velocity
from torchswarm.swarm.settings import ConstraintCounts, Settings
from torchswarm.swarm.snapshots import Snapshot
from torchswarm.swarm.state import State
from torchswarm.swarm.steps import convergence, deduplication
from torchswarm.swarm.steps.assembly import assemble_steps
from torchswarm.swarm.steps.episodes import get_buffers, get_episode_steps
from torchswarm.swarm.steps.move_steps import MAX_MOVES, get_move_steps
from torchswarm.validation import MAX_INT32, validate_integer

_UNLIMITED_ITERATIONS = 2**30


class _FusedIteration(NamedTuple):
    """The steps of a whole iteration, with a compiled evaluation between the proposal and the update."""

    evaluation: CompiledEvaluation
    sequence: StepSequence


class Engine:
    """Runs a batch of swarms.

    A caller either alternates `propose_positions` and `update_state`, or calls `run_iterations`.

    Args:
        settings, space, controller: The configuration of the search.
        schedule: [T, 3]: the factors of inertia, cognitive and social in each iteration.
        initial_positions: [n, D] or [R, n, D]: the positions of the first n particles in the first iteration.
        move: The swarm's move. The default is the particle swarm's velocity update.

    Attributes:
        iteration: The number of completed iterations.
        decision_interval: The iterations between the controller's decisions, or None if it makes none.
        has_pending_positions: Whether positions have been proposed, and their costs are yet to be applied.
        flat_positions: A view [R * N, D] of the state's positions.
        moves: The swarm's move and then the controller's moves, each sized for this swarm.
        known_points: The points whose values `y0` gives, with the best first.
        constraint_counts: All zero until the first evaluation has shown the constraints.
    """

    def __init__(
        self,
        settings: Settings,
        space: Space,
        controller: Controller,
        schedule: Tensor | None = None,
        initial_positions: Tensor | None = None,
        move: Move | None = None,
    ) -> None:
        if not controller.topologies:
            raise ValueError(f"{type(controller).__name__} must offer at least one topology")
        self.controller = controller
        if move is None:
            move = Velocity(controller.extended, controller.built_in, **settings.coefficients._asdict())
        self._swarm_move = move
        self._has_mirrored_moves = move.mirrored and all(other.mirrored for other in controller.moves)
        self.reset_counters(settings, initial_positions, space)
        validate_integer("the number of kinds of move", 1 + len(controller.moves), maximum=MAX_MOVES)
        self.state = allocation.create_state(settings, space, controller, schedule, initial_positions)
        self.backend = get_backend(space.device)
        self.dim = space.dim
        # The index of the iteration in which the budget covers only some of the particles, or else −1.
        self._partial_iteration = settings.iterations - 1 if settings.unevaluated_points else -1
        self._set_decision_interval(settings)
        self._configure_moves(ConstraintCounts())

    def reset_counters(self, settings: Settings, initial_positions: Tensor | None, space: Space) -> None:
        """Sets all attributes except the state's tensors to their values before the first iteration."""
        self.settings = settings
        self.initial_positions = initial_positions
        self.known_points: KnownPoints | None = None
        self.space = space
        self.iteration = 0
        self.has_pending_positions = False
        self._episode_length = 0  # the value of `state.episodes.time_limit`
        # The hooks are the controller's decisions and the moves' refreshes, which run between iterations.
        self._last_hook_iteration = 0
        self._next_hook_iteration = 0
        self._next_interval_change = 0  # an iteration, with `Settings.first_horizon`
        # The residuals of the linear equalities at the pending positions, before their projection.
        self._linear_residuals: Tensor | None = None

    @property
    def evaluation_count(self) -> int:
        """The number of each run's positions to evaluate in this iteration."""
        if self.iteration == self._partial_iteration:
            return self.settings.particles - self.settings.unevaluated_points
        return self.settings.particles

    def set_known_points(self, known_points: KnownPoints) -> None:
        """Before the first iteration: makes the best of `known_points` the initial positions."""
        self.known_points = known_points.sort_by_score(self.state.constants.sign)
        self.initial_positions = self.known_points.positions[:, : self.settings.particles]

    @disable_autocast
    def propose_positions(self) -> Tensor:
        """Returns the state's own tensor of positions [R, N, D], which is the same until `update_state`."""
        if not self.has_pending_positions:
            if self.iteration >= self._next_hook_iteration:
                # `_prepare_iterations` reserves a row of the log for every iteration that it counts.
                max_count = _UNLIMITED_ITERATIONS if self.state.log is None else 1
                self._next_hook_iteration = self.iteration + self._prepare_iterations(max_count)
            self._run_steps(self._proposal_sequence, 1, ends_iteration=False)
        positions = self.state.position
        if self._linear_residuals is None:  # otherwise an earlier call has projected the positions
            if self.initial_positions is not None and self.iteration == 0:
                positions[:, : self.initial_positions.shape[-2]] = self.initial_positions
            if self.space.linear is not None:
                projected, residuals = self.space.project(positions, self.state.low, self.state.high)
                if self.state.derivatives is not None:  # the derivatives belong to the projected positions
                    _, residuals = self.space.project(projected, self.state.low, self.state.high)
                with defer_interrupts():
                    positions.copy_(projected)
                    self._linear_residuals = residuals
        return positions

    def update_state(self, evaluation: Evaluation) -> None:
        """Ends the iteration. `evaluation` has `evaluation_count` rows for each run in turn."""
        costs, inequalities, equalities, is_excluded, episodes, derivatives = evaluation
        if is_excluded is not None:
            # Points that were not evaluated get the worst finite cost, so that their violation ranks them.
            sign = self.state.constants.sign
            if self.state.archive is not None:
                sign = self.state.archive.signs[0]
                is_excluded = is_excluded[:, None]
            worst_cost = sign * torch.finfo(self.settings.dtype).max
            costs = worst_cost.where(is_excluded, costs.to(worst_cost))
        if inequalities is not None or equalities is not None or self._linear_residuals is not None:
            self._apply_constraints(inequalities, equalities)
        if derivatives is not None:
            apply_derivatives(self.state, derivatives)
        if episodes is None:
            self._apply_costs(costs)
            return
        buffers = get_buffers(self.state)
        buffers.returns.view(-1).copy_(costs)
        buffers.step_counts.copy_(episodes.step_counts)
        if buffers.observation_sums is not None:
            buffers.observation_sums.copy_(episodes.observation_sums)
        self._run_steps(self._update_sequence, 1, ends_iteration=True)

    def run_iterations(self, evaluator: Evaluator, iterations: int) -> None:
        """Runs whole iterations in kernels if the evaluator is compiled, and otherwise calls it between them.

        `evaluator.evaluate` is called directly from here, to keep the objective's traceback short.
        """
        end = self.iteration + iterations
        compiled = evaluator.get_compiled_evaluation(self.backend)
        if self.state.episodes is not None and evaluator.episode_length != self._episode_length:
            self.state.episodes.time_limit.fill_(evaluator.episode_length)
            self._episode_length = evaluator.episode_length
        while self.iteration < end:
            # The number of iterations from now on that evaluate all particles.
            if self.iteration <= self._partial_iteration:
                full_iterations = min(end, self._partial_iteration) - self.iteration
            else:
                full_iterations = end - self.iteration

            needs_x0 = self.iteration == 0 and self.initial_positions is not None
            if compiled is not None and full_iterations and not self.has_pending_positions and not needs_x0:
                count = self._prepare_iterations(full_iterations)
                self._run_steps(self._get_fused_sequence(compiled), count, ends_iteration=True)
                continue

            self.propose_positions()
            positions = self.flat_positions
            request = self._request
            if request.is_active is not None and not request.is_active.any():
                self._run_steps(self._update_sequence, 1, ends_iteration=True)  # only counts the iteration
                continue
            if not full_iterations:
                positions = self.state.position[:, : self.evaluation_count].flatten(0, 1)
                request = request._replace(points_per_run=self.evaluation_count)
            if self.state.episodes is not None:
                request = request._replace(episodes=self._plan_episodes())
            if self.state.derivatives is not None:
                request = request._replace(derivatives=plan_derivatives(self.state, self.moves))
            if self.known_points is None:
                self.update_state(evaluator.evaluate(positions, request))
                continue
            is_known, known_costs = self._look_up_known_costs(self.known_points)
            evaluation = evaluator.evaluate(positions, request._replace(is_known=is_known))
            costs = known_costs.where(is_known, evaluation.costs.to(known_costs))
            self.update_state(evaluation._replace(costs=costs))

    def get_chained_end(self) -> int:
        """Returns the iteration up to which `run_host_loop` may run, which is 0 if that can't run now."""
        if not self.iteration or self.known_points is not None or self._refresh_periods:
            return 0
        end = _UNLIMITED_ITERATIONS if self.state.log is None else len(self.state.log.curve)
        end = min(end, self._scale_decision_interval())
        if self.iteration <= self._partial_iteration:
            return min(end, self._partial_iteration)
        return end

    @functools.cached_property
    def iteration_chains(self) -> IterationChains | None:
        """After the first iteration: the calls for `run_host_loop`, or None if they can't be native."""
        if self._decision_steps is None:
            return None
        return chain_iteration(self._update_sequence, self._decision_steps, self._proposal_sequence)

    @functools.cached_property
    def _decision_steps(self) -> Sequence[StepSequence] | None:
        if self.backend != "llvm":
            return None
        if self.decision_interval is None:
            return ()
        return self.controller.build_decision_steps(self.state, self.settings)

    @functools.cached_property
    def _decision_chain(self) -> Callable[[], None] | None:
        return chain_sequences(self._decision_steps) if self._decision_steps else None

    @property
    def noise_test_end(self) -> int | None:
        """The number of completed iterations at which `is_objective_random` is known, if it is tested."""
        if self.settings.detects_noise and self.settings.first_horizon:
            return self.settings.first_horizon + 1
        return None

    def is_objective_random(self) -> bool:
        """Whether the iteration that has just ended gave a new value for the best point of any run."""
        if self.iteration != self.noise_test_end or self.has_pending_positions:
            return False
        return bool(convergence.get_convergence(self.state).is_noisy.any())

    @contextlib.contextmanager
    def suspend_convergence_stop(self) -> Iterator[None]:
        is_stopping_enabled = convergence.get_convergence(self.state).is_stopping_enabled
        try:
            is_stopping_enabled.fill_(False)
            yield
        finally:
            is_stopping_enabled.fill_(True)

    def continue_with_noise(self, previous: Engine) -> None:
        """Takes over from an engine that has just found noise. This engine must be new, and noisy."""
        self._configure_moves(previous.constraint_counts)
        self.state = snapshots.transfer_to_noisy_state(previous.state, self.state)
        self.iteration = previous.iteration
        self.known_points = previous.known_points
        self._bind_steps()

    def has_evidence_of_constraints(self) -> bool:
        """Returns whether the state proves that there were constraints. No state proves the opposite."""
        state = self.state
        has_infeasible_best = (state.best_violation > 0) & state.best_violation.isfinite()
        is_infeasible = (state.violation != 0) | has_infeasible_best
        # Only a constraint keeps a point with a lower cost from becoming the personal best.
        has_lower_cost = state.cost * state.constants.sign < state.best_cost
        was_rejected = torch.logical_and(has_lower_cost, state.active[:, None])
        return self.iteration > 0 and bool((is_infeasible | was_rejected).any())

    def create_snapshot(self) -> Snapshot:
        """Returns tensors, which are not copied, and plain values for `restore_snapshot`."""
        return {
            "state": snapshots.get_stored_tensors(self.state),
            "start": self.initial_positions,
            "moves": snapshots.get_move_names(self.moves),
            "iteration": self.iteration,
            "moved": self.has_pending_positions,
            "prepared": self._last_hook_iteration,
            "constraints": tuple(self.constraint_counts),
            "residual": self._linear_residuals,
            "known_points": self.known_points and self.known_points._asdict(),
        }

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Continues exactly from the snapshot of an engine with the same arguments, on any device."""
        constraint_counts = ConstraintCounts(*snapshot["constraints"])
        if constraint_counts != self.constraint_counts:
            self._configure_moves(constraint_counts)
        state = snapshots.restore_state(snapshot, self.state, self.moves)
        self.initial_positions = snapshots.restore_initial_positions(snapshot, self.state)
        self.known_points = snapshots.restore_known_points(snapshot, self.state, self.settings.known_points)
        self.state = state
        self.iteration = snapshot["iteration"]
        self.has_pending_positions = snapshot["moved"]
        self._last_hook_iteration = snapshot["prepared"]
        residuals = snapshot["residual"]
        self._linear_residuals = None if residuals is None else residuals.to(state.low.device)
        self._bind_steps()

    @disable_autocast
    def _configure_moves(self, constraint_counts: ConstraintCounts) -> None:
        """Selects and allocates the moves, at construction and if the first evaluation has constraints."""
        settings = self.settings
        self.constraint_counts = constraint_counts
        moves = self._swarm_move, *self.controller.select_moves(settings, self.dim, constraint_counts)
        moves = tuple(substitute_move(move, settings, self.dim, constraint_counts) for move in moves)
        self.moves = tuple(move.sized(settings.particles, self.dim, settings.iterations) for move in moves)
        self.state = allocation.allocate_moves(self.state, settings, self.moves, constraint_counts)
        self._refresh_periods: dict[int, int] = {}  # by the index of the move
        for index, move in enumerate(self.moves):
            period = move.period(settings.particles, self.dim)
            if period is not None:
                self._refresh_periods[index] = validate_integer("a move's period", period)
        self._bind_steps()

    def _bind_steps(self) -> None:
        """Rebuilds everything that refers to the state's tensors, after any tensor was replaced."""
        settings = self.settings
        state = self.state
        normalizer = self.space.normalizer
        if normalizer is not None:
            assert state.observation_statistics is not None
            normalizer.statistics = state.observation_statistics
        episode_steps = None
        if state.episodes is not None:
            episode_steps = get_episode_steps(self._has_mirrored_moves, normalizer and normalizer.layers)
        topologies = self.controller.topologies
        self._steps = assemble_steps(state, self.moves, topologies, settings.walls, episode_steps)
        bindings = state.bind_tensors(self._steps.move_axes)
        self._batch = RunBatch(state, bindings, state.active, settings.particles, self.backend)
        self._proposal_sequence = StepSequence(self._batch, self._steps.proposal)
        self._planning_sequence = StepSequence(self._batch, self._steps.planning)
        self._update_sequence = StepSequence(self._batch, self._steps.update)
        self._fused_iteration: _FusedIteration | None = None
        for cached_name in ("iteration_chains", "_decision_steps", "_decision_chain"):
            vars(self).pop(cached_name, None)
        self._next_hook_iteration = 0
        self.flat_positions = state.position.flatten(0, 1)
        self._flat_costs = state.raw_values.flatten(0, 1)
        may_have_stopped_runs = settings.runs > 1 and settings.stopping.stops_runs_separately
        self._request = EvaluationRequest(settings.particles, state.active if may_have_stopped_runs else None)

    def _get_fused_sequence(self, evaluation: CompiledEvaluation) -> StepSequence:
        """Returns the steps of a whole iteration, cached for an equivalent `evaluation`."""
        cached = self._fused_iteration
        if cached is not None and evaluation.is_equivalent(cached.evaluation):
            return cached.sequence
        stages, tensors = evaluation.bind(self.state, self.backend)
        steps = self._steps
        sequence = StepSequence(
            self._batch, [*steps.proposal, *steps.planning, *stages, *steps.update], tensors
        )
        self._fused_iteration = _FusedIteration(evaluation, sequence)
        return sequence

    def _look_up_known_costs(self, known_points: KnownPoints) -> tuple[Tensor, Tensor]:
        """Returns a mask of the pending positions whose costs are known, and those costs, both [R * n].

        A move may propose an initial position again. Only a noisy run evaluates such a point.
        """
        count = self.settings.known_particles
        positions = self.state.position[:, : self.evaluation_count]
        is_known, costs = known_points.select_first(count).look_up_costs(positions)
        if self.settings.noisy:
            is_known.fill_(False)
        if self.iteration == 0:  # the projection onto linear equalities may have changed the last bits
            is_known[:, :count] = True
            costs[:, :count] = known_points.costs[:, :count]
        return is_known.flatten(), costs.flatten()

    @disable_autocast
    def _apply_surplus_known_points(self, known_points: KnownPoints) -> None:
        """After the first iteration: passes on the known points that exceeded the number of particles."""
        state = self.state
        particle_count = self.settings.particles
        if state.visited is not None:
            deduplication.record_known_points(
                state, known_points.positions[:, particle_count:], particle_count
            )
        score = known_points.compute_score(state.constants.sign)
        for index, move in enumerate(self.moves):
            if isinstance(move, surrogate.Surrogate):
                self._batch.run_eagerly(get_move_steps(move, index, self.settings.walls).start_step)
                surrogate.set_training_points(state.moves[index].state, known_points.positions, score)
                state.started_moves.bitwise_or_(1 << index)

    def _plan_episodes(self) -> EpisodePlan:
        self._planning_sequence.get_runner()(1)
        buffers = get_buffers(self.state)
        return EpisodePlan(buffers.ids.flatten(0, 1), (buffers.horizon * self.state.active).cpu())

    def _run_steps(self, sequence: StepSequence, repetitions: int, *, ends_iteration: bool) -> None:
        """Runs `sequence`, and keeps the counters consistent with the state after Ctrl-C or an error."""
        if repetitions == 1 and (run_chain := sequence.get_chain()) is not None:
            self.has_pending_positions = not ends_iteration
            self.iteration += ends_iteration
            self._linear_residuals = None
            run_chain()
            return
        run_sequence = sequence.get_runner()
        had_pending_positions = self.has_pending_positions
        first_iteration = self.iteration
        next_iteration = first_iteration + repetitions if ends_iteration else first_iteration
        # An atomic sequence raises nothing, and Ctrl-C arrives only after it. Python handles signals at
        # function calls, so there must be no call between these assignments and `run_sequence`.
        if sequence.is_atomic:
            self.has_pending_positions = not ends_iteration
            self.iteration = next_iteration
            self._linear_residuals = None
            run_sequence(repetitions)
            return
        with defer_interrupts():
            self.has_pending_positions = not ends_iteration
            self.iteration = next_iteration
            self._linear_residuals = None
            try:
                run_sequence(repetitions)
            except Exception:  # from a move that runs eagerly
                self.has_pending_positions = had_pending_positions
                self.iteration = max(first_iteration, int(self.state.age.max()))
                raise

    def _apply_costs(self, costs: Tensor) -> None:
        if self.iteration == self._partial_iteration:
            costs = self._pad_to_particles(costs, math.nan).view_as(self._flat_costs)
        self._flat_costs.copy_(costs)
        self._run_steps(self._update_sequence, 1, ends_iteration=True)

    @disable_autocast
    def _apply_constraints(self, inequalities: Tensor | None, equalities: Tensor | None) -> None:
        """Writes the violations to the state, and the constraints' values if a move reads them."""
        if inequalities is not None:
            inequalities = self._pad_to_particles(inequalities)
        if equalities is not None:
            equalities = self._pad_to_particles(equalities)
        groups = inequalities, equalities, self._linear_residuals
        counts = ConstraintCounts(*(0 if group is None else group.shape[-1] for group in groups))
        if counts != self.constraint_counts:
            if self.iteration == 0:
                self._configure_moves(counts)
            else:
                self._require_same_constraint_types(counts)

        state = self.state
        violation = compute_violation(inequalities, equalities, self.settings.equality_tolerance)
        if self.space.linear is not None:
            violation = violation + self.space.compute_linear_violation(state.position)
        state.violation[:] = violation

        if state.constraint_values is None:
            return
        if counts == self.constraint_counts:
            columns = [group.to(state.constraint_values) for group in groups if group is not None]
            torch.cat(columns, -1, out=state.constraint_values)
        else:  # the number of constraints has changed, so the moves get only the total violation
            state.constraint_values.copy_(state.violation[..., None])

    def _require_same_constraint_types(self, counts: ConstraintCounts) -> None:
        expected_types = [count > 0 for count in self.constraint_counts]
        actual_types = [count > 0 for count in counts]
        if any(expected_types) and actual_types != expected_types:
            raise ValueError(
                f"constraints must be given always or never: this swarm began with {self.constraint_counts}"
            )

    def _pad_to_particles(self, values: Tensor, fill_value: float = 0.0) -> Tensor:
        """Reshapes `values` to [R, N, k], with `fill_value` for the particles that were not evaluated."""
        settings = self.settings
        values = values.to(self._flat_costs).reshape(settings.runs, self.evaluation_count, values[0].numel())
        if self.iteration != self._partial_iteration:
            return values
        return pad(values, (0, 0, 0, settings.unevaluated_points), value=fill_value)

    def _set_decision_interval(self, settings: Settings) -> None:
        interval = self.controller.interval(settings)
        if interval is not None:
            interval = validate_integer("the controller's interval", interval)
        self.decision_interval = interval

    def _scale_decision_interval(self) -> int:
        """Updates the interval if that is due, and returns the iteration at which it changes next.

        An independent search's horizon is about the run's age, so the interval follows each doubling of that.
        """
        first_horizon = self.settings.first_horizon
        if not first_horizon:
            return MAX_INT32 + 1
        if self.iteration >= self._next_interval_change:
            next_change = first_horizon << (self.iteration // first_horizon).bit_length()
            self._set_decision_interval(
                replace(self.settings, iterations=max(first_horizon, next_change // 2))
            )
            convergence.get_convergence(self.state).decision_interval.fill_(self.decision_interval or 1)
            self._next_interval_change = next_change
        return self._next_interval_change

    def _prepare_iterations(self, max_count: int) -> int:
        """Runs the hooks that are due, and makes room in the log.

        Returns the number of iterations, at most `max_count`, that can run before the next hook is due.
        """
        iteration = self.iteration
        count = min(max_count, self._scale_decision_interval() - iteration)
        if iteration <= 1 and self.known_points is not None:
            count = 1
            if iteration == 1 and self.settings.known_points > self.settings.particles:
                with defer_interrupts():
                    self._apply_surplus_known_points(self.known_points)
        is_decision_due = False
        if self.decision_interval is not None:
            # The first decision follows the first iteration.
            is_decision_due = (iteration - 1) % self.decision_interval == 0
            count = min(count, -iteration % self.decision_interval + 1)
        moves_to_refresh = []
        for index, period in self._refresh_periods.items():
            if iteration % period == 0 and self._is_refresh_due(index):
                moves_to_refresh.append(index)
            count = min(count, period - iteration % period)

        if (is_decision_due or moves_to_refresh) and self._last_hook_iteration != iteration:
            if not moves_to_refresh and (run_decision := self._decision_chain) is not None:
                self._last_hook_iteration = iteration
                run_decision()
            elif self.controller.memory or moves_to_refresh:
                with defer_interrupts():
                    self._run_hooks(is_decision_due, moves_to_refresh)
            else:  # a controller without memory can safely repeat an interrupted decision
                self._run_hooks(is_decision_due, moves_to_refresh)
        if self.state.log is not None and iteration + count > len(self.state.log.curve):
            self._extend_log(iteration + count)  # more than doubles the log, so that copies are rare
        return count

    def _is_refresh_due(self, move_index: int) -> bool:
        is_due = self.moves[move_index].is_refresh_due(self.state.moves[move_index].state)
        return is_due if isinstance(is_due, bool) else bool(is_due.any())

    @disable_autocast
    def _run_hooks(self, is_decision_due: bool, moves_to_refresh: Sequence[int]) -> None:
        if is_decision_due:
            if self.controller.built_in:
                self.controller.steer(self.state, self.settings, self.iteration)
            else:
                self._run_user_controller()
        for index in moves_to_refresh:
            self._batch.run_eagerly(self._steps.refresh[index])
        self._last_hook_iteration = self.iteration

    def _run_user_controller(self) -> None:
        try:
            with validate_decision(self.state, self.controller, self.moves, self.iteration):
                self.controller.steer(self.state, self.settings, self.iteration)
        except BaseException:
            # The rollback replaced the tensors. A new `State` invalidates the caches keyed by the old one.
            self.state = State(**vars(self.state))
            self._bind_steps()
            raise

    def _extend_log(self, extra_rows: int) -> None:
        def append_rows(series: Tensor) -> Tensor:
            return torch.cat([series, series.new_zeros(extra_rows, *series.shape[1:])])

        with torch.inference_mode(False):  # the log must stay writable after a user's inference block
            self.state.log = records.map_leaves(append_rows, self.state.log)
        self._bind_steps()
