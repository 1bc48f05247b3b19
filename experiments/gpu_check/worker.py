"""A child process of the check: `python -m experiments.gpu_check.worker JOB DEVICE OUTPUT_DIRECTORY`."""

import subprocess
import sys
import traceback
from pathlib import Path

import torch

from experiments.benchmark import precompile
from experiments.benchmark.machine import describe_machine
from experiments.gpu_check import report
from experiments.gpu_check.benchmarks import Benchmark, build_benchmarks
from experiments.gpu_check.device_state import disable_first_use_check, is_context_corrupted
from experiments.gpu_check.work_queue import claim_item
from torchswarm.storage import atomic_write


def main(job: str, device: str, output_directory: Path) -> None:
    """`job` is "machine", "compile" or the name of a benchmark."""
    disable_first_use_check()
    if job == "machine":
        _save_machine_description(device, output_directory)
    elif job == "compile":
        _compile_contenders(device, output_directory)
    else:
        run_benchmark(build_benchmarks(device)[job], report.get_section_path(output_directory, job))


def run_benchmark(benchmark: Benchmark, section_path: Path) -> None:
    """Measure each row, and after each one rewrite the table in `section_path`."""
    rows = []
    for case in benchmark.table.cases:
        print(f"measuring {case.label}", flush=True)
        rows.append(case.measure_row())
        with atomic_write(section_path) as temporary_path:
            temporary_path.write_text(benchmark.format_table(benchmark.table, rows), encoding="utf-8")


def _save_machine_description(device: str, output_directory: Path) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU; --device cpu rehearses the check without one")
    description = f"{describe_machine(device)}\n- Commit: {_describe_commit()}"
    report.get_section_path(output_directory, "machine").write_text(description, encoding="utf-8")
    (output_directory / report.WORKER_COUNT_FILE).write_text(str(precompile.count_workers(device)))


def _describe_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _compile_contenders(device: str, output_directory: Path) -> None:
    """Fill the disk caches, in the order of the benchmarks. Several processes share the work."""
    contenders = [
        contender
        for benchmark in build_benchmarks(device).values()
        for case in benchmark.table.cases
        for contender in case.contenders.values()
    ]
    for index, contender in enumerate(contenders):
        if not claim_item(output_directory / "compile_queue", index):
            continue
        print(f"compiling {contender}", flush=True)
        try:
            precompile.compile_variants(contender)
        except Exception:  # the exception recurs, and is reported, when the contender is timed
            traceback.print_exc()
            if is_context_corrupted():
                raise


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
