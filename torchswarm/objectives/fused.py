"""Compiles a torch objective into a kernel, with eager torch as the fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.frontend.trace import build_for_any_batch_size, trace_function
from torchswarm.compiler.ir import arrays
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.compiler.ir.schedule import require_independent_rows, schedule_loops
from torchswarm.compiler.runtime.dispatch import (
    COMPILED_BACKENDS,
    get_backend,
    get_driver,
    is_kernel_compatible,
)
from torchswarm.compiler.runtime.trace_cache import TraceCache
from torchswarm.compiler.runtime.verification import CompiledFunction, sample_indices, verify_compiled
from torchswarm.objectives.objective import Objective

# The names of the buffers that a program reads and writes. They equal the names in a swarm's state.
POINTS_BUFFER = "position"
COSTS_BUFFER = "cost"
VALUES_BUFFER = "objective_values"  # in place of the costs, with several objectives
MAX_VERIFIED_POINTS = 2**11  # eager torch needs far more memory than a kernel; chosen empirically
_VERIFICATION_SAMPLE_SIZE = 6  # evenly spaced points that are verified in a direct call; chosen empirically


class Fused(Objective):
    """Maps points [..., D] to costs [...], in a kernel if possible, and otherwise in eager torch.

    Args:
        function: A torch function from points [n, D] to costs [n].
        name: The objective's name in messages. The default is the name of `function`.
    """

    is_rowwise = False  # a kernel skips stopped runs by itself

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        if not callable(function):
            raise TypeError(f"the function to fuse must be callable, not {function!r:.80}")
        function_name = str(getattr(function, "__name__", type(function).__name__))
        self.function = function
        self.name: str = name or function_name.strip("_")
        self.traces: TraceCache[LoopProgram] = TraceCache(self.name)
        self._variants: dict[int, Fused] = {}  # by the number of objectives

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of the result for one point."""
        return () if self.objective_count == 1 else (self.objective_count,)

    @property
    def output_buffer(self) -> str:
        return COSTS_BUFFER if self.objective_count == 1 else VALUES_BUFFER

    def with_objectives(self, count: int) -> Fused:
        """Returns the same function, expected to give `count` values for each point."""
        if count == self.objective_count:
            return self
        if count not in self._variants:
            variant = Fused(self.function, self.name)
            variant.objective_count = count
            self._variants[count] = variant
        return self._variants[count]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def __call__(self, x: Tensor | ArrayLike) -> Tensor:
        """Returns the costs [...] of the points `x` [..., D]. Non-float input becomes float64."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            x = torch.as_tensor(x, dtype=torch.float64)
        if x.ndim == 0:
            raise ValueError(f"{self.name} takes points of shape [..., D], but got a scalar")
        with self.traces.enter_search():
            program = self._find_program(x)
            if program and x.numel() and self.traces.is_verification_due((x.shape[-1], x.dtype)):
                self.verify(self._select_verification_points(program, x))
                program = self._find_program(x)  # verification may have replaced or disabled the program
        if program is None:
            return disable_autocast(self.reference)(x)
        return self._run_program(program, x)

    def reference(self, x: Tensor) -> Tensor:
        """Returns the costs of the points `x` in eager torch, on any device and with gradients."""
        points = x.reshape(-1, x.shape[-1]).clone()  # the function may write to its argument
        costs = torch.as_tensor(self.function(points), dtype=x.dtype, device=x.device)
        point_count = len(points)
        if self.objective_count > 1:
            shape = (point_count, self.objective_count)
            if costs.shape != shape:
                raise ValueError(f"{self.name} must return shape {list(shape)}, not {list(costs.shape)}")
        elif costs.shape not in ((point_count,), (point_count, 1)):
            raise ValueError(
                f"{self.name} must return shape {[point_count]}, one per point, not {list(costs.shape)}"
            )
        return costs.reshape(x.shape[:-1] + self.value_shape)

    def verify(self, points: Tensor, scale: Tensor | float = 1.0) -> None:
        """Compares the kernel with eager torch at `points`, or at a sample of a large batch of runs."""
        if self.traces.is_trusted:
            return
        if points.numel() > MAX_VERIFIED_POINTS * points.shape[-1]:
            runs = sample_indices(len(points), MAX_VERIFIED_POINTS // points.shape[1], points.device)
            scale = torch.as_tensor(scale, device=points.device).expand_as(points)[runs]
            points = points[runs]

        def get_compiled() -> CompiledFunction | None:
            program = self._find_program(points)
            if program is None:
                return None
            return CompiledFunction(functools.partial(self._run_program, program), program.code.nodes)

        verify_compiled(self.traces, get_compiled, self.reference, points, scale)

    def check_dimensions(self, dim: int) -> None:
        """Raises `ValueError` if the objective is not defined for points with `dim` coordinates."""
        if dim < 1:
            raise ValueError(f"{self.name} needs 1 or more dimensions, but got {dim}")

    def get_program(self, dim: int, dtype: torch.dtype, backend: str) -> LoopProgram | None:
        """Returns the program for the function's current state, or None if the function must run eagerly."""
        self.check_dimensions(dim)
        if backend not in COMPILED_BACKENDS:
            return None
        return self.traces.get_or_build(self, (dim, dtype), self._build_program, dim, dtype)

    def count_gpu_operations(self, dim: int, dtype: torch.dtype) -> int | None:
        program = self.get_program(dim, dtype, "triton")
        if program is None:
            return None
        return max(program.work.per_row - dim, 0)

    def _find_program(self, points: Tensor) -> LoopProgram | None:
        backend = get_backend(points.device) if is_kernel_compatible(points) else "eager"
        return self.get_program(points.shape[-1], points.dtype, backend)

    def _build_program(self, dim: int, dtype: torch.dtype) -> LoopProgram:
        def build_for_batch_size(batch_size: int) -> LoopProgram:
            points = Array((batch_size, dim), dtype, name=POINTS_BUFFER)
            costs = trace_function(self.reference, points, batch_size=batch_size)
            shape = (batch_size, *self.value_shape)
            if not isinstance(costs, Array) or costs.shape != shape:
                raise TraceError("the function does not return one cost for each point")
            outputs = {Array(shape, dtype, name=self.output_buffer): arrays.cast(costs, dtype)}
            return require_independent_rows(schedule_loops(outputs, batch_size, only_rows=True))

        return build_for_any_batch_size(build_for_batch_size, LoopProgram.is_equivalent)

    def _run_program(self, program: LoopProgram, points: Tensor) -> Tensor:
        """Returns the costs [...] that `program` computes for `points` [..., D], with no verification."""
        batch_shape = points.shape[:-1]
        costs = points.new_empty(batch_shape + self.value_shape)
        if costs.numel():
            tensors = {POINTS_BUFFER: points.contiguous(), self.output_buffer: costs}
            get_driver(get_backend(points.device)).run_once(program, batch_shape.numel(), tensors)
        return costs

    def _select_verification_points(self, program: LoopProgram, points: Tensor) -> Tensor:
        """Returns a sample of `points`, with the lowest and highest cost, one of which a search keeps."""
        rows = points.detach().reshape(-1, points.shape[-1])
        costs = self._run_program(program, rows).nan_to_num().view(len(rows), -1)
        sampled_indices = sample_indices(len(rows), _VERIFICATION_SAMPLE_SIZE, rows.device)
        return rows[torch.cat([costs.argmin(0), costs.argmax(0), sampled_indices])]


def fuse(function: Callable[..., Tensor]) -> Fused:
    """Compiles a torch `function` from points [n, D] to costs [n], so that it runs in the swarm's kernel.

    `function` may use tensor constants, indexing, reductions over a point, matrix products and small linear
    solves. A function that can't be fused runs in eager torch, and the reason is logged.

    `function` is traced again when a number, tensor or attribute that it reads changes. Files and
    `os.environ` are read once per search, or once per iteration with a callback. The result's `reference(x)`
    is the eager version, with gradients. With constraints or choices, the objective runs as a separate
    kernel.

    A kernel can't raise: a singular `solve` or an out-of-range index gives a non-finite value, and in a move
    the index is clamped.
    """
    return function if isinstance(function, Fused) else Fused(function)
