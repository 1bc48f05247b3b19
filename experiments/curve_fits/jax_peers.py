"""Batched local fits in JAX: a handwritten Levenberg-Marquardt, and Optimistix's."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from experiments.benchmark.contenders import jax_polynomial
from experiments.benchmark.contenders.jax_batch import CPU_COMPILER_OPTIONS, find_largest_divisor
from experiments.curve_fits.models import Case

ITERATION_COUNT = 20
_INITIAL_DAMPING = 0.1
_DAMPING_DECREASE = 0.2
_DAMPING_INCREASE = 5.0
_OPTIMISTIX_TOLERANCE = 1e-5
_OPTIMISTIX_MAX_STEPS = 50

# Maps one fit's samples to its parameters and its sum of squares.
SingleFit = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def compile_fits(fit: SingleFit, samples: np.ndarray, max_block_size: int) -> Callable[[], np.ndarray]:
    """Return a call that fits all rows of `samples`, in cache-sized blocks, and gives the sums of squares."""
    block_size = find_largest_divisor(len(samples), max_block_size)
    with jax.enable_x64(True):
        rows = jax.device_put(samples, jax.devices("cpu")[0])
        fit_rows = jax.jit(partial(jax.lax.map, fit, batch_size=block_size))
        executable = fit_rows.lower(rows).compile(CPU_COMPILER_OPTIONS)

    def run_executable() -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(executable(rows)[1])

    return run_executable


def build_levenberg_marquardt(case: Case, start_count: int, max_block_size: int) -> SingleFit:
    """The first start is the middle of the bounds, and the others are a Sobol sequence.

    At most `max_block_size` starts are vectorized together.
    """
    block_size = find_largest_divisor(start_count, max_block_size)
    lower, upper = np.transpose(case.bounds).astype(float)
    fractions = qmc.Sobol(len(lower), seed=0).random(start_count)
    fractions[0] = 0.5
    starts = lower + fractions * (upper - lower)

    def fit_from_all_starts(samples: jax.Array) -> tuple[jax.Array, jax.Array]:
        fit_from_start = partial(_fit_from_start, case, samples)
        if block_size == start_count:
            points, costs = jax.vmap(fit_from_start)(starts)
        else:
            points, costs = jax.lax.map(fit_from_start, jnp.asarray(starts), batch_size=block_size)
        best = jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs))
        return points[best], costs[best]

    return fit_from_all_starts


def _fit_from_start(case: Case, samples: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each iteration evaluates the model and its forward derivatives once, and clips its step."""
    lower, upper = np.transpose(case.bounds).astype(float)

    def compute_residuals(point: jax.Array) -> jax.Array:
        return case.model(jax_polynomial, jnp.asarray(case.xdata), *point) - samples

    def compute_sums(point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        residuals, differentiate = jax.linearize(compute_residuals, point)
        jacobian = jax.vmap(differentiate)(jnp.eye(len(point)))
        return residuals @ residuals, jacobian @ residuals, jacobian @ jacobian.T

    def iterate(_: int, state: tuple) -> tuple:
        point, sums, damping = state
        cost, gradient, hessian = sums
        is_free = ~(((point <= lower) & (gradient > 0)) | ((point >= upper) & (gradient < 0)))
        metric = jnp.maximum(jnp.diagonal(hessian), cost / (upper - lower) ** 2)
        matrix = hessian * (is_free[:, None] & is_free) + jnp.diag(damping * metric)
        trial = jnp.clip(point - _solve_cholesky(matrix, gradient * is_free), lower, upper)
        trial_sums = compute_sums(trial)
        is_accepted = trial_sums[0] < cost
        point, sums = jax.tree.map(partial(jnp.where, is_accepted), (trial, trial_sums), (point, sums))
        return point, sums, damping * jnp.where(is_accepted, _DAMPING_DECREASE, _DAMPING_INCREASE)

    initial_state = (start, compute_sums(start), _INITIAL_DAMPING)
    point, sums, _ = jax.lax.fori_loop(0, ITERATION_COUNT, iterate, initial_state)
    return point, sums[0]


def _solve_cholesky(matrix: jax.Array, right_side: jax.Array) -> jax.Array:
    """Unrolled, which is far faster under `vmap` than a LAPACK call for each fit."""
    size = len(right_side)
    factor: dict[tuple[int, int], jax.Array] = {}
    for row in range(size):
        for column in range(row + 1):
            remainder = matrix[row, column] - sum(factor[row, k] * factor[column, k] for k in range(column))
            factor[row, column] = jnp.sqrt(remainder) if row == column else remainder / factor[column, column]
    solution = list(right_side)
    for row in range(size):
        solution[row] = (solution[row] - sum(factor[row, k] * solution[k] for k in range(row))) / factor[
            row, row
        ]
    for row in reversed(range(size)):
        later_terms = sum(factor[k, row] * solution[k] for k in range(row + 1, size))
        solution[row] = (solution[row] - later_terms) / factor[row, row]
    return jnp.stack(solution)


def build_optimistix(case: Case) -> SingleFit:
    """Optimistix has no bounds, so a sigmoid maps its variables into them. It starts from their middle."""
    import optimistix

    lower, upper = np.transpose(case.bounds).astype(float)
    solver = optimistix.LevenbergMarquardt(_OPTIMISTIX_TOLERANCE, _OPTIMISTIX_TOLERANCE)

    def to_point(variables: jax.Array) -> jax.Array:
        return lower + (upper - lower) * jax.nn.sigmoid(variables)

    def compute_residuals(variables: jax.Array, samples: jax.Array) -> jax.Array:
        return case.model(jax_polynomial, jnp.asarray(case.xdata), *to_point(variables)) - samples

    def fit(samples: jax.Array) -> tuple[jax.Array, jax.Array]:
        variables = optimistix.least_squares(
            compute_residuals,
            solver,
            jnp.zeros(len(lower)),
            samples,
            max_steps=_OPTIMISTIX_MAX_STEPS,
            throw=False,
        ).value
        residuals = compute_residuals(variables, samples)
        return to_point(variables), residuals @ residuals

    return fit
