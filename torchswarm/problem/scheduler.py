"""Dispatches calls to worker processes as those become free, and replaces a worker that hangs or dies."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch

from torchswarm.problem import worker_calls
from torchswarm.problem.failures import DEAD_WORKER, EXCEPTION, TIMEOUT, Failure
from torchswarm.swarm.interrupts import defer_interrupts

_MAX_WAIT_SECONDS = 0.2  # a wait on a lock is not interruptible on Windows, so this bounds Ctrl-C's delay
_SEED_BITS = 32  # the most that `numpy.random.seed` accepts


class WorkerHandle(Protocol):
    """A local process or a Ray actor, whose state is from `worker_calls.create_function_table`."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...
    def kill(self) -> None: ...


class Call(NamedTuple):
    """One call of a function at one point."""

    row: int  # of the batch
    arguments: tuple[Any, ...]
    needs_torch: bool  # whether `arguments` holds tensors


# Gets a call and its output or `Failure`. Returns a call to make instead, or None.
OutcomeHandler = Callable[[Call, Any], Call | None]


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its message is the traceback in that process."""


@dataclass(eq=False)
class _Slot:
    """One worker, which first loads the function of its `call` if necessary, and then makes the call."""

    worker: WorkerHandle | None = None
    loaded: set[tuple[int, bool]] = field(default_factory=set)  # pairs of function index and `needs_torch`
    call: Call | None = None
    future: Future[Any] = field(default_factory=Future)
    is_loading: bool = False
    deadline: float = math.inf


class CallScheduler:
    """Runs calls on up to `worker_count` workers, which start when they are first needed.

    Args:
        start_worker: Returns without waiting for the worker.
        worker_count: The number of simultaneous calls.
        timeout: The seconds after which a call fails. A worker's startup does not count.
    """

    def __init__(
        self, start_worker: Callable[[], WorkerHandle], worker_count: int, timeout: float | None
    ) -> None:
        self._start_worker = start_worker
        self._slots = [_Slot() for _ in range(worker_count)]
        self._timeout = timeout
        self._names: list[str] = []
        self._pickled_functions: list[bytes] = []
        # Drawn from torch's generator, so that `torch.manual_seed` reproduces a noisy search.
        self._seed_generator = random.Random(int(torch.randint(2**_SEED_BITS, (), device="cpu")))

    def register_function(self, function: Callable[..., Any], name: str) -> int:
        """Returns the index for `run_calls`."""
        try:
            self._pickled_functions.append(cloudpickle.dumps(function))
        except Exception as error:
            raise TypeError(
                f"{name} can't be pickled, so it can't run in another process, as workers, actors and "
                f"timeout require ({error}); create locks, files and connections inside the function"
            ) from error
        self._names.append(name)
        return len(self._names) - 1

    def run_calls(self, function_index: int, calls: list[Call], handle_outcome: OutcomeHandler) -> None:
        """Makes all `calls`.

        After Ctrl-C or an exception from `handle_outcome`, the calls that have succeeded by then are still
        handled, and the workers of the unfinished calls are killed.
        """
        seeds = {call.row: self._seed_generator.getrandbits(_SEED_BITS) for call in calls}
        queue = deque(calls)
        try:
            while busy_slots := self._dispatch_calls(function_index, queue, seeds):
                seconds_to_deadline = min(slot.deadline for slot in busy_slots) - time.monotonic()
                wait_seconds = min(max(seconds_to_deadline, 0), _MAX_WAIT_SECONDS)
                wait([slot.future for slot in busy_slots], wait_seconds, FIRST_COMPLETED)
                with defer_interrupts():
                    for slot in busy_slots:
                        self._poll_slot(slot, function_index, queue, handle_outcome)
        except BaseException:
            with defer_interrupts():
                self._abort_calls(handle_outcome)
            raise

    def close(self) -> None:
        with defer_interrupts():
            for slot in self._slots:
                self._kill_worker(slot)

    def _dispatch_calls(self, function_index: int, queue: deque[Call], seeds: dict[int, int]) -> list[_Slot]:
        """Gives each free worker the next call, and returns the slots that are busy."""
        for slot in self._slots:
            if slot.call is None and queue:
                with defer_interrupts():
                    call = queue.popleft()
                    self._submit_call(slot, function_index, call, seeds[call.row])
        return [slot for slot in self._slots if slot.call is not None]

    def _submit_call(self, slot: _Slot, function_index: int, call: Call, seed: int) -> None:
        """A worker that lacks the function loads it, and the call then returns to the queue."""
        is_new_worker = slot.worker is None
        if slot.worker is None:
            slot.worker = self._start_worker()
        slot.is_loading = (function_index, call.needs_torch) not in slot.loaded
        slot.deadline = math.inf
        task: tuple[Callable[..., object], *tuple[object, ...]]  # a function and its arguments
        if slot.is_loading:
            pickled_function = self._pickled_functions[function_index]
            task = (worker_calls.load_function, function_index, pickled_function, call.needs_torch)
        else:
            task = (worker_calls.call_function, function_index, cloudpickle.dumps(call.arguments), seed)
            slot.deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            slot.future = slot.worker.submit(*task)
        except RuntimeError:  # the worker died while it was idle
            if is_new_worker:
                raise
            self._kill_worker(slot)
            self._submit_call(slot, function_index, call, seed)
        slot.call = call

    def _poll_slot(
        self, slot: _Slot, function_index: int, queue: deque[Call], handle_outcome: OutcomeHandler
    ) -> None:
        """Frees `slot` if its call has ended or timed out."""
        call = slot.call
        assert call is not None
        name = self._names[function_index]
        outcome: Any
        if not slot.future.done():
            if time.monotonic() < slot.deadline:
                return
            self._kill_worker(slot)
            message = f"{name} ran for longer than timeout={self._timeout:g} s"
            outcome = Failure(TIMEOUT, TimeoutError(message))
        elif (pool_error := slot.future.exception()) is not None:
            self._kill_worker(slot)
            if slot.is_loading:
                raise RuntimeError(f"a worker process could not load {name}: {pool_error!r}") from pool_error
            error = RuntimeError(f"the worker process died during a call of {name}")
            error.__cause__ = pool_error
            outcome = Failure(DEAD_WORKER, error)
        elif slot.is_loading:
            slot.loaded.add((function_index, call.needs_torch))
            slot.call = None
            queue.appendleft(call)
            return
        else:
            slot.call = None
            outcome = _unpack_outcome(slot.future.result())
        if (replacement := handle_outcome(call, outcome)) is not None:
            queue.appendleft(replacement)

    def _abort_calls(self, handle_outcome: OutcomeHandler) -> None:
        for slot in self._slots:
            if slot.call is None:
                continue
            if slot.future.done() and not slot.is_loading:
                with contextlib.suppress(Exception):  # the first exception is the one to raise
                    outcome = _unpack_outcome(slot.future.result())
                    if not isinstance(outcome, Failure):  # Ctrl-C may have killed a program that the call ran
                        handle_outcome(slot.call, outcome)
            self._kill_worker(slot)

    def _kill_worker(self, slot: _Slot) -> None:
        if slot.worker is not None:
            slot.worker.kill()
        slot.worker = None
        slot.call = None
        slot.loaded.clear()


def _unpack_outcome(outcome: worker_calls.CallOutcome) -> Any:
    """Returns the call's output, or a `Failure`."""
    if outcome.output is not None:
        return pickle.loads(outcome.output)
    error: BaseException = RuntimeError(outcome.summary)
    if outcome.exception is not None:
        with contextlib.suppress(Exception):  # the constructor may need other arguments than `args`
            error = pickle.loads(outcome.exception)
    if isinstance(error, SystemExit):  # which would end this process silently
        error = RuntimeError(outcome.summary)
    error.__cause__ = WorkerTraceback(f"\n{outcome.traceback}")
    return Failure(EXCEPTION, error)
