"""Counter-based random numbers: Threefry-2x32 with 13 rounds.

From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011). A draw is a pure
function of its key and counter, so it is the same on every device, in any batch and after a resume.
Words are int32 tensors, whose sums wrap around.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import apply_word_formula, make_index_range, materialize_tensor

WordPair = tuple[Tensor, Tensor]

# Threefry-2x32's parameters, from Salmon et al. (2011).
_ROUND_COUNT = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)  # bits, by round
_KEY_PARITY = 0x1BD11BDA  # the constant of the key schedule
_ROUNDS_PER_KEY_INJECTION = 4

_OPERATIONS_PER_ROUND = 6
_WORD_BITS = 32
UNIFORM_BITS = 24  # of a uniform draw; float32 holds this many exactly

_MURMUR_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)  # as signed words
# The moments of the sum of four uniformly random bytes.
_BYTE_SUM_MEAN = 510
_BYTE_SUM_STD = math.sqrt((2**16 - 1) / 3)


class RandomStream(enum.IntEnum):
    """The second counter word of a draw that belongs to no coordinate. Coordinates count up from 0."""

    ACCELERATION = -1
    PARTNERS = -2
    SPREAD = -3
    CONTROL = -4
    EPISODES = -5
    ROULETTE = -6  # decreases by 1 with each attempt
    MIRRORED_PAIRS = -(2**20) + 1
    LABELS = -(2**20)
    DEDUPLICATION = LABELS - 1  # decreases by 1 with each round


def make_seed_key(seed: int) -> Tensor:
    """Converts a seed in [0, 2**64) to a key, which is an int32 tensor of two words."""
    high_word, low_word = divmod(seed, 2**_WORD_BITS)
    return torch.from_numpy(np.array((low_word, high_word), np.uint32).view(np.int32))


def compute_threefry(
    key: WordPair, first_counter: Tensor | int, second_counter: Tensor | int, round_count: int = _ROUND_COUNT
) -> WordPair:
    """Returns two random words for each element of the broadcast key and counter words."""
    formula = functools.partial(_apply_threefry_rounds, round_count)
    cost = _OPERATIONS_PER_ROUND * round_count
    return apply_word_formula(formula, key[0], key[1], first_counter, second_counter, cost=cost)


def compute_threefry_on_host(key: WordPair, first_counter: Tensor, second_counter: Tensor | int) -> WordPair:
    """`compute_threefry` in NumPy, which is faster than torch on small arrays.

    The results are on the CPU, and have at least one axis.
    """
    words = [
        np.atleast_1d(word.cpu()) if isinstance(word, Tensor) else int(word)
        for word in (*key, first_counter, second_counter)
    ]
    first, second = _apply_threefry_rounds(_ROUND_COUNT, *words)
    return torch.from_numpy(first), torch.from_numpy(second)


def compute_threefry_by_operators(key: Any, first_counter: Any, second_counter: Any) -> tuple[Any, Any]:
    """`compute_threefry` on an int32 type with Python's operators, such as arrays or a kernel's values."""
    return _apply_threefry_rounds(_ROUND_COUNT, *key, first_counter, second_counter)


def _apply_threefry_rounds(round_count: int, *words: Any) -> tuple[Any, Any]:
    """`words` are two key words and two counter words, as tensors, NumPy arrays or IR scalars."""
    first_key, second_key, first_counter, second_counter = words
    key_schedule = (first_key, second_key, first_key ^ second_key ^ _KEY_PARITY)
    x0 = first_counter + key_schedule[0]
    x1 = key_schedule[1] + second_counter
    for round_index in range(round_count):
        x0 = x0 + x1
        x1 = _rotate_left(x1, _ROTATIONS[round_index % len(_ROTATIONS)]) ^ x0
        injection, remainder = divmod(round_index + 1, _ROUNDS_PER_KEY_INJECTION)
        if remainder == 0:
            x0 = x0 + key_schedule[injection % 3]
            x1 = x1 + (key_schedule[(injection + 1) % 3] + injection)
    return x0, x1


def _rotate_left(word: Tensor, bit_count: int) -> Tensor:
    return (word << bit_count) | _shift_right_logical(word, _WORD_BITS - bit_count)


def _shift_right_logical(word: Tensor, bit_count: int) -> Tensor:
    mask = (1 << (_WORD_BITS - bit_count)) - 1  # torch's shift extends the sign bit
    return (word >> bit_count) & mask


def compute_word_grid(
    key: WordPair, row_count: int, column_count: int, condition: Tensor | None = None
) -> WordPair:
    """Returns two random words for each element of a matrix. If `condition` is false, they may be undefined.

    A hash is one long dependency chain, so it runs twice as fast in its own loop as among other arithmetic.
    """
    rows = make_index_range(row_count, key[0])[:, None]
    columns = make_index_range(column_count, key[0])
    first, second = compute_threefry(key, rows, columns)
    return materialize_tensor(first, condition), materialize_tensor(second, condition)


def to_uniform(word: Tensor, template: Tensor) -> Tensor:
    """Converts the top 24 bits of `word` to a number in [0, 1), with the dtype of `template`."""
    return _shift_right_logical(word, _WORD_BITS - UNIFORM_BITS).type_as(template) * 2.0**-UNIFORM_BITS


def to_extra_uniform(words: WordPair, template: Tensor) -> Tensor:
    """Returns a third number in [0, 1), from the low byte of each word, which `to_uniform` does not use."""
    bits = ((words[0] & 0xFF) << 8) | (words[1] & 0xFF)
    return bits.type_as(template) * 2.0**-16


def to_normal(words: WordPair, template: Tensor) -> Tensor:
    """Converts two words to a standard normal number, by the Box–Muller transform."""
    radius = (-2 * (1 - to_uniform(words[0], template)).log()).sqrt()
    angle = math.tau * to_uniform(words[1], template)
    return radius * angle.cos()


def draw_approximate_normals(row_keys: WordPair, column_count: int, template: Tensor) -> Tensor:
    """Returns bell-shaped numbers [rows, column_count] with mean 0 and variance 1, for keys [rows].

    Each is the standardized sum of the four bytes of a hash, and so within ±3.46. The hash is MurmurHash3's
    finalizer, with one word of the key added before each multiplication. This costs a tenth of `to_normal`
    on Threefry's words, and serves as search noise, which needs no exact distribution.
    """
    first_key, second_key = (materialize_tensor(key)[:, None] for key in row_keys)
    word = make_index_range(column_count, template) + first_key
    word = (word ^ _shift_right_logical(word, 16)) * _MURMUR_MULTIPLIERS[0] + second_key
    word = (word ^ _shift_right_logical(word, 13)) * _MURMUR_MULTIPLIERS[1]
    word = word ^ _shift_right_logical(word, 16)
    pair_sums = (word & 0x00FF00FF) + ((word >> 8) & 0x00FF00FF)
    byte_sum = (pair_sums & 0xFFFF) + (pair_sums >> 16)
    return (byte_sum - _BYTE_SUM_MEAN).type_as(template) * (1 / _BYTE_SUM_STD)


def to_integer_below(word: Tensor, count: Tensor, template: Tensor) -> Tensor:
    """Converts `word` to an int32 in [0, count), or to 0 where `count` is 0."""
    scaled = to_uniform(word, template) * count.type_as(template)
    return torch.minimum(scaled.int(), count - 1).clamp(min=0)
