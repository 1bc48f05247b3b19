"""The suite "untuned": swarm sizes, topologies and networks for which the kernels were not tuned."""

from dataclasses import replace

from experiments.benchmark.suites.cases import (
    ITERATION_TIME_UNIT,
    STEP_RATE_UNIT,
    build_pso_case,
    build_pso_peers,
    build_pyswarms_peer,
    build_rollout_case,
)
from experiments.benchmark.tables import Case, Table
from experiments.benchmark.workloads import PSOWorkload, RolloutWorkload

# Swarm shapes, as (runs, particles, dimensions).
_FLOAT64_SHAPES = ((1, 7, 3), (1, 130, 37), (1, 100_000, 3))
_FLOAT32_SHAPES = ((1, 7, 777), (1, 130, 777), (1, 100_000, 37))


def build_untuned_tables(device: str) -> list[Table]:
    float64_workloads = [PSOWorkload(*shape, "float64", device) for shape in _FLOAT64_SHAPES]
    float32_workloads = [PSOWorkload(*shape, "float32", device) for shape in _FLOAT32_SHAPES]
    size_cases = [build_pso_case(workload) for workload in float64_workloads + float32_workloads]

    topology_cases = [
        _build_topology_case(workload, topology)
        for workload in float64_workloads
        for topology in ("local", "von_neumann", "dynamic", "random", "learned")
    ]
    topology_note = "A peer marked (global) lacks the row's topology, and uses global best instead."

    rollout_workloads = [
        RolloutWorkload(1200, (5,), device=device),
        RolloutWorkload(1200, (100,), device=device),
        RolloutWorkload(1200, (16, 16), device=device),
        RolloutWorkload(1200, dtype="float64", device=device),
    ]
    network_cases = [build_rollout_case(workload) for workload in rollout_workloads]

    return [
        Table("Untuned swarm sizes", ITERATION_TIME_UNIT, size_cases),
        Table("Untuned topologies", ITERATION_TIME_UNIT, topology_cases, topology_note),
        Table("Untuned networks", STEP_RATE_UNIT, network_cases),
    ]


def _build_topology_case(global_workload: PSOWorkload, topology: str) -> Case:
    """Compare `topology` with the same topology in pyswarms where possible, and else with global best."""
    workload = replace(global_workload, topology=topology)
    peers = {f"{column} (global)": peer for column, peer in build_pso_peers(global_workload).items()}
    if "pyswarms (global)" in peers and _has_pyswarms_topology(workload):
        del peers["pyswarms (global)"]
        peers |= build_pyswarms_peer(workload)
    return build_pso_case(workload, peers, label_suffix=f", {topology}")


def _has_pyswarms_topology(workload: PSOWorkload) -> bool:
    if workload.topology == "von_neumann":
        # A von Neumann neighborhood in pyswarms has 2 * dimension + 1 particles.
        return workload.particle_count > 2 * workload.dimension
    return workload.topology == "local"
