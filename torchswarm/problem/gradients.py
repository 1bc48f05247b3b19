"""Validates the option `jac`, and builds the function that gives the objective's true gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchswarm.objectives.fused import Fused
from torchswarm.objectives.objective import Objective
from torchswarm.policies.task import PolicyTask
from torchswarm.problem import gradient_functions
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.space.domain import Domain

AUTOGRAD = "autograd"
# SciPy's names for finite differences, which the smooth moves use without `jac`.
FINITE_DIFFERENCE_SCHEMES = ("2-point", "3-point", "cs")


@dataclass(frozen=True)
class Gradient:
    """The source of the objective's gradient.

    Attributes:
        function: Maps points [n, D] to gradients [n, D], or to [n, 1 + D] with `includes_value`.
        includes_value: Whether the first column holds the objective's values.
        is_autograd: Whether `function` uses autograd.
    """

    function: Objective
    includes_value: bool
    is_autograd: bool


def is_gradient_given(jac: object) -> bool:
    """Validates `jac`, and returns whether it provides true gradients."""
    if jac is None or jac is False or (isinstance(jac, str) and jac in FINITE_DIFFERENCE_SCHEMES):
        return False
    if jac is True or callable(jac) or (isinstance(jac, str) and jac == AUTOGRAD):
        return True
    raise ValueError(f'jac={jac!r:.80} must be "autograd", True, a function or None')


def build_gradient(
    f: Callable[..., Any], jac: Any, domain: Domain, convention: CallConvention, noisy: bool | None
) -> tuple[Callable[..., Any], Gradient]:
    """Returns a function of the objective's values alone, and the source of its gradient."""
    if isinstance(f, PolicyTask):
        raise ValueError("jac can't be set with a PolicyTask, whose returns are not differentiated")
    if noisy:
        raise ValueError("jac can't be set with noisy=True, as the line searches need exact values")
    if domain.is_integer.all():
        raise ValueError("jac can't be set, as all variables are integers or choices")

    variables = convention.variables
    function = f
    wrapper: gradient_functions.FunctionWrapper
    if callable(jac):
        wrapper = gradient_functions.GradientOnly(jac, variables)
    elif jac is True:
        function = gradient_functions.ValueOfPair(f.function if type(f) is Fused else f, variables)
        wrapper = gradient_functions.ValueAndGradientOfPair(function.function, variables)
    else:
        if convention.numpy:
            raise ValueError(f"numpy=True can't be set, as {gradient_functions.AUTOGRAD_HINT}")
        wrapper = gradient_functions.AutogradObjective(get_eager_function(f), variables)
        convention = convention._replace(numpy=False)
        if isinstance(f, Objective) and type(f) is not Fused:
            convention = convention._replace(vectorized=True)
    adapter = build_derivative_adapter(wrapper, "jac", convention, convention.has_data)
    includes_value = not callable(jac)
    adapter.default_value_shape = (includes_value + domain.dim,)
    return function, Gradient(adapter, includes_value, is_autograd=isinstance(jac, str))


def get_eager_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` without its kernel, through which autograd can't differentiate."""
    if type(function) is Fused:
        return function.function
    return function.reference if isinstance(function, Fused) else function


def build_derivative_adapter(
    wrapper: Any, name: str, convention: CallConvention, takes_data: bool
) -> FunctionAdapter:
    """The first calls of the function itself have already detected one that takes only a single point."""
    convention = convention._replace(vectorized=convention.vectorized is not False, has_data=takes_data)
    return FunctionAdapter(wrapper, name, convention, is_derivative=True)
