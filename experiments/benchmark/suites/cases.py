"""The sizes, units, labels and case builders that several suites share."""

from experiments.benchmark.tables import TORCHSWARM, Case, Contender
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload, Workload

DTYPES = ("float32", "float64")

# Swarm shapes, as (runs, particles, dimensions).
SMALL_SHAPE = (1, 20, 50)
BATCHED_SHAPE = (50, 20, 50)
MEDIUM_SHAPE = (1, 1000, 100)
LARGE_SHAPE = (1, 10_000, 1000)

STEP_RATE_UNIT = "million steps/s"
ITERATION_TIME_UNIT = "µs per iteration"

FUSED_PSO_ENTRY_POINT = "torchswarm_api.build_fused_variants"
EAGER_PSO_ENTRY_POINT = "torchswarm_api.build_eager_variants"
ROLLOUT_ENTRY_POINT = "torchswarm_api.build_rollout_variants"


def format_rollout_label(workload: RolloutWorkload) -> str:
    hidden_sizes = "×".join(map(str, workload.hidden_sizes))
    return f"{workload.policy_count:,} policies, hidden {hidden_sizes}, {workload.dtype}"


def format_pso_label(workload: PSOWorkload) -> str:
    shape = "×".join(f"{size:,}" for size in workload.shape)
    return f"{shape}, {workload.dtype}"


def build_contenders(entry_points: dict[str, str], workload: Workload) -> dict[str, Contender]:
    """Pair each column's entry point with `workload`."""
    return {column: Contender(entry_point, workload) for column, entry_point in entry_points.items()}


def build_rollout_peers(workload: RolloutWorkload) -> dict[str, Contender]:
    """Return the peers that simulate the pendulum swing-up on `workload.device`."""
    entry_points = {"JAX": "jax_rollout.build_variants"}
    if workload.device == "cpu":
        entry_points["JAX, poly"] = "jax_rollout.build_polynomial_variants"
        entry_points["gymnax"] = "gymnax_rollout.build_variants"
    entry_points["torch.compile"] = "torch_rollout.build_variants"
    return build_contenders(entry_points, workload)


def build_rollout_case(
    workload: RolloutWorkload,
    peers: dict[str, Contender] | None = None,
    entry_point: str = ROLLOUT_ENTRY_POINT,
) -> Case:
    """Compare torchswarm's `entry_point` with `peers`, by default all of them, in `STEP_RATE_UNIT`."""
    if peers is None:
        peers = build_rollout_peers(workload)
    total_step_count = workload.policy_count * workload.step_count
    return Case(
        format_rollout_label(workload),
        {TORCHSWARM: Contender(entry_point, workload), **peers},
        lambda seconds: total_step_count / seconds / 1e6,
    )


def build_pso_peers(workload: PSOWorkload) -> dict[str, Contender]:
    """Return the PSO peers that support the device and dtype of `workload`."""
    if workload.device == "cuda":
        entry_points = {
            "JAX": "jax_pso.build_variants",
            "torch.compile": "torch_pso.build_variants",
        }
    else:
        entry_points = {
            "evosax": "evosax_pso.build_variants",
            "evosax, poly": "evosax_pso.build_polynomial_variants",
            "EvoX": "evox_pso.build_variants",
        }
    return build_contenders(entry_points, workload) | build_pyswarms_peer(workload)


def build_pyswarms_peer(workload: PSOWorkload) -> dict[str, Contender]:
    """Return the pyswarms column, or no column unless `workload` is float64 on a CPU."""
    if workload.dtype != "float64" or workload.device != "cpu":
        return {}
    return {"pyswarms": Contender("pyswarms_pso.build_variants", workload)}


def build_pso_case(
    workload: PSOWorkload,
    peers: dict[str, Contender] | None = None,
    entry_point: str = FUSED_PSO_ENTRY_POINT,
    label_suffix: str = "",
) -> Case:
    """Compare torchswarm's `entry_point` with `peers`, by default all of them, in `ITERATION_TIME_UNIT`."""
    if peers is None:
        peers = build_pso_peers(workload)
    return Case(
        format_pso_label(workload) + label_suffix,
        {TORCHSWARM: Contender(entry_point, workload), **peers},
        lambda seconds: seconds / workload.iteration_count * 1e6,
    )
