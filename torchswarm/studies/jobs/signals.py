"""Defers signals until the current step has finished and a checkpoint is saved.

Ctrl-C and SIGTERM exit with 130 and 143 after saving, and a second Ctrl-C exits at once. Under Submitit,
SIGTERM saves a checkpoint. SIGUSR2 saves one, waiting at most 30 s, and requeues the job; a Slurm timeout
does so up to ten times. On Ctrl-C, a parallel launcher may kill jobs before they save.
"""

import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Self

SignalHandler = Callable[[int, FrameType | None], object] | int | None

# A scheduler sends one of these signals before killing a job, and Submitit's handler then requeues the job.
_REQUEUE_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
# The longest deferral of a requeue signal. Submitit requests the signal 90 s before the time limit.
_REQUEUE_TIMEOUT_SECONDS = 30.0


class SignalInterrupt(KeyboardInterrupt):
    """A signal ended the run after a checkpoint was saved. `args[0]` is the signal number."""


class DeferredSignals:
    """A context in which signals accumulate in `pending` until `deliver_signals` is called.

    A delivered signal is passed to its previous handler, or raises `SignalInterrupt` if there was none.
    Submitit's handler for SIGTERM returns, so a preempted job continues until it is requeued.
    """

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._previous_handlers: dict[int, SignalHandler] = {}
        self._timers: dict[int, threading.Timer] = {}  # by requeue signal

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # other threads cannot set handlers
            requeue_signals = [number for number in _REQUEUE_SIGNALS if callable(signal.getsignal(number))]
            signal_numbers = (signal.SIGINT, signal.SIGTERM, *requeue_signals)
            self._previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}
        self.install_handlers()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        for timer in self._timers.values():
            timer.cancel()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if exception_type is None:
            self.deliver_signals(self.pending.copy())
        else:  # a scheduler's SIGTERM can make the objective raise, and the job must still be requeued
            self.deliver_signals([number for number in self.pending if number in _REQUEUE_SIGNALS])

    def install_handlers(self) -> None:
        """Install the deferring handlers. Call again after a library such as Ray has replaced them."""
        for number in self._previous_handlers:
            signal.signal(number, self._defer_signal)

    def deliver_signals(self, signal_numbers: Iterable[int]) -> None:
        """Deliver those of `signal_numbers` that are still pending."""
        for number in signal_numbers:
            if number not in self.pending:
                continue
            self.pending.remove(number)
            timer = self._timers.pop(number, None)
            if timer is not None:
                timer.cancel()
            handler = self._previous_handlers[number]
            if not callable(handler):
                raise SignalInterrupt(number)
            handler(number, None)

    def _defer_signal(self, number: int, frame: FrameType | None) -> None:
        if number not in self.pending:
            self.pending.append(number)
            if number in _REQUEUE_SIGNALS:
                self._schedule_repeat(number)
        elif number != signal.SIGTERM:  # a repeated Ctrl-C or requeue signal is delivered immediately
            self.deliver_signals([number])

    def _schedule_repeat(self, number: int) -> None:
        """Send the signal `number` again after the timeout, which interrupts a long step."""
        arguments = (threading.main_thread().ident, number)
        self._timers[number] = threading.Timer(_REQUEUE_TIMEOUT_SECONDS, signal.pthread_kill, arguments)
        self._timers[number].start()
