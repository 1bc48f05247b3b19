"""Formats measured rows as Markdown tables and as CSV records."""

from collections.abc import Iterator, Sequence

from experiments.benchmark.tables import TORCHSWARM, Row, Table, uses_polynomials

CSV_FIELDS = (
    "suite",
    "table",
    "case",
    "contender",
    "figure",
    "unit",
    "seconds",
    "calls",
    "variant",
    "speedup",
    "problems",
)
_EMPTY_CELL = "–"
_MIN_COLUMN_WIDTH = 3


def format_markdown(table: Table, rows: Sequence[Row], grid: list[list[str]] | None = None) -> str:
    """Return the heading, the note, the measured values and the list of errors of `table`.

    `grid` replaces the default cells. Its first row is the header.
    """
    blocks = [
        f"### {table.title} ({table.unit})",
        table.note,
        format_grid(grid or _build_grid(table, rows)),
        _format_errors(rows),
    ]
    return "\n\n".join(block for block in blocks if block)


def build_csv_records(suite_name: str, table: Table, row: Row) -> Iterator[tuple[object, ...]]:
    """Yield one record per contender, with its fields in the order of `CSV_FIELDS`."""
    for column, timing in row.timings.items():
        speedup = row.speedup if column == TORCHSWARM else None
        yield (
            suite_name,
            table.title,
            row.label,
            column,
            row.values.get(column),
            table.unit,
            timing.seconds,
            timing.call_count,
            timing.variant,
            speedup,
            "; ".join(timing.errors),
        )


def _build_grid(table: Table, rows: Sequence[Row]) -> list[list[str]]:
    """Return the text of every cell, starting with the header."""
    columns = list(dict.fromkeys(column for row in rows for column in row.timings))
    has_second_speedup = table.summary == "speed-up" and any(map(uses_polynomials, columns))

    header = ["case", *columns]
    if table.summary is not None:
        header.append(table.summary)
    if has_second_speedup:
        header.append("without poly")

    grid = [header]
    for row in rows:
        cells = [row.label, *(format_cell(row, column) for column in columns)]
        if table.summary == "speed-up":
            cells.append(format_number(row.speedup, suffix="×"))
        elif table.summary == "excess":
            cells.append(format_number(row.excess))
        if has_second_speedup:
            cells.append(format_number(row.drop_polynomial_peers().speedup, suffix="×"))
        grid.append(cells)
    return grid


def format_cell(row: Row, column: str) -> str:
    if column in row.values:
        return format_number(row.values[column])
    if column not in row.timings:
        return _EMPTY_CELL
    return "failed" if row.timings[column].is_installed else "not installed"


def format_number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return _EMPTY_CELL
    if abs(value) >= 100:
        return f"{value:,.0f}{suffix}"
    return f"{value:.3g}{suffix}"


def format_grid(grid: list[list[str]]) -> str:
    """Return a Markdown table whose columns are padded, so that it is also readable in a terminal."""
    widths = [max(_MIN_COLUMN_WIDTH, *map(len, column)) for column in zip(*grid, strict=True)]
    label_width, *value_widths = widths
    separator = ["-" * label_width, *("-" * (width - 1) + ":" for width in value_widths)]
    header, *body = grid

    lines = []
    for label, *cells in (header, separator, *body):
        padded_cells = [label.ljust(label_width), *map(str.rjust, cells, value_widths)]
        lines.append(f"| {' | '.join(padded_cells)} |")
    return "\n".join(lines)


def _format_errors(rows: Sequence[Row]) -> str:
    """Return a Markdown list of the contenders' errors. A missing library is listed once for all rows."""
    lines: list[str] = []
    for row in rows:
        for column, timing in row.timings.items():
            source = f"{row.label}, {column}" if timing.is_installed else column
            lines.extend(f"- {source}: {error}" for error in timing.errors)
    return "\n".join(dict.fromkeys(lines))
