"""A replacement for the `jax.numpy` module, with polynomial sin and cos.

On a CPU, XLA computes sin and cos by one libm call per element, which prevents vectorization. torchswarm's
kernels use polynomials for the same reason, so the JAX peers are also timed with this module.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

# The degree of the Taylor polynomial that reaches each dtype's precision on [−π/2, π/2].
_FLOAT32_DEGREE = 11
_FLOAT64_DEGREE = 19


def sin(x: jax.Array) -> jax.Array:
    return _compute_cos_of_turns(x * (0.5 / math.pi) - 0.25)


def cos(x: jax.Array) -> jax.Array:
    return _compute_cos_of_turns(x * (0.5 / math.pi))


def _compute_cos_of_turns(turns: jax.Array) -> jax.Array:
    """Return cos(2π * turns), as the Taylor series of the sine of an angle in [−π/2, π/2]."""
    angle = 2 * math.pi * (0.25 - jnp.abs(turns - jnp.round(turns)))
    degree = _FLOAT64_DEGREE if angle.dtype == jnp.float64 else _FLOAT32_DEGREE
    series = jnp.zeros_like(angle)
    for power in range(degree, 0, -2):
        coefficient = (-1) ** (power // 2) / math.factorial(power)
        series = series * (angle * angle) + coefficient
    return series * angle


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)
