"""Reads, writes and removes the checkpoint files of a run.

File 0 marks the run as unfinished, and file N holds the state of the run's Nth task.

A file's keys are `experiment` (the config), `unit` (the agent, or the task and method), `state` and
`devices`. Resuming also reads `config.yaml` and `run.json`.
"""

from functools import partial
from pathlib import Path
from typing import Any

from torchswarm import storage
from torchswarm.api import serialization
from torchswarm.studies.errors import RunError
from torchswarm.studies.store import layout
from torchswarm.studies.store.output_directory import remove_if_empty

# The keys are "experiment" (the config's `result_keys`), "unit" (the task's name), "state" and "devices".
Checkpoint = dict[str, Any]

_PARTIAL_FILE_PATTERN = ".[0-9][0-9][0-9][0-9]*.pt*.part"  # left by a process that was killed while saving


def get_checkpoint_path(run_directory: Path, number: int) -> Path:
    return run_directory / layout.CHECKPOINT_DIRECTORY / f"{number:04}.pt"


def list_checkpoint_files(run_directory: Path) -> list[Path]:
    paths = (run_directory / layout.CHECKPOINT_DIRECTORY).glob("????*.pt")
    return sorted(path for path in paths if path.stem.isdecimal())


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    storage.save_file(path, "checkpoint", checkpoint)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint of any version. Raises `RunError` if the file is unreadable."""
    migrations = {
        version: partial(_migrate_checkpoint, migrate_swarm)
        for version, migrate_swarm in serialization.MIGRATIONS.items()
    }
    try:
        return storage.load_file(path, "checkpoint", migrations)
    except (ValueError, OSError) as error:
        raise RunError(
            f"{error}. The file was kept; delete the file to redo that part of the run."
        ) from error


def remove_checkpoints(run_directory: Path, paths: list[Path]) -> None:
    """Remove `paths` and any partially written checkpoints, but no other file in the checkpoint directory."""
    directory = run_directory / layout.CHECKPOINT_DIRECTORY
    for path in [*directory.glob(_PARTIAL_FILE_PATTERN), *paths]:
        path.unlink(missing_ok=True)
    remove_if_empty(directory)


def _migrate_checkpoint(migrate_swarm: storage.Upgrade, checkpoint: Checkpoint) -> Checkpoint:
    """Convert `checkpoint` to the next version. The versions differ only in the format of a running swarm."""
    batch = checkpoint["state"].get("batch")
    if batch and "swarm" in batch:
        batch["swarm"] = migrate_swarm(batch["swarm"])
    return checkpoint
