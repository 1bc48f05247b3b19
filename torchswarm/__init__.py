"""Particle swarm optimisation as batched PyTorch tensors."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# A worker process sets this variable, so that it imports torch only if its functions need torch.
if TYPE_CHECKING or not os.environ.get("TORCHSWARM_LAZY_IMPORTS"):
    from torchswarm.api.history import History
    from torchswarm.api.minimize import minimize
    from torchswarm.api.options import Options
    from torchswarm.api.result import Result
    from torchswarm.api.swarm import Swarm
    from torchswarm.compiler.runtime.dispatch import use_backend
    from torchswarm.controllers.actions import Action, Chooser, RandomChoice, Timetable
    from torchswarm.controllers.learned import Learned
    from torchswarm.fitting.api import curve_fit, least_squares
    from torchswarm.fitting.result import FitResult
    from torchswarm.objectives import functions
    from torchswarm.objectives.formula import Formula
    from torchswarm.objectives.fused import fuse
    from torchswarm.policies.serialization import load_policy
    from torchswarm.policies.simulator import Simulator
    from torchswarm.policies.task import PolicyTask
    from torchswarm.space.variables import Choice, Integer, Real
    from torchswarm.status import Status
    from torchswarm.swarm import moves
    from torchswarm.swarm.controller import Controller
    from torchswarm.swarm.move import Move, Run
    from torchswarm.swarm.settings import Coefficients
    from torchswarm.swarm.topologies import Topology
    from torchswarm.training.train_controller import train_controller

if TYPE_CHECKING:
    from torchswarm.integrations.evotorch import PSO, PolicyProblem
    from torchswarm.integrations.gymnasium_env import SwarmEnv
    from torchswarm.integrations.plotting import animate, plot_convergence, plot_front
    from torchswarm.integrations.scipy_optimize import scipy_method

__all__ = [
    "PSO",
    "Action",
    "Choice",
    "Chooser",
    "Coefficients",
    "Controller",
    "FitResult",
    "Formula",
    "History",
    "Integer",
    "Learned",
    "Move",
    "Options",
    "PolicyProblem",
    "PolicyTask",
    "RandomChoice",
    "Real",
    "Result",
    "Run",
    "Simulator",
    "Status",
    "Swarm",
    "SwarmEnv",
    "Timetable",
    "Topology",
    "animate",
    "curve_fit",
    "functions",
    "fuse",
    "least_squares",
    "load_policy",
    "minimize",
    "moves",
    "plot_convergence",
    "plot_front",
    "scipy_method",
    "train_controller",
    "use_backend",
]

# These are imported on first use, as EvoTorch, Matplotlib, Gymnasium and SciPy are slow to import.
_LAZY_MODULES = {
    "PSO": "evotorch",
    "PolicyProblem": "evotorch",
    "SwarmEnv": "gymnasium_env",
    "animate": "plotting",
    "plot_convergence": "plotting",
    "plot_front": "plotting",
    "scipy_method": "scipy_optimize",
}
# The modules of the other public names, which are imported on first use only in a worker process.
_CORE_MODULES = {
    "Action": "controllers.actions",
    "Choice": "space.variables",
    "Chooser": "controllers.actions",
    "Coefficients": "swarm.settings",
    "Controller": "swarm.controller",
    "FitResult": "fitting.result",
    "Formula": "objectives.formula",
    "History": "api.history",
    "Integer": "space.variables",
    "Learned": "controllers.learned",
    "Move": "swarm.move",
    "Options": "api.options",
    "PolicyTask": "policies.task",
    "RandomChoice": "controllers.actions",
    "Real": "space.variables",
    "Result": "api.result",
    "Run": "swarm.move",
    "Simulator": "policies.simulator",
    "Status": "status",
    "Swarm": "api.swarm",
    "Timetable": "controllers.actions",
    "Topology": "swarm.topologies",
    "curve_fit": "fitting.api",
    "fuse": "objectives.fused",
    "least_squares": "fitting.api",
    "load_policy": "policies.serialization",
    "minimize": "api.minimize",
    "train_controller": "training.train_controller",
    "use_backend": "compiler.runtime.dispatch",
}
_PUBLIC_SUBMODULES = {"functions": "objectives.functions", "moves": "swarm.moves"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"torchswarm.integrations.{_LAZY_MODULES[name]}"), name)
    if name in _CORE_MODULES:
        return getattr(importlib.import_module(f"torchswarm.{_CORE_MODULES[name]}"), name)
    if name in _PUBLIC_SUBMODULES:
        return importlib.import_module(f"torchswarm.{_PUBLIC_SUBMODULES[name]}")
    raise AttributeError(f"module 'torchswarm' has no attribute {name!r}")
