"""A sweep's output directory: the job records, stored before the first job starts, and the shared sources."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import filelock

from torchswarm.studies.config.schema import Config
from torchswarm.studies.errors import RunError
from torchswarm.studies.store import layout
from torchswarm.studies.store.job_records import JobRecord, list_job_directories, read_json, write_json
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.studies.store.run_directory import RESUME_FILES, RunDirectory, RunOrigin, serialize_config
from torchswarm.studies.store.source_checksums import Checksums, SourceTracker


@dataclass
class PlannedJob:
    """One job of a sweep. `config` and `origin` are None if the job's config is invalid."""

    output_directory: Path
    config: Config | None = None
    origin: RunOrigin | None = None
    error: str | None = None  # why the job has no config, or why the job failed
    overrides: list[str] = field(default_factory=list)


class SweepDirectory(OutputDirectory):
    """The output directory of a sweep, which by default contains the directories of the jobs."""

    @classmethod
    def from_job(cls, job_directory: Path, origin: RunOrigin) -> Self | None:
        """Return the job's sweep, or None for a single run and for a job that was moved out of its sweep."""
        if origin.sweep is None:
            return None
        path = Path(os.path.normpath(job_directory / origin.sweep))
        return cls(path) if (path / layout.SWEEP_CONFIG_FILE).is_file() else None

    @property
    def wandb_outage_path(self) -> Path:
        return self.path / layout.WANDB_OUTAGE_FILE

    @property
    def _checksums_path(self) -> Path:
        return self.metadata_path / "sources.json"

    def check_usable(self, jobs: Sequence[PlannedJob]) -> None:
        """Raise `RunError` for a run directory, or if Hydra or a job would replace an unmanaged file."""
        if (self.path / layout.RUN_INFO_FILE).exists():
            raise RunError(f"{self.path} is a single run's directory: choose another directory for a sweep")
        self.check_names_available([layout.SWEEP_CONFIG_FILE])
        for job in jobs:
            RunDirectory(job.output_directory).check_usable()

    def start_sweep(self, jobs: Sequence[PlannedJob], overwrite: bool) -> None:
        """Store the records of `jobs`.

        With `overwrite`, the runs of an earlier sweep are removed. Otherwise each must be one of `jobs`.
        """
        has_earlier_sweep = (self.path / layout.SWEEP_CONFIG_FILE).exists()
        earlier_paths = list_job_directories(self.path) if has_earlier_sweep else []
        job_paths = dict.fromkeys([*earlier_paths, *(job.output_directory for job in jobs)])
        existing_runs = [
            run for run in map(RunDirectory, job_paths) if layout.RUN_INFO_FILE in run.list_managed_files()
        ]
        if overwrite:
            _remove_runs(existing_runs, jobs)
        else:
            self._check_continuation(existing_runs, jobs)
        if overwrite or earlier_paths:  # the report on the earlier jobs is out of date
            self.remove_managed_files(self.list_managed_files() - {layout.SWEEP_CONFIG_FILE})
        if overwrite or not existing_runs:
            self._checksums_path.unlink(missing_ok=True)
        self.clear_wandb_outage()
        shutil.rmtree(self.path / layout.JOBS_DIRECTORY, ignore_errors=True)
        for job_number, job in enumerate(jobs):
            self.save_job(job_number, job)

    def clear_wandb_outage(self) -> None:
        """Make the next job try to reach W&B again."""
        self.wandb_outage_path.unlink(missing_ok=True)

    def build_job_record(self, job: PlannedJob) -> JobRecord:
        return {
            "folder": os.path.relpath(job.output_directory, self.path),
            "config": serialize_config(job.config) if job.config else None,
            "origin": asdict(job.origin) if job.origin else None,
            "error": job.error,
            "overrides": job.origin.overrides if job.origin else job.overrides,
        }

    def save_job(self, job_number: int, job: PlannedJob) -> None:
        write_json(self._get_record_path(job_number), self.build_job_record(job))

    def save_job_error(self, job_number: int, message: str) -> None:
        path = self._get_record_path(job_number)
        if path.exists():  # release 0.1.0 stored no job records
            write_json(path, read_json(path) | {"error": message})

    def load_source_checksums(self) -> Checksums:
        return read_json(self._checksums_path) if self._checksums_path.exists() else {}

    def add_source_checksums(self, checksums: Checksums) -> None:
        """Store the checksums of new sources. Later jobs are compared with each source's first checksum."""
        self.metadata_path.mkdir(exist_ok=True)
        with filelock.FileLock(self.metadata_path / "sources.lock"):
            write_json(self._checksums_path, checksums | self.load_source_checksums())

    def _get_record_path(self, job_number: int) -> Path:
        return self.path / layout.JOBS_DIRECTORY / f"{job_number}.json"

    def _check_continuation(self, existing_runs: Sequence[RunDirectory], jobs: Sequence[PlannedJob]) -> None:
        """Raise `RunError` unless each started run is one of `jobs`, and some job is unfinished."""
        advice = "Choose another directory, or add overwrite=true to replace that sweep."
        configs = {job.output_directory: job.config for job in jobs}
        for run in existing_runs:
            config = configs.get(run.path)
            if run.is_started and (config is None or not run.matches_config(config)):
                raise RunError(f"{run.path} contains a job of another sweep. {advice}")
        if jobs and all(RunDirectory(job.output_directory).is_finished for job in jobs):
            raise RunError(f"{self.path} contains a finished sweep. {advice}")


def _remove_runs(runs: Sequence[RunDirectory], new_jobs: Sequence[PlannedJob]) -> None:
    """Remove the files of all `runs`, or of none if a run is locked or has a file that `new_jobs` read."""
    sources = SourceTracker()
    sources.add_from_config([asdict(job.config) for job in new_jobs if job.config])
    with ExitStack() as locks:
        for run in runs:
            locks.enter_context(run.hold_lock("run"))  # a Slurm job can outlive its launcher
            run.check_clearable(sources.checksums)
        for run in runs:
            run.remove_outputs()
            run.remove_managed_files(RESUME_FILES)
    for run in runs:
        if list(run.path.iterdir()) == [run.metadata_path]:
            shutil.rmtree(run.metadata_path)
            run.path.rmdir()
