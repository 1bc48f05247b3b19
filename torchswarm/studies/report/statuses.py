"""The table of how each method's trials ended."""

from collections.abc import Sequence

import numpy as np

from torchswarm.status import Status
from torchswarm.studies.records import Trials
from torchswarm.studies.report.content import (
    MAX_DETAILED_TASKS,
    ReportTable,
    TableRow,
    build_frame,
    group_by_task,
)

_CAPTION = "The number of trials that ended with each status."


def build_status_table(all_trials: Sequence[Trials]) -> ReportTable:
    """Has a column for each status that occurred. The console omits it if every trial spent its budget."""
    codes = {code for trials in all_trials if trials.status is not None for code in trials.status.tolist()}
    statuses = [status for status in Status if status in codes]
    tasks = group_by_task(all_trials)
    rows: list[TableRow] = []
    for task, methods in tasks.items():
        for method, trials in methods.items():
            if trials.status is None:
                continue
            row: TableRow = {"task": task, "method": method}
            for status in statuses:
                row[status.name.lower().replace("_", " ")] = int((trials.status == status).sum())
            row["median evaluations"] = round(np.median(trials.evaluations))
            rows.append(row)
    show_in_console = statuses != [Status.BUDGET_EXHAUSTED] and len(tasks) <= MAX_DETAILED_TASKS
    return ReportTable("statuses", "Status", build_frame(rows), _CAPTION, show_in_console)
