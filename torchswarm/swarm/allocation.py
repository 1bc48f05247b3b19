"""Allocates the state of a batch before its first iteration, after checking that the state fits in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from torchswarm import memory
from torchswarm.compiler.frontend.random import make_seed_key
from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import get_backend
from torchswarm.space.domain import Domain
from torchswarm.space.normalization import ObservationStatistics
from torchswarm.space.space import Space
from torchswarm.swarm import archive, topologies
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.settings import ConstraintCounts, Settings
from torchswarm.swarm.state import (
    CHOICE,
    INTEGER,
    LOG_INTEGER,
    REAL,
    BestPoint,
    Convergence,
    Derivatives,
    DynamicGraph,
    EpisodeBuffers,
    IterationLog,
    MoveState,
    Reevaluation,
    RunConstants,
    SampleStatistics,
    State,
    StepCounters,
    VisitedHashes,
    VisitedIndex,
)
from torchswarm.swarm.steps import adaptive_bounds, deduplication, reevaluation
from torchswarm.swarm.steps.iteration import compute_iteration_key
from torchswarm.swarm.steps.move_steps import get_move_steps
from torchswarm.validation import MAX_INT32

# In box widths. A stable swarm never reaches this speed, and the limit keeps an unstable swarm finite.
_MAX_SPEED_LIMIT = 1e4
_UNLIMITED_PATIENCE = MAX_INT32

# The terms of the memory estimate, for each particle.
_VECTORS_PER_PARTICLE = 4  # position, personal best, one of the move's, and the objective's copy
_FLOATS_PER_PARTICLE = 4  # the current and the best cost and violation
_INTEGERS_PER_PARTICLE = 5  # stall, failure_count, improvement_count, leader and fresh
_INTEGERS_PER_VISITED_POINT = 3  # the hash, and two entries of `VisitedIndex`
_WORDS_PER_EPISODE = 32  # an episode's ID, initial conditions and results, in a small simulator
_INT32_BYTES = 4

Shape = int | tuple[int, ...]


class _TensorFactory:
    """Creates tensors on one device, through NumPy, which is several times faster for small arrays."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self._is_on_cpu = device.type == "cpu"
        self._float_dtype = np.dtype(f"f{dtype.itemsize}")

    def copy_values(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        return self._to_tensor(np.array(values, dtype, order="C"))

    def copy_floats(self, values: ArrayLike) -> Tensor:
        return self.copy_values(values, self._float_dtype)

    def copy_integers(self, values: ArrayLike) -> Tensor:
        return self.copy_values(values, np.int32)

    def create_zeros(self, shape: Shape, dtype: DTypeLike) -> Tensor:
        return self._to_tensor(np.zeros(shape, dtype))

    def create_floats(self, shape: Shape, fill_value: float = 0) -> Tensor:
        if fill_value == 0:
            return self._to_tensor(np.zeros(shape, self._float_dtype))
        return self._to_tensor(np.full(shape, fill_value, self._float_dtype))

    def create_integers(self, shape: Shape, fill_value: int = 0) -> Tensor:
        if fill_value == 0:
            return self._to_tensor(np.zeros(shape, np.int32))
        return self._to_tensor(np.full(shape, fill_value, np.int32))

    def create_worst_score(self, shape: Shape) -> Score:
        return Score(self.create_floats(shape, math.inf), self.create_floats(shape, math.inf))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._is_on_cpu else tensor.to(self.device)


def estimate_state_bytes(settings: Settings, dim: int, dynamic: bool) -> int:
    """Returns the approximate size of a batch. `dynamic` includes the dynamic topology's graph."""
    float_bytes = settings.dtype.itemsize
    vector_count = _VECTORS_PER_PARTICLE
    if settings.noisy:
        vector_count += 1  # saved_position
    integer_count = _INTEGERS_PER_PARTICLE
    if dynamic:
        integer_count += topologies.get_link_slot_count(settings.particles) + 2  # with added and dropped
    integer_count += settings.episodes_per_point * _WORDS_PER_EPISODE
    if settings.record_leaders:
        integer_count += settings.planned_iterations
    particle_bytes = (vector_count * dim + _FLOATS_PER_PARTICLE) * float_bytes + integer_count * _INT32_BYTES

    run_bytes = settings.particles * particle_bytes + dim * float_bytes
    if settings.avoids_duplicates:
        run_bytes += _INTEGERS_PER_VISITED_POINT * deduplication.get_hash_capacity(settings) * _INT32_BYTES
        run_bytes += settings.particles * dim * (float_bytes + _INT32_BYTES)  # `VisitedIndex`'s batch
    if settings.objective_count > 1:
        run_bytes += archive.estimate_archive_bytes(settings, dim)
    if settings.record_curve:
        run_bytes += settings.planned_iterations * (float_bytes + _INT32_BYTES)
    return settings.runs * run_bytes


def compute_initial_keys(seed_key: np.ndarray, run_numbers: np.ndarray) -> np.ndarray:
    """Returns the random keys [R, 2] of the first iteration."""
    if len(run_numbers) == 1:  # Python's integers are faster, and their low 32 bits are the same
        words = compute_iteration_key(seed_key.tolist(), int(run_numbers[0]), 0)
        return np.array([[int(word) % 2**32 for word in words]], np.uint32).view(np.int32)
    with np.errstate(over="ignore"):
        return np.array(compute_iteration_key(seed_key, run_numbers, 0)).T


def create_state(
    settings: Settings,
    space: Space,
    controller: Controller,
    schedule: Tensor | None,
    initial_positions: Tensor | None,
) -> State:
    """Returns the initial state on the device of `space`. `allocate_moves` then adds the moves."""
    dim = space.dim
    runs = settings.runs
    particle_shape = (runs, settings.particles)
    is_dynamic = topologies.TOPOLOGIES["dynamic"] in controller.topologies
    required_bytes = estimate_state_bytes(settings, dim, is_dynamic)
    memory.require_memory(required_bytes, space.device, _format_sizes(settings, dim))

    factory = _TensorFactory(settings.dtype, space.device)
    seed_key = make_seed_key(settings.seed)
    run_numbers = np.arange(settings.first_run, settings.first_run + runs, dtype=np.int32)
    state = State(
        position=memory.allocate_zeros((*particle_shape, dim), settings.dtype, space.device),
        best_position=memory.allocate_zeros((*particle_shape, dim), settings.dtype, space.device),
        low=factory.copy_floats(space.low.numpy(force=True)),
        high=factory.copy_floats(space.high.numpy(force=True)),
        cost=factory.create_floats(particle_shape),
        violation=factory.create_floats(particle_shape),
        best_cost=factory.create_floats(particle_shape, math.inf),
        best_violation=factory.create_floats(particle_shape, math.inf),
        stall=factory.create_integers(particle_shape),
        failure_count=factory.create_integers(particle_shape),
        improvement_count=factory.create_integers(particle_shape),
        leader=factory.create_integers(particle_shape),
        fresh=factory.create_integers(particle_shape),
        run_number=factory.copy_integers(run_numbers),
        age=factory.create_integers(runs),
        key=factory.copy_integers(compute_initial_keys(seed_key.numpy(), run_numbers)),
        active=factory.create_integers(runs, 1),
        champion=factory.create_integers(runs),
        found=BestPoint(factory.create_floats((runs, dim)), factory.create_worst_score(runs)),
        reference_score=factory.create_worst_score(runs),
        idle=factory.create_integers(runs),
        last_move=factory.create_integers(runs, -1),
        started_moves=factory.create_integers(runs),
        topology=factory.create_integers(runs),
        move=factory.create_integers(runs),
        restart=factory.create_integers(runs, 1),
        memory=factory.create_zeros((runs, controller.memory), np.float64),
        moves=(),
        graph=_create_graph(settings, factory) if is_dynamic else None,
        constants=_create_constants(settings, factory, seed_key, controller, schedule),
        log=_create_log(settings, factory) if settings.record_curve else None,
        reevaluation=_create_reevaluation(settings, factory, dim) if settings.noisy else None,
    )
    if settings.first_horizon:
        state.convergence = _create_convergence(settings, factory, dim)
    if settings.avoids_duplicates:
        hashes = factory.create_integers((runs, deduplication.get_hash_capacity(settings)))
        state.visited = VisitedHashes(hashes, factory.create_integers(runs))
        state.remaining_rounds = factory.create_integers(runs)
        if get_backend(space.device) == "llvm":
            state.visited_index = _create_visited_index(settings, factory, dim)
    if settings.objective_count > 1:
        state.objective_values = factory.create_floats((*particle_shape, settings.objective_count))
        state.archive = archive.create_archive(settings, dim, space.device)
        state.remaining_rounds = factory.create_integers(runs)
    if settings.episodes_per_point:
        _add_episode_records(state, settings, space, factory)
    if not space.domain.is_continuous:
        state.constants.variable_types = factory.copy_integers(_get_variable_types(space.domain))
    if space.domain.is_unbounded or settings.adapts_bounds:
        bounds = adaptive_bounds.create_bounds(space, initial_positions, runs, settings.adapts_bounds)
        state.adaptive_bounds = bounds
        state.low, state.high = adaptive_bounds.compute_initial_box(bounds)
    return state


def allocate_moves(
    state: State, settings: Settings, moves: Sequence[Move], constraint_counts: ConstraintCounts
) -> State:
    """Returns a state that shares the tensors of `state`, and has a zeroed state for each of `moves`.

    If `state` already has moves, their parameters are kept and the result is a new object.
    """
    dim = state.position.shape[2]
    factory = _TensorFactory(settings.dtype, state.position.device)
    if state.moves:
        state = replace(state, constants=replace(state.constants))
        parameters = [move_state.parameters for move_state in state.moves]
    else:
        parameters = [factory.copy_floats([move.parameters] * settings.runs) for move in moves]
    if any(move.reads_constraints for move in moves):
        tolerances = _get_constraint_tolerances(constraint_counts, settings.equality_tolerance)
        state.constants.constraint_tolerances = factory.copy_floats(tolerances)
        state.constants.qp_rows = factory.copy_integers(range(dim + len(tolerances)))
        state.constraint_values = factory.create_floats((settings.runs, settings.particles, len(tolerances)))
    if settings.uses_gradients:
        state.derivatives = _create_derivatives(state, factory)
    if state.remaining_rounds is None and any(move.loops() for move in moves):
        state.remaining_rounds = factory.create_integers(settings.runs)

    # Tracing `Move.start` gives the layout of a move's state, and needs the parameters.
    state.moves = tuple(MoveState(rows, ()) for rows in parameters)
    templates = [
        get_move_steps(move, index, settings.walls).get_state_template(state)
        for index, move in enumerate(moves)
    ]
    bytes_per_run = sum(template.nbytes for template in records.get_leaves(templates).values())
    description = f"the moves' state for {_format_sizes(settings, dim)}"
    memory.require_memory(settings.runs * bytes_per_run, factory.device, description)

    def allocate_for_all_runs(template: Tensor) -> Tensor:
        return memory.allocate_zeros((settings.runs, *template.shape), template.dtype, factory.device)

    move_records = records.map_leaves(allocate_for_all_runs, templates)
    state.moves = tuple(map(MoveState, parameters, move_records))
    return state


def _create_derivatives(state: State, factory: _TensorFactory) -> Derivatives:
    """With discrete variables, a stencil measures the constraints, as a Jacobian omits those variables."""
    runs, _, dim = state.position.shape
    jacobian = None
    if state.constraint_values is not None and state.constants.variable_types is None:
        jacobian = factory.create_floats((runs, state.constraint_values.shape[-1], dim))
    return Derivatives(
        factory.create_floats(tuple(state.position.shape)), jacobian, factory.create_zeros(runs, np.int64)
    )


def _format_sizes(settings: Settings, dim: int) -> str:
    return f"runs={settings.runs} × particles={settings.particles} × {dim} dimensions"


def _get_variable_types(domain: Domain) -> np.ndarray:
    conditions = [domain.is_choice, ~domain.is_integer, domain.is_logarithmic]
    return np.select(conditions, [CHOICE, REAL, LOG_INTEGER], default=INTEGER)


def _get_constraint_tolerances(counts: ConstraintCounts, equality_tolerance: float) -> np.ndarray:
    """Returns `RunConstants.constraint_tolerances`. No constraints count as one inequality."""
    if not any(counts):
        counts = ConstraintCounts(inequalities=1)
    return np.repeat([math.inf, equality_tolerance, 0], counts)


def _create_constants(
    settings: Settings,
    factory: _TensorFactory,
    seed_key: Tensor,
    controller: Controller,
    schedule: Tensor | None,
) -> RunConstants:
    stopping = settings.stopping
    sign = -1.0 if settings.maximize else 1.0
    if schedule is None:
        factors = factory.create_floats((1, 3), 1)
    else:
        factors = factory.copy_floats(schedule.numpy(force=True))
    if settings.episodes_per_point:
        iterations = factory.create_integers(settings.runs, settings.iterations)
        episodes_per_point = factory.copy_integers(settings.episodes_per_point)
    else:
        iterations = factory.copy_integers(settings.iterations)
        episodes_per_point = None
    tables = [topology.build_neighbor_table(settings.particles) for topology in controller.topologies]
    return RunConstants(
        seed=seed_key.to(factory.device),
        sign=factory.copy_floats(sign),
        target=factory.copy_floats(math.nan if stopping.target is None else sign * stopping.target),
        tolerance=factory.copy_floats(stopping.tolerance),
        speed_limit=factory.copy_floats(min(settings.speed_limit or math.inf, _MAX_SPEED_LIMIT)),
        iterations=iterations,
        patience=factory.copy_integers(stopping.patience or _UNLIMITED_PATIENCE),
        failure_threshold=factory.copy_integers(settings.failure_threshold),
        schedule=factors,
        topology_kind=factory.copy_integers([topology.kind for topology in controller.topologies]),
        neighbor_indices=topologies.stack_neighbor_tables(tables, settings.particles).to(factory.device),
        episodes_per_point=episodes_per_point,
    )


def _create_graph(settings: Settings, factory: _TensorFactory) -> DynamicGraph:
    particle_shape = (settings.runs, settings.particles)
    return DynamicGraph(
        links=topologies.build_ring_links(settings.particles).to(factory.device).repeat(settings.runs, 1, 1),
        added=factory.create_integers(particle_shape, -1),
        dropped=factory.create_integers(particle_shape, -1),
    )


def _create_visited_index(settings: Settings, factory: _TensorFactory, dim: int) -> VisitedIndex:
    runs = settings.runs
    table_shape = (runs, deduplication.get_hash_capacity(settings))
    particle_shape = (runs, settings.particles)
    return VisitedIndex(
        newest_entries=factory.create_integers(table_shape),
        older_entries=factory.create_integers(table_shape),
        indexed_count=factory.create_integers(runs),
        points=factory.create_floats((*particle_shape, dim)),
        hash_terms=factory.create_integers((*particle_shape, dim)),
        minimum=factory.create_floats((runs, dim)),
        maximum=factory.create_floats((runs, dim)),
        batch_hashes=factory.create_integers(particle_shape),
        last_moved_round=factory.create_integers(particle_shape),
        has_unvisited_points=factory.create_integers(runs),
    )


def _create_log(settings: Settings, factory: _TensorFactory) -> IterationLog:
    shape = (settings.planned_iterations, settings.runs)
    return IterationLog(
        curve=factory.create_floats((*shape, *settings.value_shape)),
        topology=factory.create_integers(shape),
        leaders=factory.create_integers((*shape, settings.particles)) if settings.record_leaders else None,
    )


def _add_episode_records(state: State, settings: Settings, space: Space, factory: _TensorFactory) -> None:
    runs = settings.runs
    particle_shape = (runs, settings.particles)
    max_steps = settings.stopping.max_steps
    state.is_annealing = settings.anneals
    state.step_counters = StepCounters(
        step_count=factory.create_zeros(runs, np.int64),
        steps_per_iteration=factory.create_zeros(runs, np.float64),
        survival_bonus=factory.create_zeros(runs, np.float64),
    )
    state.episodes = EpisodeBuffers(
        time_limit=factory.create_integers(runs),
        max_steps=None if max_steps is None else factory.copy_values([max_steps] * runs, np.int64),
        ids=factory.create_integers((*particle_shape, settings.episodes_per_point)),
        horizon=factory.create_integers(runs),
        returns=factory.create_floats(particle_shape),
        step_counts=factory.create_zeros(particle_shape, np.int64),
        observation_sums=None,
    )
    if state.log is not None:
        state.log.step_count = factory.create_zeros(state.log.curve.shape, np.int64)
    if space.normalizer is not None:
        sums = factory.create_zeros((runs, 3, space.normalizer.observation_count), np.float64)
        state.episodes.observation_sums = sums
        state.observation_statistics = ObservationStatistics(sums.clone(), sums.clone())


def _create_convergence(settings: Settings, factory: _TensorFactory, dim: int) -> Convergence:
    runs = settings.runs
    needs_long_search = settings.stopping.target is not None  # the user expects that value to be reachable
    return Convergence(
        best=BestPoint(factory.create_floats((runs, dim)), factory.create_worst_score(runs)),
        reference_score=factory.create_worst_score(runs),
        stall_count=factory.create_integers(runs),
        start_age=factory.create_integers(runs),
        horizon=factory.create_integers(runs, settings.first_horizon),
        probe_age=factory.create_integers(runs, -1),
        record=factory.create_worst_score(runs),
        record_age=factory.create_integers(runs),
        confirmation_count=factory.create_integers(runs),
        is_multimodal=factory.create_integers(runs, needs_long_search),
        cost_scale=factory.create_floats(runs),
        is_noisy=factory.create_integers(runs),
        has_converged=factory.create_integers(runs),
        is_stopping_enabled=factory.create_integers(runs, settings.stopping.at_convergence),
        decision_interval=factory.create_integers(runs, 1),
    )


def _create_reevaluation(settings: Settings, factory: _TensorFactory, dim: int) -> Reevaluation:
    runs = settings.runs
    particle_shape = (runs, settings.particles)
    candidate_shape = (runs, reevaluation.CANDIDATE_COUNT)
    return Reevaluation(
        phase=factory.create_integers(runs),
        last_phase=factory.create_integers(runs),
        remaining_iterations=factory.create_integers(runs, reevaluation.get_first_search_length(settings)),
        incumbent=factory.create_floats((runs, dim)),
        center=factory.create_floats((runs, dim)),
        is_move_center=factory.create_integers(runs),
        has_shaped_costs=factory.create_integers(runs),
        samples=SampleStatistics(*(factory.create_floats(candidate_shape) for _ in SampleStatistics._fields)),
        noise_std=factory.create_floats(runs),
        standard_error=factory.create_floats(runs, math.nan),
        failure_fraction=factory.create_floats(runs),
        saved_position=memory.allocate_zeros((*particle_shape, dim), settings.dtype, factory.device),
        saved_cost=factory.create_floats(particle_shape),
        saved_violation=factory.create_floats(particle_shape),
    )
