"""Maps a network's outputs to actions, in the same way for simulators, Gymnasium and exported policies.

- `Discrete` and `MultiDiscrete`: the argmax of each group of outputs, plus `start`.
- A real `Box`: `(low + high) / 2 + (high - low) / 2 * tanh(output)`.
- An integer `Box` and `MultiBinary`: the same over `low - 0.5` to `high + 0.5`, rounded.
- An unbounded `Box`: the output itself, rounded for integers. A `Box` counts as unbounded from a width of
  10²⁰, of float16's maximum, or of half the range of a 32- or 64-bit integer.

The action is then clipped to the space.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

Bounds = tuple[float, float]  # (low, high), as Python integers in an integer box

# Bounds this far apart, such as ±finfo.max, are treated as infinite. Empirical.
_UNBOUNDED_WIDTH = 1e20


@dataclass(frozen=True, kw_only=True)
class ActionSpace:
    """An action has components, which are flat until `format_actions` gives them `shape` and `dtype`."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None keeps the dtype of the network's outputs

    @property
    def output_count(self) -> int:
        """The number of network outputs that encode one action."""
        raise NotImplementedError

    def decode_components(
        self, outputs: Sequence[Tensor], tanh_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        """Maps one tensor per output to one float tensor per component, with elementwise operations only.

        `tanh_dtype` is the precision of any tanh, by default that of `outputs`, which the result keeps.
        """
        raise NotImplementedError

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Maps [..., output_count] to [..., components], in as few torch calls as possible."""
        raise NotImplementedError

    def format_actions(self, components: Tensor) -> Tensor:
        """Converts `components` [..., components] to actions [..., *shape] of `dtype`."""
        actions = components.reshape((*components.shape[:-1], *self.shape))
        return actions.to(self.dtype or components.dtype)

    def to_dict(self) -> dict[str, Any]:
        """Returns the entries of a policy file that describe the action space."""
        dtype_name = None if self.dtype is None else str(self.dtype).removeprefix("torch.")
        return {"action_shape": self.shape, "action_dtype": dtype_name}


@dataclass(frozen=True, kw_only=True)
class DiscreteActions(ActionSpace):
    """Component i is `starts[i]` plus the argmax of its own `counts[i]` outputs. Ties select the first."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]

    @property
    def output_count(self) -> int:
        return sum(self.counts)

    def decode_components(
        self, outputs: Sequence[Tensor], tanh_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        remaining = iter(outputs)
        return tuple(
            _compute_argmax([next(remaining) for _ in range(count)], start)
            for count, start in zip(self.counts, self.starts, strict=True)
        )

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        groups = zip(outputs.split(self.counts, -1), self.starts, strict=True)
        return torch.stack([group.argmax(-1) + start for group, start in groups], -1)

    def to_dict(self) -> dict[str, Any]:
        if self.shape:
            return super().to_dict() | {"actions": self.counts, "first_action": self.starts}
        return super().to_dict() | {"actions": self.counts[0], "first_action": self.starts[0]}


@dataclass(frozen=True, kw_only=True)
class BoxActions(ActionSpace):
    """Each component is a tanh scaled to its bounds, or the output clipped to them if it is `unbounded`."""

    bounds: tuple[Bounds, ...]
    unbounded: tuple[bool, ...]

    @property
    def output_count(self) -> int:
        return len(self.bounds)

    def decode_components(
        self, outputs: Sequence[Tensor], tanh_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        return tuple(
            self._decode_component(output, index, tanh_dtype) for index, output in enumerate(outputs)
        )

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        if len(set(self.bounds)) == 1:
            return self._decode_component(outputs, 0)
        return torch.stack(self.decode_components(outputs.unbind(-1)), -1)

    def to_dict(self) -> dict[str, Any]:
        content = {"actions": self.bounds, "first_action": 0, "unbounded_actions": self.unbounded}
        return super().to_dict() | content

    def _decode_component(self, output: Tensor, index: int, tanh_dtype: torch.dtype | None = None) -> Tensor:
        low, high = self.bounds[index]
        if self.dtype is not None and not self.dtype.is_floating_point:
            value = output.double().nan_to_num(0.0)
            if not self.unbounded[index]:
                value = _scale_to_bounds(
                    value.tanh(), low - 0.5, high + 0.5
                )  # an equal interval for each integer
            return _clip_to_bounds(value.round(), low, high)
        if self.unbounded[index]:
            return _clip_to_bounds(output, low, high)
        squashed = output.to(tanh_dtype or output.dtype).tanh().to(output.dtype)
        value = _scale_to_bounds(squashed, low, high)
        if _round_bounds_inward(low, high, value.dtype) == (-high, high):
            return value  # rounding cannot exceed bounds that are symmetric and exactly representable
        return _clip_to_bounds(value, low, high)


def build_box_actions(
    bounds: Sequence[Bounds], shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> BoxActions:
    """Returns a box space, in which each component with very wide `bounds` is marked as unbounded."""
    unbounded = tuple(_is_unbounded(low, high, dtype) for low, high in bounds)
    return BoxActions(bounds=tuple(bounds), unbounded=unbounded, shape=shape, dtype=dtype)


def parse_actions(actions: Any) -> ActionSpace:
    """Parses a simulator's `actions`: a count, a sequence of counts, or a sequence of (low, high)."""
    if isinstance(actions, int):
        return DiscreteActions(counts=(actions,), starts=(0,), shape=(), dtype=torch.int64)
    shape = (len(actions),)
    if isinstance(actions[0], int):
        return DiscreteActions(
            counts=tuple(actions), starts=(0,) * len(actions), shape=shape, dtype=torch.int64
        )
    return build_box_actions([(float(low), float(high)) for low, high in actions], shape)


def load_action_space(content: Mapping[str, Any]) -> ActionSpace:
    """The inverse of `to_dict`."""
    actions = content["actions"]
    starts = content["first_action"]
    shape = tuple(content["action_shape"])
    dtype_name = content["action_dtype"]
    dtype = get_torch_dtype(dtype_name) if dtype_name else None
    if isinstance(actions, int):
        return DiscreteActions(counts=(actions,), starts=(starts,), shape=shape, dtype=dtype)
    if isinstance(actions[0], int):
        return DiscreteActions(counts=tuple(actions), starts=tuple(starts), shape=shape, dtype=dtype)
    unbounded = tuple(content["unbounded_actions"])
    return BoxActions(bounds=tuple(actions), unbounded=unbounded, shape=shape, dtype=dtype)


def get_torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the action dtype {name!r} is not a torch dtype")
    return dtype


def _is_unbounded(low: float, high: float, dtype: torch.dtype | None) -> bool:
    """Whether a bound is infinite, or a placeholder for infinity such as the largest value of `dtype`."""
    threshold = _UNBOUNDED_WIDTH
    if dtype == torch.float16:
        threshold = torch.finfo(dtype).max
    elif dtype is not None and not dtype.is_floating_point and dtype.itemsize >= 4:
        threshold = min(torch.iinfo(dtype).max, torch.iinfo(torch.int64).max) // 2
    distance_from_zero = max(low, -high, 0)
    return not math.isfinite(high - low) or distance_from_zero < threshold <= high - low


def _compute_argmax(outputs: Sequence[Tensor], start: int) -> Tensor:
    """Returns `start` plus the index of the first largest of `outputs`, as a float."""
    largest = outputs[0]
    choice = torch.full_like(largest, start)
    for value, output in enumerate(outputs[1:], start + 1):
        is_larger = output > largest
        largest = torch.where(is_larger, output, largest)
        choice = torch.where(is_larger, value, choice)
    return choice


def _scale_to_bounds(value: Tensor, low: float, high: float) -> Tensor:
    """Maps [-1, 1] to [low, high]."""
    if (low, high) == (-1, 1):
        return value
    return value * ((high - low) / 2) + (high + low) / 2


def _clip_to_bounds(value: Tensor, low: float, high: float) -> Tensor:
    return value.clamp(*_round_bounds_inward(low, high, value.dtype))


@functools.lru_cache(1024)
def _round_bounds_inward(low: float, high: float, dtype: torch.dtype) -> Bounds:
    """Returns the smallest and largest values of `dtype` in [low, high], or the bounds if there are none."""
    inner_low = _round_up(low, dtype)
    inner_high = -_round_up(-high, dtype)
    if inner_low > inner_high:
        return float(low), float(high)
    return inner_low, inner_high


def _round_up(value: float, dtype: torch.dtype) -> float:
    """Rounds `value` up to `dtype` without tensor operations, which an active trace would record."""
    if math.isinf(value):
        return value
    limits = torch.finfo(dtype)
    value = max(value, limits.min)
    power_of_two = math.ldexp(0.5, math.frexp(value)[1])
    spacing = max(power_of_two, limits.tiny) * limits.eps
    return math.ceil(Fraction(value) / Fraction(spacing)) * spacing
