"""Finds and reads the built-in config files and the user's.

A function's `hydra_config` is the `hydra` node of a composed config.

An experiment file is `.yaml` or `.yml`, in UTF-8 or in UTF-16 with a byte order mark. It can't reuse the name
of a built-in experiment.
"""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, DictConfig, OmegaConf

from torchswarm.studies.config import hydra_internals
from torchswarm.studies.config.schema import Config
from torchswarm.studies.errors import RunError, collapse_whitespace

HYDRA_VERSION = "1.3"

_GLOBAL_GROUPS = ("experiment", "launcher")  # config groups whose files set top-level keys
_YAML_SUFFIXES = (".yaml", ".yml")


def _find_built_in_directory() -> Path:
    """Return conf/, which is inside the package in a wheel, and beside the package in a checkout."""
    package_directory = Path(__file__).resolve().parents[2]
    if (package_directory / "conf" / "config.yaml").is_file():
        return package_directory / "conf"
    return package_directory.parent / "conf"


BUILT_IN_DIRECTORY = _find_built_in_directory()


class FileConfigSource(hydra_internals.BaseFileConfigSource):
    """A reader that accepts `.yml`, any letter case, UTF-16 and a missing `# @package` header.

    Hydra accepts a replacement for its reader only if the class has the same name.
    """

    def is_config(self, config_path: str) -> bool:
        return bool(_find_config_files(Path(self.path), config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        paths = _find_config_files(Path(self.path), config_path)
        if not paths:
            return super().load_config(config_path)
        content, header = _read_config_file(paths)
        group = Path(config_path).parts[0]
        if group == "experiment" and not content:  # the default experiment would run under this name
            raise RunError(f"{paths[0]} is empty")
        if header["package"] is None and group in _GLOBAL_GROUPS:
            header["package"] = "_global_"
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", content, header)


def configure_hydra() -> None:
    """Register the schema and `FileConfigSource` with Hydra."""
    hydra_internals.register_config_source(FileConfigSource)
    ConfigStore.instance().store("schema", Config)


def create_config_loader(user_directories: Sequence[Path]) -> ConfigLoader:
    """Return a loader that composes configs as the command line does, for use outside `hydra.main`."""
    configure_hydra()
    setup_globals()
    version.setbase(HYDRA_VERSION)
    return hydra_internals.build_config_loader(BUILT_IN_DIRECTORY, user_directories)


def get_user_directories(hydra_config: DictConfig) -> list[Path]:
    """Return the directories that were given as --config-dir."""
    return [
        Path(source.path)
        for source in hydra_config.runtime.config_sources
        if source.provider == hydra_internals.CONFIG_DIR_PROVIDER
    ]


def read_user_experiment(hydra_config: DictConfig) -> dict[str, Any]:
    """Return the unresolved content of the selected experiment file, or `{}` for a built-in experiment."""
    experiment_name = hydra_config.runtime.choices.get("experiment")
    if not isinstance(experiment_name, str):
        return {}
    for directory in get_user_directories(hydra_config):
        paths = _find_config_files(directory, f"experiment/{experiment_name}")
        if paths and directory != BUILT_IN_DIRECTORY:
            content, _ = _read_config_file(paths)
            values: Any = OmegaConf.to_container(content)
            return values
    return {}


def check_shadowed_files(user_directory: Path, overrides: Sequence[str]) -> None:
    """Report each user's file that has the name of a built-in file, which Hydra would silently prefer.

    Raises `RunError` if `overrides` select the file, and otherwise prints a warning.
    """
    if user_directory.resolve() == BUILT_IN_DIRECTORY:
        return
    for group in _GLOBAL_GROUPS:
        selected_names = _get_selected_names(group, overrides)
        for built_in_path in (BUILT_IN_DIRECTORY / group).iterdir():
            for user_path in _find_config_files(user_directory, f"{group}/{built_in_path.name}"):
                message = f"{user_path} is shadowed by the built-in {group} of that name: rename the file"
                if built_in_path.stem in selected_names:
                    raise RunError(message)
                print(f"warning: {message}", file=sys.stderr)


def _get_selected_names(group: str, overrides: Sequence[str]) -> set[str]:
    """Return the case-folded names of the files that `overrides` select from the config `group`."""
    names = set()
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key == group:
            names |= {_remove_yaml_suffix(name.strip("[]'\" ")).casefold() for name in value.split(",")}
    return names


def _remove_yaml_suffix(name: str) -> str:
    return Path(name).stem if name.lower().endswith(_YAML_SUFFIXES) else name


def _find_config_files(root: Path, config_name: str) -> list[Path]:
    """Return the YAML files that match `config_name` exactly, or else those that match in any letter case."""
    directory = root / Path(config_name).parent
    if not directory.is_dir():
        return []
    stem = _remove_yaml_suffix(Path(config_name).name)
    yaml_files = [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in _YAML_SUFFIXES and path.is_file()
    ]
    exact_matches = [path for path in yaml_files if path.stem == stem]
    return exact_matches or [path for path in yaml_files if path.stem.casefold() == stem.casefold()]


def _read_config_file(matching_paths: list[Path]) -> tuple[Container, dict[str, str | None]]:
    """Return the content and the Hydra header of the only file in `matching_paths`."""
    path, *other_paths = matching_paths
    if other_paths:
        raise RunError(f"{path} and {other_paths[0].name} have the same name: keep one of the files")
    data = path.read_bytes()
    try:
        content = OmegaConf.load(io.BytesIO(data))
    except yaml.reader.ReaderError as error:
        raise RunError(
            f"{path} is not UTF-8 text ({error.reason} at position {error.position}): save the file as UTF-8"
        ) from None
    except yaml.YAMLError as error:
        raise RunError(f"{path} is not valid YAML: {collapse_whitespace(str(error))}") from None
    text = yaml.reader.Reader(data).buffer  # the header is in comments, which parsing drops
    return content, FileConfigSource.parse_header(text.strip("\ufeff\0"))
