"""Calls a user's function with the arguments that it expects, and validates what it returns."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.runtime.dispatch import get_backend
from torchswarm.objectives.fused import Fused
from torchswarm.objectives.objective import Objective
from torchswarm.problem.conversion import to_constraint_values, to_costs, to_objective_values, to_real_tensor
from torchswarm.problem.data import Data
from torchswarm.problem.input_detection import InputDetector
from torchswarm.space.variables import Variables

_ONE_POINT_HINT = "; for a function of one point, pass vectorized=False"
_NUMPY_HINT = "; for one written for NumPy, pass numpy=True"

Arguments = tuple[Any, ...]


class CallConvention(NamedTuple):
    """How the functions of a problem take their points. The first call resolves a flag that is None."""

    vectorized: bool | None = None
    numpy: bool | None = None
    variables: Variables | None = None  # None if a point is a plain vector
    has_data: bool = False
    objective_count: int = 1


class FunctionAdapter(Objective):
    """Presents a user's objective or constraint function as a map from points [n, D] to a tensor.

    The function may take a batch or one point, tensors or NumPy arrays, vectors or named variables, and
    a second argument with its runs' data.

    Args:
        function: A callable, which may be a `Fused` one.
        name: For error messages.
        convention: The problem's.
        is_constraint: Whether the result is [n, k] and `data` is optional. Otherwise the result is [n].
        is_derivative: Whether the result is [n, k], from the same arguments as an objective gets.
    """

    may_modify_points = True

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        convention: CallConvention,
        is_constraint: bool = False,
        is_derivative: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {function!r:.80}")
        self.name = name
        self.objective_count = 1 if is_constraint else convention.objective_count
        self.fused = function.with_objectives(self.objective_count) if type(function) is Fused else None
        self.function = function if self.fused is None else self.fused.function
        self.variables = convention.variables
        self.takes_data = convention.has_data and (not is_constraint or _needs_two_arguments(self.function))
        is_constraint = is_constraint or is_derivative
        self.vectorized = convention.vectorized is None or bool(convention.vectorized)
        self.numpy = convention.numpy
        if self.variables is not None and not self.vectorized and not self.takes_data:
            self.numpy = True  # the function gets plain Python values either way
        self.is_rowwise = self.takes_data or not self.vectorized
        self.is_pointwise = not self.vectorized
        self._is_constraint = is_constraint
        self._takes_vectors = self.variables is None and not self.takes_data
        if self.fused is not None and self.vectorized and not self.numpy and not is_constraint:
            self.traces = self.fused.traces
        self._may_take_one_point = convention.vectorized is None and self._takes_vectors
        self._may_misalign_runs = self.vectorized and self.takes_data and not is_derivative
        self._accepts_scalar = convention.vectorized is not None  # as the value of a batch of one point
        self.default_value_shape: tuple[int, ...] = (1,) if is_constraint else ()  # until a call succeeds
        if self.objective_count > 1:
            self.default_value_shape = (self.objective_count,)
        # The size of the current batch, and the results so far of a function of one point.
        self._batch_size = 0
        self._outputs: list[Any] = []
        self._result_name = f"What {name} returns"
        self._hint = _ONE_POINT_HINT if self.vectorized else ""
        if self.numpy is None:
            self._hint += _NUMPY_HINT

    def __call__(self, points: Tensor) -> Tensor:
        return self.evaluate(points)

    @property
    def is_resolved(self) -> bool:
        """Whether a first call has settled the convention, and a later call needs no inspection."""
        return self.numpy is not None and not self._may_take_one_point and not self._may_misalign_runs

    def evaluate(self, points: Tensor, data: Data | None = None) -> Tensor:
        """The function may modify `points`, but gets a copy of `data`."""
        if self.traces and self.get_program(points.shape[-1], points.dtype, get_backend(points.device)):
            assert self.fused is not None
            return self.fused(points)
        if not self.takes_data:
            data = None
        needs_inspection = self.numpy is None or (self._may_take_one_point and not self.numpy)
        if needs_inspection:
            outputs = self._call_and_inspect(points, data)
        else:
            needs_points_later = self._may_take_one_point or self._may_misalign_runs
            outputs = self._call(points.clone() if needs_points_later else points, data)
        shape = points.shape
        values = self._to_tensor(outputs, shape[0], data)
        if self._may_take_one_point or self._may_misalign_runs:
            values = values.clone()  # the function may reuse its buffer in the calls below
        if self._may_take_one_point:
            self._refuse_function_of_one_point(points, values)
            self._may_take_one_point = False
        if self._may_misalign_runs and data is not None:
            self._refuse_misaligned_runs(points, data)
            self._may_misalign_runs = False
        return self._validate_shape(values, shape)

    def convert_outputs(self, outputs: list[Any], points_shape: torch.Size) -> Tensor:
        """Validates the results of the calls for a batch without data, and returns them as one tensor."""
        return self._validate_shape(self._to_tensor(outputs, points_shape[0], None), points_shape)

    def convert_point_output(self, output: Any, dim: int) -> Tensor:
        """Validates the result of a call for one point, and returns the cost [] or the values [k]."""
        values = to_real_tensor(output if self.vectorized else [output], self._result_name)
        if self.vectorized and self._accepts_scalar and not values.ndim:
            values = values[None]
        elif self.vectorized and self.takes_data and values.shape[:2] == (1, 1):
            values = values[0]
        return self._validate_shape(values, torch.Size((1, dim)))[0].to("cpu", copy=True)

    def get_finished_values(self) -> tuple[int, dict[int, Tensor | None]]:
        """The size of the current batch, and the valid values so far by row."""
        values: dict[int, Tensor | None] = {}
        for row, output in enumerate(self._outputs):
            with contextlib.suppress(TypeError, ValueError):
                values[row] = self.convert_point_output(output, 1)
        return self._batch_size, values

    def clear_finished_values(self) -> None:
        self._outputs = []

    def get_program(self, dim: int, dtype: torch.dtype, backend: str) -> LoopProgram | None:
        if self.fused is None or self.traces is None or not self._takes_vectors:
            return None
        return self.fused.get_program(dim, dtype, backend)

    def verify(self, points: Tensor, scale: Tensor | float = 1.0) -> None:
        if self.fused is not None and self._takes_vectors:
            self.fused.verify(points, scale)

    def count_gpu_operations(self, dim: int, dtype: torch.dtype) -> int | None:
        if self.numpy or not self.vectorized:
            return None
        if self.fused is None or not self._takes_vectors:
            return 0
        return self.fused.count_gpu_operations(dim, dtype) or 0

    def build_calls(self, points: Tensor, data: Data | None, as_numpy: bool) -> list[Arguments]:
        """The arguments of one call for the whole batch, or of one call for each point."""
        x: Any = points.cpu().numpy() if as_numpy else points
        if data is None and self.vectorized:
            return [(x if self.variables is None else self.variables.to_columns(x),)]
        if data is None:
            return [(point,) for point in self._split_points(x)]
        arrays: list[Any] = [tensor.clone() for tensor in data.tensors]
        if as_numpy:
            arrays = [tensor.cpu().numpy() for tensor in arrays]
        x = x.reshape(data.row_count, len(points) // data.row_count, points.shape[-1])
        if self.vectorized:
            return [(x if self.variables is None else self.variables.to_columns(x), data.pack(arrays))]
        rows = [data.pack(row) for row in zip(*arrays, strict=True)]
        return [(point, row) for run, row in zip(x, rows, strict=True) for point in self._split_points(run)]

    def _split_points(self, points: Any) -> Iterable[Any]:
        return points if self.variables is None else self.variables.to_points(points)

    def _call(self, points: Tensor, data: Data | None) -> list[Any]:
        if self._takes_vectors and self.vectorized and not self.numpy:
            return [self.function(points)]
        calls = self.build_calls(points, data, bool(self.numpy))
        if self.vectorized:
            return [self.function(*calls[0])]
        outputs = self.begin_batch(len(calls))
        for arguments in calls:
            outputs.append(self.function(*arguments))
        return outputs

    def begin_batch(self, call_count: int) -> list[Any]:
        """Returns the list for the results, which `get_finished_values` reads after an exception."""
        outputs: list[Any] = []
        if not self.vectorized:
            self._batch_size = call_count
            self._outputs = outputs
        return outputs

    def _call_and_inspect(self, points: Tensor, data: Data | None) -> list[Any]:
        """Calls the function on tensors, and resolves `numpy` from what it does with them."""
        detector = InputDetector(points.shape[-1])
        calls = self.build_calls(points.clone(), data, as_numpy=False)
        outputs = self.begin_batch(len(calls))
        try:
            with detector:
                for arguments in calls:
                    outputs.append(self.function(*arguments))
        except Exception as tensor_error:
            if self.numpy is not None or not isinstance(tensor_error, TypeError | AttributeError):
                tensor_error.add_note(self._describe_input(points, data))
                raise
            calls = self.build_calls(points.clone(), data, as_numpy=True)
            # The results from tensors must not be mixed with those from arrays in one list.
            outputs[:] = [to_real_tensor(output, self._result_name).cpu().numpy() for output in outputs]
            try:
                for arguments in calls[len(outputs) :]:
                    outputs.append(self.function(*arguments))
            except Exception as array_error:
                tensor_error.add_note(f"Given a NumPy array instead, it raised {array_error!r}{self._hint}.")
                raise tensor_error from None
            self.numpy = True
            return outputs
        if (
            self.numpy is None
            and self.fused is None
            and (ambiguous_call := detector.find_ambiguous_call(outputs))
        ):
            raise ValueError(
                f"{self.name} calls {ambiguous_call}: pass numpy=True if it is written for NumPy, "
                "or else numpy=False"
            )
        self.numpy = False
        self._may_take_one_point &= detector.may_mix_rows
        return outputs

    def _describe_input(self, points: Tensor, data: Data | None) -> str:
        shape = list(points.shape)
        if data is not None:
            shape[:1] = data.row_count, len(points) // data.row_count
        return f"The points were a tensor {shape} of {points.dtype}{self._hint}."

    def _to_tensor(self, outputs: list[Any], point_count: int, data: Data | None) -> Tensor:
        """Joins the results of the calls, and merges the axis of runs into that of points."""
        values = to_real_tensor(outputs[0] if self.vectorized else outputs, self._result_name)
        if data is None or not self.vectorized:
            return values
        expected_shape = [data.row_count, point_count // data.row_count]
        if list(values.shape[:2]) != expected_shape:
            raise ValueError(
                f"{self._result_name} must have shape {expected_shape}, which is [runs, points], not "
                f"{list(values.shape)}; a run's row meets its points as `data[:, None]`{self._hint}"
            )
        return values.flatten(0, 1)

    def _validate_shape(self, values: Tensor, points_shape: torch.Size) -> Tensor:
        batch_shape = points_shape[:-1]
        if self._is_constraint:
            return to_constraint_values(values, batch_shape, self._result_name, self._hint)
        if self.objective_count > 1:
            hint = "" if values.shape[:1] == batch_shape else self._hint
            return to_objective_values(values, batch_shape, self.objective_count, self._result_name, hint)
        if values.shape == batch_shape:
            return values
        # Several values for each point are no sign of a function of one point, unless one per variable.
        has_several_values = values.shape[:-1] == batch_shape and values.shape != points_shape
        return to_costs(values, batch_shape, self._result_name, "" if has_several_values else self._hint)

    def _refuse_function_of_one_point(self, points: Tensor, values: Tensor) -> None:
        """On a square batch, such a function's result can pass for one value per point.

        Other shapes are then tried. The empty batch evaluates no point, and clears most functions.
        """
        point_count, dim = points.shape
        is_square = point_count == dim and values.shape[:1] == (point_count,)
        if dim == 1 or not (is_square or values.shape == points.shape):
            return
        if self._accepts_points(points[:0]) or not self._accepts_points(points[0]):
            return
        rectangular = points[[0, -1, 0] if dim == 2 else [0, -1]]
        try:
            (output,) = self._call(rectangular, None)
            self._validate_shape(to_real_tensor(output, self._result_name), rectangular.shape)
        except Exception as error:
            error.add_note(
                f"{self.name} takes one point, and failed on a batch that is not square{self._hint}."
            )
            raise

    def _accepts_points(self, points: Tensor, data: Data | None = None) -> bool:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            values = self._to_tensor(self._call(points.clone(), data), len(points), data)
            self._validate_shape(values, points.shape)
            return True
        return False

    def _refuse_misaligned_runs(self, points: Tensor, data: Data) -> None:
        """A run axis that is broadcast against another axis of the same length raises no error by itself.

        Another number of runs is therefore tried: with no points, which clears most functions, and
        otherwise with one point per run.
        """
        if data.row_count == 1:
            return
        run_count = 3 if data.row_count == 2 else 2
        first_rows = torch.zeros(run_count, dtype=torch.int64, device=points.device)
        probe_data = data.select_rows(first_rows)
        if self._accepts_points(points[:0], probe_data):
            return
        try:
            self._to_tensor(self._call(points[first_rows], probe_data), run_count, probe_data)
        except Exception as error:
            error.add_note(
                f"{self.name} accepted {data.row_count} runs but failed on {run_count}, so it broadcasts the "
                "run axis against another axis; a run's row meets its points as `data[:, None]`."
            )
            raise


def build_objective(function: Callable[..., Any], name: str, convention: CallConvention) -> Objective:
    """Wraps a plain or fused function in an adapter. Formulas and policy tasks need none."""
    if not isinstance(function, Objective) or type(function) is Fused:
        return FunctionAdapter(function, name, convention)
    if convention.variables is not None or convention.has_data:
        raise ValueError(f"{function} takes plain vectors, so it can't be given names, choices or data")
    if function.objective_count != convention.objective_count:
        raise ValueError(
            f"objectives={convention.objective_count} does not match {function}, "
            f"whose number of objectives is {function.objective_count}"
        )
    return function


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function has no signature
        return False
    return False
