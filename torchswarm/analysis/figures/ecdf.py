"""COCO's empirical cumulative distribution: the fraction of targets reached by evaluations per dimension."""

from collections.abc import Mapping, Set

import numpy as np
from matplotlib.figure import Figure

from torchswarm.analysis.figures.style import GRID_COLOR, create_panel_grid, set_labels

EcdfLine = tuple[np.ndarray, np.ndarray]  # evaluations per dimension, and fractions of targets

_NORMAL_STYLE = (1.1, 2)  # line width and z-order
_HIGHLIGHTED_STYLE = (2.2, 3)


def plot_ecdf(
    lines_by_title: Mapping[str, Mapping[str, EcdfLine]],
    colors: Mapping[str, str],
    highlighted_methods: Set[str],
    column_count: int,
) -> Figure:
    """Plot a panel per title and a line per method, with a marker at the end of the method's budget."""
    figure, panels = create_panel_grid(len(lines_by_title), column_count, (2.9, 2.3), legend=colors)
    for panel, (title, lines) in zip(panels, lines_by_title.items(), strict=True):
        for method, (evaluations, fractions) in lines.items():
            line_width, z_order = _HIGHLIGHTED_STYLE if method in highlighted_methods else _NORMAL_STYLE
            panel.plot(
                evaluations,
                fractions,
                "o-",
                color=colors[method],
                linewidth=line_width,
                zorder=z_order,
                markersize=3.5,
                markevery=[-1],
            )
        max_evaluations = max(evaluations[-1] for evaluations, _ in lines.values())
        panel.set_xscale("log")
        panel.set_xlim(min(1, max_evaluations / 10), 1.25 * max_evaluations)
        panel.set_ylim(bottom=0)
        panel.grid(True, color=GRID_COLOR, linewidth=0.6)
        set_labels(panel, title, "evaluations per dimension", "share of targets")
    return figure
