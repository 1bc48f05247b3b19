"""Selects the implementation of the local fits, and verifies a compiled one against the user's function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.scalars import Node
from torchswarm.compiler.runtime.dispatch import COMPILED_BACKENDS, get_backend, get_backend_module
from torchswarm.compiler.runtime.trace_cache import TraceCache
from torchswarm.compiler.runtime.verification import CompiledFunction, sample_indices, verify_compiled
from torchswarm.fitting.eager import EagerSolver
from torchswarm.fitting.jacobians import Differentiator, select_differentiator
from torchswarm.fitting.levenberg_marquardt import Layout, Outcome, Task
from torchswarm.fitting.losses import Loss
from torchswarm.fitting.model import Model
from torchswarm.fitting.observations import Observations
from torchswarm.fitting.parameters import Box
from torchswarm.fitting.starts import generate_starts
from torchswarm.fitting.tracing import trace_model

_MAX_CACHED_FUNCTIONS = 32  # whose traces are kept between calls; chosen empirically
_PROBE_COUNT = 3  # the fits of a chunk on which two implementations are compared; chosen empirically


class _Kernel(NamedTuple):
    run: Callable[[Tensor, Tensor, Tensor], Tensor]  # a back end's `FitKernel`
    nodes: tuple[Node, ...]
    has_kinks: bool


@dataclass(frozen=True)
class _FunctionKey:
    """Compares functions by identity, since a callable object may be unhashable."""

    identity: int
    name: str
    function: object = field(compare=False)  # stays alive, so that no other function gets its identity


@functools.lru_cache(_MAX_CACHED_FUNCTIONS)
def _get_trace_cache(key: _FunctionKey) -> TraceCache[_Kernel]:
    return TraceCache(key.name)


class Stage(NamedTuple):
    """The settings of a `Task` that all fits share."""

    initial_damping: float
    tolerance: float
    max_evaluations: int


@dataclass(frozen=True)
class LocalSolver:
    """Runs local fits on one chunk of fits.

    Attributes:
        run_tasks: Maps `Task`s and their fits' indices to `Outcome`s.
        has_kinks: Whether a trace has shown that the model is defined piecewise.
    """

    layout: Layout
    box: Box
    run_tasks: Callable[[Tensor, Tensor], Tensor]
    has_kinks: bool = False

    def solve(
        self, fit_indices: Tensor, starts: Tensor, stage: Stage, best_costs: Tensor | None = None
    ) -> Tensor:
        """Returns the `Outcome`s [fits, k, width] from `starts` [fits or 1, k, P].

        A start that can't improve on its fit's entry in `best_costs` may end before it has converged.
        """
        layout = self.layout
        fit_count = len(fit_indices)
        start_count = starts.shape[1]
        tasks = starts.new_empty(fit_count, start_count, layout.get_width(Task))
        task = layout.split_columns(Task, tasks)
        box = self.box.select_fits(fit_indices)
        task.start.copy_(starts)
        task.lower.copy_(box.lower[:, None])
        task.upper.copy_(box.upper[:, None])
        task.initial_damping.fill_(stage.initial_damping)
        task.tolerance.fill_(stage.tolerance)
        task.max_evaluations.fill_(stage.max_evaluations)
        if best_costs is None:
            task.best_known_cost.fill_(math.inf)
        else:
            task.best_known_cost.copy_(best_costs[:, None, None])
        task_fit_indices = fit_indices[:, None].expand(-1, start_count).contiguous().view(-1)
        outcomes = self.run_tasks(tasks.flatten(0, 1), task_fit_indices)
        return outcomes.view(fit_count, start_count, layout.get_width(Outcome))


class SolverFactory:
    """Builds the solvers of one call.

    Attributes:
        traces: The kernels of the model's function. Its `mismatch_count` shows a failed verification.
    """

    def __init__(self, model: Model, layout: Layout, device: torch.device) -> None:
        self._model = model
        self._layout = layout
        self._device = device
        self._backend = get_backend(device)
        self._trace_key = (type(model), model.get_trace_key(), layout.parameter_count, self._backend, device)
        self._differentiate: Differentiator | None = None
        self.traces = _get_trace_cache(_FunctionKey(id(model.function), model.name, model.function))

    def build_solver(self, loss: Loss, observations: Observations, box: Box) -> LocalSolver:
        """Returns a compiled solver if possible, and otherwise an eager one."""
        kernel = self._find_kernel(loss, observations)
        if kernel is not None:
            run_tasks = functools.partial(kernel.run, observations.concatenate_columns())
            return LocalSolver(self._layout, box, run_tasks, kernel.has_kinks)
        if self._differentiate is None:
            self._differentiate = self._select_differentiator(observations, box)
        solver = EagerSolver(self._layout, self._differentiate, loss, self._model.sample_order, observations)
        return LocalSolver(self._layout, box, solver)

    def verify_kernel(self, loss: Loss, observations: Observations, box: Box, results: Tensor) -> None:
        """Compares the compiled and the eager cost at one start and a few of the `results` [fits, P].

        A kernel that differs is replaced.
        """
        if self._find_kernel(loss, observations) is None:
            return
        sampled = sample_indices(len(results), _PROBE_COUNT, self._device)
        fit_indices = torch.cat([sampled[:1], sampled])
        probed = observations.select_fits(fit_indices)
        probed_box = box.select_fits(fit_indices)
        probed_points = torch.cat([box.first_start[:1], results[sampled]])

        def compute_eager_costs(points: Tensor) -> Tensor:
            predictions = self._model.predict_each(points, probed.inputs)
            return loss.compute_terms(predictions, probed.values, probed.weights).cost.sum(-1)

        def compute_compiled_costs(kernel: _Kernel, points: Tensor) -> Tensor:
            run_tasks = functools.partial(kernel.run, probed.concatenate_columns())
            solver = LocalSolver(self._layout, probed_box, run_tasks)
            rows = torch.arange(len(points), device=points.device)
            outcomes = solver.solve(rows, points[:, None], Stage(1, 0, max_evaluations=1))
            return self._layout.get_costs(outcomes)[:, 0]

        def get_compiled() -> CompiledFunction | None:
            kernel = self._find_kernel(loss, observations)
            return kernel and CompiledFunction(
                functools.partial(compute_compiled_costs, kernel), kernel.nodes
            )

        verify_compiled(self.traces, get_compiled, compute_eager_costs, probed_points, scale=0.0)

    def _select_differentiator(self, observations: Observations, box: Box) -> Differentiator:
        """Probes a few fits, or one fit repeatedly, each at a different start."""
        fit_indices = sample_indices(len(observations.values), _PROBE_COUNT, self._device)
        fit_indices = fit_indices.repeat(_PROBE_COUNT)[:_PROBE_COUNT]
        box = box.select_fits(fit_indices)
        starts = generate_starts(box, range(_PROBE_COUNT), seed=0).expand(_PROBE_COUNT, -1, -1)
        inputs = observations.select_fits(fit_indices).inputs
        return select_differentiator(
            self._model, starts.diagonal().T.contiguous(), inputs, box.lower, box.upper
        )

    def _find_kernel(self, loss: Loss, observations: Observations) -> _Kernel | None:
        if self._model.is_numpy or self._backend not in COMPILED_BACKENDS:
            return None
        shapes = [
            (name, tensor.shape[1:], tensor.dtype)
            for name, tensor in records.get_leaves(observations).items()
        ]
        key = (self._trace_key, loss, *shapes)
        return self.traces.get_or_build(self._model.function, key, self._build_kernel, loss, observations)

    def _build_kernel(self, loss: Loss, observations: Observations) -> _Kernel:
        traced = trace_model(self._model, loss, self._layout.parameter_count, observations)
        kernel_class = get_backend_module(self._backend, "fitting", "kernel").FitKernel
        return _Kernel(kernel_class(traced, self._device), traced.program.nodes, traced.has_kinks)
