"""Adapts the conventions of the source code for the generated reference. `mkdocs.yml` loads this module."""

import itertools
import logging
import re
from typing import Any

import griffe

# An entry of a docstring section that describes several parameters, such as "    x0, data: As in `minimize`."
_SHARED_ENTRY = re.compile(
    r"^(?P<indent> +)(?P<names>\w+(?:, \w+)+): (?P<text>.*(?:\n(?P=indent) +.*)*)", re.M
)
_TRAILING_COMMENT = re.compile(r"  # (.*)")


class SourceConventions(griffe.Extension):
    """Splits shared docstring entries, reads the comments of attributes, and adds implicit parameters."""

    def __init__(self) -> None:
        logging.getLogger("mkdocs.plugins.griffe").addFilter(_raise_on_warning)

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = _SHARED_ENTRY.sub(_split_entry, obj.docstring.value)

    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: Any, **kwargs: Any) -> None:
        if attr.docstring is not None or attr.lineno is None:
            return
        lines = agent.code.splitlines()
        comment = _find_comment(lines, attr.lineno - 1)
        if comment:
            attr.docstring = griffe.Docstring(comment[0].upper() + comment[1:], parent=attr)

    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """A named tuple's constructor takes its fields, and a move's takes those of its `Parameters`."""
        if "NamedTuple" in map(str, cls.bases):
            _add_parameters(cls, cls, griffe.ParameterKind.positional_or_keyword)
        elif "Parameters" in cls.members:
            record = cls.members["Parameters"]
            if record.is_attribute:  # assigned from another move
                record = cls.modules_collection[record.value.canonical_path]
            _add_parameters(cls, record, griffe.ParameterKind.keyword_only)

    def on_function(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """Shows a default such as `Options.walls` as its value."""
        for parameter in func.parameters:
            parameter.default = _resolve_default(parameter.default, func.modules_collection)


def _resolve_default(default: str | griffe.Expr | None, modules: griffe.ModulesCollection) -> Any:
    """Follows references to the attributes of torchswarm's classes and modules."""
    if not isinstance(default, griffe.ExprAttribute) or not default.canonical_path.startswith("torchswarm."):
        return default
    member = modules[default.canonical_path]
    return _resolve_default(member.value, modules) if member.is_attribute else default


def _raise_on_warning(record: logging.LogRecord) -> bool:
    """Makes a malformed docstring fail the build, which Zensical's `--strict` does not."""
    if record.levelno >= logging.WARNING:
        raise ValueError(record.getMessage())
    return True


def _add_parameters(cls: griffe.Class, record: griffe.Class, kind: griffe.ParameterKind) -> None:
    """Adds the fields of `record` to the constructor of `cls`, in place of any `**kwargs`."""
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    if "__init__" in cls.functions:
        declared = cls.functions["__init__"].parameters
        parameters = [item for item in declared if item.kind is not griffe.ParameterKind.var_keyword]
    for name, field in record.attributes.items():
        if "property" not in field.labels:
            parameters.append(
                griffe.Parameter(name, annotation=field.annotation, kind=kind, default=field.value)
            )
    cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))


def _split_entry(entry: re.Match[str]) -> str:
    return "\n".join(f"{entry['indent']}{name}: {entry['text']}" for name in entry["names"].split(", "))


def _find_comment(lines: list[str], index: int) -> str:
    """Returns the comment at the end of `lines[index]`, or else the comment lines directly above it."""
    if trailing_comment := _TRAILING_COMMENT.search(lines[index]):
        return trailing_comment[1]
    preceding_lines = (line.strip() for line in reversed(lines[:index]))
    comment_lines = list(itertools.takewhile(lambda line: line.startswith("#"), preceding_lines))
    return " ".join(line.removeprefix("# ") for line in reversed(comment_lines))
