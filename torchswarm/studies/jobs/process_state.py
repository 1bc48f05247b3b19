"""Context managers that temporarily change the state of the process."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path


@contextlib.contextmanager
def set_default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set those environment variables in `defaults` that are not set already."""
    added_variables = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            os.environ.pop(name, None)


@contextlib.contextmanager
def extend_import_path(directories: Sequence[str]) -> Iterator[None]:
    """Append `directories` to `sys.path`."""
    previous_path = sys.path.copy()
    sys.path += [directory for directory in directories if directory not in previous_path]
    try:
        yield
    finally:
        sys.path[:] = previous_path


def change_directory_if_exists(directory: str) -> contextlib.AbstractContextManager[None]:
    """Make `directory` the working directory, unless `directory` was moved or deleted."""
    return contextlib.chdir(directory if Path(directory).is_dir() else ".")
