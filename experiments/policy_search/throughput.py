"""The simulated steps per second of whole searches, and the time of a first call."""

from collections.abc import Sequence
from dataclasses import replace

from experiments.benchmark import report
from experiments.benchmark.suites.cases import STEP_RATE_UNIT
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Row, Table
from experiments.benchmark.workloads import MIN_GENERATIONS, PolicySearchWorkload, StartupWorkload

PEER = "JAX"
FLOAT32 = "torchswarm, float32"
_ROLLOUTS = "torchswarm, rollouts alone"
_DOUBLED_ROLLOUTS = "torchswarm, doubled rollouts"

_RATE_NOTE = (
    "Steps of terminated episodes do not count. torchswarm runs with its defaults, in float64. JAX runs in "
    "float32, with the tried population that gives the most steps per second, among those for which the same "
    f"budget covers at least {MIN_GENERATIONS} generations. The last column divides the time of torchswarm's "
    "search by the time of its rollout kernels alone."
)


def format_label(workload: PolicySearchWorkload) -> str:
    return f"{workload.environment}, {'×'.join(map(str, workload.hidden_sizes))}"


def build_rate_table(title: str, workloads: Sequence[PolicySearchWorkload]) -> Table:
    note = _RATE_NOTE
    max_times = [workload.max_time for workload in workloads if workload.max_time is not None]
    if max_times:
        note += f" torchswarm stops after {max(max_times):g} s, even if steps remain."
    return Table(title, STEP_RATE_UNIT, [_build_rate_case(workload) for workload in workloads], note)


def format_rate_table(table: Table, rows: Sequence[Row]) -> str:
    """Return the Markdown of a table from `build_rate_table`."""
    columns = (TORCHSWARM, FLOAT32, PEER)
    grid = [["case", *columns, "JAX's variant", "speed-up", "search / rollouts"]]
    for row in rows:
        peer_row = replace(row, timings={column: row.timings[column] for column in (TORCHSWARM, PEER)})
        grid.append(
            [
                row.label,
                *(report.format_cell(row, column) for column in columns),
                row.timings[PEER].variant,
                report.format_number(peer_row.speedup, suffix="×"),
                report.format_number(compute_overhead_ratio(row)),
            ]
        )
    return report.format_markdown(table, rows, grid)


def compute_overhead_ratio(row: Row) -> float | None:
    """Return the time of torchswarm's search divided by that of its rollouts, or None if one is unknown."""
    seconds = {column: timing.seconds for column, timing in row.timings.items() if timing.seconds}
    if TORCHSWARM not in seconds:
        return None
    if _ROLLOUTS in seconds:
        return seconds[TORCHSWARM] / seconds[_ROLLOUTS]
    rollout_seconds = seconds.get(_DOUBLED_ROLLOUTS, 0) - seconds[TORCHSWARM]
    if rollout_seconds <= 0:
        return None
    return seconds[TORCHSWARM] / rollout_seconds


def build_first_call_table(workloads: Sequence[PolicySearchWorkload]) -> Table:
    cases = []
    for workload in workloads:
        search = StartupWorkload("torchswarm_search.build_first_call_variants", workload)
        startup_workloads = {
            "torchswarm, warm cache": replace(search, warm_cache=True),
            "torchswarm, cold cache": search,
            PEER: StartupWorkload("jax_search.build_strategy_variants", workload),
        }
        contenders = {
            column: Contender("fresh_process.build_first_result_variants", startup_workload)
            for column, startup_workload in startup_workloads.items()
        }
        cases.append(Case(_format_budget_label(workload), contenders))
    note = "From the start of a new process, with imports and compilation. JAX has no disk cache by default."
    return Table("First search in a new process", "s", cases, note, summary=None)


def _format_budget_label(workload: PolicySearchWorkload) -> str:
    return f"{format_label(workload)}, {report.format_number(workload.max_steps / 1e6)} M steps"


def _build_rate_case(workload: PolicySearchWorkload) -> Case:
    contenders = {
        TORCHSWARM: Contender("torchswarm_search.build_variants", workload),
        FLOAT32: Contender("torchswarm_search.build_variants", replace(workload, dtype="float32")),
    }
    if workload.device == "cuda":
        contenders[_DOUBLED_ROLLOUTS] = Contender(
            "torchswarm_search.build_doubled_rollout_variants", workload
        )
    else:
        contenders[_ROLLOUTS] = Contender("torchswarm_search.build_rollout_time_variants", workload)
    contenders[PEER] = Contender("jax_search.build_variants", workload)
    return Case(
        _format_budget_label(workload), contenders, lambda seconds: workload.max_steps / seconds / 1e6
    )
