"""Placeholder sizes, with which one trace of the library's own code serves for problems of every size.

Each axis is named by a letter, or by "-" if its length is a constant of the code. Traced code may test
whether an axis is longer than `MAX_SHORT_LENGTH`. For any other use of a length it must call
`hints.make_size_scalar`. That excludes torch's `mean` and `var`, which would divide by the placeholder.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

MAX_SHORT_LENGTH = 256  # chosen empirically
_CONSTANT_AXIS = "-"

# By axis name: the placeholders for a short and for a long axis. They are distinct primes.
_PLACEHOLDER_SIZES = {
    "N": (251, 2003),  # particles
    "D": (241, 2011),  # dimensions
    "K": (239, 2017),  # neighbors
    "L": (233, 2027),  # links, or sampled particles
    "C": (229, 2029),  # constraints
    "M": (227, 2039),  # D + C
    "V": (223, 2053),  # visited points
    "E": (211, 2063),  # episodes of each point
    "O": (199, 2069),  # observations
    "P": (193, 2081),  # slots of an archive of non-dominated points
}
_AXIS_NAMES = {size: axis_name for axis_name, sizes in _PLACEHOLDER_SIZES.items() for size in sizes}


def get_placeholder_size(axis_name: str, length: int) -> int:
    """Returns the size with which an axis of this name and `length` is traced."""
    if axis_name == _CONSTANT_AXIS:
        return length
    short_size, long_size = _PLACEHOLDER_SIZES[axis_name]
    return long_size if length > MAX_SHORT_LENGTH else short_size


def get_placeholder_shape(axis_names: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns `shape` with a placeholder for each named axis. With no `axis_names`, all axes are constant."""
    if not axis_names:
        return tuple(shape)
    return tuple(get_placeholder_size(name, length) for name, length in zip(axis_names, shape, strict=True))


def get_axis_names(shape: Sequence[int]) -> str:
    """Returns the axis names of a shape that was traced with placeholders."""
    return "".join(_AXIS_NAMES.get(length, _CONSTANT_AXIS) for length in shape)


def map_placeholder_sizes(named_shapes: Iterable[tuple[str, Sequence[int]]]) -> Mapping[int, int] | None:
    """Returns the actual size of each placeholder, given pairs of axis names and actual shapes.

    Returns None if a constant length, or that length minus 1, could be mistaken for a placeholder.
    """
    actual_sizes = {}
    for axis_names, shape in named_shapes:
        for name, length in zip(axis_names or _CONSTANT_AXIS * len(shape), shape, strict=True):
            if name != _CONSTANT_AXIS:
                actual_sizes[get_placeholder_size(name, length)] = length
            elif length in _AXIS_NAMES or length - 1 in _AXIS_NAMES:
                return None
    return actual_sizes
