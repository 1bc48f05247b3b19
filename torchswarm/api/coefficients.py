"""From the options to the particle swarm's coefficients and their schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.api.options import COEFFICIENT_OPTIONS, Options
from torchswarm.swarm.settings import Coefficients, compute_constriction
from torchswarm.validation import validate_choice, validate_real

# A pair (first, last), or a function of the fraction of the budget that is used.
Schedule = Sequence[float] | Callable[[float], float]

_CONSTRICTED_ACCELERATION = 2.05  # Clerc and Kennedy's cognitive and social coefficients
_SCHEDULE_BYTES_PER_ITERATION = 104  # at the peak of tabulating
_MAX_SCHEDULE_CALLS = 10**7


def resolve_coefficients(options: Options, iterations: int) -> tuple[Coefficients, Tensor | None]:
    """The coefficients, and a table [iterations, 3] of factors for them if any has a schedule."""
    values = {name: getattr(options, name) for name in COEFFICIENT_OPTIONS}
    values = {name: value for name, value in values.items() if value is not None}
    if options.constriction:
        if "inertia" in values:
            raise ValueError(f"inertia={options.inertia!r} can't be set with constriction, which derives it")
        cognitive = validate_real("cognitive", values.get("cognitive", _CONSTRICTED_ACCELERATION))
        social = validate_real("social", values.get("social", _CONSTRICTED_ACCELERATION))
        chi = compute_constriction(cognitive, social)
        values = {"inertia": chi, "cognitive": chi * cognitive, "social": chi * social}
    table = None
    for name, value in values.items():
        is_schedule = callable(value) or (isinstance(value, Sequence) and len(value) == 2)
        if not is_schedule:
            values[name] = validate_real(name, value)
            continue
        _require_memory(name, value, iterations)
        if table is None:
            table = torch.ones(iterations, len(COEFFICIENT_OPTIONS), dtype=torch.float64)
        table[:, COEFFICIENT_OPTIONS.index(name)] = _tabulate_schedule(name, value, iterations)
        values[name] = 1.0
    draws_per_particle = validate_choice("draws", options.draws, ("coordinate", "particle")) == "particle"
    return Coefficients(**values, particle_draws=float(draws_per_particle)), table


def _require_memory(name: str, schedule: Schedule, iterations: int) -> None:
    description = f"a schedule of {name} over iterations={iterations}"
    size = _SCHEDULE_BYTES_PER_ITERATION * iterations
    if callable(schedule) and iterations > _MAX_SCHEDULE_CALLS:
        raise MemoryError(
            f"{description} needs about {size / 1e9:,.1f} GB, and a call of its function for each iteration "
            f"before the first; the limit is {_MAX_SCHEDULE_CALLS:,} iterations"
        )
    memory.require_memory(size, torch.device("cpu"), description)


def _tabulate_schedule(name: str, schedule: Schedule, iterations: int) -> Tensor:
    fractions = torch.linspace(0, 1, iterations, dtype=torch.float64)
    if callable(schedule):
        values = [validate_real(name, float(schedule(fraction))) for fraction in fractions.tolist()]
        return fractions.new_tensor(values)
    first, last = (validate_real(name, value) for value in schedule)
    return first + fractions * (last - first)
