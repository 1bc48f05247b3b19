"""The encoding between a swarm's positions and a domain's points, on one device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.frontend.random import RandomStream, compute_threefry_by_operators, make_seed_key
from torchswarm.space.decoding import (
    CompiledDecoder,
    Encoding,
    Exponentiation,
    compile_decoder,
    decode_positions,
)
from torchswarm.space.domain import Domain
from torchswarm.space.linear import LinearEqualities
from torchswarm.space.normalization import ObservationNormalizer
from torchswarm.space.variables import Variables


class Space:
    """A swarm moves in the box [low, high], and `to_points` decodes its positions.

    A position holds the logarithm of a log-scaled variable, a real number that rounds to an integer
    variable, and a `Choice`'s index in an order that each run shuffles.

    Args:
        domain: The valid points.
        dtype, device: Of positions and points.
        seed, run_numbers: Determine each run's order of the choices. Without runs, that is their declared
            order.

    Attributes:
        low, high: The box of the positions: [D], or [runs, D] where the runs' bounds differ.
        minimum, maximum: The limits of the points, in the same shape.
        is_identity: Whether positions are points.
        normalizer: Decodes positions into a policy's weights, in a policy search without bounds.
        linear: The linear equalities that positions are projected onto.
    """

    def __init__(
        self,
        domain: Domain,
        dtype: torch.dtype,
        device: torch.device,
        seed: int = 0,
        run_numbers: range | None = None,
    ) -> None:
        if device.type == "mps":
            raise ValueError(
                "device=mps is not supported, as controllers need float64 and MPS has none: pass "
                "device='cpu', and move the points to MPS inside the objective"
            )
        self.domain = domain
        self.device = device
        self.dim = domain.dim
        self.normalizer: ObservationNormalizer | None = None
        self.linear: LinearEqualities | None = None
        self.is_identity = not domain.needs_encoding
        self.minimum, self.maximum = torch.from_numpy(domain.get_limits(dtype)).to(device).unbind()
        self.low = self.minimum
        self.high = self.maximum
        self._choice_orders: dict[int, Tensor] = {}  # [runs, values] for each choice's variable index
        self._decoder_cache: tuple[Tensor, CompiledDecoder | None] | None = None  # for one tensor
        if domain.needs_encoding:
            self._is_integer = torch.from_numpy(domain.is_integer).to(device)
            self._is_logarithmic = torch.from_numpy(domain.is_logarithmic).to(device)
            margin = 0.5 * self._is_integer.to(dtype)  # gives the end values as much room as the others
            self.low = self._apply_logarithms(self.minimum - margin)
            self.high = self._apply_logarithms(self.maximum + margin)
        if domain.variables is not None and run_numbers is not None:
            self._shuffle_choices(domain.variables, seed, run_numbers)

    def set_normalizer(self, normalizer: ObservationNormalizer) -> None:
        """Makes the positions stand for changes to a policy's weights."""
        self.normalizer = normalizer
        self.is_identity = False

    def set_linear_equalities(self, system: tuple[Tensor, Tensor] | None) -> None:
        """`system` is the matrix and the target of the equalities that positions are projected onto."""
        self.linear = None if system is None else LinearEqualities(*system, self.low, ~self.domain.is_integer)

    def to_points(self, positions: Tensor, *, best: bool = False) -> Tensor:
        """Decodes `positions` [..., D], which hold each run's rows in turn, into a new tensor.

        With `best`, a policy's weights use the statistics with which the best position was last evaluated.
        """
        if self.normalizer is not None:
            return self.normalizer.to_weights(positions, best=best)
        if self.is_identity:
            return memory.copy_tensor(positions)
        run_count = len(self.minimum) if self.domain.has_bounds_per_run else 1
        points = self.decode(positions.reshape(run_count, -1, self.dim), *self._get_limits_by_particle())
        for index, orders in self._choice_orders.items():
            column = points.view(len(orders), -1, self.dim)[..., index]
            column.copy_(orders.gather(1, column.long()))
        return points.view(positions.shape)

    def decode(self, positions: Tensor, minimum: Tensor, maximum: Tensor) -> Tensor:
        """The part of `to_points` that can be compiled, which is all but the order of the choices."""
        exponentiation = None
        if self.domain.is_logarithmic.any():
            exponentiation = Exponentiation(positions.exp(), minimum.log(), maximum.log())
        encoding = Encoding(minimum, maximum, self._is_integer, self._is_logarithmic)
        return decode_positions(positions, encoding, exponentiation)

    def get_compiled_decoder(self, positions: Tensor) -> CompiledDecoder | None:
        """Returns a faster `to_points` for repeated use on a state's `positions` [R, N, D], or None."""
        if not self.domain.needs_encoding or self.normalizer is not None:
            return None
        if self._decoder_cache is None or self._decoder_cache[0] is not positions:
            encoding = Encoding(self.minimum, self.maximum, self._is_integer, self._is_logarithmic)
            decoder = compile_decoder(positions, self.domain, encoding, self._choice_orders)
            self._decoder_cache = positions, decoder
        return self._decoder_cache[1]

    def encode_initial_points(self, points: np.ndarray, run_count: int) -> Tensor:
        """Returns the positions [n, D] or [runs, n, D] of the result of `Domain.parse_initial_points`."""
        positions = torch.from_numpy(points).to(self.low)
        if self.domain.has_bounds_per_run or self._choice_orders:
            positions = positions.expand(run_count, -1, -1)
        positions = positions.clamp(*self._get_limits_by_particle())
        if self.domain.needs_encoding:
            positions = self._apply_logarithms(positions)
        for index, orders in self._choice_orders.items():
            positions[..., index] = orders.argsort().gather(1, positions[..., index].long()).to(positions)
        return positions

    def project(self, positions: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Projects `positions` [runs, n, D] onto the linear equalities, within the box [low, high].

        Returns the new positions, and the residuals of the old ones. Only real variables move.
        """
        assert self.linear is not None
        points = self.domain.get_numeric_values(self.to_points(positions))
        is_movable = torch.from_numpy(~self.domain.is_integer).to(positions.device)
        limits = [limit.unsqueeze(-2).expand_as(positions) for limit in (low, high)]
        if not self.is_identity:
            limits = [self.to_points(limit).where(is_movable, points) for limit in limits]
        point_rows, low_rows, high_rows = (tensor.flatten(0, 1) for tensor in (points, *limits))
        projected = self.linear.project(point_rows, low_rows, high_rows, is_movable).view_as(points)
        if not self.is_identity:
            encoded = self._apply_logarithms(projected.to(positions))
            projected = encoded.where(projected != points, positions)
        return projected, self.linear.compute_residuals(points)

    def compute_linear_violation(self, positions: Tensor) -> Tensor:
        """Returns the summed error in the linear equalities that remains at `positions` [..., D]."""
        assert self.linear is not None
        return self.linear.compute_violation(self.domain.get_numeric_values(self.to_points(positions)))

    def is_at_open_limit(self, points: Tensor) -> Tensor:
        """Returns whether each of `points` [runs, D] is near the limit of the search on an infinite side."""
        has_no_low, has_no_high = torch.from_numpy(self.domain.is_infinite).to(points.device).unbind(-1)
        is_at_low = has_no_low & (points <= self.minimum / 2)
        is_at_high = has_no_high & (points >= self.maximum / 2)
        return (is_at_low | is_at_high).any(-1)

    def _get_limits_by_particle(self) -> tuple[Tensor, Tensor]:
        """`minimum` and `maximum`, in a shape that broadcasts to [runs, n, D]."""
        if self.domain.has_bounds_per_run:
            return self.minimum[:, None], self.maximum[:, None]
        return self.minimum, self.maximum

    def _apply_logarithms(self, points: Tensor) -> Tensor:
        return points.log().where(self._is_logarithmic, points)

    def _shuffle_choices(self, variables: Variables, seed: int, run_numbers: range) -> None:
        """Gives each run a random order of each choice, so that the order of declaration has no effect."""
        if not variables.choices:
            return
        value_counts = [len(choice.values) for choice in variables.choices.values()]
        numbers = np.array(run_numbers, np.int32)[:, None, None]
        variable_indices = np.array(list(variables.choices), np.int32)[:, None]
        value_indices = np.arange(max(value_counts), dtype=np.int32)
        key = compute_threefry_by_operators(
            make_seed_key(seed).numpy()[:, None], numbers, int(RandomStream.LABELS)
        )
        words, _ = compute_threefry_by_operators(
            key, variable_indices, value_indices
        )  # [runs, choices, values]
        for choice_index, (index, value_count) in enumerate(
            zip(variables.choices, value_counts, strict=True)
        ):
            order = words[:, choice_index, :value_count].argsort(kind="stable")
            self._choice_orders[index] = torch.from_numpy(order).to(self.device)
