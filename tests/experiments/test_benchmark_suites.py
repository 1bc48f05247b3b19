"""The benchmark's suites name existing entry points, compare equal workloads and convert units correctly."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from experiments.benchmark import contenders
from experiments.benchmark.suites import SUITES, pso
from experiments.benchmark.timing import Timing
from experiments.benchmark.workloads import PSOWorkload, StartupWorkload


def list_cases(suite_names, device):
    return [case for name in suite_names for table in SUITES[name](device) for case in table.cases]


def list_function_names(module_name):
    """Parse a contender module without importing it, as its library may not be installed."""
    path = Path(contenders.__file__).with_name(f"{module_name}.py")
    module = ast.parse(path.read_text(encoding="utf-8"))
    return [node.name for node in module.body if isinstance(node, ast.FunctionDef)]


def normalize_workload(workload, device):
    """Reset the fields in which the contenders of one case may differ."""
    if isinstance(workload, PSOWorkload):
        return replace(workload, topology=None, draws="coordinate", device=device)
    return workload


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_entry_point_names_a_function(device):
    entry_points = {pso.MEMORY_COPY_ENTRY_POINT}
    for case in list_cases(SUITES, device):
        for contender in case.contenders.values():
            entry_points.add(contender.entry_point)
            if isinstance(contender.workload, StartupWorkload):
                entry_points.add(contender.workload.entry_point)
    for entry_point in entry_points:
        module_name, function_name = entry_point.split(".")
        assert function_name in list_function_names(module_name), entry_point


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_contenders_of_a_case_have_equal_workloads(device):
    for case in list_cases(SUITES.keys() - {"startup"}, device):
        workloads = [contender.workload for contender in case.contenders.values()]
        assert len({normalize_workload(workload, device) for workload in workloads}) == 1
        if any("pyswarms" in column for column in case.contenders):
            assert workloads[0].dtype == "float64"


def test_rollout_case_converts_seconds_to_step_rate():
    case = SUITES["rollouts"]("cpu")[0].cases[0]
    assert case.convert_seconds(1e-3) == pytest.approx(10)  # 50 policies × 200 steps


def test_pso_case_converts_seconds_to_iteration_time():
    case = SUITES["pso"]("cpu")[0].cases[0]
    assert case.convert_seconds(0.005) == pytest.approx(5)  # 1,000 iterations


def test_memory_traffic_case_converts_seconds_to_bandwidth_percentage(monkeypatch):
    copy_timing = Timing(seconds=20 * 2**30 / 1e12)  # 1 TB/s
    monkeypatch.setattr(pso, "measure_contender", lambda *_: copy_timing)
    case = SUITES["pso"]("cuda")[1].cases[0]
    assert case.convert_seconds(0.4) == pytest.approx(50)  # 5 passes × 40 MB × 1,000 iterations in 0.4 s
