"""Checks each result of the pendulum paper (Okada 2023) against a run's trials.

Claims are tested at 95%, where there are enough trials. A swing-up is a fitness of 0.8. Medians are compared
with the paper's by a beta-binomial precedence test. The paper attributes its tests between hidden sizes to
setting (a), but describes (b), so the report gives both.
"""

import math
from typing import NamedTuple

import numpy as np

from torchswarm.analysis import statistics
from torchswarm.studies.records import Trials
from torchswarm.studies.report import pendulum
from torchswarm.studies.report.comparison import get_budget, get_min_pair_count
from torchswarm.studies.report.formatting import format_distinctly, join_words

_PAPER_EVALUATIONS = 5000  # 10 particles × 500 iterations in (a), and 50 × 100 in (b)
_SWING_UP_FITNESS = 0.8  # just below 0.807, the lowest fitness that the paper counts as a success
_SMALLEST_SIZE = "8"
_LARGER_SIZES = ("16", "32")

TrialsBySetting = dict[tuple[str, str], Trials]  # by method and hidden size


class ClaimCheck(NamedTuple):
    claim: str
    holds: bool | None = None  # None if the run lacks the settings or the trials to test the claim
    evidence: str = ""


def describe_reproduction(all_trials: list[Trials]) -> list[str]:
    """Return the overall verdict on the paper's results, followed by the claims behind it."""
    settings = {
        (trials.method, str(trials.hidden)): trials
        for trials in pendulum.sort_by_method(all_trials)
        if pendulum.get_published_statistics(trials)
    }
    checks = [
        _check_medians(settings),
        _check_swarm_size(settings),
        _check_swing_up(settings),
        _check_hidden_sizes(settings),
        _check_best_mean(settings),
        _check_robustness(settings),
    ]
    outcomes = [check.holds for check in checks if check.holds is not None]
    if not outcomes:
        return ["This run does not test the paper's results: it has too few of its settings or trials."]
    if not any(outcomes):
        verdict = "were not reproduced"
    elif sum(outcomes) == len(checks):
        verdict = "were reproduced"
    else:
        verdict = "were reproduced in part"
    sentences = [f"The paper's results {verdict}: this run confirms {sum(outcomes)} of {len(checks)} claims."]
    if other_budgets := set(map(get_budget, settings.values())) - {_PAPER_EVALUATIONS}:
        budgets = join_words([f"{budget:,}" for budget in sorted(other_budgets)])
        sentences.append(f"Its trials had {budgets} evaluations, and the paper's {_PAPER_EVALUATIONS:,}.")
    for heading, outcome in (("Reproduced", True), ("Not reproduced", False), ("Not tested", None)):
        if claims := [_format_check(check) for check in checks if check.holds is outcome]:
            sentences.append(f"{heading}: {'; '.join(claims)}.")
    return sentences


def _format_check(check: ClaimCheck) -> str:
    if check.holds is None:
        return check.claim
    return f"{check.claim} ({check.evidence})"


def _format_setting(method: str, hidden: str) -> str:
    return f"{method} with {hidden} units"


def _check_medians(settings: TrialsBySetting) -> ClaimCheck:
    claim = "the medians of Table 2, within sampling error"
    p_values = {}
    for setting, trials in settings.items():
        if (p_value := pendulum.compare_with_published_median(trials)) is not None:
            p_values[_format_setting(*setting)] = p_value
    if not p_values:
        return ClaimCheck(claim)
    if different := [name for name, p_value in p_values.items() if p_value < pendulum.ALPHA]:
        return ClaimCheck(claim, False, f"they differ for {join_words(different)}")
    return ClaimCheck(claim, True, f"in {len(p_values)} of its {len(pendulum.TABLE_2)} settings")


def _check_swarm_size(settings: TrialsBySetting) -> ClaimCheck:
    claim = "the larger swarm, b, beats the longer search, a"
    samples = pendulum.pair_configurations(list(settings.values()))
    if not samples:
        return ClaimCheck(claim)
    outcomes_b, outcomes_a = max(samples.values(), key=lambda pair: len(pair[0]))  # of all hidden sizes
    if len(outcomes_b) < get_min_pair_count(pendulum.ALPHA):
        return ClaimCheck(claim)
    test = statistics.run_signed_rank_test(outcomes_b, outcomes_a, maximize=True)
    outcome = test.get_outcome(pendulum.ALPHA)
    evidence = f"b {outcome}, with p = {test.p_value:.2g} over {len(outcomes_b)} pairs"
    return ClaimCheck(claim, outcome == statistics.WINS, evidence)


def _check_swing_up(settings: TrialsBySetting) -> ClaimCheck:
    claim = f"{_SMALLEST_SIZE} hidden units can swing the pendulum up"
    outcomes = [trials.outcome for (_, hidden), trials in settings.items() if hidden == _SMALLEST_SIZE]
    if not outcomes:
        return ClaimCheck(claim)
    best = statistics.summarize_values(np.concatenate(outcomes), maximize=True)["best"]
    best_text, threshold_text = format_distinctly([best, _SWING_UP_FITNESS])
    evidence = f"the best fitness is {best_text}, and {threshold_text} is a success"
    return ClaimCheck(claim, best >= _SWING_UP_FITNESS, evidence)


def _check_hidden_sizes(settings: TrialsBySetting) -> ClaimCheck:
    claim = f"{join_words(_LARGER_SIZES)} units do not differ significantly from {_SMALLEST_SIZE}"
    p_values = {}
    for (method, hidden), larger in settings.items():
        smallest = settings.get((method, _SMALLEST_SIZE))
        if smallest is None or smallest is larger:
            continue
        min_p_value = 2 / math.comb(len(smallest.best) + len(larger.best), len(larger.best))
        if min_p_value < pendulum.ALPHA:
            test = statistics.run_rank_sum_test(smallest.outcome, larger.outcome, maximize=True)
            p_values[_format_setting(method, hidden)] = test.p_value
    if not p_values:
        return ClaimCheck(claim)
    if different := [name for name, p_value in p_values.items() if p_value < pendulum.ALPHA]:
        return ClaimCheck(claim, False, f"there is a difference for {join_words(different)}")
    return ClaimCheck(claim, True, f"the smallest p is {min(p_values.values()):.2g}")


def _check_best_mean(settings: TrialsBySetting) -> ClaimCheck:
    claim = f"in b, {_SMALLEST_SIZE} units have the best mean"
    sizes = (_SMALLEST_SIZE, *_LARGER_SIZES)
    if any(("b", hidden) not in settings for hidden in sizes):
        return ClaimCheck(claim)
    means = [statistics.summarize_values(settings["b", hidden].outcome)["mean"] for hidden in sizes]
    texts = [text or "NaN" for text in format_distinctly(means)]
    evidence = f"{join_words(texts)} for {join_words(sizes)} units"
    return ClaimCheck(claim, all(means[0] >= mean for mean in means), evidence)


def _check_robustness(settings: TrialsBySetting) -> ClaimCheck:
    claim = f"every trial of {_format_setting('b', _SMALLEST_SIZE)} succeeds"
    trials = settings.get(("b", _SMALLEST_SIZE))
    if trials is None:
        return ClaimCheck(claim)
    trial_count = len(trials.outcome)
    success_count = int((trials.outcome >= _SWING_UP_FITNESS).sum())
    if success_count == trial_count < pendulum.PAPER_TRIAL_COUNT:
        return ClaimCheck(claim)
    evidence = f"{success_count} of {trial_count} reach {_SWING_UP_FITNESS}"
    return ClaimCheck(claim, success_count == trial_count, evidence)
