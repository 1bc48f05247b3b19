"""Output directories, in which torchswarm replaces and removes only the files that torchswarm wrote.

Each directory has a list of the files written, with their SHA-256 digests. A file is *managed* while its
digest is in that list, so a user's file is safe even if it has the name of an output file.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from torchswarm.storage import atomic_write
from torchswarm.studies.errors import RunError
from torchswarm.studies.store import layout, release_0_1

_NO_DIGEST = "not a file"  # for a missing path, a directory or a symbolic link


class _FileEntry(NamedTuple):
    name: str
    digest: str


class OutputDirectory:
    """A directory with managed files. A file's name is its relative path, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_path = path / layout.METADATA_DIRECTORY
        self._list_path = self.metadata_path / "written.txt"

    def list_managed_files(self) -> set[str]:
        """Return the names of the files that torchswarm wrote and that are unchanged."""
        entries = self._read_entries()
        names = {entry.name for entry in entries}
        return {name for name in names if self._compute_entry(name) in entries}

    def check_names_available(self, names: Iterable[str]) -> None:
        """Raise `RunError` if an unmanaged file or a directory has one of the `names`."""
        entries = self._read_entries()
        conflicts = [
            name
            for name in names
            if os.path.lexists(self.path / name) and self._compute_entry(name) not in entries
        ]
        if conflicts:
            raise RunError(
                f"{self.path} contains {', '.join(conflicts)}, which torchswarm did not write or which was "
                "modified. Nothing was replaced: move those files, or choose another output directory."
            )

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty staging directory, and on exit move each file in it atomically to this directory.

        Nothing is moved unless all of the names are available.
        """
        self.metadata_path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.metadata_path) as temporary_directory:
            staging_directory = Path(temporary_directory)
            yield staging_directory
            staged_files = {
                path.relative_to(staging_directory).as_posix(): path
                for path in sorted(staging_directory.rglob("*"))
                if path.is_file()
            }
            self.check_names_available(staged_files)
            # The list is updated first, so that a killed process cannot leave an unmanaged output file.
            self._append_entries(
                _FileEntry(name, _compute_digest(path)) for name, path in staged_files.items()
            )
            for name, path in staged_files.items():
                with atomic_write(self.path / name) as temporary_path:
                    shutil.move(path, temporary_path)

    def write_text(self, name: str, text: str) -> None:
        """Write the managed file `name` atomically."""
        with self.stage_files() as staging_directory:
            (staging_directory / name).write_text(text, encoding="utf-8")

    def mark_as_managed(self, names: Iterable[str]) -> None:
        """Treat the existing files `names` as managed, with their current content."""
        self._append_entries(self._compute_entry(name) for name in names)

    def remove_managed_files(self, names: Iterable[str]) -> None:
        """Remove the managed files among `names`, and the subdirectories that become empty."""
        for name in sorted(self.list_managed_files().intersection(names)):
            path = self.path / name
            path.unlink()
            if "/" in name:
                remove_if_empty(path.parent)

    @contextmanager
    def hold_lock(self, activity: str) -> Iterator[None]:
        """Lock the directory for `activity` ("run" or "report"), or raise `RunError` if already locked.

        The operating system releases the lock of a process that is killed.
        """
        self.metadata_path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.metadata_path / f"{activity}.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise RunError(f"{self.path} is in use by another {activity}") from None
        with lock:
            yield

    def _compute_entry(self, name: str) -> _FileEntry:
        path = self.path / name
        if not path.is_file() or path.is_symlink():
            return _FileEntry(name, _NO_DIGEST)
        return _FileEntry(name, _compute_digest(path))

    def _read_entries(self) -> set[_FileEntry]:
        """Return the valid entries of the list, which has a line "DIGEST NAME" for each version of a file."""
        if self._list_path.exists():
            entries = []
            for line in self._list_path.read_text(encoding="utf-8", errors="replace").splitlines():
                digest, _, name = line.partition(" ")
                entries.append(_FileEntry(name, digest))
        else:
            entries = [self._compute_entry(name) for name in release_0_1.list_written_files(self.path)]
        return {entry for entry in entries if entry.digest != _NO_DIGEST and _is_relative_name(entry.name)}

    def _append_entries(self, entries: Iterable[_FileEntry]) -> None:
        if self._list_path.exists():
            new_entries = set(entries) - self._read_entries()
        else:  # the first list includes the files of release 0.1.0
            new_entries = set(entries) | self._read_entries()
        self.metadata_path.mkdir(exist_ok=True)
        with self._list_path.open("a", encoding="utf-8") as file:
            # Each line starts with the newline, so that a truncated line does not corrupt the next one.
            file.write("".join(f"\n{digest} {name}" for name, digest in sorted(new_entries)))
            file.flush()
            os.fsync(file.fileno())


def remove_if_empty(directory: Path) -> None:
    """Remove `directory` if it exists and is empty."""
    with suppress(OSError):
        directory.rmdir()


def _is_relative_name(name: str) -> bool:
    """Return whether `name` is a path below the output directory."""
    return bool(name) and not Path(name).is_absolute() and ".." not in name


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        if path.name == layout.LOG_FILE:  # the log grows, so only the first line identifies the file
            return hashlib.sha256(file.readline()).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()
