"""Draws each method's return against the time of its search."""

import math

from matplotlib.figure import Figure

from experiments.benchmark.tables import TORCHSWARM
from experiments.charts import FONT_SIZE, PEER_COLOR, RANGE_COLOR, TORCHSWARM_COLOR
from experiments.policy_search.cases import SearchCase
from experiments.policy_search.learning import Curves
from experiments.policy_search.throughput import PEER, format_label

_MAX_COLUMN_COUNT = 4
_PANEL_INCHES = 2.4
_STYLES = {TORCHSWARM: (TORCHSWARM_COLOR, "torchswarm, defaults"), PEER: (PEER_COLOR, "JAX, tuned per case")}


def draw_return_chart(curves_by_case: dict[SearchCase, Curves]) -> Figure:
    """Draw a panel per case, with a point per budget: the median over seeds, in a band of their range."""
    column_count = min(len(curves_by_case), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(curves_by_case) / column_count)
    size = (_PANEL_INCHES * max(column_count, 2), _PANEL_INCHES * row_count + 0.8)
    figure = Figure(figsize=size, layout="constrained")
    for index, (case, curves) in enumerate(curves_by_case.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for method, (color, label) in _STYLES.items():
            results = curves[method]
            seconds = [result.seconds for result in results]
            medians = [result.median_score for result in results]
            minima = [min(result.scores) for result in results]
            maxima = [max(result.scores) for result in results]
            axes.fill_between(seconds, minima, maxima, color=color, alpha=0.15, linewidth=0)
            axes.plot(seconds, medians, color=color, marker="o", markersize=3, label=label)
        axes.axhline(case.target, color=RANGE_COLOR, zorder=0, label="target")
        axes.set_title(format_label(case.build_workload("cpu")), fontsize=FONT_SIZE + 1)
        axes.set_xscale("log")
        low, high = axes.get_xlim()  # whole decades, so that each panel has labelled ticks
        axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(labelsize=FONT_SIZE)
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_xlabel("seconds", fontsize=FONT_SIZE)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize=FONT_SIZE, frameon=False)
    figure.suptitle("Return on unseen episodes, by the search's time")
    return figure
