"""Isolates traces and the library's own arithmetic from a caller's `torch.autocast` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from torchswarm.torch_internals import may_autocast_be_enabled


def _get_device_types() -> tuple[str, ...]:
    """Returns the device types of this build of torch that support autocast."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.amp.is_autocast_available(accelerator.type):
        return ("cpu",)
    return ("cpu", accelerator.type)


_DEVICE_TYPES = _get_device_types()


def disable_autocast[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorates `function` to run with autocast off, for every device type, in the calling thread."""

    @functools.wraps(function)
    def call_without_autocast(*args: P.args, **kwargs: P.kwargs) -> T:
        if not may_autocast_be_enabled():
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*args, **kwargs)

    return call_without_autocast
