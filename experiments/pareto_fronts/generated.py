"""Random problems, on which the search's constants were chosen, in a prototype of the search.

A problem maps some variables to a point of a front, and adds or multiplies a distance, which is a random
function of the other variables. Its optimum may depend on the point of the front, and all variables may be
mixed by a rotation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from experiments.pareto_fronts.cases import score_front

# Each maps offsets [n, variables] from the optimum to distances, which are about 1 for random points.
DISTANCE_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sphere": lambda z: 8 * (z**2).mean(1),
    "cone": lambda z: 3 * np.abs(z).mean(1),
    "root": lambda z: 2 * np.sqrt(np.abs(z)).mean(1),
    "ellipsoid": lambda z: (z**2 * np.geomspace(0.4, 40, z.shape[1])).mean(1),
    "ripples": lambda z: (4 * z**2 + 0.5 * (1 - np.cos(40 * z))).mean(1),
    "rastrigin": lambda z: (30 * z**2 + 3 * (1 - np.cos(50 * z)))[:, :7].sum(1),
    "chain": lambda z: 3 * (np.diff(z) ** 2).sum(1) / z.shape[1] + (z**2).mean(1),
    "maximum": lambda z: 1.5 * np.abs(z).max(1),
}
# With "grouped", several variables set each coordinate of the front. With "bounded", some optima are bounds.
LAYOUTS = ("plain", "grouped", "bounded", "curved", "warped", "rotated")


class GeneratedProblem(NamedTuple):
    """A function of the unit cube. The first variables are the P that select a point of the front."""

    function_name: str
    layout: str
    optimum: np.ndarray  # [D − P]
    slopes: np.ndarray  # [P, D − P]: how the optimum depends on the first variables
    rotation: np.ndarray  # [D, D]
    scales: np.ndarray  # [K]: the true front spans 0 to these
    amplitude: float  # of the distance
    norm: float  # the front is a sphere in this norm
    bias: float  # an exponent that concentrates random points in a part of the front
    warp: float  # how much that exponent depends on the other variables
    is_additive: bool
    is_inverted: bool

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Maps points [n, D] to values [n, K]."""
        points = (points - 0.5) @ self.rotation + 0.5
        positions, others = np.split(points, [len(self.slopes)], 1)
        positions = positions.clip(0, 1)
        offsets = others - self.optimum - np.sin(3 * positions - 1.5) @ self.slopes
        distance = self.amplitude * DISTANCE_FUNCTIONS[self.function_name](offsets)[:, None]
        exponent = self.bias * np.exp(self.warp * offsets.mean(1, keepdims=True))
        fractions = positions.reshape(len(points), len(self.scales) - 1, -1).mean(2) ** exponent
        ones = np.ones_like(distance)
        simplex = np.cumprod(np.hstack([ones, 1 - fractions]), 1) * np.hstack([fractions, ones])
        front = simplex / (simplex**self.norm).sum(1, keepdims=True) ** (1 / self.norm)
        if self.is_inverted:
            front = 1 - front
        return self.scales * (front + distance if self.is_additive else front * (1 + distance))

    def score_front(self, values: np.ndarray) -> float:
        return score_front(values / self.scales)


def generate_problems(objective_count: int, dim: int, seed: int) -> list[GeneratedProblem]:
    """Returns a problem for each distance function and layout."""
    rng = np.random.default_rng([objective_count, dim, seed])
    combinations = itertools.product(DISTANCE_FUNCTIONS, LAYOUTS)
    return [_generate_problem(*names, objective_count, dim, rng) for names in combinations]


def _generate_problem(
    function_name: str, layout: str, objective_count: int, dim: int, rng: np.random.Generator
) -> GeneratedProblem:
    max_group_size = max(1, dim // 3 // (objective_count - 1))
    group_size = 1
    if layout in ("grouped", "warped"):
        group_size = int(rng.integers(min(2, max_group_size), min(4, max_group_size), endpoint=True))
    position_count = (objective_count - 1) * group_size
    optimum = rng.uniform(0.15, 0.85, dim - position_count)
    rotation = np.eye(dim)
    if layout == "bounded":
        optimum = np.where(rng.random(len(optimum)) < 0.5, optimum.round(), optimum)
    if layout == "rotated":
        optimum = 0.5 + (optimum - 0.5) / 3
        rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    return GeneratedProblem(
        function_name,
        layout,
        optimum,
        slopes=rng.uniform(-0.15, 0.15, (position_count, len(optimum))) * (layout == "curved"),
        rotation=rotation,
        scales=10 ** rng.uniform(-2, 2, objective_count),
        amplitude=10 ** rng.uniform(-0.9, 0.5),
        norm=rng.choice([0.5, 1, 2, 2, 3]),
        bias=float(rng.choice([1, 1, 1, 3, 20 if layout == "plain" else 1])),
        warp=6.0 * (layout == "warped"),
        is_additive=rng.random() < 0.5,
        is_inverted=rng.random() < 0.15,
    )
