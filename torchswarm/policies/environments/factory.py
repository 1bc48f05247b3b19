"""Creates Gymnasium environments from a registered id or a function, in this process or in a worker."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import gymnasium

Environment = gymnasium.Env[Any, Any]
EnvironmentFactory = Callable[..., Environment]

# Gymnasium's built-in environments, which read none of the user's state.
_SELF_CONTAINED_PACKAGES = tuple(
    f"gymnasium.envs.{package}" for package in ("box2d", "classic_control", "mujoco", "toy_text")
)


def build_environment_factory(
    source: str | EnvironmentFactory, keywords: dict[str, Any]
) -> EnvironmentFactory:
    """Binds `keywords` to `source`, which is a Gymnasium id or a function that creates an environment."""
    if isinstance(source, str):
        return RegisteredFactory(source, keywords)
    return functools.partial(source, **keywords)


class RegisteredFactory:
    """Creates environments from the `EnvSpec` of an id, which a worker process need not have registered.

    Each environment gets its own copy of every keyword argument that can be copied, and shares the others.
    """

    def __init__(self, environment_id: str, keywords: dict[str, Any]) -> None:
        self._copied_keywords: dict[str, Any] = {}
        self._shared_keywords: dict[str, Any] = {}
        for name, value in keywords.items():
            try:
                self._copied_keywords[name] = copy.deepcopy(value)
            except Exception:  # `__deepcopy__` and `__reduce__` may raise anything
                self._shared_keywords[name] = value
        # Only `make` resolves an id that has a module prefix or no version.
        with contextlib.closing(gymnasium.make(environment_id, **keywords)) as environment:
            assert environment.unwrapped.spec is not None
            self._spec = gymnasium.spec(environment.unwrapped.spec.id)

    def __call__(self, **overrides: Any) -> Environment:
        keywords = copy.deepcopy(self._copied_keywords) | self._shared_keywords | overrides
        keywords["disable_env_checker"] = True
        return gymnasium.make(self._spec, **keywords)

    @property
    def is_self_contained(self) -> bool:
        """Whether the environment runs none of the user's code and opens no window."""
        keywords = self._spec.kwargs | self._copied_keywords | self._shared_keywords
        return (
            isinstance(self._spec.entry_point, str)
            and self._spec.entry_point.startswith(_SELF_CONTAINED_PACKAGES)
            and not self._spec.additional_wrappers
            and keywords.get("render_mode") is None
            and _is_plain_data(keywords)
        )


def get_time_limit(environment: Environment) -> int | None:
    """Returns the limit of the outermost `TimeLimit` wrapper, if there is one."""
    while isinstance(environment, gymnasium.Wrapper):
        if isinstance(environment, gymnasium.wrappers.TimeLimit):
            break
        environment = environment.env
    return getattr(environment, "_max_episode_steps", None)


def _is_plain_data(value: object) -> bool:
    """Whether `value` consists only of built-in containers, numbers, strings and None."""
    if type(value) is dict:
        return _is_plain_data(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, int | float | str)
