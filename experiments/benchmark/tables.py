"""The data types of a comparison: a `Table` lists `Case`s, and measuring a `Case` produces a `Row`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from experiments.benchmark.timing import Timing, measure_contender
from experiments.benchmark.workloads import Workload

TORCHSWARM = "torchswarm"  # the column that the other columns are compared with


def uses_polynomials(column: str) -> bool:
    """Return whether the peer in `column` uses polynomial sin and cos instead of its own."""
    return "poly" in column


class Contender(NamedTuple):
    """One library's implementation of one workload."""

    entry_point: str  # "module.function", relative to the `contenders` package
    workload: Workload


@dataclass(frozen=True)
class Row:
    """The measurements of a case, by column."""

    label: str
    timings: dict[str, Timing]
    values: dict[str, float]  # in the table's unit; omits the contenders that did not run

    @property
    def fastest_peer(self) -> str | None:
        """The column of the fastest peer, or None if no peer ran."""
        peer_seconds = {
            column: timing.seconds
            for column, timing in self.timings.items()
            if column != TORCHSWARM and timing.seconds
        }
        return min(peer_seconds, key=peer_seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time divided by torchswarm's. Above 1, torchswarm is faster."""
        peer = self.fastest_peer
        if peer is None or TORCHSWARM not in self.timings:
            return None
        peer_seconds = self.timings[peer].seconds
        torchswarm_seconds = self.timings[TORCHSWARM].seconds
        if not peer_seconds or not torchswarm_seconds:
            return None
        return peer_seconds / torchswarm_seconds

    @property
    def excess(self) -> float | None:
        """torchswarm's value minus the fastest peer's, in the table's unit."""
        peer = self.fastest_peer
        if peer is None or TORCHSWARM not in self.values:
            return None
        return self.values[TORCHSWARM] - self.values[peer]

    def drop_polynomial_peers(self) -> Self:
        """Return a copy without the timings of the peers that use polynomial sin and cos."""
        timings = {column: timing for column, timing in self.timings.items() if not uses_polynomials(column)}
        return replace(self, timings=timings)


@dataclass(frozen=True)
class Case:
    """Contenders that do equivalent work, and share a row of a table."""

    label: str
    contenders: dict[str, Contender]  # by column
    convert_seconds: Callable[[float], float] = float  # from the duration of a call to the table's unit

    def measure_row(self) -> Row:
        timings = {
            column: measure_contender(contender.entry_point, contender.workload)
            for column, contender in self.contenders.items()
        }
        values = {
            column: self.convert_seconds(timing.seconds)
            for column, timing in timings.items()
            if timing.seconds
        }
        return Row(self.label, timings, values)


@dataclass(frozen=True)
class Table:
    """Cases that are reported together, in one unit."""

    title: str
    unit: str
    cases: list[Case]
    note: str = ""  # printed below the title
    summary: Literal["speed-up", "excess"] | None = "speed-up"  # the column that compares with the peers
