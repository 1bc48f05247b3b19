"""Checks a search's compiled objective against eager torch, at the start and on the result."""

from __future__ import annotations

import contextlib
import logging

import torch

from torchswarm.api.front import get_first_members
from torchswarm.compiler.runtime import trace_cache
from torchswarm.compiler.runtime.verification import get_fractions
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.swarm.engine import Engine

log = logging.getLogger(__name__)

_POINT_COUNT = 4  # that are checked beside the best points, shared among the runs


class SearchVerifier:
    """Create one before a search's first iteration, or before it continues, and finish with `verify_result`.

    Creating it repairs a stale or wrong trace before any of its values are used. `is_repeat` is true in a
    search that is repeated after `verify_result` failed.
    """

    def __init__(self, evaluator: ProblemEvaluator, engine: Engine, *, is_repeat: bool = False) -> None:
        self._evaluator = evaluator
        self._engine = engine
        self._is_repeat = is_repeat
        trace_cache.request_verification()  # of compiled functions that the objective or a constraint calls
        self._mismatch_count = self._count_mismatches(is_start=True)

    @property
    def has_mismatch(self) -> bool:
        """Whether a comparison in a direct call has failed since this verifier was created."""
        traces = self._evaluator.traces
        return traces is not None and traces.mismatch_count != self._mismatch_count

    def reuse_traces(self) -> contextlib.AbstractContextManager[None]:
        """In all of these blocks together, state that no guard can watch, such as a file, is read once."""
        traces = self._evaluator.traces
        return contextlib.nullcontext() if traces is None else traces.enter_search(self)

    def verify_result(self) -> bool:
        """False if the search has used wrong values, and must be repeated from where it was started.

        The objective is then already repaired. After a repeat fails too, it runs in eager torch.
        """
        traces = self._evaluator.traces
        if traces is None or self._count_mismatches() == self._mismatch_count:
            return True
        if self._is_repeat:
            traces.disable("its compiled code differed from eager torch in two searches in a row")
        log.warning("The search is repeated, as the compiled code of %s gave wrong values.", traces.name)
        return False

    def _count_mismatches(self, *, is_start: bool = False) -> int:
        """Compares the objective now, and returns the number of mismatches in all comparisons so far."""
        traces, state = self._evaluator.traces, self._engine.state
        if traces is None or traces.is_trusted:
            return 0
        if is_start and self._is_simulator_verified():
            return traces.mismatch_count
        runs, _, dim = state.position.shape
        low = state.low.view(-1, 1, dim)
        width = state.high.view(-1, 1, dim) - low
        count = _POINT_COUNT // runs
        if self._engine.iteration:
            best = state.found.position if state.archive is None else get_first_members(self._engine)[0]
            positions = torch.cat([best[:, None], state.position[:, :count]], 1)
        else:
            fractions = get_fractions((_POINT_COUNT, dim), low.dtype, low.device)
            positions = low.addcmul(width, fractions).expand(runs, -1, -1)
        with self.reuse_traces():
            self._evaluator.verify(positions, width)
        return traces.mismatch_count

    def _is_simulator_verified(self) -> bool:
        """Whether an earlier search has compared the same kernel of a simulator.

        That comparison takes longer than a short search, so it is then made only on the result.
        """
        task = self._evaluator.objective
        if not isinstance(task, PolicyTask) or not isinstance(task.rollout, SimulatorRollout):
            return False
        state = self._engine.state
        with self.reuse_traces():
            return task.rollout.is_kernel_verified(state.position, keeps_sums=state.episodes is not None)
