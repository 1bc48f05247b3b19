"""Distributes a list of work items over processes that all iterate over the same list."""

from pathlib import Path


def claim_item(queue_directory: Path, index: int) -> bool:
    """Return True in exactly one of the processes that call this function with the same arguments."""
    queue_directory.mkdir(exist_ok=True)
    try:
        (queue_directory / str(index)).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
