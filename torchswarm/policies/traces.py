"""Traces the parts of a step that surround an MLP's matrix products, which each backend implements itself."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.trace import build_for_any_batch_size
from torchswarm.compiler.frontend.unroll import unroll_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import Node
from torchswarm.policies.networks import MLPNetwork
from torchswarm.policies.networks.layers import ACTIVATIONS
from torchswarm.policies.transition import EpisodeState, PolicyTransition, TracedProgram


class StepTraces(NamedTuple):
    """The scalar programs of one step, in the order in which they run."""

    observation: TracedProgram  # `PolicyTransition.compute_inputs`, converted to the kernel's dtype
    activation: TracedProgram  # of one hidden unit, in the inner dtype
    step: TracedProgram  # `PolicyTransition.apply_outputs`

    @property
    def simulator_nodes(self) -> tuple[Node, ...]:
        """The value of `EpisodeKernel.nodes`."""
        return self.observation.program.nodes + self.step.program.nodes


def trace_step(transition: PolicyTransition, dtype: torch.dtype) -> StepTraces:
    """Raises `TraceError` if the simulator cannot be traced."""
    network = transition.network
    assert isinstance(network, MLPNetwork)

    def compute_inputs(episode: EpisodeState) -> tuple[Tensor, ...]:
        return tuple(component.to(dtype) for component in transition.compute_inputs(episode))

    inner_dtype = transition.get_inner_dtype(dtype)
    apply_outputs = functools.partial(transition.apply_outputs, tanh_dtype=inner_dtype)
    return StepTraces(
        observation=transition.trace_function(compute_inputs, dtype),
        activation=_trace_activation(network.activation, inner_dtype),
        step=transition.trace_function(
            apply_outputs, dtype, inputs=network.sizes[0], outputs=network.sizes[-1]
        ),
    )


@functools.cache
def _trace_activation(name: str, dtype: torch.dtype) -> TracedProgram:
    def trace_for_batch(batch_size: int) -> TracedProgram:
        return TracedProgram(
            *unroll_function(ACTIVATIONS[name], {"x": Array((batch_size,), dtype)}, batch_size)
        )

    return build_for_any_batch_size(trace_for_batch)
