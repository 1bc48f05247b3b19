"""The variables that users declare, and the conversions between their values and vectors of numbers."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.validation import validate_array, validate_choice

_STORABLE_SCALAR_TYPES = (str, int, float, bool, type(None))

# A value for each variable: a dict if the variables have names, and otherwise a list.
Structure = dict[str, Any] | list[Any]


@dataclass(frozen=True)
class _Range:
    """The base of `Real` and `Integer`. Each end is a number, None, or an array with a number per run."""

    low: Any
    high: Any
    log: bool = False

    def __post_init__(self) -> None:
        validate_choice("log", self.log, (True, False))
        if self.low is None:
            object.__setattr__(self, "low", -math.inf)
        if self.high is None:
            object.__setattr__(self, "high", math.inf)
        low = validate_array("low", self.low)
        high = validate_array("high", self.high)
        if max(low.ndim, high.ndim) > 1:
            raise ValueError(f"{self}: each end must be a number, or one number per run")
        if not (low <= high).all():
            raise ValueError(f"{self}: low must not be above high, and neither may be NaN")
        if self.log and not (low > 0).all():
            raise ValueError(f"{self}: log=True needs a low above 0")


class Real(_Range):
    """A real number from `low` to `high`, either of which may be None, infinite or a value for each run.

    With `log=True`, the variable is searched on a logarithmic scale.
    """


class Integer(_Range):
    """An integer from `low` to `high`, inclusive.

    With `log=True`, the variable is searched on a logarithmic scale, which favors small values.
    """


@dataclass(frozen=True)
class Choice:
    """One of `values`, which may be any objects and are unordered."""

    values: Sequence[Any]

    def __post_init__(self) -> None:
        # A set's order differs between processes, and so would a seed's result.
        if isinstance(self.values, str | bytes | Set) or not hasattr(self.values, "__iter__"):
            raise TypeError(f"Choice takes a list of values, not {self.values!r:.80}")
        values = self.values.tolist() if isinstance(self.values, np.ndarray | Tensor) else self.values
        python_values = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
        object.__setattr__(self, "values", python_values)
        if not self.values:
            raise ValueError("Choice needs at least one value")
        nested_variable = _find_variable(self.values)
        if nested_variable is not None:
            raise TypeError(
                f"Choice values contain the variable {nested_variable}, which would not be searched: "
                "declare it beside the Choice"
            )

    @functools.cached_property
    def is_numeric(self) -> bool:
        return all(isinstance(value, numbers.Real) for value in self.values)

    def index(self, value: Any) -> int:
        """Returns the index of `value`. True equals 1, so a match of the same type is preferred."""
        matches = [
            index
            for index, candidate in enumerate(self.values)
            if candidate is value or np.array_equal(candidate, value)
        ]
        if not matches:
            raise ValueError(f"{value!r:.80} is not one of {list(self.values)!r:.200}")
        return min(matches, key=lambda index: type(self.values[index]) is not type(value))

    def gather_values(self, indices: Any) -> Any:
        """Returns the values at `indices`, which is a tensor or an array.

        Numeric values have the container type of `indices`. Other values form a NumPy array of objects.
        """
        table = self._table
        if not isinstance(indices, Tensor):
            return table[indices.astype(np.int64)]
        if not self.is_numeric:
            return table[indices.long().cpu().numpy()]
        dtype = indices.dtype if table.dtype.kind == "f" else None
        return self._tensor_table.to(indices.device, dtype).take(indices.long())

    @functools.cached_property
    def _table(self) -> np.ndarray:
        if self.is_numeric:
            return np.array(self.values)
        return np.fromiter(self.values, object, len(self.values))

    @functools.cached_property
    def _tensor_table(self) -> Tensor:
        return torch.from_numpy(self._table)


Variable = Real | Integer | Choice
_VARIABLE_TYPES: dict[str, Any] = {"Real": Real, "Integer": Integer, "Choice": Choice}


class Variables:
    """A dict or a list of variables. In a point's vector of numbers, a `Choice` is an index.

    Attributes:
        names: The keys of the dict, or None for a list.
        entries: The variables in order. A (low, high) pair has become a `Real`.
        choices: The `Choice` variables by their index.
        declared: `entries` as a dict or a list, in the form of the declaration.
        is_plain_vector: Whether functions get a point as a vector, and not as a dict or a list.
    """

    def __init__(self, declared: Mapping[str, Any] | Sequence[Any]) -> None:
        self.names = tuple(declared) if isinstance(declared, Mapping) else None
        if not declared or not all(isinstance(name, str) for name in self.names or ()):
            raise ValueError(f"bounds={declared!r:.80} must name one or more variables, by strings")
        entries = declared.values() if isinstance(declared, Mapping) else declared
        self.entries = tuple(self._parse_entry(index, entry) for index, entry in enumerate(entries))
        self.choices = {index: entry for index, entry in enumerate(self.entries) if isinstance(entry, Choice)}
        self._integer_indices = [
            index for index, entry in enumerate(self.entries) if isinstance(entry, Integer)
        ]
        self.declared = self._to_structure(list(self.entries))
        self.is_plain_vector = self.names is None and not self.choices

    @classmethod
    def from_bounds(cls, bounds: Any) -> Variables | None:
        """Returns the variables that `bounds` declares, or None for plain (low, high) pairs."""
        if isinstance(bounds, Variable):
            raise TypeError(f"bounds={bounds!r:.80} must stand in a list or a dict")
        if isinstance(bounds, Mapping):
            return cls(bounds)
        if isinstance(bounds, list | tuple):
            entry_types = set(map(type, bounds))  # faster than testing each entry of a long list
            if any(entry_type.__name__ in _VARIABLE_TYPES for entry_type in entry_types):
                return cls(bounds)
        return None

    def get_key(self, index: int) -> int | str:
        """Returns the subscript of a variable in the declaration."""
        return index if self.names is None else self.names[index]

    def get_bounds(self) -> np.ndarray:
        """Returns the (low, high) pairs [D, 2] or [runs, D, 2]."""
        ends = [validate_array("bounds", end) for entry in self.entries for end in _get_range(entry)]
        run_counts = {len(end) for end in ends if end.ndim}
        if len(run_counts) > 1:
            raise ValueError(f"the variables' bounds are for different numbers of runs: {sorted(run_counts)}")
        return np.stack(np.broadcast_arrays(*ends), -1).reshape(*run_counts, -1, 2)

    def replace_bounds(self, pairs: np.ndarray) -> Structure:
        """Returns the declaration of the same variables with the bounds `pairs` [..., D, 2]."""
        entries = list(self.entries)
        for index, (low, high) in enumerate(np.moveaxis(pairs, (-2, -1), (0, 1))):
            entry = entries[index]
            if not isinstance(entry, Choice):
                entries[index] = type(entry)(low, high, entry.log)
        return self._to_structure(entries)

    def to_points(self, vectors: Tensor | np.ndarray) -> list[Structure]:
        """Converts each of `vectors` [n, D] to a dict or a list of Python values."""
        rows = vectors.tolist()
        for index in self._integer_indices:
            for row in rows:
                row[index] = int(row[index])
        for index, choice in self.choices.items():
            for row in rows:
                row[index] = choice.values[int(row[index])]
        names = self.names
        if names is None:
            return rows
        return [dict(zip(names, row)) for row in rows]  # noqa: B905 (the keyword doubles the time)

    def to_columns(self, vectors: Tensor | np.ndarray) -> Structure:
        """Converts `vectors` [..., D] to a dict or a list with a batch [...] of each variable's values."""
        columns: list[Any]
        if isinstance(vectors, Tensor):
            # Integers stay floats, because a tensor of integers would turn `depth / 2` into float32.
            columns = list(vectors.unbind(-1))
        else:
            columns = [vectors[..., index] for index in range(len(self.entries))]
            for index in self._integer_indices:
                columns[index] = columns[index].astype(np.int64)
        for index, choice in self.choices.items():
            columns[index] = choice.gather_values(columns[index])
        return self._to_structure(columns)

    def to_vectors(self, x0: Any) -> Any:
        """The inverse of `to_points`, for one point or nested lists of points.

        A dict may hold a value for each run.
        """
        if self.is_plain_vector:
            return x0
        if isinstance(x0, Mapping) and self.names is not None:
            if set(x0) != set(self.names):
                raise ValueError(f"x0 names {list(x0)}, but the variables are {list(self.names)}")
            return self._encode_values([x0[name] for name in self.names])
        if not isinstance(x0, list | tuple) or not x0:
            raise ValueError(f"x0={x0!r:.80} must be a point such as `r.x`, or a list of points")
        if self.names is None and len(x0) == len(self.entries) and not self._is_list_of_points(x0):
            return self._encode_values(x0)
        return [self.to_vectors(point) for point in x0]

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, without the bounds. Choices that a file can't hold are stored as None."""
        return {
            "names": self.names,
            "kinds": [type(entry).__name__ for entry in self.entries],
            "each": [_get_stored_arguments(entry) for entry in self.entries],
        }

    @staticmethod
    def restore_declaration(stored: Mapping[str, Any], pairs: np.ndarray) -> Structure:
        """Returns the `bounds` argument for the result of `to_dict` and the bounds `pairs` [..., D, 2]."""
        entries = []
        for index, (type_name, arguments) in enumerate(zip(stored["kinds"], stored["each"], strict=True)):
            if "values" not in arguments:
                arguments = {"low": pairs[..., index, 0], "high": pairs[..., index, 1], **arguments}
            elif arguments["values"] is None:
                raise ValueError("a Choice holds objects that a file can't store: pass the same `bounds`")
            entries.append(_VARIABLE_TYPES[type_name](**arguments))
        if stored["names"] is None:
            return entries
        return dict(zip(stored["names"], entries, strict=True))

    def _parse_entry(self, index: int, entry: Any) -> Variable:
        if isinstance(entry, Variable):
            return entry
        try:
            low, high = entry
            return Real(low, high)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"bounds[{self.get_key(index)!r}] = {entry!r:.80} must be a Real, an Integer, a Choice or a "
                f"(low, high) pair: {error}"
            ) from None

    def _to_structure(self, values: list[Any]) -> Structure:
        return values if self.names is None else dict(zip(self.names, values, strict=True))

    def _is_list_of_points(self, x0: Sequence[Any]) -> bool:
        """Whether the D items of `x0` are points, and not values of `Choice` variables."""
        if not all(isinstance(item, list | tuple) for item in x0):
            return False
        return not all(x0[index] in choice.values for index, choice in self.choices.items())

    def _encode_values(self, values: Sequence[Any]) -> np.ndarray:
        columns = []
        for index, (entry, value) in enumerate(zip(self.entries, values, strict=True)):
            try:
                number = entry.index(value) if isinstance(entry, Choice) else value
                columns.append(validate_array("value", number))
            except ValueError as error:
                raise ValueError(f"x0[{self.get_key(index)!r}]: {error}") from None
        return np.stack(np.broadcast_arrays(*columns), -1)


def _get_range(variable: Variable) -> tuple[Any, Any]:
    if isinstance(variable, Choice):
        return 0, len(variable.values) - 1
    return variable.low, variable.high


def _get_stored_arguments(variable: Variable) -> dict[str, Any]:
    if isinstance(variable, Choice):
        return {"values": list(variable.values) if _is_storable(variable.values) else None}
    return {"log": variable.log}


def _find_variable(value: object) -> Variable | None:
    """Returns the first variable inside nested containers, partial functions, dataclasses and namespaces."""
    if isinstance(value, Variable):
        return value
    if isinstance(value, Mapping):
        members = list(value.values())
    elif isinstance(value, list | tuple | Set):
        members = list(value)
    elif isinstance(value, functools.partial):
        members = [value.args, value.keywords]
    elif isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        members = list(getattr(value, "__dict__", {}).values())
    else:
        return None
    return next(filter(None, map(_find_variable, members)), None)


def _is_storable(value: Any) -> bool:
    """Whether `value` consists only of built-in scalars, lists, tuples and dicts."""
    if type(value) is dict:
        return all(map(_is_storable, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    return type(value) in _STORABLE_SCALAR_TYPES
