"""What a search records at each iteration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchswarm.api import evaluation_table
from torchswarm.swarm.engine import Engine
from torchswarm.torch_internals import get_tensor_version

if TYPE_CHECKING:
    import pandas as pd

_VALUE_SERIES = ("values", "violations")
_POINT_SERIES = ("positions", *_VALUE_SERIES)  # recorded after each iteration, with `record_positions`


@dataclass
class History:
    """One entry per iteration. `runs` > 1 adds a leading axis to all but `evaluations`.

    Attributes:
        best: [T]: the best feasible value so far. With K objectives, [T, K]: each one's best on the front.
        evaluations: [T]: the number of evaluations so far.
        topology: [T]: an index into `topology_names`.
        topology_names: The topologies that the controller can select.
        bounds: [D, 2]: each variable's lower and upper bound.
        maximize: Whether higher values are better.
        leaders: [T, N]: the index of each particle's leader, with `record_leaders`.
        positions: [T, N, D], with `record_positions`. A choice is held as its index. The last iteration
            may hold points that the budget left unevaluated.
        steps: [T]: the steps simulated so far, in a search for a policy on new episodes.
        values: [T, N]: the objective's values at `positions`, with `record_positions`, or [T, N, K].
        violations: [T, N]: the constraints' summed excess at `positions`, with `record_positions`.
        layout: What `to_dataframe` needs to know about the search.
    """

    best: Tensor
    evaluations: Tensor
    topology: Tensor
    topology_names: tuple[str, ...]
    bounds: Tensor
    maximize: bool
    leaders: Tensor | None = None
    positions: Tensor | None = None
    steps: Tensor | None = None
    values: Tensor | None = None
    violations: Tensor | None = None
    layout: evaluation_table.SearchLayout | None = field(default=None, repr=False)

    def to_dataframe(self) -> pd.DataFrame:
        """Returns a row for each evaluation. The search must have had `record_positions=True`.

        The columns are `run`, `iteration` (from 0), each variable, `value`, `violation` and `failed`.
        Several objectives have `value0`, `value1` and so on, and unnamed variables are `x0`, `x1` and so on.
        If a variable has the name of another column, that other column's name gets an underscore appended.
        `failed` marks an error, a timeout or NaN.
        """
        if self.positions is None or self.layout is None:
            raise ValueError("to_dataframe needs every point: run the search with record_positions=True")
        if self.values is None or self.violations is None:
            raise ValueError(
                "to_dataframe needs every value, and this swarm began in a release that kept none"
            )
        return evaluation_table.build_dataframe(self.positions, self.values, self.violations, self.layout)


class _SharedSeries:
    """A growing copy of a series, which is replaced once a user has written to it."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, 0)
        self._length = 0
        self._buffer_version = -1

    @torch.inference_mode(False)  # inference tensors count no writes
    def update(self, source: Tensor, changed_from: int) -> Tensor:
        """Returns a copy of `source` [runs, T, ...], whose entries from `changed_from` may have changed."""
        runs, length, *entry_shape = source.shape
        if get_tensor_version(self._buffer) != self._buffer_version or self._buffer.shape[1] < length:
            self._buffer = source.new_zeros(runs, 2 * length, *entry_shape)
            self._length = 0
        start = min(self._length, changed_from)
        self._buffer[:, start:length] = source[:, start:]
        self._length = length
        self._buffer_version = get_tensor_version(self._buffer)
        return self._buffer[:, :length]


class HistoryRecorder:
    """Holds append-only series [runs, T, ...], so that updating a history costs only its new iterations.

    `positions` and `value_series` are those of the iterations before `engine` was saved, if they were
    recorded.
    """

    def __init__(
        self, engine: Engine, positions: Sequence[Tensor] | None, value_series: Mapping[str, Tensor] | None
    ) -> None:
        self._engine = engine
        self._space = engine.space
        self._records_positions = engine.settings.record_positions
        self._series: dict[str, Tensor] = {}
        self._shared_series: dict[str, _SharedSeries] = {}
        self._copied_length = 0  # iterations that were copied from the engine's log
        self._position_count = len(positions or ())  # iterations whose positions are recorded
        self._records_values = not positions or bool(value_series)  # files up to version 4 have no values
        for name, entries in (value_series or {}).items():
            self._write_entries(name, 0, entries.to(self._space.low))
        if positions:
            self._write_entries("positions", 0, torch.stack(list(positions), 1).to(self._space.low))

    def record_positions_once(self) -> None:
        """Records the points of the iteration that has just ended. A second call does nothing."""
        engine = self._engine
        if (
            self._records_positions
            and self._position_count < engine.iteration
            and not engine.has_pending_positions
        ):
            points = self._space.to_points(engine.state.position)
            self._write_entries("positions", self._position_count, points[:, None])
            if self._records_values:
                self._write_entries("values", self._position_count, engine.state.raw_values[:, None])
                self._write_entries("violations", self._position_count, engine.state.violation[:, None])
            self._position_count += 1

    def copy_positions(self) -> list[Tensor] | None:
        """Each iteration's points [runs, N, D], if they are recorded."""
        if not self._records_positions:
            return None
        return [self._series["positions"][:, index].clone() for index in range(self._position_count)]

    def copy_value_series(self) -> dict[str, Tensor]:
        """The values and the violations [runs, T, N], if they are recorded."""
        names = [name for name in _VALUE_SERIES if name in self._series]
        return {name: self._series[name][:, : self._position_count].clone() for name in names}

    def build_history(self, is_batched: bool, is_shared: bool) -> History:
        """A copy. With `is_shared`, successive histories share storage, so a callback takes linear time."""
        # The first iteration has no topology, and shows that of the second once there is one.
        changed_from = self._copied_length if self._copied_length > 1 else 0
        self._copy_log(changed_from)
        series = {}
        for name, buffer in self._series.items():
            length = self._copied_length
            if name in _POINT_SERIES:
                length = min(length, self._position_count)
            entries = buffer[:, :length]
            if is_shared:
                entries = self._shared_series.setdefault(name, _SharedSeries()).update(entries, changed_from)
            else:
                entries = entries.clone()
            series[name] = entries if is_batched and name != "evaluations" else entries[0]
        layout = None
        if self._records_positions:
            iteration_counts = self._engine.state.age.tolist()
            layout = evaluation_table.SearchLayout(
                self._space.domain, self._engine.settings, iteration_counts
            )
        return History(
            layout=layout,
            topology_names=tuple(topology.name for topology in self._engine.controller.topologies),
            bounds=torch.from_numpy(self._space.domain.bounds.copy()),
            maximize=self._engine.settings.maximize,
            **series,
        )

    def _copy_log(self, start: int) -> None:
        """Copies the engine's log from iteration `start`. A run that stopped early repeats its last entry."""
        state = self._engine.state
        settings = self._engine.settings
        log = state.log
        assert log is not None
        length = int(state.age.max())
        iterations = torch.arange(start, length, device=state.age.device)
        runs = torch.arange(settings.runs, device=iterations.device)[:, None]
        last_iterations = state.age[:, None] - 1
        rows = iterations.minimum(last_iterations)
        topology_rows = iterations.clamp(min=1).minimum(last_iterations)
        sign = state.constants.sign if state.archive is None else state.archive.signs[:, None]
        self._write_entries("best", start, log.curve[rows, runs] * sign)
        self._write_entries("evaluations", start, settings.count_evaluations(iterations[None] + 1))
        self._write_entries("topology", start, log.topology[topology_rows, runs])
        if log.leaders is not None:
            self._write_entries("leaders", start, log.leaders[rows, runs])
        if log.step_count is not None:
            self._write_entries("steps", start, log.step_count[rows, runs])
        self._copied_length = length

    def _write_entries(self, name: str, start: int, entries: Tensor) -> None:
        """Doubles the series' capacity when it is full, up to the budget of iterations."""
        buffer = self._series.get(name)
        end = start + entries.shape[1]
        if buffer is None or buffer.shape[1] < end:
            budget = self._engine.settings.iterations
            capacity = max(end, 2 * start)
            if end <= budget:
                capacity = min(capacity, budget)
            with torch.inference_mode(False):  # the buffer outlives a user's inference block
                larger_buffer = entries.new_zeros(len(entries), capacity, *entries.shape[2:])
            if buffer is not None:
                larger_buffer[:, :start] = buffer[:, :start]
            buffer = self._series[name] = larger_buffer
        buffer[:, start:end] = entries
