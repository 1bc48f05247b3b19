"""Selects and captions a run's figures. Importing this module loads Matplotlib.

The figures are `boxes` (final values), `curves` (median and quartiles), `topologies` (usage over time),
`networks` and `diversity` (with `record_leaders`), `episodes` (a policy before and after training),
`learning` and `training` (a controller's gain and PPO's diagnostics), `front_TASK` and `ranks`.
With more than 12 tasks,
ranks and one aggregate curve replace the panels per task.
"""

from collections.abc import Iterator

import numpy as np

from torchswarm.analysis import statistics
from torchswarm.analysis.figures import curves, ecdf, episodes, outcomes, topology
from torchswarm.analysis.figures.curves import TrialCurves
from torchswarm.analysis.figures.style import METHOD_COLORS, assign_colors
from torchswarm.studies.records import TRAINING_KEYS, BestPolicy, Results, Training, Trials
from torchswarm.studies.report.agents import get_error_reduction, get_validation_rows
from torchswarm.studies.report.comparison import (
    compute_median_costs,
    get_budget,
    get_methods,
    has_geometric_mean,
)
from torchswarm.studies.report.content import (
    CONTROLLER_METHODS,
    MAX_DETAILED_TASKS,
    ReportFigure,
    TrialsByTask,
    group_by_task,
    make_slugs,
    select_reference_method,
)
from torchswarm.studies.report.fronts import has_fronts, plot_median_fronts
from torchswarm.studies.report.league import LeagueCell, group_into_cells
from torchswarm.studies.report.pendulum import MAX_FITNESS, PENDULUM_TASKS, sort_by_method
from torchswarm.studies.report.pooling import resample_curve

ColorsByName = dict[str, str]


def build_plots(results: Results) -> Iterator[ReportFigure]:
    """Yield one figure at a time, so that each can be freed after it is saved."""
    tasks = group_by_task(results.trials)
    colors = assign_colors(get_methods(tasks))
    if results.study == "league":
        yield from _plot_ecdfs(group_into_cells(results.trials), colors)
    elif len(tasks) > MAX_DETAILED_TASKS:
        yield from _plot_overview(tasks, colors)
    elif tasks:
        if any(len(trials.best) > 1 for trials in results.trials):
            yield _plot_final_values(tasks, colors)
        if results.study == "pendulum":
            yield _plot_learning_curves(sort_by_method(results.trials), colors)
        else:
            yield _plot_convergence(tasks, colors)
            yield from _plot_topologies(tasks, colors)
            yield from _plot_interactions(tasks, colors)

    yield from plot_median_fronts(tasks, colors)

    recorded_policies = [policy for policy in results.policies if policy.after]
    names = make_slugs(f"episodes_{policy.task}" for policy in recorded_policies)
    if len(names) == 1:
        names = ["episodes"]
    for name, policy in zip(names, recorded_policies, strict=True):
        yield _plot_episodes(name, policy, colors)

    if validated_trainings := [training for training in results.trainings if get_validation_rows(training)]:
        yield _plot_gains(validated_trainings)
    if logged_trainings := [training for training in results.trainings if training.rows]:
        yield _plot_diagnostics(logged_trainings, colors)


def _get_curves(trials: Trials) -> TrialCurves:
    return TrialCurves(trials.curve_evaluations, trials.curve, trials.maximize, trials.unit)


def _get_first_trials(methods: dict[str, Trials]) -> Trials:
    return next(iter(methods.values()))


def _plot_final_values(tasks: TrialsByTask, colors: ColorsByName) -> ReportFigure:
    samples = {}
    x_labels = {}
    for task, methods in tasks.items():
        samples[task] = {method: trials.outcome for method, trials in methods.items()}
        if has_fronts(methods.values()):
            x_labels[task] = "hypervolume (higher is better)"
        elif _get_first_trials(methods).maximize:
            x_labels[task] = "score (higher is better)"
        else:
            x_labels[task] = "best value (lower is better)"
    caption = "A dot per trial. Boxes span the quartiles, and whiskers the trials within 1.5 box lengths."
    return ReportFigure("boxes", "Final values", outcomes.plot_boxes(samples, colors, x_labels), caption)


def _plot_convergence(tasks: TrialsByTask, colors: ColorsByName) -> ReportFigure:
    curves_by_task = {}
    max_values = {}
    for task, methods in tasks.items():
        curves_by_task[task] = {method: _get_curves(trials) for method, trials in methods.items()}
        if (stored_name := _get_first_trials(methods).task) in MAX_FITNESS:
            max_values[task] = MAX_FITNESS[stored_name]
    is_hypervolume = all(has_fronts(methods.values()) for methods in tasks.values())
    y_label = "hypervolume" if is_hypervolume else "best so far"
    figure = curves.plot_median_curves(curves_by_task, colors, max_values, y_label)
    caption = "The median over trials, in a band between the quartiles. A steep start may lie above a panel."
    return ReportFigure("curves", "Convergence", figure, caption)


def _plot_learning_curves(all_trials: list[Trials], colors: ColorsByName) -> ReportFigure:
    settings = {
        f"({trials.method}), hidden {trials.hidden}": (_get_curves(trials), colors[trials.method])
        for trials in all_trials
    }
    column_count = len({trials.hidden for trials in all_trials})
    figure = curves.plot_learning_curves(settings, column_count, MAX_FITNESS.get(all_trials[0].task))
    caption = "The trials that ended best, in the middle and worst."
    return ReportFigure("curves", "Learning curves", figure, caption)


def _plot_ecdfs(cells: list[LeagueCell], colors: ColorsByName) -> Iterator[ReportFigure]:
    caption = (
        "Each panel is a set of runs that were told that budget. A dot marks where a method's budget ends."
    )
    for suite in dict.fromkeys(cell.suite for cell in cells):
        suite_cells = [cell for cell in cells if cell.suite == suite]
        lines_by_title = {
            f"{cell.dim}-D, {cell.budget:,} evaluations": {
                method: (counts / cell.dim, cell.compute_ecdf(method))
                for method, counts in cell.evaluation_counts.items()
            }
            for cell in suite_cells
        }
        # A column per budget gives a row per dimension. With a single budget, the dimensions share rows.
        budget_count = len({cell.budget // cell.dim for cell in suite_cells})
        column_count = budget_count if budget_count > 1 else 3
        figure = ecdf.plot_ecdf(lines_by_title, colors, suite_cells[0].torchswarm_methods, column_count)
        yield ReportFigure(f"ecdf_{suite}", f"Targets reached: {suite}", figure, caption)


def _plot_overview(tasks: TrialsByTask, colors: ColorsByName) -> Iterator[ReportFigure]:
    ranks = compute_median_costs(tasks).rank(axis=1)
    figure = outcomes.plot_rank_heat_map(ranks.to_numpy(), list(ranks.index), list(ranks.columns))
    yield ReportFigure("ranks", "Ranks by task", figure, "Darker is better. Tied methods share their ranks.")
    if not has_geometric_mean(tasks):
        return
    mean_curves = {}
    for method in colors:
        method_trials = [methods[method] for methods in tasks.values()]
        steps = max(method_trials, key=get_budget).curve_evaluations
        medians = [statistics.compute_median(resample_curve(trials, steps)) for trials in method_trials]
        mean_curves[method] = TrialCurves(steps, statistics.compute_geometric_mean(np.array(medians))[None])
    figure = curves.plot_median_curves(
        {f"all {len(tasks)} tasks": mean_curves}, colors, max_values={}, y_label="geometric mean of medians"
    )
    caption = f"Each task's median is floored at {statistics.MIN_ERROR:g}."
    yield ReportFigure("curves", "Convergence", figure, caption)


def _plot_topologies(tasks: TrialsByTask, colors: ColorsByName) -> Iterator[ReportFigure]:
    histories_by_task = {}
    for task, methods in tasks.items():
        histories = {}
        for method, trials in methods.items():
            if trials.topologies is None:
                continue
            # A controller is plotted even if it never switched, but a fixed topology is not.
            if np.ptp(trials.topologies) > 0 or trials.method in CONTROLLER_METHODS:
                trial_curves = TrialCurves(np.arange(trials.curve.shape[1]), trials.curve, trials.maximize)
                histories[method] = topology.TopologyHistory(
                    method, trials.topologies, trials.topology_names, trial_curves
                )
        if histories:
            histories_by_task[task] = histories[select_reference_method(histories)]
    if histories_by_task:
        figure = topology.plot_topology_usage(histories_by_task, colors)
        caption = "The share of trials using each topology, above the median best and its quartiles."
        yield ReportFigure("topologies", "Topologies chosen", figure, caption)


def _plot_interactions(tasks: TrialsByTask, colors: ColorsByName) -> Iterator[ReportFigure]:
    leaders_by_title = {}
    diversity_by_task = {}
    for task, methods in tasks.items():
        leaders = {method: trials.leaders for method, trials in methods.items() if trials.leaders is not None}
        if leaders:
            reference = select_reference_method(leaders)
            leaders_by_title[f"{task}: {reference}"] = leaders[reference]
        diversity_lines = {
            method: (trials.diversity_iterations, trials.diversity)
            for method, trials in methods.items()
            if trials.diversity is not None and trials.diversity_iterations is not None
        }
        if diversity_lines:
            diversity_by_task[task] = diversity_lines
    if leaders_by_title:
        figure = topology.plot_interaction_networks(leaders_by_title)
        caption = (
            "How often each particle followed each other one in the best trial. A ring shows as two lines "
            "beside the diagonal, a global leader as a column, and rewired links as scattered cells."
        )
        yield ReportFigure("networks", "Interaction networks", figure, caption)
    if diversity_by_task:
        legend = {method: colors[method] for lines in diversity_by_task.values() for method in lines}
        figure = curves.plot_series(diversity_by_task, legend, "iteration", "interaction diversity")
        caption = "The mean over trials. Lasting links raise it; frequent changes of leader lower it."
        yield ReportFigure("diversity", "Interaction diversity", figure, caption)


def _plot_episodes(name: str, policy: BestPolicy, colors: ColorsByName) -> ReportFigure:
    if policy.task in PENDULUM_TASKS:
        before = episodes.get_pendulum_signals(policy.before)
        after = episodes.get_pendulum_signals(policy.after)
    else:
        before = episodes.get_raw_signals(policy.before, policy.state_names)
        after = episodes.get_raw_signals(policy.after, policy.state_names)
    color = colors.get(policy.method) or assign_colors([policy.method])[policy.method]
    figure = episodes.plot_episodes(before, after, color)
    caption = (
        f"Trial {policy.trial} of {policy.method}, hidden {policy.hidden}: "
        "the best policy of its first iteration, and the best of its last."
    )
    return ReportFigure(name, f"Episodes of {policy.task}", figure, caption)


def _plot_gains(trainings: list[Training]) -> ReportFigure:
    bands = {}
    for training in trainings:
        points = [[row["update"], *get_error_reduction(row)] for row in get_validation_rows(training)]
        bands[training.name] = np.array(points).T
    figure = curves.plot_gains(bands, METHOD_COLORS["ppo"])
    caption = (
        "How much lower each agent's error is than that of random switching, in geometric mean over new runs "
        "on the function or the distribution that it was trained on. The band is a 95% interval."
    )
    return ReportFigure("learning", "Gain on each agent's training task", figure, caption)


def _get_log_column(training: Training, key: str) -> np.ndarray:
    return np.array([row.get(key, np.nan) for row in training.rows], dtype=np.float64)


def _plot_diagnostics(trainings: list[Training], colors: ColorsByName) -> ReportFigure:
    lines_by_title = {
        key.replace("_", " "): {
            training.name: (_get_log_column(training, "update"), _get_log_column(training, key))
            for training in trainings
        }
        for key in TRAINING_KEYS
        if key != "return"  # the returns of different agents differ too much to share an axis
    }
    agent_names = [training.name for training in trainings]
    all_colors = assign_colors([*colors, *agent_names])  # so that no agent gets a method's color
    legend = {name: all_colors[name] for name in agent_names}
    figure = curves.plot_series(lines_by_title, legend, "PPO update")
    caption = "A line per agent, measured on the task that it was trained on."
    return ReportFigure("training", "PPO diagnostics", figure, caption)
