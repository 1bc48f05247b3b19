"""One trial of a peer, which is restarted with a new seed until the trial's budget is spent.

A restart omits `x0`. Costs are clipped to ±1e100, an infeasible point costs more by its violation, and
integers are rounded. A trial can be saved after about 10 s, and resumes by replaying the stored values.
"""

import time

import numpy as np
import torch

from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials import memory_estimates
from torchswarm.studies.trials.external_trial import ExternalTrial
from torchswarm.studies.trials.peers import load_peer
from torchswarm.studies.trials.trial_evaluator import TrialEvaluator

# The minimum time that a step spends on new evaluations, before a checkpoint can be saved. Empirical.
_MIN_STEP_SECONDS = 10.0
# A step's new evaluations also take at least this multiple of its replay, which bounds the wasted time.
_MIN_STEP_TO_REPLAY_RATIO = 4
# A peer sees feasible costs clipped to this magnitude, whose square is still finite.
_MAX_COST = 1e100


class _StepFinished(Exception):
    """Raised inside the cost function, to leave the peer's own loop."""


class PeerTrial(ExternalTrial):
    """A peer runs its own loop, whose state can't be saved. So each step replays the trial, then continues.

    A peer sees only the variables that are not fixed, because the peers reject equal bounds.
    """

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        self._algorithm = method.config.algorithm
        self._peer = load_peer(self._algorithm)
        memory_estimates.require_peer_memory(self._algorithm, task.dim, method.budget)
        super().__init__(task, method, trials, device)

        cpu_evaluator = TrialEvaluator(task, method.problem, trials.start, method.settings, CPU)
        self._space = cpu_evaluator.space
        self._low = self._space.low.flatten().numpy()
        self._high = self._space.high.flatten().numpy()
        self._is_free = self._low < self._high
        self._free_bounds = np.stack([self._low, self._high], 1)[self._is_free].astype(np.float64)
        initial_position = cpu_evaluator.get_initial_position()
        self._x0 = None if initial_position is None else initial_position.double().numpy()[self._is_free]

        self._step_start_time = 0.0
        self._step_deadline: float | None = None  # set by the step's first new evaluation
        self._replay_seconds = 0.0
        # What the cost function raised in this step. The C++ peers replace it with an exception of their own.
        self._exception: BaseException | None = None

    @property
    def done(self) -> bool:
        if super().done:
            return True
        has_evaluated = self._counter.evaluation_count > 0
        return has_evaluated and not self._is_free.any()  # with all variables fixed, there is only one point

    def step(self) -> None:
        self._counter.rewind()
        self._step_start_time = time.monotonic()
        self._step_deadline = None
        self._exception = None
        try:
            self._run_with_restarts()
        except Exception:
            if self._exception is None:  # the peer itself failed
                raise
        if self._exception is not None and not isinstance(self._exception, _StepFinished):
            raise self._exception

    def _run_with_restarts(self) -> None:
        counter = self._counter
        seed_generator = np.random.default_rng(self._seed_entropy)
        if not self._is_free.any():
            counter.evaluate(self._to_points(np.empty((1, 0))))
        while not self.done and self._exception is None:
            previous_count = counter.evaluation_count
            x0 = self._x0 if previous_count == 0 else None
            seed = int(seed_generator.integers(2**31))
            self._peer(self._compute_costs, self._free_bounds, x0, counter.budget - previous_count, seed)
            if counter.evaluation_count == previous_count:
                raise RuntimeError(f"{self._algorithm} stopped without evaluating a point")

    def _compute_costs(self, free_positions: np.ndarray) -> np.ndarray:
        """The peer's cost function. Once it has raised, every later call in this step raises too."""
        if self._exception is None:
            try:
                return self._evaluate_positions(free_positions)
            except BaseException as error:
                self._exception = error
        raise self._exception

    def _evaluate_positions(self, free_positions: np.ndarray) -> np.ndarray:
        if len(free_positions) == 0:
            return np.empty(0)
        is_replay = self._counter.is_replaying
        costs, violations = self._counter.evaluate(self._to_points(free_positions))
        if is_replay:
            self._replay_seconds = time.monotonic() - self._step_start_time
        elif self._has_passed_deadline():
            raise _StepFinished
        if self._counter.done:
            raise _StepFinished
        return _penalize_violations(costs, violations)

    def _has_passed_deadline(self) -> bool:
        """The first call in a step sets the deadline."""
        now = time.monotonic()
        if self._step_deadline is None:
            duration = max(_MIN_STEP_SECONDS, _MIN_STEP_TO_REPLAY_RATIO * self._replay_seconds)
            self._step_deadline = now + duration
        return now >= self._step_deadline

    def _to_points(self, free_positions: np.ndarray) -> np.ndarray:
        """Inserts the fixed variables, clips to the bounds, and decodes."""
        positions = np.empty((len(free_positions), len(self._low)), self._low.dtype)
        positions[:] = self._low
        positions[:, self._is_free] = free_positions
        positions = np.fmin(np.fmax(positions, self._low), self._high)  # unlike `clip`, this replaces NaN
        if self._space.is_identity:
            return positions
        return self._space.to_points(torch.from_numpy(positions)).numpy()


def _penalize_violations(costs: np.ndarray, violations: np.ndarray) -> np.ndarray:
    """One finite cost per point. An infeasible point's is above `_MAX_COST`, and rises with its violation."""
    costs = np.minimum(np.maximum(costs, -_MAX_COST), _MAX_COST)
    if not violations.any():
        return costs
    penalties = _MAX_COST * (2 + np.log1p(np.minimum(violations, _MAX_COST)))
    return np.where(violations > 0, penalties, costs)
