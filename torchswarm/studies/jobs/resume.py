"""`resume=DIRECTORY`: continues a run, or the jobs of a sweep, from the stored files.

Hydra is bypassed, as Hydra would create a new output directory and compose files that may have changed.

A sweep's unfinished jobs run sequentially, with their stored configs, threads and GPUs. To use the launcher
instead, repeat the sweep's command with `hydra.sweep.dir=DIRECTORY`, including every job that has started.
After a damaged checkpoint is deleted, only that part of the run is repeated.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from torchswarm.studies.config import files
from torchswarm.studies.config.loading import load_stored_config
from torchswarm.studies.config.schema import EXECUTION_KEYS, Config
from torchswarm.studies.config.validation import wrap_config_errors
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.job import Job
from torchswarm.studies.jobs.planning import plan_sweep
from torchswarm.studies.jobs.process_state import change_directory_if_exists
from torchswarm.studies.jobs.sweep import write_comparison
from torchswarm.studies.store import layout
from torchswarm.studies.store.job_records import JobRecord, load_job_records
from torchswarm.studies.store.run_directory import RunDirectory, RunOrigin
from torchswarm.studies.store.sweep_directory import PlannedJob, SweepDirectory
from torchswarm.studies.trials.release_0_1 import add_ppo_defaults_of_0_1

_RESUME_PREFIX = "resume="
_OVERRIDABLE_KEYS = [key for key in EXECUTION_KEYS if key not in ("resume", "overwrite")]


def is_resume_command(arguments: Sequence[str]) -> bool:
    return any(argument.lstrip("+").startswith(_RESUME_PREFIX) for argument in arguments)


def run_resume_command(arguments: Sequence[str]) -> None:
    """Resume the run or the sweep that the command-line `arguments` name."""
    directory, overrides = _parse_arguments(arguments)
    if (directory / layout.SWEEP_CONFIG_FILE).is_file():
        _resume_sweep(SweepDirectory(directory), overrides)
    else:
        _resume_run(RunDirectory(directory), overrides)


def _parse_arguments(arguments: Sequence[str]) -> tuple[Path, list[str]]:
    """Return the directory to resume, and the other overrides."""
    overrides = [argument.lstrip("+") for argument in arguments]
    resume_argument = next(override for override in overrides if override.startswith(_RESUME_PREFIX))
    overrides.remove(resume_argument)
    for override in overrides:
        top_level_key = override.partition("=")[0].partition(".")[0]
        if top_level_key not in _OVERRIDABLE_KEYS:
            raise RunError(
                f"{override} cannot be given with resume, which accepts only {', '.join(_OVERRIDABLE_KEYS)}"
            )
    directory = Path(resume_argument.removeprefix(_RESUME_PREFIX).strip("'\""))
    return directory.expanduser().resolve(), overrides


def _resume_run(run: RunDirectory, overrides: list[str]) -> None:
    if not run.is_started:
        raise RunError(f"resume={run.path} is not a run directory: {layout.CONFIG_FILE} is missing")
    origin = run.load_origin()
    if run.is_finished:
        print(f"{run.path} has already finished.")
        return
    config = _merge_overrides(run.load_config(), overrides)
    _run_job(config, run, origin, is_resuming=True)


def _merge_overrides(stored_config: DictConfig | ListConfig, overrides: list[str]) -> Config:
    with wrap_config_errors(""):
        values = OmegaConf.to_container(OmegaConf.merge(stored_config, OmegaConf.from_dotlist(overrides)))
    config = load_stored_config(add_ppo_defaults_of_0_1(values))
    config.overwrite = False
    return config


def _run_job(config: Config, run: RunDirectory, origin: RunOrigin, *, is_resuming: bool) -> None:
    with change_directory_if_exists(origin.cwd):  # paths in the config are relative to that directory
        Job(config, run.path, origin, is_resuming=is_resuming).run()


def _resume_sweep(sweep: SweepDirectory, overrides: list[str]) -> None:
    """Run the sweep's unfinished jobs one after another, and rewrite the sweep's report."""
    if layout.SWEEP_CONFIG_FILE not in sweep.list_managed_files() and not load_job_records(sweep.path):
        raise RunError(f"resume={sweep.path} is not the directory of a torchswarm sweep")
    failure_count = 0
    with sweep.hold_lock("run"):
        sweep.clear_wandb_outage()
        records = load_job_records(sweep.path) or _rebuild_job_records(sweep)
        for job_number, record in enumerate(records):
            try:
                _resume_sweep_job(sweep, record, overrides)
            except RunError as error:
                print(f"error in job {record['folder']}: {error}", file=sys.stderr)
                sweep.save_job_error(job_number, str(error))
                failure_count += 1
        write_comparison(sweep)
    if failure_count:
        raise RunError(f"{failure_count} of the {len(records)} jobs in {sweep.path} did not finish")


def _resume_sweep_job(sweep: SweepDirectory, record: JobRecord, overrides: list[str]) -> None:
    run = RunDirectory((sweep.path / record["folder"]).resolve())
    if run.is_started:
        _resume_run(run, overrides)
    elif record["config"] is None:
        raise RunError(record["error"])
    else:
        config = _merge_overrides(OmegaConf.create(record["config"]), overrides)
        _run_job(config, run, RunOrigin(**record["origin"]), is_resuming=False)


def _rebuild_job_records(sweep: SweepDirectory) -> list[JobRecord]:
    """Compose the jobs from the stored command line, for release 0.1.0, which stored no job records."""
    sweep_config: Any = OmegaConf.load(sweep.path / layout.SWEEP_CONFIG_FILE)
    with change_directory_if_exists(sweep_config.hydra.runtime.cwd):
        loader = files.create_config_loader(files.get_user_directories(sweep_config.hydra))
        jobs, _ = plan_sweep(sweep_config, loader, sweep.path)
    if any(_was_started_with_other_config(job) for job in jobs):
        for job in jobs:
            job.config = None
            job.error = "the job was never started, and the sweep's config files changed since the launch"
    return [sweep.build_job_record(job) for job in jobs]


def _was_started_with_other_config(job: PlannedJob) -> bool:
    run = RunDirectory(job.output_directory)
    return run.is_started and (job.config is None or not run.matches_config(job.config))
