"""Logs series to a W&B run, each against its own x-axis, and without duplicates after resuming."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wandb import Run

_CURSOR_PREFIX = "cursor/"


class SeriesWriter:
    """Keeps a cursor for each series: the last x value that the run has received.

    A cursor is logged with the last row, so the summary of a resumed run shows what reached the server.
    """

    def __init__(self, run: "Run") -> None:
        self.run = run
        self._cursors: dict[str, float] = {}  # by metric key
        self._defined_metrics: set[str] = set()

    def load_cursors(self) -> None:
        """Read the cursors from the summary of a resumed run."""
        summary = self.run.summary
        keys = summary.keys()
        self._cursors = {key: summary[key] for key in keys if key.startswith(_CURSOR_PREFIX)}

    def get_cursor(self, series: str) -> float:
        return self._cursors.get(_CURSOR_PREFIX + series, -math.inf)

    def append_rows(self, series: str, axis: str, rows: Sequence[tuple[float, dict[str, float]]]) -> None:
        """Log those `(x, metrics)` rows that are beyond the cursor of `series`."""
        new_rows = [(x, metrics) for x, metrics in rows if x > self.get_cursor(series)]
        if not new_rows:
            return
        for x, metrics in new_rows[:-1]:
            self.log_row(axis, x, metrics)
        last_x, last_metrics = new_rows[-1]
        cursor = {_CURSOR_PREFIX + series: last_x}
        self.log_row(axis, last_x, last_metrics | cursor)
        self._cursors |= cursor

    def log_row(self, axis: str, x: float, metrics: Mapping[str, float]) -> None:
        """Log `metrics` at `x` on the custom `axis`. W&B's built-in step cannot decrease."""
        for key in (axis, *metrics):
            if key not in self._defined_metrics:
                self._defined_metrics.add(key)
                is_hidden = key == axis or key.startswith(_CURSOR_PREFIX)
                self.run.define_metric(key, step_metric=None if is_hidden else axis, hidden=is_hidden)
        self.run.log({axis: x, **metrics})
