"""Traverses nested dicts, lists and tuples. Torch's own functions for this purpose are private."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_tree(function: Callable[..., object], tree: Any, *other_trees: Any) -> Any:
    """Returns a copy of `tree` with `function(leaf, *other_leaves)` at each leaf.

    `other_trees` have the same structure as `tree`. Containers keep their types.
    """
    if isinstance(tree, dict):
        result = tree.copy()
        for key, child in tree.items():
            result[key] = map_tree(function, child, *(other[key] for other in other_trees))
        return result
    if isinstance(tree, list | tuple):
        children = [map_tree(function, *nodes) for nodes in zip(tree, *other_trees, strict=True)]
        constructor = getattr(tree, "_make", type(tree))  # a named tuple has `_make`
        return constructor(children)
    return function(tree, *other_trees)


def flatten_tree(tree: object) -> list[Any]:
    """Returns the leaves of `tree`, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for child in tree for leaf in flatten_tree(child)]
    return [tree]
