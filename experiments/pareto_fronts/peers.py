"""Runs pymoo's algorithms, and keeps each trial's score in `peers.csv`, as the runs take hours."""

from __future__ import annotations

import csv
import heapq
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import moocore
import numpy as np
from pymoo.algorithms.moo.moead import ParallelMOEAD
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.algorithms.moo.sms import SMSEMOA, LeastHypervolumeContributionSurvival
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from pymoo.util.normalization import normalize
from pymoo.util.ref_dirs import get_reference_directions

from experiments.pareto_fronts.cases import Case

PEERS_PATH = Path(__file__).with_name("peers.csv")
ALGORITHMS = ("NSGA-II", "NSGA-III", "MOEA/D", "SMS-EMOA")
BUDGETS = (2_000, 20_000)

_POPULATION_SIZE = 100  # pymoo's default
_PARTITIONS = {2: 99, 3: 12, 5: 5}  # by objectives: they give 100, 91 and 126 reference directions
_MAX_FAST_OBJECTIVES = 3  # up to here, moocore computes all hypervolume contributions in O(n log n)


class Trial(NamedTuple):
    """The key of a row of `peers.csv`."""

    problem: str
    objectives: int
    evaluations: int
    algorithm: str
    seed: int


class Outcome(NamedTuple):
    score: float  # see `cases.score_front`
    points: int
    pymoo: str  # the version


class LazySurvival(LeastHypervolumeContributionSurvival):
    """SMS-EMOA's survival, without recomputing every contribution after each removal.

    pymoo's own takes about 9 minutes for one trial with five objectives. A contribution can only grow when
    another point is removed, so a stale value is a lower bound, and this removes the same points.
    """

    def _do(self, problem: Any, pop: Any, *args: Any, n_survive: int, **options: Any) -> Any:
        if len(pop) <= n_survive:
            return super()._do(problem, pop, *args, n_survive=n_survive, **options)
        values = pop.get("F")
        fronts = NonDominatedSorting().do(values, n_stop_if_ranked=n_survive)
        for rank, front in enumerate(fronts):
            pop[front].set("rank", rank)
        last = fronts[-1]
        normalized = normalize(values[last], options["ideal"], options["nadir"])
        is_kept = np.ones(len(last), bool)
        heap = [(-np.inf, index) for index in range(len(last))]
        while sum(map(len, fronts[:-1])) + len(heap) > n_survive:
            _, index = heapq.heappop(heap)
            is_kept[index] = False
            entry = (self._compute_contribution(normalized[index], normalized[is_kept]), index)
            if entry > heap[0]:
                is_kept[index] = True
                heapq.heappush(heap, entry)
        return pop[np.concatenate([*fronts[:-1], last[is_kept]])]

    def _compute_contribution(self, point: np.ndarray, others: np.ndarray) -> float:
        reference = 1 + self.eps
        overlaps = np.maximum(others, point)
        overlap = moocore.hypervolume(overlaps[moocore.is_nondominated(overlaps)], ref=reference)
        return float(np.maximum(reference - point, 0).prod() - overlap)


def build_algorithm(name: str, objective_count: int) -> Any:
    """Returns the algorithm with pymoo's default operators."""
    directions = get_reference_directions(
        "das-dennis", objective_count, n_partitions=_PARTITIONS[objective_count]
    )
    if name == "NSGA-II":
        return NSGA2(_POPULATION_SIZE)
    if name == "NSGA-III":
        return NSGA3(directions)
    if name == "MOEA/D":
        return ParallelMOEAD(directions)  # `MOEAD` evaluates one point at a time, and is six times slower
    if objective_count > _MAX_FAST_OBJECTIVES:
        return SMSEMOA(_POPULATION_SIZE, survival=LazySurvival())
    return SMSEMOA(_POPULATION_SIZE)


def read_outcomes(path: Path = PEERS_PATH) -> dict[Trial, Outcome]:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {
        Trial(problem, int(count), int(evaluations), algorithm, int(seed)): Outcome(
            float(score), int(points), pymoo
        )
        for problem, count, evaluations, algorithm, seed, score, points, pymoo in rows
    }


def run_missing_trials(
    cases: list[Case], algorithms: list[str], evaluations: int, trial_count: int, path: Path = PEERS_PATH
) -> None:
    """Appends the trials that `path` lacks. A run also gives the trials of the smaller budgets."""
    if not path.exists():
        path.write_text(",".join(Trial._fields + Outcome._fields) + "\n")
    stored = read_outcomes(path)
    for seed in range(trial_count):
        for case in cases:
            for name in algorithms:
                trial = Trial(case.name, case.problem.n_obj, evaluations, name, seed)
                if trial in stored or (name == "MOEA/D" and case.problem.has_constraints()):
                    continue
                outcomes = _run_trial(case, trial)
                with path.open("a", newline="") as file:
                    rows = [key + outcome for key, outcome in outcomes.items() if key not in stored]
                    csv.writer(file, lineterminator="\n").writerows(rows)


def _run_trial(case: Case, trial: Trial) -> dict[Trial, Outcome]:
    algorithm = build_algorithm(trial.algorithm, trial.objectives)
    algorithm.setup(case.problem, termination=("n_eval", trial.evaluations), seed=trial.seed)
    outcomes = {}
    for budget in BUDGETS[: BUDGETS.index(trial.evaluations) + 1]:
        while algorithm.evaluator.n_eval < budget:
            algorithm.next()
        values = algorithm.opt.get("F")[algorithm.opt.get("CV")[:, 0] <= 0]
        outcome = Outcome(round(case.score_front(values), 6), len(values), version("pymoo"))
        outcomes[trial._replace(evaluations=budget)] = outcome
    return outcomes
