"""Traceable tensor operations that several moves use."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.ir import records
from torchswarm.swarm.ranking import Score


def select_record[T](condition: Tensor, if_true: T, if_false: T) -> T:
    """Applies `torch.where` to each pair of leaves of two records with the same structure."""
    false_leaves = records.get_leaves(if_false)

    def select_leaf(name: str, true_leaf: Tensor) -> Tensor:
        if true_leaf is false_leaves[name]:
            return true_leaf
        return torch.where(condition, true_leaf, false_leaves[name])

    return records.map_named_leaves(select_leaf, if_true)


def select_by_index(index: Tensor, choices: Sequence[Tensor]) -> Tensor:
    """Returns each element from the entry of `choices` that `index` gives. All tensors broadcast."""
    selected, *others = choices
    for position, choice in enumerate(others, start=1):
        selected = choice.where(index == position, selected)
    return selected


def argmin(values: Tensor) -> Tensor:
    """Returns the lowest index of the minimum of a vector, or 0 if any value is NaN."""
    index = Score(torch.zeros_like(values), values).argmin()
    return index.where(~values.isnan().any(), 0)


def compute_norm(vector: Tensor) -> Tensor:
    """Returns the Euclidean norm as the square root of the sum of squares."""
    return vector.square().sum().sqrt()


def make_diagonal_mask(template: Tensor) -> Tensor:
    """Returns the boolean identity matrix with `len(template)` rows."""
    indices = make_index_range(len(template), template)
    return indices[:, None] == indices


def get_diagonal(matrix: Tensor) -> Tensor:
    indices = make_index_range(len(matrix), matrix)
    return matrix[indices, indices]


def exchange_pivot(matrix: Tensor, pivot: Tensor) -> Tensor:
    """Performs one Gauss-Jordan exchange step on the diagonal element `pivot`.

    For y = matrix @ x, the result is the matrix of the same relation with x[pivot] and y[pivot] exchanged.
    Exchanging every index inverts the matrix.
    """
    is_pivot = make_index_range(len(matrix), matrix) == pivot
    reciprocal = 1 / matrix[pivot, pivot]
    row = (reciprocal * matrix[pivot]).where(~is_pivot, -reciprocal)
    column = matrix[:, pivot].where(~is_pivot, 1.0)
    in_pivot_row_or_column = is_pivot[:, None] | is_pivot
    return matrix.where(~in_pivot_row_or_column, 0.0) - column[:, None] * row
