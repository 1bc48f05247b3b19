"""Draws the manual's charts from the manual's tables, so that each measurement is recorded only once."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchswarm.analysis.figures.style import assign_colors

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

_METHOD_COLORS = assign_colors(["torchswarm", "torchswarm_half"])
TORCHSWARM_COLOR = _METHOD_COLORS["torchswarm"]
_HALF_BUDGET_COLOR = _METHOD_COLORS["torchswarm_half"]
PEER_COLOR = "#56606b"
RANGE_COLOR = "#d8dde3"
FONT_SIZE = 9
DPI = 130


def read_markdown_table(page_name: str, heading: str) -> pd.DataFrame:
    """Return the first table after the level-2 `heading` of a docs page, as strings without asterisks."""
    page = (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")
    _, _, section = page.partition(f"\n## {heading}\n")
    tables = re.findall(r"(?:^\|.*\n)+", section.replace("*", ""), re.MULTILINE)
    header, _separator, *rows = (_split_cells(line) for line in tables[0].splitlines())
    return pd.DataFrame(rows, columns=header)


def _split_cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _create_figure(row_labels: pd.Series, title: str) -> tuple[Figure, Axes]:
    """Return an empty chart with `row_labels` on the y-axis, from top to bottom."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.set_yticks(range(len(row_labels)), row_labels, fontsize=FONT_SIZE)
    axes.set_ylim(len(row_labels) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    return figure, axes


def draw_league_chart() -> Figure:
    """Plot the fraction of targets reached by torchswarm, at full and half budget, and by the best peer."""
    table = read_markdown_table("benchmarks/league.md", "Results")
    labels = table["Suite"] + ", " + table["Dimensions"] + "-D, " + table["Evaluations"] + " evaluations"
    full_budget = pd.to_numeric(table["torchswarm"])
    half_budget = pd.to_numeric(table["Half budget"])
    best_peer = pd.to_numeric(table["Best peer"])

    figure, axes = _create_figure(labels, "Solution quality against the best of eight optimizers")
    range_start = np.minimum.reduce([half_budget, full_budget, best_peer])
    range_end = np.maximum(full_budget, best_peer)
    axes.hlines(table.index, range_start, range_end, color=RANGE_COLOR, zorder=0)
    axes.scatter(full_budget, table.index, s=55, c=TORCHSWARM_COLOR, label="torchswarm")
    axes.scatter(
        half_budget, table.index, s=30, c="white", edgecolors=_HALF_BUDGET_COLOR, label="half the budget"
    )
    axes.scatter(best_peer, table.index, s=110, c=PEER_COLOR, marker="|", label="best peer")
    axes.set(xlim=(0, 1.02), xlabel="fraction of COCO's targets reached")
    axes.legend(loc="lower right", fontsize=FONT_SIZE)
    return figure


def draw_speed_chart() -> Figure:
    """Plot torchswarm's speed-up over the fastest peer, as bars that start at 1 on a log scale."""
    table = read_markdown_table("benchmarks/speed.md", "Summary")
    speedups = table["Speed-up"].str.rstrip("×").astype(float)

    figure, axes = _create_figure(table["Work"], "Speed relative to the fastest tuned peer")
    colors = np.where(speedups > 1, TORCHSWARM_COLOR, PEER_COLOR)
    bars = axes.barh(table.index, speedups - 1, left=1, color=colors)
    axes.bar_label(bars, table["Speed-up"], padding=3, fontsize=FONT_SIZE)
    axes.axvline(1, color=PEER_COLOR, linewidth=1)
    axes.set(xscale="log", xlim=(speedups.min() / 2.5, speedups.max() * 2), xlabel="times as fast")
    axes.xaxis.set_major_formatter("{x:g}×")
    return figure


def main() -> None:
    draw_league_chart().savefig(DOCS_DIRECTORY / "images/league.png", dpi=DPI)
    draw_speed_chart().savefig(DOCS_DIRECTORY / "images/speed.png", dpi=DPI)


if __name__ == "__main__":
    main()
