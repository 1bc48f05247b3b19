"""Random policy weights for tests."""

import torch


def draw_weights(task, *batch_shape, dtype=torch.float64):
    """Returns standard normal weights [*batch_shape, task.dim], from a fixed seed."""
    return torch.randn(*batch_shape, task.dim, dtype=dtype, generator=torch.Generator().manual_seed(0))
