"""Runs local fits in eager torch. This is the reference for the kernels, and their fallback."""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.fitting.jacobians import Differentiator
from torchswarm.fitting.levenberg_marquardt import (
    LAG_COUNT,
    Layout,
    Outcome,
    State,
    Sums,
    Task,
    advance_state,
)
from torchswarm.fitting.losses import Loss
from torchswarm.fitting.observations import Observations
from torchswarm.fitting.row_functions import apply_row_function
from torchswarm.status import Status

_MAX_JACOBIAN_ELEMENTS = 2**21  # in one call of the model, which bounds the memory; chosen empirically


class EagerSolver:
    """Advances all local fits together, and removes each from the batch when it ends."""

    def __init__(
        self,
        layout: Layout,
        differentiate: Differentiator,
        loss: Loss,
        sample_order: Tensor | None,
        observations: Observations,
    ) -> None:
        self._layout = layout
        self._differentiate = differentiate
        self._loss = loss
        self._sample_order = sample_order
        self._observations = observations

    def __call__(self, tasks: Tensor, fit_indices: Tensor) -> Tensor:
        """Returns an `Outcome` for each of `tasks`, whose data are the observations at `fit_indices`."""
        layout = self._layout
        outcome_width = layout.get_width(Outcome)
        outcomes = tasks.new_empty(len(tasks), outcome_width)
        states = tasks.new_zeros(len(tasks), layout.get_width(State))
        layout.split_columns(State, states).trial.copy_(layout.split_columns(Task, tasks).start)
        task_indices = torch.arange(len(tasks), device=tasks.device)
        jacobian_size = layout.parameter_count * self._observations.values.shape[-1]
        block_size = max(1, _MAX_JACOBIAN_ELEMENTS // jacobian_size)
        while len(tasks):
            blocks = zip(*(tensor.split(block_size) for tensor in (tasks, states, fit_indices)), strict=True)
            states = torch.cat([self._advance_block(*block) for block in blocks])
            is_running = states[:, 0] == Status.RUNNING
            if not is_running.all():
                outcomes[task_indices] = states[:, :outcome_width]
                tasks = tasks[is_running]
                states = states[is_running]
                fit_indices = fit_indices[is_running]
                task_indices = task_indices[is_running]
        return outcomes

    def _advance_block(self, tasks: Tensor, states: Tensor, fit_indices: Tensor) -> Tensor:
        layout = self._layout
        task = layout.split_columns(Task, tasks)
        trial = layout.split_columns(State, states).trial
        observations = self._observations.select_fits(fit_indices)
        predictions, jacobian = self._differentiate(trial, observations.inputs, task.lower, task.upper)
        costs, residuals, weights = self._loss.compute_terms(
            predictions, observations.values, observations.weights
        )
        if weights is not None:
            jacobian = jacobian * weights[:, None]
        # A derivative that is not finite is usually 0 × inf, as for (t / tau)**beta at t = 0.
        jacobian = jacobian.nan_to_num(0, 0, 0).mul_(~observations.values.isnan()[:, None])

        series = residuals if self._sample_order is None else residuals[:, self._sample_order]
        lag_sums = [(series[:, lag:] * series[:, : -lag or None]).sum(-1) for lag in range(LAG_COUNT)]
        sums = Sums(
            cost=costs.sum(-1, keepdim=True),
            autocovariance=torch.stack(lag_sums, -1),
            gradient=(jacobian @ residuals[..., None])[..., 0],
            hessian=(jacobian @ jacobian.mT)[:, layout.triangle_rows, layout.triangle_columns],
        )
        next_states = torch.empty_like(states)
        apply_row_function(advance_state, layout, (tasks, states, torch.cat(sums, -1)), [next_states])
        return next_states
