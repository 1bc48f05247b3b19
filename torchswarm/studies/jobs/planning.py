"""Converts what Hydra composes to a job's config and origin, for one job or for all jobs of a sweep.

A function's `hydra_config` is the `hydra` node of a composed config.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict
from omegaconf.errors import OmegaConfBaseException

from torchswarm.studies.config import files, hydra_internals
from torchswarm.studies.config.loading import load_composed_config
from torchswarm.studies.config.schema import Config
from torchswarm.studies.config.unused import find_unused_keys
from torchswarm.studies.errors import RunError
from torchswarm.studies.store.layout import PERMISSION_OVERRIDES
from torchswarm.studies.store.run_directory import RunOrigin
from torchswarm.studies.store.sweep_directory import PlannedJob

_OMITTED_FROM_RUN_NAME = ("experiment=", "launcher=", *PERMISSION_OVERRIDES)  # prefixes of overrides


def load_job(
    composed: DictConfig, hydra_config: DictConfig, sweep_directory: Path | None
) -> tuple[Config, RunOrigin]:
    """Return the config and the origin of one job. `sweep_directory` is None for a single run."""
    config = load_composed_config(composed)
    if config.resume is not None:
        raise RunError("resume must be given on the command line, not in a config file")
    config.name = config.name or hydra_config.runtime.choices.get("experiment") or "policy"
    origin = _build_origin(config.name, hydra_config)
    if sweep_directory is not None:
        # A sweep overwrites once, at its start. A job that Slurm requeues must keep its checkpoints.
        config.overwrite = False
        config.wandb = replace(config.wandb, group=config.wandb.group or sweep_directory.name)
        origin.sweep = os.path.relpath(sweep_directory, hydra_config.runtime.output_dir)
    return config, origin


def _build_origin(experiment_name: str, hydra_config: DictConfig) -> RunOrigin:
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)  # interpolations stay unresolved
    assignments = [override.lstrip("+") for override in overrides]
    name_parts = [
        assignment for assignment in assignments if not assignment.startswith(_OMITTED_FROM_RUN_NAME)
    ]
    user_directories = files.get_user_directories(hydra_config)
    config_paths = [str(directory) for directory in user_directories]
    experiment_paths = [str(directory / "experiment") for directory in user_directories]
    return RunOrigin(
        name=" ".join([experiment_name, *name_parts]),
        overrides=overrides,
        imports=[hydra_config.runtime.cwd, *config_paths, *experiment_paths],
        config_folders=config_paths,
    )


def has_fixed_jobs(hydra_config: DictConfig) -> bool:
    """Return whether the jobs are known in advance. Sweepers other than the basic one are adaptive."""
    return hydra_internals.is_basic_sweeper(str(hydra_config.sweeper._target_))


def plan_sweep(
    sweep_config: DictConfig, loader: ConfigLoader, sweep_directory: Path
) -> tuple[list[PlannedJob], list[str]]:
    """Return every job as the launcher will compose it, and an error message for each key that no job uses.

    Both lists are empty for an adaptive sweeper.
    """
    if not has_fixed_jobs(sweep_config.hydra):
        return [], []
    jobs = []
    unused_keys_by_job = []
    for job_number, overrides in enumerate(_list_job_overrides(sweep_config, loader)):
        job_config = loader.load_sweep_config(sweep_config, overrides)
        with _simulate_launch(job_config, job_number, sweep_directory) as composed:
            job, unused_keys = _plan_job(composed, job_config.hydra, overrides, sweep_directory)
        jobs.append(job)
        unused_keys_by_job.append(unused_keys)
    if not jobs:
        return [], []
    messages = [
        message
        for key, message in unused_keys_by_job[0].items()
        if all(key in unused_keys for unused_keys in unused_keys_by_job)
    ]
    return jobs, messages


def _list_job_overrides(sweep_config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """Expand `hydra.sweeper.params` and the command line to the overrides of each job."""
    hydra_values: Any = OmegaConf.to_container(sweep_config.hydra)
    sweeper_parameters = hydra_values["sweeper"]["params"] or {}
    arguments = [f"{key}={values}" for key, values in sweeper_parameters.items()]
    arguments += hydra_values["overrides"]["task"]
    return hydra_internals.expand_sweep(OverridesParser.create(loader).parse_overrides(arguments))


def _plan_job(
    composed: DictConfig, hydra_config: DictConfig, overrides: list[str], sweep_directory: Path
) -> tuple[PlannedJob, dict[str, str]]:
    """Return one job, and the messages about its unused keys."""
    job = PlannedJob(Path(hydra_config.runtime.output_dir), overrides=list(overrides))
    try:
        job.config, job.origin = load_job(composed, hydra_config, sweep_directory)
        secrets = job.config.secrets
        with secrets.redact_errors():
            return job, secrets.redact_strings(find_unused_keys(job.config, composed, hydra_config))
    except (RunError, HydraException, OmegaConfBaseException) as error:
        job.error = str(error)  # the job fails when it is launched, and the other jobs still run
        return job, {}


@contextmanager
def _simulate_launch(job_config: DictConfig, job_number: int, sweep_directory: Path) -> Iterator[DictConfig]:
    """Set what a launcher sets, so that interpolations such as `${hydra:job.num}` resolve.

    Yields `job_config` without the `hydra` node, as Hydra would pass it to the job.
    """
    hydra_config = job_config.hydra
    with flag_override(job_config, ["struct", "readonly"], False):
        hydra_config.job.id = job_number
        hydra_config.job.num = job_number
        hydra_config.runtime.output_dir = os.path.abspath(sweep_directory / str(hydra_config.sweep.subdir))
    composed = copy.deepcopy(job_config)
    with open_dict(composed):
        del composed["hydra"]
    previous_config = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(job_config)
    try:
        yield composed
    finally:
        HydraConfig.instance().cfg = previous_config
