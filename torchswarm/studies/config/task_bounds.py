"""Converts a task's `bounds` and `dim` keys to bounds as `minimize` takes them."""

from typing import Any

import numpy as np

from torchswarm import memory
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.space.bounds import replace_none_with_infinity
from torchswarm.studies.config import targets
from torchswarm.studies.config.schema import TaskConfig
from torchswarm.validation import validate_integer

# Pairs [D, 2] or [trials, D, 2], or variable declarations by name or by index.
type TaskBounds = np.ndarray | dict[str, Any] | list[Any]

_BYTES_PER_VARIABLE = 200  # an estimate of the temporary arrays that validate one variable's bounds


def build_bounds(config: TaskConfig, default_bounds: object, dim: int | None, task_name: str) -> TaskBounds:
    """The bounds in `config`, or else `default_bounds`. A single pair is repeated `dim` times."""
    bounds = default_bounds if config.bounds is None else config.bounds
    has_declarations = isinstance(bounds, list) and any(map(targets.is_target, bounds))
    if not isinstance(bounds, dict) and not has_declarations:
        return _build_pairs(bounds, dim, task_name)
    variables = _build_variables(bounds)
    variable_count = count_variables(variables)
    if dim is not None and dim != variable_count:
        raise ValueError(f"bounds has {variable_count} variables, but {task_name} has {dim}")
    return variables


def count_variables(bounds: TaskBounds) -> int:
    if isinstance(bounds, dict | list):
        return len(bounds)
    return int(bounds.shape[-2])


def _build_pairs(bounds: object, dim: int | None, task_name: str) -> np.ndarray:
    try:
        pairs = _to_pairs(bounds)
    except (TypeError, ValueError):
        pairs = np.empty(0)  # fails the check below
    if pairs.ndim not in (1, 2, 3) or pairs.shape[-1] != 2:
        raise ValueError(
            f"bounds={bounds!r} must be [low, high], or such a pair per variable, for {task_name}"
        )

    is_single_pair = pairs.ndim == 1
    if dim is not None:
        dim = validate_integer("dim", dim)
    elif is_single_pair:
        raise ValueError(f"dim=None must be set for {task_name}, unless bounds has a pair per variable")
    else:
        dim = pairs.shape[-2]
    if not is_single_pair and pairs.shape[-2] != dim:
        raise ValueError(
            f"bounds={bounds!r:.60} has {pairs.shape[-2]} pairs, but {task_name} has {dim} variables"
        )
    memory.require_memory(_BYTES_PER_VARIABLE * dim, CPU, f"{task_name} in {dim:,} dimensions")
    return np.broadcast_to(pairs, (*pairs.shape[:-2], dim, 2))


def _build_variables(bounds: Any) -> TaskBounds:
    """`bounds` is one `_target_`, or a mapping or a list whose entries are pairs or `_target_`s."""
    if targets.is_target(bounds):
        variables = _build_entry("_target_", bounds)
        if isinstance(variables, dict | list):
            return variables
        return _to_pairs(variables)
    if isinstance(bounds, dict):
        return {name: _build_entry(name, entry) for name, entry in bounds.items()}
    return [_build_entry(index, entry) for index, entry in enumerate(bounds)]


def _build_entry(key: str | int, entry: object) -> object:
    if not targets.is_target(entry):
        return entry
    return targets.build_target(entry, f"bounds.{key}", call_functions=True)


def _to_pairs(bounds: object) -> np.ndarray:
    """An array of floats, in which each None is an infinite bound."""
    return replace_none_with_infinity(bounds, np.array(bounds, dtype=np.float64))
