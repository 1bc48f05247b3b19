"""The generated simulators on which the controller of policy search trains."""

import numpy as np
import pytest
import torch

import torchswarm as ts
from torchswarm.training.problems.synthetic_simulators import (
    draw_balancer,
    draw_boat,
    draw_crawler,
    draw_hopper,
    draw_reacher,
)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "draw_simulator", [draw_balancer, draw_boat, draw_crawler, draw_hopper, draw_reacher]
)
def test_simulator_compiles_and_its_return_depends_on_policy(draw_simulator, seed):
    task = ts.PolicyTask(draw_simulator(np.random.default_rng(seed)), (), episodes=1, steps=10)
    assert task.rollout.get_kernel("llvm", torch.float32)

    weights = torch.randn(8, task.dim, generator=torch.Generator().manual_seed(0))
    with ts.use_backend("eager"):
        assert task(weights).std() > 0
