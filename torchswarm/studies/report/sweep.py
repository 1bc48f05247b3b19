"""Compares runs by merging their results into one study, in which each setting acts as a method.

A setting is a group of runs whose overrides differ only in `seed`.
"""

import math
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report.content import deduplicate_names, group_by_task
from torchswarm.studies.report.document import Report, build_report_link, write_document
from torchswarm.studies.report.fronts import score_fronts
from torchswarm.studies.report.pooling import pool_runs
from torchswarm.studies.report.tables import LINK_KEY
from torchswarm.studies.store.job_records import get_job_overrides, list_job_directories, load_job_records
from torchswarm.studies.store.layout import PERMISSION_OVERRIDES, RESULTS_ARCHIVE, RUN_INFO_FILE

_SEED_PREFIX = "seed="
_RUNS_TITLE = "Runs"
_PROGRAM_WORD_COUNT = 3  # a stored command starts with "python -m torchswarm.train"


def write_sweep_report(directory: str | Path, runs: Sequence[str | Path] | None = None) -> Report:
    """Write a report in `directory` that compares `runs`: by default, its jobs or subdirectories."""
    directory = Path(directory)
    if (directory / RESULTS_ARCHIVE).exists() or (directory / RUN_INFO_FILE).exists():
        if runs is None:
            raise ValueError(
                f"{directory} is a run directory, with no {RESULTS_ARCHIVE} until the run finishes"
            )
        raise ValueError(f"{directory} is a run directory: a comparison there would replace its report")
    if runs is None:
        runs = list_job_directories(directory)
    finished: dict[Path, Results] = {}
    failed: dict[Path, str] = {}
    for path in map(Path, runs):
        try:
            finished[path] = Results.load(path)
        except ValueError as error:
            failed[path] = str(error) if (path / RESULTS_ARCHIVE).exists() else "failed or unfinished"
    if not finished:
        raise ValueError(
            f"found no finished run (a directory with a readable {RESULTS_ARCHIVE}) for {directory}"
        )

    score_fronts([trials for results in finished.values() for trials in results.trials])  # on one scale

    records = load_job_records(directory)
    jobs = {directory / record["folder"]: record for record in records}
    job_labels = {path: " ".join(get_job_overrides(record, records)) for path, record in jobs.items()}
    failed |= {path: f"failed: {jobs[path]['error']}" for path in failed if jobs.get(path, {}).get("error")}

    overrides = _get_distinguishing_overrides(finished)
    labels = deduplicate_names(
        job_labels.get(path) or " ".join(overrides[path]) or path.resolve().name for path in finished
    )
    settings = _group_by_setting(finished, overrides)
    merged = _merge_settings(settings)
    merged.info |= {
        "name": f"Comparison: {directory.resolve().name}",
        "finished": len(finished),
        "failed": len(failed),
        "command": _build_multirun_command([results.info.get("command") for results in finished.values()]),
    }
    if len(settings) < len(finished):
        merged.info["pooled runs"] = {name or "all": len(group) for name, group in settings.items()}

    rows = merged.notes[_RUNS_TITLE] = []
    for label, (path, results) in zip(labels, finished.items(), strict=True):
        rows.append(_build_run_row(label, path, results, directory))
        merged.trainings += [replace(agent, name=f"{label}: {agent.name}") for agent in results.trainings]
        for title, note_rows in results.notes.items():
            if title != _RUNS_TITLE:
                merged.notes.setdefault(title, []).extend({"run": label, **row} for row in note_rows)
    rows += [
        {"run": job_labels.get(path), "folder": path.name, "status": reason}
        for path, reason in failed.items()
    ]
    return write_document(merged, directory)


def _build_run_row(label: str, path: Path, results: Results, sweep_directory: Path) -> dict[str, object]:
    status = "finished"
    if changed_files := results.info.get("changed files"):
        status = f"finished, after {', '.join(changed_files)} changed"
    return {
        "run": label,
        "folder": path.name,
        "seconds": results.info.get("seconds"),
        "status": status,
        LINK_KEY: build_report_link(Path(os.path.relpath(path, sweep_directory))),
    }


def _get_distinguishing_overrides(runs: dict[Path, Results]) -> dict[Path, list[str]]:
    """Return each run's overrides without a leading "+", excluding those common to all `runs`."""
    overrides = {}
    for path, results in runs.items():
        items = [item.lstrip("+") for item in results.info.get("overrides") or []]
        overrides[path] = [item for item in items if not item.startswith(PERMISSION_OVERRIDES)]
    common = set.intersection(*map(set, overrides.values()))
    return {path: [item for item in items if item not in common] for path, items in overrides.items()}


def _group_by_setting(
    runs: dict[Path, Results], overrides: dict[Path, list[str]]
) -> dict[str, list[Results]]:
    """Return the runs of each setting by its name, which is empty if `runs` differ only in their seed.

    Runs that repeat both a setting and a seed are not independent samples, and may come from different code
    or config files. Each repetition is therefore a separate setting.
    """
    groups: dict[tuple[frozenset[str], int], list[Path]] = defaultdict(list)
    repetitions: Counter[tuple[frozenset[str], int | None]] = Counter()
    for path, results in runs.items():
        setting = frozenset(_remove_seed(overrides[path]))
        seed = results.info.get("seed")
        groups[setting, repetitions[setting, seed]].append(path)
        repetitions[setting, seed] += 1
    if len(groups) == 1 and len(runs) > 1:
        return {"": list(runs.values())}
    names = deduplicate_names(
        " ".join(_remove_seed(overrides[paths[0]])) or paths[0].resolve().name for paths in groups.values()
    )
    return {name: [runs[path] for path in paths] for name, paths in zip(names, groups.values(), strict=True)}


def _remove_seed(overrides: list[str]) -> list[str]:
    return [item for item in overrides if not item.startswith(_SEED_PREFIX)]


def _build_multirun_command(commands: list[str | None]) -> str | None:
    """Return the multirun command that launches exactly `commands`, or None if they are not a full grid."""
    word_lists = [shlex.split(command or "") for command in commands]
    if not all(word_lists) or len(set(map(len, word_lists))) > 1:
        return None
    alternatives = [list(dict.fromkeys(column)) for column in zip(*word_lists, strict=True)]
    if math.prod(map(len, alternatives)) != len(set(commands)):
        return None
    words = []
    for first, *others in alternatives:
        if any(word.partition("=")[0] != first.partition("=")[0] for word in others):
            return None
        words.append(",".join([first, *(word.partition("=")[2] for word in others)]))
    words.insert(_PROGRAM_WORD_COUNT, "-m")
    return shlex.join(words)


def _get_method_names(tasks_by_setting: dict[str, list[str]]) -> dict[str, str]:
    """Return each setting's name without its `tasks` override, so that it is the same on every task.

    A name may be empty. The names are unchanged if two settings would then have one name on one task.
    """
    names = {setting: re.sub(r"(^| )tasks=\S+", "", setting).strip() for setting in tasks_by_setting}
    pairs = [(names[setting], task) for setting, tasks in tasks_by_setting.items() for task in tasks]
    if len(set(pairs)) < len(pairs):
        return {setting: setting for setting in tasks_by_setting}
    return names


def _merge_settings(settings: dict[str, list[Results]]) -> Results:
    """Return the pooled trials of all `settings`. Seeds of a single setting remain the same study."""
    if seed_runs := settings.get(""):
        first_run = seed_runs[0]
        info = {"methods": first_run.info.get("methods", {})}
        return Results(first_run.study, pool_runs(seed_runs), info=info)

    trials_by_setting = {setting: group_by_task(pool_runs(runs)) for setting, runs in settings.items()}
    has_several_methods = any(
        len(methods) > 1 for tasks in trials_by_setting.values() for methods in tasks.values()
    )
    method_names = _get_method_names({setting: list(tasks) for setting, tasks in trials_by_setting.items()})
    merged_trials: list[Trials] = []
    for setting, tasks in trials_by_setting.items():
        method_name = method_names[setting]
        for task, methods in tasks.items():
            for method, trials in methods.items():
                task_name = task
                if has_several_methods and method_name:
                    task_name = f"{task}: {method}"
                merged_trials.append(replace(trials, task=task_name, method=method_name or method))
    return Results("compare", merged_trials)
