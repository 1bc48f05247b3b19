"""Rollouts in Gymnasium environments. This package is imported on demand, because it loads Gymnasium.

An environment may have any observation space that Gymnasium can flatten. A process holds up to 16
environments, so a factory must return a new one on each call, and `reset(seed=...)` must determine the
episode. With an id, `env_kwargs` is copied for each environment. Environments close when the search ends.

Gymnasium's own ids, with plain `env_kwargs` and torch's own layers, run in this process and, after one
second, in a spawned worker per further torch thread. A custom environment, wrapper or module stays in this
process, so it may use threads and global state. With `actors`, any environment runs in Ray actors. The number
of processes never changes a return, and no `__main__` guard is needed.
"""

from torchswarm.policies.environments.factory import build_environment_factory
from torchswarm.policies.environments.replay import replay_episodes
from torchswarm.policies.environments.rollout import GymnasiumRollout
from torchswarm.policies.environments.vector.rollout import VectorRollout

__all__ = ["GymnasiumRollout", "VectorRollout", "build_environment_factory", "replay_episodes"]
