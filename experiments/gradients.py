"""Times `minimize` with `jac` beside SciPy's basin hopping and multi-start L-BFGS-B, on one thread.

SciPy runs first, with a handwritten NumPy gradient. The target of a problem is the median of SciPy's final
values over the seeds. Each time is the median, over the seeds, of the time until a method first reaches that
target. The two ratios compare it with SciPy's whole search, and with SciPy's own time to the target.
torchswarm has its default settings, and gets the same NumPy function for a batch of points, or a torch
function with `jac="autograd"`. Its kernels are compiled before the timing.

    OMP_NUM_THREADS=1 python -m experiments.gradients
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import torchswarm as ts

# Wales and Doye (1997) use these for Lennard-Jones clusters.
TEMPERATURE = 0.8
STEP_SIZE = 0.4
HOP_COUNT = 100
START_COUNT = 4  # of L-BFGS-B on the network
MAX_LOCAL_ITERATIONS = 1000
TARGET_TOLERANCE = 1e-5  # relative
TIME_LIMIT_FACTOR = 2  # torchswarm gets this multiple of SciPy's whole time

Clock = Callable[[], float]
ValueAndGradient = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Problem(NamedTuple):
    name: str
    dim: int
    bound: float  # each variable lies within ±bound
    start_bound: float  # SciPy's starting points lie within ±start_bound
    compute_value_and_gradient: ValueAndGradient  # of points [..., D]
    compute_torch_value: Callable[[Tensor], Tensor]
    uses_basin_hopping: bool


def build_cluster(atom_count: int) -> Problem:
    """The Lennard-Jones energy of atoms in three dimensions."""
    diagonal = 1e30 * np.eye(atom_count) + 1e-12  # no atom acts on itself, and no distance is 0
    torch_diagonal = torch.from_numpy(diagonal)

    def compute_value_and_gradient(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        atoms = x.reshape(*x.shape[:-1], atom_count, 3)
        norms = (atoms * atoms).sum(-1)
        inverse_2 = 1 / (norms[..., None] + norms[..., None, :] - 2 * atoms @ atoms.mT + diagonal)
        inverse_6 = inverse_2 * inverse_2 * inverse_2
        weights = (24 - 48 * inverse_6) * inverse_6 * inverse_2
        gradient = weights.sum(-1)[..., None] * atoms - weights @ atoms
        return 2 * (inverse_6 * (inverse_6 - 1)).sum((-2, -1)), gradient.reshape(x.shape)

    def compute_torch_value(x: Tensor) -> Tensor:
        atoms = x.unflatten(-1, (atom_count, 3))
        norms = atoms.square().sum(-1)
        inverse_6 = 1 / (norms[..., None] + norms[..., None, :] - 2 * atoms @ atoms.mT + torch_diagonal) ** 3
        return 2 * (inverse_6 * (inverse_6 - 1)).sum((-2, -1))

    half_width = 0.6 * atom_count ** (1 / 3)
    name = f"Lennard-Jones, {atom_count} atoms"
    return Problem(
        name,
        3 * atom_count,
        1.25 * half_width,
        half_width,
        compute_value_and_gradient,
        compute_torch_value,
        True,
    )


def build_network(hidden_count: int = 8, sample_count: int = 64) -> Problem:
    """The mean squared error of a tanh network with two inputs and one hidden layer."""
    samples = np.random.default_rng(0).uniform(-2, 2, (sample_count, 2))
    targets = np.sin(2 * samples[:, 0]) * np.cos(samples[:, 1])
    inputs = np.c_[samples, np.ones(sample_count)]
    torch_inputs = torch.from_numpy(inputs)
    torch_targets = torch.from_numpy(targets)
    split = 3 * hidden_count

    def compute_residuals(x: Any, inputs: Any, targets: Any, tanh: Callable[[Any], Any]) -> tuple[Any, Any]:
        hidden = tanh(x[..., :split].reshape(*x.shape[:-1], hidden_count, 3) @ inputs.T)
        return (x[..., None, split:-1] @ hidden)[..., 0, :] + x[..., -1:] - targets, hidden

    def compute_value_and_gradient(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, hidden = compute_residuals(x, inputs, targets, np.tanh)
        errors = 2 / sample_count * residuals
        first_layer = (x[..., split:-1, None] * errors[..., None, :] * (1 - hidden * hidden)) @ inputs
        parts = first_layer.reshape(*x.shape[:-1], split), (hidden @ errors[..., None])[..., 0]
        gradient = np.concatenate([*parts, errors.sum(-1, keepdims=True)], -1)
        return (residuals * residuals).sum(-1) / sample_count, gradient

    def compute_torch_value(x: Tensor) -> Tensor:
        return compute_residuals(x, torch_inputs, torch_targets, torch.tanh)[0].square().mean(-1)

    dim = split + hidden_count + 1
    return Problem(
        f"MLP, {dim} weights", dim, 5.0, 1.0, compute_value_and_gradient, compute_torch_value, False
    )


def run_scipy(problem: Problem, seed: int, clock: Clock) -> tuple[list[tuple[float, float]], float]:
    """Returns the time and the value of each improvement, and the whole time."""
    generator = np.random.default_rng(seed)
    improvements = [(0.0, math.inf)]
    start_time = clock()

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = problem.compute_value_and_gradient(x)
        if value < improvements[-1][1]:
            improvements.append((clock() - start_time, float(value)))
        return value, gradient

    starts = generator.uniform(-problem.start_bound, problem.start_bound, (START_COUNT, problem.dim))
    local_options = {"method": "L-BFGS-B", "jac": True, "options": {"maxiter": MAX_LOCAL_ITERATIONS}}
    if problem.uses_basin_hopping:
        scipy.optimize.basinhopping(
            evaluate, starts[0], HOP_COUNT, TEMPERATURE, STEP_SIZE, local_options, rng=generator
        )
    else:
        for start in starts:
            bounds = [(-problem.bound, problem.bound)] * problem.dim
            scipy.optimize.minimize(evaluate, start, bounds=bounds, **local_options)
    return improvements, clock() - start_time


def time_torchswarm(problem: Problem, uses_autograd: bool, clock: Clock, **options: Any) -> float:
    """Returns the time of the whole call, or inf if it misses its target."""
    function: Callable[..., Any] = problem.compute_value_and_gradient
    options |= {"jac": True, "numpy": True}
    if uses_autograd:
        function = problem.compute_torch_value
        options |= {"jac": "autograd", "numpy": False}
    start_time = clock()
    result = ts.minimize(function, [(-problem.bound, problem.bound)] * problem.dim, **options)
    return clock() - start_time if result.success else math.inf


def measure_problem(problem: Problem, seed_count: int, clock: Clock, time_limit_factor: float) -> str:
    """Returns a row of the table."""
    scipy_runs = [run_scipy(problem, seed, clock) for seed in range(seed_count)]
    target = statistics.median_high(improvements[-1][1] for improvements, _ in scipy_runs)
    target += TARGET_TOLERANCE * abs(target)
    scipy_time = statistics.median_low(
        next((seconds for seconds, value in improvements if value <= target), math.inf)
        for improvements, _ in scipy_runs
    )
    whole_time = statistics.median(seconds for _, seconds in scipy_runs)
    cells = [problem.name, f"{target:.5g}", f"{whole_time:.3f} s", f"{scipy_time:.3f} s"]
    for uses_autograd in (False, True):
        options = {"target": target, "max_time": time_limit_factor * whole_time}
        time_torchswarm(problem, uses_autograd, clock, seed=seed_count, **options)  # compiles the kernels
        seconds = statistics.median_low(
            time_torchswarm(problem, uses_autograd, clock, seed=seed, **options) for seed in range(seed_count)
        )
        cells.append(f"{seconds:.3f} s ({seconds / whole_time:.2f}, {seconds / scipy_time:.2f})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, on a busy machine")
    parser.add_argument("--time-limit-factor", type=float, default=TIME_LIMIT_FACTOR)
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    print("| Problem | Target | SciPy's search | SciPy to the target | `jac=True` | Autograd |")
    print("|---|--:|--:|--:|--:|--:|")
    for problem in (build_cluster(13), build_cluster(38), build_network()):
        print(measure_problem(problem, arguments.seeds, clock, arguments.time_limit_factor), flush=True)


if __name__ == "__main__":
    main()
