"""Objectives, constraints and call recorders that the tests of the public interface share."""


def compute_shifted_sphere(x):
    """Accepts a tensor or an array [..., D]. The minimum is 0, where every coordinate is 1."""
    return ((x - 1) ** 2).sum(-1)


def require_first_coordinate_above_two(x):
    return 2 - x[..., 0]


def record_calls(function, describe=len):
    """Returns a wrapper of `function`, and a list to which each call appends `describe(points)`."""
    calls = []

    def call_and_record(points):
        calls.append(describe(points))
        return function(points)

    return call_and_record, calls
