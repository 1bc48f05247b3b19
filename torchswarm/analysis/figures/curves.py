"""Line plots over time: convergence, learning curves of single trials, and arbitrary series."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchswarm.analysis.figures.style import (
    FONT_SIZE,
    configure_axis,
    create_panel_grid,
    mask_extreme_values,
    set_labels,
)
from torchswarm.analysis.statistics import compute_quantiles, convert_to_costs, subsample_indices

_MAX_POINTS = 250  # per line: about one for each pixel column of a panel on screen
_REFERENCE_COLOR = "0.35"
_MIN_CLIPPED_DECADES = 3  # by which the start of a run must span more than the rest to be clipped
_CLIP_MARGIN_DECADES = 0.5  # that remain visible above the rest of the run


@dataclass(frozen=True)
class TrialCurves:
    """The best value so far of R trials: `values` is `[R, T]`, and `steps` `[T]` is measured in `unit`."""

    steps: np.ndarray
    values: np.ndarray
    maximize: bool = False
    unit: str = "evaluations"


def draw_line(
    panel: Axes, x: np.ndarray, y: np.ndarray, color: str, style: str = "-", name: str = ""
) -> None:
    marker = "o" if len(x) == 1 else ""  # a line through one point is invisible
    panel.plot(
        x, mask_extreme_values(y), color=color, linestyle=style, linewidth=1.3, marker=marker, label=name
    )


def draw_medians(panel: Axes, methods: Mapping[str, TrialCurves], colors: Mapping[str, str]) -> None:
    """Draw each method's median over its trials, with a band between the quartiles."""
    bands = []
    for method, curves in methods.items():
        indices = subsample_indices(len(curves.steps), _MAX_POINTS)
        steps = curves.steps[indices]
        quartiles = compute_quantiles(curves.values[:, indices], [0.25, 0.5, 0.75], curves.maximize)
        band = mask_extreme_values(quartiles)
        panel.fill_between(steps, band[0], band[2], color=colors[method], alpha=0.15, lw=0)
        draw_line(panel, steps, band[1], colors[method])
        bands.append(band)
    bands = _clip_steep_start(bands)
    configure_axis(panel, "y", bands)
    # Replace the y limits of the drawn data by those of the clipped bands.
    panel.dataLim.intervaly = np.inf, -np.inf
    visible_values = np.concatenate([band.ravel() for band in bands])
    panel.update_datalim(np.stack([visible_values, visible_values], 1), updatex=False)
    panel.autoscale_view()


def _clip_steep_start(bands: list[np.ndarray]) -> list[np.ndarray]:
    """Clip `bands` if their first tenth spans so many decades that the rest would look constant."""
    all_values = np.concatenate([band.ravel() for band in bands])
    later_values = np.concatenate([band[:, band.shape[1] // 10 :].ravel() for band in bands])
    all_exponents = np.log10(all_values[all_values > 0])
    later_exponents = np.log10(later_values[later_values > 0])
    if not later_exponents.size:
        return bands
    if all_exponents.max() - later_exponents.max() < _MIN_CLIPPED_DECADES + np.ptp(later_exponents):
        return bands
    upper_limit = 10 ** (later_exponents.max() + _CLIP_MARGIN_DECADES)
    return [np.minimum(band, upper_limit) for band in bands]


def plot_gains(agents: Mapping[str, np.ndarray], color: str) -> Figure:
    """Plot a panel per agent, from four rows: updates, then lower limits, gains, upper limits in percent."""
    figure, panels = create_panel_grid(len(agents))
    for panel, (name, (updates, lower, gains, upper)) in zip(panels, agents.items(), strict=True):
        panel.axhline(0, color=_REFERENCE_COLOR, linewidth=0.8)
        panel.fill_between(
            updates, mask_extreme_values(lower), mask_extreme_values(upper), color=color, alpha=0.2, lw=0
        )
        draw_line(panel, updates, gains, color)
        configure_axis(panel, "y", [lower, upper], allow_log=False)
        set_labels(panel, name, "PPO update", "gain over random (%)")
    return figure


def plot_median_curves(
    tasks: Mapping[str, Mapping[str, TrialCurves]],
    colors: Mapping[str, str],
    max_values: Mapping[str, float],
    y_label: str = "best so far",
) -> Figure:
    """Plot a panel per task with each method's median, and a line at the task's entry in `max_values`."""
    figure, panels = create_panel_grid(len(tasks), legend=colors)
    for panel, (task, methods) in zip(panels, tasks.items(), strict=True):
        draw_medians(panel, methods, colors)
        _draw_max_value(panel, max_values.get(task))
        unit = next(iter(methods.values())).unit
        set_labels(panel, task, unit, "return" if unit == "steps" else y_label)
    return figure


def plot_learning_curves(
    settings: Mapping[str, tuple[TrialCurves, str]], column_count: int, max_value: float | None
) -> Figure:
    """Plot a panel per setting, given as curves and a color, with its best, median and worst trial."""
    figure, panels = create_panel_grid(len(settings), column_count)
    for panel, (title, (curves, color)) in zip(panels, settings.items(), strict=True):
        order = np.argsort(convert_to_costs(curves.values[:, -1], curves.maximize), kind="stable")
        for name, rank, style in (("best", 0, "-"), ("median", len(order) // 2, "--"), ("worst", -1, ":")):
            draw_line(panel, curves.steps, curves.values[order[rank]], color, style, name)
        configure_axis(panel, "y", [curves.values])
        _draw_max_value(panel, max_value)
        set_labels(panel, title, "evaluations", "fitness")
    limits = [limit for panel in panels for limit in panel.get_ylim()]
    for panel in panels:
        panel.set_ylim(min(limits), max(limits))
    panels[0].legend(loc="lower right", frameon=False, fontsize=FONT_SIZE - 1)
    return figure


def plot_series(
    lines_by_title: Mapping[str, Mapping[str, tuple[np.ndarray, np.ndarray]]],
    colors: Mapping[str, str],
    x_label: str,
    y_label: str = "",
) -> Figure:
    """Plot a panel per title, with a line for each of its named `(x, y)` pairs."""
    figure, panels = create_panel_grid(len(lines_by_title), panel_size=(2.6, 1.7), legend=colors)
    for panel, (title, lines) in zip(panels, lines_by_title.items(), strict=True):
        for name, (steps, values) in lines.items():
            draw_line(panel, steps, values, colors[name])
        configure_axis(panel, "y", [values for _, values in lines.values()], allow_log=False)
        set_labels(panel, title, x_label, y_label)
    return figure


def _draw_max_value(panel: Axes, max_value: float | None) -> None:
    if max_value is None:
        return
    panel.axhline(max_value, color=_REFERENCE_COLOR, linewidth=0.8, linestyle="-.")
    panel.text(
        0.02,
        max_value,
        f"ceiling {max_value:g}",
        transform=panel.get_yaxis_transform(),
        va="bottom",
        size=FONT_SIZE - 1,
        color=_REFERENCE_COLOR,
    )
    panel.margins(y=0.11)  # room for the text
