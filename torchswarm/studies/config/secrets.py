"""Keeps the values of `${oc.env:...}` interpolations out of stored configs, logs and error messages."""

import copy
import json
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from torchswarm.studies.errors import RunError

KeyPath = tuple[Any, ...]  # the mapping keys and list indices from the root of a config to a value
EnvironmentVariables = dict[str, str | None]  # values by name; None for a variable that is not set

# A shorter value would match unrelated text, so it is redacted only as a whole quoted string.
_MIN_SUBSTRING_LENGTH = 4
_TRUNCATED_LENGTHS = range(8, 81)  # error messages truncate values to at most 80 characters
_JOB_INTERPOLATION = re.compile(r"\$\{(?:hydra|now):[^${}]*\}")  # cannot be resolved again on resuming


class Secrets:
    """The config keys that depend on environment variables, and the values of those variables.

    Attributes:
        interpolations: The unresolved text of each such key.
        variables: The environment variables that each such key reads.
    """

    def __init__(self) -> None:
        self.interpolations: dict[KeyPath, str] = {}
        self.variables: dict[KeyPath, EnvironmentVariables] = {}
        self._replacements: dict[str, str] = {}  # from a secret text to its `${oc.env:NAME}`
        self._patterns: dict[str, str] = {}  # from a secret text to the regular expression that finds it

    def add_variables(self, variables: EnvironmentVariables, resolved_value: object) -> None:
        """Redact the values of `variables` from now on.

        `resolved_value` is the config value that read `variables`. The strings in `resolved_value` that are
        substrings of a variable are redacted too, as `oc.decode` can split a variable.
        """
        strings = [leaf for leaf in _iterate_leaves(resolved_value) if isinstance(leaf, str) and leaf]
        for name, value in variables.items():
            if not value:
                continue
            substrings = [string for string in strings if string in value]
            for text in (value, *substrings):
                python_escaped = repr(text)[1:-1]
                json_escaped = json.dumps(text)[1:-1]
                for spelling in (text, python_escaped, json_escaped):
                    self._add_text(spelling, name)

    def _add_text(self, text: str, variable_name: str) -> None:
        patterns = _build_patterns(text)
        # The pattern of a whole value takes precedence over that of an equal truncation of another value.
        self._patterns = patterns | self._patterns | {text: patterns[text]}
        self._replacements |= dict.fromkeys(patterns, f"${{oc.env:{variable_name}}}")

    def restore_interpolations(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of the resolved config `values` in which each secret key is unresolved again."""
        values = copy.deepcopy(values)
        for (*parent_keys, key), interpolation in self.interpolations.items():
            _get_nested(values, parent_keys)[key] = interpolation
        return values

    def redact_text(self, text: str, output_directory: Path | str = "") -> str:
        """Replace each secret value in `text` by `${oc.env:NAME}`.

        Values that occur in `output_directory`, such as $HOME, are kept, so that printed paths stay usable.
        """
        values = [value for value in self._patterns if value not in str(output_directory)]
        if not values:
            return text
        pattern = "|".join(self._patterns[value] for value in sorted(values, key=len, reverse=True))
        return re.sub(pattern, lambda match: self._replacements[match[0]], text)

    def redact_strings(self, value: Any) -> Any:
        """Apply `redact_text` to the strings in nested dicts and lists."""
        if isinstance(value, dict):
            return {key: self.redact_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redact_strings(item) for item in value]
        if isinstance(value, str):
            return self.redact_text(value)
        return value

    @contextmanager
    def redact_errors(self, output_directory: Path | str = "") -> Iterator[None]:
        """Replace an exception whose traceback contains a secret value by a `RunError` with no cause."""
        try:
            yield
        except Exception as error:
            traceback_text = "".join(traceback.format_exception(error))
            if self.redact_text(traceback_text, output_directory) == traceback_text:
                raise
            message = str(error) if isinstance(error, RunError) else traceback_text.rstrip()
            raise RunError(self.redact_text(message, output_directory)) from None


def find_secrets(config: DictConfig) -> Secrets:
    """Resolve each interpolation in `config` separately, and record the environment variables read."""
    secrets = Secrets()

    def resolve_job_interpolation(match: re.Match[str]) -> str:
        resolved_value = OmegaConf.create([match[0]])[0]
        return secrets.redact_text(str(resolved_value))

    for key_path, parent, interpolation in _iterate_interpolations(config, ()):
        with _record_variables() as variables:
            try:
                resolved_value = _resolve_key(parent, key_path[-1])
            except OmegaConfBaseException:  # raised again on loading, when the message can be redacted
                resolved_value = None
        if variables:
            secrets.add_variables(variables, resolved_value)
            secrets.variables[key_path] = variables
            secrets.interpolations[key_path] = _JOB_INTERPOLATION.sub(
                resolve_job_interpolation, interpolation
            )
    return secrets


def resolve_secrets(config: DictConfig, secrets: Secrets) -> dict[str, Any]:
    """Resolve only the keys in `secrets`: any other `${...}` in a stored config is literal text."""
    values: Any = OmegaConf.to_container(config)
    for *parent_keys, key in secrets.interpolations:
        _get_nested(values, parent_keys)[key] = _resolve_key(_get_nested(config, parent_keys), key)
    return values


def _build_patterns(value: str) -> dict[str, str]:
    """Return the regular expressions for `value` and its truncations, by the text that each matches."""
    escaped = re.escape(value)
    if len(value) < _MIN_SUBSTRING_LENGTH:
        return {value: rf"""(?<=['"]){escaped}(?=['"])|\A{escaped}\Z"""}
    prefixes = (value[:length] for length in _TRUNCATED_LENGTHS)
    return {prefix: rf"{re.escape(prefix)}(?!\S)" for prefix in prefixes} | {value: escaped}


def _get_nested(container: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        container = container[key]
    return container


def _iterate_leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _iterate_interpolations(node: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Container, str]]:
    """Yield the key path, the parent node and the text of each interpolation below `node`."""
    unresolved: Any = OmegaConf.to_container(node)
    items = unresolved.items() if isinstance(unresolved, dict) else enumerate(unresolved)
    for key, value in items:
        if isinstance(value, dict | list):
            yield from _iterate_interpolations(node[key], (*key_path, key))
        elif isinstance(value, str) and OmegaConf.is_interpolation(node, key):
            yield (*key_path, key), node, value


def _resolve_key(parent: Any, key: Any) -> Any:
    """Return `parent[key]` as a fully resolved plain value."""
    value = parent[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


@contextmanager
def _record_variables() -> Iterator[EnvironmentVariables]:
    """Yield a dict that collects the variables that the `oc.env` resolver reads within the context."""
    variables: EnvironmentVariables = {}

    def read_variable(name: str, *default: Any) -> str | None:
        variables[name] = os.environ.get(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read_variable, replace=True)
    try:
        yield variables
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
