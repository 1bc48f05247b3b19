"""An environment defined by a step function in torch, which the compiler can fuse with a policy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchswarm.validation import validate_integer

# A state, action or observation: one tensor per variable, whose first axis runs over a batch of episodes.
TensorTuple = tuple[Tensor, ...]
# A (low, high) for a scalar state variable, or a sequence of them for a vector.
StartRange = Sequence[float] | Sequence[Sequence[float]]


class StepResult(NamedTuple):
    """The result of a simulator's step. A Python scalar applies to every episode."""

    state: TensorTuple
    reward: Tensor | float
    terminated: Tensor | bool = False


def wrap_angle(angle: Tensor) -> Tensor:
    """Returns the equivalent angle in [−π, π]."""
    return angle - math.tau * torch.round(angle * (1 / math.tau))


@dataclass(frozen=True)
class Simulator:
    """An environment written in torch, which the compiler can fuse with a policy into one kernel.

    States, actions and observations are tuples with one tensor [n] per variable, over a batch of n episodes.

    `step` may draw noise with `rand`, `randn`, `randint`, their `_like` forms, `normal`, `bernoulli`,
    `normal_`, `uniform_` and `exponential_`, with the episodes on the draw's first axis. That noise depends
    only on the task's seed, the episode and the step, so every policy sees the same noise. Other random
    functions use torch's global generator.

    Args:
        name: The name used in messages and reports.
        step: A function of (state, action) that returns (next state, reward, terminated). `terminated` is
            optional.
        start: For each state variable, the (low, high) from which its initial value is drawn. A list of k
            ranges makes that variable a vector [n, k]. If `start` is a named tuple, so is the state.
        actions: A (low, high) for each continuous action, or the number of discrete actions, in which case
            `step` receives the action's index as a float. A sequence of numbers gives one index for each.
        steps: The maximum number of steps in an episode.
        rewards: The number of rewards. With more than one, `step` returns a tuple of them or a tensor
            [n, rewards], and a search gives a front of policies. Each reward's sum is appended to the state.
        observe: Maps the state to the observation. By default the whole state is observed.
        observation_scale: A factor for each of the network's inputs.
        state_names: The names of the state variables in reports. By default, the field names of `start`.
        gymnasium_id: A Gymnasium environment with the same `state` and dynamics, for `PolicyTask.replay`.
        gymnasium_reward: False if that environment's reward differs from the simulator's.
    """

    name: str
    _: KW_ONLY
    step: Callable[[Any, TensorTuple], tuple[Any, ...]]  # the state may be the user's named tuple
    start: Sequence[StartRange]
    actions: int | Sequence[int] | Sequence[tuple[float, float]]
    steps: int
    rewards: int = 1
    observe: Callable[[Any], Sequence[Tensor]] = tuple
    observation_scale: Sequence[float] | None = None
    state_names: Sequence[str] = ()
    gymnasium_id: str | None = None
    gymnasium_reward: bool = True

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps)
        validate_integer("rewards", self.rewards)
        ranges = self.start_ranges
        if not ranges or not all(math.isfinite(high - low) and low <= high for low, high in ranges):
            raise ValueError(f"start={self.start!r} must hold a finite (low, high) for each state variable")
        if self.state_names and len(self.state_names) != len(self.start):
            raise ValueError(f"state_names={self.state_names!r} must name each entry of start")
        object.__setattr__(self, "actions", _validate_actions(self.actions))

    @property
    def start_ranges(self) -> list[tuple[float, float]]:
        """The initial (low, high) of each scalar component of the state. Empty if `start` is malformed."""
        entries = [np.asarray(entry, dtype=float) for entry in self.start]
        if not entries or any(entry.shape[-1:] != (2,) or entry.ndim > 2 for entry in entries):
            return []
        ranges = [(low, high) for entry in entries for low, high in entry.reshape(-1, 2).tolist()]
        return ranges + [(0.0, 0.0)] * self._reward_sum_count

    @property
    def _reward_sum_count(self) -> int:
        """The number of the state's last components that hold the rewards' sums."""
        return self.rewards if self.rewards > 1 else 0

    @property
    def state_size(self) -> int:
        """The number of scalar components of the state."""
        return len(self.start_ranges)

    @property
    def state_labels(self) -> list[str]:
        """The name of each scalar component of the state. Empty if the variables have no names."""
        names = self.state_names or getattr(self.start, "_fields", ())
        labels = []
        for name, entry in zip(names, self.start, strict=False):
            if np.ndim(entry) == 1:
                labels.append(name)
            else:
                labels += [f"{name}[{index}]" for index in range(len(entry))]
        return labels

    def compute_observation(self, flat_state: TensorTuple) -> TensorTuple:
        """Calls `observe`. The argument and the result hold one tensor [n] per scalar component."""
        observation = self.observe(self._unflatten_state(flat_state))
        return _flatten_variables(observation, flat_state[0])

    def compute_step(self, flat_state: TensorTuple, action: TensorTuple) -> StepResult:
        """Calls `step` and checks its result. Both states hold one tensor [n] per scalar component."""
        template = flat_state[0]
        result = StepResult(*self.step(self._unflatten_state(flat_state), action))
        next_state = _flatten_variables(result.state, template)
        variable_count = len(flat_state) - self._reward_sum_count
        if len(next_state) != variable_count:
            raise ValueError(
                f"{self.name} starts with {variable_count} state variables, "
                f"but step returns {len(next_state)}"
            )
        if self.rewards > 1:
            rewards = self._split_rewards(result.reward, template)
            next_state += tuple(map(torch.add, flat_state[variable_count:], rewards))
            result = result._replace(reward=rewards[0])
        elif isinstance(result.reward, tuple | list):
            raise ValueError(f"{self.name} returns several rewards, so it needs rewards={len(result.reward)}")
        for name, value in (("reward", result.reward), ("terminated", result.terminated)):
            shape = tuple(getattr(value, "shape", ()))
            if shape not in ((), template.shape):
                raise ValueError(
                    f"{self.name} returns {name} in shape {list(shape)}; expected one value per episode"
                )
        return StepResult(next_state, result.reward, _convert_to_flags(result.terminated, template))

    def _split_rewards(self, rewards: Any, template: Tensor) -> TensorTuple:
        components = _flatten_variables(rewards if isinstance(rewards, tuple | list) else [rewards], template)
        if len(components) != self.rewards:
            raise ValueError(f"{self.name} has rewards={self.rewards}, but step returns {len(components)}")
        return components

    def _unflatten_state(self, flat_state: TensorTuple) -> TensorTuple:
        """Returns the state in the structure of `start`, as a copy that the user's functions may modify."""
        components = iter(flat_state)
        variables = []
        for entry in self.start:
            if np.ndim(entry) == 1:
                variables.append(next(components).clone())
            else:
                variables.append(torch.stack([next(components) for _ in entry], -1))
        if hasattr(self.start, "_fields"):
            state_type: Callable[..., Any] = type(self.start)
            return state_type(*variables)
        return tuple(variables)


def _validate_actions(actions: Any) -> int | Sequence[int] | Sequence[tuple[float, float]]:
    """Checks the user's `actions` argument, and returns it with any counts as Python integers."""
    if isinstance(actions, int | np.integer):
        return validate_integer("actions", actions, minimum=2)
    if len(actions) and all(np.ndim(count) == 0 for count in actions):
        return tuple(validate_integer("actions", count, minimum=2) for count in actions)
    if not len(actions) or not all(low <= high for low, high in actions):
        raise ValueError(f"actions={actions!r} must be a count, or a (low, high) for each action")
    return actions


def _convert_to_flags(terminated: Tensor | ArrayLike, template: Tensor) -> Tensor | bool:
    """Converts `terminated` to booleans. Any nonzero number ends an episode."""
    if isinstance(terminated, Tensor):
        return terminated if terminated.dtype == torch.bool else terminated != 0
    if np.ndim(terminated) == 0:
        return bool(terminated)
    return torch.as_tensor(terminated, device=template.device) != 0


def _flatten_variables(variables: Iterable[Tensor | float], template: Tensor) -> TensorTuple:
    """Splits vectors and broadcasts scalars, so that each component has the shape of `template`."""
    components: list[Tensor] = []
    for variable in variables:
        if not isinstance(variable, Tensor):
            variable = torch.full_like(template, variable)
        if variable.ndim > template.ndim:
            components += variable.unbind(-1)
        else:
            components.append(variable.expand_as(template))
    return tuple(components)
