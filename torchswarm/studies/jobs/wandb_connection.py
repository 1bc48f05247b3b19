"""Starts and finishes a W&B run: without telemetry, with short timeouts, and offline as the fallback."""

import logging
import os
import shlex
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchswarm.studies.jobs.process_state import set_default_variables
from torchswarm.studies.store.layout import WANDB_DIRECTORY

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

INIT_TIMEOUT_SECONDS = 15.0  # unless WANDB_INIT_TIMEOUT is set
FINISH_TIMEOUT_SECONDS = 60.0  # unless WANDB_FINISH_TIMEOUT is set
RETRY_INTERVAL_SECONDS = 1800.0  # after a connection failure, a sweep's jobs start offline for this long


def set_wandb_environment(directory: Path | None = None) -> AbstractContextManager[None]:
    """Return a context with the defaults that W&B reads only from environment variables.

    W&B's staged files and cache go under `directory`, if given.
    """
    defaults = {"WANDB_ERROR_REPORTING": "false"}  # W&B's telemetry ignores `init(mode="offline")`
    if directory is not None:
        defaults["WANDB_DATA_DIR"] = str(directory / WANDB_DIRECTORY / "data")
        defaults["WANDB_CACHE_DIR"] = str(directory / WANDB_DIRECTORY / "cache")
    return set_default_variables(defaults)


class WandbConnection:
    """Selects between an online and an offline run, and records outages.

    Args:
        directory: The run directory, in which W&B creates its own subdirectory.
        mode: A W&B mode, or "auto" for online if the user is logged in.
        outage_marker: A file shared by a sweep's jobs, whose modification time is that of the last failure.
    """

    def __init__(self, directory: Path, mode: str, outage_marker: Path | None) -> None:
        self._directory = directory
        self._mode = mode
        self._outage_marker = outage_marker

    def start_run(self, **options: Any) -> "Run":
        """Start a run, offline if W&B is unreachable. `options` are keyword arguments of `wandb.init`."""
        import wandb

        if self._mode in ("offline", "dryrun"):
            return self._init_run("offline", options)
        if self._has_recent_outage():
            log.warning("W&B was unreachable for an earlier job of this sweep, so this job runs offline.")
            return self._init_run("offline", options)
        try:
            if self._mode != "auto" or wandb.login(prompt=False, verify=False):
                return self._init_run("online", options | {"resume": "allow"})
        except Exception as error:  # W&B's errors have no common base class
            log.warning("W&B failed to connect (%s), so this job runs offline.", error)
            self._record_outage()
        return self._init_run("offline", options)

    def finish_run(self, run: "Run", error: BaseException | None) -> None:
        """Finish `run`. `error` is the exception that ended the job, if any."""
        sync_command = f"wandb sync {shlex.quote(str(Path(run.dir).parent))}"
        if error is not None and not isinstance(error, Exception):  # a signal, or Submitit's requeue
            run.mark_preempting()
        try:
            run.finish(exit_code=0 if error is None else 1)
        except TimeoutError:
            log.warning("The upload to W&B timed out. To complete the upload: %s", sync_command)
            self._record_outage()
        if run.offline:
            log.info("W&B ran offline. To upload: %s", sync_command)

    def _init_run(self, mode: Literal["online", "offline"], options: dict[str, Any]) -> "Run":
        import wandb

        settings = wandb.Settings(
            console="off",
            quiet=True,
            silent=mode == "offline",
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_TIMEOUT_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_TIMEOUT_SECONDS)),
            finish_timeout_raises=True,
        )
        return wandb.init(dir=self._directory, mode=mode, reinit="create_new", settings=settings, **options)

    def _has_recent_outage(self) -> bool:
        if self._outage_marker is None or not self._outage_marker.exists():
            return False
        return time.time() - self._outage_marker.stat().st_mtime < RETRY_INTERVAL_SECONDS

    def _record_outage(self) -> None:
        if self._outage_marker is not None:
            self._outage_marker.touch()
