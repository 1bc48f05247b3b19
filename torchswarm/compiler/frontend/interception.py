"""Intercepts a traced function's Python-level calls into torch, some of which never reach the dispatcher."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.torch_internals import AUTOGRAD_MODULES, FORWARDING_MODULES

# These methods access memory without calling an operator.
_MEMORY_READERS = frozenset(
    {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
    | {Tensor.untyped_storage, Tensor.storage, Tensor.__reduce_ex__, Tensor.apply_, Tensor.map_}
)


def _find_calling_module(frame: FrameType) -> str:
    """Returns the name of the module that made a call, skipping torch's wrappers and other function modes."""
    while frame.f_back is not None and (
        frame.f_globals.get("__name__") in FORWARDING_MODULES or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


class CallInterceptor(TorchFunctionMode):
    """Rejects calls that a trace can't record, and appends every exception to `failures`.

    The traced function may catch an exception and take a branch that it would not take on real tensors.
    """

    def __init__(self, is_traced: Callable[[Tensor], bool], failures: list[Exception]) -> None:
        super().__init__()
        self._is_traced = is_traced
        self._failures = failures
        self.is_library_call = False  # whether torchswarm's own code made the current call

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        module = _find_calling_module(sys._getframe())
        self.is_library_call = module.startswith("torchswarm.")
        try:
            # A trace records no autograd graph, which torch would interpret as a derivative of zero.
            if module in AUTOGRAD_MODULES or function is Tensor.backward:
                raise TraceError("the function uses autograd")
            if function in _MEMORY_READERS and self._is_traced(args[0]):
                raise TraceError(f"the function reads a traced tensor's memory with '{function.__name__}'")
            if function is Tensor.__rtruediv__ and self.is_library_call and self._is_traced(args[0]):
                return torch.div(args[1], args[0])  # torch multiplies by a reciprocal, which is slower
            return function(*args, **(kwargs or {}))
        except Exception as error:
            self._failures.append(error)
            raise
