"""Decompositions of matrix products, and of the factorizations of small matrices."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchswarm.compiler.ir.scalars import TraceError

_MAX_MATRIX_SIZE = 12  # a factorization is unrolled, so its code grows cubically; chosen empirically

# A batch of matrices as a list of rows, with one tensor over the batch for each entry.
_MatrixEntries = list[list[Tensor]]


def matmul(left: Tensor, right: Tensor) -> Tensor:
    inner_axis = -1 if right.ndim == 1 else -2
    if left.dtype != right.dtype or left.shape[-1] != right.shape[inner_axis]:
        raise TraceError(
            f"the function multiplies a matrix {list(left.shape)} of {left.dtype}"
            f" by a matrix {list(right.shape)} of {right.dtype}"
        )
    if right.ndim == 1:
        return (left * right).sum(-1)
    if left.ndim == 1:
        return (left[:, None] * right).sum(-2)
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


def _scale_tensor(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def addmm(addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """As in BLAS, a term whose factor is 0 is not read, so its NaN does not propagate."""
    if not left.is_floating_point():
        beta = int(beta)
        alpha = int(alpha)
    if alpha == 0:
        raise TraceError("the function scales a matrix product by alpha=0")
    product = _scale_tensor(left @ right, alpha)
    return product if beta == 0 else _scale_tensor(addend, beta) + product


def _parse_einsum(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """Returns the subscripts of each operand and of the result. Digits name the axes of an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    ellipsis_ranks = [
        operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)
    ]
    batch_labels = "".join(map(str, range(max(ellipsis_ranks))))
    input_subscripts = [
        term.replace("...", batch_labels[len(batch_labels) - rank :])
        for term, rank in zip(terms, ellipsis_ranks, strict=True)
    ]
    if arrow:
        return input_subscripts, output.replace("...", batch_labels)
    unique_labels = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
    return input_subscripts, batch_labels + "".join(unique_labels)


def einsum(equation: str, operands: Sequence[Tensor], path: Sequence[int] | None = None) -> Tensor:
    """Broadcasts all operands to one axis for each label, multiplies them, and sums over the extra axes."""
    input_subscripts, output_subscripts = _parse_einsum(equation, operands)
    labels = list(dict.fromkeys(output_subscripts + "".join(input_subscripts)))
    factors = []
    for subscripts, operand in zip(input_subscripts, operands, strict=True):
        if len(set(subscripts)) < len(subscripts):
            raise TraceError(f"'einsum' takes a diagonal in {equation!r}")
        permuted = operand.permute([subscripts.index(label) for label in labels if label in subscripts])
        factors.append(permuted[tuple(slice(None) if label in subscripts else None for label in labels)])
    product = functools.reduce(torch.mul, factors)
    summed_axes = list(range(len(output_subscripts), len(labels)))
    return product.sum(summed_axes) if summed_axes else product


def cross(left: Tensor, right: Tensor, dim: int = -1) -> Tensor:
    u = left.unbind(dim)
    v = right.unbind(dim)
    return torch.stack([u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2] for k in range(3)], dim)


def _unbind_entries(matrix: Tensor) -> _MatrixEntries:
    if not matrix.shape[-2] == matrix.shape[-1] <= _MAX_MATRIX_SIZE:
        raise TraceError(
            f"the function factorizes a matrix {list(matrix.shape[-2:])};"
            f" expected a square matrix with at most {_MAX_MATRIX_SIZE} rows"
        )
    return [list(row.unbind(-1)) for row in matrix.unbind(-2)]


def _stack_entries(rows: _MatrixEntries) -> Tensor:
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def _subtract_multiple(row: list[Tensor], factor: Tensor, pivot_row: list[Tensor], start: int) -> None:
    """Subtracts `factor * pivot_row` from `row` in place, from the column `start` onwards."""
    for j in range(start, len(row)):
        row[j] = row[j] - factor * pivot_row[j]


def _triangularize_rows(rows: _MatrixEntries) -> Tensor | int:
    """Applies Gaussian elimination with partial pivoting in place, and returns the permutation's sign.

    The entries below the diagonal are left undefined.
    """
    sign: Tensor | int = 1
    for k, pivot_row in enumerate(rows):
        for row in rows[k + 1 :]:
            should_swap = row[k].abs() > pivot_row[k].abs()
            pairs = list(zip(pivot_row[k:], row[k:], strict=True))
            pivot_row[k:] = [torch.where(should_swap, lower, upper) for upper, lower in pairs]
            row[k:] = [torch.where(should_swap, upper, lower) for upper, lower in pairs]
            sign = torch.where(should_swap, -sign, sign)
        for row in rows[k + 1 :]:
            factor = torch.where(row[k] == 0, 0.0, row[k] / pivot_row[k])
            _subtract_multiple(row, factor, pivot_row, k + 1)
    return sign


def solve(matrix: Tensor, right_side: Tensor, left: bool = True) -> Tensor:
    """A singular matrix gives infinities or NaN, whereas torch raises an error."""
    if not left:
        return solve(matrix.mT, right_side.mT).mT
    if right_side.ndim == 1 or right_side.shape == matrix.shape[:-1]:
        return solve(matrix, right_side[..., None])[..., 0]
    size = matrix.shape[-1]
    augmented_rows = [
        row + list(right_row.unbind(-1))
        for row, right_row in zip(_unbind_entries(matrix), right_side.unbind(-2), strict=True)
    ]
    _triangularize_rows(augmented_rows)
    for k in reversed(range(size)):  # back substitution
        pivot_row = augmented_rows[k]
        pivot_row[size:] = [entry / pivot_row[k] for entry in pivot_row[size:]]
        for row in augmented_rows[:k]:
            _subtract_multiple(row, row[k], pivot_row, size)
    return _stack_entries([row[size:] for row in augmented_rows])


def inv(matrix: Tensor) -> Tensor:
    size = matrix.shape[-1]
    batch_shape = [1] * (matrix.ndim - 2)  # so that `solve` does not mistake the identity for vectors
    return solve(matrix, torch.eye(size, dtype=matrix.dtype).view(*batch_shape, size, size))


def det(matrix: Tensor) -> Tensor:
    rows = _unbind_entries(matrix)
    sign = _triangularize_rows(rows)
    diagonal = [row[k] for k, row in enumerate(rows)]
    return functools.reduce(torch.mul, diagonal) * sign


def cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    if upper:
        return cholesky(matrix.mT).mT
    rows = _unbind_entries(matrix)
    for i, row in enumerate(rows):
        for j in range(i + 1):
            residual = functools.reduce(torch.sub, [row[k] * rows[j][k] for k in range(j)], row[j])
            row[j] = residual.sqrt() if i == j else residual / rows[j][j]
        row[i + 1 :] = [torch.zeros_like(row[i])] * (len(rows) - i - 1)
    return _stack_entries(rows)
