"""Validates plain config values against the schema, with errors that name the config key."""

import difflib
import functools
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, cast, get_type_hints

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from torchswarm.studies.errors import RunError

_LEADING_PARAMETER = re.compile(r"\w+(\[[\d, ]+\] )?=")  # as in "dim=0 ..." or "bounds[0] = ..."


@contextmanager
def wrap_config_errors(key: str) -> Iterator[None]:
    """Convert an error about an invalid value to a `RunError` that starts with the value's full config key.

    `key` is the key of the enclosing section, "" at the top level, or a phrase such as "swarm on sphere".
    """
    try:
        yield
    except OmegaConfBaseException as error:
        raise RunError(format_config_error(error, key)) from error
    except (ValueError, TypeError, MemoryError, OSError) as error:
        raise RunError(_prefix_message(key, str(error))) from error


def _prefix_message(key: str, message: str) -> str:
    if not key:
        return message
    if " " not in key and _LEADING_PARAMETER.match(message):
        return f"{key}.{message}"
    return f"{key}: {message}"


def format_config_error(error: OmegaConfBaseException, parent_key: str = "") -> str:
    """Return a one-line message for `error`, which was raised within the section `parent_key`."""
    key = ".".join(part for part in (parent_key, str(error.full_key or "")) if part)
    if isinstance(error, ConfigKeyError | ConfigAttributeError) and is_dataclass(error.object_type):
        valid_keys = [field.name for field in fields(error.object_type)]
        return f"{key} is not a config key{format_suggestion(str(error.key), valid_keys)}"
    return f"{key or 'config'}: {str(error).splitlines()[0]}"


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the closest of `valid_names`, or "" if none is close to `name`."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


class _SchemaDescription(NamedTuple):
    section_types: dict[str, type]  # the fields that are dataclasses themselves
    template: DictConfig  # the types and defaults of the other fields
    defaults: dict[str, Any]  # the template's values

    def is_default(self, name: str, value: object) -> bool:
        """Whether `value` equals the default of the field `name`, and needs no conversion of its type."""
        if name not in self.defaults:
            return False
        return type(value) is type(self.defaults[name]) and value == self.defaults[name]


@functools.cache
def _describe_schema(schema: Any) -> _SchemaDescription:
    section_types = {
        name: field_type
        for name, field_type in get_type_hints(schema).items()
        if isinstance(field_type, type) and is_dataclass(field_type)
    }
    template = OmegaConf.structured(schema)
    with open_dict(template):
        for name in section_types:
            template.pop(name, None)
    defaults: Any = OmegaConf.to_container(template)
    return _SchemaDescription(section_types, template, defaults)


def validate_config[T](schema: type[T], values: object, key: str = "") -> T:
    """Return the `values` of the section `key` as an instance of the dataclass `schema`.

    Unknown keys are rejected, including those that Hydra accepts with a `+` prefix.
    """
    if not isinstance(values, Mapping):
        raise RunError(f"{key}={values!r} must be a mapping")
    with wrap_config_errors(key):
        description = _describe_schema(cast(Hashable, schema))  # mypy rejects `type[T]` as a cache key
        arguments: dict[str, Any] = {
            name: validate_config(section_type, values.get(name, {}), f"{key}.{name}".lstrip("."))
            for name, section_type in description.section_types.items()
        }
        # OmegaConf is slow, and a command validates each task and method several times.
        changed_values = {
            name: value
            for name, value in values.items()
            if name not in description.section_types and not description.is_default(name, value)
        }
        if changed_values:
            typed_config = OmegaConf.merge(description.template, changed_values)
            typed_values: Any = OmegaConf.to_container(typed_config, throw_on_missing=True)
            arguments |= typed_values
        return schema(**arguments)


def to_unique_list(value: Any, key: str) -> list[Any]:
    """Return `value` as a list. Raises `RunError` for an empty list, or for a list with duplicates."""
    values = value if isinstance(value, list) else [value]
    if not values or any(values.count(item) > 1 for item in values):
        raise RunError(f"{key}={value!r} must be one value, or a non-empty list without duplicates")
    return values


def get_definition(definitions: Mapping[str, Any], name: str, key: str) -> dict[str, Any]:
    """Return the keys of the entry `name` in `definitions`, the section `key`; `{}` if there is no entry."""
    definition = definitions.get(name) or {}
    if not isinstance(definition, dict):
        raise RunError(f"{key}.{name}={definition!r} must be a mapping")
    return definition
