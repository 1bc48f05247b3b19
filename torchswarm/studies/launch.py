"""The command line, `python -m torchswarm.train`: Hydra composes the config and launches the jobs."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchswarm.studies.config import files, hydra_internals
from torchswarm.studies.config.unused import find_unused_keys, find_unused_launch_keys
from torchswarm.studies.config.validation import format_config_error
from torchswarm.studies.errors import RunError, collapse_whitespace
from torchswarm.studies.jobs import planning, resources, resume
from torchswarm.studies.jobs.isolation import isolate_jobs
from torchswarm.studies.jobs.job import Job
from torchswarm.studies.jobs.process_state import set_default_variables
from torchswarm.studies.jobs.signals import SignalInterrupt
from torchswarm.studies.jobs.sweep import finish_sweep, run_sweep_job
from torchswarm.studies.store import layout
from torchswarm.studies.store.output_directory import remove_if_empty
from torchswarm.studies.store.sweep_directory import SweepDirectory

_FULL_ERROR_VARIABLE = "HYDRA_FULL_ERROR"
_SIGNAL_STATUS_OFFSET = 128  # by shell convention, the exit status after signal N is 128 + N
_OPTIONAL_LAUNCHERS = ("hydra/launcher/joblib", "hydra/launcher/submitit")
_OPEN_SECTIONS = ("define.tasks.", "define.methods.", "agents.", "hydra.")  # users may add keys to these

# Closed when the command ends. Hydra pickles its callbacks for the workers, so a callback cannot hold a lock.
_command_exit_stack = ExitStack()


class _LaunchAborted(BaseException):
    """Carries `error` through Hydra, which would reword an `Exception` or reduce it to a warning."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def main(arguments: Sequence[str]) -> int:
    """Run the command with the command-line `arguments`, and return the exit status."""
    warnings.filterwarnings("ignore", "`torch.jit.script`", FutureWarning)  # from importing EvoTorch
    try:
        if resume.is_resume_command(arguments):
            resume.run_resume_command(arguments)
        else:
            _launch_with_hydra(arguments)
    except SignalInterrupt as interrupt:
        return _SIGNAL_STATUS_OFFSET + int(interrupt.args[0])
    except KeyboardInterrupt:
        return _SIGNAL_STATUS_OFFSET + signal.SIGINT
    except (RunError, HydraException, OmegaConfBaseException, OSError) as error:
        if os.environ.get(_FULL_ERROR_VARIABLE) == "1":
            raise
        print(f"error: {_format_error(error)}", file=sys.stderr)
        return 1
    return 0


def run_job(composed: DictConfig) -> None:
    """Hydra's task function, which a launcher may call in another process or on another machine."""
    hydra_config: Any = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        run_sweep_job(composed, hydra_config)
        return
    with _abort_launch_on(RunError):
        config, origin = planning.load_job(composed, hydra_config, sweep_directory=None)
        with config.secrets.redact_errors():
            _raise_if_any(list(find_unused_keys(config, composed, hydra_config).values()))
        Job(config, Path(hydra_config.runtime.output_dir), origin).run()


class BeforeLaunch(Callback):
    """Checks and prepares the output directory before Hydra writes to it, and finishes a sweep.

    conf/config.yaml and stored multirun.yaml files contain this class's import path, so do not change it.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with _abort_launch_on(Exception):
            _raise_if_any(find_unused_launch_keys(config.hydra, is_sweep=False))
            _remove_at_exit_if_empty(Path(str(config.hydra.run.dir)))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with _abort_launch_on(Exception):
            sweep = _get_sweep_directory(config)
            loader = GlobalHydra.instance().config_loader()
            jobs, unused_key_messages = planning.plan_sweep(config, loader, sweep.path)
            _raise_if_any(find_unused_launch_keys(config.hydra, is_sweep=True) + unused_key_messages)
            sweep.check_usable(jobs)
            _command_exit_stack.enter_context(sweep.hold_lock("run"))
            _command_exit_stack.enter_context(isolate_jobs(config.hydra.launcher._target_))
            sweep.start_sweep(jobs, config.overwrite)
            # Hydra then writes the same text, so the file remains a managed file.
            sweep.write_text(layout.SWEEP_CONFIG_FILE, OmegaConf.to_yaml(config))
            for job in jobs:
                _remove_at_exit_if_empty(job.output_directory)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with _abort_launch_on(Exception):
            finish_sweep(_get_sweep_directory(config))


def _launch_with_hydra(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    options, _ = parser.parse_known_args(arguments)
    if options.config_dir:
        files.check_shadowed_files(options.config_dir, arguments)
    files.configure_hydra()
    variables = {
        _FULL_ERROR_VARIABLE: "1",  # otherwise Hydra prints an error and exits, and does not raise
        resources.CORE_COUNT_VARIABLE: str(torch.get_num_threads()),
    }
    try:
        with (
            mock.patch.object(sys, "argv", ["python -m torchswarm.train", *arguments]),  # read by Hydra
            set_default_variables(variables),
            hydra_internals.patch_lazy_help(),
            _command_exit_stack,
        ):
            decorate = hydra.main(str(files.BUILT_IN_DIRECTORY), "config", version_base=files.HYDRA_VERSION)
            decorate(run_job)()
    except _LaunchAborted as abort:
        raise abort.error from abort.error.__cause__


@contextmanager
def _abort_launch_on(error_type: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        raise _LaunchAborted(error) from error


def _raise_if_any(error_messages: list[str]) -> None:
    if error_messages:
        raise RunError("; ".join(error_messages))


def _get_sweep_directory(config: DictConfig) -> SweepDirectory:
    return SweepDirectory(Path(os.path.abspath(str(config.hydra.sweep.dir))))


def _remove_at_exit_if_empty(directory: Path) -> None:
    """Clean up after an invalid config: Hydra creates a job's directory before the job is validated."""
    if not directory.exists():
        _command_exit_stack.callback(remove_if_empty, directory.absolute())


def _format_error(error: Exception) -> str:
    """Return the message that the command prints for `error`."""
    if isinstance(error, PermissionError) and Path(error.filename or "").parts[:1] == ("outputs",):
        return f"{error}. Run in a writable directory, or set hydra.run.dir (hydra.sweep.dir with -m)."
    if isinstance(error, MissingConfigException):
        if str(error.missing_cfg_file).startswith(_OPTIONAL_LAUNCHERS):
            return "the selected launcher is not installed: install the sweeps extra"
        summary = collapse_whitespace(str(error).partition("Config search path")[0])
        return f"{summary}. Put your own experiments in DIR/experiment/, and pass --config-dir DIR."
    if isinstance(error, OmegaConfBaseException):
        return format_config_error(error)
    cause = error.__cause__ or error.__context__
    if isinstance(error, HydraException) and isinstance(cause, OmegaConfBaseException):
        # Hydra's message advises a + prefix, which is correct only where users may add keys.
        is_open_key = str(cause.full_key).startswith(_OPEN_SECTIONS)
        return str(error) if is_open_key else format_config_error(cause)
    return str(error)
