"""Synthetic functions with constraints, discrete variables, open bounds or noise.

Each variant keeps the minimum 0. All ranges and probabilities in this module were chosen empirically.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchswarm.objectives.fused import Fused
from torchswarm.objectives.objective import Objective
from torchswarm.problem.constraints import ConstraintSet, LinearSystem
from torchswarm.problem.function_adapter import CallConvention
from torchswarm.problem.problem import Problem
from torchswarm.space.variables import Choice, Integer, Real, Variable
from torchswarm.swarm.engine import Engine
from torchswarm.training.problems.distributions import draw_bernoulli, draw_log_uniform, draw_weighted
from torchswarm.training.problems.synthetic_functions import Bounds, SyntheticFunction, draw_function

_MAX_ACTIVE_CONSTRAINTS = 8
_MAX_INACTIVE_CONSTRAINTS = 3
_MAX_EQUALITIES = 3
_EQUALITY_ERROR_FLOOR = 1e-5  # per unit of the equalities' multipliers; their tolerance blurs the minimum

_REAL_TYPE, _INTEGER_TYPE, _CHOICE_TYPE = range(3)
# A row is drawn for each problem. It holds the probabilities of the three types of variable.
_TYPE_PROBABILITIES = np.array([[1, 0, 0], [0.5, 0.3, 0.2], [0.5, 0.3, 0.2], [0, 0.7, 0.3]])
_MAX_CHOICES = 12  # values of one categorical variable

_NOISE_MODEL_WEIGHTS = {"additive": 0.45, "multiplicative": 0.4, "outliers": 0.15}
_OUTLIER_THRESHOLD = 0.2  # a point is an outlier if the magnitude of a normal sample is below this


class ConstrainedFunction(Objective):
    """A random synthetic function with random linear or quadratic constraints.

    The cost is the synthetic function minus positive multiples of the constraints that are active at its
    optimum, so no feasible point costs less than 0. The equalities are the first of the active constraints.

    Attributes:
        error_floor: The uncertainty of the minimum that follows from the tolerance of the equalities.
    """

    def __init__(self, rng: Generator, bounds: Bounds) -> None:
        low, high = bounds
        dim = len(low)
        function = draw_function(rng, bounds, allow_special_cases=False, is_smooth=draw_bernoulli(rng, 0.6))
        self._unconstrained_cost = Fused(function)
        self._optimum = function.optimum
        self._widths = high - low

        active_count = int(rng.integers(1, min(dim, _MAX_ACTIVE_CONSTRAINTS) + 1))
        inactive_count = int(rng.integers(_MAX_INACTIVE_CONSTRAINTS + 1))
        constraint_count = active_count + inactive_count
        equality_count = _draw_equality_count(rng, dim, active_count)
        is_quadratic = draw_bernoulli(rng, 0.7)

        shape = (dim, constraint_count)
        normals = rng.normal(size=shape)
        normals *= (rng.random(shape) < 0.6) | np.eye(*shape, dtype=bool)  # sparse
        curvatures = rng.normal(size=shape) + rng.choice([0, 2], constraint_count)
        curvatures *= rng.uniform(0, 1, constraint_count)
        if not is_quadratic:
            curvatures.fill(0)
        margins = np.append(np.zeros(active_count), rng.uniform(0.05, 1, inactive_count))
        multipliers = draw_log_uniform(rng, 0.01, 10) * rng.uniform(0.1, 1, constraint_count) / active_count
        multipliers[active_count:] = 0
        scales = draw_log_uniform(rng, 1, 1e3) ** rng.uniform(-1, 1, constraint_count)
        scales[:equality_count] = 1

        self._equality_count = equality_count
        self._normals = torch.from_numpy(normals)  # [D, C]
        self._curvatures = torch.from_numpy(curvatures)  # [D, C]
        self._margins = torch.from_numpy(margins)  # [C]: minus each constraint's value at the optimum
        self._multipliers = torch.from_numpy(multipliers)  # [C]
        self._scales = torch.from_numpy(scales)  # [C]: of the values that the swarm receives

        self._linear_equalities: LinearSystem | None = None
        if equality_count and not is_quadratic:  # the swarm meets these exactly, by projection
            matrix = (self._normals[:, :equality_count] / self._widths[:, None]).T.contiguous()
            self._linear_equalities = LinearSystem(matrix, matrix @ self._optimum)
            self.error_floor = 0.0
        else:
            self.error_floor = _EQUALITY_ERROR_FLOOR * float(multipliers[:equality_count].sum())

    def __call__(self, points: Tensor) -> Tensor:
        costs = self._unconstrained_cost(points)
        return costs - self._compute_constraints(points) @ self._multipliers.to(points)

    def add_constraints(self, problem: Problem) -> Problem:
        """Returns a copy of `problem`, whose objective is this function, with the constraints."""
        inequalities = []
        if self._equality_count < len(self._margins):
            inequalities.append(self._compute_inequalities)
        equalities = []
        if self._equality_count and self._linear_equalities is None:
            equalities.append(self._compute_equalities)
        convention = CallConvention(vectorized=True, numpy=False)
        constraints = ConstraintSet(inequalities, equalities, problem.domain, convention)
        return replace(problem, constraints=constraints or None, linear_equalities=self._linear_equalities)

    def _compute_constraints(self, points: Tensor) -> Tensor:
        offsets = (points - self._optimum.to(points)) / self._widths.to(points)
        linear_terms = offsets @ self._normals.to(points)
        quadratic_terms = offsets.square() @ self._curvatures.to(points)
        return linear_terms + quadratic_terms - self._margins.to(points)

    def _compute_scaled_constraints(self, points: Tensor) -> Tensor:
        return self._compute_constraints(points) * self._scales.to(points)

    def _compute_equalities(self, points: Tensor) -> Tensor:
        return self._compute_scaled_constraints(points)[:, : self._equality_count]

    def _compute_inequalities(self, points: Tensor) -> Tensor:
        return self._compute_scaled_constraints(points)[:, self._equality_count :]


def _draw_equality_count(rng: Generator, dim: int, active_count: int) -> int:
    if dim == 1:
        return 0
    count = int(rng.integers(1, min(active_count, dim - 1, _MAX_EQUALITIES) + 1))
    return count if draw_bernoulli(rng, 0.45) else 0


@dataclass(frozen=True)
class DiscreteFunction:
    """A synthetic function whose integer variables are rounded, and whose categorical ones are permuted."""

    continuous_function: SyntheticFunction
    variable_types: Tensor  # [D]: `_REAL_TYPE`, `_INTEGER_TYPE` or `_CHOICE_TYPE`
    choice_values: Tensor  # [D, _MAX_CHOICES]: the coordinate that each index of a choice stands for

    def __call__(self, x: Tensor) -> Tensor:
        variable_types = self.variable_types.to(x.device)
        choice_values = self.choice_values.to(x)
        rounded = x.round()
        variable_indices = torch.arange(len(choice_values), device=x.device)
        chosen = choice_values[variable_indices, rounded.clamp(0, _MAX_CHOICES - 1).long()]
        numeric = rounded.where(variable_types == _INTEGER_TYPE, x)
        return self.continuous_function(chosen.where(variable_types == _CHOICE_TYPE, numeric))


def draw_discrete_function(rng: Generator, dim: int) -> tuple[DiscreteFunction, list[Variable]]:
    """Draws a function of real, integer and categorical variables, and their declarations."""
    variable_types = rng.choice(3, dim, p=rng.choice(_TYPE_PROBABILITIES))
    is_choice = variable_types == _CHOICE_TYPE
    choice_sizes = rng.integers(2, _MAX_CHOICES + 1, dim)
    numeric_sizes = (2 * 50 ** rng.random(dim)).round()  # log-uniform from 2 to 100
    sizes = np.where(is_choice, choice_sizes, numeric_sizes)

    choice_values = np.zeros((dim, _MAX_CHOICES))
    for index in np.flatnonzero(is_choice):
        permutation = rng.permutation(int(sizes[index]))
        # A position on the upper bound can round up beyond the last index, so the last value is repeated.
        choice_values[index] = np.pad(permutation, (0, _MAX_CHOICES - len(permutation)), mode="edge")

    function = draw_function(
        rng,
        (torch.zeros(dim, dtype=torch.float64), torch.from_numpy(sizes - 1.0)),
        allow_special_cases=False,
        integer_mask=variable_types != _REAL_TYPE,
        rotation_probability=0.35,
    )
    variables = [
        _declare_variable(int(variable_type), int(size))
        for variable_type, size in zip(variable_types, sizes, strict=True)
    ]
    return DiscreteFunction(
        function, torch.from_numpy(variable_types), torch.from_numpy(choice_values)
    ), variables


def _declare_variable(variable_type: int, size: int) -> Variable:
    if variable_type == _CHOICE_TYPE:
        return Choice(range(size))
    if variable_type == _INTEGER_TYPE:
        return Integer(0, size - 1)
    return Real(0, size - 1)


def draw_unbounded_function(
    rng: Generator, dim: int
) -> tuple[SyntheticFunction, np.ndarray, np.ndarray | None]:
    """Draws a function, bounds [D, 2] that are open or far wider than its features, and `x0` if open."""
    scale = draw_log_uniform(rng, 1, 1e3)
    allows_negative = draw_bernoulli(rng, 0.5)
    if draw_bernoulli(rng, 0.5):
        limit = math.inf
        x0 = scale * draw_log_uniform(rng, 0.01, 10) * rng.uniform(0.3, 1, dim)
    else:
        limit = scale * draw_log_uniform(rng, 10, 1e10)
        x0 = None

    high = torch.full((dim,), scale, dtype=torch.float64)
    low = -high if allows_negative else torch.zeros_like(high)
    function = draw_function(rng, (low, high), allow_special_cases=False)
    interval = (-limit if allows_negative else 0.0, limit)
    return function, np.tile(interval, (dim, 1)), x0


class NoisyFunction(Objective):
    """`objective` with one of three noise models: additive, multiplicative, or rare and huge outliers."""

    def __init__(self, rng: Generator, objective: Objective) -> None:
        self._objective = objective
        self._noise_model = draw_weighted(rng, _NOISE_MODEL_WEIGHTS)
        if self._noise_model == "additive":
            self._noise_level = draw_log_uniform(rng, 1e-5, 0.3)
        else:
            self._noise_level = draw_log_uniform(rng, 0.01, 1)
        self._generator = torch.Generator().manual_seed(int(rng.integers(2**31)))

    def __call__(self, points: Tensor) -> Tensor:
        costs = self._objective(points)
        samples, divisors = torch.randn(2, len(points), dtype=costs.dtype, generator=self._generator).to(
            costs
        )
        if self._noise_model == "multiplicative":
            return costs * (self._noise_level * samples).exp()
        if self._noise_model == "outliers":
            samples = samples / divisors * (divisors.abs() < _OUTLIER_THRESHOLD)
        return costs + self._noise_level * samples

    def compute_noise_free_cost(self, engine: Engine) -> Tensor:
        """Returns the cost [R] of the point that won each run's last comparison."""
        assert engine.state.reevaluation is not None
        return self._objective(engine.state.reevaluation.incumbent)
