"""Renames the stored fields of the built-in moves' states from version 4 of the swarm format to version 5."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

_PROGRESS_KEYS = {"progress.idle": "progress.stall_count"}
_LAST_SEEN_BEST_KEYS = {"seen.violation": "last_seen_best.violation", "seen.cost": "last_seen_best.cost"}
# `Covariance` stores these only under noise.
_OPTIONAL_KEYS = {
    "trend.earlier.violation": "stall_window.reference_score.violation",
    "trend.earlier.cost": "stall_window.reference_score.cost",
    "trend.since": "stall_window.iteration_count",
    "trend.wins": "stall_window.win_rate_sum",
}

# Move class name -> version 4 key -> version 5 key, both relative to "moves.INDEX.state.".
RENAMED_KEYS: dict[str, dict[str, str]] = {
    "AxisSearch": {
        "turn": "iteration",
        "phase": "sequence_offset",
        "before.violation": "previous_best.violation",
        "before.cost": "previous_best.cost",
        **_PROGRESS_KEYS,
    },
    "Covariance": {
        "path": "evolution_path",
        "draws": "normal_samples",
        "generation.batches": "generation.batch_count",
        "generation.inverse_mass": "generation.squared_weights",
        "generation.draw": "generation.weighted_sample",
        "generation.moment": "generation.weighted_moment",
        "growth": "generation_growth",
        **_OPTIONAL_KEYS,
        **_PROGRESS_KEYS,
    },
    "Differential": {
        "place": "queue_index",
        "size": "population_size",
        "placed": "initialized_count",
        "scale": "mean_scale_factor",
        "crossover": "mean_crossover_rate",
        "scales": "scale_factors",
        "crossovers": "crossover_rates",
        **_PROGRESS_KEYS,
    },
    "Gradient": {
        "path": "average_direction",
        "trend.steps": "trend.step_count",
        "trend.level": "trend.mean_cost",
        "trend.earlier": "trend.long_term_mean_cost",
        "trend.first": "trend.initial_mean_cost",
        "trend.deviation": "trend.cost_std",
        "trend.contrast": "trend.pair_variance_fraction",
        "trend.ties": "trend.tie_fraction",
        "trend.distance": "trend.center_distance",
        **_PROGRESS_KEYS,
    },
    "QuasiNewton": {
        "value": "base_value",
        "axes": "factor",
        "blank": "is_factor_unset",
        "gain": "decrease",
        "failures": "failure_count",
        "repairs": "minimizes_violation",
        "stencil.done": "stencil.evaluated_count",
        "stencil.ahead": "stencil.forward_values",
        "stencil.behind": "stencil.backward_values",
        "line.gradient": "line_search.gradient",
        "line.direction": "line_search.direction",
        "line.middle": "line_search.center_step",
        "line.taken": "line_search.accepted_step",
        "line.misses": "line_search.miss_count",
        **_LAST_SEEN_BEST_KEYS,
        **_PROGRESS_KEYS,
    },
    "SequentialQuadratic": {
        "done": "evaluated_count",
        "slopes.cost": "linearization.cost",
        "slopes.gradient": "linearization.gradient",
        "slopes.values": "linearization.constraint_values",
        "slopes.jacobian": "linearization.jacobian",
        "inverse": "inverse_hessian",
        "program.tableau": "subproblem.tableau",
        "program.diagonal": "subproblem.initial_diagonal",
        "program.values": "subproblem.values",
        "program.multipliers": "subproblem.multipliers",
        "program.low": "subproblem.lower_limits",
        "program.high": "subproblem.upper_limits",
        "program.side": "subproblem.active_side",
        "program.entering": "subproblem.entering_row",
        "penalties": "penalty_weights",
        "step": "last_step",
        "before": "last_lagrangian_gradient",
        "expected": "predicted_gradient_change",
        "steps": "step_count",
        "failures": "failure_count",
        **_LAST_SEEN_BEST_KEYS,
        **_PROGRESS_KEYS,
    },
    "Surrogate": {
        "known": "occupied",
        "model.inverse": "model.inverse_covariance",
        "model.variance": "model.signal_variance",
        "model.scales": "model.hyperparameters.log_precisions",
        "model.noise": "model.hyperparameters.log_noise",
        "next.0": "next_hyperparameters.log_precisions",
        "next.1": "next_hyperparameters.log_noise",
        **_PROGRESS_KEYS,
    },
}


def rename_version_4_keys(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a version 4 engine snapshot whose move states have the keys of version 5."""
    new_keys = {}
    for index in range(len(snapshot["moves"])):
        prefix = f"moves.{index}.state."
        for old_key, new_key in _find_renamed_keys(snapshot["state"], prefix).items():
            new_keys[prefix + old_key] = prefix + new_key
    state = {new_keys.get(key, key): tensor for key, tensor in snapshot["state"].items()}
    return snapshot | {"state": state}


def _find_renamed_keys(stored_keys: Collection[str], prefix: str) -> dict[str, str]:
    """Returns the table of the built-in move whose state is stored under `prefix`, or an empty table.

    The move is identified by its keys, because a user's subclass of a built-in move has another class name.
    """
    for table in RENAMED_KEYS.values():
        required_keys = table.keys() - _OPTIONAL_KEYS.keys()
        if all(prefix + key in stored_keys for key in required_keys):
            return table
    return {}
