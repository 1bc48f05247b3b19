"""Selects the device for each pair of a task and a method, and for each training."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from torchswarm.compiler.runtime import dispatch
from torchswarm.devices.selection import select_device, select_device_by_size
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.schema import Config
from torchswarm.studies.config.task import Task
from torchswarm.training.trainer import Trainer


def use_configured_gpu(device: str) -> contextlib.AbstractContextManager[object]:
    """Makes the GPU that `device` names the current one, so that the user's own `.cuda()` calls use it."""
    if device == "auto":  # names no GPU, and small work should not pay for starting CUDA
        return contextlib.nullcontext()
    if dispatch.is_auto_device(device):
        named_device = dispatch.get_auto_gpu(device)
    else:
        named_device = dispatch.resolve_device(device)
    if named_device is None or named_device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.device(named_device)


def select_trial_device(task: Task, method: Method, config: Config) -> torch.device:
    """Resolves `config.device` for the largest batch of trials that `method` may run on `task`."""
    batch_size = 1
    if not method.config.is_external:
        trial_count = task.count_trials(config)
        batch_size = min(trial_count, config.batch or trial_count)
    settings = replace(method.settings, runs=batch_size)
    return select_device(config.device, method.problem, settings, config.build_execution())


def build_trainer_on_selected_device(
    device: str, build_trainer: Callable[[torch.device], Trainer]
) -> Trainer:
    """Resolves `device`. The selection needs a trainer's problems, so `build_trainer` may be called twice."""
    if not dispatch.is_auto_device(device) or not torch.cuda.is_available():
        return build_trainer(dispatch.resolve_device(device))
    cpu_trainer = build_trainer(dispatch.CPU)
    training_problems = cpu_trainer.curriculum(np.random.default_rng(0))
    searches = [(sample.problem, sample.settings) for sample in training_problems]
    selected_device = select_device_by_size(device, searches, repeats=cpu_trainer.ppo.settings.updates)
    if selected_device == dispatch.CPU:
        return cpu_trainer
    return build_trainer(selected_device)
