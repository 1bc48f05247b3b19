"""What all figures share: colors, the grid of panels, and the choice of an axis scale."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

# From the colorblind-safe palettes of Okabe and Ito, and of Paul Tol.
METHOD_COLORS = {
    "pso": "#0072B2",
    "global": "#E69F00",
    "dynamic": "#009E73",
    "ppo": "#D55E00",
    "learned": "#CC79A7",
    "local": "#56B4E9",
    "von_neumann": "#332288",
    "random": "#888888",
    "cmaes": "#000000",
    "snes": "#882255",
    "pgpe": "#999933",
    "a": "#AA4499",
    "b": "#117733",
}
# The league's methods rarely share a figure with the methods above, so they reuse the same colors.
_LEAGUE_COLORS = {
    "torchswarm": "#D55E00",
    "torchswarm_half": "#E69F00",
    "scipy_de": "#888888",
    "dual_annealing": "#999933",
    "arrde": "#009E73",
    "lsrtde": "#56B4E9",
    "jso": "#0072B2",
    "bipop": "#000000",
    "rcmaes": "#332288",
    "biteopt": "#CC79A7",
}
FONT_SIZE = 9  # points
GRID_COLOR = "0.92"
_CHARACTER_WIDTH = 0.072  # inches; a high estimate for the average character at FONT_SIZE
_LEGEND_HANDLE_WIDTH = 0.6  # inches for an entry's line and padding
_TITLE_HEIGHT = 0.45  # inches for a title of two lines
_MAX_DECADES = 250  # beyond 10 to this power, Matplotlib's axis transforms overflow
_MAX_MAGNITUDE = 1e250
_MIN_LOG_RATIO = 30  # of the largest value to the smallest, from which an axis is logarithmic
_MAX_TICK_INTERVALS = 5  # as many as have room for their labels in one panel
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Return a color for each of `names`: the fixed one of a built-in method, otherwise an unused one."""
    names = list(dict.fromkeys(names))
    fixed_colors = {name: METHOD_COLORS[name] for name in names if name in METHOD_COLORS}
    fixed_colors |= {
        name: _LEAGUE_COLORS[name]
        for name in names
        if name in _LEAGUE_COLORS and _LEAGUE_COLORS[name] not in fixed_colors.values()
    }
    unused_colors = [color for color in METHOD_COLORS.values() if color not in fixed_colors.values()]
    color_cycle = cycle(unused_colors or METHOD_COLORS.values())
    return {name: fixed_colors.get(name) or next(color_cycle) for name in names}


def format_label(text: str, width: int = 36) -> str:
    """Wrap `text` to at most two lines of `width` characters, and escape Matplotlib's math delimiter."""
    lines = textwrap.wrap(text, width)
    if len(lines) > 2:  # keep the suffix, where long names usually differ
        lines = [lines[0], "…" + text[1 - width :]]
    return "\n".join(lines).replace("$", r"\$")


def estimate_label_width(names: Iterable[str]) -> float:
    """Return the width in inches of the widest of `names`."""
    line_lengths = (len(line) for name in names for line in format_label(name).split("\n"))
    return _CHARACTER_WIDTH * max(line_lengths, default=0)


def mask_extreme_values(values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN, which Matplotlib skips, for each one that no axis can show."""
    values = np.asarray(values, dtype=np.float64)
    return np.where(np.abs(values) < _MAX_MAGNITUDE, values, np.nan)


def create_panel_grid(
    panel_count: int,
    column_count: int = 3,
    panel_size: tuple[float, float] = (2.6, 1.9),
    *,
    left: float = 0.85,
    right: float = 0.3,
    bottom: float = 0.55,
    gap: tuple[float, float] = (0.85, 0.9),
    legend: Mapping[str, str] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels in row-major order, below a `legend` that maps names to colors.

    `panel_size`, `gap` and the margins `left`, `right` and `bottom` are in inches. They are fixed, because a
    layout engine would draw the whole figure once more for each saved file.
    """
    if (panel_count, column_count) == (4, 3):
        column_count = 2  # avoids a row with a single panel
    column_count = min(column_count, panel_count)
    row_count = math.ceil(panel_count / column_count)
    panel_width, panel_height = panel_size
    if panel_count == 1:
        panel_width *= 2
        panel_height *= 1.4
    column_gap, row_gap = gap
    width = left + column_count * (panel_width + column_gap) - column_gap + right

    legend = legend or {}
    legend_labels = [format_label(name) for name in legend]
    legend_column_count = max(1, int(width / (estimate_label_width(legend) + _LEGEND_HANDLE_WIDTH)))
    legend_row_height = 0.36 if any("\n" in text for text in legend_labels) else 0.22
    top = _TITLE_HEIGHT + legend_row_height * math.ceil(len(legend) / legend_column_count)
    height = top + row_count * (panel_height + row_gap) - row_gap + bottom

    figure = Figure(figsize=(width, height), facecolor="white")
    panels = []
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        x = left + column * (panel_width + column_gap)
        y = height - top - panel_height - row * (panel_height + row_gap)
        panel = figure.add_axes((x / width, y / height, panel_width / width, panel_height / height))
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=FONT_SIZE - 1, length=2.5)
        panel.set_axisbelow(True)
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True))
        panels.append(panel)
    if legend:
        figure.legend(
            [Line2D([], [], color=color, linewidth=3) for color in legend.values()],
            legend_labels,
            loc="upper center",
            ncols=legend_column_count,
            frameon=False,
            fontsize=FONT_SIZE,
        )
    return figure, panels


def set_labels(panel: Axes, title: str = "", x_label: str = "", y_label: str = "") -> None:
    # Without `y`, Matplotlib recomputes the title's position at every draw.
    panel.set_title(format_label(title), fontsize=FONT_SIZE + 1, y=1.0)
    panel.set_xlabel(format_label(x_label), fontsize=FONT_SIZE)
    panel.set_ylabel(format_label(y_label), fontsize=FONT_SIZE)


def configure_axis(
    panel: Axes, axis_name: Literal["x", "y"], samples: Sequence[np.ndarray], allow_log: bool = True
) -> None:
    """Set an axis's scale and ticks: logarithmic if `samples` span decades, with a linear range for zeros."""
    values = mask_extreme_values(np.concatenate([np.ravel(sample) for sample in samples]))
    values = values[np.isfinite(values)]
    positive_values = values[values > 1 / _MAX_MAGNITUDE]
    axis = {"x": panel.xaxis, "y": panel.yaxis}[axis_name]
    axis.grid(True, color=GRID_COLOR, linewidth=0.6)
    if not len(values):
        panel.text(0.5, 0.5, "no finite values", ha="center", fontsize=FONT_SIZE, transform=panel.transAxes)
    is_logarithmic = (
        allow_log
        and len(positive_values) > 0
        and values.min() >= 0
        and positive_values.max() >= _MIN_LOG_RATIO * positive_values.min()
    )
    if not is_logarithmic:
        axis.set_major_locator(MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 5, 10]))
        return

    min_exponent = int(np.floor(np.log10(positive_values.min())))
    max_exponent = int(np.ceil(np.log10(positive_values.max())))
    exponent_step = math.ceil((max_exponent - min_exponent) / _MAX_TICK_INTERVALS)
    exponents = range(min_exponent, max_exponent + 1)
    ticks = [10.0**exponent for exponent in exponents if exponent % exponent_step == 0]
    set_scale = {"x": panel.set_xscale, "y": panel.set_yscale}[axis_name]
    if len(positive_values) < len(values):
        linear_threshold = 10.0 ** max(min_exponent, max_exponent - _MAX_DECADES)
        set_scale("symlog", linthresh=linear_threshold, linscale=exponent_step)
        axis.set_major_locator(FixedLocator([0, *(tick for tick in ticks if tick >= linear_threshold)]))
    else:
        set_scale("log")
        if max_exponent - min_exponent > 3:
            axis.set_major_locator(FixedLocator(ticks))
        else:  # a tick per decade would be too few
            axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(_format_log_tick))


def _format_log_tick(value: float, _position: int) -> str:
    """Write exponents with Unicode superscripts, which render far faster than Matplotlib's mathtext."""
    if value == 0 or 0.01 <= value < 1e4:
        return f"{value:g}"
    mantissa, exponent = f"{value:.0e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    if mantissa == "1":
        return power
    return f"{mantissa}·{power}"
