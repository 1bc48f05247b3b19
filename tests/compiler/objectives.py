"""Ordinary torch objectives of points [n, 6], which together use every kind of fusible operation."""

import math

import numpy as np
import torch
import torch.nn.functional as F

_generator = torch.Generator().manual_seed(0)
MATRIX = torch.randn(6, 19, generator=_generator).double()
VECTOR = torch.randn(19, generator=_generator).double()
TIMES = torch.linspace(0, 3, 21).double()
NETWORK = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.SiLU(), torch.nn.Linear(5, 1)).double()
NETWORK.requires_grad_(False)


def accumulate_squares(x):
    total = torch.zeros(len(x), dtype=x.dtype)
    for k in range(x.shape[1]):
        total += (k + 1) * x[:, k] ** 2
    return total


def fill_columns(x):
    table = torch.empty(len(x), 3, dtype=x.dtype)
    table[:, 0] = x[:, 5]
    table[:, 1:] = x[:, ::3].sin()
    table[table < 0] = 0.25
    return table.prod(-1)


def write_through_view(x):
    odd_columns = x[:, 1::2]
    odd_columns *= 3
    odd_columns.clamp_(max=1)
    return (x * torch.arange(6)).sum(1)


def integrate_pendulum(x):
    y = x[:, :2].clone()
    error = 0
    for target in TIMES:
        y = y + 0.05 * torch.stack([y[:, 1], -x[:, 2].abs() * y[:, 0].sin()], -1)
        error = error + (y[:, 0] - target) ** 2
    return error


def factorize_matrices(x):
    rows = x.view(-1, 2, 3)
    matrix = rows.mT @ rows + torch.eye(3, dtype=x.dtype)
    solution = torch.linalg.solve(matrix.flip(-1), x[:, :3])
    factors = torch.linalg.inv(matrix) + torch.linalg.cholesky(matrix)
    return solution.norm(dim=-1) + torch.linalg.det(matrix.flip(-2)) + factors.sum((1, 2))


def compute_pair_potential(x):
    points = x.view(len(x), 3, 2)
    distances = (points[:, :, None] - points[:, None]).square().sum(-1) + torch.eye(3)
    return distances.rsqrt().reshape(len(x), -1).sum(-1) + distances.diagonal(dim1=1, dim2=2).sum(-1)


OBJECTIVES = {
    "quadratic": lambda x: ((x - 1) ** 2).sum(-1),
    "least squares": lambda x: ((x @ MATRIX - VECTOR) ** 2).mean(-1),
    "transposed": lambda x: (MATRIX.T @ x.T).abs().amax(0),
    "decay": lambda x: ((x[:, :1] * torch.exp(-x[:, 1:2].abs() * TIMES) + x[:, 2:3] - TIMES) ** 2).sum(1),
    "rosenbrock": lambda x: (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(-1),
    "columns": lambda x: x[:, 0] * x[:, -1] + math.pi / (2 + x[..., 2].cos()) - np.float64(2) ** x[:, 3],
    "norms": lambda x: x.norm(dim=1) + x.norm(1, -1) + torch.linalg.norm(x, math.inf, 1) + x.norm(3, 1),
    "moments": lambda x: x.std(-1) + x.var(1, unbiased=False) + x.mean(1, keepdim=True)[:, 0],
    "extremes": lambda x: x.max(1).values - x.min(dim=1)[0] + x.argmin(1) + torch.max(x[:, 0], x[:, 1]),
    "sorting": lambda x: (
        x.sort(-1).values @ MATRIX[:, 0] + x.topk(2).values.sum(1) + x.round().argsort(stable=True)[:, 2]
    ),
    "cumulative": lambda x: x.cumsum(-1).square().sum(-1) + x.cumprod(1)[:, 3] + x.diff().abs().sum(1),
    "rolled": lambda x: (x * x.roll(1, 1)).sum(1) + torch.cat([x[:, 4:], 2 * x], 1)[:, 1:].prod(1),
    "stacked": lambda x: torch.stack([x[:, 0], x[:, 1].exp(), x.sum(1)]).amax(0),
    "indexed": lambda x: x[:, [4, 0, -1]].prod(1) + VECTOR[x[:, 0].abs().clamp(max=3).long()],
    "booleans": lambda x: (x > 0).sum(1) * 3_000_000_000 + (x > 1).any(1) - (x < 2).all(1).double(),
    "einsum": lambda x: (
        torch.einsum("ni,ij,kj,nk->n", x, MATRIX, MATRIX, x) + torch.einsum("...i,i", x, MATRIX[:, 1])
    ),
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:, 3:]).square().sum(-1) + x[:, 0].hypot(x[:, 1]),
    "softmax": lambda x: (x.softmax(-1) * x).sum(-1) + x.logsumexp(1) + F.softplus(x).sum(1),
    "losses": lambda x: F.huber_loss(x, x.flip(1), reduction="none").sum(1) + x.lerp(x.sign(), 0.3).sum(1),
    "division": lambda x: (x // 0.3 + x % 0.7 + (x * 9).long() // -2 + (x * 9).int().fmod(4)).sum(1),
    "network": NETWORK,
    "is_tensor": lambda x: x.sum(1) if torch.is_tensor(x) and isinstance(x, torch.Tensor) else -x.sum(1),
    "accumulation": accumulate_squares,
    "column writes": fill_columns,
    "view writes": write_through_view,
    "integration": integrate_pendulum,
    "factorizations": factorize_matrices,
    "pair potential": compute_pair_potential,
}
