"""Fits a problem chunk by chunk: searches, polishes, verifies and summarizes each chunk."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.fitting.levenberg_marquardt import Outcome, State, get_layout
from torchswarm.fitting.losses import Loss
from torchswarm.fitting.multistart import run_fixed_starts, run_until_agreement
from torchswarm.fitting.observations import Observations
from torchswarm.fitting.parameters import Box
from torchswarm.fitting.problem import FitProblem
from torchswarm.fitting.result import FitResult, allocate_columns, build_result, summarize_outcomes
from torchswarm.fitting.row_functions import apply_row_function
from torchswarm.fitting.search import INITIAL_DAMPING, Search
from torchswarm.fitting.solver import SolverFactory, Stage
from torchswarm.fitting.swarm_search import search_with_swarm
from torchswarm.threads import get_usable_thread_count

# The number of values in the `State`s and in the data of a chunk, for each CPU thread. Chosen empirically.
_CHUNK_STATE_ELEMENTS = 2**19
_CHUNK_DATA_ELEMENTS = 2**22
_MAX_CHUNK_THREADS = 8  # bounds the memory on a large machine
_GPU_CHUNK_FACTOR = 32  # an estimate of the size that saturates a GPU, in chunks of one CPU thread
_POLISH_DAMPING = 1e-7  # nearly Gauss-Newton, as polishing starts near a minimum; chosen empirically


@dataclass(frozen=True)
class FitOptions:
    """The validated options of `curve_fit` and `least_squares`. `start_count` is their `starts`."""

    loss: Loss
    absolute_sigma: bool
    start_count: int | None
    tolerance: float
    max_evaluations: int
    seed: int
    shows_progress: bool


@disable_autocast
@torch.no_grad()
def fit_problem(problem: FitProblem, options: FitOptions) -> FitResult:
    fitter = _ChunkFitter(problem, options)
    columns = allocate_columns(problem.fit_count, problem.parameters.count, problem.dtype, problem.device)
    with fitter.factory.traces.enter_search():
        for fits in _iterate_chunks(problem, options.shows_progress):
            fitter.fit_chunk(fits, [column[fits.start : fits.stop] for column in columns])
    return build_result(columns, problem.batch_shape, problem.parameters.names)


def _get_chunk_size(problem: FitProblem) -> int:
    factor = _GPU_CHUNK_FACTOR
    if problem.device.type == "cpu":
        factor = min(get_usable_thread_count(), _MAX_CHUNK_THREADS)
    state_width = get_layout(problem.parameters.count).get_width(State)
    return math.ceil(
        factor * min(_CHUNK_STATE_ELEMENTS / state_width, _CHUNK_DATA_ELEMENTS / problem.row_length)
    )


def _iterate_chunks(problem: FitProblem, shows_progress: bool) -> Iterator[range]:
    fit_count = problem.fit_count
    chunk_size = _get_chunk_size(problem)
    chunks = (range(start, min(start + chunk_size, fit_count)) for start in range(0, fit_count, chunk_size))
    if not shows_progress:
        yield from chunks
        return
    from tqdm.auto import tqdm  # imported here, so that the core works without tqdm

    with tqdm(total=fit_count, unit="fit") as bar:
        for fits in chunks:
            yield fits
            bar.update(len(fits))


class _ChunkFitter:
    def __init__(self, problem: FitProblem, options: FitOptions) -> None:
        self._problem = problem
        self._options = options
        self._layout = get_layout(problem.parameters.count)
        self._final_loss = options.loss.with_final_curvature()
        self.factory = SolverFactory(problem.model, self._layout, problem.device)

    def fit_chunk(self, fits: range, columns: Sequence[Tensor]) -> None:
        """Fills the `ResultColumns` of `fits`, which are fitted again if a kernel fails its verification."""
        observations = self._problem.read_observations(fits)
        box = self._problem.read_box(fits)
        sample_counts = _count_samples(observations.values)
        for attempt in itertools.count():
            mismatch_count = self.factory.traces.mismatch_count
            outcomes = self._find_minima(observations, box, sample_counts)
            points = self._layout.split_columns(Outcome, outcomes).point
            self.factory.verify_kernel(self._final_loss, observations, box, points)
            if self.factory.traces.mismatch_count == mismatch_count:
                break
            if attempt:
                self.factory.traces.disable("its values change from call to call")
        absolute_sigma = outcomes.new_full((1, 1), self._options.absolute_sigma)
        inputs = (outcomes, box.lower, box.upper, sample_counts, absolute_sigma)
        apply_row_function(summarize_outcomes, self._layout, inputs, columns)

    def _find_minima(self, observations: Observations, box: Box, sample_counts: Tensor) -> Tensor:
        """Returns each fit's final `Outcome`, with the evaluations of all its starts."""
        options = self._options
        layout = self._layout
        fit_indices = torch.arange(len(observations.values), device=self._problem.device)
        solver = self.factory.build_solver(options.loss, observations, box)
        if options.start_count == 1 and options.loss == self._final_loss:
            stage = Stage(INITIAL_DAMPING, options.tolerance, options.max_evaluations)
            return solver.solve(fit_indices, box.first_start[:, None], stage)[:, 0]

        search = Search(solver, observations.values, options.max_evaluations, options.seed)
        if options.start_count is not None:
            run_fixed_starts(search, fit_indices, options.start_count)
        elif len(open_indices := run_until_agreement(search, fit_indices, sample_counts)):
            search_with_swarm(search, open_indices)

        if options.loss != self._final_loss:
            solver = self.factory.build_solver(self._final_loss, observations, box)
        best_points = layout.split_columns(Outcome, search.outcomes).point
        stage = Stage(_POLISH_DAMPING, options.tolerance, options.max_evaluations)
        outcomes = solver.solve(fit_indices, best_points[:, None], stage)[:, 0]
        layout.split_columns(Outcome, outcomes).evaluation_count.add_(search.evaluation_counts[:, None])
        return outcomes


def _count_samples(values: Tensor) -> Tensor:
    """Returns the number of values that are not NaN: [fits, 1], or [1, 1] if none is NaN."""
    if math.isnan(values.sum()):  # a sum is far faster than a count
        return (values == values).sum(1, keepdim=True, dtype=values.dtype)
    return values.new_full((1, 1), values.shape[1])
