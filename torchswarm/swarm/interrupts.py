"""Defers Ctrl-C, so that an interrupt never leaves an engine's state partly updated."""

from __future__ import annotations

import _signal
import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delivers a SIGINT that arrives during the block after the block."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread receives signals
        yield
        return
    received_signals: list[int] = []
    # `signal.signal` takes ten times as long, because it looks each handler up in an enum.
    previous_handler = _signal.signal(_signal.SIGINT, lambda number, frame: received_signals.append(number))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, previous_handler)
        if received_signals:
            signal.raise_signal(signal.SIGINT)
