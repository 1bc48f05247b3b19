"""Traverses records: nested `Record` dataclasses, named tuples, tuples and lists, with values at the leaves.

The name of a leaf is its dotted path, such as "moves.0.state.mean".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any


class Record:
    """The base class of dataclasses whose fields are traversed.

    A field that is None or a bool is static: it is not a leaf, and traced code may branch on it.
    """

    def get_flags(self) -> tuple[bool, ...]:
        """Returns the static bools, which identify a trace together with the leaves."""
        return ()


_CONTAINER_TYPES = (Record, tuple, list)
_STATIC_TYPES = frozenset({type(None), bool})


def _get_keys(sequence: Sequence[object]) -> Iterable[str | int]:
    """Returns the field names of a named tuple, or the indices of another sequence."""
    return getattr(sequence, "_fields", None) or range(len(sequence))


def map_named_leaves(function: Callable[[str, Any], object], record: Any, name: str = "") -> Any:
    """Returns a copy of `record` with `function(leaf_name, leaf)` at each leaf. Lists become tuples.

    `name` is the prefix of the leaf names.
    """
    if not isinstance(record, _CONTAINER_TYPES):
        return function(name, record)
    prefix = f"{name}." if name else ""
    if isinstance(record, Record):
        fields = {
            key: child if type(child) in _STATIC_TYPES else map_named_leaves(function, child, prefix + key)
            for key, child in vars(record).items()
        }
        return type(record)(**fields)
    children = [
        map_named_leaves(function, child, f"{prefix}{key}")
        for key, child in zip(_get_keys(record), record, strict=True)
    ]
    if hasattr(record, "_fields"):
        return type(record)(*children)
    return tuple(children)


def map_leaves(function: Callable[[Any], object], record: Any) -> Any:
    """Returns a copy of `record` with `function(leaf)` at each leaf. Lists become tuples."""
    return map_named_leaves(lambda name, leaf: function(leaf), record)


def get_leaves(record: object, name: str = "") -> dict[str, Any]:
    """Returns the leaves of `record` by name. `name` is the prefix of the leaf names."""
    if not isinstance(record, _CONTAINER_TYPES):
        return {name: record}
    leaves: dict[str, Any] = {}
    _collect_leaves(record, f"{name}." if name else "", leaves)
    return leaves


def _collect_leaves(container: Record | Sequence[object], prefix: str, leaves: dict[str, Any]) -> None:
    children: Iterable[tuple[str | int, object]]
    if isinstance(container, Record):
        children = [
            (key, child) for key, child in vars(container).items() if type(child) not in _STATIC_TYPES
        ]
    else:
        children = zip(_get_keys(container), container, strict=True)
    for key, child in children:
        if isinstance(child, _CONTAINER_TYPES):
            _collect_leaves(child, f"{prefix}{key}.", leaves)
        else:
            leaves[f"{prefix}{key}"] = child
