"""Compiles a fused objective together with the decoding of its points and each run's data."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torchswarm.compiler.frontend.trace import (
    PLACEHOLDER_BATCH_SIZES,
    build_for_any_batch_size,
    trace_function,
)
from torchswarm.compiler.ir import arrays
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.compiler.ir.schedule import require_independent_rows, schedule_loops
from torchswarm.compiler.runtime.dispatch import COMPILED_BACKENDS, get_backend, get_driver
from torchswarm.compiler.runtime.steps import TensorBinding
from torchswarm.compiler.runtime.verification import CompiledFunction, sample_indices, verify_compiled
from torchswarm.objectives.fused import MAX_VERIFIED_POINTS, POINTS_BUFFER, Fused
from torchswarm.objectives.objective import Objective
from torchswarm.problem.data import Data
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.space.space import Space
from torchswarm.swarm.settings import Settings


class DecodingProgram:
    """The loops from one run's positions to its costs.

    Attributes:
        inputs: Tensors [runs, ...] that the loops read: the limits of the points, and the data.
    """

    def __init__(self, fused: Fused, space: Space, data: Data | None, settings: Settings) -> None:
        self._fused = fused
        self._space = space
        self._data = data
        self._variables = space.domain.structured_variables
        self._particle_count = settings.particles
        self._dtype = settings.dtype
        tensors = [space.minimum.expand(settings.runs, -1), space.maximum.expand(settings.runs, -1)]
        if data is not None:
            tensors += data.tensors
        self.inputs = {f"input{index}": tensor for index, tensor in enumerate(tensors)}
        domain = space.domain
        # All that a trace depends on, beside the function.
        self._cache_key = (
            settings.particles,
            domain.is_integer.tobytes(),
            domain.is_logarithmic.tobytes(),
            domain.variables and domain.variables.names,
            data and (data.keys, data.is_container),
            *[(tensor.shape[1:], tensor.dtype) for tensor in tensors],
        )

    @classmethod
    def from_objective(
        cls, objective: Objective, space: Space, data: Data | None, settings: Settings
    ) -> DecodingProgram | None:
        """None unless `objective` is a fused function that takes batches of tensors."""
        fused = objective.fused if isinstance(objective, FunctionAdapter) else objective
        if not isinstance(fused, Fused) or objective.traces is None:
            return None
        return cls(fused, space, data, settings)

    def get_program(self, backend: str) -> LoopProgram | None:
        """None if the function must run in eager torch."""
        if backend not in COMPILED_BACKENDS:
            return None
        self._fused.check_dimensions(self._space.dim)
        return self._fused.traces.get_or_build(self._fused, self._cache_key, self._trace)

    def verify(self, positions: Tensor, box_width: Tensor) -> None:
        """The program takes whole runs, so `positions` [runs, n, D] are repeated to fill a sample of runs."""
        device = positions.device
        backend = get_backend(device)
        runs = sample_indices(len(positions), max(2, MAX_VERIFIED_POINTS // self._particle_count), device)
        inputs = {name: tensor[runs] for name, tensor in self.inputs.items()}
        particles = torch.arange(self._particle_count, device=device) % positions.shape[1]

        def run_compiled(program: LoopProgram, sample: Tensor) -> Tensor:
            costs = sample.new_empty(sample.shape[:-1] + self._fused.value_shape)
            slots = {
                name: TensorBinding(tensor)
                for name, tensor in {
                    POINTS_BUFFER: sample,
                    self._fused.output_buffer: costs,
                    **inputs,
                }.items()
            }
            is_active = torch.ones_like(runs, dtype=torch.int32)
            driver = get_driver(backend)
            driver.create_launcher([program], slots, is_active, self._particle_count)()
            return costs

        def get_compiled() -> CompiledFunction | None:
            program = self.get_program(backend)
            if program is None:
                return None
            return CompiledFunction(functools.partial(run_compiled, program), program.code.nodes)

        def run_eagerly(sample: Tensor) -> Tensor:
            if self._data is not None:
                return self._compute_costs(sample, *inputs.values())
            single_runs = [tensor.split(1) for tensor in (sample, *inputs.values())]
            return torch.cat([self._compute_costs(*run) for run in zip(*single_runs, strict=True)])

        sample = positions[runs[:, None], particles]
        scale = box_width.expand_as(positions)[runs, :1]
        verify_compiled(self._fused.traces, get_compiled, run_eagerly, sample, scale)

    def _compute_costs(self, positions: Tensor, minimum: Tensor, maximum: Tensor, *rows: Tensor) -> Tensor:
        """Maps positions [runs, n, D] to costs [runs, n]."""
        if self._space.is_identity:
            points = positions.clone()
        else:
            points = self._space.decode(positions, minimum[:, None], maximum[:, None])
        if self._variables is None and self._data is None:
            return self._fused.reference(points)
        data_arguments = []
        if self._data is None:
            points = points.flatten(0, 1)
        else:
            data_arguments.append(self._data.pack([row.clone() for row in rows]))
        x = points if self._variables is None else self._variables.to_columns(points)
        costs = self._fused.function(x, *data_arguments)
        batch_shape = points.shape[:-1]
        value_shape = self._fused.value_shape
        if getattr(costs, "shape", None) not in (
            (*batch_shape, *value_shape),
            (*batch_shape, self._fused.objective_count),
        ):
            raise TraceError("the function does not give one cost for each point")
        return costs.reshape(positions.shape[:-1] + value_shape)

    def _trace(self) -> LoopProgram:
        if self._data is not None:  # a kernel shows the function one run at a time
            build_for_any_batch_size(self._require_independent_runs)
        return self._schedule(1, self._particle_count, self._particle_count)

    def _require_independent_runs(self, run_count: int) -> bool:
        program = self._schedule(run_count, 2, run_count)
        try:
            return bool(require_independent_rows(program))
        except TraceError:
            raise TraceError("the function mixes the runs of its batch") from None

    def _schedule(self, run_count: int, point_count: int, row_count: int) -> LoopProgram:
        positions = Array((run_count, point_count, self._space.dim), self._dtype, name=POINTS_BUFFER)
        inputs = [
            Array((run_count, *tensor.shape[1:]), tensor.dtype, name=name)
            for name, tensor in self.inputs.items()
        ]
        costs = trace_function(
            self._compute_costs, positions, *inputs, batch_size=max(run_count, PLACEHOLDER_BATCH_SIZES[0])
        )
        shape = (run_count, point_count, *self._fused.value_shape)
        output = Array(shape, self._dtype, name=self._fused.output_buffer)
        return schedule_loops({output: arrays.cast(costs, self._dtype)}, row_count)
