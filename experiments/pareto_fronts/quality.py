"""Compares torchswarm's fronts with those of pymoo's best algorithm, which gets twice the evaluations."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import NamedTuple

import moocore
import numpy as np

import torchswarm as ts
from experiments.pareto_fronts.cases import REFERENCE, Case
from experiments.pareto_fronts.peers import Outcome, Trial
from experiments.pareto_fronts.tables import format_header, format_row


class Comparison(NamedTuple):
    """The median scores of one case at one budget."""

    case: Case
    evaluations: int  # pymoo's
    score: float
    peer: str
    peer_score: float

    @property
    def is_reached(self) -> bool:
        return self.score >= self.peer_score


def compare_case(
    case: Case, evaluations: int, trial_count: int, outcomes: dict[Trial, Outcome]
) -> Comparison:
    """Each front is limited to the median number of points that the best peer returns."""
    by_algorithm = defaultdict(list)
    for trial, outcome in outcomes.items():
        if trial[:3] == (case.name, case.problem.n_obj, evaluations):
            by_algorithm[trial.algorithm].append(outcome)
    peer_scores = {
        name: statistics.median(outcome.score for outcome in trials) for name, trials in by_algorithm.items()
    }
    peer = max(peer_scores, key=peer_scores.__getitem__)
    point_limit = statistics.median_low(outcome.points for outcome in by_algorithm[peer])
    fronts = find_fronts(case, evaluations // 2, trial_count)
    score = statistics.median(case.score_front(select_points(front, point_limit)) for front in fronts)
    return Comparison(case, evaluations, score, peer, peer_scores[peer])


def find_fronts(case: Case, evaluations: int, trial_count: int) -> list[np.ndarray]:
    """Returns the feasible values that each trial finds with the default settings."""
    problem = case.problem
    swarm = ts.Swarm(
        np.stack([problem.xl, problem.xu], 1),
        objectives=problem.n_obj,
        max_evaluations=evaluations,
        runs=max(trial_count, 2),  # so that the points have an axis of runs
    )
    while not swarm.done:
        points = swarm.ask().numpy()
        values, constraints = problem.evaluate(points.reshape(-1, problem.n_var), return_values_of=["F", "G"])
        shape = (*points.shape[:2], -1)
        swarm.tell(values.reshape(shape), constraints.reshape(shape) if problem.has_constraints() else None)
    result = swarm.result
    fronts = [values.numpy() for values in result.fun[:trial_count]]
    return [
        front if violation == 0 else front[:0]
        for front, violation in zip(fronts, np.atleast_1d(result.violation), strict=False)
    ]


def select_points(values: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` rows, added greedily by their hypervolume within their own ranges."""
    if len(values) <= count:
        return values
    ranges = np.ptp(values, axis=0)
    normalized = (values - values.min(0)) / np.where(ranges > 0, ranges, 1)
    gains = (REFERENCE - normalized).prod(1)  # upper bounds, as a gain can only shrink
    selected: list[int] = []
    while len(selected) < count:
        index = int(gains.argmax())
        point = normalized[index]
        overlap = (
            moocore.hypervolume(np.maximum(normalized[selected], point), ref=REFERENCE) if selected else 0
        )
        gains[index] = (REFERENCE - point).prod() - overlap
        if gains[index] >= gains.max():
            selected.append(index)
            gains[index] = -np.inf
    return values[selected]


def format_tables(comparisons: list[Comparison]) -> str:
    """Returns Markdown: the cases reached by budget and number of objectives, and then every loss."""
    counts = sorted({comparison.case.problem.n_obj for comparison in comparisons})
    lines = [
        format_header(["pymoo's evaluations", "ours", *(f"{count} objectives" for count in counts), "all"])
    ]
    for budget in sorted({comparison.evaluations for comparison in comparisons}):
        rows = [comparison for comparison in comparisons if comparison.evaluations == budget]
        groups = [[row for row in rows if row.case.problem.n_obj == count] for count in counts]
        cells = [f"{sum(row.is_reached for row in group)} of {len(group)}" for group in (*groups, rows)]
        lines.append(format_row([f"{budget:,}", f"{budget // 2:,}", *cells]))
    lines += ["", format_header(["lost case", "objectives", "pymoo's evaluations", "ours", "theirs", "by"])]
    for case, budget, score, peer, peer_score in (row for row in comparisons if not row.is_reached):
        cells = [case.name, str(case.problem.n_obj), f"{budget:,}", f"{score:.4f}", f"{peer_score:.4f}", peer]
        lines.append(format_row(cells))
    return "\n".join(lines)
