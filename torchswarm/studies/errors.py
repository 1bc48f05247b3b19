"""The error that the command line prints as one line."""


class RunError(Exception):
    """A failure that is fully explained by the message, and is therefore shown without a traceback."""


def collapse_whitespace(message: str) -> str:
    """Return a library's multi-line `message` as one line."""
    return " ".join(message.split())
