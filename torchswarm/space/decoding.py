"""Decodes the positions of integer, log-scaled and `Choice` variables, in eager torch or in a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import get_backend
from torchswarm.compiler.runtime.steps import RunBatch, Step, StepSequence, TensorBinding
from torchswarm.space.domain import Domain

_NOT_A_CHOICE = -1


class Encoding(NamedTuple):
    """Describes each variable. The tensors broadcast against positions [..., D]."""

    minimum: Tensor
    maximum: Tensor
    is_integer: Tensor
    is_logarithmic: Tensor


class Exponentiation(NamedTuple):
    """The elementary functions that decoding needs for log-scaled variables."""

    exponentials: Tensor  # of the positions
    log_minimum: Tensor
    log_maximum: Tensor


def decode_positions(positions: Tensor, encoding: Encoding, exponentiation: Exponentiation | None) -> Tensor:
    """Returns the points, with each choice as an index into its run's order.

    `exponentiation` is None if no variable is log-scaled.
    """
    minimum, maximum, is_integer, is_logarithmic = encoding
    points = positions
    if exponentiation is not None:
        # A position on the boundary must give its bound exactly, which exp(log(bound)) need not.
        values = maximum.where(positions >= exponentiation.log_maximum, exponentiation.exponentials)
        values = minimum.where(positions <= exponentiation.log_minimum, values)
        points = values.where(is_logarithmic, points)
    points = (points.round() + 0.0).where(is_integer, points)  # adding 0.0 removes −0.0
    return points.clamp(minimum, maximum).where(is_integer | is_logarithmic, positions)


class _DecodingRecord(NamedTuple):
    """The tensors of the decoding step, which writes `points`."""

    positions: Tensor
    points: Tensor
    encoding: Encoding
    exponentiation: Exponentiation
    choice_offsets: Tensor  # [D]: where each variable's order starts in `choice_orders`, or `_NOT_A_CHOICE`
    choice_orders: Tensor  # [R, V]: the concatenated orders of all choices, after one unused entry


def _decode_run(record: _DecodingRecord) -> _DecodingRecord:
    points = decode_positions(record.positions, record.encoding, record.exponentiation)
    is_choice = record.choice_offsets != _NOT_A_CHOICE
    indices = record.choice_offsets + points.where(is_choice, 1.0).int()
    return record._replace(points=record.choice_orders[indices].where(is_choice, points))


_DECODE_RUN = Step("decoding the positions", _decode_run)


class CompiledDecoder(NamedTuple):
    """Decodes one tensor of positions, whose values change, into one tensor of points."""

    points: Tensor  # [R * N, D]
    update_points: Callable[[], None]


@torch.inference_mode(False)  # the tensors outlive the caller's inference mode
def compile_decoder(
    positions: Tensor, domain: Domain, encoding: Encoding, choice_orders: Mapping[int, Tensor]
) -> CompiledDecoder | None:
    """Returns None unless `positions` [R, N, D] is small, and the back end is LLVM.

    The limits in `encoding` are [D] or [R, D]. `choice_orders` has [R, values] for each choice's index.
    """
    backend = get_backend(positions.device)
    if backend != "llvm":
        return None
    run_count, particle_count, dim = positions.shape
    points = torch.empty_like(positions)
    has_logarithms = domain.is_logarithmic.any()
    exponentiation = Exponentiation(positions, encoding.minimum, encoding.maximum)  # placeholders
    if has_logarithms:
        exponentiation = Exponentiation(
            torch.empty_like(positions), encoding.minimum.log(), encoding.maximum.log()
        )

    offsets = np.full(dim, _NOT_A_CHOICE, np.int32)
    orders = np.zeros((run_count, 1), domain.get_limits(positions.dtype).dtype)
    for index, order in choice_orders.items():
        offsets[index] = orders.shape[1]
        orders = np.concatenate([orders, order.numpy()], axis=1, dtype=orders.dtype)
    record = _DecodingRecord(
        positions, points, encoding, exponentiation, torch.from_numpy(offsets), torch.from_numpy(orders)
    )

    bindings = {name: _bind_tensor(name, tensor) for name, tensor in records.get_leaves(record).items()}
    is_active = torch.from_numpy(np.ones(run_count, np.int32))
    batch = RunBatch(record, bindings, is_active, particle_count, backend)
    launch = StepSequence(batch, [_DECODE_RUN]).get_chain()
    if launch is None:
        return None
    if not has_logarithms:
        return CompiledDecoder(points.flatten(0, 1), launch)

    # A kernel's exp may differ from torch's in the last bit, and `Space.to_points` must give the same points.
    compute_exponentials = functools.partial(torch.exp, positions, out=exponentiation.exponentials)

    def update_points() -> None:
        compute_exponentials()
        launch()

    return CompiledDecoder(points.flatten(0, 1), update_points)


def _bind_tensor(name: str, tensor: Tensor) -> TensorBinding:
    if name == "choice_orders":
        return TensorBinding(tensor, axes="V")
    if tensor.ndim == 3:
        return TensorBinding(tensor, axes="ND")
    return TensorBinding(tensor, per_run=tensor.ndim == 2, axes="D")
