"""Adapts a `Move` to steps of the engine. Each step acts only on the runs that are in that move."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend import sizes
from torchswarm.compiler.frontend.random_mode import CounterRandomMode
from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.compiler.runtime.steps import RepeatedSteps, Step
from torchswarm.swarm.move import Move, Rounds, Run, RunConstraints, clip_points
from torchswarm.swarm.state import State
from torchswarm.swarm.steps import reevaluation, repetition

MAX_MOVES = 31  # each move has a bit of the int32 `State.started_moves`

# Each method of a move has its own block of random streams. Changing these numbers changes seeded results.
_STREAMS_PER_BLOCK = 2**16
_START_BLOCK = 0
_ASK_BLOCK = 1
_TELL_BLOCK = 2
_REFRESH_BLOCK = 3
_CENTER_BLOCK = 4
_FIRST_LOOP_BLOCK = 5  # each loop has a block for `begin`, and the next block for `step`


class MoveSteps:
    """The steps that call the methods of one move.

    Args:
        move: The move. Its parameters are read from the state, and not from this object.
        index: The move's index in `State.moves`.
        walls: The name of the boundary rule.

    Attributes:
        proposal_steps: Call `start`, the loops, `reseeds` and `ask`.
        update_steps: Call `tell` and `restarts`, if the move overrides either.
        center_steps: Call `centre`, if the move overrides that method.
        start_step: Calls `start` in every run, for eager use between iterations.
        refresh_step: Calls `refresh`.
        state_axes: The axes of each field of a built-in move's state, as `get_state_template` found them.
    """

    def __init__(self, move: Move, index: int, walls: str) -> None:
        self._move = copy.copy(move)
        self._move_name = type(move).__name__
        self._index = index
        self._walls = walls
        self._is_built_in = move.built_in
        # The code and the data of a user's move may change, which invalidates the traces.
        self._user_object = None if self._is_built_in else self._move
        self._templates: dict[Hashable, Any] = {}
        self.state_axes: dict[str, str] = {}

        self.proposal_steps: list[Step | RepeatedSteps] = [
            self._create_step("start", self._start, self._needs_start)
        ]
        for loop_index, loop in enumerate(self._move.loops()):
            self.proposal_steps += self._create_loop_steps(loop, _FIRST_LOOP_BLOCK + 2 * loop_index)
        self.proposal_steps.append(self._create_step("ask", self._ask, _is_not_restarting))

        move_class = type(move)
        self.update_steps: list[Step] = []
        if move_class.tell is not Move.tell or move_class.restarts is not Move.restarts:
            self.update_steps.append(self._create_step("tell", self._tell, self._has_started))
        self.center_steps: list[Step] = []
        if move_class.centre is not Move.centre:
            self.center_steps.append(self._create_step("centre", self._update_center, self._needs_center))
        self.start_step = Step(f"{self._move_name}.start", self._start, fused=False)
        self.refresh_step = self._create_step("refresh", self._refresh, self._needs_refresh)

    def get_state_template(self, state: State) -> Any:
        """Returns the move's state for one run of the batch `state`, as a record of meta tensors."""
        constants = state.constants
        key = (
            state.position.shape[1:],
            state.position.dtype,
            None if constants.qp_rows is None else len(constants.qp_rows),
            constants.variable_types is None,
            state.reevaluation is None,
            constants.episodes_per_point is None,
            state.raw_values.shape[2:],
        )
        if key not in self._templates:
            move_state = self._trace_initial_state(state)
            for name, value in records.get_leaves(move_state).items():
                if not isinstance(value, Array | Tensor):
                    raise ValueError(f"{self._move_name}.start must give tensors, but {name} is {value!r}")
            create_template = functools.partial(self._create_field_template, state)
            self._templates[key] = records.map_named_leaves(create_template, move_state)
        return self._templates[key]

    def _trace_initial_state(self, state: State) -> Any:
        bindings = state.bind_tensors()

        def create_input(name: str, tensor: Tensor) -> Array:
            axes = bindings[name].axes if self._is_built_in else ""  # a user's move sees the true lengths
            return Array(sizes.get_placeholder_shape(axes, bindings[name].shape), tensor.dtype, name=name)

        try:
            return trace_function(self._create_initial_state, records.map_named_leaves(create_input, state))
        except TraceError:  # `start` can't be traced, so it is called on the tensors of the first run
            first_run = records.map_named_leaves(lambda name, _: bindings[name].get_run_tensor(0), state)
            return self._create_initial_state(first_run)

    def _create_field_template(self, state: State, name: str, value: Array | Tensor) -> Tensor:
        """Returns a meta tensor like `value`, with the true length in place of each placeholder length."""
        shape = list(value.shape)
        if self._is_built_in:
            axes = sizes.get_axis_names(shape)
            self.state_axes[f"moves.{self._index}.state.{name}"] = axes
            _, particles, dim = state.position.shape
            axis_lengths = {"N": particles, "D": dim}
            if state.constants.qp_rows is not None:
                row_count = len(state.constants.qp_rows)
                axis_lengths |= {"M": row_count, "C": row_count - dim}
            shape = [axis_lengths.get(axis, length) for axis, length in zip(axes, shape, strict=True)]
        return torch.empty(shape, dtype=value.dtype, device="meta")

    def _create_step(
        self, method_name: str, function: Callable[[State], State], condition: Callable[[State], Tensor]
    ) -> Step:
        """Returns a step for the searching runs that are in this move and satisfy `condition`."""
        return Step(
            f"{self._move_name}.{method_name}",
            function,
            when=lambda state: state.restrict_to_search(state.move == self._index) & condition(state),
            fused=method_name != "refresh",
            user_object=self._user_object,
        )

    def _create_loop_steps(self, loop: Rounds, stream_block: int) -> list[Step | RepeatedSteps]:
        begin_loop = functools.partial(self._begin_loop, loop, stream_block)
        begin_step = self._create_step(loop.begin.__name__, begin_loop, _is_not_restarting)
        round_step = Step(
            f"{self._move_name}.{loop.step.__name__}",
            functools.partial(self._run_round, loop, stream_block + 1),
            user_object=self._user_object,
        )
        return [begin_step, repetition.repeat_step(round_step, loop.max_rounds)]

    # The conditions of the steps.

    def _has_started(self, state: State) -> Tensor:
        return state.started_moves & (1 << self._index) != 0

    def _needs_start(self, state: State) -> Tensor:
        return _is_not_restarting(state) & (state.started_moves & (1 << self._index) == 0)

    def _needs_refresh(self, state: State) -> Tensor:
        return self._has_started(state) & self._move.is_refresh_due(state.moves[self._index].state)

    def _needs_center(self, state: State) -> Tensor:
        return self._has_started(state) & reevaluation.is_last_search_iteration(state)

    # The functions of the steps.

    def _start(self, state: State) -> State:
        return self._replace_move_state(state, self._create_initial_state(state))

    def _create_initial_state(self, state: State) -> Any:
        with _use_random_streams(state, _START_BLOCK):
            run, parameters, _ = self._get_arguments(state)
            return self._move.start(run, parameters)

    def _ask(self, state: State) -> State:
        run, parameters, move_state = self._get_arguments(state)
        with _use_random_streams(state, _ASK_BLOCK):
            leader = state.champion.expand_as(state.leader) if self._move.independent else state.leader
            has_no_finite_leader = state.best_cost[leader] == math.inf
            is_fresh = has_no_finite_leader | self._move.reseeds(run, parameters, move_state)
            points, move_state = self._move.ask(run._replace(fresh=is_fresh), parameters, move_state)
        # Clipping would broadcast points of a wrong shape, and so hide the error.
        if not self._move.confines and points.shape == state.position.shape:
            points = clip_points(run, points)
        return self._replace_move_state(state, move_state, position=points, fresh=is_fresh.int())

    def _tell(self, state: State) -> State:
        run, parameters, move_state = self._get_arguments(state)
        with _use_random_streams(state, _TELL_BLOCK):
            move_state = self._move.tell(run, parameters, move_state)
            state = self._replace_move_state(state, move_state)
            return replace(state, restart=state.restart | self._move.restarts(run, parameters, move_state))

    def _update_center(self, state: State) -> State:
        with _use_random_streams(state, _CENTER_BLOCK):
            run, parameters, move_state = self._get_arguments(state)
            center = clip_points(run, self._move.centre(run, parameters, move_state))
        return reevaluation.replace_fields(state, center=center, is_move_center=torch.ones_like(state.age))

    def _begin_loop(self, loop: Rounds, stream_block: int, state: State) -> State:
        with _use_random_streams(state, stream_block):
            move_state, round_count = loop.begin(*self._get_arguments(state))
        remaining_rounds = round_count.clamp(max=loop.max_rounds)
        return self._replace_move_state(state, move_state, remaining_rounds=remaining_rounds)

    def _run_round(self, loop: Rounds, stream_block: int, state: State) -> State:
        remaining_rounds = repetition.get_remaining_rounds(state)
        round_key = (state.key[0], state.key[1] ^ remaining_rounds)
        with CounterRandomMode(round_key, state.cost, stream_block * _STREAMS_PER_BLOCK):
            move_state, is_done = loop.step(*self._get_arguments(state), remaining_rounds)
        remaining_rounds = repetition.end_rounds_if(state, is_done)
        return self._replace_move_state(state, move_state, remaining_rounds=remaining_rounds)

    def _refresh(self, state: State) -> State:
        # No built-in `refresh` draws random numbers, and the mode would double the time of eager code.
        with contextlib.nullcontext() if self._is_built_in else _use_random_streams(state, _REFRESH_BLOCK):
            return self._replace_move_state(state, self._move.refresh(*self._get_arguments(state)))

    # The conversions between `State` and the arguments and results of the move's methods.

    def _get_arguments(self, state: State) -> tuple[Run, Any, Any]:
        """Returns the arguments `run`, `p` and `state` of the move's methods."""
        run = self._create_run(state)
        tensors = state.moves[self._index]
        parameter_values = tensors.parameters if self._move.parameters else ()
        return run, self._move.Parameters(*parameter_values), tensors.state

    def _create_run(self, state: State) -> Run:
        state = state.get_search_view()
        constants = state.constants
        is_noisy = state.reevaluation is not None
        return Run(
            position=state.position,
            score=state.score,
            best_position=state.best_position,
            best_score=state.best_score,
            stall=state.stall,
            leader=state.leader,
            champion=state.champion,
            found=state.found,
            fresh=state.fresh != 0,
            resumed=state.last_move != self._index,
            low=state.low,
            high=state.high,
            walls=self._walls,
            speed_limit=constants.speed_limit,
            schedule=constants.schedule,
            age=state.age,
            iterations=constants.iterations,
            key=(state.key[0], state.key[1]),
            kinds=constants.variable_types,
            constraints=_get_run_constraints(state),
            derivatives=state.derivatives,
            noisy=is_noisy,
            shared=constants.episodes_per_point is not None,
            annealing=state.is_annealing,
            archive=state.archive,
            objective_values=state.objective_values,
            overruled=reevaluation.is_center_overruled(state) if is_noisy else None,
            gain=reevaluation.compute_center_gain(state) if is_noisy else None,
        )

    def _replace_move_state(self, state: State, move_state: Any, **other_fields: Any) -> State:
        moves = list(state.moves)
        previous = moves[self._index]
        if list(records.get_leaves(move_state)) != list(records.get_leaves(previous.state)):
            raise ValueError(
                f"{self._move_name} must keep the state that `start` gives, not {move_state!r:.80}"
            )
        moves[self._index] = previous._replace(state=move_state)
        return replace(state, moves=tuple(moves), **other_fields)


def _is_not_restarting(state: State) -> Tensor:
    return state.restart == 0


def _use_random_streams(state: State, stream_block: int) -> CounterRandomMode:
    """Returns a context in which torch's random functions draw from one block of this iteration's streams."""
    return CounterRandomMode((state.key[0], state.key[1]), state.cost, stream_block * _STREAMS_PER_BLOCK)


def _get_run_constraints(state: State) -> RunConstraints | None:
    if state.constraint_values is None:
        return None
    constants = state.constants
    assert constants.constraint_tolerances is not None
    assert constants.qp_rows is not None
    return RunConstraints(state.constraint_values, constants.constraint_tolerances, constants.qp_rows)


_move_steps_cache: dict[Hashable, MoveSteps] = {}


def get_move_steps(move: Move, index: int, walls: str) -> MoveSteps:
    """Returns the steps of `move`, cached by `Move.kind` because each step holds its traces."""
    key = (move.kind, index, walls)
    if key not in _move_steps_cache:
        _move_steps_cache[key] = MoveSteps(move, index, walls)
    return _move_steps_cache[key]
