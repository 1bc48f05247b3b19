"""Makes torch's own random functions counter-based, so that a move or a simulator can call them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchswarm.compiler.frontend import random
from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.frontend.random import WordPair

_UNSUPPORTED_KEYWORDS = ("generator", "out")  # a call with one of these is left to torch
_MAX_SINGLE_DRAW_RANGE = 2**16  # `randint` uses two draws for a wider range, as one has only 24 bits


class _NoEpisodeAxisError(Exception):
    """A draw has no axis of episodes, so no episode's key applies to it."""


class CounterRandomMode(TorchFunctionMode):
    """Inside this mode, each call of a function in `_REPLACEMENTS` draws from the next stream of `key`.

    The methods mirror torch's functions of the same names.

    Args:
        key: The Threefry key.
        template: A tensor with the default dtype and the device of the draws.
        stream_offset: The number of streams to skip.
        steps: The step count [E] of each episode of a batch. The key's words then have shape [E] too, and
            each episode has its own draws.
    """

    def __init__(
        self, key: WordPair, template: Tensor, stream_offset: int = 0, steps: Tensor | None = None
    ) -> None:
        super().__init__()
        self._key = key
        self._template = template
        self._stream = stream_offset
        self._steps = steps

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(function)
        if replacement is not None and all(kwargs.get(name) is None for name in _UNSUPPORTED_KEYWORDS):
            try:
                return replacement(self, *args, **kwargs)
            except _NoEpisodeAxisError:
                pass
        return function(*args, **kwargs)

    def rand(self, *size: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        word, _ = self._draw_words(options.get("size", size))
        return random.to_uniform(word, self._template).to(dtype or self._template.dtype)

    def randn(self, *size: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        words = self._draw_words(options.get("size", size))
        return random.to_normal(words, self._template).to(dtype or self._template.dtype)

    def randint(self, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        keyword_args = [options[name] for name in ("low", "high", "size") if name in options]
        *limits, size = (*args, *keyword_args)
        low, high = (0, *limits)[-2:]  # `low` is optional
        width = high - low
        fraction = self.rand(size, dtype=torch.float64)
        if isinstance(width, int) and width > _MAX_SINGLE_DRAW_RANGE:
            fraction = fraction + self.rand(size, dtype=torch.float64) * 2.0**-random.UNIFORM_BITS
        return (low + fraction * width).floor().to(dtype or torch.int64)

    def randperm(self, n: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        if self._steps is not None:
            raise _NoEpisodeAxisError
        return self.rand(n).argsort().to(dtype or torch.int64)

    def rand_like(self, tensor: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self.rand(tensor.shape, dtype=dtype or tensor.dtype)

    def randn_like(self, tensor: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self.randn(tensor.shape, dtype=dtype or tensor.dtype)

    def randint_like(
        self, tensor: Tensor, *limits: int, dtype: torch.dtype | None = None, **options: Any
    ) -> Tensor:
        return self.randint(*limits, size=tensor.shape, dtype=dtype or tensor.dtype, **options)

    def normal(
        self, mean: Any = 0.0, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any
    ) -> Tensor:
        if size is None:
            size = (mean + std).shape
        return mean + std * self.randn(size, **options)

    def bernoulli(self, tensor: Tensor, p: float | None = None) -> Tensor:
        probability = tensor if p is None else p
        return (self.rand(tensor.shape) < probability).to(tensor.dtype)

    def normal_(self, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return tensor.copy_(self.normal(mean, std, tensor.shape))

    def uniform_(self, tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        return tensor.copy_(low + (high - low) * self.rand(tensor.shape))

    def exponential_(self, tensor: Tensor, lambd: float = 1.0) -> Tensor:
        return tensor.copy_(-(1 - self.rand(tensor.shape)).log() / lambd)

    def _draw_words(self, size: Sequence[Any]) -> WordPair:
        """Returns words from the next stream. `size` is a shape, or a sequence whose only item is a shape."""
        is_nested = len(size) == 1 and not isinstance(size[0], int)
        shape = tuple(size[0] if is_nested else size)
        if self._steps is not None and len(self._steps) not in shape:
            raise _NoEpisodeAxisError
        self._stream += 1
        key = (self._key[0] ^ self._stream, self._key[1])
        if self._steps is not None:
            return self._draw_episode_words(key, self._steps, shape)
        row_count = shape[0] if shape else 1
        first, second = random.compute_word_grid(key, row_count, math.prod(shape[1:]))
        return first.view(shape), second.view(shape)

    def _draw_episode_words(self, key: WordPair, steps: Tensor, shape: tuple[int, ...]) -> WordPair:
        """The counter of each word is its episode's step count, and its index within the episode's draw."""
        episode_axis = shape.index(len(steps))
        draw_shape = shape[:episode_axis] + shape[episode_axis + 1 :]
        column_shape = (-1,) + (1,) * len(draw_shape)
        indices = make_index_range(math.prod(draw_shape), self._template).view(draw_shape)
        episode_keys = (key[0].view(column_shape), key[1].view(column_shape))
        first, second = random.compute_threefry(episode_keys, steps.view(column_shape), indices)
        return first.movedim(0, episode_axis), second.movedim(0, episode_axis)


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    torch.rand: CounterRandomMode.rand,
    torch.randn: CounterRandomMode.randn,
    torch.randint: CounterRandomMode.randint,
    torch.randperm: CounterRandomMode.randperm,
    torch.rand_like: CounterRandomMode.rand_like,
    torch.randn_like: CounterRandomMode.randn_like,
    torch.randint_like: CounterRandomMode.randint_like,
    torch.normal: CounterRandomMode.normal,
    torch.bernoulli: CounterRandomMode.bernoulli,
    Tensor.bernoulli: CounterRandomMode.bernoulli,
    Tensor.normal_: CounterRandomMode.normal_,
    Tensor.uniform_: CounterRandomMode.uniform_,
    Tensor.exponential_: CounterRandomMode.exponential_,
}
