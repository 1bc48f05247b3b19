"""Validates single arguments. Each error message names the argument and its value."""

from __future__ import annotations

import contextlib
import math
import numbers
import secrets
from collections.abc import Collection
from typing import TypeGuard

import numpy as np
from torch import Tensor

# The built-in type comes first, because `isinstance` is slow for an abstract base class.
_INTEGER_TYPES = (int, numbers.Integral)
_REAL_TYPES = (float, numbers.Real)
MAX_INT32 = 2**31 - 1
_MAX_SEED = 2**64 - 1  # a seed fills the two 32-bit words of a Threefry key


def _is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, _INTEGER_TYPES) and not isinstance(value, bool)


def _is_real(value: object) -> TypeGuard[float]:
    return isinstance(value, _REAL_TYPES) and not isinstance(value, bool)


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int = MAX_INT32) -> int:
    """Returns `value` as an `int` in [minimum, maximum], or raises `ValueError`."""
    if not _is_integer(value) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name}={value!r} must be an integer from {minimum} to {maximum}")
    return int(value)


def validate_seed(value: object) -> int:
    """Returns `value` as an `int` in [0, 2**64), or raises `ValueError`."""
    return validate_integer("seed", value, 0, _MAX_SEED)


def validate_real(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Returns `value` as a finite `float` in [minimum, maximum], or raises `ValueError`."""
    if not _is_real(value) or not math.isfinite(value):
        raise ValueError(f"{name}={value!r} must be a finite number")
    if not minimum <= float(value) <= maximum:
        raise ValueError(f"{name}={value!r} must lie in [{minimum:g}, {maximum:g}]")
    return float(value)


def validate_array(name: str, value: object) -> np.ndarray:
    """Returns a float64 copy of `value`, or raises `ValueError`."""
    if value is not None:  # NumPy would convert None to NaN
        with contextlib.suppress(TypeError, ValueError):
            source = value.numpy(force=True) if isinstance(value, Tensor) else value
            return np.array(source, dtype=np.float64)
    raise ValueError(f"{name}={value!r:.200} must be a regular array of numbers")


def validate_choice[T](name: str, value: T, choices: Collection[object]) -> T:
    """Returns `value` if `choices` contains it, or raises `ValueError`."""
    if value not in list(choices):  # unlike a set or dict, a list can be searched for an unhashable value
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(str, choices))}")
    return value


def resolve_seed(seed: int | None) -> int:
    """Returns the validated `seed`, or for None a seed from the operating system."""
    return secrets.randbits(63) if seed is None else validate_seed(seed)
