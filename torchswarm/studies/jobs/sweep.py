"""Runs one job of a sweep, and finishes the sweep with a report on all jobs."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs import planning, resources
from torchswarm.studies.jobs.job import Job
from torchswarm.studies.report import write_sweep_report
from torchswarm.studies.store.job_records import get_job_overrides, list_job_record_files, load_job_records
from torchswarm.studies.store.run_directory import RunDirectory
from torchswarm.studies.store.sweep_directory import PlannedJob, SweepDirectory


def run_sweep_job(composed: DictConfig, hydra_config: DictConfig) -> None:
    """Run one job, and record any failure: on an exception, Hydra would skip later jobs and the report."""
    sweep = SweepDirectory(Path(os.path.abspath(Path(hydra_config.runtime.cwd, hydra_config.sweep.dir))))
    try:
        _run_with_resources(composed, hydra_config, sweep)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and "submitit" in hydra_config.launcher._target_:
            raise  # Submitit has requeued the job
        if isinstance(error, RunError):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error}"
            traceback.print_exc()
        print(f"Job {hydra_config.job.num} failed: {message}", file=sys.stderr)
        sweep.save_job_error(hydra_config.job.num, message)


def _run_with_resources(composed: DictConfig, hydra_config: DictConfig, sweep: SweepDirectory) -> None:
    output_directory = Path(hydra_config.runtime.output_dir)
    config, origin = planning.load_job(composed, hydra_config, sweep.path)
    # The output directory can differ from the planned one, for example by containing Slurm's job ID.
    sweep.save_job(hydra_config.job.num, PlannedJob(output_directory, config, origin))
    job_count = len(list_job_record_files(sweep.path)) if planning.has_fixed_jobs(hydra_config) else None
    launcher_config: Any = OmegaConf.to_container(hydra_config.launcher)
    with resources.reserve_resources(config, launcher_config, sweep.path, job_count) as allocated_config:
        Job(allocated_config, output_directory, origin).run()


def finish_sweep(sweep: SweepDirectory) -> None:
    """Write the report after all jobs have ended. Then raise `RunError` if any job is unfinished."""
    records = load_job_records(sweep.path)
    failures = []
    for job_number, record in enumerate(records):
        if RunDirectory(sweep.path / record["folder"]).is_finished:
            continue
        failures.append(f"{record['folder']} ({' '.join(get_job_overrides(record, records))})")
        if record["error"] is None:
            sweep.save_job_error(job_number, "the job's process was killed or crashed")
    write_comparison(sweep)
    if failures:
        raise RunError(
            f"{len(failures)} of the {len(records)} jobs in {sweep.path} failed: {', '.join(failures)}"
        )


def write_comparison(sweep: SweepDirectory) -> None:
    """Write the sweep's report, which the jobs' reports link to. A failure is printed, and not raised."""
    try:
        print(f"Comparison: {write_sweep_report(sweep.path).html}")
    except (RunError, ValueError, OSError) as error:
        print(f"The jobs were not compared: {error}", file=sys.stderr)
