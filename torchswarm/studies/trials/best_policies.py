"""Saves each task's best policy, replays it in Gymnasium, and records episodes of it for the report."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from torchswarm.analysis.statistics import convert_to_costs
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.task import PolicyTask
from torchswarm.studies.records import BestPolicy, Trials
from torchswarm.studies.report.content import make_slugs
from torchswarm.studies.store.layout import POLICIES_DIRECTORY
from torchswarm.studies.trials.trial_runner import TrialRunner


def save_best_policies(
    runners: Sequence[TrialRunner], records: Sequence[Trials], output_directory: Path
) -> list[BestPolicy]:
    """For each policy task, saves the best policy of all its methods, network sizes and trials.

    Args:
        records: The result of `build_record` for each of `runners`.
    """
    candidates_by_task: dict[str, list[tuple[TrialRunner, Trials]]] = {}
    for runner, record in zip(runners, records, strict=True):
        if runner.task.policy is not None and record.fronts is None:  # a front has no best policy
            candidates_by_task.setdefault(record.task, []).append((runner, record))
    best_policies = []
    for slug, candidates in zip(make_slugs(candidates_by_task), candidates_by_task.values(), strict=True):
        runner, record = min(candidates, key=lambda candidate: _get_costs(candidate[1]).min())
        relative_path = f"{POLICIES_DIRECTORY}/{slug}.pt"
        best_policies.append(_save_best_policy(runner, record, output_directory, relative_path))
    return best_policies


def _get_costs(record: Trials) -> np.ndarray:
    return convert_to_costs(record.outcome, record.maximize)


def _save_best_policy(
    runner: TrialRunner, record: Trials, output_directory: Path, relative_path: str
) -> BestPolicy:
    policy_task = runner.task.policy
    assert policy_task is not None
    trial = int(_get_costs(record).argmin())
    weights = runner.concatenate_outcomes("x")[trial]
    policy_task.save(weights, output_directory / relative_path)
    score = float(record.outcome[trial])
    best_policy = BestPolicy(
        record.task,
        record.method,
        str(record.hidden),
        trial,
        score=score,
        replay=math.nan,  # stays NaN for a simulator that has no Gymnasium equivalent
        file=relative_path,
        before={},  # these stay empty for a Gymnasium environment, which does not expose its state
        after={},
    )
    if isinstance(policy_task.rollout, SimulatorRollout):
        simulator = policy_task.rollout.simulator
        if simulator.gymnasium_id is not None:
            best_policy.replay = policy_task.replay(weights, runner.task.config.fresh_episodes)
        first_weights = runner.concatenate_outcomes("first")[trial]
        best_policy.before = _record_trajectory(policy_task, first_weights)
        best_policy.after = _record_trajectory(policy_task, weights)
        best_policy.state_names = simulator.state_labels
    else:
        # This module imports Gymnasium, which a run on simulators may not need.
        from torchswarm.studies.trials.episode_animation import render_animation

        best_policy.replay = score  # the score was already measured in Gymnasium
        best_policy.animation = render_animation(policy_task, weights)
    return best_policy


def _record_trajectory(policy_task: PolicyTask, weights: Tensor) -> dict[str, np.ndarray]:
    return {name: values.numpy() for name, values in policy_task.record_trajectory(weights).items()}
