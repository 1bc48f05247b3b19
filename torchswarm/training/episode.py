"""A batch of swarms on one problem, as episodes of a decision process. `Trainer` and `SwarmEnv` use it."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from torchswarm.controllers import sampling
from torchswarm.controllers.learned import Learned
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import State
from torchswarm.training.problems.training_problem import TrainingProblem, count_remaining_iterations

# Maps each run's best cost [R] before and after an action to its reward [R].
RewardFunction = Callable[[Tensor, Tensor], Tensor]


class DrivenController(Learned):
    """A learned controller that takes `next_actions`. Its owner calls `sample_actions` to observe."""

    next_actions: Tensor  # [R]

    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        return self.next_actions


class Episode:
    """An episode for each run of a batch. A step applies one action until the next decision.

    Args:
        problem: The problem and the number of runs, R.
        agent: Computes the observations, and applies the actions.
        seed: The swarm's seed.
        device: The swarm's device.
        reward: Replaces the default reward, which is the decrease of the logarithm of the error.

    Attributes:
        observation: [R, inputs]: the network's input for the next step.
        sampled_actions: [R]: the actions that `agent` has sampled for the next step.
        best_scores: [2, R]: the violation and the noise-free cost of each run's best point.
        active_mask: [R]: False once a run has stopped.
    """

    def __init__(
        self,
        problem: TrainingProblem,
        agent: DrivenController,
        seed: int,
        device: torch.device,
        reward: RewardFunction | None = None,
    ) -> None:
        self.problem = problem
        self._agent = agent
        self._reward = reward
        self._loop = problem.start_search(agent, seed, device)
        self._engine = self._loop.swarm.engine
        iterations = self._engine.settings.iterations
        if iterations < 2:
            raise ValueError(
                f"iterations={iterations} must be at least 2, because the first decision follows iteration 1"
            )
        self._run_and_observe(1)

    @property
    def done(self) -> bool:
        return count_remaining_iterations(self._engine) == 0

    def step(self, actions: Tensor) -> None:
        """Applies the action indices `actions` [R] until the next decision or the end of the budget."""
        self._agent.next_actions = actions
        self._agent.record_actions(self._engine.state, actions)
        interval = self._agent.interval(self._engine.settings)
        self._run_and_observe(min(interval, count_remaining_iterations(self._engine)))

    def get_sampled_mask(self, step_count: int) -> Tensor:
        """Returns [step_count, R]: True where `sampled_actions` came from a new random number."""
        run_numbers = self._engine.state.run_number
        decisions = torch.arange(step_count, device=run_numbers.device)[:, None]
        draw_indices = sampling.get_draw_index(run_numbers, decisions, self._agent.decisions_per_draw)
        return (decisions == 0) | (draw_indices != draw_indices.roll(1, 0))

    def compute_utilities(self, score_history: Tensor) -> Tensor:
        """Returns utilities [T, R] whose consecutive differences are the rewards.

        `score_history` [T, 2, R] holds consecutive values of `best_scores`.
        """
        scores = Score(*score_history.unbind(1))
        if self._reward is None:
            return -self.problem.compute_log_error(scores)
        costs = scores.cost
        run_count = costs.shape[1]
        rewards = [torch.zeros_like(costs[0])]
        for cost_before, cost_after in itertools.pairwise(costs):
            reward = torch.as_tensor(self._reward(cost_before, cost_after)).to(costs)
            if reward.shape != (run_count,) or not reward.isfinite().all():
                raise ValueError(f"reward must return a finite number for each of {run_count} runs")
            rewards.append(reward)
        return torch.stack(rewards).cumsum(0)

    def _run_and_observe(self, iterations: int) -> None:
        self._loop.run_iterations(iterations)
        state = self._engine.state
        self.sampled_actions = self._agent.sample_actions(state, self._engine.settings).clone()
        self.observation = state.memory[:, : self._agent.input_size].float()
        self.best_scores = torch.stack(self.problem.compute_best_score(self._engine))
        self.active_mask = state.active > 0
