"""Sets torch's thread count, which the CPU kernels also use, inside a block and after a fork."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_is_forked_child = False


def _disable_threads_after_fork() -> None:
    """OpenMP's threads do not survive a fork, so a parallel region in the child would deadlock."""
    global _is_forked_child
    _is_forked_child = True
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_threads_after_fork)


def get_usable_thread_count() -> int:
    """Returns torch's thread count, or 1 in a forked child process."""
    return 1 if _is_forked_child else torch.get_num_threads()


@contextmanager
def use_threads(thread_count: int | None) -> Iterator[None]:
    """Sets torch's thread count inside the block. None keeps the current count.

    With one thread, the rounding of matrix products does not depend on the number of cores.
    """
    previous_count = torch.get_num_threads()
    if _is_forked_child:
        thread_count = 1
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
