"""The final values of trials: box plots for a few tasks, and a heat map of ranks for many."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.figure import Figure

from torchswarm.analysis.figures.style import (
    FONT_SIZE,
    configure_axis,
    create_panel_grid,
    estimate_label_width,
    format_label,
    mask_extreme_values,
    set_labels,
)

_BOX_HALF_HEIGHT = 0.32  # in units of the distance between two boxes
_JITTER_HEIGHT = 0.45  # in the same units, so that the markers stay inside their box
_JITTER_STEP = 0.618  # the inverse golden ratio, whose multiples modulo 1 are evenly spread
_MAX_LARGE_MARKERS = 20  # more trials get small markers, which overlap less
_MAX_SINGLE_COLUMN_TASKS = 16  # a heat map of more tasks is split into two columns
_DARK_RANK_FRACTION = 0.4  # the part of the color map that is dark enough to need white text


def plot_boxes(
    tasks: Mapping[str, Mapping[str, np.ndarray]], colors: Mapping[str, str], x_labels: Mapping[str, str]
) -> Figure:
    """Plot a panel per task, with a box per method and a marker per trial. `x_labels` is keyed by task."""
    methods = list(dict.fromkeys(method for samples in tasks.values() for method in samples))
    figure, panels = create_panel_grid(
        len(tasks),
        panel_size=(2.9, max(1.0, 0.3 * len(methods))),
        left=estimate_label_width(methods) + 0.3,
        gap=(0.45, 0.9),
    )
    for panel, (task, samples) in zip(panels, tasks.items(), strict=True):
        configure_axis(panel, "x", list(samples.values()))
        for method, values in samples.items():
            _draw_box(panel, methods.index(method), mask_extreme_values(values), colors[method])
        is_leftmost = panel.get_position().x0 == panels[0].get_position().x0
        tick_labels = [format_label(method) if is_leftmost else "" for method in methods]
        panel.set_yticks(range(len(methods)), tick_labels)
        panel.set_ylim(len(methods) - 0.4, -0.6)
        set_labels(panel, task, x_labels[task])
    return figure


def _draw_box(panel: Axes, row: int, values: np.ndarray, color: str) -> None:
    values = values[np.isfinite(values)]
    if not len(values):
        return
    (box,) = boxplot_stats(values)
    left = box["q1"]
    right = box["q3"]
    top = row - _BOX_HALF_HEIGHT
    bottom = row + _BOX_HALF_HEIGHT
    panel.fill(
        [left, right, right, left], [top, top, bottom, bottom], facecolor=(color, 0.3), edgecolor=color
    )
    panel.plot([box["whislo"], left, np.nan, right, box["whishi"]], [row] * 5, color=color, linewidth=1)
    jitter = (np.arange(len(values)) * _JITTER_STEP + 0.5) % 1 - 0.5  # deterministic, unlike a random one
    marker_size = 2.5 if len(values) > _MAX_LARGE_MARKERS else 5
    panel.plot(values, row + _JITTER_HEIGHT * jitter, ".", color=color, markersize=marker_size)
    panel.plot([box["med"]] * 2, [top, bottom], color="black", linewidth=1.5, solid_capstyle="butt")


def plot_rank_heat_map(ranks: np.ndarray, tasks: Sequence[str], methods: Sequence[str]) -> Figure:
    """Plot `ranks[task, method]`, which is 1 for the best method and NaN for a method that was not run."""
    panel_count = 2 if len(tasks) > _MAX_SINGLE_COLUMN_TASKS else 1
    task_groups = np.array_split(np.arange(len(tasks)), panel_count)
    row_count = len(task_groups[0])
    task_label_width = estimate_label_width(tasks) + 0.3
    method_label_extent = 0.7 * estimate_label_width(methods)  # in either direction, as they are rotated
    figure, panels = create_panel_grid(
        panel_count,
        panel_size=(max(2.0, 0.42 * len(methods)), 0.21 * row_count),
        left=max(task_label_width, method_label_extent),
        gap=(task_label_width, 0),
        bottom=method_label_extent + 0.4,
    )
    max_rank = max(2, len(methods))
    for panel, task_indices in zip(panels, task_groups, strict=True):
        panel_ranks = ranks[task_indices]
        panel.pcolormesh(panel_ranks, cmap="Blues_r", vmin=1, vmax=max_rank, edgecolor="white", lw=0.5)
        for (row, column), rank in np.ndenumerate(panel_ranks):
            if np.isfinite(rank):
                is_dark = rank - 1 < _DARK_RANK_FRACTION * (max_rank - 1)
                panel.text(
                    column + 0.5,
                    row + 0.55,
                    f"{rank:g}",
                    color="white" if is_dark else "black",
                    ha="center",
                    va="center",
                    size=FONT_SIZE - 2,
                )
        task_labels = [format_label(tasks[index]) for index in task_indices.tolist()]
        panel.set_yticks(np.arange(len(task_indices)) + 0.5, task_labels)
        panel.set_xticks(np.arange(len(methods)) + 0.5, map(format_label, methods), rotation=40, ha="right")
        panel.set_ylim(row_count, 0)
        panel.spines[:].set_visible(False)
        set_labels(panel, "rank of the median (1 is best)")
    return figure
