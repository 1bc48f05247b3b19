"""Identifies the files that release 0.1.0 wrote in a directory. That release kept no list of its files."""

import re
from contextlib import suppress
from pathlib import Path

from torchswarm.studies.records import Results
from torchswarm.studies.store import layout

_REPORT_TITLE_END = "· torchswarm</title>"
_FILE_IN_REPORT = re.compile(r"<code>((?:tables|figures)/[\w-]+\.\w+)</code>")
# The report does not name these files, but has a section with this HTML attribute for each.
_FILE_BY_SECTION = {'id="swing-up"': "figures/swing_up.gif", 'id="figure-training"': "tables/updates.csv"}
_MODEL_PATTERNS = (
    layout.GENERAL_CONTROLLER_FILE,
    f"{layout.CONTROLLERS_DIRECTORY}/*.pt",
    f"{layout.POLICIES_DIRECTORY}/*.pt",
)


def list_written_files(directory: Path) -> list[str]:
    """Return the relative paths that release 0.1.0 wrote in `directory`. Some of the files may not exist."""
    names = _list_report_files(_read_text_or_empty(directory / layout.REPORT_FILE))
    if "name: torchswarm\n" in _read_text_or_empty(directory / layout.SWEEP_CONFIG_FILE):
        names.append(layout.SWEEP_CONFIG_FILE)
    run_info = _read_text_or_empty(directory / layout.RUN_INFO_FILE)
    if '"origin": {' in run_info and '"torchswarm": ' in run_info:
        names += [layout.RUN_INFO_FILE, layout.CONFIG_FILE, layout.LOG_FILE, *_list_result_files(directory)]
    return names


def _read_text_or_empty(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _list_report_files(report_html: str) -> list[str]:
    """Return the report and its tables and figures, or nothing if torchswarm did not write the report."""
    if _REPORT_TITLE_END not in report_html:
        return []
    names = [layout.REPORT_FILE, *_FILE_IN_REPORT.findall(report_html)]
    names += [name.replace(".pdf", ".png") for name in names if name.endswith(".pdf")]
    names += [name for section, name in _FILE_BY_SECTION.items() if section in report_html]
    return names


def _list_result_files(directory: Path) -> list[str]:
    with suppress(ValueError):
        results = Results.load(directory)
        controller_files = [training.file for training in results.trainings]
        policy_files = [policy.file for policy in results.policies]
        return [layout.RESULTS_ARCHIVE, layout.TRIALS_CSV, *controller_files, *policy_files]
    return _list_models_of_unfinished_run(directory)


def _list_models_of_unfinished_run(directory: Path) -> list[str]:
    """Return the model files that are no older than the config, which a run saves before any model."""
    config_path = directory / layout.CONFIG_FILE
    if not config_path.is_file():
        return []
    start_time = config_path.stat().st_mtime
    return [
        path.relative_to(directory).as_posix()
        for pattern in _MODEL_PATTERNS
        for path in directory.glob(pattern)
        if path.stat().st_mtime >= start_time
    ]
