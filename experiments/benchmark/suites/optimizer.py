"""The suites "optimiser", "small" and "features", which time the default optimizer."""

from dataclasses import replace

from experiments.benchmark.suites.cases import (
    FUSED_PSO_ENTRY_POINT,
    ITERATION_TIME_UNIT,
    build_contenders,
    build_pso_case,
)
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Table
from experiments.benchmark.workloads import (
    BudgetWorkload,
    FeatureWorkload,
    GymnasiumWorkload,
    PSOWorkload,
    VariablesWorkload,
)

_EVALUATION_TIME_UNIT = "µs per evaluation"
_FEATURES = ("plain", "named", "integers", "open", "inequality", "equality", "linear", "noisy", "data")
_VARIABLE_TYPES = ("plain", "named", "integers", "mixed")
_SMALL_RUN_ENTRY_POINTS = {
    "NumPy": "optimizer_overhead.build_torchswarm_variants",
    "torch": "optimizer_overhead.build_tensor_variants",
    "one point": "optimizer_overhead.build_pointwise_variants",
    "ask/tell": "optimizer_overhead.build_ask_tell_variants",
}


def build_optimizer_tables(device: str) -> list[Table]:
    """On a CPU, compare the optimizer's overhead with RCMAES's. On a GPU, compare with the CPU."""
    if device == "cuda":
        return [_build_device_comparison_table(device)]
    return [_build_overhead_table()]


def build_small_run_tables(device: str) -> list[Table]:
    """Time one small run through each interface, and with each type of variable. It runs on the CPU."""
    entry_points = {
        "RCMAES": "optimizer_overhead.build_rcmaes_variants",
        **_SMALL_RUN_ENTRY_POINTS,
        "fused": "optimizer_overhead.build_fused_variants",
    }
    cases = [
        _build_budget_case(BudgetWorkload(1, dimension, evaluation_count), entry_points)
        for dimension in (2, 5)
        for evaluation_count in (500, 2000, 10_000, 100_000)
    ]
    # With 600 evaluations or fewer, declared variables would get a Gaussian process.
    cases += [
        _build_budget_case(
            VariablesWorkload(1, 4, 5000, variable_type=variable_type),
            _SMALL_RUN_ENTRY_POINTS,
            f", {variable_type}",
        )
        for variable_type in _VARIABLE_TYPES
    ]
    note = "Whole calls, without the objective's time unless it is fused. RCMAES calls the NumPy function."
    return [Table("One small run", _EVALUATION_TIME_UNIT, cases, note, summary=None)]


def build_feature_tables(device: str) -> list[Table]:
    """Time each problem feature, and policy search in Gymnasium. Both run on the CPU for any `device`."""
    return [_build_problem_feature_table(), _build_gymnasium_table()]


def _build_device_comparison_table(device: str) -> Table:
    cases = []
    for run_count in (64, 4096):
        workload = PSOWorkload(run_count, 12, 10, device=device, topology=None)
        peers = {"torchswarm (CPU)": Contender(FUSED_PSO_ENTRY_POINT, replace(workload, device="cpu"))}
        cases.append(build_pso_case(workload, peers))
    return Table("The default optimizer on Rastrigin", ITERATION_TIME_UNIT, cases)


def _build_overhead_table() -> Table:
    workloads = [
        BudgetWorkload(run_count=1, dimension=2, evaluation_count=2000),
        BudgetWorkload(run_count=1, dimension=5, evaluation_count=5000),
        BudgetWorkload(run_count=1, dimension=20, evaluation_count=2000),
        BudgetWorkload(run_count=1, dimension=20, evaluation_count=20_000),
        BudgetWorkload(run_count=1, dimension=40, evaluation_count=40_000),
        BudgetWorkload(run_count=1, dimension=200, evaluation_count=20_000),
        BudgetWorkload(run_count=16, dimension=5, evaluation_count=5000),
        BudgetWorkload(run_count=16, dimension=20, evaluation_count=20_000),
    ]
    entry_points = {
        TORCHSWARM: "optimizer_overhead.build_torchswarm_variants",
        "RCMAES": "optimizer_overhead.build_rcmaes_variants",
    }
    cases = [_build_budget_case(workload, entry_points) for workload in workloads]
    return Table("The default optimizer's own time", _EVALUATION_TIME_UNIT, cases, "On the CPU.")


def _build_budget_case(
    workload: BudgetWorkload, entry_points: dict[str, str], label_suffix: str = ""
) -> Case:
    label = f"{workload.run_count} × {workload.evaluation_count:,} evaluations, {workload.dimension}-D"
    total_evaluation_count = workload.run_count * workload.evaluation_count
    return Case(
        label + label_suffix,
        build_contenders(entry_points, workload),
        lambda seconds: 1e6 / total_evaluation_count * seconds,
    )


def _build_problem_feature_table() -> Table:
    entry_points = {
        TORCHSWARM: "problem_features.build_minimize_variants",
        "ask/tell": "problem_features.build_ask_tell_variants",
    }
    base_workloads = [
        FeatureWorkload(run_count=1, dimension=4, evaluation_count=500),
        FeatureWorkload(run_count=32, dimension=24, evaluation_count=5000),
    ]
    cases = [
        _build_budget_case(replace(workload, feature=feature), entry_points, f", {feature}")
        for workload in base_workloads
        for feature in _FEATURES
    ]
    note = "On the CPU, with a cheap objective."
    return Table("Stated problems", _EVALUATION_TIME_UNIT, cases, note, summary=None)


def _build_gymnasium_table() -> Table:
    step_count = 30_000
    entry_points = {
        TORCHSWARM: "gymnasium_steps.build_search_variants",
        "random actions": "gymnasium_steps.build_random_action_variants",
        "the same episodes": "gymnasium_steps.build_replay_variants",
    }
    cases = [
        Case(
            environment,
            build_contenders(entry_points, GymnasiumWorkload(environment, step_count)),
            lambda seconds: step_count / 1e3 / seconds,
        )
        for environment in ("LunarLander-v3", "Swimmer-v5", "Hopper-v5")
    ]
    note = "The two baselines only call `env.step` in a loop, on one core."
    return Table("Policy search in Gymnasium", "thousand steps/s", cases, note)
