"""Selects the Triton backend's `EpisodeKernel` for a network."""

from __future__ import annotations

import torch

from torchswarm.policies.cuda.fused import build_thread_kernel, build_tile_kernel
from torchswarm.policies.cuda.registers import fits_one_thread, plan_tiles
from torchswarm.policies.cuda.stepwise import StepwiseEpisodeKernel
from torchswarm.policies.kernel import EpisodeKernel
from torchswarm.policies.transition import PolicyTransition


def build_kernel(transition: PolicyTransition, dtype: torch.dtype) -> EpisodeKernel:
    """The entry point that `compile_episode_kernel` calls.

    The choice must not depend on the batch, because the kernels round differently.
    """
    if fits_one_thread(transition, dtype):
        return build_thread_kernel(transition, dtype)
    plan = plan_tiles(transition, dtype)
    if plan is not None:
        return build_tile_kernel(transition, dtype, plan)
    return StepwiseEpisodeKernel(transition, dtype)
