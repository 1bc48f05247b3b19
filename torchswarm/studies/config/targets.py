"""Imports and builds the user's objects, which a config names with `_target_`."""

import functools
import inspect
from typing import Any

from hydra.utils import instantiate

from torchswarm.studies.config import hydra_internals
from torchswarm.studies.errors import RunError


def is_target(value: object) -> bool:
    """Return whether `value` is a mapping with a `_target_` key."""
    return isinstance(value, dict) and "_target_" in value


def build_target(spec: Any, key: str, *, call_functions: bool) -> Any:
    """Return the object that `spec`, the value of the config key `key`, describes.

    A class is instantiated with the other keys of `spec`, and an instance is returned unchanged. A function
    is called as a factory if `call_functions` is true or `spec` has `_partial_: false`. Otherwise the
    function is returned, with the other keys bound as keyword arguments.
    """
    if not is_target(spec):
        raise RunError(f"{key}={spec!r} must be a mapping such as {{_target_: module.name}}")
    try:
        target = hydra_internals.import_object(str(spec["_target_"]))
        if inspect.isclass(target) or (call_functions and inspect.isroutine(target)):
            return _instantiate_spec(spec)
        if len(spec) == 1:
            return target
        return _instantiate_spec({"_partial_": True} | spec)
    except Exception as error:  # importing and instantiating run the user's code
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise RunError(f"{key}._target_={spec['_target_']} cannot be loaded ({reason})") from error


def _instantiate_spec(spec: dict[str, Any]) -> Any:
    """Call `hydra.utils.instantiate`, and convert each partial to a plain `functools.partial`.

    Hydra returns a subclass of `functools.partial` that inspects every call, which takes about 0.5 ms.
    """
    if spec.get("_recursive_", True):
        spec = {key: _build_nested_partials(value) for key, value in spec.items()}
    instance = instantiate(spec, _convert_="all")
    if not isinstance(instance, functools.partial):
        return instance
    return functools.partial(instance.func, *instance.args, **instance.keywords)


def _build_nested_partials(value: Any) -> Any:
    """Replace the `_partial_` targets in nested lists and dicts, before Hydra would build them."""
    if isinstance(value, list):
        return [_build_nested_partials(item) for item in value]
    if is_target(value) and value.get("_partial_"):
        return _instantiate_spec(value)
    if isinstance(value, dict) and value.get("_recursive_", True):
        return {key: _build_nested_partials(item) for key, item in value.items()}
    return value
