"""The JSON files in which a sweep records its jobs."""

import json
from pathlib import Path
from typing import Any

from torchswarm.storage import atomic_write
from torchswarm.studies.errors import RunError
from torchswarm.studies.store import layout

# The keys are "folder" (relative to the sweep directory), "config" (YAML), "origin", "error" and "overrides".
# "config" and "origin" are None for a job with an invalid config.
JobRecord = dict[str, Any]


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. Raises `RunError` if the content is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from error


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def list_job_record_files(sweep_directory: Path) -> list[Path]:
    """Return the paths of the sweep's job records, ordered by job number."""
    paths = (sweep_directory / layout.JOBS_DIRECTORY).glob("[0-9]*.json")
    return sorted(paths, key=lambda path: int(path.stem))


def load_job_records(sweep_directory: Path) -> list[JobRecord]:
    """Return the sweep's job records, ordered by job number."""
    return [read_json(path) for path in list_job_record_files(sweep_directory)]


def get_job_overrides(record: JobRecord, records: list[JobRecord]) -> list[str]:
    """Return the overrides of the job `record` that are not common to all `records`."""
    common_overrides = set.intersection(*(set(_get_all_overrides(other)) for other in records))
    return [item.lstrip("+") for item in _get_all_overrides(record) if item not in common_overrides]


def _get_all_overrides(record: JobRecord) -> list[str]:
    # Release 0.2.0 stored the overrides only in the origin, which a job with an invalid config lacks.
    return (record["origin"] or record).get("overrides", [])


def list_job_directories(directory: Path) -> list[Path]:
    """Return the directories of a sweep's jobs, or the subdirectories if `directory` has no job records.

    Subdirectories with numeric names come last, in numeric order.
    """
    records = load_job_records(directory)
    if records:
        return [directory / record["folder"] for record in records]
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    report_directories = (layout.FIGURES_DIRECTORY, layout.TABLES_DIRECTORY)
    subdirectories = [
        path
        for path in directory.iterdir()
        if path.is_dir() and path.name not in report_directories and not path.name.startswith(".")
    ]
    return sorted(subdirectories, key=_get_sort_key)


def _get_sort_key(path: Path) -> tuple[int, str]:
    job_number = int(path.name) if path.name.isdecimal() else -1
    return job_number, path.name
