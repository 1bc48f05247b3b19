"""A policy's episodes before and after training."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from torchswarm.analysis.figures.curves import draw_line
from torchswarm.analysis.figures.style import (
    FONT_SIZE,
    assign_colors,
    configure_axis,
    create_panel_grid,
    format_label,
    set_labels,
)

# Arrays `[steps]` by name. An episode has "state0", "state1", ..., "action0", ... and "reward".
TimeSeries = Mapping[str, np.ndarray]


def get_pendulum_signals(episode: TimeSeries) -> dict[str, TimeSeries]:
    """Return the torque, and the error: the absolute angle from upright, in [0, π]."""
    error = np.abs((episode["state0"] + np.pi) % (2 * np.pi) - np.pi)
    return {"torque (N·m)": {"torque": episode["action0"]}, "error |θ| (rad)": {"error": error}}


def get_raw_signals(episode: TimeSeries, state_names: Sequence[str] = ()) -> dict[str, TimeSeries]:
    """Return every action and state variable, and the cumulative reward."""
    signals: dict[str, TimeSeries] = {
        prefix: {key: values for key, values in episode.items() if key.startswith(prefix)}
        for prefix in ("action", "state")
    }
    if state_names:
        signals["state"] = dict(zip(map(format_label, state_names), signals["state"].values(), strict=True))
    signals["return so far"] = {"return": np.cumsum(episode["reward"])}
    return {quantity: lines for quantity, lines in signals.items() if lines}


def plot_episodes(before: Mapping[str, TimeSeries], after: Mapping[str, TimeSeries], color: str) -> Figure:
    """Plot a row per quantity, with the signals `before` and `after` training on a shared y axis."""
    figure, panels = create_panel_grid(2 * len(after), 2, (4.0, 1.4), gap=(0.5, 0.35))
    for row, quantity in enumerate(after):
        left, right = panels[2 * row : 2 * row + 2]
        right.sharey(left)
        for panel, phase, lines in ((left, "before", before[quantity]), (right, "after", after[quantity])):
            colors = assign_colors(lines) if len(lines) > 1 else dict.fromkeys(lines, color)
            for name, values in lines.items():
                draw_line(panel, np.arange(len(values)), values, colors[name], name=name)
            configure_axis(panel, "y", list(lines.values()), allow_log=False)
            set_labels(
                panel,
                title=f"{phase} training" if row == 0 else "",
                x_label="step" if row == len(after) - 1 else "",
                y_label=quantity if panel is left else "",
            )
        if len(after[quantity]) > 1:
            right.legend(loc="upper right", ncols=3, fontsize=FONT_SIZE - 2)
    return figure
