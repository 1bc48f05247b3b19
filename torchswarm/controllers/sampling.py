"""Counter-based random numbers for controllers. A run's numbers depend only on the seed and its number."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchswarm.compiler.frontend.random import RandomStream, compute_threefry, to_uniform
from torchswarm.swarm.state import State

_BLOCK_SIZE = 128  # decisions that are drawn together: an eager hash costs about the same for one as for many


class _ActionBlock(NamedTuple):
    cache_key: tuple[int, int, int]  # the seed, the block's index, and the number of actions
    actions: tuple[Tensor, ...]  # [R] for each decision of the block


_action_blocks: WeakKeyDictionary[State, _ActionBlock] = WeakKeyDictionary()


def draw_uniform(state: State, draw_index: Tensor, template: Tensor) -> Tensor:
    """Returns each run's random number `draw_index`, in [0, 1) and in the dtype of `template`."""
    seed = (state.constants.seed[0], state.constants.seed[1])
    run_key = compute_threefry(seed, state.run_number, RandomStream.CONTROL)
    return to_uniform(compute_threefry(run_key, draw_index, 0)[0], template)


def get_draw_index(run: Tensor, decision: Tensor, decisions_per_draw: Tensor | int) -> Tensor:
    """Returns the index of the random number that `decision` uses in the run with the number `run`.

    Up to `decisions_per_draw` consecutive decisions share one. The offset depends on `run`, so that some
    runs draw a new number at every decision.
    """
    return (decision + run % decisions_per_draw) // decisions_per_draw


def draw_uniform_actions(state: State, seed: int, decision: int, action_count: int) -> Tensor:
    """Returns an int64 in [0, action_count) for each run. `seed` must be the seed of `state`."""
    block_index, offset = divmod(decision, _BLOCK_SIZE)
    cache_key = (seed, block_index, action_count)
    block = _action_blocks.get(state)
    if block is None or block.cache_key != cache_key:
        offsets = torch.arange(_BLOCK_SIZE, dtype=torch.int32, device=state.run_number.device)
        uniforms = draw_uniform(state, offsets[:, None] + block_index * _BLOCK_SIZE, state.memory)
        block = _ActionBlock(cache_key, (uniforms * action_count).long().unbind())
        _action_blocks[state] = block
    return block.actions[offset]
