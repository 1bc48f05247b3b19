"""The lines of a Markdown table."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(titles: Sequence[str]) -> str:
    return f"{format_row(titles)}\n{'|---' * len(titles)}|"
