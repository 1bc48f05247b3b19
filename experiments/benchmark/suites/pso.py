"""The suites "pso", "interfaces" and "scaling", which time PSO iterations on Rastrigin's function."""

import math
from dataclasses import replace

import numpy as np

from experiments.benchmark.contenders.memory_copy import BYTES_TRANSFERRED_PER_CALL
from experiments.benchmark.suites.cases import (
    BATCHED_SHAPE,
    DTYPES,
    EAGER_PSO_ENTRY_POINT,
    FUSED_PSO_ENTRY_POINT,
    ITERATION_TIME_UNIT,
    LARGE_SHAPE,
    MEDIUM_SHAPE,
    SMALL_SHAPE,
    build_pso_case,
    build_pso_peers,
    build_pyswarms_peer,
    format_pso_label,
)
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Table
from experiments.benchmark.timing import measure_contender
from experiments.benchmark.workloads import PSOWorkload

MEMORY_COPY_ENTRY_POINT = "memory_copy.build_variants"

# An iteration reads the positions, velocities and personal bests, and writes the positions and velocities.
_ARRAY_PASSES_PER_ITERATION = 5


def build_pso_tables(device: str) -> list[Table]:
    """Compare global-best PSO with the peers, and on a GPU with the memory bandwidth."""
    if device == "cuda":
        return [_build_global_best_table(device), _build_memory_traffic_table(device)]
    return [_build_global_best_table(device), _build_equal_work_table(), _build_call_overhead_table()]


def build_interface_tables(device: str) -> list[Table]:
    """Time an eager objective, ask/tell, the EvoTorch searcher and the learned topology."""
    return [
        _build_eager_objective_table(device),
        _build_searcher_table(device),
        _build_learned_topology_table(device),
    ]


def build_scaling_tables(device: str) -> list[Table]:
    """Time three topologies as each size of a base workload is multiplied by 10."""
    base = PSOWorkload(10, 40, 30, "float64", device, min_iterations=1000)
    workloads = [
        base,
        replace(base, run_count=10 * base.run_count),
        replace(base, particle_count=10 * base.particle_count),
        replace(base, dimension=10 * base.dimension),
        replace(base, min_iterations=10 * base.min_iterations),
        replace(base, dimension=100 * base.dimension),
    ]
    cases = [_build_scaling_case(workload) for workload in workloads]
    return [Table("Ten times each size", "ns per coordinate and iteration", cases, summary=None)]


def _build_global_best_table(device: str) -> Table:
    cases = [
        build_pso_case(PSOWorkload(*shape, dtype, device))
        for dtype in DTYPES
        for shape in (SMALL_SHAPE, BATCHED_SHAPE, MEDIUM_SHAPE, LARGE_SHAPE)
    ]
    note = "Runs × particles × dimensions, including setup."
    if device == "cpu":
        note += " evosax does less work: it draws random numbers per particle and does not enforce bounds."
    return Table("Global-best PSO on Rastrigin", ITERATION_TIME_UNIT, cases, note)


def _build_equal_work_table() -> Table:
    """Compare with evosax while torchswarm also draws random numbers per particle."""
    shapes = [(1, 7, 3), (1, 9, 4), (1, 24, 45), (1, 130, 37), BATCHED_SHAPE, MEDIUM_SHAPE, (1, 100_000, 3)]
    cases = []
    for dtype in DTYPES:
        for shape in shapes:
            workload = PSOWorkload(*shape, dtype)
            peers = build_pso_peers(workload)
            evosax_peers = {column: peer for column, peer in peers.items() if column.startswith("evosax")}
            cases.append(build_pso_case(replace(workload, draws="particle"), evosax_peers))
    return Table("PSO at equal work", ITERATION_TIME_UNIT, cases, 'With `draws="particle"`.')


def _build_call_overhead_table() -> Table:
    contender = Contender("torchswarm_api.build_single_iteration_variants", PSOWorkload(1, 7, 3))
    case = Case("7×3", {TORCHSWARM: contender}, lambda seconds: seconds * 1e3)
    return Table("A call's fixed cost", "ms", [case], summary=None)


def _build_memory_traffic_table(device: str) -> Table:
    shapes = (LARGE_SHAPE, (1, 100_000, 1000))
    cases = [_build_memory_traffic_case(PSOWorkload(*shape, device=device)) for shape in shapes]
    note = f"Assumes {_ARRAY_PASSES_PER_ITERATION} array passes per iteration. The copy is timed in this run."
    return Table("Memory traffic", "% of copy bandwidth", cases, note)


def _build_memory_traffic_case(workload: PSOWorkload) -> Case:
    array_bytes = workload.coordinate_count * np.dtype(workload.dtype).itemsize
    transferred_bytes = _ARRAY_PASSES_PER_ITERATION * array_bytes * workload.iteration_count

    def compute_bandwidth_percentage(seconds: float) -> float:
        copy_seconds = measure_contender(MEMORY_COPY_ENTRY_POINT, workload).seconds or math.nan
        copy_bandwidth = BYTES_TRANSFERRED_PER_CALL / copy_seconds
        bandwidth = transferred_bytes / seconds
        return 100 * bandwidth / copy_bandwidth

    return replace(build_pso_case(workload), convert_seconds=compute_bandwidth_percentage)


def _build_eager_objective_table(device: str) -> Table:
    entry_points = {"minimize": EAGER_PSO_ENTRY_POINT, "ask/tell": "torchswarm_api.build_ask_tell_variants"}
    cases = []
    for shape in (SMALL_SHAPE, MEDIUM_SHAPE, LARGE_SHAPE):
        for dtype, topology in (("float32", "global"), ("float64", "global"), ("float64", None)):
            peer_workload = PSOWorkload(*shape, dtype, device)
            peers = {"EvoX (eager)": Contender("evox_pso.build_eager_variants", peer_workload)}
            peers |= build_pyswarms_peer(peer_workload)
            workload = replace(peer_workload, topology=topology)
            for interface, entry_point in entry_points.items():
                label_suffix = f", {interface}, {topology or 'defaults'}"
                cases.append(build_pso_case(workload, peers, entry_point, label_suffix))
    note = "The peers use the global-best topology in every row."
    return Table("A user's own Rastrigin", ITERATION_TIME_UNIT, cases, note)


def _build_searcher_table(device: str) -> Table:
    workload = PSOWorkload(*SMALL_SHAPE, device=device)
    peers = {"evaluation only": Contender("evotorch_searchers.build_evaluation_only_variants", workload)}
    case = build_pso_case(workload, peers, "evotorch_searchers.build_pso_variants")
    return Table("EvoTorch searcher", "µs per step", [case], summary="excess")


def _build_learned_topology_table(device: str) -> Table:
    cases = []
    for dtype in DTYPES:
        for min_iterations in (200, 1000):
            global_workload = PSOWorkload(*BATCHED_SHAPE, dtype, device, min_iterations=min_iterations)
            peers = {"torchswarm (global)": Contender(FUSED_PSO_ENTRY_POINT, global_workload)}
            workload = replace(global_workload, topology="learned")
            label_suffix = f", {workload.iteration_count:,} iterations"
            cases.append(build_pso_case(workload, peers, label_suffix=label_suffix))
    return Table("Learned topology", ITERATION_TIME_UNIT, cases, summary="excess")


def _build_scaling_case(workload: PSOWorkload) -> Case:
    contenders = {
        topology: Contender(FUSED_PSO_ENTRY_POINT, replace(workload, topology=topology))
        for topology in ("global", "dynamic", "learned")
    }
    update_count = workload.coordinate_count * workload.iteration_count
    return Case(
        f"{format_pso_label(workload)}, {workload.iteration_count:,} iterations",
        contenders,
        lambda seconds: 1e9 / update_count * seconds,
    )
