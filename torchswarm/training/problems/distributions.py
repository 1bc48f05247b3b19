"""Random draws that the problem generators share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_bernoulli(rng: Generator, probability: float) -> bool:
    return rng.random() < probability


def draw_element[T](rng: Generator, elements: Sequence[T]) -> T:
    return elements[int(rng.integers(len(elements)))]


def draw_weighted[T](rng: Generator, weights: Mapping[T, float]) -> T:
    """Returns a key of `weights`, with a probability that is proportional to its value."""
    values = np.array(list(weights.values()), float)
    index = rng.choice(len(values), p=values / values.sum())
    return list(weights)[index]


def keep_or_zero[T: (float, np.ndarray)](rng: Generator, value: T, probability: float) -> T:
    """Returns `value` with the given `probability`, and otherwise zero in the same shape."""
    return value if draw_bernoulli(rng, probability) else 0 * value
