"""Parses plain bounds and integer masks, in the forms that users pass them."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchswarm.validation import validate_array


def parse_bounds(bounds: Any, x0: Any) -> np.ndarray:
    """Returns the (low, high) pairs [D, 2] or [runs, D, 2].

    `x0` gives D for SciPy's scalar `Bounds`, and for `bounds=None`, which makes every bound infinite.
    """
    if bounds is None:
        return _create_infinite_bounds(x0)
    if hasattr(bounds, "lb"):
        bounds = _convert_scipy_bounds(bounds, x0)
    pairs = replace_none_with_infinity(bounds, validate_array("bounds", bounds))
    if pairs.ndim not in (2, 3) or pairs.shape[-1] != 2 or not pairs.size:
        message = f"bounds must be a (low, high) pair per variable, but has shape {list(pairs.shape)}"
        if pairs.ndim == 2 and len(pairs) == 2:
            message += "; turn (lows, highs) into list(zip(lows, highs))"
        elif pairs.ndim == 1:
            message += "; pass an initial point as x0="
        raise ValueError(message)
    if pairs.shape == (2, 2) and _may_be_lows_and_highs(bounds, pairs):
        raise ValueError(_describe_ambiguity(bounds, pairs))
    return pairs


def replace_none_with_infinity(bounds: Any, pairs: np.ndarray) -> np.ndarray:
    """Replaces the NaN that each None in `bounds` became in `pairs` by an infinity, as SciPy does."""
    if pairs.shape[-1:] != (2,) or not np.isnan(pairs).any():
        return pairs
    is_missing = np.equal(np.array(bounds, dtype=object), np.array(None))
    return np.where(is_missing, [-np.inf, np.inf], pairs)


def parse_integer_mask(integers: Any, dim: int) -> np.ndarray:
    """Returns the mask [D] of the integer variables. `integers` is None, a mask or a list of indices."""
    mask = np.zeros(dim, dtype=bool)
    if integers is None:
        return mask
    selection = np.asarray(integers)
    if selection.size == 0:
        return mask
    try:
        mask[selection] = True
    except IndexError:
        raise ValueError(f"integers={integers!r} must be indices below {dim}, or {dim} booleans") from None
    if selection.dtype != bool and mask.sum() < selection.size:
        raise ValueError(f"integers={integers!r} repeats an index; a mask must hold True and False")
    return mask


def _create_infinite_bounds(x0: Any) -> np.ndarray:
    if x0 is None:
        raise ValueError("bounds=None needs an initial point: pass bounds=, or x0= for an unbounded search")
    points = np.atleast_1d(validate_array("x0", x0))
    if not points.size:
        raise ValueError(f"x0={x0!r:.80} must have at least one variable")
    return np.tile([-np.inf, np.inf], (points.shape[-1], 1))


def _convert_scipy_bounds(bounds: Any, x0: Any) -> np.ndarray:
    """Converts a `scipy.optimize.Bounds`, whose scalar limits apply to every variable of `x0`."""
    if x0 is None:
        first_point = np.ones(1)
    else:
        first_point = validate_array("x0", x0).reshape(-1, *np.shape(x0)[-1:])[0]
    shape_template = first_point if bounds.lb.size == 1 else 0
    lows, highs, _ = np.broadcast_arrays(bounds.lb, bounds.ub, shape_template)
    return np.stack([lows, highs], -1)


def _may_be_lows_and_highs(bounds: Any, pairs: np.ndarray) -> bool:
    """Whether `bounds` of shape [2, 2] may be (lows, highs), as pyswarms takes them, instead of two pairs."""
    lows, highs = pairs
    if not isinstance(bounds, tuple | list) or (lows > highs).any() or (lows == highs).all():
        return False
    is_fixed_as_pair = pairs[:, 0] == pairs[:, 1]
    if isinstance(bounds, list) and all(isinstance(row, tuple) for row in bounds):
        return bool(is_fixed_as_pair.all())
    # Nested lists and nested tuples are the usual ways to write pairs, unless a pair would fix a variable.
    outer_type = list if isinstance(bounds, list) else tuple
    is_uniformly_nested = all(isinstance(row, outer_type) for row in bounds)
    return bool(is_fixed_as_pair.any()) or not is_uniformly_nested


def _describe_ambiguity(bounds: Any, pairs: np.ndarray) -> str:
    """Returns an error message with an unambiguous spelling of each reading of `bounds`."""
    as_pairs = [tuple(row) for row in pairs.tolist()]
    transposed = [tuple(column) for column in pairs.T.tolist()]
    pairs_text = f"np.array({as_pairs})" if _may_be_lows_and_highs(as_pairs, pairs) else str(as_pairs)
    return (
        f"bounds={bounds!r} may be a (low, high) pair per variable, or (lows, highs): for the first pass "
        f"{pairs_text}, and for the second {transposed}, which is list(zip(lows, highs))"
    )
