"""A run's output directory: whether a run may start there, and what is stored there for resuming."""

import json
import os
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from torchswarm.studies.config.schema import Config, flatten_result_keys
from torchswarm.studies.errors import RunError, collapse_whitespace
from torchswarm.studies.store import layout
from torchswarm.studies.store.checkpoints import list_checkpoint_files, load_checkpoint, remove_checkpoints
from torchswarm.studies.store.job_records import read_json
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.studies.store.source_checksums import Checksums

RESUME_FILES = (layout.CONFIG_FILE, layout.RUN_INFO_FILE)  # read by `resume=`, with the checkpoints
_RESULT_FILES = (layout.RESULTS_ARCHIVE, layout.TRIALS_CSV, layout.REPORT_FILE)
_OUTPUT_FILES = (*_RESULT_FILES, layout.LOG_FILE, layout.GENERAL_CONTROLLER_FILE)
_SUBDIRECTORIES = (
    layout.CHECKPOINT_DIRECTORY,
    layout.POLICIES_DIRECTORY,
    layout.CONTROLLERS_DIRECTORY,
    layout.FIGURES_DIRECTORY,
    layout.TABLES_DIRECTORY,
    layout.WANDB_DIRECTORY,
)


@dataclass
class RunOrigin:
    """How a run was started. A resumed run needs this as well as the config.

    The field names are keys in run.json and in job records.
    """

    name: str  # the run's name in W&B
    overrides: list[str] = field(default_factory=list)  # as typed on the command line
    imports: list[str] = field(default_factory=list)  # the directories to search for `_target_` modules
    cwd: str = field(default_factory=os.getcwd)
    sweep: str | None = None  # the sweep directory, relative to the run directory
    config_folders: list[str] = field(default_factory=list)  # the values of --config-dir

    @property
    def command(self) -> str:
        """The shell command that reproduces the run from `cwd`."""
        options = [f"--config-dir={os.path.relpath(path, self.cwd)}" for path in self.config_folders]
        omitted_prefixes = (*layout.PERMISSION_OVERRIDES, "launcher=")
        overrides = [item for item in self.overrides if not item.lstrip("+").startswith(omitted_prefixes)]
        return shlex.join(["python", "-m", "torchswarm.train", *options, *overrides])


def serialize_config(config: Config) -> str:
    """Return the YAML to store. `overwrite` and `accept_changes` apply to one command, so they are reset."""
    return OmegaConf.to_yaml(replace(config, overwrite=False, accept_changes=False).to_public_dict())


class RunDirectory(OutputDirectory):
    """The output directory of a single run, or of one job of a sweep."""

    @property
    def is_started(self) -> bool:
        return (self.path / layout.CONFIG_FILE).is_file()

    @property
    def has_checkpoints(self) -> bool:
        return bool(list_checkpoint_files(self.path))

    @property
    def is_finished(self) -> bool:
        return not self.has_checkpoints and any((self.path / name).exists() for name in _RESULT_FILES)

    def check_usable(self, *, is_resuming: bool = False) -> None:
        """Raise `RunError` for a sweep directory, or if an unmanaged file has a name that the run needs."""
        if (self.path / layout.SWEEP_CONFIG_FILE).exists():
            raise RunError(f"{self.path} is a sweep directory: choose another directory for a single run")
        names = list(_OUTPUT_FILES) if is_resuming else [*RESUME_FILES, *_OUTPUT_FILES]
        # If torchswarm created the subdirectories, each file in them is checked when the file is written.
        was_used = is_resuming or self.metadata_path.exists() or self.list_managed_files()
        if not was_used:
            names += _SUBDIRECTORIES
        self.check_names_available(names)

    def check_clearable(self, sources: Checksums) -> None:
        """Raise `RunError` if `remove_outputs` would remove one of `sources`, or a file of the user's."""
        source_paths = {Path(source["path"]) for source in sources.values()}
        for name in self.list_managed_files():
            path = (self.path / name).resolve()
            if path in source_paths:
                raise RunError(
                    f"the run reads {path}, which overwriting would remove: choose another output directory"
                )
        for path in list_checkpoint_files(self.path):
            load_checkpoint(path)  # raises for a file that only has the name of a checkpoint

    def remove_outputs(self) -> None:
        """Remove what earlier runs wrote, except `RESUME_FILES` and W&B's files, which may not be synced."""
        # The results are removed first: results without checkpoints would indicate a finished run.
        self.remove_managed_files(self.list_managed_files().difference(RESUME_FILES))
        remove_checkpoints(self.path, list_checkpoint_files(self.path))

    def load_config(self) -> DictConfig | ListConfig:
        """Return the content of config.yaml, without validation."""
        path = self.path / layout.CONFIG_FILE
        try:
            with path.open("rb") as file:
                return OmegaConf.load(file)
        except (OSError, yaml.YAMLError) as error:
            raise RunError(f"{path} is damaged: {collapse_whitespace(str(error))}") from error

    def matches_config(self, config: Config) -> bool:
        """Return whether the stored config gives the same results as `config`."""
        stored_values: Any = OmegaConf.to_container(self.load_config())
        return config.find_changed_key(flatten_result_keys(stored_values)) is None

    def save_info(
        self, origin: RunOrigin, info: dict[str, Any], sources: Checksums, environment_hashes: dict[str, str]
    ) -> None:
        """Write run.json, which the following methods read."""
        content = {"origin": asdict(origin), **info, "sources": sources, "environment": environment_hashes}
        self.write_text(layout.RUN_INFO_FILE, json.dumps(content, indent=2))

    def load_origin(self) -> RunOrigin:
        try:
            return RunOrigin(**self._load_info()["origin"])
        except (KeyError, TypeError) as error:
            raise RunError(f"{self.path / layout.RUN_INFO_FILE} is damaged: {error!r}") from error

    def load_source_checksums(self) -> Checksums:
        return self._load_info().get("sources", {})

    def load_accepted_changes(self) -> list[str]:
        """Return the sources whose changes were accepted with `accept_changes=true`."""
        return self._load_info().get("changed files", [])

    def load_elapsed_seconds(self) -> float:
        """Return the run's duration up to the last checkpoint."""
        return float(self._load_info().get("seconds", 0))

    def load_wandb_id(self) -> str | None:
        """Return the ID of the W&B run, or None if release 0.2.0 or earlier started the run."""
        return self._load_info().get("wandb id")

    def load_environment_hashes(self) -> dict[str, str]:
        return self._load_info().get("environment", {})

    def was_started_by_release_0_1(self) -> bool:
        """Detect a run of release 0.1.0, which stored no checksums. Resuming such a run adds "begun by"."""
        if not (self.path / layout.RUN_INFO_FILE).is_file():
            return False
        info = self._load_info()
        return "sources" not in info or "begun by" in info

    def _load_info(self) -> dict[str, Any]:
        path = self.path / layout.RUN_INFO_FILE
        info = read_json(path) if path.is_file() else None
        if not isinstance(info, dict):
            raise RunError(f"{path} is missing or damaged")
        return info
