"""A pool of small, finished engines, which later searches with the same configuration reuse.

Building an engine takes longer than a small search does. Resetting its tensors takes a tenth of that time.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.frontend.random import make_seed_key
from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import CPU, get_backend
from torchswarm.space.space import Space
from torchswarm.swarm.allocation import compute_initial_keys
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.move import Move
from torchswarm.swarm.settings import Settings

# The limits below were chosen empirically.
_MAX_POOL_SIZE = 8  # engines
_MAX_COORDINATES = 10_000  # runs × particles × dimensions of a pooled engine


@dataclass
class PooledEngine:
    """An engine, and the arrays that reset it."""

    key: Hashable
    engine: Engine
    state_arrays: dict[str, np.ndarray]  # views of the state's tensors
    initial_arrays: list[np.ndarray]  # copies from before the first iteration


_pool: dict[Hashable, PooledEngine] = {}


def acquire_engine(
    settings: Settings,
    controller: Controller,
    initial_positions: Tensor | None,
    space: Space,
    move: Move | None,
) -> PooledEngine | None:
    """Returns an engine in its initial state, with no schedule.

    Returns None if the search can't use the pool. `move` must be None or built in.
    """
    if not _is_poolable(settings, space):
        return None
    settings_without_seed = vars(settings) | {"seed": None}
    domain = space.domain
    variable_types = domain.is_integer.tobytes(), domain.is_logarithmic.tobytes(), domain.is_choice.tobytes()
    normalizer = space.normalizer
    move_key = move and (move.kind, move.parameters)
    layout = (variable_types, normalizer and (normalizer.layers, normalizer.observation_count), move_key)
    key = (*settings_without_seed.values(), controller, layout, get_backend(CPU), torch.get_num_threads())
    pooled = _pool.pop(key, None)
    if pooled is not None:
        _reset_engine(pooled, settings, initial_positions, space)
        return pooled

    engine = Engine(settings, space, controller, initial_positions=initial_positions, move=move)
    state_arrays = {name: tensor.numpy() for name, tensor in records.get_leaves(engine.state).items()}
    return PooledEngine(key, engine, state_arrays, [array.copy() for array in state_arrays.values()])


def release_engine(pooled: PooledEngine) -> None:
    """Returns an engine to the pool. The caller must not use the engine afterwards."""
    if any(pooled.engine.constraint_counts):  # the constraints have changed the engine's moves
        return
    if len(_pool) >= _MAX_POOL_SIZE:
        _pool.clear()
    _pool[pooled.key] = pooled


def _is_poolable(settings: Settings, space: Space) -> bool:
    """Whether the search is small, and its initial state depends only on the key, the box and the seed."""
    if space.domain.has_bounds_per_run or space.domain.is_unbounded:
        return False
    if settings.adapts_bounds or settings.record_curve:
        return False
    return space.low.is_cpu and settings.runs * settings.particles * space.dim <= _MAX_COORDINATES


def _reset_engine(
    pooled: PooledEngine, settings: Settings, initial_positions: Tensor | None, space: Space
) -> None:
    arrays = pooled.state_arrays
    for array, initial_array in zip(arrays.values(), pooled.initial_arrays, strict=True):
        array[...] = initial_array
    seed_key = make_seed_key(settings.seed).numpy()
    arrays["low"][:] = space.low.numpy()
    arrays["high"][:] = space.high.numpy()
    arrays["constants.seed"][:] = seed_key
    arrays["key"][:] = compute_initial_keys(seed_key, arrays["run_number"])
    if space.normalizer is not None:
        assert pooled.engine.state.observation_statistics is not None
        space.normalizer.statistics = pooled.engine.state.observation_statistics
    pooled.engine.reset_counters(settings, initial_positions, space)
