"""Run the CUDA tests and the GPU benchmark in under 8 minutes, and print a report to paste into an issue."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from experiments.benchmark.contenders import enable_jax_cache
from experiments.gpu_check import report
from experiments.gpu_check.supervisor import REPOSITORY_ROOT, Stage, StageResult, get_log_path, run_stages

# The timeout of each stage in seconds, in the order of execution. The sum leaves 15 s of the 8 minutes for
# starting and killing processes. The "tests" stage also compiles the kernels of the later stages.
TIMEOUT_SECONDS = {
    "machine": 40,
    "tests": 190,
    "searches": 65,
    "rollouts": 30,
    "wide_searches": 85,
    "pso": 35,
    "fits": 20,
}

_TEST_SELECTIONS = {"cuda": ["tests/cuda", "-m", "cuda"], "cpu": ["tests/cuda/test_graphs.py"]}


def main(argv: Sequence[str] | None = None) -> None:
    start_time = time.monotonic()
    arguments = _parse_arguments(argv)
    output_directory = _create_output_directory(arguments.output)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # lets the supervisor kill the children
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        _set_child_environment(Path(cache_directory))
        results = _run_check(arguments.device, output_directory, start_time)

    print(f"The logs and report.md are in {output_directory}. Paste the following text:\n", file=sys.stderr)
    print(report.build_report(results, output_directory))
    is_complete = len(results) == len(TIMEOUT_SECONDS)
    if not is_complete or any(exit_code != 0 for result in results for exit_code in result.exit_codes):
        sys.exit(1)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.gpu_check", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the check at tiny sizes"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIRECTORY",
        help="an empty or new directory for the logs and partial results (default: a new one in outputs/)",
    )
    return parser.parse_args(argv)


def _create_output_directory(output_directory: Path | None) -> Path:
    if output_directory is None:
        output_directory = REPOSITORY_ROOT / "outputs" / time.strftime("gpu_check_%Y%m%d_%H%M%S")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot create --output {output_directory}: {error.strerror}")
    if any(output_directory.iterdir()):
        sys.exit(f"error: --output {output_directory} is not empty")
    return output_directory.resolve()


def _set_child_environment(cache_directory: Path) -> None:
    enable_jax_cache(str(cache_directory / "jax"))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # The tests replace HOME, which would give each of their processes its own Triton cache.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


def _run_check(device: str, output_directory: Path, start_time: float) -> list[StageResult]:
    """Run the stages until the last one or Ctrl-C, and rewrite report.md after each."""
    machine_stage = _build_worker_stage("machine", device, output_directory)
    results = list(run_stages([machine_stage], output_directory, start_time))
    worker_count_path = output_directory / report.WORKER_COUNT_FILE
    if not worker_count_path.exists():
        if results[0].exit_codes == [None]:
            sys.exit(f"error: initializing torch and {device} took over {machine_stage.timeout_seconds} s")
        sys.exit(f"error: {report.read_last_line(get_log_path(output_directory, 'machine', 0))}")

    stages = [_build_test_stage(device, output_directory, int(worker_count_path.read_text()))]
    for name in TIMEOUT_SECONDS:
        if name not in ("machine", "tests"):
            stages.append(_build_worker_stage(name, device, output_directory))
    print(f"Running for at most 8 minutes. Partial results are in {output_directory}.", file=sys.stderr)
    try:
        for result in run_stages(stages, output_directory, start_time + machine_stage.timeout_seconds):
            results.append(result)
            print(report.describe_stage(result, output_directory), file=sys.stderr, flush=True)
            text = report.build_report(results, output_directory)
            (output_directory / "report.md").write_text(f"{text}\n", encoding="utf-8")
    except KeyboardInterrupt:
        print("Interrupted: the report covers only the finished stages.", file=sys.stderr)
    return results


def _build_worker_command(job: str, device: str, output_directory: Path) -> list[str]:
    return [sys.executable, "-m", "experiments.gpu_check.worker", job, device, str(output_directory)]


def _build_worker_stage(name: str, device: str, output_directory: Path) -> Stage:
    return Stage(name, [_build_worker_command(name, device, output_directory)], TIMEOUT_SECONDS[name])


def _build_test_stage(device: str, output_directory: Path, worker_count: int) -> Stage:
    """Half of the workers run tests while the others compile, as neither is timed."""
    test_command = [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"),
        *("-p", "no:cacheprovider", "-p", "experiments.gpu_check.pytest_plugin"),
        f"--gpu-check-output={output_directory}",
        *_TEST_SELECTIONS[device],
    ]
    compile_command = _build_worker_command("compile", device, output_directory)
    commands = [test_command, compile_command] * max(1, (worker_count + 1) // 2)
    return Stage("tests", commands, TIMEOUT_SECONDS["tests"])


if __name__ == "__main__":
    main()
