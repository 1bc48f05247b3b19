"""Calls a user's function, as the model of one fit or of a batch of fits."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchswarm.problem.data import Data
from torchswarm.problem.input_detection import InputDetector

# Maps points [n, P] and inputs [n, ...] to predictions [n, samples].
Predictor = Callable[[Tensor, Sequence[Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Model(abc.ABC):
    """A function from the parameters and the inputs of a fit to a prediction for each sample.

    `predict_one` defines the model. `predict_batch` is faster, but is wrong for a function that does not
    broadcast, so callers compare the two.

    Attributes:
        names: The names under which `function` gets the parameters, or None.
        is_numpy: Whether `function` gets NumPy arrays.
    """

    function: Callable[..., Any]
    names: tuple[str, ...] | None
    is_numpy: bool

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def sample_order(self) -> Tensor | None:
        """The permutation that makes similar samples adjacent, or None for the order in which they are."""
        return None

    @abc.abstractmethod
    def get_trace_key(self) -> Hashable:
        """Returns everything but `function` and the inputs' shapes on which `predict_one` depends."""

    @abc.abstractmethod
    def predict_one(self, point: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Maps `point` [P] and one fit's `inputs` to predictions [samples]."""

    @abc.abstractmethod
    def predict_batch(self, points: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Maps `points` [n, P] and `inputs` [n, ...] to predictions [n, samples], in one call."""

    def predict_each(self, points: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the same as `predict_batch`, with a call for each point."""
        return torch.stack(
            [self.predict_one(point, rows) for point, *rows in zip(points, *inputs, strict=True)]
        )

    def probe(self, numpy: bool | None, point: Tensor, inputs: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Returns the model with `is_numpy` resolved from `numpy`, and its prediction at `point`."""
        if numpy is not None:
            model = replace(self, is_numpy=numpy)
            return model, model.predict_one(point, inputs)

        detector = InputDetector(len(point))
        function = self.function

        def call_with_detector(*args: Any, **kwargs: Any) -> Any:
            with detector:
                output = function(*args, **kwargs)
            ambiguous_calls.append(detector.find_ambiguous_call(output))
            return output

        ambiguous_calls: list[str | None] = []
        try:
            # NumPy's functions accept most tensors, but not one that requires a gradient.
            with torch.inference_mode(False), torch.enable_grad():
                observed_model = replace(self, function=call_with_detector)
                prediction = observed_model.predict_one(point.clone().requires_grad_(), inputs).detach()
        except Exception as tensor_error:
            try:
                return self.probe(True, point, inputs)
            except Exception as array_error:
                array_note = f"Given NumPy arrays instead of tensors, {self.name} raised {array_error!r}."
            try:
                return self.probe(False, point, inputs)
            except Exception:
                tensor_error.add_note(array_note)
                raise tensor_error from None
        if ambiguous_calls[0]:
            raise TypeError(f"{self.name} calls {ambiguous_calls[0]}: pass numpy=True or numpy=False")
        return self, prediction

    def _convert_argument(self, tensor: Tensor) -> Any:
        """Returns a copy, because the function may write to its arguments."""
        if self.is_numpy:
            return tensor.numpy(force=True).copy()[()]
        return tensor.clone()

    def _call_function(self, template: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the function's result, with the dtype and the device of `template`."""
        with np.errstate(all="ignore"):  # a trial point may overflow, and is then rejected
            output = self.function(*args, **kwargs)
        if isinstance(output, list | tuple) and output and all(isinstance(item, Tensor) for item in output):
            output = torch.stack(output)
        if not isinstance(output, Tensor):
            if (array := np.array(output, order="C")).dtype.kind not in "biufc":
                raise TypeError(f"{self.name} must return an array of real numbers, not {output!r:.80}")
            output = torch.from_numpy(array)
        if output.is_complex():
            raise TypeError(f"{self.name} returns {output.dtype}; concatenate the real and imaginary parts")
        return output.to(template)


@dataclass(frozen=True, eq=False)
class CurveModel(Model):
    """`function(xdata, a, b, ...)`. If `xdata` is None, each fit has its own, which is its only input."""

    xdata: Tensor | None

    @property
    def sample_order(self) -> Tensor | None:
        xdata = self.xdata
        if xdata is None or xdata.ndim != 1 or (xdata[1:] >= xdata[:-1]).all():
            return None
        return xdata.argsort(stable=True)

    def get_trace_key(self) -> Hashable:
        """A trace precomputes whatever depends only on a shared `xdata`, so it depends on those values."""
        if self.xdata is None:
            return self.names
        digest = hashlib.sha256(self.xdata.numpy(force=True).tobytes()).digest()
        return self.names, self.xdata.shape, digest

    def predict_one(self, point: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        xdata = inputs[0] if self.xdata is None else self.xdata
        return self._call_with_parameters(xdata, point)

    def predict_batch(self, points: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Each parameter is a column [n, 1]."""
        xdata = inputs[0].movedim(0, -2) if self.xdata is None else self.xdata
        return self._call_with_parameters(xdata, points.T[:, :, None])

    def _call_with_parameters(self, xdata: Tensor, parameters: Tensor) -> Tensor:
        predictors = self._convert_argument(xdata)
        values = [self._convert_argument(value) for value in parameters.unbind()]
        if self.names is None:
            return self._call_function(parameters, predictors, *values)
        return self._call_function(parameters, predictors, **dict(zip(self.names, values, strict=True)))


@dataclass(frozen=True, eq=False)
class ResidualModel(Model):
    """`function(points)` or `function(points, data)`, as `minimize` calls an objective.

    Attributes:
        container: Packs the inputs as the user passed them, or is None without `data`.
    """

    container: Data | None
    is_vectorized: bool

    def get_trace_key(self) -> Hashable:
        structure = self.container and (self.container.keys, self.container.is_container)
        return self.names, self.is_vectorized, structure

    def predict_one(self, point: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if self.is_vectorized:
            return self.predict_batch(point[None], [tensor[None] for tensor in inputs])[0]
        return self._call_with_points(point, inputs)

    def predict_batch(self, points: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if not self.is_vectorized:
            return self.predict_each(points, inputs)
        if self.container is not None:
            points = points[:, None]
        residuals = self._call_with_points(points, inputs)
        if residuals.shape[:-1] != points.shape[:-1]:
            expected = ", ".join(map(str, points.shape[:-1]))
            raise ValueError(
                f"{self.name} returned shape {list(residuals.shape)} for points {list(points.shape)};"
                f" expected [{expected}, residuals]. For a function of one point, pass vectorized=False"
            )
        return residuals.flatten(0, -2)

    def _call_with_points(self, points: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if self.names is None:
            arguments = [self._convert_argument(points)]
        else:
            columns = map(self._convert_argument, points.unbind(-1))
            arguments = [dict(zip(self.names, columns, strict=True))]
        if self.container is not None:
            arguments.append(self.container.pack([self._convert_argument(tensor) for tensor in inputs]))
        return self._call_function(points, *arguments)
