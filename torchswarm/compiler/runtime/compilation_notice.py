"""Tells the user, once per process, that compilation is the cause of a delay."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
log.propagate = False  # the notice is for the console, and does not belong in a run's log

_NOTICE_DELAY_SECONDS = 1.0  # chosen empirically

_elapsed_seconds = 0.0  # in the current series of compilations
_last_end_time = 0.0
_is_notice_logged = False


@contextlib.contextmanager
def notify_if_slow() -> Iterator[None]:
    """Logs the notice if the block takes long. The durations of blocks in quick succession add up."""
    global _elapsed_seconds, _last_end_time
    start_time = time.monotonic()
    if start_time - _last_end_time >= _NOTICE_DELAY_SECONDS:
        _elapsed_seconds = 0.0
    timer = threading.Timer(_NOTICE_DELAY_SECONDS - _elapsed_seconds, _log_notice)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        _last_end_time = time.monotonic()
        _elapsed_seconds += _last_end_time - start_time


def _log_notice() -> None:
    global _is_notice_logged
    if not _is_notice_logged:
        _is_notice_logged = True
        log.warning("torchswarm is compiling kernels. They are cached on disk, so this happens only once.")
