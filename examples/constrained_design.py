"""Finds the lightest tank that holds exactly 10 m³ at 2 MPa, with a plate thickness in whole millimeters.

The tank is a cylinder with two hemispherical ends. Its radius and its length are in meters.
"""

import math

import torch
from torch import Tensor

import torchswarm as ts

VOLUME = 10  # m³
PRESSURE = 2e6  # Pa
MAX_STRESS = 140e6  # Pa
DENSITY = 7850  # kg/m³
MAX_TOTAL_LENGTH = 6  # m
MIN_CYLINDER_LENGTH = 2  # m

Design = dict[str, Tensor]  # each variable's values, for a batch of designs


def compute_mass(design: Design) -> Tensor:
    """Return the mass in metric tons."""
    radius = design["radius"]
    surface_area = 2 * math.pi * radius * design["length"] + 4 * math.pi * radius**2
    return DENSITY * surface_area * design["thickness"] / 1e6


def compute_inequalities(design: Design) -> Tensor:
    """Return three values per design, which are all at most 0 if the design is feasible."""
    hoop_stress = PRESSURE * design["radius"] / (design["thickness"] / 1000)
    total_length = design["length"] + 2 * design["radius"]
    inequalities = [
        hoop_stress / MAX_STRESS - 1,
        total_length - MAX_TOTAL_LENGTH,
        MIN_CYLINDER_LENGTH - design["length"],
    ]
    return torch.stack(inequalities, -1)


def compute_volume_error(design: Design) -> Tensor:
    radius = design["radius"]
    return math.pi * radius**2 * (design["length"] + 4 / 3 * radius) - VOLUME


space = {"radius": ts.Real(0.2, 2), "length": ts.Real(0, 10), "thickness": ts.Integer(4, 40)}
result = ts.minimize(
    compute_mass,
    space,
    constraints=compute_inequalities,
    equalities=compute_volume_error,
    max_evaluations=20_000,
)
print(result.x, f"{result.fun:.3f} t")
assert result.success
assert result.x["thickness"] == 11
