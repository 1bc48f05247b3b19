"""Runs an experiment's tasks with checkpoints, so that a run can be stopped at any moment and resumed."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from tqdm import tqdm

from torchswarm.studies.config.schema import Config, flatten_result_keys
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.signals import DeferredSignals
from torchswarm.studies.store import checkpoints

log = logging.getLogger(__name__)

_PROGRESS_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class ResumableTask(Protocol):
    """A part of an experiment that advances in steps, such as an `AgentTraining` or a `TrialRunner`."""

    name: str  # stored in the task's checkpoint
    device: torch.device

    @property
    def done(self) -> bool: ...

    @property
    def progress(self) -> float:
        """The completed fraction, from 0 to 1."""

    @property
    def can_snapshot_after_error(self) -> bool:
        """Whether `snapshot` is valid now that `step` has raised an exception."""

    def step(self) -> None:
        """Do a short piece of work. Checkpoints are saved and signals are delivered between steps."""

    def snapshot(self) -> dict[str, Any]:
        """Return the task's state, as tensors and plain values."""

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Continue from the result of `snapshot`."""


class CheckpointManager:
    """Runs tasks in order, and keeps one checkpoint file per task.

    Each file stores the config that produced it. The constructor checks all existing files against `config`.

    Attributes:
        signals: The context in which to call `run_task`, so that a signal triggers a checkpoint.
        devices: The devices that each task has run on, by task name. A resumed task may use another device.
    """

    def __init__(self, run_directory: Path, config: Config, before_save: Callable[[], None]) -> None:
        self.signals = DeferredSignals()
        self.devices: dict[str, list[str]] = {}
        self._run_directory = run_directory
        self._config = config
        self._result_keys = flatten_result_keys(config.to_public_dict())
        self._before_save = before_save
        self._task_number = 0  # of the latest task, counted from 1
        for path in checkpoints.list_checkpoint_files(run_directory):
            self._load_checkpoint(path)

    def mark_run_unfinished(self) -> None:
        """Save checkpoint 0. A run is unfinished while it has any checkpoint."""
        self._save_checkpoint(0, "start", {})

    def mark_run_finished(self) -> None:
        """Remove the checkpoints."""
        paths = [self._get_path(number) for number in range(self._task_number + 1)]
        checkpoints.remove_checkpoints(self._run_directory, paths)

    def get_snapshot(self, index: int, task: ResumableTask) -> dict[str, Any] | None:
        """Return the stored state of `task`, if any. `index` counts the experiment's tasks from 0."""
        path = self._get_path(index + 1)
        if not path.exists():
            return None
        checkpoint = self._load_checkpoint(path)
        return checkpoint["state"] if checkpoint.get("unit") == task.name else None

    def run_task(
        self, task: ResumableTask, task_count: int, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Run `task`, the next of `task_count` tasks, to completion, starting from its checkpoint if any.

        `on_progress` is called before the first step, and after every step.
        """
        self._task_number += 1
        label = f"[{self._task_number}/{task_count}] {task.name}"
        path = self._get_path(self._task_number)
        self.signals.install_handlers()
        if path.exists():
            self._restore_task(task, path)
            log.info("%s: resumed at %.0f%%", label, 100 * task.progress)
        on_progress()
        task_devices = self.devices.setdefault(task.name, [])
        if not task.done and str(task.device) not in task_devices:
            task_devices.append(str(task.device))
        self._run_steps(task, label, on_progress)

    def _run_steps(self, task: ResumableTask, label: str, on_progress: Callable[[], None]) -> None:
        start_time = time.monotonic()
        last_save_time = start_time
        with tqdm(total=1.0, desc=label, bar_format=_PROGRESS_BAR_FORMAT, leave=False, disable=None) as bar:
            while not task.done:
                self._run_step(task)
                on_progress()
                bar.update(task.progress - bar.n)
                pending_signals = self.signals.pending.copy()  # a later signal waits for the next save
                is_save_due = time.monotonic() - last_save_time >= self._config.checkpoint_seconds
                if task.done or pending_signals or is_save_due:
                    self._before_save()
                    self._save_checkpoint(self._task_number, task.name, task.snapshot())
                    last_save_time = time.monotonic()
                    seconds = last_save_time - start_time
                    log.info("%s: %.0f%% in %.1f s on %s", label, 100 * task.progress, seconds, task.device)
                self.signals.deliver_signals(pending_signals)

    def _run_step(self, task: ResumableTask) -> None:
        """If the objective raises or a repeated signal interrupts it, save the finished evaluations."""
        try:
            task.step()
        except BaseException:
            if task.can_snapshot_after_error:
                try:
                    self._before_save()
                    self._save_checkpoint(self._task_number, task.name, task.snapshot())
                except Exception as error:  # the step's exception is the one to raise
                    log.warning("%s could not be saved after its error: %s", task.name, error)
            raise

    def _get_path(self, number: int) -> Path:
        return checkpoints.get_checkpoint_path(self._run_directory, number)

    def _save_checkpoint(self, number: int, task_name: str, state: dict[str, Any]) -> None:
        checkpoint = {
            "experiment": self._result_keys,
            "unit": task_name,
            "state": state,
            "devices": self.devices.get(task_name, []),
        }
        checkpoints.save_checkpoint(self._get_path(number), checkpoint)

    def _load_checkpoint(self, path: Path) -> checkpoints.Checkpoint:
        """Load a checkpoint, and check that it was saved with this run's config."""
        checkpoint = checkpoints.load_checkpoint(path)
        stored_keys = checkpoint["experiment"]
        changed_key = self._config.find_changed_key(stored_keys)
        if changed_key:
            raise RunError(
                f"{path} was saved with another config ({changed_key}={stored_keys[changed_key]}). The file "
                "was kept: choose another output directory, or restart the run with overwrite=true."
            )
        return checkpoint

    def _restore_task(self, task: ResumableTask, path: Path) -> None:
        checkpoint = self._load_checkpoint(path)
        try:
            if checkpoint["unit"] != task.name:
                raise ValueError(f"the stored task is {checkpoint['unit']}")
            task.restore(checkpoint["state"])
            self.devices[task.name] = checkpoint.get("devices", [])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise RunError(f"cannot restore {task.name} from {path} ({error}). The file was kept.") from error
