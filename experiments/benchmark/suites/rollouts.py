"""The suites "rollouts" and "environments", which time the built-in simulators."""

from experiments.benchmark.suites.cases import (
    ROLLOUT_ENTRY_POINT,
    STEP_RATE_UNIT,
    build_contenders,
    build_rollout_case,
    format_rollout_label,
)
from experiments.benchmark.tables import TORCHSWARM, Case, Table
from experiments.benchmark.workloads import BUILTIN_ENVIRONMENTS, RolloutWorkload


def build_rollout_tables(device: str) -> list[Table]:
    """Compare pendulum swing-up rollouts, over several batch and network sizes."""
    policy_counts = [50, 500, 16_384]
    if device != "cpu":
        policy_counts.append(1_048_576)
    cases = [
        build_rollout_case(RolloutWorkload(policy_count, (hidden_size,), device=device))
        for hidden_size in (8, 32)
        for policy_count in policy_counts
    ]
    return [Table("Pendulum rollouts", STEP_RATE_UNIT, cases)]


def build_environment_tables(device: str) -> list[Table]:
    """Compare the other built-in simulators with gymnax's."""
    environments = [name for name in BUILTIN_ENVIRONMENTS if name != "pendulum_swingup"]
    cases = [
        _build_environment_case(RolloutWorkload(policy_count, environment=environment, device=device))
        for environment in environments
        for policy_count in (50, 4096)
    ]
    note = "One episode per policy, with the same weights. Each library samples its own initial states."
    return [Table("Environments", "µs per batch", cases, note)]


def _build_environment_case(workload: RolloutWorkload) -> Case:
    entry_points = {TORCHSWARM: ROLLOUT_ENTRY_POINT, "gymnax": "gymnax_rollout.build_variants"}
    return Case(
        f"{workload.environment}, {format_rollout_label(workload)}",
        build_contenders(entry_points, workload),
        lambda seconds: seconds * 1e6,
    )
