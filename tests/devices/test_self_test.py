"""Tests of the GPU self-test, with child processes that simulate the failures of a GPU."""

import time
from typing import NamedTuple

import pytest
import torch

import torchswarm as ts
from tests.devices.fake_gpu import CPU, GPU
from torchswarm.compiler.runtime import cache, dispatch
from torchswarm.devices import selection, self_test

pytest.importorskip("triton")

SECONDS_PER_DAY = 24 * 3600


class SelfTestOutcome(NamedTuple):
    fault: str | None
    started_child: bool


PASSED_IN_CHILD = SelfTestOutcome(fault=None, started_child=True)
PASSED_FROM_CACHE = SelfTestOutcome(fault=None, started_child=False)


@pytest.fixture
def run_self_test(unchecked_gpu, clear_device_caches, monkeypatch, tmp_path):
    """A function that runs the self-test as a new process would, with `code` instead of the comparison."""
    marker_file = tmp_path / "child_started"
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)

    def run_with_code(code=""):
        clear_device_caches()
        marker_file.unlink(missing_ok=True)
        script = f"open({str(marker_file)!r}, 'w'); {code}"
        monkeypatch.setattr(self_test, "_COMPARISON_ARGUMENTS", ("-Sc", script))
        fault = self_test.find_triton_fault(GPU)
        return SelfTestOutcome(fault, marker_file.exists())

    return run_with_code


def test_success_is_cached_until_the_hardware_or_software_changes(run_self_test, monkeypatch):
    assert run_self_test() == PASSED_IN_CHILD
    assert run_self_test() == PASSED_FROM_CACHE
    assert dispatch.get_backend(GPU) == "triton"
    assert dispatch.resolve_device("auto") == GPU
    with ts.use_backend("llvm"):
        assert dispatch.resolve_device("auto") == CPU

    changes = {
        "torch.cuda.get_device_name": lambda device: "Another GPU",
        "torchswarm.devices.self_test._get_driver_version": lambda: (1, ""),
        "triton.__version__": "9",
        "torch.__version__": "9",
        "shutil.which": lambda name: "/another/compiler",
    }
    for target, value in changes.items():
        monkeypatch.setattr(target, value)
        assert run_self_test() == PASSED_IN_CHILD, target


@pytest.mark.parametrize(
    ("code", "reason", "is_retried"),
    [
        ("raise RuntimeError('Failed to find C compiler')", "C compiler", True),
        ("import os; os.kill(os.getpid(), 9)", "status -9", True),
        (
            f"print('a swarm differs'); raise SystemExit({self_test.MISMATCH_EXIT_CODE})",
            "a swarm differs",
            False,
        ),
    ],
    ids=["exception", "killed", "mismatch"],
)
def test_failure_is_logged_and_a_fallback_runs(run_self_test, code, reason, is_retried, caplog, monkeypatch):
    assert reason in run_self_test(code).fault
    monkeypatch.setattr(selection, "_OPERATIONS_PER_COORDINATE", 10**12)
    for device, expected_device, message in [("auto", CPU, "takes the CPU"), ("cuda", GPU, "with eager")]:
        caplog.clear()
        result = ts.minimize(
            ts.functions.sphere, [(-1, 1)] * 2, iterations=2, topology="local", device=device
        )
        assert result.success
        assert result.x.device == expected_device
        assert message in caplog.text
        assert reason in caplog.text
    assert run_self_test().started_child == is_retried


def test_failure_in_any_shard_is_reported(run_self_test, monkeypatch):
    monkeypatch.setattr(self_test, "get_usable_thread_count", lambda: 6)
    fail_in_shard_2 = "import sys; print('case', *sys.argv[2:]); sys.exit(int(sys.argv[2] == '2'))"
    assert "case 2 3" in run_self_test(fail_in_shard_2).fault


def test_timeout_is_cached_until_it_expires(run_self_test, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "_TIMEOUT_SECONDS", 0.2)
        assert "did not end" in run_self_test("import time; time.sleep(60)").fault
    assert "did not end" in run_self_test().fault

    future_time = time.time() + 2 * SECONDS_PER_DAY
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert run_self_test() == PASSED_IN_CHILD


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("torch.version.hip", "6.2", "ROCm"),
        ("torch.cuda.get_device_capability", lambda device: (6, 1), "capability 7.0, not 6.1"),
        ("torch.cuda.get_device_name", lambda device: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_unsupported_gpu_is_rejected_without_a_child_process(
    run_self_test, monkeypatch, target, value, reason
):
    monkeypatch.setattr(target, value)
    outcome = run_self_test()
    assert reason in outcome.fault
    assert not outcome.started_child


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"expires": "never"}'])
def test_corrupt_cache_entry_is_ignored(run_self_test, tmp_path, content):
    run_self_test()
    next(tmp_path.glob("cuda_check_*")).write_bytes(content)
    assert run_self_test() == PASSED_IN_CHILD


def test_real_comparison_reports_a_launch_failure(unchecked_gpu, monkeypatch, tmp_path):
    """The launch fails because the child process has no fake GPU."""
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    assert "a formula raised" in self_test.find_triton_fault(GPU)
    assert not list(tmp_path.iterdir())
    assert ts.functions.sphere(torch.ones(2, device=GPU)) == 2
