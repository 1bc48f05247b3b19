"""Owns the one open instance of a vector environment, and validates what the instance returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from torchswarm.policies.environments.vector.observations import BatchFlattener, to_array
from torchswarm.validation import validate_integer

VectorEnvironment = VectorEnv[Any, Any, Any]  # or any object with `_REQUIRED_ATTRIBUTES`
VectorFactory = Callable[..., VectorEnvironment]  # its first argument is `num_envs`

_REQUIRED_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class RegisteredVectorFactory:
    """Calls `gymnasium.make_vec`. Keeps the `EnvSpec`, which another process need not have registered."""

    def __init__(self, environment_id: str, keywords: dict[str, Any]) -> None:
        self.keywords = keywords
        self._source: str | gymnasium.envs.registration.EnvSpec = environment_id

    def __call__(self, num_envs: int) -> VectorEnvironment:
        environment = gymnasium.make_vec(self._source, num_envs, **self.keywords)
        assert environment.unwrapped.spec is not None
        self._source = gymnasium.spec(environment.unwrapped.spec.id)
        return environment


def build_vector_factory(
    source: str | VectorFactory, keywords: dict[str, Any]
) -> tuple[VectorFactory, int | None]:
    """Binds `keywords` to `source`. Also returns any `num_envs` that `keywords` or a partial fixes."""
    keywords = dict(keywords)
    size = keywords.pop("num_envs", getattr(source, "keywords", {}).get("num_envs"))
    if size is not None:
        size = validate_integer("num_envs", size)
    if isinstance(source, str):
        return RegisteredVectorFactory(source, keywords), size
    return functools.partial(_call_factory, source, keywords), size


def _call_factory(function: VectorFactory, keywords: dict[str, Any], num_envs: int) -> VectorEnvironment:
    """Passes `num_envs` by name if possible, as it is not the first parameter of `make_vec` and others."""
    parameter = None
    with contextlib.suppress(ValueError):  # a compiled function may have no signature
        parameter = inspect.signature(function).parameters.get("num_envs")
    if parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY:
        return function(num_envs=num_envs, **keywords)
    return function(num_envs, **keywords)


class InstanceOwner:
    """Keeps at most one instance open, until `close`, garbage collection, or the interpreter's exit.

    Attributes:
        size: The `num_envs` of the latest instance.
        is_resizable: False if the user fixed `num_envs`, or the factory ignored the requested value.
    """

    def __init__(self, name: str, create_environment: VectorFactory, size: int, is_resizable: bool) -> None:
        self.size = size
        self.is_resizable = is_resizable
        self._name = name
        self._create_environment = create_environment
        # A forked process must not use the instance of its parent.
        self._instance_by_process: dict[int, VectorEnvironment] = {}
        weakref.finalize(self, _close_instance, self._instance_by_process)

    def __reduce__(self) -> tuple[object, ...]:
        return InstanceOwner, (self._name, self._create_environment, self.size, self.is_resizable)

    def close(self) -> None:
        _close_instance(self._instance_by_process)

    def resize(self, size: int) -> None:
        """Makes `get_instance` request `size` slots, if the factory allows that."""
        if self.is_resizable and size != self.size:
            self.close()
            self.size = size

    def get_instance(self) -> VectorEnvironment:
        """Returns the open instance, creating one if there is none."""
        process_id = os.getpid()
        if process_id not in self._instance_by_process:
            environment = self._create_environment(self.size)
            self._instance_by_process[process_id] = environment
            missing = [name for name in _REQUIRED_ATTRIBUTES if get_attribute(environment, name) is None]
            if missing:
                self.close()
                raise TypeError(
                    f"with vectorized=True, {self._name} must return a Gymnasium VectorEnv, but "
                    f"{environment!r:.80} has no {', '.join(missing)}"
                )
            actual_size = int(get_attribute(environment, "num_envs"))
            if actual_size != self.size:
                self.is_resizable = False
                self.size = actual_size
        return self._instance_by_process[process_id]


def get_attribute(environment: object, name: str) -> Any:
    """Returns the attribute of the outermost wrapper that has it, or None.

    `gymnasium.make` puts ordinary wrappers, which forward no `num_envs`, around batched simulators.
    """
    while isinstance(environment, gymnasium.Wrapper) and not hasattr(environment, name):
        environment = environment.env
    return getattr(environment, name, None)


def unpack_reset(
    result: Any, flatten: BatchFlattener, shape: tuple[int, int], name: str
) -> np.ndarray | Tensor:
    """Returns the flat observations in the `result` of `reset`, which must have `shape`."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{name}'s reset must return (observations, info), not {result!r:.80}")
    observations = flatten(result[0])
    if observations.shape != shape:
        raise ValueError(
            f"{name}'s flattened observations have shape {list(observations.shape)}, but its num_envs and "
            f"single_observation_space give {list(shape)}"
        )
    return observations


def validate_step(result: Any, size: int, name: str) -> None:
    """Raises an error unless the `result` of `step` follows Gymnasium's interface for `size` slots."""
    if len(result) != 5:
        raise TypeError(
            f"{name}'s step must return (observations, rewards, terminated, truncated, info), "
            f"not {len(result)} values"
        )
    for label, values in zip(("rewards", "terminated", "truncated"), result[1:4], strict=True):
        shape = to_array(values).shape
        if shape != (size,):
            raise ValueError(f"{name}'s step returned {label} of shape {list(shape)}; expected [{size}]")


def _close_instance(instance_by_process: dict[int, VectorEnvironment]) -> None:
    environment = instance_by_process.pop(os.getpid(), None)
    if close := getattr(environment, "close", None):
        close()
