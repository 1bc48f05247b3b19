"""Tests of `plot_convergence` and `animate`."""

import pytest
from PIL import Image

import torchswarm as ts
from torchswarm.objectives.functions import rastrigin

BOUNDS_2D = [(-5, 5)] * 2
BOUNDS_4D = [(-5, 5)] * 4


@pytest.fixture
def result():
    return ts.minimize(rastrigin, BOUNDS_2D, iterations=12, runs=3, record_positions=True)


def test_convergence_plot_shows_the_median_run(result, tmp_path):
    figure = ts.plot_convergence(result, tmp_path / "curve.png")
    line = figure.axes[0].lines[0]
    assert line.get_ydata().tolist() == result.history.best.median(0).values.tolist()


def test_convergence_plot_requires_a_history():
    with pytest.raises(ValueError, match="history=True"):
        ts.plot_convergence(ts.minimize(rastrigin, BOUNDS_4D, iterations=2))


def test_animation_has_one_frame_per_iteration(result, tmp_path):
    ts.animate(result, rastrigin, tmp_path / "swarm.gif")
    with Image.open(tmp_path / "swarm.gif") as animation:
        assert animation.n_frames == 12


def test_animation_requires_two_dimensions(tmp_path):
    result = ts.minimize(rastrigin, BOUNDS_4D, iterations=2, record_positions=True)
    with pytest.raises(ValueError, match="2 dimensions, not 4"):
        ts.animate(result, rastrigin, tmp_path / "swarm.gif")
