"""Validates the arguments that describe a batch of fits, and reads its chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.fitting.jacobians import select_predictor
from torchswarm.fitting.model import CurveModel, Model, ResidualModel
from torchswarm.fitting.observations import (
    Observations,
    RowReader,
    Shape,
    UserArray,
    apply_sigma,
    is_floating_point,
    to_tensor,
    to_user_array,
)
from torchswarm.fitting.parameters import Box, Parameters
from torchswarm.fitting.starts import generate_starts
from torchswarm.problem.data import Data

# An `xdata` with the shape of `ydata` and at most this many rows may also hold the predictors of all fits.
_MAX_AMBIGUOUS_PREDICTOR_COUNT = 64
_MISSING_PROBE_COUNT = 4  # of points at which a residual must be NaN to be missing; chosen empirically


@dataclass(frozen=True)
class FitProblem:
    """A batch of fits.

    Attributes:
        values: The observed values, or None if the model returns residuals.
        inputs: The model's arguments that differ between fits.
    """

    model: Model
    parameters: Parameters
    batch_shape: Shape
    sample_count: int
    values: RowReader | None
    sigma: RowReader | None
    inputs: tuple[RowReader, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def fit_count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def row_length(self) -> int:
        """An upper bound on the number of values in the data of one fit."""
        return 2 * self.sample_count + sum(reader.row_length for reader in self.inputs)

    def read_box(self, fits: range) -> Box:
        return self.parameters.read_box(self.batch_shape, fits, self.dtype, self.device)

    def read_observations(self, fits: range) -> Observations:
        inputs = self._read_inputs(fits)
        if self.values is None:
            values = self._mark_missing_residuals(self.read_box(fits), inputs, len(fits))
        else:
            values = self.values.read_rows(fits, self.dtype, self.device)
        if self.sigma is None:
            return Observations(values, None, inputs)
        return Observations(*apply_sigma(values, self.sigma.read_rows(fits, self.dtype, self.device)), inputs)

    def probe_model(self, numpy: bool | None) -> tuple[FitProblem, Tensor]:
        """Returns the problem with the model's `is_numpy` resolved, and the first fit's prediction."""
        fits = range(1)
        point = self.read_box(fits).first_start[0]
        model, prediction = self.model.probe(numpy, point, [tensor[0] for tensor in self._read_inputs(fits)])
        return replace(self, model=model), prediction

    def _read_inputs(self, fits: range) -> tuple[Tensor, ...]:
        """`xdata` is converted to the dtype. Of `data`, only floating-point arrays are, as in `minimize`."""
        is_xdata = isinstance(self.model, CurveModel)
        return tuple(
            reader.read_rows(
                fits, self.dtype if is_xdata or is_floating_point(reader.array) else None, self.device
            )
            for reader in self.inputs
        )

    def _mark_missing_residuals(self, box: Box, inputs: tuple[Tensor, ...], fit_count: int) -> Tensor:
        """Returns zeros [fits, samples], with NaN for each residual that a NaN in the data makes NaN."""
        values = box.lower.new_zeros(fit_count, self.sample_count)
        has_nan = torch.zeros(fit_count, dtype=torch.bool, device=self.device)
        for tensor in inputs:
            has_nan |= tensor.isnan().reshape(fit_count, -1).any(1)
        fit_indices = has_nan.nonzero()[:, 0]
        if not len(fit_indices):
            return values
        box = box.select_fits(fit_indices)
        inputs = tuple(tensor[fit_indices] for tensor in inputs)
        starts = generate_starts(box, range(_MISSING_PROBE_COUNT), seed=0)
        starts = starts.expand(len(fit_indices), -1, -1)
        first_inputs = [tensor[:1].expand(_MISSING_PROBE_COUNT, *tensor.shape[1:]) for tensor in inputs]
        predict = select_predictor(self.model, starts[0], first_inputs)
        is_missing = torch.stack([predict(points, inputs).isnan() for points in starts.unbind(1)]).all(0)
        values[fit_indices] = values[fit_indices].masked_fill(is_missing, math.nan)
        return values


def build_curve_problem(
    function: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    parameters: Parameters,
    *,
    sigma: Any,
    numpy: bool | None,
    dtype: torch.dtype,
    device: torch.device,
) -> FitProblem:
    """Calls `function` once or twice, to check its result and to learn whether the fits share `xdata`."""
    values = to_user_array("ydata", ydata)
    shape = tuple(values.shape)
    if not shape or 0 in shape:
        raise ValueError(f"ydata has shape {list(shape)}; expected [..., samples], with no empty axis")
    batch_shape = shape[:-1]
    parameters.validate_batch_shape(batch_shape)
    predictors = to_user_array("xdata", xdata)
    template = FitProblem(
        model=CurveModel(function, parameters.names, is_numpy=False, xdata=None),
        parameters=parameters,
        batch_shape=batch_shape,
        sample_count=shape[-1],
        values=RowReader(values, batch_shape),
        sigma=_parse_sigma(sigma, batch_shape, shape[-1]),
        inputs=(),
        dtype=dtype,
        device=device,
    )

    candidates = []
    may_be_per_fit = bool(batch_shape) and tuple(predictors.shape[-len(shape) :]) == shape
    if not may_be_per_fit or template.fit_count <= _MAX_AMBIGUOUS_PREDICTOR_COUNT:
        shared_model = CurveModel(function, parameters.names, False, to_tensor(predictors, dtype, device))
        candidates.append(replace(template, model=shared_model))
    if may_be_per_fit:
        candidates.append(replace(template, inputs=(_read_per_fit_predictors(predictors, batch_shape),)))
    description = f"xdata has shape {list(predictors.shape)}, and ydata has shape {list(shape)}"
    for candidate in candidates:
        try:
            problem, prediction = candidate.probe_model(numpy)
        except Exception as error:
            if candidate is not candidates[-1]:
                continue
            error.add_note(
                f"It was called with xdata and {parameters.count} scalar parameters; {description}."
            )
            raise
        if prediction.shape == shape[-1:]:
            return problem
    raise ValueError(
        f"{template.model.name} returned shape {list(prediction.shape)}; expected [{shape[-1]}], a value"
        f" for each sample on the last axis of ydata ({description})"
    )


def _read_per_fit_predictors(predictors: UserArray, batch_shape: Shape) -> RowReader:
    """Moves the axes of the fits before those of the predictors."""
    leading_count = predictors.ndim - len(batch_shape) - 1
    source = tuple(range(leading_count, leading_count + len(batch_shape)))
    destination = tuple(range(len(batch_shape)))
    if isinstance(predictors, Tensor):
        return RowReader(predictors.movedim(source, destination), batch_shape)
    return RowReader(np.moveaxis(predictors, source, destination), batch_shape)


def build_residual_problem(
    function: Callable[..., Any],
    data: Any,
    parameters: Parameters,
    *,
    sigma: Any,
    vectorized: bool,
    numpy: bool | None,
    dtype: torch.dtype,
    device: torch.device,
) -> FitProblem:
    """Calls `function` once, to count its residuals."""
    container = None
    arrays = []
    batch_shape = parameters.batch_shape
    if data is not None:
        keys = tuple(data) if isinstance(data, Mapping) else None
        container = Data((), keys, is_container=isinstance(data, Mapping | tuple))
        items = data.values() if isinstance(data, Mapping) else data if container.is_container else [data]
        arrays = [to_user_array("data", item) for item in items]
        row_counts = {tuple(array.shape[:1]) for array in arrays}
        if len(row_counts) != 1 or row_counts <= {(), (0,)}:
            shapes = [list(array.shape) for array in arrays]
            raise ValueError(f"data must have a row for each fit, but has the shapes {shapes}")
        batch_shape = row_counts.pop()
    parameters.validate_batch_shape(batch_shape)
    problem, residuals = FitProblem(
        model=ResidualModel(function, parameters.names, False, container, vectorized),
        parameters=parameters,
        batch_shape=batch_shape,
        sample_count=0,
        values=None,
        sigma=None,
        inputs=tuple(RowReader(array, batch_shape) for array in arrays),
        dtype=dtype,
        device=device,
    ).probe_model(numpy)
    if residuals.ndim != 1 or not len(residuals):
        raise ValueError(
            f"{problem.model.name} returned shape {list(residuals.shape)} for one point; expected [residuals]"
        )
    return replace(
        problem, sample_count=len(residuals), sigma=_parse_sigma(sigma, batch_shape, len(residuals))
    )


def _parse_sigma(sigma: Any, batch_shape: Shape, sample_count: int) -> RowReader | None:
    if sigma is None:
        return None
    array = to_user_array("sigma", sigma)
    reader = RowReader.from_broadcast("sigma", array, batch_shape, (sample_count,))
    if array.ndim <= 1 and (array <= 0).any():  # a row of one fit in a batch would fail only that fit
        raise ValueError(f"sigma has the value {array.min().item()}; expected positive standard deviations")
    return reader
