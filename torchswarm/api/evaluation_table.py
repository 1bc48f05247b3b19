"""Converts the recorded points and values of a search to a table with a row for each evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from torchswarm.space.domain import Domain
from torchswarm.swarm.settings import Settings

if TYPE_CHECKING:
    import pandas as pd


class SearchLayout(NamedTuple):
    """Determines which recorded points were evaluated, and how those are presented."""

    domain: Domain
    settings: Settings
    iteration_counts: list[int]  # of each run


def build_dataframe(points: Tensor, values: Tensor, violations: Tensor, layout: SearchLayout) -> pd.DataFrame:
    """`points` [..., T, N, D], `values` and `violations` [..., T, N] may have a leading axis of runs."""
    import pandas as pd  # slow to import

    settings = layout.settings
    shape = (settings.runs, *violations.shape[-2:])
    is_evaluated = _find_evaluated_points(shape, layout)
    runs, iterations, _ = is_evaluated.nonzero()
    row_points = points.numpy(force=True).reshape(*shape, layout.domain.dim)[is_evaluated]
    row_values = values.numpy(force=True).reshape(*shape, settings.objective_count)[is_evaluated]
    row_violations = violations.numpy(force=True).reshape(shape)[is_evaluated]
    has_failed = np.isnan(row_values).any(1) | np.isnan(row_violations)
    # A point that `keep_feasible` kept from the objective holds the worst finite cost.
    is_excluded = (row_violations[:, None] != 0) & (np.abs(row_values) == np.finfo(row_values.dtype).max)
    row_values[is_excluded] = np.nan

    variable_columns = _build_variable_columns(row_points, layout.domain)
    leading_columns = {"run": runs + settings.first_run, "iteration": iterations}
    value_columns = {f"value{index}": column for index, column in enumerate(row_values.T)}
    if settings.objective_count == 1:
        value_columns = {"value": row_values[:, 0]}
    trailing_columns = {**value_columns, "violation": row_violations, "failed": has_failed}
    return pd.DataFrame(
        _avoid_name_collisions(leading_columns, variable_columns)
        | variable_columns
        | _avoid_name_collisions(trailing_columns, variable_columns)
    )


def _find_evaluated_points(shape: tuple[int, ...], layout: SearchLayout) -> np.ndarray:
    """Returns a mask [R, T, N] without stopped runs, the points of `y0`, and those beyond the budget."""
    settings = layout.settings
    is_evaluated = np.ones(shape, bool)
    for run, iteration_count in enumerate(layout.iteration_counts):
        is_evaluated[run, iteration_count:] = False
    is_evaluated[:, :1, : settings.known_particles] = False
    last_iteration = slice(settings.iterations - 1, settings.iterations)
    is_evaluated[:, last_iteration, settings.particles - settings.unevaluated_points :] = False
    return is_evaluated


def _build_variable_columns(points: np.ndarray, domain: Domain) -> dict[str, Any]:
    variables = domain.variables
    names = [f"x{index}" for index in range(domain.dim)]
    if variables is not None and variables.names is not None:
        names = list(variables.names)
    columns = {}
    for index, name in enumerate(names):
        column = points[:, index]
        if variables is not None and index in variables.choices:
            column = variables.choices[index].gather_values(column)
        elif domain.is_integer[index]:
            column = column.astype(np.int64)
        columns[name] = column
    return columns


def _avoid_name_collisions(columns: dict[str, Any], variable_columns: dict[str, Any]) -> dict[str, Any]:
    renamed_columns = {}
    for name, column in columns.items():
        while name in variable_columns:
            name += "_"
        renamed_columns[name] = column
    return renamed_columns
