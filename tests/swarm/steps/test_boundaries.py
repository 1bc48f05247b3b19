"""The boundary rules, and in particular the default rule, "probe"."""

import pytest
import torch

import torchswarm as ts
from tests.engines import CPU_BACKENDS
from torchswarm.controllers.registry import TOPOLOGY_NAMES
from torchswarm.swarm.steps import boundaries


def compute_distance_to_3(x):
    """Returns the squared distance to the point (3, ..., 3)."""
    return ((x - 3) ** 2).sum(-1)


@pytest.mark.parametrize(
    ("rule_name", "position", "expected_position", "expected_velocity"),
    [
        ("clip", 12.0, 10, 3),
        ("bounce", -2.0, 0, -3),
        ("reflect", 12.0, 8, -3),
        ("reflect", -13.0, 7, 3),
        ("wrap", -13.0, 7, 3),
        ("resample", 12.0, 2.5, 0),
        ("wrap", 10.0, 10, 3),
    ],
)
def test_rule_gives_the_expected_motion(rule_name, position, expected_position, expected_velocity):
    def to_tensor(value):
        return torch.tensor(value, dtype=torch.float64)

    new_position, new_velocity = boundaries.apply_boundary_rule(
        rule_name,
        position=to_tensor(position),
        velocity=to_tensor(3),
        low=to_tensor(0),
        high=to_tensor(10),
        draw_uniforms=lambda: to_tensor(0.25),
    )
    assert float(new_position) == pytest.approx(expected_position)
    assert float(new_velocity) == pytest.approx(expected_velocity)


@pytest.mark.parametrize("topology", TOPOLOGY_NAMES)
@pytest.mark.parametrize(
    ("interval", "dim", "dtype"),
    [((0, 1e12), 3, "float64"), ((-1e15, 10), 5, "float64"), ((0, 1e12), 10, "float32")],
)
def test_optimum_just_inside_a_wide_box_is_found(topology, interval, dim, dtype):
    result = ts.minimize(compute_distance_to_3, [interval] * dim, runs=6, topology=topology, dtype=dtype)
    assert result.fun.max() < 1e-6


@pytest.mark.parametrize("topology", ["learned", "global"])
def test_optimum_just_inside_the_box_is_found_in_many_dimensions(topology):
    result = ts.minimize(compute_distance_to_3, [(0, 1e12)] * 30, runs=3, topology=topology)
    assert result.fun.max() < 1e-3


@pytest.mark.parametrize("topology", ["learned", "global"])
def test_optimum_just_inside_a_narrow_box_is_found(topology):
    result = ts.minimize(
        lambda x: compute_distance_to_3(x * 1e21), [(0, 1e-9)] * 3, runs=6, topology=topology
    )
    assert result.fun.max() < 1e-9


@pytest.mark.parametrize("interval", [(0, 1e12), (-1e15, 50)])
def test_default_controller_keeps_refining_in_a_wide_box(interval):
    objective = ts.fuse(lambda x: (x - 3).abs().sum(-1))
    assert ts.minimize(objective, [interval] * 30, runs=16).fun.max() < 1e-2


@pytest.mark.parametrize("topology", TOPOLOGY_NAMES)
@pytest.mark.parametrize("high", [10, 1e12])
def test_optimum_on_the_boundary_is_reached_exactly(topology, high):
    options = {"runs": 6, "topology": topology}
    corner_result = ts.minimize(lambda x: x.sum(-1), [(0, high)] * 10, **options)
    assert (corner_result.x == 0).all()

    bounds = [(-high, 2), (0, high), (0, high)]
    face_result = ts.minimize(lambda x: compute_distance_to_3(x[:, 1:]) - x[:, 0], bounds, **options)
    assert (face_result.x[:, 0] == 2).all()
    assert (face_result.x[:, 1:] - 3).abs().max() < 1e-6


@pytest.mark.parametrize("topology", ["learned", "global"])
def test_probe_equals_bounce_for_an_interior_optimum(topology):
    options = {"bounds": [(-9, 9)] * 3, "runs": 6, "iterations": 60, "topology": topology}
    probe_result = ts.minimize(compute_distance_to_3, walls="probe", **options)
    bounce_result = ts.minimize(compute_distance_to_3, walls="bounce", **options)
    is_equal = (probe_result.x == bounce_result.x).all(1)
    assert is_equal.sum() >= 5  # an early personal best may lie on the boundary


@pytest.mark.parametrize("topology", ["global", ts.Timetable([("local", (0.6, 1.5, 1, 0.5, 1, 1, 1))])])
def test_backends_probe_the_same_positions(topology):
    bounds = [(0, 1e12), (-1e12, 9)]
    options = {"particles": 7, "iterations": 25, "runs": 3, "record_positions": True}
    positions = {}
    for backend in CPU_BACKENDS:
        with ts.use_backend(backend):
            result = ts.minimize(compute_distance_to_3, bounds, topology=topology, **options)
        positions[backend] = result.history.positions
    torch.testing.assert_close(positions["llvm"], positions["eager"], rtol=1e-6, atol=1e-2)
    first_coordinates = positions["llvm"][..., 0]
    is_probe = (first_coordinates > 0) & (first_coordinates < 1e3)
    assert is_probe.any()
