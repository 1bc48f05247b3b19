"""Suspends Python's cyclic garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disables automatic collections inside the block, and then restores the previous setting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
