"""Selects a run's tables, and formats them as plain text for the console."""

import textwrap

from torchswarm.analysis.statistics import convert_to_costs
from torchswarm.studies.records import BestPolicy, Results, Trials
from torchswarm.studies.report.agents import UPDATES_TABLE, build_agents_table
from torchswarm.studies.report.comparison import build_comparison_tables
from torchswarm.studies.report.content import ReportTable, TableRow, build_frame, group_by_task, make_slugs
from torchswarm.studies.report.findings import describe_findings
from torchswarm.studies.report.fronts import build_fronts_table
from torchswarm.studies.report.glossary import build_methods_table
from torchswarm.studies.report.league import build_league_tables
from torchswarm.studies.report.pendulum import build_pendulum_tables
from torchswarm.studies.report.statuses import build_status_table

TRIALS_TABLE = "trials"  # a reserved table name: its rows go only to W&B
LINK_KEY = "link"  # in a row of `Results.notes`: the URL that the row's first cell links to
_CONSOLE_WIDTH = 100  # characters per line of wrapped text
_POLICY_COLUMNS = ("task", "method", "hidden", "trial", "score", "replay", "file")


def build_tables(results: Results) -> list[ReportTable]:
    """Return the non-empty tables of a report, with the main one first."""
    tables = []
    if results.trials and results.study == "pendulum":
        tables += build_pendulum_tables(results.trials)
    elif results.study == "league":
        tables += build_league_tables(results.trials)
    elif results.trials:
        tables += build_comparison_tables(group_by_task(results.trials))
    tables += [
        build_status_table(results.trials),
        build_methods_table(results),
        _build_points_table(results.trials),
        build_fronts_table(group_by_task(results.trials)),
        _build_policies_table(results.policies),
        build_agents_table(results.trainings),
        _build_devices_table(results.info.get("devices", {})),
    ]
    reserved_names = [TRIALS_TABLE, UPDATES_TABLE, *(table.name for table in tables)]
    note_names = make_slugs(results.notes, reserved_names)
    for name, (title, rows) in zip(note_names, results.notes.items(), strict=True):
        tables.append(_build_note_table(name.lower(), title, rows))
    return [table for table in tables if not table.frame.empty]


def format_summary(results: Results) -> str:
    """Return a run's findings and main tables as aligned text."""
    opening = "\n".join(textwrap.fill(sentence, _CONSOLE_WIDTH) for sentence in describe_findings(results))
    tables = [_format_table(table) for table in build_tables(results) if table.show_in_console]
    return "\n\n".join([opening, *tables]).lstrip()


def _format_table(table: ReportTable) -> str:
    rows = [[str(column) for column in table.frame.columns], *table.format_cells()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    alignments = [">" if is_numeric else "<" for is_numeric in table.get_numeric_flags()]
    lines = [table.title]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        lines.append("  ".join(f"{text:{alignment}{width}}" for text, alignment, width in cells).rstrip())
    lines += textwrap.wrap(table.caption, _CONSOLE_WIDTH)
    return "\n".join(lines)


def _build_note_table(name: str, title: str, rows: list[TableRow]) -> ReportTable:
    frame = build_frame([{key: value for key, value in row.items() if key != LINK_KEY} for row in rows])
    links = {(index, 0): str(row[LINK_KEY]) for index, row in enumerate(rows) if LINK_KEY in row}
    return ReportTable(name, title, frame, links=links)


def _build_points_table(all_trials: list[Trials]) -> ReportTable:
    rows = []
    for trials in all_trials:
        if not trials.variables or trials.fronts is not None:
            continue
        best_index = int(convert_to_costs(trials.outcome, trials.maximize).argmin())
        rows.append(
            {
                "task": trials.task,
                "method": trials.method,
                "trial": best_index,
                "best": float(trials.best[best_index]),
                **{f"x.{name}": value for name, value in trials.get_point(best_index).items()},
            }
        )
    return ReportTable("points", "Best point", build_frame(rows), "results.csv has that of every trial.")


def _build_policies_table(policies: list[BestPolicy]) -> ReportTable:
    rows = [{column: getattr(policy, column) for column in _POLICY_COLUMNS} for policy in policies]
    caption = "Replay is the saved policy's score in Gymnasium."
    return ReportTable("policies", "Best policy", build_frame(rows), caption)


def _build_devices_table(devices: dict[str, str]) -> ReportTable:
    """The table is empty if all parts of the run used the same device."""
    rows = []
    if len(set(devices.values())) > 1:
        rows = [{"part": name, "device": device} for name, device in devices.items()]
    return ReportTable("devices", "Devices", build_frame(rows), show_in_console=False)
