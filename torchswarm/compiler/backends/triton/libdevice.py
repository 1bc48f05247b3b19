"""CUDA's math library, which is accurate to a few ulp for every argument and propagates NaN.

Triton's own float32 `/`, `sqrt` and `exp` are less accurate. Triton's interpreter has no libdevice, so under
the interpreter the functions are emulated with torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as cuda_libdevice

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


def _emulate_fma(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(z, x, y)


# The libdevice functions that torch provides under another name.
_TORCH_EQUIVALENTS: dict[str, Callable[..., torch.Tensor]] = {
    "div_rn": torch.div,
    "mul_rn": torch.mul,
    "fma_rn": _emulate_fma,
    "sqrt_rn": torch.sqrt,
    "rint": torch.round,
}


def _call_torch_function(function: Callable[..., torch.Tensor], *operands: tl.tensor) -> tl.tensor:
    """Applies `function` to tensors of the interpreter, whose handles hold NumPy arrays."""
    template = operands[0]
    for operand in operands[1:]:
        template, _ = tl.broadcast(template, operand)
    result = function(*(torch.from_numpy(operand.handle.data.copy()) for operand in operands))
    handle_type = type(template.handle)
    return tl.tensor(handle_type(result.numpy(), template.dtype), template.type)


class _EmulatedLibdevice:
    """Replaces the `libdevice` module under the interpreter."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = _TORCH_EQUIVALENTS[name] if name in _TORCH_EQUIVALENTS else getattr(torch, name)
        return functools.partial(_call_torch_function, function)


libdevice = _EmulatedLibdevice() if IS_INTERPRETED else cuda_libdevice
