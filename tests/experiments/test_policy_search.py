"""The policy search benchmark compares equal work, and reports it correctly."""

import numpy as np
import pytest
import torch

from experiments.benchmark.contenders import torchswarm_search
from experiments.benchmark.tables import TORCHSWARM, Row
from experiments.benchmark.timing import Timing
from experiments.benchmark.workloads import PolicySearchWorkload
from experiments.policy_search import __main__ as policy_search
from experiments.policy_search import throughput
from experiments.policy_search.cases import CASES

pytest.importorskip("jax")

from experiments.benchmark.contenders import jax_episodes
from experiments.policy_search import learning
from experiments.policy_search.chart import draw_return_chart
from torchswarm.compiler.frontend.random import make_seed_key
from torchswarm.policies.episodes import draw_initial_conditions


@pytest.mark.parametrize(
    ("environment", "layout"),
    [("Pendulum-v1", "lanes"), ("CartPole-v1", "columns"), ("reacher", "rows"), ("lander", "lanes")],
)
def test_jax_episodes_match_torchswarm(environment, layout):
    workload = PolicySearchWorkload(environment, (3,), 1)
    rollouts = workload.build_rollout_workload(4)
    weights = 0.1 * rollouts.generate_weights()
    task = torchswarm_search.create_task(workload)
    episode_ids = torch.arange(4)
    expected = task.run_episodes(
        torch.from_numpy(weights).double(), episode_ids[:, None], task.episode_length
    )
    start_states, _ = draw_initial_conditions(make_seed_key(0), episode_ids, task.rollout.start_bounds)

    returns, _, step_count = jax_episodes.run_episodes(
        rollouts, weights, start_states.float().numpy(), layout=layout, max_block_size=2
    )
    np.testing.assert_allclose(returns, expected.returns[:, 0], rtol=0.01)
    assert step_count == expected.sums[:, 0, 0].sum().item()


@pytest.mark.parametrize(
    ("column", "seconds", "expected"),
    [
        ("torchswarm, rollouts alone", 2.0, 1.5),
        ("torchswarm, doubled rollouts", 5.0, 1.5),
        ("JAX", 1.0, None),
    ],
)
def test_overhead_ratio(column, seconds, expected):
    row = Row("case", {TORCHSWARM: Timing(3.0), column: Timing(seconds)}, {})
    assert throughput.compute_overhead_ratio(row) == expected


def test_missed_target_is_reported_as_a_bound():
    curves = {
        TORCHSWARM: [learning.BudgetResult(0.1, 1000, [-150, -190, -900])],
        throughput.PEER: [learning.BudgetResult(0.5, 8000, [-150, -300, -900])],
    }
    last_line = learning.format_target_table({CASES[0]: curves}).splitlines()[-1]
    cells = [cell.strip() for cell in last_line.split("|")[1:-1]]
    assert cells == ["Pendulum-v1, 8", "-200", "100", "1", "2/3", "> 500", "> 8", "1/3", "> 5×"]
    assert len(draw_return_chart({CASES[0]: curves}).axes) == 1


def test_unknown_case_is_rejected():
    with pytest.raises(SystemExit, match="no case label contains 'Hopper'"):
        policy_search.main(["--only", "Hopper"])
