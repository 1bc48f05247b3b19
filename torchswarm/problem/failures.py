"""Counts the calls that failed and were skipped."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

log = logging.getLogger(__name__)

# The types of failure, as messages name them.
EXCEPTION = "raised an exception"
TIMEOUT = "timed out"
DEAD_WORKER = "lost the worker process"

_MAX_SUMMARY_LENGTH = 300


class Failure(NamedTuple):
    """A call that gave no value."""

    type: str
    error: BaseException  # raised with on_error="raise"


@dataclass
class FailureLog:
    """The field names are keys in a stored swarm."""

    counts: dict[str, int] = field(default_factory=dict)  # by the type of failure
    first_error: str | None = None

    @property
    def total_count(self) -> int:
        return sum(self.counts.values())

    def record_failure(self, function_name: str, failure: Failure) -> None:
        """Logs the first failure at once, because a bug may make the whole budget fail."""
        self.counts[failure.type] = self.counts.get(failure.type, 0) + 1
        if self.first_error is None:
            message = str(failure.error)[:_MAX_SUMMARY_LENGTH]
            self.first_error = f"{type(failure.error).__name__} in {function_name}: {message}"
            log.warning("Skipping a failed evaluation, and counting any further ones: %s", self.first_error)

    def describe_failures(self) -> str:
        noun = "evaluation" if self.total_count == 1 else "evaluations"
        counts = ", ".join(f"{count} {failure_type}" for failure_type, count in self.counts.items())
        return f"{self.total_count} {noun} failed ({counts}). The first error was {self.first_error}"
