"""Turns a stack of photon-counting images into maps of the fluorescence lifetime, with error bars."""

import matplotlib.figure
import numpy as np
import torch
from torch import Tensor

import torchswarm as ts

IMAGE_SIZE = 64
TIMES = torch.linspace(0, 8, 16, dtype=torch.float64)  # ns


def predict_counts(times: Tensor, amplitude: Tensor, lifetime: Tensor, background: Tensor) -> Tensor:
    return amplitude * torch.exp(-times / lifetime) + background


# Simulate frames [time, height, width] of a cell whose lifetime peaks at its center.
coordinates = torch.linspace(-1, 1, IMAGE_SIZE, dtype=torch.float64)
squared_radii = coordinates[:, None] ** 2 + coordinates**2
true_lifetimes = 1 + 2 * torch.exp(-4 * squared_radii)
true_amplitudes = 2000 * torch.exp(-squared_radii)
mean_counts = predict_counts(TIMES[:, None, None], true_amplitudes, true_lifetimes, torch.tensor(50.0))
frames = np.random.default_rng(0).poisson(mean_counts.numpy()).astype(float)
frames[3, 10, :] = np.nan  # a missing scan line

# The samples go on the last axis, and every map of the result has the image's shape.
bounds = {"amplitude": (0, 5000), "lifetime": (0.1, 10), "background": (0, 500)}
result = ts.curve_fit(predict_counts, TIMES, np.moveaxis(frames, 0, -1), bounds, loss="poisson")

errors = (result.x["lifetime"] - true_lifetimes).abs()
coverage = (errors < 1.96 * result.x_stderr["lifetime"]).double().mean()
print(f"The 95% intervals cover the true lifetime in {coverage:.1%} of the pixels.")
assert 0.94 < coverage < 0.96

figure = matplotlib.figure.Figure(figsize=(11, 6), layout="constrained")
for name, (value_axes, error_axes) in zip(bounds, figure.subplots(2, len(bounds)).T, strict=True):
    figure.colorbar(value_axes.imshow(result.x[name].numpy()), label=name)
    figure.colorbar(error_axes.imshow(result.x_stderr[name].numpy()), label=f"standard error of {name}")
figure.savefig("parameter_maps.png")
print("The maps are in parameter_maps.png.")
