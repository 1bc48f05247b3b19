"""The charts show the values of the manual's tables."""

import pytest

from experiments import charts


def test_league_chart_plots_table_values():
    table = charts.read_markdown_table("benchmarks/league.md", "Results")
    expected_fractions = table["torchswarm"].astype(float)
    torchswarm_markers = charts.draw_league_chart().axes[0].collections[1]
    assert torchswarm_markers.get_offsets()[:, 0].tolist() == expected_fractions.tolist()


def test_speed_chart_bars_end_at_table_values():
    cells = charts.read_markdown_table("benchmarks/speed.md", "Summary")["Speed-up"]
    expected_speedups = [float(cell.removesuffix("×")) for cell in cells]
    bars = charts.draw_speed_chart().axes[0].patches
    assert [bar.get_x() + bar.get_width() for bar in bars] == pytest.approx(expected_speedups)
