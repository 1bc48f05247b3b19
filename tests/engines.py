"""Helpers that drive an `Engine` directly, without the public interface."""

import torch

import torchswarm as ts
from torchswarm.compiler.ir import records
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.problem.problem import Problem
from torchswarm.space.domain import Domain
from torchswarm.space.space import Space
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.evaluation import Evaluation
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.stopping import StoppingCriteria
from torchswarm.swarm.topologies import TOPOLOGIES

CPU_BACKENDS = ["llvm", "eager"]
# The range of every variable in `create_cpu_engine`.
LOW = -5.0
HIGH = 4.0


def create_settings(*sizes, patience=None, tolerance=0.0, walls="bounce", **fields):
    """Returns `Settings` with the textbook boundary rule. The stopping criteria are plain keywords."""
    stopping = StoppingCriteria(patience=patience, tolerance=tolerance)
    return Settings(*sizes, stopping=stopping, walls=walls, **fields)


def create_engine(settings, low, high, controller):
    """Returns an engine on the device of `low`."""
    domain = Domain(torch.stack([low, high], -1).cpu().double().numpy())
    run_numbers = range(settings.first_run, settings.first_run + settings.runs)
    space = Space(domain, settings.dtype, low.device, settings.seed, run_numbers)
    return Engine(settings, space, controller)


def create_cpu_engine(settings, topology="global", backend="llvm", dim=19):
    """Returns an engine on the box [LOW, HIGH]. `topology` is a name in `TOPOLOGIES`, or "random"."""
    if topology == "random":
        controller = ts.RandomChoice(every=3)
    else:
        controller = ts.Controller([TOPOLOGIES[topology]])
    with ts.use_backend(backend):
        return create_engine(settings, torch.full((dim,), LOW), torch.full((dim,), HIGH), controller)


def run_engine(engine, objective, iterations):
    evaluator = ProblemEvaluator(Problem(engine.space.domain, objective), engine.space, engine.settings)
    engine.run_iterations(evaluator, iterations)


def compute_final_state(settings, *engine_args, objective=ts.functions.rastrigin, **engine_kwargs):
    """Runs `create_cpu_engine`'s engine for its whole budget, and returns the state's tensors by name."""
    engine = create_cpu_engine(settings, *engine_args, **engine_kwargs)
    run_engine(engine, objective, settings.iterations)
    return records.get_leaves(engine.state)


def tell_costs(engine, costs, inequalities=None):
    engine.update_state(Evaluation(costs, inequalities))


def prevent_fusion(function):
    """Wraps an objective so that the engine calls it between the kernels."""
    return FunctionAdapter(function, "f", CallConvention(vectorized=True, numpy=False))
