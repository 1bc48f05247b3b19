"""Fits the two rate constants of the reaction A → B → C to measured concentrations of B.

The rates differ by orders of magnitude, so both are searched on a log scale.
"""

import torch
from torch import Tensor

import torchswarm as ts

TIMES = torch.logspace(-2, 2.5, 40, dtype=torch.float64)
TRUE_RATE_AB = 8.0
TRUE_RATE_BC = 0.02


def simulate_reaction(rate_ab: Tensor, rate_bc: Tensor) -> Tensor:
    """Return the concentration of B at `TIMES`, by implicit Euler steps, which are stable for any rates."""
    concentration_a = torch.ones_like(rate_ab)
    concentration_b = torch.zeros_like(rate_ab)
    samples = []
    for time_step in TIMES.diff(prepend=TIMES.new_zeros(1)).tolist():
        concentration_a = concentration_a / (1 + time_step * rate_ab)
        produced_b = time_step * rate_ab * concentration_a
        concentration_b = (concentration_b + produced_b) / (1 + time_step * rate_bc)
        samples.append(concentration_b)
    return torch.stack(samples, -1)


true_rates = torch.tensor([TRUE_RATE_AB, TRUE_RATE_BC], dtype=torch.float64)
measurements = simulate_reaction(*true_rates)
measurements += 0.01 * torch.randn(len(TIMES), generator=torch.Generator().manual_seed(0))


def compute_squared_error(rates: dict[str, Tensor]) -> Tensor:
    return (simulate_reaction(rates["rate_ab"], rates["rate_bc"]) - measurements).square().sum(-1)


space = {"rate_ab": ts.Real(1e-6, 1e6, log=True), "rate_bc": ts.Real(1e-6, 1e6, log=True)}
result = ts.minimize(compute_squared_error, space, max_evaluations=1000)
print(result.x)
assert abs(result.x["rate_ab"] / TRUE_RATE_AB - 1) < 0.1
assert abs(result.x["rate_bc"] / TRUE_RATE_BC - 1) < 0.1
