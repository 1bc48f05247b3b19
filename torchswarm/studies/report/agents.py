"""What a report says about trained PPO agents: their validation results, as sentences and as a table."""

from collections.abc import Mapping
from typing import NamedTuple

from torchswarm.studies.records import Training
from torchswarm.studies.report.content import ReportTable, TableRow, build_frame
from torchswarm.studies.store.layout import GENERAL_CONTROLLER_FILE

UPDATES_TABLE = "updates"  # a reserved table name: its rows go only to a CSV file
_MAX_LOSS_DECADES = 300  # a larger power of ten is close to overflowing a float


class ErrorReduction(NamedTuple):
    """The percentage of random switching's error that an agent removes, with its 95% confidence interval."""

    lower: float
    estimate: float
    upper: float


def get_error_reduction(row: Mapping[str, float]) -> ErrorReduction:
    """Convert the gains in a `row` of a training log from decades of error to percentages."""
    decades = (max(row[key], -_MAX_LOSS_DECADES) for key in ("gain_low", "gain", "gain_high"))
    return ErrorReduction(*(100 * (1 - 10**-value) for value in decades))


def get_validation_rows(training: Training) -> list[dict[str, float]]:
    """Return the log rows of those updates after which the agent was compared with random switching."""
    return [row for row in training.rows if "gain" in row]


def get_training_task(training: Training) -> str:
    """Return what the agent was trained on, which is also what it was validated on.

    An agent is named after its training function; a comparison prefixes the name with "RUN: ".
    """
    if training.file == GENERAL_CONTROLLER_FILE:
        return "random problems"
    return training.name.rpartition(": ")[2]


def describe_agents(trainings: list[Training]) -> list[str]:
    """Return a sentence on the last validation of each agent that has one."""
    sentences = []
    for training in trainings:
        if rows := get_validation_rows(training):
            sentences.append(_describe_agent(training, get_error_reduction(rows[-1])))
    return sentences


def _describe_agent(training: Training, reduction: ErrorReduction) -> str:
    task = get_training_task(training)
    runs = f"In new runs on {task}, its training function,"
    if training.file == GENERAL_CONTROLLER_FILE:
        runs = f"On new {task} from its training distribution,"
    if reduction.lower > 0:
        outcome = "has a lower error than"
    elif reduction.upper < 0:
        outcome = "has a higher error than"
    else:
        outcome = "does not differ significantly from"
    return (
        f"{runs} the agent “{training.name}” {outcome} random switching: the error reduction is "
        f"{reduction.estimate:.3g}% (95% interval: {reduction.lower:.3g}% to {reduction.upper:.3g}%)."
    )


def build_agents_table(trainings: list[Training]) -> ReportTable:
    """Return a row per agent. Training returns are omitted, as they do not measure an agent's quality."""
    rows = []
    for training in trainings:
        row: TableRow = {
            "agent": training.name,
            "trained on": get_training_task(training),
            "updates": len(training.rows),
        }
        if validation_rows := get_validation_rows(training):
            reduction = get_error_reduction(validation_rows[-1])
            row["gain over random (%)"] = reduction.estimate
            row["95% interval from"] = reduction.lower
            row["95% interval to"] = reduction.upper
        row["file"] = training.file
        rows.append(row)
    caption = (
        "The gain is the reduction of random switching's error, in new runs on what the agent was trained "
        f"on; it does not apply to other functions. tables/{UPDATES_TABLE}.csv has the return of each "
        "update, which is measured on different runs each time, while the agent explores."
    )
    return ReportTable("controllers", "Trained controllers", build_frame(rows), caption)
