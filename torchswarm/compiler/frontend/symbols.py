"""The tensors on which a function is traced. They have a shape and a dtype, but no memory."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from torchswarm import torch_internals
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.indexing import Layout
from torchswarm.compiler.ir.scalars import TraceError

_CPU = torch.device("cpu")


class Tracer(Protocol):
    """The interface of a trace in progress."""

    failures: list[Exception]  # any entry invalidates the trace

    def to_array(self, tensor: Tensor) -> Array:
        """Returns the contents of `tensor` at this point of the trace."""


active_tracer: ContextVar[Tracer | None] = ContextVar("active_tracer", default=None)


@dataclass
class TracedStorage:
    """The contents that a tensor shares with its views. An in-place write replaces `array`."""

    array: Array


class Symbol(Tensor):
    """A view of a `TracedStorage`, which is valid only during the trace that created it."""

    traced_storage: TracedStorage
    failures: list[Exception]  # of the trace that created this tensor

    __torch_function__ = torch_internals.DISABLED_TORCH_FUNCTION

    @classmethod
    def from_storage(cls, storage: TracedStorage, layout: Layout) -> Symbol:
        tracer = active_tracer.get()
        assert tracer is not None
        symbol = torch_internals.make_wrapper_tensor(cls, *layout, dtype=storage.array.dtype, device=_CPU)
        symbol.traced_storage = storage
        symbol.failures = tracer.failures
        return symbol

    @classmethod
    def from_array(cls, array: Array) -> Symbol:
        return cls.from_storage(TracedStorage(array), Layout.from_shape(array.shape))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]  # torch documents a classmethod, but declares a function
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Torch calls this only if no tracer intercepts the operator."""
        error = TraceError("a traced tensor was used after its fused function returned, or in another thread")
        for leaf in records.get_leaves(args).values():
            if isinstance(leaf, Symbol):
                leaf.failures.append(error)
        raise error

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced tensor {list(self.shape)} of {self.dtype}>"

    def __getitem__(self, key: Any) -> Tensor:
        """Converts a traced scalar index to a gather, because torch would read the index's value."""
        indices = key if isinstance(key, tuple) else (key,)
        for position, index in enumerate(indices):
            if isinstance(index, Symbol) and index.ndim == 0 and index.dtype != torch.bool:
                leading = indices[:position]
                trailing = indices[position + 1 :]
                if any(item is ... for item in leading):
                    axis = self.ndim - 1 - sum(item is not None for item in trailing)
                else:
                    axis = sum(item is not None for item in leading)
                selected = torch.ops.aten.index(self, [None] * axis + [index])
                return selected[leading + trailing]
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Symbol) and key.ndim == 0:
            self.index_put_((key,), torch.as_tensor(value, dtype=self.dtype))
        else:
            super().__setitem__(key, value)
