"""The only module that uses Hydra's private interfaces. Check each function when Hydra is upgraded."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins import file_config_source
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _locate, create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource

CONFIG_DIR_PROVIDER = "command-line"  # Hydra's provider name for the directory given as --config-dir


class BaseFileConfigSource(file_config_source.FileConfigSource):
    """Hydra's reader of YAML files, as a base class."""

    @classmethod
    def parse_header(cls, text: str) -> dict[str, str | None]:
        """Return the directives, such as `# @package`, in the leading comments of `text`."""
        return cls._get_header_dict(text)


def register_config_source(source_class: type[ConfigSource]) -> None:
    """Replace the reader that Hydra has registered for the scheme of `source_class`."""
    SourcesRegistry.instance().types[source_class.scheme()] = source_class


def build_config_loader(main_directory: Path, user_directories: Sequence[Path]) -> ConfigLoader:
    """Return a loader with the search path of a command that has `user_directories` as --config-dir."""
    search_path = create_config_search_path(str(main_directory))
    for directory in user_directories:
        search_path.prepend(CONFIG_DIR_PROVIDER, f"file://{directory}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def import_object(dotted_name: str) -> Any:
    """Import the object `dotted_name`. Unlike `hydra.utils.get_object`, this does not log a failure."""
    return _locate(dotted_name)


def is_basic_sweeper(sweeper_target: str) -> bool:
    """Return whether `hydra.sweeper._target_` names Hydra's default sweeper."""
    return sweeper_target.endswith(BasicSweeper.__name__)


def expand_sweep(overrides: list[Override]) -> list[list[str]]:
    """Return the overrides of each job that the basic sweeper would launch, in launch order."""
    batches = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return batches[0]


@contextmanager
def patch_lazy_help() -> Iterator[None]:
    """Convert argparse help to `str`. Hydra 1.3 passes a lazy object, which Python 3.14 rejects."""
    add_argument = argparse.ArgumentParser.add_argument

    def add_argument_with_text_help(
        parser: argparse.ArgumentParser, *names: str, **options: Any
    ) -> argparse.Action:
        if options.get("help") is not None:
            options["help"] = str(options["help"])
        return add_argument(parser, *names, **options)

    with mock.patch.object(argparse.ArgumentParser, "add_argument", add_argument_with_text_help):
        yield
