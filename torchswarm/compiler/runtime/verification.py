"""Compares compiled code with the eager function that it was traced from, and replaces it where they differ.

Two values agree if they differ by no more than the eager value does between neighboring inputs. That allows
for cancellation, ill-conditioning and discontinuities, which a fixed tolerance would report as errors.

A strict comparison comes first. If it fails, the function is traced again, which is harmless: a stale trace
then gives other values, and rounding does not. A new trace is disabled only if it fails a loose comparison.

A search compares its objective on a few points at the start, and on the result (a sample, with very many
runs). That costs about two eager calls, which no budget counts. A repeated search calls its callbacks again
and gets a new `max_time`. At a discontinuity, `fun` may be the value on either side.

A simulator is compared over two steps, from states along an episode. A function that is called directly, as
in ask and tell, is compared at calls 1, 8, 64 and so on.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.ir.scalars import Node
from torchswarm.compiler.runtime.trace_cache import TraceCache

log = logging.getLogger(__name__)

# These constants were chosen empirically.
_MAX_PYTHON_COMPARISONS = 64  # up to this many values, Python compares faster than torch
_NEIGHBOR_PAIR_COUNT = 4  # pairs of opposite perturbations of each input
_SPREAD_FACTOR = 4  # by which a difference may exceed the largest difference between neighbors
_DISTANT_RADIUS = 0.25  # relative distance at which eager values show the magnitude of the function's terms
_ROUNDING_EPSILONS = 16  # the error that cancellation may leave, in machine epsilons of that magnitude
# By dtype. A tolerance is relative to the value, and to the scale of each input.
_STRICT_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5}
_LOOSE_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3}


class CompiledFunction(NamedTuple):
    """A function that runs a kernel, with the nodes that show whether the kernel rounds to float32."""

    function: Callable[[Tensor], Tensor]
    nodes: Sequence[Node]


def sample_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Returns at most `count` evenly spaced indices into `length` rows, with the first and the last."""
    count = min(count, length)
    return torch.arange(count, device=device) * (length - 1) // max(count - 1, 1)


@functools.lru_cache(64)
@torch.inference_mode(False)
def get_fractions(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns fixed pseudo-random numbers in [0, 1), which callers must not write to."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=dtype, device="cpu").to(device)


@disable_autocast
def verify_compiled(
    traces: TraceCache[Any],
    get_compiled: Callable[[], CompiledFunction | None],
    eager: Callable[[Tensor], Tensor],
    inputs: Tensor,
    scale: Tensor | float = 1.0,
    *,
    has_absolute_errors: bool = False,
) -> None:
    """Ensures that `get_compiled` returns either None or a function that agrees with `eager` on `inputs`.

    Args:
        traces: The cache that `get_compiled` reads. Its `mismatch_count` increases if the cached code did not
            agree.
        get_compiled: Returns the compiled function, or None if there is none.
        eager: The reference. Like the compiled function, it maps inputs [..., D] to values [...] or [..., k].
        inputs: The points at which the functions are compared.
        scale: The width of the range of each of the D inputs.
        has_absolute_errors: Whether a value near 0 may have the error of a typical value. The tolerance for
            each of the k outputs is then at least that of its median magnitude over the inputs, and at least
            the rounding error of the largest such median.
    """
    compiled = get_compiled()
    if compiled is None:
        return
    find_mismatch = functools.partial(
        _find_mismatch, eager=eager, inputs=inputs, scale=scale, has_absolute_errors=has_absolute_errors
    )
    actual = compiled.function(inputs)
    if find_mismatch(actual, compiled.nodes, strict=True) is None:
        return
    traces.clear()
    compiled = get_compiled()
    if compiled is None:  # `traces` has logged the reason
        traces.mismatch_count += 1
        return
    retraced = compiled.function(inputs)
    if mismatch := find_mismatch(retraced, compiled.nodes, strict=False):
        traces.disable(mismatch)
    elif not torch.allclose(retraced, actual, rtol=0, atol=0, equal_nan=True):
        log.info("%s was traced again, as its compiled code no longer matched eager torch.", traces.name)
        traces.mismatch_count += 1


def _find_mismatch(
    actual: Tensor,
    nodes: Sequence[Node],
    *,
    eager: Callable[[Tensor], Tensor],
    inputs: Tensor,
    scale: Tensor | float,
    has_absolute_errors: bool,
    strict: bool,
) -> str | None:
    """Returns a description of the first value in `actual` that rounding does not explain, or None."""
    try:
        expected = eager(inputs)
    except Exception as error:
        if not actual.isfinite().all():  # a kernel reports a singular matrix or an invalid index this way
            return None
        return f"the compiled code gives finite values where eager torch raises {error!r}"
    tolerances = _STRICT_TOLERANCES if strict else _LOOSE_TOLERANCES
    if actual.numel() <= _MAX_PYTHON_COMPARISONS:
        pairs = zip(actual.flatten().tolist(), expected.flatten().tolist(), strict=True)
        if all(math.isclose(first, second, rel_tol=tolerances[inputs.dtype]) for first, second in pairs):
            return None
    uses_float32 = any(node.dtype == torch.float32 for node in nodes)
    precision = torch.float32 if uses_float32 else inputs.dtype
    tolerance = tolerances[precision]
    expected = expected.detach().to(actual)
    agrees = torch.isclose(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
    if has_absolute_errors:
        magnitudes = expected.flatten(0, -2).abs().nanmedian(0).values.nan_to_num(0, 0)
        # An output may be 0 up to rounding at every input, as a cost of saturated actions is.
        epsilon = torch.finfo(inputs.dtype if strict else precision).eps
        rounding_error = _ROUNDING_EPSILONS * epsilon * magnitudes.amax()
        agrees |= (actual - expected).abs() <= torch.maximum(tolerance * magnitudes, rounding_error)
    if agrees.all():
        return None

    extent = inputs.abs() + scale
    neighbors = _evaluate_neighbors(eager, inputs, tolerance * extent)
    if neighbors is None:
        return None  # the inputs are within rounding of the edge of the function's domain
    allowance = _SPREAD_FACTOR * (neighbors - expected).abs().nan_to_num(0, 0).amax(0)
    distant_values = None if strict else _evaluate_neighbors(eager, inputs, _DISTANT_RADIUS * extent)
    if distant_values is not None:
        magnitude = distant_values.abs().nanmedian(0).values.nan_to_num(0, 0)
        allowance = allowance + _ROUNDING_EPSILONS * torch.finfo(precision).eps * magnitude
    agrees |= (actual - expected).abs() <= allowance
    # The order of operations decides whether an overflow or the edge of a domain gives inf or NaN.
    crosses_domain = (neighbors.isfinite() == actual.isfinite()).any(0) & (actual != -expected)
    agrees |= crosses_domain & ~(actual.isfinite() & expected.isfinite())
    if agrees.all():
        return None
    index = tuple((~agrees).nonzero()[0].tolist())
    return f"the compiled code gives {actual[index].item()} where eager torch gives {expected[index].item()}"


def _evaluate_neighbors(eager: Callable[[Tensor], Tensor], inputs: Tensor, radius: Tensor) -> Tensor | None:
    """Returns the values [neighbors, ...] within `radius` of `inputs`, or None if `eager` raises there."""
    fractions = get_fractions((_NEIGHBOR_PAIR_COUNT, inputs.shape[-1]), inputs.dtype, inputs.device)
    directions = torch.cos(math.pi * fractions)  # mostly near ±1
    try:
        values = [eager(inputs + radius * direction) for direction in (*directions, *-directions)]
    except Exception:
        return None
    return torch.stack(values).detach().to(inputs)
