"""Tensor functions that give the compiler more information than their plain torch equivalents do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend.symbols import Symbol, active_tracer
from torchswarm.compiler.ir import arrays
from torchswarm.compiler.ir.arrays import Index
from torchswarm.compiler.ir.scalars import Scalar, ScalarBuilder


def make_index_range(length: int, template: Tensor) -> Tensor:
    """Returns 0, 1, ..., length − 1 as int32, on the device of `template`.

    A kernel uses its loop counter for these values, whereas it would load the result of `torch.arange`.
    """
    if active_tracer.get() is None:
        return torch.arange(length, dtype=torch.int32, device=template.device)
    return Symbol.from_array(arrays.arange(length, torch.int32))


def make_size_scalar(length: int, template: Tensor) -> Tensor:
    """Returns `length` as an int32 scalar, on the device of `template`.

    A kernel receives the value at run time, whereas a Python integer would be a compile-time constant.
    """
    if active_tracer.get() is None:
        return torch.full((), length, dtype=torch.int32, device=template.device)

    def make_element(builder: ScalarBuilder, index: Index) -> Scalar:
        (size,) = builder.to_scalars(builder.make_size(length))
        return size.to(torch.int32)

    return Symbol.from_array(arrays.from_function((), torch.int32, make_element))


def materialize_tensor(tensor: Tensor, condition: Tensor | None = None) -> Tensor:
    """Returns `tensor`, which a kernel computes in a separate loop and stores.

    If the boolean scalar `condition` is false, a kernel may skip that loop and leave the result undefined.
    """
    tracer = active_tracer.get()
    if tracer is None:
        return tensor
    source = tracer.to_array(tensor)
    result = arrays.map_elements(lambda element: element, source.dtype, [source])
    result.should_materialize = True
    if condition is not None:
        condition_array = tracer.to_array(condition)
        result = dataclasses.replace(result, sources=(source, condition_array), condition=condition_array)
    return Symbol.from_array(result)


def where_unlikely(condition: Tensor, unlikely_value: Tensor, likely_value: Tensor) -> Tensor:
    """`torch.where` for values of one dtype. A kernel branches on `condition`, which is usually false."""
    tracer = active_tracer.get()
    if tracer is None:
        return torch.where(condition, unlikely_value, likely_value)
    dtype = likely_value.dtype

    def select_element(*operands: Scalar) -> Scalar:
        return operands[0].builder.make_node("where_unlikely", dtype, operands)

    sources = [tracer.to_array(tensor) for tensor in (condition, unlikely_value, likely_value)]
    return Symbol.from_array(arrays.map_elements(select_element, dtype, sources))


def apply_word_formula(
    formula: Callable[..., tuple[Any, Any]], *words: Tensor | int, cost: int
) -> tuple[Tensor, Tensor]:
    """Returns `formula(*words)`, where `formula` computes two int32 words with Python's operators.

    A trace applies `formula` directly to scalars, and records one array for each result rather than one for
    each operator. `cost` is the number of operators.
    """
    tracer = active_tracer.get()
    if tracer is None:
        return formula(*words)
    sources = [
        tracer.to_array(word) if isinstance(word, Tensor) else arrays.full((), int(word), torch.int32)
        for word in words
    ]
    cached_formula = functools.lru_cache(16)(formula)  # both results share one evaluation
    first = arrays.map_elements(lambda *scalars: cached_formula(*scalars)[0], torch.int32, sources, cost)
    second = arrays.map_elements(lambda *scalars: cached_formula(*scalars)[1], torch.int32, sources, cost)
    return Symbol.from_array(first), Symbol.from_array(second)
