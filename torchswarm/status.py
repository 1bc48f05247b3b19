"""The outcome of a run or of a fit."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """Why a run stopped, or what is wrong with its result.

    A batch's `status` is a tensor of these codes, so `result.status == Status.CONVERGED` is a mask.

    Attributes:
        RUNNING: The run has not stopped.
        CONVERGED: The best point is locally optimal, and independent restarts found nothing better.
        TARGET_REACHED: The run reached `target`.
        BUDGET_EXHAUSTED: The run used all of its evaluations, iterations or steps.
        TIME_LIMIT: `max_time` elapsed.
        STALLED: The run did not improve for `patience` iterations.
        STOPPED_BY_CALLBACK: The callback stopped the search.
        INFEASIBLE: No point met the constraints.
        NOT_FINITE: The objective was never finite.
        DIVERGED: The objective is unbounded, or the best point reached the limit of an infinite bound.
        UNDERDETERMINED: A fit has fewer samples than free parameters.
    """

    RUNNING = 0
    CONVERGED = 1
    TARGET_REACHED = 2
    BUDGET_EXHAUSTED = 3
    TIME_LIMIT = 4
    STALLED = 5
    STOPPED_BY_CALLBACK = 6
    INFEASIBLE = 7
    NOT_FINITE = 8
    DIVERGED = 9
    UNDERDETERMINED = 10
