"""Records the Python state that a function reads, so that its trace is used only while that is unchanged.

Tracing takes a hundred times as long as a small kernel runs, and checking a guard takes microseconds. A guard
can't see all state, so `runtime.verification` also compares compiled code with the eager function. That
comparison runs only in some calls, so a guard must still cover the usual ways to store a number.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import logging
import numbers
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchswarm.torch_internals import GLOBAL_MODULE_HOOKS

# Instances of these types hold no mutable state that a trace depends on.
_CONSTANT_TYPES = (
    *(numbers.Number, str, bytes, range, slice, enum.Enum, logging.Logger),
    *(types.NoneType, types.EllipsisType, types.CodeType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
    type(dis.Positions.lineno),  # a field of a named tuple
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device),
)
# By type: the attributes that hold the wrapped function and its bound arguments.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
}
# Code from these packages gives the same result for the same arguments, so it is not inspected.
_PURE_PACKAGES = frozenset(
    {"torch", "torchswarm", "numpy", "math", "cmath", "operator", "_operator", "itertools", "functools"}
    | {"builtins", "typing", "collections", "dataclasses", "abc", "enum", "types", "__future__"}
)
# The exceptions: functions of those packages that read files or other state that a guard can't see.
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "vars", "getattr", "__import__"})
_FILE_READERS = frozenset({"load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap"})
_RANDOM_MODULE_PREFIXES = ("random.", "_random.", "secrets.", "numpy.random.")
_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")  # their closures hold a whole class namespace

_MAX_OBJECT_COUNT = 5000  # bounds the time to build and check a guard; chosen empirically
_HEAP_TYPE_FLAG = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE, which marks a class created at run time
_MISSING = object()


class Guard:
    """A snapshot of every global, closure cell, attribute, container and array that `root` can reach.

    Instances of `ignored_types` are not inspected.

    Attributes:
        is_complete: False if `root` can reach state that may change unobserved, such as a file or a clock.
        uses_external_random: Whether `root` can reach a random number generator from outside torch.
    """

    def __init__(self, root: object, ignored_types: tuple[type, ...] = ()) -> None:
        self.is_complete = True
        self.uses_external_random = False

        # The snapshot. Values are compared by identity, except for the contents of arrays.
        self._default_dtype = torch.get_default_dtype()
        self._items: list[tuple[Mapping[Any, object], object, object]] = []  # (mapping, key, value)
        self._attributes: list[tuple[object, str, object]] = []  # (owner, name, value)
        self._sequences: list[tuple[Collection[object], list[object]]] = []  # (container, its items in order)
        self._arrays: list[Callable[[], bool]] = []  # each returns whether an array is unchanged

        # The state of the traversal.
        self._pending = [root]
        self._referenced_names: set[str] = set()  # the global and attribute names in the inspected code
        self._modules: dict[types.ModuleType, set[str]] = {}  # with the names that have been looked up there
        self._visited: dict[int, object] = {}  # by ID; keeps each object alive, so that its ID is not reused
        skipped_types = _CONSTANT_TYPES + ignored_types
        while self._pending and len(self._visited) < _MAX_OBJECT_COUNT:
            value = self._pending.pop()
            if not isinstance(value, skipped_types) and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit_object(value)
            if not self._pending:
                self._watch_module_attributes()
        if self._pending:
            self.is_complete = False

    def is_valid(self) -> bool:
        """Returns whether the recorded state is unchanged."""
        for mapping, key, value in self._items:
            if mapping.get(key, _MISSING) is not value:
                return False
        for owner, name, value in self._attributes:
            if _get_attribute(owner, name) is not value:
                return False
        for container, items in self._sequences:
            if len(container) != len(items) or not all(map(operator.is_, container, items)):
                return False
        return torch.get_default_dtype() is self._default_dtype and all(map(operator.call, self._arrays))

    def _watch_items(self, mapping: Mapping[Any, object], keys: Iterable[object]) -> None:
        for key in keys:
            self._items.append((mapping, key, mapping.get(key, _MISSING)))
            self._pending.append(mapping.get(key))

    def _watch_attributes(self, owner: object, *names: str) -> None:
        for name in names:
            value = _get_attribute(owner, name)
            self._attributes.append((owner, name, value))
            self._pending.append(value)

    def _watch_order(self, container: Collection[object]) -> None:
        self._sequences.append((container, list(container)))

    def _watch_dict(self, mapping: Mapping[Any, object]) -> None:
        self._watch_items(mapping, list(mapping))
        self._watch_order(mapping)

    def _watch_module_attributes(self) -> None:
        """Watches those attributes of each visited module whose names occur in the inspected code."""
        for module, watched_names in self._modules.items():
            new_names = self._referenced_names - watched_names
            watched_names |= new_names
            if not _is_pure_module(module.__name__):
                self._watch_items(vars(module), new_names & vars(module).keys())
            elif module is np and "random" in new_names:
                self.uses_external_random = True

    def _visit_object(self, value: Any) -> None:
        module_name = _get_module_name(value)
        is_pure = _is_pure_module(module_name)
        if f"{module_name}.".startswith(_RANDOM_MODULE_PREFIXES):
            self.uses_external_random = True

        if isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, np.ndarray):
            self.is_complete &= not value.dtype.hasobject
            self._arrays.append(functools.partial(_is_array_unchanged, value, value.shape, value.tobytes()))
        elif isinstance(value, dict | list | set | tuple | frozenset):
            self._visit_container(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif wrapped := _get_wrapped_objects(value):
            self._pending += wrapped
        elif isinstance(value, type):
            if not is_pure:
                self._visit_class(value)
        elif isinstance(value, types.BuiltinFunctionType):
            self.is_complete &= is_pure
            if not isinstance(value.__self__, types.ModuleType):
                self._pending.append(value.__self__)
        elif isinstance(value, types.ModuleType):
            # The other modules of the standard library read the clock, the environment or files.
            self.is_complete &= is_pure or module_name.partition(".")[0] not in sys.stdlib_module_names
            self._modules[value] = set()
        else:
            self._visit_instance(value)

    def _visit_tensor(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or is_lazy(tensor):
            self.is_complete = False  # torch can't compare the values
            return
        self._arrays.append(functools.partial(_are_tensors_equal, tensor, tensor.detach().clone()))
        if tensor.is_leaf:
            self._watch_attributes(tensor, "grad")

    def _visit_container(self, container: Collection[object]) -> None:
        self._pending.append(type(container))
        if getattr(container, "__dict__", container) is not container:  # a subclass with attributes
            self._watch_dict(vars(container))
        if isinstance(container, dict):
            self._watch_dict(container)
            return
        self._pending += container
        if isinstance(container, list | set):
            self._watch_order(container)

    def _visit_instance(self, instance: Any) -> None:
        if hasattr(instance, "__dict__") and not hasattr(
            instance, "cache_info"
        ):  # `functools.cache` is opaque
            self._watch_dict(vars(instance))
            self._pending.append(type(instance))
            if isinstance(instance, torch.nn.Module):
                self._pending.append(GLOBAL_MODULE_HOOKS)
        elif dataclasses.is_dataclass(instance):  # with slots
            self._watch_attributes(
                instance, "__class__", *(field.name for field in dataclasses.fields(instance))
            )
        else:
            self.is_complete = False

    def _visit_class(self, cls: type) -> None:
        module = sys.modules.get(cls.__module__)
        is_builtin_module = (
            module is not None and not hasattr(module, "__file__") and cls.__module__ != "__main__"
        )
        if is_builtin_module or not cls.__flags__ & _HEAP_TYPE_FLAG:
            self.is_complete = False  # a class written in C may have hidden state
        members = vars(cls)
        self._watch_items(members, [name for name in members if _is_user_member(name, members[name])])
        self._watch_order(members)  # a new member may override an inherited one
        self._pending += cls.__bases__

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._watch_attributes(cell, "cell_contents")
        if _is_pure_module(function.__globals__.get("__name__", "")):
            return
        self._watch_attributes(function, "__code__", "__defaults__")
        self._pending += [function.__kwdefaults__, vars(function)]
        for code in _walk_code_objects(function.__code__):
            self._referenced_names.update(code.co_names)
            self.is_complete &= _FILE_READERS.isdisjoint(code.co_names)
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                if instruction.opname == "LOAD_GLOBAL":
                    self.is_complete &= name not in _IMPURE_BUILTINS
                    self._watch_items(function.__globals__, [name])
                elif instruction.opname == "IMPORT_NAME":
                    self.is_complete &= name in sys.modules
                    self._pending.append(sys.modules.get(name))


def _get_module_name(value: object) -> str:
    """Returns the name of the module that `value` is, or that defines `value` or its type."""
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return name if isinstance(name, str) else type(value).__module__


def _is_pure_module(name: str) -> bool:
    return name.partition(".")[0] in _PURE_PACKAGES


def _is_user_member(name: str, member: object) -> bool:
    """Returns whether a class member is a method or a value, rather than Python's own bookkeeping."""
    if isinstance(member, types.FunctionType):
        return name not in _ANNOTATION_FUNCTIONS
    return not name.startswith(("__", "_abc", "_field"))


def _get_wrapped_objects(value: object) -> list[object]:
    for wrapper_type, names in _WRAPPER_ATTRIBUTES.items():
        if isinstance(value, wrapper_type):
            return [getattr(value, name) for name in names]
    return []


def _get_attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name, None)
    except ValueError:  # a closure cell whose variable is not yet assigned
        return None


def _walk_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields `code`, and the code of every function or class that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code_objects(constant)


def _is_array_unchanged(array: np.ndarray, shape: tuple[int, ...], content: bytes) -> bool:
    return array.shape == shape and array.tobytes() == content


def _are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this compares dtypes and treats NaN as equal to NaN."""
    if first.dtype != second.dtype or first.device != second.device or first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
