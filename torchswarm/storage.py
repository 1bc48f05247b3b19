"""Versioned files of tensors and plain values. Writing is atomic, and reading never runs code."""

from __future__ import annotations

import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torchswarm.trees import map_tree

PathLike = str | os.PathLike[str]

# The current version of each file format.
FORMAT_VERSIONS = {"swarm": 5, "policy": 4, "controller": 3, "checkpoint": 5}

# Converts a file's content from one version of its format to the next.
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` once the file is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_file(path: PathLike, format_name: str, content: dict[str, Any]) -> None:
    """Writes `content` atomically, in the current version of the format `format_name`."""
    header = {"format": f"torchswarm.{format_name}", "version": FORMAT_VERSIONS[format_name]}
    content = map_tree(_copy_tensor_to_cpu, content)
    with atomic_write(Path(path)) as temporary_path, temporary_path.open("xb") as file:
        torch.save(header | content, file)


def _copy_tensor_to_cpu(value: object) -> object:
    """Always copies a tensor, because `torch.save` would store the whole base of a view."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return value


def load_file(
    path: PathLike, format_name: str, upgrades: Mapping[int, Upgrade] | None = None
) -> dict[str, Any]:
    """Returns the content that `save_file` wrote, converted to the current version of the format.

    `upgrades[v]` converts version v to version v + 1. Raises `ValueError` if the file is damaged, has another
    format, or comes from a newer release.
    """
    content = _read_archive(path, format_name)
    stored_format = content.pop("format", None) if isinstance(content, dict) else None
    if stored_format != f"torchswarm.{format_name}":
        raise ValueError(f"{path} is not a torchswarm {format_name} file (its format is {stored_format!r})")

    stored_version = content.pop("version", None)
    current_version = FORMAT_VERSIONS[format_name]
    if stored_version not in range(1, current_version + 1):
        raise ValueError(
            f"{path} is in version {stored_version} of its format; this release reads up to {current_version}"
        )
    upgrades = upgrades or {}
    try:
        for version in range(stored_version, current_version):
            content = upgrades[version](content)
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return dict(content)


def _read_archive(path: PathLike, format_name: str) -> Any:
    """Verifies the file's checksums, which `torch.load` does not, and returns the stored object."""
    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile("a checksum does not match")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise almost any exception
            raise ValueError(f"{path} is damaged, or is not a torchswarm {format_name} file") from error
