"""Plots of a `Result`: its convergence curve, its Pareto front, and an animation of its particles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from torchswarm.analysis.figures.curves import TrialCurves, plot_median_curves
from torchswarm.analysis.figures.fronts import plot_fronts
from torchswarm.analysis.figures.style import METHOD_COLORS, assign_colors, create_panel_grid, set_labels
from torchswarm.analysis.statistics import subsample_indices
from torchswarm.api.result import Result
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.storage import PathLike

_GRID_SIZE = 120  # points along each axis of the contour plot
_MAX_COLORED_RUNS = 12  # as many as have distinct colors


def plot_convergence(result: Result, path: PathLike | None = None) -> Figure:
    """Draws the best value so far against evaluations; for several runs, their median between the quartiles.

    `result` must have a history. The figure is also saved if there is a `path`.
    """
    history = result.history
    if history is None:
        raise ValueError("the result has no history: run with history=True")
    if _get_fronts(result) is not None:
        raise ValueError("plot_convergence needs one objective, and the result has several: use plot_front")
    curves = TrialCurves(
        history.evaluations.cpu().numpy(), np.atleast_2d(history.best.cpu().numpy()), history.maximize
    )
    figure = plot_median_curves({"": {"pso": curves}}, {"pso": METHOD_COLORS["pso"]}, {})
    figure.legends.clear()
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def plot_front(result: Result, path: PathLike | None = None, *, names: Sequence[str] | None = None) -> Figure:
    """Draws the Pareto front of a search with several objectives, with a color for each of up to 12 runs.

    Two objectives give a scatter plot, three give one in 3-D, and more give parallel coordinates.

    Args:
        result: The result of a search with `objectives`.
        path: A file to which the figure is also saved.
        names: A label for each objective.
    """
    fronts = _get_fronts(result)
    if fronts is None:
        raise ValueError("plot_front needs the result of a search with several objectives")
    objective_count = fronts[0].shape[1]
    if names is not None and (isinstance(names, str) or len(names) != objective_count):
        raise ValueError(f"names={names!r:.80} must hold a label for each of {objective_count} objectives")
    arrays = [front.numpy(force=True) for front in fronts]
    if 1 < len(arrays) <= _MAX_COLORED_RUNS:
        values_by_label = {f"run {run}": array for run, array in enumerate(arrays)}
    else:
        values_by_label = {"pso": np.concatenate(arrays)}
    figure = plot_fronts(values_by_label, assign_colors(values_by_label), names)
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def _get_fronts(result: Result) -> list[torch.Tensor] | None:
    """Returns each run's values [k, objectives], or None if the result has one objective."""
    if isinstance(result.fun, list):
        return result.fun
    return [result.fun] if np.ndim(result.fun) == 2 else None


def animate(
    result: Result,
    f: Callable[..., Any],
    path: PathLike,
    *,
    run: int = 0,
    frames: int = 100,
    vectorized: bool = True,
    numpy: bool | None = None,
) -> None:
    """Writes a GIF of a 2-D swarm over the contours of its objective.

    Args:
        result: The result of a search with `record_positions=True`.
        f: The objective, which is evaluated on a 120 × 120 grid.
        path: The file to write.
        run: The index of the run to show, in a batch.
        frames: The maximum number of iterations to show.
        vectorized: False for a function of one point.
        numpy: As in `minimize`.
    """
    history = result.history
    if history is None or history.positions is None:
        raise ValueError("the result has no positions: run with record_positions=True")
    if _get_fronts(result) is not None:
        raise ValueError("animate needs one objective, and the result has several: use plot_front")
    if not isinstance(result.x, torch.Tensor) or history.bounds.ndim > 2 or history.bounds.isinf().any():
        raise ValueError("a swarm can be drawn only in one finite box, without names or choices")
    if len(history.bounds) != 2:
        raise ValueError(f"a swarm can be drawn in 2 dimensions, not {len(history.bounds)}")
    positions = history.positions.reshape(-1, *history.positions.shape[-3:])[run]
    axes = [
        torch.linspace(low, high, _GRID_SIZE, dtype=torch.float64) for low, high in history.bounds.tolist()
    ]
    objective = FunctionAdapter(f, "the objective", CallConvention(vectorized, numpy))
    costs = objective(torch.cartesian_prod(*axes).to(positions))
    # Ranks show the shape of the valleys even where values span decades.
    ranks = costs.flatten().unique(return_inverse=True)[1].view(_GRID_SIZE, _GRID_SIZE).T.cpu()

    figure, (panel,) = create_panel_grid(1, panel_size=(2, 2.8))
    panel.contourf(*axes, ranks, levels=14, cmap="Blues" if history.maximize else "Blues_r", alpha=0.8)
    (markers,) = panel.plot([], [], "o", color=METHOD_COLORS["global"], markeredgecolor="black", markersize=5)

    def draw_frame(iteration: int) -> list[Artist]:
        markers.set_data(*positions[iteration].T.cpu().numpy())
        set_labels(panel, f"iteration {iteration + 1}", "x₀", "x₁")
        return [markers]

    iterations = subsample_indices(len(positions), frames).tolist()
    FuncAnimation(figure, draw_frame, iterations).save(str(path), PillowWriter(fps=12), dpi=90)
