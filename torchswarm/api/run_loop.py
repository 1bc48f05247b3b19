"""The one loop that runs a swarm on its problem, for every interface."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from torchswarm.api.front import get_fronts
from torchswarm.api.outcome import STOPPED_BY_CALLBACK
from torchswarm.api.result import NAN_RETURNS, Result, drop_run_axis
from torchswarm.api.verification import SearchVerifier
from torchswarm.api.warm_start import rank_known_points
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.execution import DEFAULT_EXECUTION, Execution
from torchswarm.problem.problem import PointwiseFunction, Problem
from torchswarm.problem.supervision import restore_finished_values, supervise_problem
from torchswarm.space.space import Space
from torchswarm.swarm.host_loop import run_host_loop
from torchswarm.swarm.interrupts import defer_interrupts
from torchswarm.swarm.settings import Settings

if TYPE_CHECKING:
    from torchswarm.api.swarm import Swarm

Callback = Callable[[Result], object]
EvaluatorFactory = Callable[[Problem, Space, Settings], ProblemEvaluator]

_CHUNK_SECONDS = 0.05  # how long a kernel may keep Ctrl-C, the clock and the progress bar waiting
_MAX_CHUNK_GROWTH = 64  # the factor by which one chunk may be longer than the one before
_NO_CONTEXT = contextlib.nullcontext()


class RunLoop:
    """Runs a swarm in chunks of iterations, between which it checks the stopping criteria.

    If the objective's compiled code turns out to have given wrong values, the loop puts the swarm back where
    the loop began, and repeats the search.

    Args:
        swarm: Its `problem` must have an objective.
        end: The iteration at which to stop. By default, the end of the budget, or convergence.
        callback: Gets the result so far after each iteration. True or StopIteration stops the loop.
        on_chunk: Is called after each chunk.
        is_stepwise: Whether user code runs between iterations, as a callback does.
        create_evaluator: Replaces the way in which the problem is evaluated.

    Attributes:
        stop_reason: None while there is more to do.
    """

    def __init__(
        self,
        swarm: Swarm,
        end: int | None = None,
        *,
        callback: Callback | None = None,
        on_chunk: Callable[[], None] | None = None,
        is_stepwise: bool = False,
        create_evaluator: EvaluatorFactory = ProblemEvaluator,
    ) -> None:
        self.swarm = swarm
        self._stated_end = end
        self._callback = callback
        self._on_chunk = on_chunk
        self._runs_user_code = is_stepwise or callback is not None
        self._create_evaluator = create_evaluator
        self._start(is_repeat=False)
        traces = self._evaluator.traces
        self._restore = None if traces is None or traces.is_trusted else swarm.create_restore_point()

    def run(self, max_chunks: int | None = None) -> None:
        """Runs until the loop stops, or for `max_chunks`. The first chunk is one iteration."""
        chunk_count = 0
        while self.stop_reason is None and chunk_count != max_chunks:
            start_time = time.perf_counter()
            with self._suspend_convergence_stop():
                is_timed = max_chunks is not None or self._on_chunk is not None
                if not self._run_host_chunk(is_timed):
                    iterations = min(self._chunk_size, self._get_chunk_end() - self.swarm.nit)
                    with self._reuse_traces():
                        self.swarm.engine.run_iterations(self._evaluator, iterations)
            self._finish_chunk(start_time)
            chunk_count += 1

    def run_iterations(self, iterations: int) -> None:
        """Runs exactly this many iterations, for a caller that decides by itself when to stop."""
        with self._reuse_traces():
            self.swarm.engine.run_iterations(self._evaluator, iterations)
        self.swarm.recorder.record_positions_once()

    @property
    def has_mismatch(self) -> bool:
        """Whether a direct call has already shown that compiled code gave wrong values."""
        return self._verifier.has_mismatch

    def verify_result(self) -> bool:
        """False if compiled code gave wrong values. The swarm is then back where the loop began."""
        if self._restore is None or self._verifier.verify_result():
            return True
        self._restore()
        self._start(is_repeat=True)
        return False

    def _start(self, is_repeat: bool) -> None:
        swarm = self.swarm
        if swarm.engine.is_objective_random():
            swarm.switch_to_noisy_search()
        settings = swarm.settings
        self._end = swarm.end if self._stated_end is None else self._stated_end
        self._evaluator = self._create_evaluator(swarm.problem, swarm.space, settings)
        has_constraints = swarm.problem.constraints is not None
        swarm.constraint_usage.require_consistency(swarm.engine, has_constraints, self._evaluator)
        rank_known_points(swarm.engine, self._evaluator)
        self._verifier = SearchVerifier(self._evaluator, swarm.engine, is_repeat=is_repeat)
        self._chunk_size = 1
        self._is_stepwise = self._runs_user_code or settings.record_positions
        if settings.stopping.stops_runs_separately or settings.stopping.max_time is not None:
            # A kernel skips stopped runs by itself. Any other objective must not be called once all have.
            self._is_stepwise |= self._evaluator.get_compiled_evaluation(swarm.engine.backend) is None
        swarm.start_clock()
        self.stop_reason = swarm.get_stop_reason(self._end)

    def _run_host_chunk(self, is_timed: bool) -> bool:
        """Runs a chunk in `run_host_loop` if possible, and returns whether it did.

        Ctrl-C reaches that loop at once, so only `is_timed` limits the chunk to `_CHUNK_SECONDS`.
        """
        swarm = self.swarm
        engine = swarm.engine
        if self._runs_user_code or swarm.settings.record_positions or engine.backend != "llvm":
            return False
        end = min(self._get_chunk_end(), engine.get_chained_end())
        if end <= engine.iteration:
            return False
        write_costs = self._evaluator.bind_host_evaluation(engine.state)
        if write_costs is None or engine.iteration_chains is None:
            return False
        deadline = swarm.get_deadline()
        if is_timed:
            deadline = min(deadline, time.monotonic() + _CHUNK_SECONDS)
        run_host_loop(engine, engine.iteration_chains, write_costs, end, deadline)
        return True

    def _suspend_convergence_stop(self) -> contextlib.AbstractContextManager[None]:
        """A stated number of iterations is run in full."""
        if self._stated_end is None or not self.swarm.settings.stopping.at_convergence:
            return _NO_CONTEXT
        return self.swarm.engine.suspend_convergence_stop()

    def _get_chunk_end(self) -> int:
        """No chunk passes the test for noise, after which the search may have to change."""
        noise_test_end = self.swarm.engine.noise_test_end
        if noise_test_end is not None and self.swarm.nit < noise_test_end:
            return min(noise_test_end, self._end)
        return self._end

    def _reuse_traces(self) -> contextlib.AbstractContextManager[None]:
        """User code between iterations may change anything, so no trace outlives an iteration then."""
        return _NO_CONTEXT if self._runs_user_code else self._verifier.reuse_traces()

    def _finish_chunk(self, start_time: float) -> None:
        swarm = self.swarm
        swarm.recorder.record_positions_once()
        if swarm.engine.is_objective_random():
            self._start(is_repeat=False)
        device = swarm.space.device
        if device.type != "cpu":  # or the clock would time the launches, and not the work
            torch.get_device_module(device).synchronize(device)
        if not self._is_stepwise:
            growth = _CHUNK_SECONDS / (time.perf_counter() - start_time + 1e-9)
            self._chunk_size = max(1, int(self._chunk_size * min(growth, _MAX_CHUNK_GROWTH)))
        if self._on_chunk is not None:
            self._on_chunk()
        self.stop_reason = swarm.get_stop_reason(self._end)
        if self._callback is not None and self._is_stopped_by(self._callback):
            self.stop_reason = STOPPED_BY_CALLBACK
        if self.stop_reason is not None:
            self.verify_result()

    def _is_stopped_by(self, callback: Callback) -> bool:
        try:
            return bool(callback(self.swarm.build_result(self.stop_reason, share_history=True)))
        except StopIteration:
            return True


@contextlib.contextmanager
def supervise_run(
    swarm: Swarm,
    end: int | None,
    callback: Callback | None,
    progress: bool,
    execution: Execution,
    check_problem: Callable[[Problem], None] | None = None,
) -> Iterator[RunLoop]:
    """A loop for a user's call, with its workers and a progress bar. Errors get the attribute `swarm`.

    `check_problem` is called first, with the problem as the workers evaluate it.
    """
    objective = swarm.problem.objective
    assert objective is not None
    try:
        with contextlib.ExitStack() as stack:
            problem = swarm.problem
            finished_values = swarm.get_finished_values()
            if execution != DEFAULT_EXECUTION or finished_values:
                problem = stack.enter_context(
                    supervise_problem(problem, execution, swarm.failure_log, bool(finished_values))
                )
            if check_problem is not None:
                check_problem(problem)

            def create_evaluator(_: Problem, space: Space, settings: Settings) -> ProblemEvaluator:
                return ProblemEvaluator(problem, space, settings)

            on_chunk = stack.enter_context(_show_progress(swarm, end or swarm.end)) if progress else None
            loop = RunLoop(
                swarm, end, callback=callback, on_chunk=on_chunk, create_evaluator=create_evaluator
            )
            if functions := problem.get_pointwise_functions():
                stack.enter_context(_keep_finished_values(swarm, functions))
            yield loop
    except BaseException as error:
        swarm.recorder.record_positions_once()  # Ctrl-C may have come between an iteration and its record
        objective.close()
        vars(error)["swarm"] = swarm
        error.add_note("The swarm is kept as this error's `swarm`: see its `result`, or `run` it again.")
        raise


@contextlib.contextmanager
def _keep_finished_values(swarm: Swarm, functions: Mapping[int, PointwiseFunction]) -> Iterator[None]:
    """Gives `functions` the swarm's values of an unfinished batch, and takes theirs after an exception."""
    restore_finished_values(functions, swarm.get_finished_values())
    try:
        yield
    except BaseException:
        with defer_interrupts():
            swarm.set_finished_values(
                {index: function.get_finished_values() for index, function in functions.items()}
            )
        raise


def build_final_result(loop: RunLoop) -> Result:
    """The swarm's result with a policy's independent score. Tells the objective if the search is over."""
    swarm = loop.swarm
    objective = swarm.problem.objective
    assert objective is not None
    result = swarm.build_result(loop.stop_reason)
    if swarm.settings.stopping.max_steps is not None:  # further episodes would exceed the budget
        result.score = result.fun
    elif (task := swarm.problem.policy_task) is not None and task.objective_count > 1:
        scores = [task.score(front.points) for front in get_fronts(swarm.engine)]
        result.score = scores if swarm.is_batched else scores[0]
    elif swarm.problem.policy_task is not None:
        score = swarm.problem.policy_task.score(swarm.best_points)
        result.score = drop_run_axis(score, swarm.is_batched)
        if score.isnan().any() and NAN_RETURNS not in result.message:
            result.success = False
            result.message = f"Failed: {NAN_RETURNS}. {result.message}"
    if loop.stop_reason == STOPPED_BY_CALLBACK or swarm.done:
        objective.finish_search()
    return result


@contextlib.contextmanager
def _show_progress(swarm: Swarm, end: int) -> Iterator[Callable[[], None]]:
    from tqdm.auto import tqdm

    stopping = swarm.settings.stopping
    total = None if stopping.max_steps or stopping.at_convergence else end
    with tqdm(total=total, initial=swarm.nit, unit="it") as bar:

        def update_bar() -> None:
            state = swarm.engine.state
            best_value = state.found.score.cost.min() * state.constants.sign
            summary = f"best={float(best_value):.6g}"
            if state.archive is not None:
                summary = f"front={int(state.archive.is_member.sum(1).min())} points"
            bar.set_postfix_str(summary, refresh=False)
            bar.update(swarm.nit - bar.n)

        yield update_bar
