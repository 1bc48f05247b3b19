"""Expresses operators in simpler ones, where torch has no decomposition or its own would merge axes.

A decomposition takes its operator's arguments, under torch's own parameter names.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchswarm import torch_internals
from torchswarm.compiler.frontend import linear_algebra
from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.ir.scalars import TraceError

Axes = int | list[int] | tuple[int, ...] | None

_MAX_PAIRWISE_LENGTH = 1024  # sorts and cumulative sums take quadratic time; chosen empirically
# By the value of torch's `reduction` argument: none, mean and sum.
_LOSS_REDUCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (torch.clone, torch.mean, torch.sum)
# By dtype: the magnitude beyond which `hypot` scales its operands, and the factor.
_HYPOT_SCALING = {torch.float32: (2.0**50, 2.0**100), torch.float64: (2.0**500, 2.0**600)}


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    result = make_index_range(1, tensors[0]).new_zeros(shape, dtype=dtype)  # traced, so it takes no memory
    start = 0
    for tensor in tensors:
        destination = result.narrow(dim, start, tensor.shape[dim])
        if destination.shape != tensor.shape:
            raise TraceError(
                f"the function concatenates the shapes {list(tensors[0].shape)} and {list(tensor.shape)}"
            )
        destination.copy_(tensor)
        start += tensor.shape[dim]
    return result


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _count_reduced_elements(x: Tensor, dim: Axes) -> int:
    if isinstance(dim, int):
        return x.shape[dim]
    return math.prod(x.shape[axis] for axis in dim or range(x.ndim))


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) / _count_reduced_elements(x, dim)


def _compute_dispersion(
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
    *,
    take_root: bool,
) -> Tensor:
    """Returns the variance, or with `take_root` the standard deviation.

    Torch accumulates in float64, where the square of a float32 can't overflow.
    """
    if isinstance(dim, bool):  # the overload `var(x, unbiased)`
        unbiased = dim
        dim = None
    if correction is None:
        correction = int(unbiased)
    values = x.double()
    deviations = values - _mean(values, dim, keepdim=True)
    degrees_of_freedom = max(_count_reduced_elements(x, dim) - correction, 0)
    variance = (deviations**2).sum(dim, keepdim) / degrees_of_freedom
    return (variance.sqrt() if take_root else variance).to(x.dtype)


def _compute_dispersion_and_mean(
    x: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    axes = None if isinstance(dim, bool) else dim
    return _compute_dispersion(x, dim, unbiased, keepdim, **options), _mean(x, axes, keepdim)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if ord == math.inf:
        return x.abs().amax(dim or [], keepdim)
    if ord == -math.inf:
        return x.abs().amin(dim or [], keepdim)
    if ord == 0:
        return (x != 0).sum(dim, keepdim, dtype=x.dtype)
    magnitudes = x if ord == 2 else x.abs()
    return (magnitudes**ord).sum(dim, keepdim) ** (1 / ord)


def _make_axis_indices(x: Tensor, dim: int) -> Tensor:
    """Returns each element's index along the axis `dim`, in a shape that broadcasts with `x`."""
    trailing_axis_count = x.ndim - 1 - dim % x.ndim
    return make_index_range(x.shape[dim], x).view(-1, *[1] * trailing_axis_count)


def _find_extreme_index(
    reduce_axis: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    """`argmax` or `argmin`, for `reduce_axis` equal to `amax` or `amin`. The first match or NaN wins."""
    if dim is None:
        shape = [1] * x.ndim if keepdim else []
        return _find_extreme_index(reduce_axis, x.flatten(), 0).view(shape)
    is_extreme = (x == reduce_axis(x, dim, True)) | x.isnan()
    candidates = _make_axis_indices(x, dim).masked_fill(~is_extreme, torch.iinfo(torch.int32).max)
    return candidates.amin(dim, keepdim).long()


def _find_extreme(
    reduce_axis: Callable[..., Tensor],
    compare_elements: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The three overloads of `max` or `min`: of two tensors, of all elements, and along an axis."""
    if isinstance(dim, Tensor):
        return compare_elements(x, dim)
    if dim is None:
        return reduce_axis(x)
    return reduce_axis(x, dim, keepdim), _find_extreme_index(reduce_axis, x, dim, keepdim)


def _validate_pairwise_length(length: int, operation: str) -> None:
    if length > _MAX_PAIRWISE_LENGTH:
        raise TraceError(f"the {operation} has {length} values; kernels support {_MAX_PAIRWISE_LENGTH}")


def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Ranks each value by counting the values that precede it. The sort is stable, and NaN is largest."""
    _validate_pairwise_length(x.shape[dim], "sort")
    rows = x.movedim(dim, -1)
    indices = _make_axis_indices(rows, -1)
    # In these matrices, the entry [i, j] compares the value i (`other`) with the value j (`current`).
    current = rows[..., None, :]
    other = rows[..., None]
    smaller, larger = (current, other) if descending else (other, current)
    is_tie = (current == other) | (current.isnan() & other.isnan())
    precedes = (smaller < larger) | (larger.isnan() & ~is_tie) | (is_tie & (indices[:, None] < indices))
    ranks = precedes.sum(-2, dtype=torch.int32)
    inverse_ranks = (indices[:, None] * (ranks[..., None] == indices)).sum(-2, dtype=torch.int32)
    order = inverse_ranks.long().movedim(-1, dim)
    return x.gather(dim, order), order


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    values, indices = _sort(x, dim, descending=largest)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def _compute_cumulative(
    reduce_axis: Callable[..., Tensor], identity: int, x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    """`cumsum` or `cumprod`, as a reduction of a triangular matrix whose other entries are `identity`."""
    _validate_pairwise_length(x.shape[dim], "cumulative sum or product")
    rows = x.movedim(dim, -1)
    indices = _make_axis_indices(rows, -1)
    triangle = rows[..., None].masked_fill(indices[:, None] > indices, identity)
    return reduce_axis(triangle, -2, dtype=dtype).movedim(-1, dim)


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    leading_slices = (slice(None),) * (dim % x.ndim)
    indices: tuple[slice | Tensor, ...] = (*leading_slices, index.view(-1))
    return x[indices]


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Tensor:
    """Supports the two forms with static shapes: one value under a mask, and one row at a computed index."""
    index = indices[0]
    if len(indices) == 1 and index is not None and not accumulate:
        if index.dtype == torch.bool and value.ndim == 0:
            mask = index.view(*index.shape, *[1] * (x.ndim - index.ndim))
            return torch.where(mask, value.to(x.dtype), x)
        if index.dtype != torch.bool and index.ndim == 0:
            mask = _make_axis_indices(x, 0) == index % len(x)
            return torch.where(mask, value.to(x.dtype), x)
    raise TraceError("the function writes to several computed indices")


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    fill_value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(mask, fill_value, x)


def _fill(x: Tensor, value: Tensor | float) -> Tensor:
    return _masked_fill(x, torch.ones_like(x, dtype=torch.bool), value)


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    """Scales by a power of two, which is exact, where a square would overflow or underflow."""
    largest = torch.maximum(x.abs(), y.abs())
    limit, factor = _HYPOT_SCALING[largest.dtype]
    scale = torch.ones_like(largest).masked_fill(largest > limit, 1 / factor)
    scale = scale.masked_fill(largest < 1 / limit, factor)
    length = ((x * scale).square() + (y * scale).square()).sqrt() / scale
    return length.masked_fill(x.isinf() | y.isinf(), math.inf)


def _linspace(start: Tensor | float, end: Tensor | float, steps: int, **options: object) -> Tensor:
    """Torch's own decomposition returns a scalar for `steps=1`."""
    decomposition = torch_internals.find_decomposition(torch.ops.aten.linspace.Tensor_Tensor)
    if decomposition is None:
        raise TraceError("kernels do not support the operation 'linspace'")
    return decomposition(start, end, steps, **options).reshape(steps)


def _soft_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """Torch's own decomposition promotes to the dtype of `target`, unlike its kernel."""
    losses = (-x * target).to(x.dtype).exp().log1p()
    return _LOSS_REDUCTIONS[reduction](losses)


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    """The result has the dtype of `x`, whatever the dtype of `target`."""
    distance = (x - target).abs()
    losses = torch.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))
    return _LOSS_REDUCTIONS[reduction](losses.to(x.dtype))


# Torch's decompositions of these operators treat NaN or infinities differently from its kernels.
INEXACT_DECOMPOSITIONS = frozenset(
    {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"}
    | {"grid_sampler_2d", "multi_margin_loss", "multilabel_margin_loss_forward"}
)

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    # Linear algebra
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), linear_algebra.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), linear_algebra.addmm),
    "linear": linear_algebra.linear,
    "einsum": linear_algebra.einsum,
    "linalg_solve": linear_algebra.solve,
    "linalg_inv": linear_algebra.inv,
    "linalg_det": linear_algebra.det,
    "linalg_cholesky": linear_algebra.cholesky,
    "linalg_cross": linear_algebra.cross,
    # Reductions, sorts and scans
    "mean": _mean,
    "var": functools.partial(_compute_dispersion, take_root=False),
    "std": functools.partial(_compute_dispersion, take_root=True),
    "var_mean": functools.partial(_compute_dispersion_and_mean, take_root=False),
    "std_mean": functools.partial(_compute_dispersion_and_mean, take_root=True),
    "linalg_vector_norm": _vector_norm,
    "argmax": functools.partial(_find_extreme_index, torch.amax),
    "argmin": functools.partial(_find_extreme_index, torch.amin),
    "max": functools.partial(_find_extreme, torch.amax, torch.maximum),
    "min": functools.partial(_find_extreme, torch.amin, torch.minimum),
    "sort": _sort,
    "topk": _topk,
    "cumsum": functools.partial(_compute_cumulative, torch.sum, 0),
    "cumprod": functools.partial(_compute_cumulative, torch.prod, 1),
    # Indexing and copies
    "cat": _cat,
    "stack": _stack,
    "flip": _flip,
    "index_select": _index_select,
    "index_put": _index_put,
    "masked_fill": _masked_fill,
    "fill": _fill,
    "zero": torch.zeros_like,
    "copy": lambda x, source, non_blocking=False: source,
    "_unsafe_view": lambda x, shape: x.view(shape),
    # Element-wise functions and losses
    "hypot": _hypot,
    "exp2": lambda x: 2.0**x,
    "linspace": _linspace,
    "huber_loss": _huber_loss,
    "soft_margin_loss": _soft_margin_loss,
}
