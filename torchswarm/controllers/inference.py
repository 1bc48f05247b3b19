"""A learned controller's decision as one compiled step: observe, apply the network, and sample an action."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import get_backend
from torchswarm.compiler.runtime.steps import RunBatch, Step, StepSequence, TensorBinding
from torchswarm.controllers import sampling
from torchswarm.controllers.features import (
    BUILT_IN_FEATURES,
    CONTEXT_FEATURES,
    GAIN_FEATURES,
    RATIO_FEATURES,
    USAGE_FEATURE,
)
from torchswarm.controllers.reservation import Reservation
from torchswarm.controllers.summary import (
    PopulationStatistics,
    ProblemTraits,
    RunSummary,
    select_sample_indices,
    summarize_run,
)
from torchswarm.policies.networks.layers import Layer, apply_layers
from torchswarm.swarm.moves.gradient import Trend
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.state import MoveState, State

# The constants below were chosen empirically, and trained weights depend on them.
_SMOOTHING = 0.25  # the newest value's weight in the moving averages of the ratio features
_CREDIT_OFFSET = 1.5  # moves a gain from [−1, 1] to [0.5, 2.5], apart from the 0 of an untried action
_FULL_USAGE = 2  # the usage of an action that has had the whole budget


class MemorySections[T](NamedTuple):
    """The consecutive sections of a run's `state.memory`, as sizes or as tensors.

    The sections before `statistics` are the observation, which is the network's input.
    """

    ratios: T  # the scaled ratio features
    ratio_averages: T  # their moving averages
    last_action: T  # one-hot
    credit: T  # for each action, the gain that followed its last use, or 0 until it has been used
    usage: T  # for each action; empty without `USAGE_FEATURE`
    context: T  # the context features, and then the user's features
    statistics: T  # a `PopulationStatistics`
    action_index: T  # the action that the run takes until the next decision


def get_section_sizes(feature_names: Sequence[str], action_count: int) -> MemorySections[int]:
    ratio_count = sum(name in RATIO_FEATURES for name in feature_names)
    context_count = sum(name not in RATIO_FEATURES and name != USAGE_FEATURE for name in feature_names)
    return MemorySections(
        ratios=ratio_count,
        ratio_averages=ratio_count,
        last_action=action_count,
        credit=action_count,
        usage=action_count if USAGE_FEATURE in feature_names else 0,
        context=context_count,
        statistics=len(PopulationStatistics._fields),
        action_index=1,
    )


def count_inputs(feature_names: Sequence[str], action_count: int) -> int:
    """Returns the size of the observation."""
    sizes = get_section_sizes(feature_names, action_count)
    return sum(sizes) - sizes.statistics - sizes.action_index


def transpose_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Returns `layers` with each matrix stored by columns, which a kernel reads fastest."""
    return [Layer(matrix.T.contiguous(), bias) for matrix, bias in layers]


class DecisionSpec(NamedTuple):
    """The properties of a controller that are compiled into its decision step."""

    feature_names: tuple[str, ...]
    move_names: tuple[str, ...]  # as for `summarize_run`
    action_count: int
    reservation: Reservation | None = None


class _DecisionRecord(NamedTuple):
    """The tensors of the decision step, which writes `state.memory` and `action`."""

    state: State
    action: Tensor  # [R]
    user_features: tuple[Tensor, ...]  # [R] each
    interval: Tensor
    sample_indices: Tensor
    traits: Tensor  # the fields of `ProblemTraits`
    decisions_per_draw: Tensor
    layers: tuple[Layer, ...]  # from `transpose_layers`


class ActionTables(NamedTuple):
    """The effects of a controller's actions on one state. Each table has a row per action."""

    tables: tuple[Tensor, ...]
    destinations: tuple[Tensor, ...]  # [R, ...]: the state's tensor that receives each table's row
    restart_flags: Tensor  # int32


class _ApplicationRecord(NamedTuple):
    """The tensors of the step that applies `action`, which writes `destinations` and `restart`."""

    action: Tensor  # [R]
    effects: ActionTables
    restart: Tensor  # [R]


class DecisionRunner:
    """Runs the decision step on all runs of one state.

    Args:
        state: The state of the batch. The runner refers to its tensors, but does not keep it alive.
        spec: The controller's features, moves and number of actions.
        layers: The network, from `transpose_layers`.
        traits: From `get_problem_traits`.
        interval: The number of iterations between decisions.
        decisions_per_draw: As for `sampling.get_draw_index`.

    Attributes:
        user_features: A tensor [R] for each of the user's features, to be filled before each decision.
        sequence: The decision step.
    """

    @torch.inference_mode(False)  # the tensors outlive the caller's inference mode
    def __init__(
        self,
        state: State,
        spec: DecisionSpec,
        layers: Sequence[Layer],
        traits: ProblemTraits[float],
        interval: int,
        decisions_per_draw: int,
    ) -> None:
        self._actions = torch.zeros_like(state.run_number, dtype=torch.int64)
        self.user_features = tuple(
            state.memory.new_zeros(len(state.run_number))
            for name in spec.feature_names
            if name not in BUILT_IN_FEATURES
        )
        record = _DecisionRecord(
            state=_select_observed_state(state),
            action=self._actions,
            user_features=self.user_features,
            interval=state.run_number.new_tensor(interval),
            sample_indices=state.run_number.new_tensor(select_sample_indices(state.cost.shape[1])),
            traits=state.memory.new_tensor(traits),
            decisions_per_draw=state.run_number.new_tensor(decisions_per_draw),
            layers=tuple(Layer(matrix.to(state.memory), bias.to(state.memory)) for matrix, bias in layers),
        )
        batch = RunBatch(record, _bind_tensors(record), state.active, 0, get_backend(state.memory.device))
        self._batch = batch
        self.sequence = StepSequence(batch, [_get_decision_step(spec)])

    def run_decision(self) -> Tensor:
        """Writes the observation to `state.memory`, and returns the actions [R] in a reused tensor."""
        self.sequence.get_runner()(1)
        return self._actions

    def build_application(self, effects: ActionTables, restart: Tensor) -> StepSequence:
        """Returns the step that does the work of `Chooser.steer` after `sequence` has chosen the actions."""
        record = _ApplicationRecord(self._actions, effects, restart)
        bindings = {
            name: TensorBinding(tensor, per_run=not name.startswith(_SHARED_TABLE_PREFIXES))
            for name, tensor in records.get_leaves(record).items()
        }
        batch = RunBatch(record, bindings, self._batch.active, 0, self._batch.backend)
        return StepSequence(batch, [_APPLY_ACTION])


def _apply_action(record: _ApplicationRecord) -> _ApplicationRecord:
    effects = record.effects
    rows = tuple(table[record.action] for table in effects.tables)
    restart = record.restart | effects.restart_flags[record.action]
    return record._replace(effects=effects._replace(destinations=rows), restart=restart)


_APPLY_ACTION = Step("applying the action", _apply_action)
_SHARED_TABLE_PREFIXES = ("effects.tables", "effects.restart_flags")


class _ObservedMoveState(NamedTuple):
    progress: MoveProgress
    trend: Trend | tuple[()]


def _select_observed_state(state: State) -> State:
    """Returns a shallow copy of `state` without the optional tensors that the decision does not read."""
    return replace(
        state,
        moves=tuple(_select_observed_move(move) for move in state.moves),  # type: ignore[misc]
        constants=replace(state.constants, variable_types=None, constraint_tolerances=None, qp_rows=None),
        graph=None,
        log=None,
        visited=None,
        visited_index=None,
        constraint_values=None,
        derivatives=None,
        remaining_rounds=None,
    )


def _select_observed_move(move: MoveState) -> MoveState | tuple[()]:
    """Returns only the progress and the trend of `move`. An empty tuple replaces each omitted part."""
    progress = getattr(move.state, "progress", None)
    if not isinstance(progress, MoveProgress):
        return ()
    trend = getattr(move.state, "trend", None)
    observed_state = _ObservedMoveState(progress, trend if isinstance(trend, Trend) else ())
    return MoveState((), observed_state)  # type: ignore[arg-type]


def _bind_tensors(record: _DecisionRecord) -> dict[str, TensorBinding]:
    bindings = {}
    for name, tensor in records.get_leaves(record).items():
        field_name = name.partition(".")[0]
        bindings[name] = TensorBinding(tensor, per_run=field_name in ("action", "user_features"))
    bindings |= {f"state.{name}": binding for name, binding in record.state.bind_tensors().items()}
    bindings["sample_indices"] = TensorBinding(record.sample_indices, per_run=False, axes="L")
    return bindings


@functools.cache
def _get_decision_step(spec: DecisionSpec) -> Step:
    return Step("the learned decision", functools.partial(_make_decision, spec))


def _make_decision(spec: DecisionSpec, record: _DecisionRecord) -> _DecisionRecord:
    """The decision step. It is traced for one run, so the tensors of `record` have no run axis."""
    state = record.state
    section_sizes = get_section_sizes(spec.feature_names, spec.action_count)
    previous = MemorySections(*state.memory.split(section_sizes))
    summary = summarize_run(
        state.get_search_view(),
        PopulationStatistics(*previous.statistics),
        record.interval if state.convergence is None else state.convergence.decision_interval,
        record.sample_indices,
        ProblemTraits(*record.traits),
        spec.move_names,
    )
    observation = _build_observation(spec, summary, previous, record.user_features)
    if spec.action_count > 1:
        decision_index = summary.decision_index
        if state.convergence is not None:  # each independent search gets new random numbers
            decision_index = decision_index + state.convergence.start_age
        action = _sample_action(record, observation, decision_index)
    else:
        action = torch.zeros_like(record.action)
    if spec.reservation is not None:
        action = spec.reservation.override_action(action, summary)
    memory = torch.cat([observation, torch.stack([*summary.current, action.double()])])
    return record._replace(state=replace(state, memory=memory), action=action)


def _build_observation(
    spec: DecisionSpec, summary: RunSummary, previous: MemorySections[Tensor], user_features: Sequence[Tensor]
) -> Tensor:
    """Returns the new values of the sections before `MemorySections.statistics`, concatenated."""
    ratio_names = [name for name in spec.feature_names if name in RATIO_FEATURES]
    ratios = _compute_scaled_ratios(ratio_names, summary)
    ratio_averages = previous.ratio_averages + _SMOOTHING * (ratios - previous.ratio_averages)

    action_indices = make_index_range(spec.action_count, ratios)
    is_last_action = (action_indices == previous.action_index) & (summary.decision_index > 0)
    gain_index = next(ratio_names.index(name) for name in GAIN_FEATURES if name in ratio_names)
    credit = torch.where(is_last_action, ratios[gain_index] + _CREDIT_OFFSET, previous.credit)
    sections = [ratios, ratio_averages, is_last_action.double(), credit]

    if USAGE_FEATURE in spec.feature_names:
        added_usage = _FULL_USAGE * is_last_action * summary.decision_interval / summary.iteration_budget
        sections.append((previous.usage + added_usage).clamp(max=_FULL_USAGE))

    context = [CONTEXT_FEATURES[name](summary) for name in spec.feature_names if name in CONTEXT_FEATURES]
    sections.append(torch.stack(context).clamp(-1, 1))
    sections += [value[None] for value in user_features]
    return torch.cat(sections)


def _compute_scaled_ratios(names: Sequence[str], summary: RunSummary) -> Tensor:
    """Returns the ratio features `names` in [−1, 1]. A ratio that is NaN or not positive gives −1."""
    features = [RATIO_FEATURES[name] for name in names]
    ratios = torch.stack([feature.compute_ratio(summary) for feature in features])
    log_ranges = [(feature.log_low, feature.log_high) for feature in features]
    log_low, log_high = torch.tensor(log_ranges, dtype=ratios.dtype, device=ratios.device).T
    scaled_ratios = 2 * (ratios.log() - log_low) / (log_high - log_low) - 1
    return torch.where(ratios > 0, scaled_ratios, -1.0).clamp(-1, 1)


def _sample_action(record: _DecisionRecord, observation: Tensor, decision_index: Tensor) -> Tensor:
    """Samples from the softmax of the network's output, by inverting its cumulative distribution."""
    layers = [Layer(layer.matrix.T, layer.bias) for layer in record.layers]
    logits = apply_layers(layers, observation)
    cumulative_mass = (logits - logits.amax()).exp().cumsum(0)
    draw_index = sampling.get_draw_index(
        record.state.run_number, decision_index.int(), record.decisions_per_draw
    )
    uniform = sampling.draw_uniform(record.state, draw_index, cumulative_mass)
    return (cumulative_mass[:-1] <= uniform * cumulative_mass[-1]).sum()
