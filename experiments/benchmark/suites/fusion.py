"""The suite "fusing", which compares compiled user code with equivalents that were simplified manually."""

from experiments.benchmark.suites.cases import (
    BATCHED_SHAPE,
    ITERATION_TIME_UNIT,
    MEDIUM_SHAPE,
    STEP_RATE_UNIT,
    build_pso_case,
    build_rollout_case,
)
from experiments.benchmark.tables import Contender, Table
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload

_MANUAL_COLUMN = "by hand"

# By case label: the entry points of the `ts.fuse` version and of the `Formula` version.
_OBJECTIVE_ENTRY_POINTS = {
    "bowl": ("user_code.build_fused_sphere_variants", "user_code.build_formula_sphere_variants"),
    "fit": ("user_code.build_fused_least_squares_variants", "user_code.build_formula_least_squares_variants"),
}


def build_fusion_tables(device: str) -> list[Table]:
    return [_build_objective_table(device), _build_simulator_table(device)]


def _build_objective_table(device: str) -> Table:
    cases = []
    for name, (fused_entry_point, formula_entry_point) in _OBJECTIVE_ENTRY_POINTS.items():
        for shape in ((1, 12, 4), BATCHED_SHAPE, MEDIUM_SHAPE):
            workload = PSOWorkload(*shape, "float64", device)
            peers = {_MANUAL_COLUMN: Contender(formula_entry_point, workload)}
            cases.append(build_pso_case(workload, peers, fused_entry_point, f", {name}"))
    return Table("`ts.fuse` beside a `Formula`", ITERATION_TIME_UNIT, cases)


def _build_simulator_table(device: str) -> Table:
    cases = []
    for policy_count, hidden_size in ((50, 8), (4096, 8), (4096, 32)):
        workload = RolloutWorkload(policy_count, (hidden_size,), "puck", device=device)
        peers = {_MANUAL_COLUMN: Contender("user_code.build_scalar_puck_variants", workload)}
        cases.append(build_rollout_case(workload, peers, "user_code.build_matrix_puck_variants"))
    return Table("A simulator with matrices beside its scalar form", STEP_RATE_UNIT, cases)
