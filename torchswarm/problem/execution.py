"""The options that say where a problem's functions are called, and what happens if a call fails.

With `workers`, each process has one thread, and a free worker takes the next point. Functions are pickled, so
each worker has its own copy of what they capture. Unless `numpy` is set, a function that does not refer to
torch gets NumPy arrays, so that its workers need not import torch. Unless `particles` is set, an iteration
has at least one point per worker, and up to four if that leaves 20 iterations. A timeout kills the worker and
its child processes.

With `actors`, startup takes seconds and each iteration adds milliseconds. A vectorized objective gets an
equal part of the batch in each actor, and constraints stay in the main process, unless `timeout` or
`on_error="skip"` is set. A cluster from the user's own `ray.init` is used if there is one. Otherwise a
temporary one starts on the loopback interface, with no dashboard or usage reports.

With `on_error="skip"`, a failed point ranks as if its value were NaN, and the result's `message` names the
first error. In the main process, a vectorized function that raises is called again for each point. With
"raise", the finished values are saved with the swarm, and `run` evaluates only the other points.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from torchswarm.validation import validate_choice, validate_integer

ERROR_POLICIES = ("raise", "skip")
ALL_CORES = -1  # as `workers`, as in SciPy


@dataclass(frozen=True)
class Execution:
    """The keywords of `minimize` with the same names, as `override` has validated them."""

    workers: int = 1
    timeout: float | None = None
    on_error: str = "raise"
    actors: int = 1

    @property
    def skips_errors(self) -> bool:
        return self.on_error == "skip"

    @property
    def needs_processes(self) -> bool:
        """Whether each point is evaluated in another process. Only a process can be killed at a timeout."""
        return self.workers > 1 or self.timeout is not None

    @property
    def is_supervised(self) -> bool:
        return self.needs_processes or self.skips_errors

    def override(
        self,
        workers: int | None = None,
        timeout: float | None = None,
        on_error: str | None = None,
        actors: int | None = None,
    ) -> Execution:
        """Validates the arguments that are not None, and returns a copy with those."""
        if workers is None and timeout is None and actors is None and on_error in (None, self.on_error):
            return self
        actor_count = self.actors if actors is None else validate_integer("actors", actors)
        if workers is not None:
            worker_count = _validate_workers(workers)
        else:
            worker_count = self.workers if actor_count == 1 else 1
        if worker_count > 1 and actor_count > 1:
            raise ValueError(
                f"workers={workers} and actors={actors} can't both be set: workers are local processes, "
                "and actors are Ray's"
            )
        return Execution(
            worker_count,
            self.timeout if timeout is None else _validate_timeout(timeout),
            self.on_error if on_error is None else validate_choice("on_error", on_error, ERROR_POLICIES),
            actor_count,
        )


DEFAULT_EXECUTION = Execution()


def _validate_workers(workers: object) -> int:
    if not isinstance(workers, Integral) or isinstance(workers, bool) or workers == 0 or workers < ALL_CORES:
        raise ValueError(f"workers={workers!r:.80} must be a positive integer, or -1 for one per core")
    if workers == ALL_CORES:
        from joblib import cpu_count  # respects the process's affinity and its container's quota

        return int(cpu_count())
    return int(workers)


def _validate_timeout(timeout: object) -> float | None:
    if not isinstance(timeout, Real) or isinstance(timeout, bool) or not float(timeout) > 0:
        raise ValueError(f"timeout={timeout!r:.80} must be a number of seconds above 0, or None")
    return None if timeout == math.inf else float(timeout)
