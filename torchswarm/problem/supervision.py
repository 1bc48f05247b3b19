"""Evaluates a problem point by point, for `workers`, `timeout` and `on_error`, or to complete a batch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchswarm.objectives.objective import Objective
from torchswarm.problem import ray_actors
from torchswarm.problem.data import Data
from torchswarm.problem.execution import Execution
from torchswarm.problem.failures import EXCEPTION, Failure, FailureLog
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.problem.scheduler import Call, CallScheduler
from torchswarm.problem.worker_calls import create_function_table

if TYPE_CHECKING:
    from torchswarm.problem.problem import PointwiseFunction, Problem

_SKIP_HINT = 'Pass on_error="skip" to count such an evaluation as failed, and to continue.'


class SupervisedFunction(Objective):
    """Stands in for a `FunctionAdapter`, and keeps each point's value as soon as it is known.

    Args:
        adapter: The function.
        scheduler: None calls the function in this process.
        failure_log: Counts the failed calls, whose values are NaN. With None, a failure raises.
    """

    is_pointwise = True

    def __init__(
        self, adapter: FunctionAdapter, scheduler: CallScheduler | None, failure_log: FailureLog | None
    ) -> None:
        self.adapter = adapter
        self.is_rowwise = adapter.is_rowwise or scheduler is not None
        self.numpy = adapter.numpy
        self.vectorized = adapter.vectorized and scheduler is None
        self._scheduler = scheduler
        self._failure_log = failure_log
        if scheduler is not None:
            self._function_index = scheduler.register_function(adapter.function, adapter.name)
        self._value_shape = adapter.default_value_shape
        self._batch_size = 0
        self._values: dict[int, Tensor | None] = {}  # by row of the current batch; None for a failure
        self._is_restored = False

    def __call__(self, points: Tensor) -> Tensor:
        return self.evaluate(points)

    def evaluate(self, points: Tensor, data: Data | None = None) -> Tensor:
        if not self._is_restored or len(points) != self._batch_size:
            self._values = {}
        self._is_restored = False
        self._batch_size = len(points)
        rows = [row for row in range(len(points)) if row not in self._values]
        if not self.adapter.takes_data:
            data = None
        if self._scheduler is not None:
            self._evaluate_in_workers(self._scheduler, points, data, rows)
        elif rows:
            self._evaluate_here(points, data, rows)
        return self._stack_values(points)

    def get_finished_values(self) -> tuple[int, dict[int, Tensor | None]]:
        """The size of the current batch, and the values so far by row."""
        return self._batch_size, dict(self._values)

    def restore_finished_values(self, batch_size: int, values: dict[int, Tensor | None]) -> None:
        """Makes the next `evaluate` skip the rows of `values`."""
        self._batch_size = batch_size
        self._values = dict(values)
        self._is_restored = True

    def clear_finished_values(self) -> None:
        self._values = {}

    def _evaluate_here(self, points: Tensor, data: Data | None, rows: list[int]) -> None:
        """A vectorized function gets all `rows` at once. Only if it raises does it get each row alone."""
        if self.adapter.vectorized and len(rows) > 1:
            try:
                values = self.adapter.evaluate(*_select_rows(points, data, rows))
            except Exception:
                if self._failure_log is None:
                    raise
            else:
                self._values.update(zip(rows, values.to("cpu", copy=True), strict=True))
                return
        for row in rows:
            try:
                values = self.adapter.evaluate(*_select_rows(points, data, [row]))
            except Exception as error:
                self._handle_failure(row, Failure(EXCEPTION, error))
            else:
                self._values[row] = values[0].to("cpu", copy=True)

    def _evaluate_in_workers(
        self, scheduler: CallScheduler, points: Tensor, data: Data | None, rows: list[int]
    ) -> None:
        """While `numpy` is None, a call that rejects arrays is repeated with tensors, and conversely.

        Arrays come first unless the function refers to torch, so that a worker need not import torch.
        """
        adapter = self.adapter
        points = points.cpu()
        first_failures: dict[int, Failure] = {}  # by row

        def build_call(row: int, needs_torch: bool) -> Call:
            point, row_data = _select_rows(points, data, [row])
            if row_data is not None:
                row_data = row_data.to(points.dtype, points.device)
            (arguments,) = adapter.build_calls(point, row_data, as_numpy=not needs_torch)
            return Call(row, arguments, needs_torch)

        def handle_outcome(call: Call, outcome: Any) -> Call | None:
            if not isinstance(outcome, Failure):
                if self.numpy is None:
                    self.numpy = not call.needs_torch
                try:
                    self._values[call.row] = adapter.convert_point_output(outcome, points.shape[-1])
                except (TypeError, ValueError) as error:
                    self._handle_failure(call.row, Failure(EXCEPTION, error))
                return None
            is_type_error = isinstance(outcome.error, TypeError | AttributeError)
            is_input_type_confirmed = self.numpy is not None and bool(self.numpy) != call.needs_torch
            if is_type_error and not is_input_type_confirmed and call.row not in first_failures:
                first_failures[call.row] = outcome
                return build_call(call.row, not call.needs_torch)
            if is_type_error and self.numpy is None:
                input_type = "tensors" if call.needs_torch else "NumPy arrays"
                note = f"Given {input_type} instead, it raised {outcome.error!r}."
                outcome = first_failures[call.row]
                outcome.error.add_note(note)
            if outcome.type == EXCEPTION and self.numpy is None and adapter.vectorized:
                outcome.error.add_note("For a function of one point, pass vectorized=False.")
            self._handle_failure(call.row, outcome)
            return None

        if self.numpy is None:
            needs_torch = adapter.fused is not None or _refers_to_torch(adapter.function)
        else:
            needs_torch = not self.numpy
        calls = [build_call(row, needs_torch) for row in rows]
        scheduler.run_calls(self._function_index, calls, handle_outcome)

    def _handle_failure(self, row: int, failure: Failure) -> None:
        if self._failure_log is None:
            if failure.type != EXCEPTION:
                failure.error.add_note(_SKIP_HINT)
            raise failure.error
        self._values[row] = None
        self._failure_log.record_failure(self.adapter.name, failure)

    def _stack_values(self, points: Tensor) -> Tensor:
        shapes = {tuple(value.shape) for value in self._values.values() if value is not None}
        if len(shapes) > 1:
            self._values = {}
            raise ValueError(f"{self.adapter.name} returned values of several shapes: {sorted(shapes)}")
        if shapes:
            (self._value_shape,) = shapes
        stacked = torch.full((len(points), *self._value_shape), math.nan, dtype=torch.float64, device="cpu")
        for row, value in self._values.items():
            if value is not None:
                stacked[row] = value
        return stacked.to(points.device)


@contextlib.contextmanager
def supervise_problem(
    problem: Problem, execution: Execution, failure_log: FailureLog, is_resumed: bool = False
) -> Iterator[Problem]:
    """Yields a problem whose functions are called as `execution` says. No worker outlives the block.

    `is_resumed` asks for `SupervisedFunction`s in any case, to restore the values of an unfinished batch.
    """
    objective = problem.objective
    assert objective is not None
    require_supported_objective(problem, execution)
    takes_one_point = isinstance(objective, FunctionAdapter) and not objective.vectorized
    with contextlib.ExitStack() as stack:
        scheduler = None
        if execution.actors > 1 and (execution.is_supervised or takes_one_point):
            stack.enter_context(ray_actors.start_cluster(execution.actors))
            scheduler = CallScheduler(ray_actors.ActorWorker, execution.actors, execution.timeout)
        elif execution.actors > 1:  # each actor gets a whole chunk of the batch
            objective = stack.enter_context(ray_actors.distribute_objective(objective, execution.actors))
        elif execution.needs_processes:
            scheduler = _create_local_scheduler(execution)
        if scheduler is not None:
            stack.callback(scheduler.close)
            if not isinstance(objective, FunctionAdapter):  # a formula
                convention = CallConvention(vectorized=True, numpy=False)
                objective = FunctionAdapter(objective, "the objective", convention)
        if scheduler is None and not execution.skips_errors and not is_resumed:
            yield replace(problem, objective=objective)
            return

        skip_log = failure_log if execution.skips_errors else None
        if isinstance(objective, FunctionAdapter):
            objective = SupervisedFunction(objective, scheduler, skip_log)
        # Ray's actors get the constraints only if those may hang or crash.
        constraint_scheduler = scheduler if execution.is_supervised else None
        constraints = problem.constraints and problem.constraints.wrap_functions(
            lambda adapter: SupervisedFunction(adapter, constraint_scheduler, skip_log)
        )
        gradient = problem.gradient
        if gradient is not None:
            assert isinstance(gradient.function, FunctionAdapter)
            gradient = replace(gradient, function=SupervisedFunction(gradient.function, scheduler, skip_log))
        yield replace(problem, objective=objective, constraints=constraints, gradient=gradient)


def restore_finished_values(
    functions: Mapping[int, PointwiseFunction],
    finished_values: Mapping[int, tuple[int, dict[int, Tensor | None]]],
) -> None:
    """Gives each of `functions` the stored result of its `get_finished_values`, or else clears its values."""
    for index, function in functions.items():
        function.clear_finished_values()
        if index in finished_values and isinstance(function, SupervisedFunction):
            function.restore_finished_values(*finished_values[index])


def require_supported_objective(problem: Problem, execution: Execution) -> None:
    if execution.actors > 1 and problem.gradient is not None:
        raise ValueError(
            f"jac can't be set with actors={execution.actors}: pass workers= for local processes"
        )
    if execution.actors > 1 and problem.objective_count > 1:
        raise ValueError(f"actors can't be set with objectives={problem.objective_count}: pass workers")
    if execution.is_supervised and problem.policy_task is not None:
        raise ValueError(
            "workers, timeout and on_error apply to functions, not to a PolicyTask, which runs its own "
            "environments in parallel"
        )


def _create_local_scheduler(execution: Execution) -> CallScheduler:
    from torchswarm import process_pool  # joblib is slow to import

    if not process_pool.can_start_workers():
        raise RuntimeError(
            "workers and timeout need child processes, which a daemonic process, such as a worker of "
            "multiprocessing.Pool, can't start"
        )
    start_worker = functools.partial(process_pool.Worker, create_function_table)
    return CallScheduler(start_worker, execution.workers, execution.timeout)


def _refers_to_torch(function: Callable[..., Any]) -> bool:
    """Whether `function` is a torch module, or names an object from torch in its own code."""
    if not inspect.isfunction(function):
        return isinstance(function, torch.nn.Module)
    variables = inspect.getclosurevars(function)
    for value in (*variables.globals.values(), *variables.nonlocals.values()):
        module_name = value.__name__ if inspect.ismodule(value) else type(value).__module__
        if isinstance(value, torch.nn.Module) or module_name.partition(".")[0] == "torch":
            return True
    return False


def _select_rows(points: Tensor, data: Data | None, rows: list[int]) -> tuple[Tensor, Data | None]:
    """Copies the points of `rows`. Unless those are all rows, each point gets its own row of `data`."""
    if data is None or len(rows) == len(points):
        return points[rows], data
    points_per_run = len(points) // data.row_count
    return points[rows], data.select_rows(torch.tensor(rows, device="cpu") // points_per_run)
