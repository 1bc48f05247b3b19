"""The benchmark's tasks and networks, with the JAX search's settings for each."""

from typing import NamedTuple

from experiments.benchmark.workloads import PolicySearchWorkload, StrategySettings

# The mean return over 100 unseen episodes that counts as solving each environment. CartPole's is Gymnasium's
# reward threshold. Untrained policies score about -75 in the reacher, and under 10 in the lander.
_TARGETS = {"Pendulum-v1": -200.0, "CartPole-v1": 475.0, "reacher": -25.0, "lander": 80.0}

# The budget of the steps per second, by the width of the network. Chosen so that a search takes under 1 s.
_RATE_BUDGETS = {8: 2_000_000, 32: 2_000_000, 64: 500_000, 128: 200_000}


class SearchCase(NamedTuple):
    environment: str
    hidden_sizes: tuple[int, ...]
    strategy: StrategySettings

    @property
    def target(self) -> float:
        return _TARGETS[self.environment]

    def build_workload(self, device: str) -> PolicySearchWorkload:
        max_steps = _RATE_BUDGETS[max(self.hidden_sizes)]
        return PolicySearchWorkload(
            self.environment, self.hidden_sizes, max_steps, device=device, strategy=self.strategy
        )

    def format_source(self) -> str:
        """Return this case's line in `CASES`."""
        strategy = f"StrategySettings{tuple(self.strategy)}"
        return f'    SearchCase("{self.environment}", {self.hidden_sizes}, {strategy}),'


# `python -m experiments.policy_search --tune` prints these lines, and starts from their settings.
CASES = (
    SearchCase("Pendulum-v1", (8,), StrategySettings(16, 3.2, 3.2, 0.32, False)),
    SearchCase("CartPole-v1", (8,), StrategySettings(8, 0.036, 0.073, 0.21, False)),
    SearchCase("reacher", (8,), StrategySettings(16, 1.5, 0.46, 1.9, False)),
    SearchCase("lander", (8,), StrategySettings(32, 1.4, 0.74, 0.4, True)),
    SearchCase("Pendulum-v1", (32, 32), StrategySettings(16, 0.39, 0.64, 0.38, True)),
    SearchCase("lander", (64, 64), StrategySettings(16, 0.33, 0.39, 0.41, True)),
    SearchCase("CartPole-v1", (128, 128), StrategySettings(8, 0.3, 0.1, 1.0, False)),
)
