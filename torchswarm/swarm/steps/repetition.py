"""Repeats a step, for a number of rounds that differs between runs."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchswarm.compiler.runtime.steps import RepeatedSteps, Step
from torchswarm.swarm.state import State


def repeat_step(step: Step, max_rounds: int) -> RepeatedSteps:
    """Repeats `step` while `State.remaining_rounds` is positive.

    An earlier step must set that field, to at most `max_rounds`.
    """
    return RepeatedSteps((step, _DECREMENT_ROUNDS), "remaining_rounds", max_rounds)


def get_remaining_rounds(state: State) -> Tensor:
    """Returns the number of remaining rounds, including the current round."""
    assert state.remaining_rounds is not None
    return state.remaining_rounds


def end_rounds_if(state: State, is_done: Tensor) -> Tensor:
    """Returns the value of `State.remaining_rounds` that makes this round the last if `is_done`."""
    return torch.where(is_done, 1, get_remaining_rounds(state))


def _decrement_rounds(state: State) -> State:
    return replace(state, remaining_rounds=get_remaining_rounds(state) - 1)


# This is a separate step, because a GPU would skip the rest of a step in which the count reached 0.
_DECREMENT_ROUNDS = Step("counting the rounds", _decrement_rounds)
