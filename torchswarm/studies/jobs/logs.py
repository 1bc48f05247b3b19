"""Sends torchswarm's log records to the console and to a run's log file."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tqdm import tqdm

from torchswarm.compiler.runtime import dispatch

Redactor = Callable[[str], str]  # replaces the secrets in a text


def log_to_console(redact_text: Redactor) -> AbstractContextManager[None]:
    """Return a context in which records of level INFO and above are printed."""
    return _attach_handler(_ConsoleHandler(), _RedactingFormatter("%(message)s", redact_text))


def log_to_file(path: Path, redact_text: Redactor) -> AbstractContextManager[None]:
    """Return a context in which records of level INFO and above are appended to `path`."""
    formatter = _RedactingFormatter("%(asctime)s %(levelname)s %(message)s", redact_text)
    return _attach_handler(logging.FileHandler(path, encoding="utf-8"), formatter)


class _ConsoleHandler(logging.Handler):
    """Prints each record above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        encoding = sys.stdout.encoding or "utf-8"  # a Windows pipe may be unable to encode "−"
        tqdm.write(self.format(record).encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()


class _RedactingFormatter(logging.Formatter):
    """Redacts warnings and errors, which may quote the user's code. Other records have names and results."""

    def __init__(self, template: str, redact_text: Redactor) -> None:
        super().__init__(template)
        self._redact_text = redact_text

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return self._redact_text(text) if record.levelno >= logging.WARNING else text


def _should_log(record: logging.LogRecord) -> bool:
    """Drop the compiler's once-per-process INFO record about the backend, which each job logs itself."""
    return record.name != dispatch.log.name or record.levelno > logging.INFO


@contextmanager
def _attach_handler(handler: logging.Handler, formatter: logging.Formatter) -> Iterator[None]:
    logger = logging.getLogger("torchswarm")
    previous_level = logger.level
    previous_propagate = logger.propagate
    handler.setFormatter(formatter)
    handler.addFilter(_should_log)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
