"""The options of a search. Their defaults are defined here, in `Settings` and in `StoppingCriteria`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from torchswarm.api.keywords import describe_unknown_keywords
from torchswarm.compiler.runtime.dispatch import FLOAT_DTYPES
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.stopping import StoppingCriteria
from torchswarm.validation import validate_choice

DEFAULT_PARTICLES = 40
DEFAULT_ITERATIONS = 1000
COEFFICIENT_OPTIONS = ("inertia", "cognitive", "social")
# These replace the default controller by plain PSO, as a controller would override them.
VELOCITY_OPTIONS = (*COEFFICIENT_OPTIONS, "constriction", "draws")


@dataclass
class Options:
    """The keywords of `minimize`, `Swarm` and `PSO` that describe the search. `minimize` explains each."""

    # Hydra's schema is derived from these annotations, and it accepts no unions of containers.
    particles: int | None = None
    iterations: int | None = None
    topology: Any = None
    move: Any = None
    runs: int = Settings.runs
    first_run: int = Settings.first_run
    seed: int | None = Settings.seed
    device: Any = None
    dtype: Any = Settings.dtype
    equality_tolerance: float | None = None
    front_size: int | None = None

    inertia: Any = None
    cognitive: Any = None
    social: Any = None
    constriction: bool = False
    draws: str = "coordinate"
    walls: str = Settings.walls
    speed_limit: float | None = Settings.speed_limit
    failure_threshold: int = Settings.failure_threshold

    target: float | None = StoppingCriteria.target
    patience: int | None = StoppingCriteria.patience
    tolerance: float = StoppingCriteria.tolerance
    max_evaluations: int | None = None
    max_steps: int | None = StoppingCriteria.max_steps
    max_time: float | None = StoppingCriteria.max_time

    history: bool = False
    record_positions: bool = Settings.record_positions
    record_leaders: bool = Settings.record_leaders

    @classmethod
    def from_keywords(cls, function_name: str, keywords: Mapping[str, Any]) -> Options:
        """Raises a TypeError for `function_name` that names the replacement of each unknown keyword."""
        valid_keywords = [option.name for option in fields(cls)]
        if unknown_keywords := [keyword for keyword in keywords if keyword not in valid_keywords]:
            raise TypeError(describe_unknown_keywords(function_name, unknown_keywords, valid_keywords))
        return cls(**keywords)

    @property
    def has_budget(self) -> bool:
        return self.iterations is not None or self.max_evaluations is not None or self.max_steps is not None

    @property
    def limits_speed(self) -> bool:
        """Whether `speed_limit` is set. Of the built-in moves, only the particle swarm's has velocities."""
        return self.speed_limit not in (None, Options.speed_limit)

    @property
    def specifies_move(self) -> bool:
        """Whether the options say how the points move, so that no controller is needed by default."""
        return self.move is not None or self.limits_speed or bool(self.get_velocity_overrides())

    def get_velocity_overrides(self) -> list[str]:
        """The names of the `VELOCITY_OPTIONS` that are set."""
        names = [name for name in COEFFICIENT_OPTIONS if getattr(self, name) is not None]
        if self.constriction != Options.constriction:
            names.append("constriction")
        if self.draws != Options.draws:
            names.append("draws")
        return names

    def get_dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.dtype, self.dtype) if isinstance(self.dtype, str) else self.dtype
        validate_choice("dtype", dtype, FLOAT_DTYPES)
        assert isinstance(dtype, torch.dtype)
        return dtype
