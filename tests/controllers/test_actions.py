"""The controllers that need no training."""

import math

import pytest

import torchswarm as ts

BOUNDS = [(-5.12, 5.12)] * 6
rastrigin = ts.functions.rastrigin.shifted(6, seed=1).rotated(6, seed=1)


def test_random_choice_is_uniform_and_constant_within_each_interval():
    result = ts.minimize(
        rastrigin, BOUNDS, topology="random", runs=40, particles=3, iterations=1001, history=True
    )
    intervals = result.history.topology[:, 1:].view(40, 100, 10)
    assert (intervals == intervals[..., :1]).all()
    frequencies = intervals.flatten().bincount() / intervals.numel()
    assert frequencies.tolist() == pytest.approx([1 / 3] * 3, abs=0.025)
    assert not intervals[:, :36].equal(intervals[:, 64:])


def test_timetable_applies_actions_in_order():
    timetable = ts.Timetable([ts.Action("local"), ts.Action("global")], every=2)
    history = ts.minimize(rastrigin, BOUNDS, topology=timetable, iterations=9, history=True).history
    names = [history.topology_names[index] for index in history.topology[[1, 6, 7, 8]]]
    assert names == ["local", "local", "global", "global"]


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([], "at least one action"),
        ([ts.Action("local", ts.Coefficients(inertia=math.nan))], "must be finite"),
        ([ts.Action("local", ts.Coefficients()), "global"], "all or none"),
    ],
)
def test_invalid_actions_are_rejected(actions, message):
    with pytest.raises(ValueError, match=message):
        ts.Timetable(actions)
