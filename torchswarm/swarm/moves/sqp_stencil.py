"""The derivatives for sequential quadratic programming: a finite-difference stencil, or the true ones.

The stencil's points are the base point and then one or two passes over the variables. Pass 1 steps by the
spacing, and pass 2 by twice the spacing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves.finite_differences import (
    compute_epsilon_power,
    orient_spacing,
    should_repeat_batch,
)
from torchswarm.swarm.moves.integer_search import (
    IntegerSearch,
    Secants,
    find_real_variables,
    find_unit_variables,
)
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
)
from torchswarm.swarm.moves.sqp_model import (
    SUBPROBLEM_PHASE,
    Linearization,
    SqpState,
    get_constraints,
    has_true_jacobian,
)
from torchswarm.swarm.moves.tensor_ops import select_record

# The spacing is the machine epsilon to this power, as usual for forward differences.
_SPACING_EXPONENT = 0.5

# The constants below were chosen empirically.
_FIRST_ORDER_STEPS = 4  # differences are of first order for this many steps...
_FIRST_ORDER_STEPS_PER_VARIABLE = 2  # ...plus this many times D


def count_first_order_steps(run: Run) -> Tensor:
    """Returns the `step_count` from which the differences are of second order.

    In a narrow valley, the curvature biases first-order differences so much that the search would converge
    far from the minimum. A failed line search switches to second order at once.
    """
    return _FIRST_ORDER_STEPS + _FIRST_ORDER_STEPS_PER_VARIABLE * get_dimension(run)


def _count_difference_points(run: Run, state: SqpState) -> Tensor:
    """Returns the size of the stencil without the base point: 0, D or 2 D."""
    if has_true_jacobian(run):
        return torch.zeros_like(state.step_count)
    pass_count = 1 + (state.step_count >= count_first_order_steps(run)).int()
    return get_dimension(run) * pass_count


def _compute_spacing(run: Run, state: SqpState) -> Tensor:
    """Returns the signed finite-difference step [D], in box widths.

    A constraint may be less precise than the costs show, so every second restart is spaced for float32.
    """
    spacing = compute_epsilon_power(run, _SPACING_EXPONENT)
    float32_spacing = torch.finfo(torch.float32).eps ** _SPACING_EXPONENT
    spacing = orient_spacing(
        run, state.base, spacing.where(state.progress.restarts % 2 == 0, float32_spacing)
    )
    if run.kinds is None:
        return spacing
    # A constraint may hold a variable at 0 from only one side, so the descents take turns in probing each.
    is_reversed = (state.base == 0) & (run.low < 0) & (run.high > 0) & (state.progress.restarts % 4 >= 2)
    unit_steps = orient_spacing(run, state.base, 1 / get_box_width(run))
    return unit_steps.where(find_unit_variables(run), spacing.where(~is_reversed, -spacing))


def sample_stencil_points(run: Run, state: SqpState) -> Tensor:
    """Returns the next stencil points [N, D]. Surplus particles get random points near the base point."""
    width = get_box_width(run)
    variables = make_variable_indices(run)
    indices = (state.evaluated_count + make_particle_indices(run) - 1)[:, None]  # −1 for the base point
    multiples = (indices == variables) + 2 * (indices == variables + get_dimension(run)).to(width)
    difference_points = state.base + _compute_spacing(run, state) * width * multiples
    random_points = state.base + state.progress.step * width * torch.randn_like(run.position)
    return difference_points.where(indices < _count_difference_points(run, state), random_points)


def process_stencil_batch(run: Run, state: SqpState) -> SqpState:
    """Updates the linearization with the stencil points of this batch."""
    if has_true_jacobian(run):
        return read_true_derivatives(run, state)
    particle_count = get_particle_count(run)
    difference_count = _count_difference_points(run, state)
    spacing = _compute_spacing(run, state).double()
    costs = run.score.cost.double()
    constraint_values = get_constraints(run).values.double()

    has_base_point = state.evaluated_count == 0
    base_cost = costs[0].where(has_base_point, state.linearization.cost)
    base_values = constraint_values[0].where(has_base_point, state.linearization.constraint_values)
    gradient = state.linearization.gradient
    jacobian = state.linearization.jacobian
    integer_search = state.integer_search
    for pass_number in (1, 2):
        stencil_indices = 1 + (pass_number - 1) * get_dimension(run) + make_variable_indices(run)
        batch_indices = stencil_indices - state.evaluated_count
        is_in_batch = (batch_indices >= 0) & (batch_indices < particle_count)
        is_available = is_in_batch & (stencil_indices <= difference_count)
        batch_indices = batch_indices.where(is_available, 0)
        distances = pass_number * spacing
        cost_changes = costs[batch_indices] - base_cost
        constraint_changes = (constraint_values[batch_indices] - base_values).T
        cost_quotients = cost_changes / distances
        constraint_quotients = constraint_changes / distances
        if isinstance(integer_search, IntegerSearch):
            if pass_number == 1:
                secants = _compute_secants(run, cost_changes, constraint_changes)
                secants = select_record(is_available, secants, integer_search.secants)
                integer_search = integer_search._replace(secants=secants)
            cost_quotients = cost_quotients.where(find_real_variables(run), 0.0)
            constraint_quotients = constraint_quotients.where(find_real_variables(run), 0.0)
        gradient = _refine_derivatives(gradient, cost_quotients, pass_number).where(is_available, gradient)
        jacobian = _refine_derivatives(jacobian, constraint_quotients, pass_number).where(
            is_available, jacobian
        )

    if run.derivatives is not None:  # the stencil is for the discrete variables and the constraints
        gradient = _read_true_gradient(run).where(has_base_point, state.linearization.gradient)

    evaluated_count = state.evaluated_count + particle_count
    updated = state._replace(
        linearization=Linearization(base_cost, gradient, base_values, jacobian),
        evaluated_count=evaluated_count.where(evaluated_count <= difference_count, SUBPROBLEM_PHASE),
        integer_search=integer_search,
    )
    if isinstance(integer_search, IntegerSearch):
        is_complete = updated.evaluated_count == SUBPROBLEM_PHASE
        updated = select_record(is_complete, _switch_off_variables(run, updated, integer_search), updated)
    should_repeat = should_repeat_batch(run, state.evaluated_count, state.is_repeat)
    return select_record(should_repeat, state, updated)._replace(is_repeat=should_repeat.int())


def read_true_derivatives(run: Run, state: SqpState) -> SqpState:
    """Makes the first point of this batch the base point, with its true derivatives."""
    assert run.derivatives is not None
    assert run.derivatives.jacobian is not None
    jacobian = (run.derivatives.jacobian * get_box_width(run)).double()
    return state._replace(
        base=run.position[0],
        evaluated_count=torch.full_like(state.evaluated_count, SUBPROBLEM_PHASE),
        linearization=Linearization(
            cost=run.score.cost[0].double(),
            gradient=_read_true_gradient(run),
            constraint_values=get_constraints(run).values[0].double(),
            jacobian=jacobian.where(jacobian.isfinite(), 0.0),
        ),
    )


def _read_true_gradient(run: Run) -> Tensor:
    assert run.derivatives is not None
    gradient = (run.derivatives.gradient[0] * get_box_width(run)).double()
    return gradient.where(gradient.isfinite(), 0.0)


def _compute_secants(run: Run, cost_changes: Tensor, constraint_changes: Tensor) -> Secants:
    """The arguments are [D] and [C, D], and their entries for real variables are ignored."""
    is_unit = find_unit_variables(run)
    return Secants(
        cost_changes.where(is_unit & cost_changes.isfinite(), 0.0),
        constraint_changes.where(is_unit & constraint_changes.isfinite(), 0.0),
    )


def _switch_off_variables(run: Run, state: SqpState, integer_search: IntegerSearch) -> SqpState:
    """After a complete stencil: removes the variables that must stay 0 from the linearization."""
    cost, gradient, values, jacobian = state.linearization
    integer_search = integer_search.analyze_stencil(
        run, state.base, _compute_spacing(run, state), (gradient, values, jacobian), state.multipliers
    )
    is_free = integer_search.is_switched_off == 0
    linearization = Linearization(cost, gradient.where(is_free, 0.0), values, jacobian.where(is_free, 0.0))
    return state._replace(linearization=linearization, integer_search=integer_search)


def _refine_derivatives(derivatives: Tensor, quotients: Tensor, pass_number: int) -> Tensor:
    """Returns the estimates after a pass. Pass 2 cancels the curvature term by Richardson extrapolation."""
    if pass_number == 1:
        return quotients.where(quotients.isfinite(), 0.0)
    return (2 * derivatives - quotients).where(quotients.isfinite(), derivatives)
