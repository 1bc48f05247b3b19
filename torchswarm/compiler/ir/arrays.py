"""Lazy arrays: traced tensors, each defined by a rule that computes its element at an index.

Nothing is computed when an array is created. `frontend.unroll` evaluates elements at constant indices, and
`schedule` evaluates them at loop counters. `indexing` defines views, slice assignments and gathers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.ir.scalars import SUPPORTED_DTYPES, Scalar, ScalarBuilder, TraceError

Shape = tuple[int, ...]
Index = tuple[Any, ...]  # an `int` or a `Scalar` for each axis
# Computes one element. It yields (array, index) for each element that it needs, and is sent that element.
ElementGenerator = Generator[tuple["Array", Index], Scalar, Scalar]

_creation_counter = itertools.count()


class Reduction(NamedTuple):
    op: str  # the primitive that combines two values
    axis: int


@dataclass(eq=False)
class Array:
    """An input (`name`), a constant (`data`), a `reduction` of one source, or the result of a `rule`."""

    shape: Shape
    dtype: torch.dtype
    sources: tuple[Array, ...] = ()
    rule: Callable[[ScalarBuilder, Index], ElementGenerator] | None = None
    cost: int = 0  # of one element, in simple operations; 0 for a view
    name: str | None = None
    data: Tensor | None = None
    reduction: Reduction | None = None
    gathered_source: Array | None = None  # the source that is read at computed indices
    should_materialize: bool = False  # a hint to compute the array in a separate loop, and store it
    condition: Array | None = None  # a boolean scalar; where it is false, that loop may be skipped
    creation_order: int = field(default_factory=_creation_counter.__next__)

    def __post_init__(self) -> None:
        if self.dtype not in SUPPORTED_DTYPES:
            raise TraceError(f"kernels do not support the dtype {self.dtype}")
        if 0 in self.shape and self.name is None:
            raise TraceError(f"the function creates an empty tensor, of shape {list(self.shape)}")


class ElementEvaluator:
    """Builds the scalar expressions of array elements, each only once.

    `read_element(array, index)` returns the element, a generator that computes the element, or None to use
    the array's own rule.
    """

    def __init__(
        self,
        builder: ScalarBuilder,
        read_element: Callable[[Array, Index], Scalar | ElementGenerator | None],
    ) -> None:
        self._builder = builder
        self._read_element = read_element
        self._cache: dict[tuple[Array, Index] | None, Scalar] = {}

    def evaluate_element(self, array: Array, index: Index) -> Scalar:
        return self.run_generator(_request_element(array, index))

    def run_generator(self, root: ElementGenerator) -> Scalar:
        """Uses an explicit stack, because a long chain of operations would exceed the recursion limit."""
        stack: list[tuple[tuple[Array, Index] | None, ElementGenerator]] = [(None, root)]
        element: Any = None
        while stack:
            key, generator = stack[-1]
            try:
                request = generator.send(element)
            except StopIteration as stop:
                element = self._cache[key] = stop.value
                stack.pop()
                continue
            element = self._cache.get(request) or self._read_element(*request)
            if element is None:
                array, index = request
                assert array.rule is not None
                element = array.rule(self._builder, index)
            if not isinstance(element, Scalar):
                stack.append((request, element))
                element = None  # a new generator must be sent None
        return element


def _request_element(array: Array, index: Index) -> ElementGenerator:
    return (yield array, index)


def broadcast_index(array: Array, index: Index) -> Index:
    """Converts an index into a broadcast result to the corresponding index into `array`."""
    trailing = index[len(index) - len(array.shape) :]
    if 1 not in array.shape:
        return trailing
    return tuple([0 if extent == 1 else i for extent, i in zip(array.shape, trailing, strict=True)])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Returns the shape to which all `shapes` broadcast, or raises `TraceError`."""
    distinct_shapes = set(shapes) - {()}
    if len(distinct_shapes) < 2:
        return next(iter(distinct_shapes), ())
    result = []
    for extents in itertools.zip_longest(*map(reversed, distinct_shapes), fillvalue=1):
        candidates = set(extents) - {1}
        if len(candidates) > 1:
            raise TraceError(f"the shapes {[list(shape) for shape in shapes]} can't be broadcast together")
        result.append(next(iter(candidates), 1))
    return tuple(reversed(result))


def from_function(
    shape: Shape, dtype: torch.dtype, function: Callable[[ScalarBuilder, Index], Scalar]
) -> Array:
    """Returns an array without sources, whose elements are `function(builder, index)`."""

    def compute_element(builder: ScalarBuilder, index: Index) -> ElementGenerator:
        yield from ()
        return function(builder, index)

    return Array(shape, dtype, (), compute_element)


def full(shape: Shape, value: float, dtype: torch.dtype) -> Array:
    return from_function(shape, dtype, lambda builder, index: builder.make_constant(value, dtype))


def arange(length: int, dtype: torch.dtype) -> Array:
    def convert_index(builder: ScalarBuilder, index: Index) -> Scalar:
        (i,) = index
        if isinstance(i, Scalar):
            return i.to(dtype)
        return builder.make_literal(i, dtype)

    return from_function((length,), dtype, convert_index)


def map_elements(
    function: Callable[..., Scalar], dtype: torch.dtype, sources: Sequence[Array], cost: int = 1
) -> Array:
    """Applies `function` to the corresponding elements of `sources`, which are broadcast together."""

    def compute_element(builder: ScalarBuilder, index: Index) -> ElementGenerator:
        operands = []
        for source in sources:
            operands.append((yield source, broadcast_index(source, index)))
        return function(*operands)

    shape = broadcast_shapes(*[source.shape for source in sources])
    return Array(shape, dtype, tuple(sources), compute_element, cost)


def cast(array: Array, dtype: torch.dtype) -> Array:
    if array.dtype == dtype:
        return array
    return map_elements(lambda element: element.to(dtype), dtype, [array])
