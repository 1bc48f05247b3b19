"""A user's constraints, in all their forms, as two matrices of values."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchswarm.problem.batch import PointBatch
from torchswarm.problem.function_adapter import CallConvention, FunctionAdapter
from torchswarm.problem.gradient_functions import AutogradJacobian, ScipyJacobian
from torchswarm.problem.gradients import build_derivative_adapter
from torchswarm.problem.jacobians import estimate_jacobian
from torchswarm.space.domain import Domain
from torchswarm.space.linear import RowProducts, is_linear, parse_linear_constraint


class ConstraintValues(NamedTuple):
    """At n points. The Jacobians have the same form, with a further axis of variables."""

    inequalities: Tensor | None = None  # [n, k]: met where ≤ 0
    equalities: Tensor | None = None  # [n, k]: met where near 0
    is_excluded: Tensor | None = None  # [n]: the points that violate a constraint with `keep_feasible`


class LinearSystem(NamedTuple):
    """matrix @ x = target, in float64 on the CPU."""

    matrix: Tensor  # [K, D]
    target: Tensor  # [K]

    def equals(self, other: LinearSystem) -> bool:
        return self.matrix.equal(other.matrix) and self.target.equal(other.target)


def to_constraint_list(constraints: Any) -> list[Any]:
    """Accepts None, one constraint, or a list or a tuple of them."""
    if constraints is None:
        return []
    return list(constraints) if isinstance(constraints, list | tuple) else [constraints]


def extract_linear_equalities(
    constraints: Sequence[Any], equalities: Sequence[Any], domain: Domain
) -> LinearSystem | None:
    """The rows with lb == ub of SciPy's linear constraints in the two lists."""
    for equality in equalities:
        if hasattr(equality, "lb") and np.any(equality.lb != equality.ub):
            raise ValueError(
                f"an equality needs lb == ub, not {equality.lb} and {equality.ub}: pass it as constraints="
            )
    blocks = [
        parse_linear_constraint(entry, domain.dim)
        for entry in (*constraints, *equalities)
        if is_linear(entry)
    ]
    if not any((low == high).any() for _, low, high in blocks):
        return None
    matrix, low, high = map(np.concatenate, zip(*blocks, strict=True))
    is_equality = low == high
    domain.require_numeric_columns(matrix[is_equality])
    return LinearSystem(torch.from_numpy(matrix[is_equality]), torch.from_numpy(low[is_equality]))


class ConstraintSet:
    """Functions, and SciPy's `LinearConstraint`, `NonlinearConstraint` and `Bounds` with SciPy's meaning.

    Args:
        constraints, equalities: As `minimize` takes them, in lists.
        domain, convention: The problem's.
        omit_linear_equalities: Whether to leave those out, because the points are projected onto them.
        uses_autograd: Whether autograd differentiates the functions that take tensors.
    """

    def __init__(
        self,
        constraints: Sequence[Any],
        equalities: Sequence[Any],
        domain: Domain,
        convention: CallConvention,
        omit_linear_equalities: bool = False,
        uses_autograd: bool = False,
    ) -> None:
        self.keeps_feasible = any(np.any(getattr(entry, "keep_feasible", False)) for entry in constraints)
        self._blocks: list[_ConstraintBlock] = []
        for index, entry in enumerate([*constraints, *equalities]):
            if isinstance(entry, dict):
                raise TypeError(
                    "a constraint can't be a dict: for SciPy's 'ineq', pass "
                    "NonlinearConstraint(fun, 0, np.inf), and for its 'eq', pass equalities=fun; "
                    "scipy.optimize.minimize with method=ts.scipy_method accepts dicts"
                )
            if not is_linear(entry):
                self._blocks.append(
                    _FunctionBlock(entry, index >= len(constraints), convention, uses_autograd)
                )
            elif block := _LinearBlock(entry, domain, omit_linear_equalities):
                self._blocks.append(block)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @property
    def runs_on_host(self) -> bool:
        """Whether a function is known to take NumPy arrays or single points."""
        return any(adapter.numpy or not adapter.vectorized for adapter in self.functions)

    @property
    def functions(self) -> list[FunctionAdapter]:
        return [block.adapter for block in self._blocks if isinstance(block, _FunctionBlock)]

    def wrap_functions(self, wrap_function: Callable[[FunctionAdapter], Any]) -> ConstraintSet:
        """A copy that calls `wrap_function(adapter)` in place of each of `functions`."""
        wrapped = copy.copy(self)
        wrapped._blocks = [copy.copy(block) for block in self._blocks]
        for block in wrapped._blocks:
            if isinstance(block, _FunctionBlock):
                block.adapter = wrap_function(block.adapter)
                block.jacobian_adapter = block.jacobian_adapter and wrap_function(block.jacobian_adapter)
        return wrapped

    def select_equalities(self) -> ConstraintSet:
        """A copy with only the constraints that contain an equality."""
        selected = copy.copy(self)
        selected._blocks = [block for block in self._blocks if block.has_equalities]
        return selected

    def differentiate(
        self, batch: PointBatch, spacing: Tensor, is_active: Tensor | None = None
    ) -> ConstraintValues:
        """Returns the Jacobians [n, k, D]. Those that are not known are estimated with `spacing` [n, D]."""
        results = [block.differentiate(batch, spacing, is_active) for block in self._blocks]
        return ConstraintValues(
            _join_columns([result.inequalities for result in results], batch.points),
            _join_columns([result.equalities for result in results], batch.points),
        )

    def evaluate(self, batch: PointBatch, is_active: Tensor | None = None) -> ConstraintValues:
        """The values of runs that are not in `is_active` [runs] may be NaN."""
        results = [block.evaluate(batch, is_active) for block in self._blocks]
        masks = [result.is_excluded for result in results if result.is_excluded is not None]
        return ConstraintValues(
            _join_columns([result.inequalities for result in results], batch.points),
            _join_columns([result.equalities for result in results], batch.points),
            functools.reduce(torch.logical_or, masks) if masks else None,
        )


class _ConstraintBlock(Protocol):
    has_equalities: bool

    def evaluate(self, batch: PointBatch, is_active: Tensor | None) -> ConstraintValues: ...
    def differentiate(
        self, batch: PointBatch, spacing: Tensor, is_active: Tensor | None
    ) -> ConstraintValues: ...


class _FunctionBlock:
    """A plain function, or SciPy's `NonlinearConstraint`."""

    def __init__(
        self, constraint: Any, is_equality: bool, convention: CallConvention, uses_autograd: bool
    ) -> None:
        self.has_equalities = is_equality
        self._value_count = 0  # until the first evaluation
        self._scipy_constraint = None
        function = constraint
        if hasattr(constraint, "lb"):
            self._scipy_constraint = constraint
            function = constraint.fun
            convention = CallConvention(vectorized=False, numpy=True, variables=convention.variables)
        name = "an equality" if is_equality else "a constraint"
        self.adapter = FunctionAdapter(function, name, convention, is_constraint=True)
        if self._scipy_constraint is not None:
            self.adapter.default_value_shape = (max(np.size(constraint.lb), np.size(constraint.ub)),)
            self.has_equalities = bool(np.equal(constraint.lb, constraint.ub).any())

        self.jacobian_adapter: FunctionAdapter | None = None
        self._uses_autograd = uses_autograd and self._scipy_constraint is None
        if self._uses_autograd:
            wrapper: Any = AutogradJacobian(self.adapter.function, convention.variables)
            convention = convention._replace(numpy=False)
            self.jacobian_adapter = build_derivative_adapter(
                wrapper, name, convention, self.adapter.takes_data
            )
        elif self._scipy_constraint is not None and callable(constraint.jac):
            wrapper = ScipyJacobian(constraint.jac, convention.variables)
            self.jacobian_adapter = build_derivative_adapter(wrapper, name, convention, takes_data=False)

    def evaluate(self, batch: PointBatch, is_active: Tensor | None) -> ConstraintValues:
        values = _call_function(self.adapter, batch, is_active)
        self._value_count = values.shape[1]
        if (constraint := self._scipy_constraint) is not None:
            return _compare_with_limits(values, constraint.lb, constraint.ub, constraint.keep_feasible)
        return self._label_columns(values)

    def differentiate(self, batch: PointBatch, spacing: Tensor, is_active: Tensor | None) -> ConstraintValues:
        jacobian = self._compute_true_jacobian(batch, is_active)
        if jacobian is None:
            try:
                jacobian = estimate_jacobian(
                    lambda points: _call_function(self.adapter, PointBatch(points, batch.data), is_active),
                    batch.points,
                    spacing,
                )
            finally:  # the values of an interrupted call belong to other points than the swarm's
                self.adapter.clear_finished_values()
        if (constraint := self._scipy_constraint) is not None:
            return _split_jacobian(jacobian, constraint.lb, constraint.ub)
        return self._label_columns(jacobian)

    def _compute_true_jacobian(self, batch: PointBatch, is_active: Tensor | None) -> Tensor | None:
        """Returns [n, k, D], or None if the function has no Jacobian, or gave only NaN."""
        if self.jacobian_adapter is None or (self._uses_autograd and self.adapter.numpy):
            return None
        with torch.inference_mode(False):  # a tensor from that mode can't be part of a graph
            entries = _call_function(self.jacobian_adapter, batch, is_active)
        if entries.isnan().all():
            return None
        dim = batch.points.shape[1]
        if entries.shape[1] != self._value_count * dim:
            raise ValueError(
                f"a constraint gives {self._value_count} values, so its jac must have shape "
                f"[{self._value_count}, {dim}], but it has {entries.shape[1]} entries"
            )
        return entries.unflatten(1, (-1, dim))

    def _label_columns(self, columns: Tensor) -> ConstraintValues:
        if self.has_equalities:
            return ConstraintValues(equalities=columns)
        return ConstraintValues(inequalities=columns)


class _LinearBlock:
    """SciPy's `LinearConstraint` or `Bounds`."""

    def __init__(self, constraint: Any, domain: Domain, omit_equalities: bool) -> None:
        matrix, low, high = parse_linear_constraint(constraint, domain.dim)
        domain.require_numeric_columns(matrix)
        rows = low != high if omit_equalities else slice(None)
        self._domain = domain
        self._matrix = torch.from_numpy(matrix[rows])
        self._product = RowProducts(self._matrix)
        self.has_equalities = bool((low[rows] == high[rows]).any())
        self._low = low[rows]
        self._high = high[rows]
        self._keep_feasible = np.broadcast_to(constraint.keep_feasible, len(matrix))[rows]

    def __len__(self) -> int:
        return len(self._matrix)

    def evaluate(self, batch: PointBatch, is_active: Tensor | None) -> ConstraintValues:
        sums = self._product.multiply(self._domain.get_numeric_values(batch.points))
        return _compare_with_limits(sums, self._low, self._high, self._keep_feasible)

    def differentiate(self, batch: PointBatch, spacing: Tensor, is_active: Tensor | None) -> ConstraintValues:
        self._matrix = self._matrix.to(batch.points.device)
        return _split_jacobian(self._matrix.expand(len(batch.points), -1, -1), self._low, self._high)


def _call_function(adapter: FunctionAdapter, batch: PointBatch, is_active: Tensor | None) -> Tensor:
    selection = batch.select(is_active if adapter.is_rowwise else None)
    return selection.scatter(adapter.evaluate(selection.points.clone(), selection.data))


def _join_columns(blocks: list[Tensor | None], points: Tensor) -> Tensor | None:
    """Concatenates the blocks that are not None, in the dtype and on the device of `points`."""
    present = [block.to(points) for block in blocks if block is not None]
    if len(present) > 1:
        return torch.cat(present, 1)
    return present[0] if present else None


def _classify_limits(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the masks of the inequalities' upper limits, of their lower limits, and of the equalities."""
    is_equality = low == high
    return ~is_equality & (high < np.inf), ~is_equality & (low > -np.inf), is_equality


def _select_columns(values: Tensor, mask: np.ndarray) -> Tensor:
    return values.index_select(1, torch.from_numpy(mask.nonzero()[0]).to(values.device))


def _split_jacobian(jacobian: Tensor, lb: ArrayLike, ub: ArrayLike) -> ConstraintValues:
    """Returns the derivatives of the result of `_compare_with_limits`, given `jacobian` [n, k, D]."""
    limits = (np.broadcast_to(np.asarray(limit, np.float64), jacobian.shape[1]) for limit in (lb, ub))
    has_high, has_low, is_equality = _classify_limits(*limits)
    inequalities = torch.cat([_select_columns(jacobian, has_high), -_select_columns(jacobian, has_low)], 1)
    return ConstraintValues(
        inequalities=inequalities if inequalities.shape[1] else None,
        equalities=_select_columns(jacobian, is_equality) if is_equality.any() else None,
    )


def _compare_with_limits(
    values: Tensor, lb: ArrayLike, ub: ArrayLike, keep_feasible: ArrayLike
) -> ConstraintValues:
    """Turns lb ≤ values ≤ ub into inequalities and, where lb == ub, equalities."""
    try:
        low = np.broadcast_to(np.asarray(lb, np.float64), values.shape[1:])
        high = np.broadcast_to(np.asarray(ub, np.float64), values.shape[1:])
    except ValueError:
        raise ValueError(
            f"a constraint gives {values.shape[1]} values, but has lb={lb!s} and ub={ub!s}"
        ) from None

    def subtract_limit(limit: np.ndarray, columns: np.ndarray) -> Tensor:
        return _select_columns(values, columns).double() - torch.from_numpy(limit[columns]).to(values.device)

    has_high, has_low, is_equality = _classify_limits(low, high)
    inequalities = torch.cat([subtract_limit(high, has_high), -subtract_limit(low, has_low)], 1)
    flags = np.broadcast_to(np.asarray(keep_feasible, bool), low.shape)
    is_strict = np.concatenate([flags[has_high], flags[has_low]])
    return ConstraintValues(
        inequalities=inequalities if inequalities.shape[1] else None,
        equalities=subtract_limit(low, is_equality) if is_equality.any() else None,
        is_excluded=~(_select_columns(inequalities, is_strict) <= 0).all(1) if is_strict.any() else None,
    )
