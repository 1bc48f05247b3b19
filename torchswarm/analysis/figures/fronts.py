"""Pareto fronts: a scatter plot for two or three objectives, and parallel coordinates for more."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import Axes3D

from torchswarm.analysis.figures.style import (
    FONT_SIZE,
    configure_axis,
    create_panel_grid,
    format_label,
    mask_extreme_values,
    set_labels,
)

_MARKER_AREA = 12  # square points
_AXIS_SPACING = 0.45  # inches, of which a single panel gets twice as many, between parallel coordinates
_PANEL_SIZE = (2.4, 2.6)  # inches


def plot_fronts(
    values_by_label: Mapping[str, np.ndarray], colors: Mapping[str, str], names: Sequence[str] | None = None
) -> Figure:
    """Draw each front [points, objectives] in the color of its label. `names` label the objectives."""
    fronts = {label: mask_extreme_values(values) for label, values in values_by_label.items()}
    objective_count = next(iter(fronts.values())).shape[1]
    if names is None:
        names = [f"objective {index}" for index in range(objective_count)]
    legend = {label: colors[label] for label in fronts} if len(fronts) > 1 else None
    width, height = _PANEL_SIZE
    panel_size = (max(width, _AXIS_SPACING * objective_count), height)
    figure, (panel,) = create_panel_grid(1, panel_size=panel_size, right=0.5, bottom=0.7, legend=legend)
    if objective_count == 2:
        _draw_scatter(panel, fronts, colors, names)
    elif objective_count == 3:
        position = panel.get_position()
        panel.remove()
        _draw_scatter_in_3d(figure, position.bounds, fronts, colors, names)
    else:
        _draw_parallel_coordinates(panel, fronts, colors, names)
    return figure


def _draw_scatter(
    panel: Axes, fronts: Mapping[str, np.ndarray], colors: Mapping[str, str], names: Sequence[str]
) -> None:
    for label, values in fronts.items():
        panel.scatter(values[:, 0], values[:, 1], s=_MARKER_AREA, color=colors[label], linewidths=0)
    configure_axis(panel, "x", [values[:, 0] for values in fronts.values()], allow_log=False)
    configure_axis(panel, "y", [values[:, 1] for values in fronts.values()], allow_log=False)
    set_labels(panel, "", *names)


def _draw_scatter_in_3d(
    figure: Figure,
    bounds: tuple[float, float, float, float],
    fronts: Mapping[str, np.ndarray],
    colors: Mapping[str, str],
    names: Sequence[str],
) -> None:
    panel: Axes3D = figure.add_axes(bounds, projection="3d")
    for label, values in fronts.items():
        panel.scatter(*values.T, s=_MARKER_AREA, color=colors[label], linewidths=0)
    panel.view_init(elev=25, azim=45)  # faces a front of minimized objectives
    panel.tick_params(labelsize=FONT_SIZE - 1)
    for axis, name in zip((panel.xaxis, panel.yaxis, panel.zaxis), names, strict=True):
        axis.set_label_text(format_label(name), fontsize=FONT_SIZE)


def _draw_parallel_coordinates(
    panel: Axes, fronts: Mapping[str, np.ndarray], colors: Mapping[str, str], names: Sequence[str]
) -> None:
    """Each objective's axis spans its own range, whose ends are written below and above it."""
    all_values = np.ma.masked_invalid(np.concatenate([*fronts.values(), np.full((1, len(names)), np.nan)]))
    lowest = all_values.min(0).filled(0)
    highest = all_values.max(0).filled(0)
    ranges = np.where(highest > lowest, highest - lowest, 1)
    positions = np.arange(len(names))
    for label, values in fronts.items():
        lines = [np.column_stack([positions, row]) for row in (values - lowest) / ranges]
        panel.add_collection(LineCollection(lines, color=colors[label], linewidth=0.7, alpha=0.5))
    for position, low, high in zip(positions.tolist(), lowest, highest, strict=True):
        panel.plot([position, position], [0, 1], color="black", linewidth=0.8)
        panel.text(position, -0.02, f"{low:.3g}", ha="center", va="top", fontsize=FONT_SIZE - 1)
        panel.text(position, 1.02, f"{high:.3g}", ha="center", va="bottom", fontsize=FONT_SIZE - 1)
    panel.set_ylim(-0.08, 1.08)
    panel.set_xticks(positions, [format_label(name, 12) for name in names])
    panel.set_yticks([])
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
