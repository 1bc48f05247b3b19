"""Figures of a swarm's communication: the selected topologies, and the interaction networks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from torchswarm.analysis.figures.curves import TrialCurves, draw_medians
from torchswarm.analysis.figures.style import (
    FONT_SIZE,
    assign_colors,
    create_panel_grid,
    format_label,
    set_labels,
)
from torchswarm.analysis.interaction import build_network, get_paper_windows

_ROW_LABEL_WIDTH = 22  # characters that fit beside a heat map


@dataclass(frozen=True)
class TopologyHistory:
    """A method's active topology `[R, T]`, as indices into `names`, and the curves of the same trials."""

    method: str
    topologies: np.ndarray
    names: tuple[str, ...]
    curves: TrialCurves


def plot_topology_usage(tasks: Mapping[str, TopologyHistory], colors: Mapping[str, str]) -> Figure:
    """Plot for each task the percentage of trials that use each topology, above the convergence curve."""
    legend = assign_colors(
        history.names[index] for history in tasks.values() for index in np.unique(history.topologies)
    )
    figure, panels = create_panel_grid(len(tasks), panel_size=(2.6, 2.5), legend=legend)
    for curve_panel, (task, history) in zip(panels, tasks.items(), strict=True):
        x, y, width, height = curve_panel.get_position().bounds
        curve_panel.set_position((x, y, width, 0.5 * height))
        usage_panel = figure.add_axes((x, y + 0.56 * height, width, 0.44 * height), sharex=curve_panel)
        used_indices = np.unique(history.topologies)
        percentages = np.array([100 * (history.topologies == index).mean(axis=0) for index in used_indices])
        # Only the iterations at which a percentage changes need a vertex.
        change_iterations = np.flatnonzero(np.diff(percentages, prepend=-1).any(axis=0))
        edges = np.append(change_iterations, percentages.shape[1])
        usage_panel.stackplot(
            edges,
            percentages[:, np.append(change_iterations, -1)],
            colors=[legend[history.names[index]] for index in used_indices],
            step="post",
            linewidth=0,
        )
        usage_panel.set(xlim=(0, edges[-1]), ylim=(0, 100), yticks=(0, 50, 100))
        usage_panel.tick_params(labelsize=FONT_SIZE - 1, length=2.5, labelbottom=False)
        set_labels(usage_panel, f"{task}: {history.method}", y_label="% of trials")
        draw_medians(curve_panel, {history.method: history.curves}, colors)
        set_labels(curve_panel, x_label="iteration", y_label="best so far")
    return figure


def plot_interaction_networks(leaders_by_task: Mapping[str, np.ndarray]) -> Figure:
    """Plot a row per task and a heat map per window, from one trial's leaders `[T, N]`."""
    row_count = len(leaders_by_task)
    column_count = max(len(get_paper_windows(len(leaders))) for leaders in leaders_by_task.values())
    figure, panels = create_panel_grid(
        row_count * column_count, column_count, (1.6, 1.6), left=1.0, right=1.2, gap=(0.25, 0.55)
    )
    norm = PowerNorm(0.5, vmin=0, vmax=1)  # a square root keeps rare links visible
    for row, (task, leaders) in enumerate(leaders_by_task.items()):
        windows = get_paper_windows(len(leaders))
        x_label = "leader" if row == row_count - 1 else ""
        for column, panel in enumerate(panels[row * column_count : (row + 1) * column_count]):
            if column >= len(windows):
                panel.set_visible(False)
                continue
            start, stop = windows[column]
            fractions = build_network(leaders[start:stop]) / (stop - start)
            image = panel.imshow(fractions, cmap="magma_r", norm=norm, interpolation="none")
            panel.spines[:].set_visible(True)
            ticks = [0, len(fractions) - 1]
            panel.set(xticks=ticks, yticks=[])
            set_labels(panel, f"iterations {start}–{stop - 1}", x_label)
            if column == 0:
                panel.set_yticks(ticks)
                panel.set_ylabel(f"{format_label(task, _ROW_LABEL_WIDTH)}\nfollower", fontsize=FONT_SIZE)
    _, y, _, height = panels[0].get_position().bounds
    width = figure.get_figwidth()
    color_bar = figure.colorbar(image, cax=figure.add_axes((1 - 0.95 / width, y, 0.14 / width, height)))
    color_bar.set_ticks([0, 0.1, 0.25, 0.5, 1])
    color_bar.set_label("share of iterations", fontsize=FONT_SIZE)
    color_bar.ax.tick_params(labelsize=FONT_SIZE - 1)
    return figure
