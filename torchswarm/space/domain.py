"""The variables and bounds of a problem, validated and independent of any dtype or device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.space.bounds import parse_bounds, parse_integer_mask
from torchswarm.space.variables import Real, Variables
from torchswarm.validation import validate_array

# A range is wide if it spans this many times its distance from 0, as (0, 1e12) does for "positive".
_WIDE_RATIO = 1e4
# Velocities and their sums may exceed the bounds by this factor without overflowing.
_OVERFLOW_MARGIN = 1e6
# The magnitude up to which an infinite bound is searched. Its cube is still finite.
_MAX_OPEN_MAGNITUDE = {torch.float32: 1e12, torch.float64: 1e100}


class Domain:
    """The set of valid points. A point is a vector of D numbers, in which a `Choice` is an index.

    Args:
        bounds: As `minimize` takes them.
        integers: The indices, or a mask, of the integer variables.
        x0: Gives the number of variables for `bounds=None` and for SciPy's scalar `Bounds`.

    Attributes:
        bounds: [D, 2], or [runs, D, 2] if `has_bounds_per_run`.
        variables: The `Real`, `Integer` and `Choice` declarations, or None for plain pairs.
        is_integer, is_logarithmic, is_choice: Masks [D].
        is_infinite: A mask in the shape of `bounds`.
    """

    def __init__(self, bounds: Any, integers: Any = None, x0: Any = None) -> None:
        self.variables = Variables.from_bounds(bounds)
        self.bounds = parse_bounds(bounds, x0) if self.variables is None else self.variables.get_bounds()
        self.dim: int = self.bounds.shape[-2]
        self.has_bounds_per_run = self.bounds.ndim == 3
        self.is_integer = parse_integer_mask(integers, self.dim)
        self.is_logarithmic = np.zeros(self.dim, bool)
        self.is_choice = np.zeros(self.dim, bool)
        if self.variables is not None:
            is_discrete = np.array([not isinstance(variable, Real) for variable in self.variables.entries])
            if (self.is_integer & ~is_discrete).any():
                raise ValueError(f"integers={integers!r} can't be set with declared variables: use Integer")
            self.is_integer = is_discrete
            self.is_logarithmic[:] = [getattr(variable, "log", False) for variable in self.variables.entries]
            self.is_choice[list(self.variables.choices)] = True
        self.is_continuous = not self.is_integer.any()
        self.needs_encoding = not self.is_continuous or bool(self.is_logarithmic.any())
        self.is_infinite = np.isinf(self.bounds)
        self.is_unbounded = bool(self.is_infinite.any())
        self._limits: dict[torch.dtype, np.ndarray] = {}
        if not (self.bounds[..., 0] <= self.bounds[..., 1]).all():
            self._reject_bounds(np.isnan(self.bounds).any(-1), "contains NaN")
            self._reject_bounds(self.bounds[..., 0] > self.bounds[..., 1], "has low above high")

    @property
    def structured_variables(self) -> Variables | None:
        """The declarations if functions get dicts or lists, and None if they get plain vectors."""
        if self.variables is None or self.variables.is_plain_vector:
            return None
        return self.variables

    def get_limits(self, dtype: torch.dtype) -> np.ndarray:
        """Returns each variable's minimum and maximum [2, ..., D], finite and representable in `dtype`."""
        if dtype not in self._limits:
            self._limits[dtype] = self._compute_limits(dtype)
        return self._limits[dtype]

    def get_wide_mask(self, dtype: torch.dtype) -> np.ndarray:
        """Marks the ranges that are so wide, relative to their distance from 0, that they mean "no bound"."""
        low, high = self.get_limits(dtype)
        if not self.is_continuous:
            low = low - 0.5 * self.is_integer
            high = high + 0.5 * self.is_integer
        distance = np.maximum(np.maximum(low, -high), 1)
        is_wide = high - low >= _WIDE_RATIO * distance
        return is_wide & ~self.is_choice & ~self.is_logarithmic

    def select_runs(self, rows: slice) -> Domain:
        """Returns the domain of some of the runs."""
        if not self.has_bounds_per_run:
            return self
        pairs = self.bounds[rows]
        return Domain(
            pairs if self.variables is None else self.variables.replace_bounds(pairs), self.is_integer
        )

    def to_user_points(self, points: Tensor) -> Any:
        """Converts `points` [..., D] to the declared form: the tensor itself, or lists of dicts or lists."""
        variables = self.structured_variables
        if variables is None:
            return points
        if points.ndim == 1:
            return variables.to_points(points[None])[0]
        if points.ndim == 2:
            return variables.to_points(points)
        return [self.to_user_points(run_points) for run_points in points]

    def get_numeric_values(self, points: Tensor) -> Tensor:
        """`points` [..., D] with the value of each numeric `Choice` in place of its index."""
        if self.variables is None or not self.variables.choices:
            return points
        values = points.to(torch.float64, copy=True)
        for index, choice in self.variables.choices.items():
            if choice.is_numeric:
                values[..., index] = choice.gather_values(values[..., index])
        return values

    def require_numeric_columns(self, matrix: np.ndarray) -> None:
        """Rejects the matrix [K, D] of a linear constraint that weights a non-numeric `Choice`."""
        if self.variables is None:
            return
        for index, choice in self.variables.choices.items():
            if matrix[:, index].any() and not choice.is_numeric:
                raise ValueError(
                    f"a linear constraint has a coefficient for {self._format_entry('bounds', (index,))}, "
                    f"a Choice whose values {list(choice.values)!r:.80} are not all numbers"
                )

    def parse_initial_points(self, x0: Any, problem_count: int | None) -> np.ndarray | None:
        """Validates `x0`, and returns it as [n, D] or [runs, n, D].

        `problem_count` is the number of runs if they have their own data or bounds. A matrix with that many
        rows then holds one point per run.
        """
        if x0 is None:
            if self.is_unbounded:
                self._reject_bounds(self.is_infinite.any(-1), "is not finite, so it needs an x0")
            return None
        array = validate_array("x0", x0 if self.variables is None else self.variables.to_vectors(x0))
        if array.ndim == 2 and len(array) == problem_count:
            points = array[:, None]
        else:
            points = np.atleast_2d(array)
        has_other_run_count = points.ndim == 3 and problem_count not in (None, len(points))
        if points.ndim > 3 or points.shape[-1] != self.dim or has_other_run_count:
            raise ValueError(
                f"x0 has shape {list(array.shape)}; expected [{self.dim}], [points, {self.dim}] or "
                f"[{problem_count or 'runs'}, points, {self.dim}]"
            )
        is_float32 = str(getattr(x0, "dtype", "")).endswith("float32")
        self._validate_initial_points(points, array.ndim, is_float32)
        return points

    def to_dict(self) -> dict[str, Any]:
        """Returns tensors and plain values."""
        return {
            "bounds": torch.from_numpy(self.bounds),
            "integers": torch.from_numpy(self.is_integer),
            "variables": None if self.variables is None else self.variables.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], bounds: Any = None) -> Domain:
        """The inverse of `to_dict`. `bounds` repeats the declaration, for choices that no file can hold."""
        if bounds is None and stored["variables"]:
            bounds = Variables.restore_declaration(stored["variables"], stored["bounds"].numpy())
        domain = cls(stored["bounds"] if bounds is None else bounds, stored["integers"])
        actual = domain.to_dict()
        if actual["variables"] != stored["variables"] or not actual["bounds"].equal(stored["bounds"]):
            raise ValueError(f"bounds={bounds!r:.80} differs from the stored bounds")
        return domain

    def _compute_limits(self, dtype: torch.dtype) -> np.ndarray:
        info = torch.finfo(dtype)
        finite = self.bounds.transpose(-1, *range(self.bounds.ndim - 1))
        max_magnitude: float | np.ndarray = info.max / _OVERFLOW_MARGIN
        if not self.is_continuous:
            max_magnitude = np.where(self.is_integer, 1 / info.eps, max_magnitude)
        if self.is_unbounded:
            open_limit = np.minimum(max_magnitude, _MAX_OPEN_MAGNITUDE[dtype])
            low = np.where(finite[0] == -np.inf, -open_limit, finite[0])
            high = np.where(finite[1] == np.inf, open_limit, finite[1])
            finite = np.stack([low, high])
        exact = finite
        if not self.is_continuous:
            rounded_inward = np.ceil(finite[0]), np.floor(finite[1])
            exact = np.where(self.is_integer, rounded_inward, finite)
        is_too_large = np.abs(finite) > max_magnitude
        if is_too_large.any() or (exact[0] > exact[1]).any():
            self._reject_bounds(is_too_large.any(0) | (finite[0] > finite[1]), f"is too large for {dtype}")
            self._reject_bounds(exact[0] > exact[1], "holds no integer")

        limits = np.array(exact, dtype=info.dtype, order="C")
        if (limits != exact).any():  # rounding to float32 must not leave the bounds
            is_outside = limits[0] < exact[0], limits[1] > exact[1]
            next_inward = np.nextafter(limits, limits[::-1])
            limits = np.where(is_outside, next_inward, limits)
            limits.sort(0)  # two adjacent floats that were both outside are now swapped
        return limits

    def _validate_initial_points(self, points: np.ndarray, x0_ndim: int, is_float32: bool) -> None:
        """Points in float32 are compared with the bounds at that precision."""
        bounds = self.bounds[:, None] if self.has_bounds_per_run else self.bounds
        low, high = np.moveaxis(bounds, -1, 0).astype(np.float32 if is_float32 else np.float64)
        is_inside = (low <= points) & (points <= high) & np.isfinite(points)
        is_fractional = self.is_integer & (points != points.round())
        for is_invalid, reason in (
            (~is_inside, "is outside its bounds"),
            (is_fractional, "is not an integer"),
        ):
            if not is_invalid.any():
                continue
            index = tuple(np.argwhere(is_invalid)[0].tolist())
            point_index = index[-points.ndim :]
            x0_index = point_index
            if x0_ndim < points.ndim:
                x0_index = (point_index[0], point_index[-1])[-x0_ndim:]
            bounds_index = (index[0], index[-1]) if self.has_bounds_per_run else index[-1:]
            pair = tuple(self.bounds[bounds_index].tolist())
            raise ValueError(f"{self._format_entry('x0', x0_index)} = {points[point_index]} {reason} {pair}")

    def _reject_bounds(self, is_invalid: np.ndarray, reason: str) -> None:
        """Raises an error that names the first pair of bounds in the mask `is_invalid`, if there is one."""
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0].tolist())
            pair = tuple(self.bounds[index].tolist())
            raise ValueError(f"{self._format_entry('bounds', index)} = {pair} {reason}")

    def _format_entry(self, array_name: str, index: tuple[int, ...]) -> str:
        variable = index[-1]
        key = variable if self.variables is None else self.variables.get_key(variable)
        subscripts = [*map(str, index[:-1]), repr(key)]
        return f"{array_name}[{', '.join(subscripts)}]"
