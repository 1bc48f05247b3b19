"""A report's tables and figures as data, and the grouping and naming of the trials that they show."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from torchswarm.studies.records import Trials
from torchswarm.studies.report.formatting import format_distinctly

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DETAILED_TASKS = 12  # with more tasks, a panel and console rows for each one are no longer readable
CONTROLLER_METHODS = ("ppo", "learned")  # in order of preference as the reference method
_MAX_SLUG_LENGTH = 60  # leaves room for prefixes and suffixes in a W&B artifact name of 128 characters

TrialsByTask = dict[str, dict[str, Trials]]  # by task, then by method
TableRow = dict[str, object]
CellIndex = tuple[int, int]  # row, column


@dataclass
class ReportTable:
    name: str  # of its CSV file and its W&B key
    title: str
    frame: pd.DataFrame
    caption: str = ""
    show_in_console: bool = True
    highlighted_cells: set[CellIndex] = field(default_factory=set)
    links: dict[CellIndex, str] = field(default_factory=dict)
    compares_by_row: bool = False  # whether competing values share a row instead of a column

    def format_cells(self) -> list[list[str]]:
        """Return the displayed text of each row. The CSV file keeps full precision."""
        rows = list(self.frame.itertuples(index=False))
        if self.compares_by_row:
            return [format_distinctly(row) for row in rows]
        columns = [format_distinctly(column) for column in zip(*rows, strict=True)]
        return [list(row) for row in zip(*columns, strict=True)]

    def split_cells(self) -> list[list[tuple[str, str]]]:
        """Return each cell as a prefix and a suffix, at whose boundary the HTML page aligns numbers."""
        numeric_flags = self.get_numeric_flags()
        return [
            [_split_cell(text, is_numeric) for text, is_numeric in zip(row, numeric_flags, strict=True)]
            for row in self.format_cells()
        ]

    def get_suffix_widths(self) -> list[int]:
        """Return the length of each column's longest suffix in `split_cells`."""
        return [max(len(suffix) for _, suffix in column) for column in zip(*self.split_cells(), strict=True)]

    def get_numeric_flags(self) -> list[bool]:
        """Return for each column whether it holds numbers, which are aligned right."""
        return [pd.api.types.is_numeric_dtype(dtype) for dtype in self.frame.infer_objects().dtypes]


def _split_cell(text: str, is_numeric: bool) -> tuple[str, str]:
    """A number's suffix starts at its decimal point or exponent. Other text has no suffix."""
    if not is_numeric:
        return text, ""
    prefix = re.split("[.e]", text)[0]
    return prefix, text.removeprefix(prefix)


@dataclass
class ReportFigure:
    name: str  # of its files and its W&B key
    title: str
    figure: "Figure"
    caption: str


def build_frame(rows: Sequence[Mapping[str, object]]) -> pd.DataFrame:
    """Return `rows` as a frame in which a column of integers stays integer, even if some rows lack it."""
    frame = pd.DataFrame(rows)
    for column in frame:
        is_integer = all(type(row.get(column)) in (int, type(None)) for row in rows)
        if is_integer and frame[column].dtype == float:
            frame[column] = frame[column].astype("Int64")
    return frame


def make_slugs(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return `names` in a form that is valid in file names and W&B keys, unique and not in `reserved`."""
    slugs = [re.sub(r"[^A-Za-z0-9-]+", "_", name)[:_MAX_SLUG_LENGTH].strip("_-") for name in names]
    return deduplicate_names((slug or "unnamed" for slug in slugs), reserved)


def deduplicate_names(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Append a number to each of `names` that repeats an earlier or `reserved` name, ignoring case."""
    used_names = {name.lower() for name in reserved}
    unique_names = []
    for name in names:
        candidate = name
        count = 1
        while candidate.lower() in used_names:
            count += 1
            candidate = f"{name}_{count}"
        used_names.add(candidate.lower())
        unique_names.append(candidate)
    return unique_names


def group_by_task(all_trials: Sequence[Trials]) -> TrialsByTask:
    """Group by task, then by method. A task that a method ran at several policy sizes is split by size."""
    counts = Counter((trials.task, trials.method) for trials in all_trials)
    split_tasks = {task for (task, _), count in counts.items() if count > 1}
    tasks: TrialsByTask = {}
    for trials in all_trials:
        task = trials.task
        if task in split_tasks and trials.hidden:
            task = f"{task}, hidden {trials.hidden}"
        methods = tasks.setdefault(task, {})
        (method,) = deduplicate_names([trials.method], reserved=methods)
        methods[method] = trials
    return tasks


def select_reference_method(methods: Iterable[str]) -> str:
    """Return the method that the others are tested against: a learned controller, or else the first."""
    methods = list(methods)
    return next((method for method in CONTROLLER_METHODS if method in methods), methods[0])
