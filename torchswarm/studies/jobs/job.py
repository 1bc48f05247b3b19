"""One run from start to finish: the output directory, the log, the experiment, the report and W&B."""

import logging
import platform
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from torchswarm.compiler.runtime import dispatch
from torchswarm.studies.config.schema import Config
from torchswarm.studies.config.validation import wrap_config_errors
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.change_detection import ChangeDetector
from torchswarm.studies.jobs.checkpoint_manager import CheckpointManager
from torchswarm.studies.jobs.environment_variables import hash_variables
from torchswarm.studies.jobs.logs import log_to_console, log_to_file
from torchswarm.studies.jobs.process_state import extend_import_path
from torchswarm.studies.jobs.tracking import Tracker
from torchswarm.studies.report import format_summary, write_report
from torchswarm.studies.store import layout
from torchswarm.studies.store.run_directory import RESUME_FILES, RunDirectory, RunOrigin, serialize_config
from torchswarm.studies.store.source_checksums import SourceTracker
from torchswarm.studies.store.sweep_directory import SweepDirectory
from torchswarm.studies.trials import devices
from torchswarm.studies.trials.experiment import Experiment
from torchswarm.threads import use_threads

log = logging.getLogger(__name__)

_RECORDED_PACKAGES = (  # run.json lists the versions of these packages
    "torchswarm",
    "torch",
    "numpy",
    "llvmlite",
    "triton",
    "evotorch",
    "gymnasium",
    "hydra-core",
    "ioh",
)
_INFO_SAVE_INTERVAL_SECONDS = 1.0  # a checkpoint updates the elapsed time in run.json at most this often
_WANDB_ID_LENGTH = 12  # hexadecimal digits


class Job:
    """Runs an experiment in `output_directory`, and continues from any checkpoints there.

    `is_resuming` means that `config` and `origin` were read from `output_directory`.
    """

    def __init__(
        self, config: Config, output_directory: Path, origin: RunOrigin, *, is_resuming: bool = False
    ) -> None:
        self._config = config
        self._directory = RunDirectory(output_directory)
        self._origin = origin
        self._is_resuming = is_resuming
        self._sweep = SweepDirectory.from_job(output_directory, origin)
        self._sources = SourceTracker()
        self._change_detector = ChangeDetector(config, self._sources)
        self._environment_hashes = hash_variables(config.secrets)
        self._start_time = time.monotonic()
        self._previous_seconds = 0.0  # the duration of the run before it was stopped
        # Stored in run.json and in `Results.info`.
        self._info: dict[str, Any] = {"name": config.name, "seed": config.seed, "overrides": origin.overrides}

    @property
    def _is_continuing(self) -> bool:
        return self._directory.has_checkpoints and not self._config.overwrite

    @property
    def _elapsed_seconds(self) -> float:
        return self._previous_seconds + time.monotonic() - self._start_time

    def run(self) -> None:
        """Run the job. Raises `RunError` on failure, and `KeyboardInterrupt` if a signal stops the job."""
        config = self._config
        directory = self._directory
        redact_text = partial(config.secrets.redact_text, output_directory=directory.path)
        with ExitStack() as stack:
            stack.enter_context(config.secrets.redact_errors(directory.path))
            stack.enter_context(log_to_console(redact_text))
            stack.enter_context(extend_import_path(self._origin.imports))
            stack.enter_context(use_threads(config.threads))
            with wrap_config_errors(""):
                stack.enter_context(devices.use_configured_gpu(config.device))
            experiment = self._build_experiment()

            directory.check_usable(is_resuming=self._is_resuming)
            stack.enter_context(directory.hold_lock("run"))
            if directory.is_finished and not config.overwrite:
                self._handle_finished_run()
                return
            checkpoints = self._prepare_directory(experiment)
            stack.enter_context(log_to_file(directory.path / layout.LOG_FILE, redact_text))
            self._log_start()
            with _log_failure(directory.path):
                self._run_and_report(experiment, checkpoints)

    def _build_experiment(self) -> Experiment:
        """Validate the config and collect the sources, without writing any file."""
        is_from_release_0_1 = self._is_continuing and self._directory.was_started_by_release_0_1()
        if is_from_release_0_1:
            self._info["begun by"] = "0.1.0"
        experiment = Experiment(self._config, is_from_release_0_1)
        experiment.add_sources(self._sources)
        self._info["versions"] = _get_package_versions()
        self._info |= _get_device_info(experiment)
        return experiment

    def _handle_finished_run(self) -> None:
        """Skip a finished job that its sweep or `resume=` starts again. Otherwise raise `RunError`."""
        directory = self._directory
        if self._is_resuming or self._is_repeated_sweep_job():
            self._change_detector.check_sources(directory, self._sweep)
            log.info("%s has already finished.", directory.path)
            return
        message = f"{directory.path} contains finished results"
        if directory.is_started:
            changed_paths = self._sources.find_changed_paths(directory.load_source_checksums())
            if changed_paths:
                message += f", and {', '.join(changed_paths)} changed since"
        raise RunError(f"{message}. Choose another directory, or add overwrite=true to replace the results.")

    def _is_repeated_sweep_job(self) -> bool:
        if self._sweep is None or not self._directory.is_started:
            return False
        return self._directory.matches_config(self._config)

    def _prepare_directory(self, experiment: Experiment) -> CheckpointManager:
        """Write the files from which the run can be resumed. All checks precede the first modification."""
        directory = self._directory
        if self._is_continuing:
            self._change_detector.check_sources(directory, self._sweep)
            wandb_id = directory.load_wandb_id()
            self._previous_seconds = directory.load_elapsed_seconds()
        else:
            self._change_detector.check_sources(None, self._sweep)
            wandb_id = None  # a job that was killed before its first checkpoint has no W&B run
            directory.check_clearable(self._sources.checksums)
            directory.remove_outputs()
        checkpoints = CheckpointManager(directory.path, self._config, before_save=self._update_info)
        self._change_detector.check_objectives(experiment, checkpoints)

        if self._change_detector.accepted_changes:
            self._info["changed files"] = self._change_detector.accepted_changes
        self._info["wandb id"] = wandb_id or uuid.uuid4().hex[:_WANDB_ID_LENGTH]
        if self._is_resuming:  # the user may have edited these files, for example after moving the project
            directory.mark_as_managed(RESUME_FILES)
        self._save_info()
        directory.write_text(layout.CONFIG_FILE, serialize_config(self._config))
        if not (directory.path / layout.LOG_FILE).exists():
            directory.write_text(layout.LOG_FILE, f"torchswarm log, begun {datetime.now().isoformat(' ')}\n")
        checkpoints.mark_run_unfinished()
        return checkpoints

    def _log_start(self) -> None:
        log.info("Running %s with seed %d in %s", self._config.name, self._config.seed, self._directory.path)
        log.info("Device %(device)s, %(back end)s back end, %(threads)d threads", self._info)
        if self._change_detector.accepted_changes:
            changes = ", ".join(self._change_detector.accepted_changes)
            log.warning("These results mix two versions of %s", changes)

    def _run_and_report(self, experiment: Experiment, checkpoints: CheckpointManager) -> None:
        with self._create_tracker() as tracker:
            with checkpoints.signals:
                results = experiment.run(self._directory, checkpoints, tracker)
            self._info["devices"] = {task: ", ".join(names) for task, names in checkpoints.devices.items()}
            self._save_info()
            results.info = self._info | {
                "sweep": self._origin.sweep,
                "command": self._origin.command,
                "methods": experiment.describe_methods(),
            }
            with self._directory.stage_files() as staging_directory:
                results.save(staging_directory)
            log.info("\n%s\n", format_summary(results))
            report = write_report(self._directory.path)
            tracker.log_results(results, report)
        checkpoints.mark_run_finished()
        log.info("Report: %s", report.html)

    def _create_tracker(self) -> Tracker:
        return Tracker(
            self._directory.path,
            name=self._origin.name,
            config=self._config.to_public_dict(),
            run_id=self._info["wandb id"],
            outage_marker=self._sweep.wandb_outage_path if self._sweep else None,
            **vars(self._config.wandb),
        )

    def _update_info(self) -> None:
        """Save run.json if the user's code imported more modules, or if the stored duration is stale."""
        has_new_sources = self._sources.add_new_imports()
        if has_new_sources or self._elapsed_seconds - self._info["seconds"] > _INFO_SAVE_INTERVAL_SECONDS:
            self._save_info()

    def _save_info(self) -> None:
        self._info["seconds"] = self._elapsed_seconds
        self._directory.save_info(self._origin, self._info, self._sources.checksums, self._environment_hashes)
        if self._sweep:
            self._sweep.add_source_checksums(self._sources.get_sweep_checksums())


@contextmanager
def _log_failure(output_directory: Path) -> Iterator[None]:
    """Write a traceback to the job's log, and raise a `RunError` instead, which any launcher can pickle."""
    try:
        yield
    except KeyboardInterrupt:
        argument = shlex.quote(f"resume={output_directory}")
        log.warning("Stopped. To resume: python -m torchswarm.train %s", argument)
        raise
    except RunError:
        raise
    except Exception as error:
        log.exception("The run failed.")
        log_path = output_directory / layout.LOG_FILE
        raise RunError(f"{type(error).__name__}: {error} (see {log_path})") from error


def _get_device_info(experiment: Experiment) -> dict[str, str | int]:
    used_devices = list(dict.fromkeys(task.device for task in experiment.resumable_tasks))
    with wrap_config_errors(""):
        backend_names = [dispatch.get_backend(device) for device in used_devices]
    return {
        "device": " and ".join(map(str, used_devices)),
        "back end": " and ".join(backend_names),
        "threads": torch.get_num_threads(),
    }


def _get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions
