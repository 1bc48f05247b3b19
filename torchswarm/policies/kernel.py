"""The interface of a compiled episode loop, which `cpu/` and `cuda/` implement."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchswarm.compiler.ir.scalars import Node
from torchswarm.compiler.runtime.dispatch import get_backend_module
from torchswarm.policies.transition import InitialConditions, PolicyTransition


class RolloutBatch(NamedTuple):
    """The contiguous tensors that a kernel reads and writes. A rollout is one episode of one policy.

    The rollouts are divided into equal consecutive groups, such as the runs of a batch of searches.

    Attributes:
        weights: The policies [..., dim].
        conditions: Rollout i starts from row i modulo the number of rows.
        step_limits: int32 [groups]: the maximum number of steps in an episode.
        is_active: int32 [groups]. Where it is 0, the rollouts take no step.
        max_step_limit: An upper bound on `step_limits`, which the host can read without synchronizing.
        returns: The output [..., episodes]: the total rewards. Each policy has consecutive rollouts.
        sums: The output [rollouts, sum_count] for `EpisodeState.sums`, if the transition keeps sums.
        final_states: An optional output [rollouts, state_size].
    """

    weights: Tensor
    conditions: InitialConditions
    step_limits: Tensor
    is_active: Tensor
    max_step_limit: int
    returns: Tensor
    sums: Tensor | None = None
    final_states: Tensor | None = None

    @property
    def rollout_count(self) -> int:
        return self.returns.numel()

    @property
    def episodes_per_policy(self) -> int:
        return self.returns.shape[-1]

    @property
    def group_size(self) -> int:
        return max(1, self.rollout_count // len(self.step_limits))


class EpisodeKernel(Protocol):
    """Runs whole episodes of MLP policies in a simulator."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The traced operations."""

    def bind(self, batch: RolloutBatch) -> Callable[[], None]:
        """Returns a function that runs the rollouts on the current contents of the tensors in `batch`.

        That function allocates nothing and never waits for a GPU, so a CUDA graph can capture it.
        """


def compile_episode_kernel(transition: PolicyTransition, backend: str, dtype: torch.dtype) -> EpisodeKernel:
    """Raises `TraceError` if `backend` cannot compile `transition`."""
    return get_backend_module(backend, "policies", "episodes").build_kernel(transition, dtype)
