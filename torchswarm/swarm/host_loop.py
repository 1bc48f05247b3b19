"""Runs a small batch on a Python objective, with one native call between two evaluations.

That call ends an iteration, makes the controller's decision if one is due, and proposes the next positions.
The results are those of `Engine.run_iterations`, bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from torchswarm.compiler.runtime.steps import StepSequence, chain_sequences

if TYPE_CHECKING:
    from torchswarm.swarm.engine import Engine


class IterationChains(NamedTuple):
    """The native calls of an engine, from `chain_sequences`."""

    finish: Callable[[], None]  # the update
    advance: Callable[[], None]  # the update, and the next proposal
    advance_with_decision: Callable[[], None]  # the same, with a decision between the two


def chain_iteration(
    update: StepSequence, decision: Sequence[StepSequence], proposal: StepSequence
) -> IterationChains | None:
    """Returns None unless all of the sequences can be chained. `decision` is empty without decisions."""
    finish = update.get_chain()
    advance = chain_sequences([update, proposal])
    advance_with_decision = chain_sequences([update, *decision, proposal])
    if finish is None or advance is None or advance_with_decision is None:
        return None
    return IterationChains(finish, advance, advance_with_decision)


def run_host_loop(
    engine: Engine, chains: IterationChains, write_costs: Callable[[], None], end: int, deadline: float
) -> None:
    """Runs at least one iteration, and returns at iteration `end`, at `deadline`, or when no run is active.

    Args:
        engine: Has an active run.
        chains: `Engine.iteration_chains`.
        write_costs: Evaluates the state's positions, and writes the state's costs.
        end: At most `Engine.get_chained_end()`.
        deadline: A value of `time.monotonic`, or inf.
    """
    finish, advance, advance_with_decision = chains
    active_flags = engine.state.active.numpy().data
    has_deadline = deadline < math.inf
    interval = engine.decision_interval or end
    engine.propose_positions()
    iteration = engine.iteration
    next_decision = iteration + 1 + -iteration % interval

    # Python handles Ctrl-C only at calls and jumps, so each counter is assigned directly before the launch.
    while True:
        write_costs()
        iteration += 1
        if iteration == end or (has_deadline and monotonic() >= deadline):
            engine.iteration = iteration
            engine.has_pending_positions = False
            finish()
            return
        engine.iteration = iteration
        if iteration == next_decision:
            advance_with_decision()
            next_decision += interval
        else:
            advance()
        if not active_flags[0] and not any(active_flags):
            engine.has_pending_positions = False  # the proposal has skipped every run
            return
