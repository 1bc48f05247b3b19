"""Renders one episode of a policy as a GIF, if its Gymnasium environment can draw without a display."""

import contextlib
import io
import logging
import os
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchswarm.policies.environments import GymnasiumRollout
from torchswarm.policies.environments.conversion import to_gymnasium_action
from torchswarm.policies.task import PolicyTask
from torchswarm.process_pool import ProcessPool, can_start_workers

log = logging.getLogger(__name__)

# These limits keep the file small and the report quick to build. All are empirical.
_MAX_STEPS = 500
_FRAMES_PER_SECOND = 12
_MAX_FRAME_SIZE = (320, 320)  # in pixels
_TIMEOUT_SECONDS = 120

_STDERR_DESCRIPTOR = 2


def render_animation(task: PolicyTask, weights: Tensor) -> np.ndarray | None:
    """The bytes of the GIF, or None if rendering fails.

    A worker process renders it, because a renderer may crash when there is no display.
    """
    if not isinstance(task.rollout, GymnasiumRollout) or not can_start_workers():
        return None
    with contextlib.closing(ProcessPool(_disable_display)) as pool:
        try:
            pool.start_workers(1)
            gif = pool.workers[0].submit(_render_gif, task, weights.cpu()).result(_TIMEOUT_SECONDS)
        except Exception as error:  # the report is complete without the animation
            log.debug("%s was not rendered: %r", task.name, error)
            return None
    return np.frombuffer(gif, np.uint8)


@contextlib.contextmanager
def _disable_display() -> Iterator[None]:
    """Sets up the worker process. Also discards stderr, where renderers report the missing display."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)
    yield


@torch.no_grad()
def _render_gif(worker_state: None, task: PolicyTask, weights: Tensor) -> bytes:
    assert isinstance(task.rollout, GymnasiumRollout)
    policy = task.to_module(weights)
    frames = []
    with contextlib.closing(task.rollout.create_environment(render_mode="rgb_array")) as env:
        steps_per_second = env.metadata.get("render_fps") or _FRAMES_PER_SECOND
        steps_per_frame = max(1, round(steps_per_second / _FRAMES_PER_SECOND))
        observation, _ = env.reset(seed=0)
        for step in range(min(task.rollout.steps, _MAX_STEPS)):
            if step % steps_per_frame == 0:
                frame = Image.fromarray(np.asarray(env.render()))
                frame.thumbnail(_MAX_FRAME_SIZE)
                frames.append(frame)
            action = to_gymnasium_action(policy(observation).numpy(), env.action_space)
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
    frame_milliseconds = 1000 * steps_per_frame / steps_per_second
    with io.BytesIO() as file:
        frames[0].save(
            file, "GIF", save_all=True, append_images=frames[1:], duration=frame_milliseconds, loop=0
        )
        return file.getvalue()
