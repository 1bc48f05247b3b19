"""The code that runs in a worker process to evaluate one point. This module must not import torch.

Functions, arguments and results travel as bytes from cloudpickle. An object that can't be pickled is then
reported as such, and does not break the process pool.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import random
import sys
import traceback
from typing import Any, NamedTuple

import cloudpickle
import numpy as np


class CallOutcome(NamedTuple):
    """The pickled result of a call, or else the call's exception."""

    output: bytes | None = None
    exception: bytes | None = None  # None also if the exception can't be pickled
    summary: str = ""  # the exception's type and message
    traceback: str = ""


def create_function_table() -> contextlib.nullcontext[dict[int, Any]]:
    """The state of a worker: the problem's functions by their index."""
    return contextlib.nullcontext({})


def load_function(functions: dict[int, Any], index: int, pickled_function: bytes, needs_torch: bool) -> None:
    """Does the imports that a call needs, so that those do not count towards the call's timeout."""
    if needs_torch:
        importlib.import_module("torch")
    if index not in functions:
        functions[index] = pickle.loads(pickled_function)


def call_function(functions: dict[int, Any], index: int, pickled_arguments: bytes, seed: int) -> CallOutcome:
    """Seeds the global generators first, so that a value does not depend on which worker computes it."""
    arguments = pickle.loads(pickled_arguments)
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(seed)
    try:
        output = functions[index](*arguments)
        if torch is not None and isinstance(output, torch.Tensor):
            output = output.detach().cpu().clone()  # a view would be pickled with all of its base
        return CallOutcome(cloudpickle.dumps(output))
    except BaseException as error:  # includes SystemExit
        pickled_error = None
        with contextlib.suppress(Exception):
            pickled_error = cloudpickle.dumps(error)
        return CallOutcome(None, pickled_error, summarize_exception(error), traceback.format_exc())
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()  # the worker may be killed


def summarize_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
