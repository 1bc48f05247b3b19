"""The results of a study, and how they are stored in a run directory.

``results.npz`` contains every array and a JSON manifest, so one atomic rename stores a whole run, and
loading never unpickles. ``results.csv`` repeats the final values for other programs.

The field names of the dataclasses are keys of the manifest.
"""

import csv
import json
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchswarm.status import Status
from torchswarm.storage import atomic_write
from torchswarm.studies.store.layout import RESULTS_ARCHIVE, TRIALS_CSV

FORMAT_VERSION = 4
STUDIES = ("scenario", "pendulum", "compare", "controller", "league")
TRAINING_KEYS = (  # the diagnostics of a PPO update that reports and the dashboard plot
    "return",
    "policy_loss",
    "value_loss",
    "entropy",
    "kl",
    "clip_fraction",
    "explained_variance",
)

_MANIFEST_FILE = "manifest.json"
_MANIFEST_KEYS = {"policies": "showcases", "animation": "film"}  # the fields stored under another key
_ARRAY_KEY = "__array__"  # in the manifest, {"__array__": N} refers to the archive's N.npy
_FORMULA_PREFIXES = tuple("=+-@\t\r")  # a spreadsheet evaluates a cell that starts with one of these
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,  # a flipped bit in a zip header can look like an invalid offset
    RuntimeError,  # or like encryption
    TypeError,
    ValueError,
)


@dataclass(eq=False)
class Trials:
    """R trials of one method on one task, over T iterations of N particles in D dimensions."""

    task: str
    method: str
    best: np.ndarray  # [R], the best value of each trial
    evaluations: np.ndarray  # [R]
    curve: np.ndarray  # [R, T], the best value so far; non-decreasing if `maximize`
    curve_evaluations: np.ndarray  # [T], the x-axis of `curve`
    maximize: bool = False
    hidden: str | None = None  # a policy's layer sizes, such as "16x16"
    score: np.ndarray | None = None  # [R], a policy's score on fresh episodes
    x: np.ndarray | None = None  # [R, D], the best point of each trial
    topologies: np.ndarray | None = None  # [R, T], indices into `topology_names`
    topology_names: tuple[str, ...] = ()
    leaders: np.ndarray | None = None  # [T, N], each particle's best neighbour in the best trial
    diversity: np.ndarray | None = None  # [W], the mean interaction diversity in W windows
    diversity_iterations: np.ndarray | None = None  # [W], the x-axis of `diversity`
    algorithm: str | None = None
    suite: str | None = None
    is_error: bool = False  # whether the values are errors from a known optimum
    budget: int | None = None  # the task's evaluations, of which the method may have had a fraction
    # The type of each variable in `x`, by name: "Real", "Integer", or the values of a choice.
    variables: dict[str, Any] | None = None
    status: np.ndarray | None = None  # [R], codes of `Status`; None in a run of format 3 or earlier
    unit: str = "evaluations"  # of `curve_evaluations`: "evaluations", or simulated "steps"
    # With K objectives, `best` and `curve` are hypervolumes. A front of under F points is padded with NaN.
    maximized_objectives: Sequence[bool] = ()
    fronts: np.ndarray | None = None  # [R, T, F, K], the values of the feasible, non-dominated points
    front_points: np.ndarray | None = None  # [R, F, D], the points of the last of `fronts`

    def __post_init__(self) -> None:
        if self.status is not None and not np.isin(self.status, list(Status)).all():
            raise ValueError(f"status of {self.method} on {self.task} holds a code that is not a Status")
        self.topology_names = tuple(self.topology_names)
        label = f"{self.method} on {self.task}"
        trial_count = len(self.best)
        iteration_count = len(self.curve_evaluations)
        if not trial_count or not iteration_count:
            raise ValueError(f"{label} has {trial_count} trials of {iteration_count} iterations")
        expected_shapes = {
            "best": (trial_count,),
            "evaluations": (trial_count,),
            "score": (trial_count,),
            "status": (trial_count,),
            "curve": (trial_count, iteration_count),
            "topologies": (trial_count, iteration_count),
        }
        for name, expected_shape in expected_shapes.items():
            array = getattr(self, name)
            if array is not None and np.shape(array) != expected_shape:
                raise ValueError(f"{name} of {label} has shape {np.shape(array)}; expected {expected_shape}")

    @property
    def outcome(self) -> np.ndarray:
        """The values by which trials are compared: `score` if present, and otherwise `best`.

        With random initial states, `best` is an optimistic estimate of a policy's score.
        """
        return self.best if self.score is None else self.score

    @property
    def converged(self) -> np.ndarray | None:
        """[R], whether each trial's status is `Status.CONVERGED`."""
        return None if self.status is None else self.status == Status.CONVERGED

    def get_point(self, trial_index: int) -> dict[str, Any]:
        """Return a trial's best point by variable name, or `{}` if the task declared no variables."""
        if self.x is None:
            return {}
        return self.name_variables(self.x[trial_index])

    def name_variables(self, coordinates: np.ndarray) -> dict[str, Any]:
        """Return a point [D] by variable name, or `{}` if the task declared no variables."""
        point = {}
        variables = self.variables or {}
        for (name, variable_type), coordinate in zip(variables.items(), coordinates.tolist(), strict=False):
            if variable_type == "Real":
                point[name] = coordinate
            elif variable_type == "Integer":
                point[name] = int(coordinate)
            else:
                point[name] = variable_type[int(coordinate)]
        return point


@dataclass
class Training:
    """The training of one PPO agent."""

    name: str
    rows: list[dict[str, float]]  # the diagnostics of each update
    file: str  # the saved controller, relative to the run directory


@dataclass(eq=False)
class BestPolicy:
    """The best policy of a task, with one episode from before training and one from after training."""

    task: str
    method: str
    hidden: str
    trial: int  # the index of the trial that found the policy
    score: float
    replay: float  # the score when the policy is replayed in Gymnasium
    file: str  # the saved policy, relative to the run directory
    before: dict[str, np.ndarray]  # "state0", ..., "action0", ..., "reward", each [steps]
    after: dict[str, np.ndarray]
    animation: np.ndarray | None = None  # the bytes of a GIF of an episode
    state_names: Sequence[str] = ()


@dataclass(eq=False)
class Results:
    """All results of a run. The report and the W&B log are built from this record."""

    study: str
    trials: list[Trials] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=list)
    policies: list[BestPolicy] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)  # the run's name, seed, versions, devices and so on
    notes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # extra tables, by title

    def __post_init__(self) -> None:
        if self.study not in STUDIES:
            raise ValueError(f"study must be one of {', '.join(STUDIES)}, got {self.study!r}")

    def build_trial_table(self) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows of ``results.csv``."""
        header = ["task", "method", "trial", "best", "evaluations"]
        for column in ("hidden", "score", "status", "converged"):
            if any(getattr(trials, column) is not None for trials in self.trials):
                header.append(column)
        header += dict.fromkeys(f"x.{name}" for trials in self.trials for name in trials.get_point(0))
        rows = []
        for trials in self.trials:
            for index, best in enumerate(trials.best):
                cells = {
                    "task": trials.task,
                    "method": trials.method,
                    "trial": index,
                    "best": float(best),
                    "evaluations": int(trials.evaluations[index]),
                    "hidden": trials.hidden,
                    "score": None if trials.score is None else float(trials.score[index]),
                    **{f"x.{name}": value for name, value in trials.get_point(index).items()},
                }
                if trials.status is not None:
                    status = Status(trials.status[index])
                    cells |= {"status": status.name, "converged": status == Status.CONVERGED}
                rows.append([cells.get(column) for column in header])
        return header, rows

    def save(self, directory: str | Path) -> None:
        """Write ``results.csv`` and ``results.npz``. An interrupted save leaves no partial file."""
        write_csv(Path(directory) / TRIALS_CSV, *self.build_trial_table())
        arrays: list[np.ndarray] = []
        content = {"version": FORMAT_VERSION, "results": self}
        manifest = json.dumps(content, default=partial(_encode_value, arrays))
        with (
            atomic_write(Path(directory) / RESULTS_ARCHIVE) as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr(_MANIFEST_FILE, manifest)
            for index, array in enumerate(arrays):
                with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Read the results in a run directory.

        Raises:
            ValueError: If ``results.npz`` is missing, is damaged, or has a newer format.
        """
        path = Path(directory) / RESULTS_ARCHIVE
        if not path.is_file():
            raise ValueError(f"{directory} is not the directory of a finished run: {path.name} is missing")
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = archive.read(_MANIFEST_FILE)
                version = json.loads(manifest)["version"]
                if version <= FORMAT_VERSION:
                    content = json.loads(manifest, object_hook=partial(_decode_array, archive))
                    return cls._from_manifest(content["results"])
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        raise ValueError(f"{path} has format {version}, newer than {FORMAT_VERSION}: upgrade torchswarm")

    @classmethod
    def _from_manifest(cls, stored: dict[str, Any]) -> Self:
        arguments = _restore_field_names(stored)
        for name, record_class in (("trials", Trials), ("trainings", Training), ("policies", BestPolicy)):
            arguments[name] = [record_class(**_restore_field_names(item)) for item in arguments[name]]
        return cls(**arguments)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, with floats at full precision and spreadsheet formulas escaped."""
    with atomic_write(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_escape_formula, row) for row in (header, *rows))


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def _encode_value(arrays: list[np.ndarray], value: object) -> object:
    """Return the JSON form of `value`. An array is appended to `arrays`, and replaced by a reference."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {_ARRAY_KEY: len(arrays) - 1}
    if is_dataclass(value):
        return {_MANIFEST_KEYS.get(item.name, item.name): getattr(value, item.name) for item in fields(value)}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"results can contain only NumPy arrays and JSON values, got {type(value).__name__}")


def _decode_array(archive: zipfile.ZipFile, item: dict[str, Any]) -> dict[str, Any] | np.ndarray:
    """Return the array that `item` refers to, or `item` if it is not a reference."""
    if item.keys() != {_ARRAY_KEY}:
        return item
    with archive.open(f"{item[_ARRAY_KEY]}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _restore_field_names(stored: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(stored)
    for field_name, key in _MANIFEST_KEYS.items():
        if key in arguments:
            arguments[field_name] = arguments.pop(key)
    return arguments
