"""The disk cache of compiled kernels. A key is a hash of a kernel's inputs, and an entry has a checksum.

The directory holds executable code, so it is used only if it belongs to the user or to root, and no other
user can write to it. A damaged or unwritable cache only causes recompilation.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import logging
import os
import stat
from pathlib import Path

from torchswarm.storage import atomic_write

log = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The compiler, the custom kernels of other packages, and the code that fits trace only after a cache miss.
_CODE_GENERATOR_PATTERNS = ("compiler/**/*.py", "**/cpu/*.py", "**/cuda/*.py", "fitting/*.py")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEY_LENGTH = 32  # hexadecimal digits


@functools.cache
def get_cache_directory() -> Path:
    """Returns `$TORCHSWARM_CACHE`, or by default "torchswarm" in the user's cache directory."""
    if configured_directory := os.environ.get("TORCHSWARM_CACHE"):
        return Path(configured_directory).absolute()
    user_cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache_directory, "torchswarm").absolute()


def find_code_generators() -> list[Path]:
    """Returns the source files of all the modules that generate kernel code."""
    return sorted({path for pattern in _CODE_GENERATOR_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern)})


@functools.cache
def compute_source_digest() -> bytes:
    """Returns a hash of the code generators, so that a change to one of them invalidates every entry."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in find_code_generators())).digest()


def compute_key(description: str) -> str:
    """Returns the key of the kernel that `description` identifies."""
    return hashlib.sha256(compute_source_digest() + description.encode()).hexdigest()[:_KEY_LENGTH]


def read_entry(key: str) -> bytes | None:
    """Returns the stored bytes, if their checksum matches and no other user can have written them."""
    directory = get_cache_directory()
    with contextlib.suppress(OSError):
        _require_private(directory.stat())
        with (directory / key).open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read()
        if checksum == _compute_checksum(key, content):
            return content
    return None


def write_entry(key: str, content: bytes) -> bytes:
    """Stores `content` if the cache directory is private and writable, and returns `content`."""
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(directory.stat())
        with atomic_write(directory / key) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_bytes(_compute_checksum(key, content) + content)
    except OSError as error:
        _warn_once(directory, error.strerror)
    return content


def _require_private(status: os.stat_result) -> None:
    """Raises `PermissionError` if a user other than this one or root can write the file or directory."""
    if os.name != "posix":  # Windows has access control lists instead of these fields
        return
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(errno.EPERM, f"the owner is another user, with uid {status.st_uid}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        mode = stat.S_IMODE(status.st_mode)
        raise PermissionError(errno.EPERM, f"mode {mode:o} gives other users write access; expected 700")


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@functools.cache
def _warn_once(directory: Path, reason: str | None) -> None:
    log.warning("Kernels can't be cached in %s (%s): set TORCHSWARM_CACHE to cache them.", directory, reason)
