"""The suite "startup", which times imports and first results in new processes."""

from dataclasses import replace

from experiments.benchmark.suites.cases import (
    EAGER_PSO_ENTRY_POINT,
    FUSED_PSO_ENTRY_POINT,
    ROLLOUT_ENTRY_POINT,
    SMALL_SHAPE,
    build_pso_peers,
    format_pso_label,
    format_rollout_label,
)
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Table, uses_polynomials
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload, StartupWorkload

_FIRST_RESULT_ENTRY_POINT = "fresh_process.build_first_result_variants"


def build_startup_tables(device: str) -> list[Table]:
    pso_workload = PSOWorkload(*SMALL_SHAPE, "float64", device)
    import_contender = Contender("fresh_process.build_import_variants", pso_workload)
    import_case = Case("import torchswarm", {TORCHSWARM: import_contender})

    pso_peers = {
        column: peer.entry_point
        for column, peer in build_pso_peers(pso_workload).items()
        if not uses_polynomials(column)
    }
    pso_cases = _build_first_result_cases(
        f"PSO, {format_pso_label(pso_workload)}", pso_workload, FUSED_PSO_ENTRY_POINT, pso_peers
    )

    optimizer_cases = _build_first_result_cases(
        "default optimizer", replace(pso_workload, topology=None), EAGER_PSO_ENTRY_POINT, {}
    )

    rollout_workload = RolloutWorkload(50, device=device)
    rollout_peers = {"JAX": "jax_rollout.build_variants", "gymnax": "gymnax_rollout.build_variants"}
    rollout_cases = _build_first_result_cases(
        f"rollout, {format_rollout_label(rollout_workload)}",
        rollout_workload,
        ROLLOUT_ENTRY_POINT,
        rollout_peers,
    )

    note = "From the start of the process, including imports and compilation. Peers use their first variant."
    return [
        Table("Added to `import torch`", "s", [import_case], summary=None),
        Table("First result", "s", pso_cases + optimizer_cases + rollout_cases, note),
    ]


def _build_first_result_cases(
    label: str, workload: PSOWorkload | RolloutWorkload, entry_point: str, peer_entry_points: dict[str, str]
) -> list[Case]:
    """Return one case in which torchswarm's kernel cache is empty, and one in which it is warm."""
    peers = {
        column: Contender(_FIRST_RESULT_ENTRY_POINT, StartupWorkload(peer_entry_point, workload))
        for column, peer_entry_point in peer_entry_points.items()
    }
    cases = []
    for cache_state, warm_cache in (("empty", False), ("warm", True)):
        contender = Contender(_FIRST_RESULT_ENTRY_POINT, StartupWorkload(entry_point, workload, warm_cache))
        cases.append(Case(f"{label}, {cache_state} cache", {TORCHSWARM: contender, **peers}))
    return cases
