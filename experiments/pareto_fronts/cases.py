"""The standard test problems, as pymoo implements them, and the indicator that scores a front."""

from __future__ import annotations

from typing import Any, NamedTuple

import moocore
import numpy as np
from pymoo.problems import get_problem

OBJECTIVE_COUNTS = (2, 3, 5)
REFERENCE = 1.1  # the reference point, where the true front spans 0 to 1 in each objective

# The numbers of distance variables that the suites' authors suggest.
_DTLZ_DISTANCE_VARIABLES = {1: 5, 7: 20}
_DTLZ_DEFAULT_DISTANCE_VARIABLES = 10
_WFG_DISTANCE_VARIABLES = 20

# The ideal and nadir points of the fronts with two objectives.
_ZDT_RANGES = {
    1: ((0, 0), (1, 1)),
    2: ((0, 0), (1, 1)),
    3: ((0, -0.7734), (0.8518, 1)),
    4: ((0, 0), (1, 1)),
    6: ((0.2808, 0), (1, 0.9212)),
}
_WELDED_BEAM_RANGE = ((2.381, 0.000439), (36.42, 0.01576))
# On DTLZ7's front: the largest x, and the value of x (1 + sin 3πx) there.
_DTLZ7_MAX_POSITION = 0.8594
_DTLZ7_MAX_TERM = 1.693


class Case(NamedTuple):
    """A pymoo problem, with the ideal and the nadir point of its true front."""

    name: str
    problem: Any
    ideal: np.ndarray
    nadir: np.ndarray

    def score_front(self, values: np.ndarray) -> float:
        return score_front((values - self.ideal) / (self.nadir - self.ideal))


def score_front(values: np.ndarray) -> float:
    """Returns the hypervolume of normalized `values` [points, K], as a fraction of the reference box.

    If no point is inside that box, the score is minus the Chebyshev distance from the box to the nearest
    point, so that two such fronts don't tie at 0.
    """
    if not len(values):
        return -np.inf
    distance = values.max(1).min() / REFERENCE - 1
    return float(-distance if distance >= 0 else moocore.hypervolume(values / REFERENCE, ref=1))


def build_cases() -> list[Case]:
    cases = [_build_case(f"zdt{number}", *limits) for number, limits in _ZDT_RANGES.items()]
    cases.append(_build_case("welded_beam", *_WELDED_BEAM_RANGE))
    for count in OBJECTIVE_COUNTS:
        for number in range(1, 8):
            dim = count - 1 + _DTLZ_DISTANCE_VARIABLES.get(number, _DTLZ_DEFAULT_DISTANCE_VARIABLES)
            limits = _get_dtlz_range(number, count)
            cases.append(_build_case(f"dtlz{number}", *limits, n_var=dim, n_obj=count))
        dim = max(4, 2 * (count - 1)) + _WFG_DISTANCE_VARIABLES
        nadir = 2 * np.arange(1, count + 1)
        for number in range(1, 10):
            cases.append(_build_case(f"wfg{number}", np.zeros(count), nadir, n_var=dim, n_obj=count))
    return cases


def _build_case(name: str, ideal: Any, nadir: Any, **sizes: int) -> Case:
    return Case(name, get_problem(name, **sizes), np.asarray(ideal, float), np.asarray(nadir, float))


def _get_dtlz_range(number: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    ideal = np.zeros(count)
    nadir = np.ones(count)
    if number == 1:
        nadir /= 2
    elif number in (5, 6):
        nadir = np.sqrt(0.5) ** np.minimum(np.arange(count)[::-1], count - 2)
    elif number == 7:
        nadir[:-1] = _DTLZ7_MAX_POSITION
        nadir[-1] = 2 * count
        ideal[-1] = 2 * count - (count - 1) * _DTLZ7_MAX_TERM
    return ideal, nadir
