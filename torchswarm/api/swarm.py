"""A search in progress, which its user drives by ask and tell or with `run`."""

from __future__ import annotations

import copy
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from torch import Tensor

from torchswarm import memory, storage
from torchswarm.api import objective_check, serialization, warm_start
from torchswarm.api.constraint_usage import ConstraintUsage
from torchswarm.api.history import HistoryRecorder
from torchswarm.api.horizon import plan_noisy_search
from torchswarm.api.options import Options
from torchswarm.api.outcome import StopReason, compute_statuses, find_stop_reason
from torchswarm.api.plan import SearchPlan, plan_search
from torchswarm.api.result import Result, build_result
from torchswarm.api.run_loop import Callback, build_final_result, supervise_run
from torchswarm.api.serialization import Stored, UserObjects
from torchswarm.compiler.runtime.dispatch import CPU, is_auto_device, resolve_device
from torchswarm.devices.selection import find_tensor_device, select_device
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.conversion import to_constraint_values, to_costs, to_objective_values
from torchswarm.problem.data import Data
from torchswarm.problem.execution import DEFAULT_EXECUTION, Execution
from torchswarm.problem.failures import FailureLog
from torchswarm.problem.problem import Problem, build_problem, build_space
from torchswarm.space.normalization import ObservationNormalizer
from torchswarm.status import Status
from torchswarm.swarm import engine_pool
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.evaluation import Evaluation
from torchswarm.swarm.interrupts import defer_interrupts
from torchswarm.swarm.move import Move
from torchswarm.swarm.settings import Settings
from torchswarm.validation import MAX_INT32, validate_integer

# For the index of each function: the size of an unfinished batch, and its values by row. None is a failure.
FinishedValues = dict[int, tuple[int, dict[int, Tensor | None]]]


class Swarm:
    """A search that advances by `ask` and `tell`, or by `run`, and can be saved at any time.

    Pass constraints to every `run` and `tell` or to none, also after `load`. With `device="auto"`, the device
    is selected at the first `ask`, and whenever `run` gets a new objective.

    Args:
        bounds: As in `minimize`, or else a `PolicyTask`.
        task: The `PolicyTask`, where there are bounds too.
        x0, y0, objectives, maximize, integers, data, noisy, linear_equalities: As in `minimize`.
        workers, timeout, on_error: As in `minimize`: the defaults of `run`, which are saved with the swarm.
        options: The other keywords of `minimize`, apart from those that `run` takes.
    """

    def __init__(
        self,
        bounds: Any = None,
        *,
        task: PolicyTask | None = None,
        x0: Any = None,
        y0: Any = None,
        objectives: int | None = None,
        maximize: bool | Sequence[bool] = False,
        integers: Any = None,
        data: Any = None,
        noisy: bool | None = None,
        linear_equalities: Any = None,
        workers: int | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        **options: Any,
    ) -> None:
        if isinstance(bounds, PolicyTask):
            task = bounds
            bounds = None
        problem = build_problem(
            task,
            bounds,
            x0=x0,
            y0=y0,
            objectives=objectives,
            maximize=maximize if task is None else True,
            integers=integers,
            data=data,
            noisy=noisy,
            linear_equalities=linear_equalities,
        )
        search_options = Options.from_keywords("Swarm", options)
        device = search_options.device or find_tensor_device(x0, bounds, data)
        execution = DEFAULT_EXECUTION.override(workers, timeout, on_error)
        plan = plan_search(problem, search_options, execution.workers, allows_unknown_length=True)
        self._initialize(problem, plan, device)
        self.execution = execution
        self._options: Options | None = search_options

    @classmethod
    def from_plan(cls, problem: Problem, plan: SearchPlan, device: str | torch.device | None) -> Swarm:
        """A swarm for a problem and a plan that are already validated."""
        swarm = cls.__new__(cls)
        swarm._initialize(problem, plan, device)
        return swarm

    def _initialize(
        self, problem: Problem, plan: SearchPlan, device: Any, stored: Stored | None = None
    ) -> None:
        self.problem = problem
        self.plan = plan
        self.settings: Settings = plan.settings
        self._auto_device: str | None = device if is_auto_device(device) else None
        self._is_device_selected = self._auto_device is None
        self._device_selected_for: object = None  # the objective
        self._options = None  # set by the constructor, so that `run` can resize the swarm
        self.execution = DEFAULT_EXECUTION
        self.failure_log = FailureLog()
        self._finished_values: FinishedValues = {}
        self._finished_iteration = 0  # the iteration that `_finished_values` belongs to
        self._start_time: float | None = None
        self.constraint_usage = ConstraintUsage()
        self._needs_objective_check = False  # from `load` until `run` has evaluated the stored points again
        self._build_engine(CPU if is_auto_device(device) else resolve_device(device), stored)

    @torch.inference_mode(False)  # tensors made in that mode can't be updated after it
    def _build_engine(self, device: torch.device, stored: Stored | None) -> None:
        """Builds all that lives on `device`: at the first iteration, or where `_get_progress` was taken."""
        settings = self.settings
        _, controller, schedule, move, is_reusable = self.plan
        self._was_restored = stored is not None
        self.pooled_engine = None
        if settings.record_positions:
            value_count = (
                2 * settings.planned_iterations * settings.runs * settings.particles * self.problem.domain.dim
            )
            memory.require_memory(value_count * settings.dtype.itemsize, device, "record_positions=True")
        self.space = build_space(self.problem, settings, device)
        if stored is not None:
            if stored.get("normalizer"):
                self.space.set_normalizer(
                    ObservationNormalizer.from_dict(stored["normalizer"], self.space.low)
                )
            self.engine = Engine(settings, self.space, controller, move=move)
            self.engine.restore_snapshot(stored["engine"])
        else:
            start = None
            if self.problem.initial_points is not None:
                start = self.space.encode_initial_points(self.problem.initial_points, settings.runs)
            if is_reusable:
                self.pooled_engine = engine_pool.acquire_engine(settings, controller, start, self.space, move)
            if self.pooled_engine is None:
                self.engine = Engine(settings, self.space, controller, schedule, start, move)
            else:
                self.engine = self.pooled_engine.engine
            if start is not None and self.problem.initial_values is not None:
                warm_start.set_known_points(self.engine, start, self.problem.initial_values)
        if stored is None:
            self.recorder = HistoryRecorder(self.engine, None, None)
        else:
            self.recorder = HistoryRecorder(self.engine, stored["positions"], stored["value_series"])

    @property
    def nit(self) -> int:
        """The number of iterations done."""
        return self.engine.iteration

    @property
    def end(self) -> int:
        """The iteration at which the budget is spent, at the latest."""
        return self.settings.iterations if self.settings.stopping.max_steps is None else MAX_INT32

    @property
    def is_batched(self) -> bool:
        """Whether points and results have an axis of runs."""
        return self.settings.runs > 1 or self.problem.run_count is not None

    @property
    def best_points(self) -> Tensor:
        """[runs, D]: each run's best point so far, as numbers."""
        return self.space.to_points(self.engine.state.found.position, best=True)

    @property
    def done(self) -> bool:
        """Whether the budget is spent, or a stopping criterion is met."""
        return self.get_stop_reason(self.end) is not None

    @property
    def result(self) -> Result:
        """The best so far."""
        return self.build_result(self.get_stop_reason(self.end))

    def ask(self) -> Any:
        """The points to evaluate: [particles, D], or [runs, particles, D]. The same points until `tell`.

        For named variables they are a list of dicts, or such a list for each run.
        Where the swarm's size follows from `max_evaluations`, the last batch may be shorter.
        """
        if self.settings.episodes_per_point:
            raise RuntimeError("a search on new episodes plays them itself: call `run` with the task")
        if self.settings.uses_gradients:
            raise RuntimeError("this swarm began with jac, and tell() takes no gradients: call `run`")
        if not self._is_device_selected:
            self._select_device(self.settings.iterations)
        self.start_clock()
        engine = self.engine
        first_row = 0
        if engine.known_points is not None:
            self._skip_known_iteration()
            first_row = warm_start.count_known_rows(self.engine)
        positions = engine.propose_positions()
        is_whole_batch = not first_row and engine.evaluation_count == self.settings.particles
        if is_whole_batch and (decoder := self.space.get_compiled_decoder(positions)) is not None:
            decoder.update_points()
            points = decoder.points.view(positions.shape) if self.is_batched else decoder.points
            return self.problem.domain.to_user_points(points.clone())
        if not self.is_batched:
            positions = engine.flat_positions
        if not is_whole_batch:
            positions = positions[..., first_row : engine.evaluation_count, :]
        return self.problem.domain.to_user_points(self.space.to_points(positions))

    def tell(self, costs: Any, constraints: Any = None, equalities: Any = None) -> None:
        """Ends the iteration that `ask` began. The values of runs that have stopped are ignored.

        Args:
            costs: One value for each point, or [..., objectives].
            constraints: One value for each point, or [..., k]. They are met where ≤ 0.
            equalities: The same, met near 0.
        """
        if not self.engine.has_pending_positions:
            raise RuntimeError("tell() needs an ask() before it")
        known_points = self.engine.known_points
        if (
            known_points is not None
            and not self.constraint_usage.has_constraints
            and (constraints is not None or equalities is not None)
        ):
            raise ValueError("y0 holds no constraint values, so pass the constraints to `run`, as functions")
        known_count = 0 if known_points is None else warm_start.count_known_rows(self.engine)
        point_count = self.engine.evaluation_count - known_count
        shape = (self.settings.runs, point_count) if self.is_batched else (point_count,)
        if self.engine.state.archive is None:
            costs = to_costs(costs, shape, "costs")
        elif equalities is not None:
            raise ValueError(
                f"equalities can't be told with objectives={self.settings.objective_count}, as the points "
                "must be projected onto them: pass them to `run` as functions, or set linear_equalities"
            )
        else:
            costs = to_objective_values(costs, shape, self.settings.objective_count, "costs")
        if known_points is not None and known_count:
            new_costs = costs.to(known_points.costs).reshape(self.settings.runs, point_count)
            costs = torch.cat([known_points.costs[:, :known_count], new_costs], 1)
        evaluation = Evaluation(
            costs if costs.ndim == 1 else costs.reshape(-1, *self.settings.value_shape),
            None if constraints is None else to_constraint_values(constraints, shape, "constraints"),
            None if equalities is None else to_constraint_values(equalities, shape, "equalities"),
        )
        self.constraint_usage.require_consistency(
            self.engine, constraints is not None or equalities is not None
        )
        self.engine.update_state(evaluation)
        self.recorder.record_positions_once()
        if self.engine.is_objective_random():
            self.switch_to_noisy_search()

    def run(
        self,
        f: Callable[..., Any],
        iterations: int | None = None,
        *,
        jac: Any = None,
        data: Any = None,
        constraints: Any = None,
        equalities: Any = None,
        vectorized: bool | None = None,
        numpy: bool | None = None,
        callback: Callback | None = None,
        progress: bool = False,
        workers: int | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] | None = None,
        actors: int | None = None,
        accept_changes: bool = False,
    ) -> Result:
        """Continues with the objective `f`, to the end of the budget or for `iterations` more.

        The first call after `load` evaluates each run's best point again, unless the search is noisy. A
        vectorized `f` gets two or three copies, and a mismatch is evaluated eight more times. No budget
        counts these. The tolerance is 3e-5 of the value, plus 1.2e-4 in float32 or 1e-10 in float64, plus 20
        times the spread of the repeats. `data` must equal the swarm's own, which is saved with it.

        Args:
            f, data, constraints, equalities, vectorized, numpy, callback, progress, actors: As in `minimize`.
            jac: As in `minimize`, in every `run` of this swarm or in none. `tell` takes no gradients.
            workers, timeout, on_error: As in `minimize`, for this call. By default the swarm's own;
                `workers=1` and `timeout=math.inf` switch those off. Before the first iteration, `workers`
                also sizes the swarm.
            iterations: The number of further iterations, which may exceed the budget. Convergence does not
                end these iterations, but a run that has already stopped stays stopped.
            accept_changes: After `load`, `run` raises ValueError if `f` no longer gives the stored best
                values or feasibility, unless this is true.
        """
        execution = self.execution.override(workers, timeout, on_error, actors)
        if workers is not None:
            self._resize_for_workers(execution.workers)
        problem = self.problem if data is None else self._attach_data(data)
        self.problem = problem.with_functions(
            f, constraints, equalities, jac=jac, vectorized=vectorized, numpy=numpy, may_project=not self.nit
        )
        self._plan_for_gradients(execution.workers)
        end = self.end if iterations is None else self.nit + validate_integer("iterations", iterations)
        if self.problem.linear_equalities is not problem.linear_equalities:
            self.space.set_linear_equalities(self.problem.linear_equalities)
        if self._auto_device is not None and f != self._device_selected_for:
            self._select_device(max(end, self.settings.iterations), execution)
            self._device_selected_for = f
        if accept_changes:
            self._needs_objective_check = False
        check_problem = None
        if self._needs_objective_check and (iterations is not None or not self.done):
            check_problem = functools.partial(self._verify_stored_values, vectorized)
        stated_end = None if iterations is None else end
        with supervise_run(self, stated_end, callback, progress, execution, check_problem) as loop:
            loop.run()
        return build_final_result(loop)

    def save(self, path: storage.PathLike) -> None:
        """Writes all but the objective and the constraints to `path`, for `load`."""
        storage.save_file(path, "swarm", self.to_dict())

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        device: str | torch.device | None = None,
        topology: Any = None,
        move: Move | None = None,
        bounds: Any = None,
    ) -> Swarm:
        """Continues exactly where `save` left off.

        Args:
            path: The saved swarm.
            device: By default the CPU.
            topology: A controller of your own, which a file can't hold.
            move: A move of your own.
            bounds: The variables again, if a choice is not a number, string, None or container of those.
        """
        stored = storage.load_file(path, "swarm", serialization.MIGRATIONS)
        if not is_auto_device(device):
            resolve_device(device)  # an invalid device is no fault of the file
        try:
            swarm = cls.from_dict(stored, device, UserObjects(topology, move, bounds))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} can't be resumed: {error}") from error
        swarm._needs_objective_check = True
        return swarm

    def to_dict(self) -> Stored:
        """What `save` writes: tensors and plain values."""
        return {
            **serialization.problem_to_dict(self.problem, self.settings),
            **serialization.plan_to_dict(self.plan, self.engine.moves[0]),
            **self._get_progress(),
            "constrained": self.constraint_usage.has_constraints,
            "unchecked": self.constraint_usage.unverified_costs,
            "execution": asdict(self.execution),
            "failures": asdict(self.failure_log),
            "finished_values": self.get_finished_values(),
        }

    @classmethod
    def from_dict(
        cls,
        stored: Stored,
        device: str | torch.device | None,
        user_objects: UserObjects,
        problem: Problem | None = None,
    ) -> Swarm:
        """The inverse of `to_dict`. `problem` replaces the stored one, and must have the same domain."""
        plan = serialization.plan_from_dict(stored, user_objects.topology, user_objects.move)
        stored_problem = serialization.problem_from_dict(stored, user_objects.bounds)
        swarm = cls.__new__(cls)
        swarm._initialize(problem or stored_problem, plan, device, stored)
        usage = swarm.constraint_usage
        usage.has_constraints = stored.get("constrained", swarm.engine.has_evidence_of_constraints() or None)
        swarm.execution = Execution(**stored["execution"])
        swarm.failure_log = FailureLog(**copy.deepcopy(stored["failures"]))
        swarm.set_finished_values(stored["finished_values"])
        if stored.get("unchecked") is not None:
            usage.unverified_costs = stored["unchecked"].to(swarm.space.low)
        return swarm

    def __reduce__(self) -> tuple[Any, ...]:
        # Kernels hold the tensors' addresses, so a copy is built anew.
        variables = self.problem.domain.variables
        user_objects = UserObjects(
            self.plan.controller, self.engine.moves[0], variables and variables.declared
        )
        stored = self.to_dict() | {"controller": {"kind": None}}
        return type(self).from_dict, (stored, self._auto_device or self.space.device, user_objects)

    def create_restore_point(self) -> Callable[[], None]:
        """Returns a function that puts the search back into its present state."""
        stored = None  # a swarm that has not begun is simply built again
        if self.nit or self.engine.has_pending_positions or self._was_restored:
            stored = self._get_progress()
            state = stored["engine"]["state"]  # the only part that is updated in place
            state.update({name: tensor.clone() for name, tensor in state.items()})
        return functools.partial(self._replace_plan, self.plan, stored)

    def get_finished_values(self) -> FinishedValues:
        """The values that were computed before an exception interrupted the current iteration."""
        return self._finished_values if self._finished_iteration == self.nit else {}

    def set_finished_values(self, values: FinishedValues) -> None:
        self._finished_values = {}
        self._finished_iteration = self.nit
        if self.engine.has_pending_positions:
            self._finished_values = {index: batch for index, batch in values.items() if batch[1]}

    def start_clock(self) -> None:
        """Starts the time that `max_time` limits, unless it is running."""
        self._start_time = self._start_time or time.monotonic()

    def get_deadline(self) -> float:
        """The value of `time.monotonic` at which `max_time` has passed, or inf."""
        max_time = self.settings.stopping.max_time
        if max_time is None or self._start_time is None:
            return math.inf
        return self._start_time + max_time

    def get_stop_reason(self, end: int) -> StopReason | None:
        """Why the search must not go on towards iteration `end`, or None."""
        elapsed_seconds = 0.0 if self._start_time is None else time.monotonic() - self._start_time
        return find_stop_reason(self.engine, end, elapsed_seconds)

    def get_statuses(self) -> list[Status]:
        """The status of each run."""
        return [Status(code) for code in compute_statuses(self.engine, self.get_stop_reason(self.end))]

    @torch.inference_mode(False)  # as in `_build_engine`
    def switch_to_noisy_search(self) -> None:
        """Continues as with `noisy=True`, after `Engine.is_objective_random`."""
        plan = self.plan._replace(settings=plan_noisy_search(self.settings, self.nit), is_reusable=False)
        engine = Engine(plan.settings, self.space, plan.controller)
        engine.continue_with_noise(self.engine)
        with defer_interrupts():
            self.engine = engine
            self._replace_plan(plan, self._get_progress())

    def build_result(self, stop_reason: StopReason | None, *, share_history: bool = False) -> Result:
        history = (
            self.recorder.build_history(self.is_batched, share_history)
            if self.settings.record_curve
            else None
        )
        unverified_costs = self.constraint_usage.unverified_costs
        result = build_result(self.engine, stop_reason, history, unverified_costs, self.is_batched)
        if self.failure_log.counts:
            result.failed_evaluations = self.failure_log.total_count
            result.message += f" {self.failure_log.describe_failures()}"
        return result

    def _skip_known_iteration(self) -> None:
        """Ends the first iteration at once if `y0` gives the values of all its points."""
        warm_start.rank_known_points(self.engine)
        if warm_start.count_known_rows(self.engine) == self.settings.particles:
            positions = self.engine.propose_positions()
            self.tell(positions.new_empty(self.settings.runs, 0) if self.is_batched else [])

    def _get_progress(self) -> Stored:
        """All that changes during the search."""
        return {
            "engine": self.engine.create_snapshot(),
            "normalizer": self.space.normalizer and self.space.normalizer.to_dict(),
            "positions": self.recorder.copy_positions(),
            "value_series": self.recorder.copy_value_series(),
        }

    def _verify_stored_values(self, vectorized: bool | None, problem: Problem) -> None:
        """The calls that fail here are not part of the search, and are therefore not counted."""
        previous_log = copy.deepcopy(self.failure_log)
        is_feasibility_known = self.constraint_usage.unverified_costs is None
        try:
            objective_check.verify_stored_values(self, problem, vectorized, is_feasibility_known)
        finally:
            self.failure_log.counts = previous_log.counts
            self.failure_log.first_error = previous_log.first_error
        self._needs_objective_check = False

    def _resize_for_workers(self, worker_count: int) -> None:
        """Plans the search again if it has not begun."""
        if self._options is None or self.nit or self.engine.has_pending_positions:
            return
        options = replace(self._options, seed=self.settings.seed)
        plan = plan_search(self.problem, options, worker_count, allows_unknown_length=True)
        if plan.settings.particles != self.settings.particles:
            self._replace_plan(plan, None)

    def _plan_for_gradients(self, worker_count: int) -> None:
        """Plans the search again if `jac` is new. The moves differ with `jac`, so it can't change midway."""
        if (self.problem.gradient is not None) == self.settings.uses_gradients:
            return
        if self._options is None or self.nit or self.engine.has_pending_positions:
            start = "with" if self.settings.uses_gradients else "without"
            raise ValueError(f"jac must be given always or never, and this swarm began {start} it")
        options = replace(self._options, seed=self.settings.seed)
        self._replace_plan(plan_search(self.problem, options, worker_count, allows_unknown_length=True), None)

    def _replace_plan(self, plan: SearchPlan, stored: Stored | None) -> None:
        self.plan = plan
        self.settings = plan.settings
        self._build_engine(self.space.device, stored)

    def _select_device(self, iterations: int, execution: Execution = DEFAULT_EXECUTION) -> None:
        """Applies `device="auto"` to the current problem."""
        settings = self.settings
        if settings.stopping.max_steps is None:
            settings = replace(settings, iterations=iterations)
        device = select_device(self._auto_device, self.problem, settings, execution)
        if device != self.space.device:
            self._build_engine(device, self._get_progress())
        self._is_device_selected = True

    def _attach_data(self, data: Any) -> Problem:
        """The costs so far would be meaningless with other data."""
        rows = Data.from_user_data(data)
        if self.nit and self.problem.data is None:
            raise ValueError("this swarm began without data, so its costs so far would mean nothing")
        if rows.row_count != self.settings.runs:
            raise ValueError(f"data has {rows.row_count} rows, but the swarm has runs={self.settings.runs}")
        if self.nit and self.problem.data is not None:
            dtype = self.settings.dtype
            if not rows.to(dtype, CPU).equals(self.problem.data.to(dtype, CPU)):
                raise ValueError("data differs from that which this swarm began with")
        return replace(self.problem, data=rows)
