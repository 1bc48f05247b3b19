"""Tunes the hyperparameters of kernel ridge regression on a validation set, in 80 evaluations."""

from typing import Any

import torch
from torch import Tensor

import torchswarm as ts

SAMPLE_COUNT = 300
TRAINING_COUNT = 200  # the remaining samples are the validation set
FEATURE_COUNT = 5
KERNELS = {
    "gaussian": lambda distance: (-(distance**2)).exp(),
    "laplace": lambda distance: (-distance).exp(),
    "cauchy": lambda distance: 1 / (1 + distance**2),
}

# The targets depend on the first two features only.
generator = torch.Generator().manual_seed(0)
inputs = 4 * torch.rand(SAMPLE_COUNT, FEATURE_COUNT, dtype=torch.float64, generator=generator)
targets = inputs[:, 0].sin() * inputs[:, 1] + 0.1 * torch.randn(SAMPLE_COUNT, generator=generator)


def compute_validation_error(params: dict[str, Any]) -> Tensor:
    """Fit the training set with one set of hyperparameters, and return the validation mean squared error."""
    features = inputs[:, : params["feature_count"]] / params["length_scale"]
    distances = torch.cdist(features, features[:TRAINING_COUNT])
    kernel_matrix = KERNELS[params["kernel"]](distances)
    regularized_matrix = kernel_matrix[:TRAINING_COUNT] + params["ridge"] * torch.eye(TRAINING_COUNT)
    weights = torch.linalg.solve(regularized_matrix, targets[:TRAINING_COUNT])
    predictions = kernel_matrix[TRAINING_COUNT:] @ weights
    return (predictions - targets[TRAINING_COUNT:]).square().mean()


space = {
    "kernel": ts.Choice(list(KERNELS)),
    "length_scale": ts.Real(0.01, 100, log=True),
    "ridge": ts.Real(1e-8, 10, log=True),
    "feature_count": ts.Integer(1, FEATURE_COUNT),
}
result = ts.minimize(compute_validation_error, space, vectorized=False, max_evaluations=80)
print(result.x, result.fun)
assert result.x["feature_count"] == 2
assert result.fun < 0.015
