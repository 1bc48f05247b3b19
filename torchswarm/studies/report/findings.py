"""A report's opening sentences: which method won, by how much, and whether the difference is significant."""

from collections import Counter

from torchswarm.analysis import statistics
from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report import agents, fronts, league, pendulum
from torchswarm.studies.report.comparison import (
    ALPHA,
    compare_trials,
    compute_median_costs,
    get_budget,
    get_methods,
    get_min_pair_count,
    has_geometric_mean,
)
from torchswarm.studies.report.content import (
    CONTROLLER_METHODS,
    MAX_DETAILED_TASKS,
    TrialsByTask,
    group_by_task,
    select_reference_method,
)
from torchswarm.studies.report.formatting import format_distinctly, join_words, round_for_comparison
from torchswarm.studies.report.reproduction import describe_reproduction

PAPER_CITATIONS = {
    "scenario": "This follows “Applying reinforcement learning for multiple functions in swarm intelligence” "
    "(BRACIS 2023), in which a PPO agent picks a swarm's topology as it runs.",
    "pendulum": "This follows H. Okada, “An evaluative analysis of particle swarm optimization for "
    "reinforcement learning in pendulum task” (2023).",
}
_MAX_UNCOMPARED_TASKS = 3  # with one method per task, the results table gives the remaining tasks
_BUDGET_TOLERANCE = 1.02  # budgets are rounded to whole iterations, so a 2% difference counts as equal


def describe_findings(results: Results) -> list[str]:
    """Return the opening of the HTML report and of the console summary, one statement per item."""
    if results.study == "league":
        sentences = [_describe_league(results.trials)]
    else:
        tasks = group_by_task(results.trials)
        sentences = [*_describe_study(results, tasks), *_describe_unequal_budgets(tasks)]
    if fronts.has_fronts(results.trials):
        sentences.append(fronts.HYPERVOLUME_NOTE)
    if pooled_runs := results.info.get("pooled runs"):
        counts = " or ".join(map(str, sorted(set(pooled_runs.values()))))
        sentences.append(f"Each result pools the trials of {counts} seeds.")
    return sentences + agents.describe_agents(results.trainings)


def _describe_study(results: Results, tasks: TrialsByTask) -> list[str]:
    if not tasks:
        return []
    if results.study == "pendulum":
        sentences = describe_reproduction(results.trials)
        if not all(map(pendulum.get_published_statistics, results.trials)):
            sentences += _describe_comparison(tasks, pendulum.ALPHA)
        return sentences
    methods = get_methods(tasks)
    reference = select_reference_method(methods)
    if results.study == "scenario" and reference in CONTROLLER_METHODS and len(methods) > 1:
        sentences = _describe_baselines(tasks, reference)
        if len(tasks) > 1:
            sentences.append(_describe_mean_ranks(tasks))
        return sentences
    return _describe_comparison(tasks, ALPHA)


def _describe_league(trials: list[Trials]) -> str:
    cells = league.group_into_cells(trials)
    win_counts: Counter[str] = Counter()
    for cell in cells:
        fractions = cell.compute_final_fractions().mean().map(round_for_comparison)
        leaders = fractions.index[fractions == fractions.max()]
        if len(leaders) == 1:
            win_counts[leaders[0]] += 1
    if not win_counts:
        return "No method reaches more targets than all others in any cell."
    max_count = max(win_counts.values())
    winners = [method for method, count in win_counts.items() if count == max_count]
    verb = "reaches" if len(winners) == 1 else "each reach"
    return f"{join_words(winners)} {verb} the most targets in {max_count} of {len(cells)} cells."


def _describe_baselines(tasks: TrialsByTask, controller: str) -> list[str]:
    """Return a sentence per baseline, with the tasks on which `controller` wins, loses and ties."""
    sentences = []
    for baseline in get_methods(tasks):
        pairs = _get_pairs(tasks, controller, baseline)
        if baseline == controller or not pairs:
            continue
        if warning := _describe_insufficient_trials(pairs, controller, baseline, ALPHA):
            test_summary = warning
        else:
            test_summary = (
                f"At {_format_confidence(ALPHA)}, {controller} {_describe_outcomes_by_task(pairs)}."
            )
        sentences.append(f"{controller} against {baseline}: {_compare_medians(pairs)}. {test_summary}")
    return sentences


def _describe_outcomes_by_task(pairs: dict[str, tuple[Trials, Trials]]) -> str:
    outcomes = {task: compare_trials(*pair).get_outcome(ALPHA) for task, pair in pairs.items()}
    clauses = []
    for outcome in (statistics.WINS, statistics.LOSES, statistics.TIES):
        if tasks := [task for task in outcomes if outcomes[task] == outcome]:
            task_list = join_words(tasks) if len(tasks) <= MAX_DETAILED_TASKS else f"{len(tasks)} tasks"
            clauses.append(f"{outcome} on {task_list}")
    return "; ".join(clauses)


def _compare_medians(pairs: dict[str, tuple[Trials, Trials]]) -> str:
    if len(pairs) == 1:
        ((task, pair),) = pairs.items()
        first_median, second_median = _format_medians(list(pair))
        return f"on {task}, a median of {first_median} against {second_median}"
    medians = compute_median_costs(
        {task: {"first": pair[0], "second": pair[1]} for task, pair in pairs.items()}
    )
    better_count = int((medians["first"] < medians["second"]).sum())
    return f"the better median on {better_count} of {len(pairs)} tasks"


def _describe_mean_ranks(tasks: TrialsByTask) -> str:
    ranks = compute_median_costs(tasks).rank(axis=1).mean().sort_values(kind="stable")
    entries = [f"{method} {rank}" for method, rank in zip(ranks.index, format_distinctly(ranks), strict=True)]
    return f"The mean ranks of the medians, which ignore significance, are {join_words(entries)}."


def _describe_comparison(tasks: TrialsByTask, alpha: float) -> list[str]:
    if all(len(methods) == 1 for methods in tasks.values()):
        task_names = list(tasks)[:_MAX_UNCOMPARED_TASKS]
        return [_describe_single_method(task, *tasks[task].values()) for task in task_names]
    ranks = compute_median_costs(tasks).rank(axis=1).mean().sort_values(kind="stable")
    winner, runner_up = ranks.index[:2]
    leaders = list(ranks.index[ranks == ranks.iloc[0]])
    if len(tasks) == 1:
        (methods,) = tasks.values()
        winner_median, runner_up_median = _format_medians([methods[winner], methods[runner_up]])
        if len(leaders) > 1:
            headline = f"{join_words(leaders)} tie, each with a median of {winner_median}."
        else:
            headline = (
                f"{winner} is best, with a median of {winner_median}, against {runner_up_median} for "
                f"{runner_up}."
            )
    elif len(leaders) > 1:
        headline = f"{join_words(leaders)} tie for the best mean rank of their medians."
    else:
        headline = _describe_overall_winner(tasks, winner, runner_up)
    sentences = [headline, _describe_significance(tasks, winner, runner_up, alpha)]
    reference = select_reference_method(get_methods(tasks))
    if reference not in (winner, runner_up):
        sentences.append(_describe_significance(tasks, reference, winner, alpha))
    return [sentence for sentence in sentences if sentence]


def _describe_overall_winner(tasks: TrialsByTask, winner: str, runner_up: str) -> str:
    medians = compute_median_costs(tasks)
    winner_rank, runner_up_rank = format_distinctly(medians.rank(axis=1).mean()[[winner, runner_up]])
    best_count = int((medians[winner] == medians.min(axis=1)).sum())
    sentence = (
        f"{winner} is best overall, with a mean rank of {winner_rank}, against {runner_up_rank} for "
        f"{runner_up}. It has the best median on {best_count} of {len(tasks)} tasks."
    )
    if has_geometric_mean(tasks):
        winner_mean, runner_up_mean = statistics.compute_geometric_mean(
            medians[[winner, runner_up]].to_numpy()
        )
        ratio, _ = format_distinctly([winner_mean / runner_up_mean, 1.0], min_digits=2)
        sentence += f" Its errors are {ratio} times those of {runner_up}, in geometric mean."
    return sentence


def _format_medians(all_trials: list[Trials]) -> list[str]:
    medians = [float(statistics.compute_median(trials.outcome, trials.maximize)) for trials in all_trials]
    return [text or "NaN" for text in format_distinctly(medians)]


def _format_confidence(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def _describe_single_method(task: str, trials: Trials) -> str:
    (value,) = _format_medians([trials])
    direction = "higher" if trials.maximize else "lower"
    if len(trials.best) > 1:
        value = f"a median of {value} over {len(trials.best)} trials"
    return f"On {task}, {trials.method} reached {value} ({direction} is better)."


def _get_pairs(tasks: TrialsByTask, first: str, second: str) -> dict[str, tuple[Trials, Trials]]:
    """Return the trials of the methods `first` and `second` on each task that both ran on."""
    return {
        task: (methods[first], methods[second])
        for task, methods in tasks.items()
        if first in methods and second in methods
    }


def _describe_insufficient_trials(
    pairs: dict[str, tuple[Trials, Trials]], first: str, second: str, alpha: float
) -> str:
    """Return "" unless `pairs` have too few trials for a signed-rank test to reach `alpha`."""
    trial_count, *other_counts = {len(trials.best) for pair in pairs.values() for trials in pair}
    if other_counts or trial_count >= get_min_pair_count(alpha):
        return ""
    noun = "trial" if trial_count == 1 else "trials"
    return (
        f"With {trial_count} {noun} each, the test can't tell {first} from {second}: "
        f"that takes {get_min_pair_count(alpha)} or more."
    )


def _describe_significance(tasks: TrialsByTask, first: str, second: str, alpha: float) -> str:
    """Return "" if the methods `first` and `second` have no task in common."""
    pairs = _get_pairs(tasks, first, second)
    if not pairs:
        return ""
    if warning := _describe_insufficient_trials(pairs, first, second, alpha):
        return warning
    tests = [compare_trials(*pair) for pair in pairs.values()]
    outcomes = Counter(test.get_outcome(alpha) for test in tests)
    confidence = _format_confidence(alpha)
    if outcomes[statistics.TIES] == len(tests):
        trial_count = min(len(trials.best) for pair in pairs.values() for trials in pair)
        return f"At {confidence}, {trial_count} trials can't tell {first} from {second}."
    if len(tests) == 1:
        verb = "beats" if outcomes[statistics.WINS] else "loses to"
        return f"{first} {verb} {second} at {confidence} (p = {tests[0].p_value:.2g})."
    return (
        f"At {confidence}, {first} beats {second} on {outcomes[statistics.WINS]} of the tasks, "
        f"ties on {outcomes[statistics.TIES]} and loses on {outcomes[statistics.LOSES]}."
    )


def _describe_unequal_budgets(tasks: TrialsByTask) -> list[str]:
    """Return a sentence on the first task whose methods had unequal budgets, if there is one."""
    for task, methods in tasks.items():
        budgets = {method: get_budget(trials) for method, trials in methods.items()}
        smallest = min(budgets, key=budgets.__getitem__)
        largest = max(budgets, key=budgets.__getitem__)
        if budgets[largest] > _BUDGET_TOLERANCE * budgets[smallest]:
            return [
                f"The budgets are unequal: on {task}, {largest} had {budgets[largest]:,} "
                f"{methods[largest].unit} and {smallest} {budgets[smallest]:,}."
            ]
    return []
