import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from torchswarm.analysis.animation import save_swing_up
from torchswarm.analysis.figures import curves, episodes, outcomes, topology
from torchswarm.analysis.figures.curves import TrialCurves
from torchswarm.analysis.figures.style import METHOD_COLORS, assign_colors


def draw_box_plot(values, name="pso"):
    figure = outcomes.plot_boxes({name: {name: np.array(values)}}, assign_colors([name]), {name: "best"})
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes[0]


def test_built_in_methods_have_fixed_colors_and_others_get_unused_colors():
    colors = assign_colors(["mine", "pso", "global", "yours"])
    assert (colors["pso"], colors["global"]) == (METHOD_COLORS["pso"], METHOD_COLORS["global"])
    assert len(set(colors.values())) == 4


@pytest.mark.parametrize(
    ("values", "scale"),
    [([80, 120], "linear"), ([1e-6, 1e78], "log"), ([0, 1e-9, 1], "symlog"), ([-5, 1, 1e4], "linear")],
)
def test_axes_are_logarithmic_where_values_span_decades(values, scale):
    panel = draw_box_plot(values)
    assert panel.get_xscale() == scale
    assert panel.get_xlim()[0] <= min(values) < max(values) <= panel.get_xlim()[1]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=4), st.text("a$\\^_{", min_size=1, max_size=8))
@example([0, 5e-324, 1e-240, 1e240], r"$\oops$")
@example([1e-240, 1e240], r"\$a\$")
def test_any_values_and_names_can_be_drawn(values, name):
    assert draw_box_plot(values, name).get_title().replace(r"\$", "$") == name


def test_learning_curves_show_best_median_and_worst_trial_and_max_value():
    values = np.array([[0.1, 0.5], [0.4, 0.4], [0.0, 0.8]])
    figure = curves.plot_learning_curves(
        {"b": (TrialCurves(np.array([10, 20]), values, True), "black")}, 1, 0.8345
    )
    line_values = [list(line.get_ydata()) for line in figure.axes[0].lines]
    assert line_values == [[0.0, 0.8], [0.1, 0.5], [0.4, 0.4], [0.8345, 0.8345]]


def test_topology_usage_is_a_percentage_of_trials():
    topology_indices = np.array([[0, 0], [0, 1], [0, 1], [0, 1]])
    history = topology.TopologyHistory(
        "ppo", topology_indices, ("global", "local"), TrialCurves(np.arange(2), np.ones((4, 2)))
    )
    usage_panel = topology.plot_topology_usage({"sphere": history}, assign_colors(["ppo"])).axes[1]
    area = usage_panel.collections[0].get_paths()[0]
    assert area.contains_points([(0.5, 99), (1.5, 24), (1.5, 26)]).tolist() == [True, True, False]


def test_heat_maps_show_fraction_of_iterations_per_window():
    leaders = np.array([[0, 0, 0]] * 3 + [[2, 2, 2]] * 7)
    panels = topology.plot_interaction_networks({"sphere": leaders}).axes
    assert panels[3].get_title() == "iterations 3–9"
    assert panels[0].images[0].get_array().tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert panels[3].images[0].get_array().tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]


def test_pendulum_error_is_the_wrapped_angle():
    episode = {"state0": np.array([np.pi, 2 * np.pi + 0.1, -0.2]), "action0": np.zeros(3)}
    assert episodes.get_pendulum_signals(episode)["error |θ| (rad)"]["error"] == pytest.approx(
        [np.pi, 0.1, 0.2]
    )


def test_gif_draws_angle_pi_downward_and_angle_zero_upward(tmp_path):
    save_swing_up({"after": {"state0": np.array([np.pi, 0]), "action0": np.zeros(2)}}, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (2, 50)
        for frame, expected in enumerate(([False, True], [True, False])):
            gif.seek(frame)
            assert [gif.convert("L").getpixel((110, y)) < 128 for y in (50, 210)] == expected
