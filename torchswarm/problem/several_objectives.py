"""Validates the arguments that describe a problem with several objectives."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchswarm.objectives.objective import Objective
from torchswarm.swarm.archive import MAX_OBJECTIVES
from torchswarm.validation import validate_integer


def parse_directions(f: object, objectives: int | None, maximize: Any) -> tuple[bool, ...]:
    """Returns whether each of several objectives is maximized, or () if there is one objective."""
    if objectives is None:
        objectives = f.objective_count if isinstance(f, Objective) else 1
    count = validate_integer("objectives", objectives, 1, MAX_OBJECTIVES)
    if count == 1:
        if isinstance(maximize, list | tuple):
            raise ValueError(f"maximize={maximize!r:.80} must be True or False, unless objectives is above 1")
        return ()
    if maximize is None:
        maximize = isinstance(f, Objective) and f.maximize
    flags = np.asarray(maximize, dtype=object)
    if flags.shape not in ((), (count,)) or not all(flag in (True, False) for flag in flags.flat):
        raise ValueError(
            f"maximize={maximize!r:.80} must be True, False, or one of those for each of {count}"
        )
    return tuple(map(bool, np.broadcast_to(flags, count)))


def refuse_arguments(objective_count: int, **arguments: object) -> None:
    """Raises ValueError if any of `arguments`, which apply only to one objective, is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} can't be set with objectives={objective_count}")
