"""Fuzzes random compositions of the catalogue's operators.

One program computes a whole composition, and also stores each intermediate value. Eager torch repeats each
step on the program's own operands, so rounding errors do not accumulate, and a mismatch names its operator.
"""

import random
from typing import NamedTuple

import torch

from tests.compiler.fuzzing.catalogue import OPERATORS, Operator
from tests.compiler.fuzzing.execution import Outcome, run_compiled
from tests.compiler.fuzzing.values import (
    DTYPE_WEIGHTS,
    DTYPES,
    find_mismatch,
    generate_tensor,
    insert_special_values,
)
from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import TraceError

_ROW_COUNT = 37
_ROW_SHAPES = [(1,), (2,), (4,), (6,), (9,), (18,), (2, 3), (3, 3), (4, 1), (2, 2, 3)]
_MAX_ROW_SIZE = 100
OPERATORS_PER_SEED = 5  # taken in turn; as many again are drawn at random


class Step(NamedTuple):
    operator: Operator
    operand_indices: tuple[int, int]
    seed: int

    def get_operands(self, values):
        return [values[index] for index in self.operand_indices]

    def evaluate(self, values):
        result = self.operator.function(*self.get_operands(values), random.Random(self.seed))
        return result[:, None] if result.ndim == 1 else result


def _draw_step(operator, values, rng):
    first = rng.choice([len(values) - 1, rng.randrange(len(values))])
    second = rng.choice([index for index, x in enumerate(values) if x.shape == values[first].shape])
    return Step(operator, (first, second), rng.getrandbits(32))


def _try_eagerly(step, values):
    """None if torch rejects the step's operands, or if its result is unfit for further steps."""
    try:
        result = step.evaluate(values)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
        return None
    is_usable = result.shape[:1] == (_ROW_COUNT,) and 0 < result[0].numel() <= _MAX_ROW_SIZE
    return result if is_usable else None


def _is_traceable(step, values):
    arrays = [Array(tuple(x.shape), x.dtype, name=f"value{index}") for index, x in enumerate(values)]
    try:
        trace_function(step.evaluate, arrays, batch_size=_ROW_COUNT)
    except TraceError:
        return False
    return True


def check_composition(seed):
    """Yields an outcome for each step. Consecutive seeds take the catalogue's operators in turn."""
    rng = random.Random(seed)
    shape = (_ROW_COUNT, *rng.choice(_ROW_SHAPES))
    dtypes = rng.choices(DTYPES, DTYPE_WEIGHTS, k=2)
    inputs = [
        insert_special_values(generate_tensor(shape, dtype, rng), rng, rng.random() < 0.5)
        for dtype in (dtypes[0], rng.choice(dtypes))
    ]
    operators = rng.sample(OPERATORS, OPERATORS_PER_SEED)
    operators += [
        OPERATORS[(seed * OPERATORS_PER_SEED + k) % len(OPERATORS)] for k in range(OPERATORS_PER_SEED)
    ]
    rng.shuffle(operators)
    values = list(inputs)
    steps = []
    for operator in operators:
        step = _draw_step(operator, values, rng)
        if (result := _try_eagerly(step, values)) is None:
            continue
        if _is_traceable(step, values):
            steps.append(step)
            values.append(result)
        else:
            yield Outcome(operator.name, "fallback")
    if steps:
        yield from _compare_steps(steps, inputs)


def _compare_steps(steps, inputs):
    def compose(*arguments):
        values = list(arguments)
        for step in steps:
            values.append(step.evaluate(values))
        return values[len(arguments) :]

    try:
        results = run_compiled(compose, inputs, _ROW_COUNT)
    except TraceError:
        yield from (Outcome(step.operator.name, "fallback") for step in steps)
        return
    values = [*inputs, *results]
    for step, actual in zip(steps, results, strict=True):
        name, _, is_exact, is_elementwise = step.operator
        expected = _try_eagerly(step, values)
        if not isinstance(expected, torch.Tensor):  # such as an integer division by 0
            yield Outcome(name, "invalid")
            continue
        operands = step.get_operands(values)
        mismatch = find_mismatch(
            name, actual, expected, operands, is_exact=is_exact, is_elementwise=is_elementwise
        )
        yield Outcome(name, "mismatch" if mismatch else "match", mismatch)
