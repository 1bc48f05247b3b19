"""An objective defined by a term per coordinate and a reduction, which the compiler can fuse."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.runtime.trace_cache import TraceCache
from torchswarm.objectives.fused import Fused
from torchswarm.threads import use_threads

_Term = Tensor | float

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


class Formula(Fused):
    """An objective `finish(reduce(term(x)))` over the last axis of a tensor [..., D], which can be compiled.

    Args:
        term: Elementwise torch operations on x. The function may also take, by name, `i` (the coordinate's
            index from 0), `dim` (D) and `following` (the next coordinate, which leaves D − 1 terms).
        reduce: "sum", "prod", "max" or "min". With several reductions, `term` returns one term for each.
        finish: A function of each reduction's result, which may also take `dim`.
        box: The conventional (low, high) bounds of every coordinate.
        argmin: The value of every coordinate at the optimum.
        name: The name used in messages and reports.
    """

    def __init__(
        self,
        term: Callable[..., _Term | Sequence[_Term]],
        reduce: str | Sequence[str] = "sum",
        finish: Callable[..., Tensor] | None = None,
        *,
        box: tuple[float, float] | None = None,
        argmin: float = 0.0,
        name: str | None = None,
    ) -> None:
        self.reduce = (reduce,) if isinstance(reduce, str) else tuple(reduce)
        if not self.reduce or set(self.reduce) - set(_REDUCTIONS):
            raise ValueError(f"reduce={reduce!r} must name one or more of {', '.join(_REDUCTIONS)}")
        if finish is None and len(self.reduce) > 1:
            raise ValueError(f"reduce={reduce!r} gives several totals, so a `finish` must combine them")
        super().__init__(term, name)
        self.finish = finish or _return_total
        self.box = box
        self.argmin = argmin
        self.optimum: Tensor | None = None  # [D]: the shifted optimum
        self.rotation: Tensor | None = None  # [D, D]: multiplies row vectors, about the optimum
        self._term_keywords = _select_parameter_names(term, "i", "dim", "following")
        self._finish_keywords = _select_parameter_names(self.finish, "dim")
        self._is_pairwise = "following" in self._term_keywords

    def check_dimensions(self, dim: int) -> None:
        min_dim = 2 if self._is_pairwise else 1
        if dim < min_dim:
            raise ValueError(f"{self.name} needs {min_dim} or more dimensions, but got {dim}")
        if self.optimum is not None and len(self.optimum) != dim:
            raise ValueError(
                f"{self.name} was shifted or rotated in {len(self.optimum)} dimensions, not {dim}"
            )

    def reference(self, x: Tensor) -> Tensor:
        """Computes the objective in eager torch, on any device, with gradients."""
        dim = x.new_full((), x.shape[-1])
        x = self._transform_points(x)
        following = x
        if self._is_pairwise:
            following = x[..., 1:].clone()
            x = x[..., :-1]
        indices = make_index_range(x.shape[-1], x).to(x.dtype)
        terms = self._compute_terms(x, following, indices, dim)

        shapes = _get_reduced_shapes(terms, x.ndim)
        if shapes and x.shape[-2] == x.shape[-1] > 1:
            # In a square batch, one total per point has the shape of one term per coordinate.
            single_point_terms = self._compute_terms(
                x[..., :1, :].clone(), following[..., :1, :], indices, dim
            )
            shapes = _get_reduced_shapes(single_point_terms, x.ndim)
        if any(shape != x.shape[-1:] for shape in shapes):
            raise ValueError(f"{self.name} must return a term per coordinate; `reduce` combines the terms")

        totals = []
        for reduction, term in zip(self.reduce, terms, strict=True):
            values = torch.as_tensor(term, dtype=x.dtype, device=x.device).expand_as(x)
            totals.append(_REDUCTIONS[reduction](values, -1))
        return self.finish(*totals, **dict.fromkeys(self._finish_keywords, dim))

    def transformed(
        self, optimum: Tensor | ArrayLike | None = None, rotation: Tensor | ArrayLike | None = None
    ) -> Formula:
        """Returns a copy with its optimum at `optimum` [D], rotated about that point by `rotation` [D, D]."""
        result = copy.copy(self)
        result.traces = TraceCache(self.name, self.traces.is_trusted)
        if optimum is not None:
            result.optimum = torch.as_tensor(optimum, dtype=torch.float64, device="cpu").clone()
        if rotation is not None:
            result.rotation = (
                torch.as_tensor(rotation, dtype=torch.float64, device="cpu").contiguous().clone()
            )
            if result.optimum is None:
                result.optimum = result.rotation.new_full(result.rotation.shape[:1], self.argmin)
        if result.optimum is None:
            return result
        if result.optimum.ndim != 1:
            raise ValueError(f"optimum must have shape [D], not {list(result.optimum.shape)}")
        dim = len(result.optimum)
        if result.rotation is not None and result.rotation.shape != (dim, dim):
            raise ValueError(f"rotation must have shape {[dim, dim]}, not {list(result.rotation.shape)}")
        return result

    def shifted(self, dim: int, seed: int = 0) -> Formula:
        """Returns a copy with its optimum drawn uniformly from the middle 80% of `box`."""
        if self.box is None:
            raise ValueError(f"{self.name} has no box to draw from: pass box=, or use transformed(optimum)")
        low, high = self.box
        fractions = torch.rand(dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        return self.transformed(optimum=low + (0.1 + 0.8 * fractions) * (high - low))

    @use_threads(1)
    def rotated(self, dim: int, seed: int = 0) -> Formula:
        """Returns a copy that is rotated about its optimum by a uniformly random orthogonal matrix."""
        normal = torch.randn(dim, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        orthogonal, triangular = torch.linalg.qr(normal)
        return self.transformed(rotation=orthogonal * triangular.diagonal().sign())

    def _transform_points(self, x: Tensor) -> Tensor:
        """Applies the shift and the rotation. The result is a new tensor, which `term` may modify."""
        if self.optimum is None:
            return x.clone()
        x = x - self.optimum.to(x)
        if self.rotation is not None:
            x = x @ self.rotation.to(x)
        return x + self.argmin

    def _compute_terms(self, x: Tensor, following: Tensor, indices: Tensor, dim: Tensor) -> tuple[_Term, ...]:
        """Calls `term` with the keywords that it declares. Returns one term per reduction."""
        available = {"i": indices, "dim": dim, "following": following}
        result = self.function(x, **{name: available[name] for name in self._term_keywords})
        terms = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(terms) != len(self.reduce):
            raise ValueError(f"{self.name} returns {len(terms)} terms for the reductions {self.reduce}")
        return terms


def _select_parameter_names(function: Callable[..., object], *names: str) -> tuple[str, ...]:
    """Returns those of `names` that are parameters of `function`."""
    if inspect.isbuiltin(function):
        return ()
    parameters = inspect.signature(function).parameters
    return tuple(name for name in names if name in parameters)


def _get_reduced_shapes(terms: Sequence[_Term], ndim: int) -> list[tuple[int, ...]]:
    """Returns the shapes of the terms that are not scalars and have fewer than `ndim` dimensions."""
    shapes = [getattr(term, "shape", ()) for term in terms]
    return [shape for shape in shapes if 0 < len(shape) < ndim]


def _return_total(total: Tensor) -> Tensor:
    """The default `finish`."""
    return total
