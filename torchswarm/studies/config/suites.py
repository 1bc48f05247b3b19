"""The functions of benchmark suites as objectives: the suites of `ioh`, and CEC 2017 from `minionpy`.

- `bbob` and `sbox` have functions 1 to 24, in 2 or more dimensions.
- `cec2017` has functions 1 and 3 to 30, in 10, 30, 50 or 100 dimensions.
- `cec2022` has functions 1001 to 1012, in 10 or 20 dimensions.
- `cec2013` (niching) has functions 1101 to 1120, and takes `dim: null`.
- `star_real`, `star_integer` and `pbo` are numbered as in `ioh`, and take 2 or more dimensions. Some
  functions of `pbo` need a square number.
- `graph` is numbered as in `ioh`, and takes `dim: null`.

In the first five suites, `best` is the error from the optimum, and in the others from the best value found.
Maximized functions are negated. Both libraries bundle their data.

In a league, the user's own functions form the suite `other`. Their errors are from the best value found, so
they compare only the methods of one run.
"""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchswarm.studies.config import extras
from torchswarm.validation import validate_choice, validate_integer

_SUITES_WITH_OPTIMA = ("bbob", "sbox", "cec2013", "cec2017", "cec2022")
_INTEGER_SUITES = ("pbo", "graph", "star_integer")
_FIXED_DIMENSION_SUITES = ("cec2013", "graph")  # each function has its own dimension
# In other dimensions, some functions of these suites have no data files.
_SUPPORTED_DIMENSIONS = {"cec2017": (10, 30, 50, 100), "cec2022": (10, 20)}
_CEC2017_FUNCTION_NUMBERS = [1, *range(3, 31)]  # the competition's organizers withdrew function 2

SUITES = (*_SUITES_WITH_OPTIMA, *_INTEGER_SUITES, "star_real")
# Matches a suite ("bbob") or one function ("bbob_f3"). The groups are the suite and the function number.
NAME_PATTERN = re.compile(rf"({'|'.join(SUITES)})(?:_f(\d+))?")


def get_function_numbers(suite: str) -> list[int]:
    """Return the numbers of the functions in `suite`, in ascending order."""
    if suite == "cec2017":
        return _CEC2017_FUNCTION_NUMBERS
    return sorted(_get_problem_class(suite).problems)


class SuiteFunction:
    """A function of a benchmark suite, which maps points [n, D] to costs [n].

    Attributes:
        suite: The name of the suite.
        bounds: The lower and upper bound of each variable, [D, 2].
        is_error: Whether a cost is the error from the known optimum. Otherwise a cost is the function's
            value, negated if the suite maximizes.
        has_integer_variables: Whether all variables are integers.
    """

    def __init__(self, suite: str, number: int, instance: int, dim: int | None) -> None:
        self._arguments = (suite, number, instance, dim)
        self.suite = suite
        self.is_error = suite in _SUITES_WITH_OPTIMA
        self.has_integer_variables = suite in _INTEGER_SUITES
        valid_numbers = get_function_numbers(suite)
        if number not in valid_numbers:
            raise ValueError(
                f"the {suite.upper()} suite has no function {number}: "
                f"the numbers range from {valid_numbers[0]} to {valid_numbers[-1]}"
            )
        dim = _validate_dimension(suite, dim)
        self._function: Callable[[np.ndarray], ArrayLike]
        if suite == "cec2017":
            self._load_cec2017_function(number, instance, dim)
        else:
            self._load_ioh_function(number, instance, dim)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __call__(self, points: np.ndarray) -> np.ndarray:
        dtype = np.int32 if self.has_integer_variables else np.float64
        values = np.asarray(self._function(np.ascontiguousarray(points, dtype=dtype)), dtype=np.float64)
        if self.is_error:
            return np.maximum(self._sign * (values - self._optimum), 0)
        return self._sign * values

    def _load_cec2017_function(self, number: int, instance: int, dim: int) -> None:
        if instance != 1:
            raise ValueError(f"instance={instance} must be 1, as cec2017 has only one instance")
        problem = extras.import_optional("minionpy", "the CEC2017 suite").CEC2017Functions(number, dim)
        self._function = lambda points: problem(points.tolist())
        self._sign = 1.0
        self._optimum = problem.f_opt
        self.bounds = np.array(problem.bounds, dtype=np.float64)

    def _load_ioh_function(self, number: int, instance: int, dim: int) -> None:
        ioh = _import_ioh(self.suite)
        problem = ioh.get_problem(number, instance, dim, _get_problem_class(self.suite))
        self._function = problem
        self._sign = -1.0 if problem.meta_data.optimization_type == ioh.OptimizationType.MAX else 1.0
        self._optimum = problem.optimum.y
        self.bounds = np.stack([problem.bounds.lb, problem.bounds.ub], axis=1).astype(np.float64)


def _import_ioh(suite: str) -> ModuleType:
    return extras.import_optional("ioh", f"the {suite.upper()} suite")


def _get_problem_class(suite: str) -> Any:
    """Return the member of `ioh.ProblemClass` for `suite`."""
    return getattr(_import_ioh(suite).ProblemClass, suite.upper())


def _validate_dimension(suite: str, dim: int | None) -> int:
    """Return the dimension to pass to the suite's library."""
    if suite in _FIXED_DIMENSION_SUITES:
        if dim is not None:
            raise ValueError(f"dim={dim!r} must be null, as each function of {suite} has a fixed dimension")
        return 1  # ioh requires the argument, and ignores the value
    if dim is None:
        raise ValueError(f"dim=None must be set for {suite}")
    dim = validate_integer("dim", dim, 2)
    if suite in _SUPPORTED_DIMENSIONS:
        return validate_choice("dim", dim, _SUPPORTED_DIMENSIONS[suite])
    return dim
