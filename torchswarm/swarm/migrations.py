"""Converts an engine snapshot of an earlier swarm format to the next version.

The keys in each function are those of the versions that the function reads and writes, so they must not
follow later renames of `State`'s fields.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchswarm.swarm import topologies
from torchswarm.swarm.moves.migration import rename_version_4_keys
from torchswarm.swarm.snapshots import Snapshot
from torchswarm.swarm.state import INTEGER
from torchswarm.swarm.steps.iteration import compute_iteration_key

_VERSION_1_TO_2_KEYS = {
    "coefficients": "moves.0.parameters",
    "velocity": "moves.0.state.velocity",
    "links": "graph.links",
    "curve": "log.curve",
    "used": "log.topology",
    "leaders": "log.leaders",
    "low": "given.low",
    "high": "given.high",
    "seed": "given.seed",
    "schedule": "given.schedule",
}
# The entries of version 1's tensors "reals" and "counts", in order.
_VERSION_1_SCALARS = ("sign", "target", "tolerance", "speed_limit", "patience", "failure_threshold")

_VERSION_4_TREND_FIELDS = (
    "steps",
    "level",
    "earlier",
    "first",
    "deviation",
    "contrast",
    "skew",
    "ties",
    "persistence",
    "distance",
)
_VERSION_4_TO_5_KEYS = {
    "failures": "failure_count",
    "wins": "improvement_count",
    "run": "run_number",
    "record.violation": "reference_score.violation",
    "record.cost": "reference_score.cost",
    "started": "started_moves",
    "given.seed": "constants.seed",
    "given.sign": "constants.sign",
    "given.target": "constants.target",
    "given.tolerance": "constants.tolerance",
    "given.speed_limit": "constants.speed_limit",
    "given.iterations": "constants.iterations",
    "given.patience": "constants.patience",
    "given.failure_threshold": "constants.failure_threshold",
    "given.schedule": "constants.schedule",
    "given.kind": "constants.topology_kind",
    "given.neighbours": "constants.neighbor_indices",
    "given.episodes": "constants.episodes_per_point",
    "given.kinds": "constants.variable_types",
    "given.slack": "constants.constraint_tolerances",
    "given.limited": "constants.qp_rows",
    "frame.floor": "adaptive_bounds.lower_limit",
    "frame.ceiling": "adaptive_bounds.upper_limit",
    "frame.origin": "adaptive_bounds.origin",
    "frame.unit": "adaptive_bounds.scale",
    "frame.open": "adaptive_bounds.is_open",
    "frame.changed": "adaptive_bounds.last_change_age",
    "tried.codes": "visited.hashes",
    "tried.total": "visited.point_count",
    "retest.phase": "reevaluation.phase",
    "retest.last_phase": "reevaluation.last_phase",
    "retest.left": "reevaluation.remaining_iterations",
    "retest.choice": "reevaluation.incumbent",
    "retest.centre": "reevaluation.center",
    "retest.trusted": "reevaluation.is_move_center",
    "retest.shaped": "reevaluation.has_shaped_costs",
    "retest.samples.size": "reevaluation.samples.valid_count",
    "retest.samples.mean": "reevaluation.samples.mean",
    "retest.samples.squares": "reevaluation.samples.squared_deviations",
    "retest.samples.violation": "reevaluation.samples.violation_sum",
    "retest.noise": "reevaluation.noise_std",
    "retest.error": "reevaluation.standard_error",
    "retest.position": "reevaluation.saved_position",
    "retest.cost": "reevaluation.saved_cost",
    "retest.violation": "reevaluation.saved_violation",
    "constraints": "constraint_values",
    "rounds": "remaining_rounds",
}


def from_version_1(snapshot: Snapshot, iterations: int) -> Snapshot:
    """Version 1 had one flat state, only the velocity update, and no best point but the champion's."""
    old_state = snapshot["state"]
    champion = old_state["champion"]
    age = old_state["age"]
    particles = old_state["cost"].shape[1]
    if ((champion < 0) | (champion >= particles)).any():
        raise ValueError(f"stored champion is out of range for particles={particles}")
    run_indices = torch.arange(len(age))
    has_started = (age > 0).int()
    neighbor_tables = [
        old_state["neighbours"][kind] if kind >= 0 else None for kind in old_state["kinds"].tolist()
    ]
    scalars = [*old_state["reals"], *old_state["counts"]]
    no_edges = torch.full_like(old_state["stall"], -1)

    state = dict(old_state)
    state |= {new_key: old_state[old_key] for old_key, new_key in _VERSION_1_TO_2_KEYS.items()}
    state |= {f"given.{name}": value for name, value in zip(_VERSION_1_SCALARS, scalars, strict=True)}
    state |= {
        "given.iterations": age.new_tensor(iterations),
        "given.kind": old_state["kinds"].clamp(max=topologies.FIXED),
        "given.neighbours": topologies.stack_neighbor_tables(neighbor_tables, particles),
        "key": torch.stack(compute_iteration_key(old_state["seed"], old_state["run"], age), 1),
        "found.position": old_state["best_position"][run_indices, champion],
        "found.score.violation": old_state["best_violation"][run_indices, champion],
        "found.score.cost": old_state["best_cost"][run_indices, champion],
        "record.violation": old_state["record"][:, 0],
        "record.cost": old_state["record"][:, 1],
        "graph.added": no_edges,
        "graph.dropped": no_edges,
        "move": torch.zeros_like(age),
        "last_move": has_started - 1,
        "started": has_started,
        "restart": 1 - has_started,
    }
    return {
        "state": state,
        "start": old_state["start"] if len(old_state["start"]) else None,
        "moves": ["Velocity"],
        "iteration": snapshot["iteration"],
        "moved": snapshot["moved"],
        "prepared": snapshot["steered"],
    }


def from_version_2(snapshot: Snapshot, is_integer: Tensor) -> Snapshot:
    """Version 2 had one box for all runs, and kept only the total violation of the constraints."""
    state = dict(snapshot["state"])
    state["low"] = state.pop("given.low")
    state["high"] = state.pop("given.high")
    state["given.kinds"] = is_integer.int() * INTEGER
    for index, move_name in enumerate(snapshot["moves"]):
        prefix = f"moves.{index}.state."
        if move_name == "Covariance" and prefix + "sigma" in state:
            state[prefix + "growth"] = torch.ones_like(state[prefix + "sigma"])
    return snapshot | {"state": state, "constraints": (0, 0, 0), "residual": None}


def from_version_3(snapshot: Snapshot) -> Snapshot:
    """Version 3 kept no trend of the gradient steps."""
    state = dict(snapshot["state"])
    for index, move_name in enumerate(snapshot["moves"]):
        prefix = f"moves.{index}.state."
        if move_name == "Gradient" and prefix + "mean" in state:
            mean = state[prefix + "mean"]
            state[prefix + "path"] = torch.zeros_like(mean)
            for field in _VERSION_4_TREND_FIELDS:
                state[f"{prefix}trend.{field}"] = mean.new_zeros(len(mean))
    return snapshot | {"state": state}


def from_version_4(snapshot: Snapshot) -> Snapshot:
    """Version 4 had other field names, and no averaged mean of `Gradient` or count of failed samples."""
    old_state = rename_version_4_keys(snapshot)["state"]
    state = {_VERSION_4_TO_5_KEYS.get(key, key): tensor for key, tensor in old_state.items()}
    for index, move_name in enumerate(snapshot["moves"]):
        prefix = f"moves.{index}.state."
        if move_name == "Gradient" and prefix + "mean" in state:
            state[prefix + "averaged_mean"] = state[prefix + "mean"]
    if "retest.noise" in old_state:
        state["reevaluation.failure_fraction"] = torch.zeros_like(old_state["retest.noise"])
        state["reevaluation.samples.failure_count"] = torch.zeros_like(old_state["retest.samples.size"])
    for index, move_name in enumerate(snapshot["moves"]):
        prefix = f"moves.{index}.state." + ("stencil." if move_name == "QuasiNewton" else "")
        if move_name in ("QuasiNewton", "SequentialQuadratic") and prefix + "evaluated_count" in state:
            state[prefix + "is_repeat"] = torch.zeros_like(state[prefix + "evaluated_count"])
    return snapshot | {"state": state, "known_points": None}


def add_version_4_episode_state(
    snapshot: Snapshot, ledger: dict[str, Tensor], normalizer: dict[str, Tensor] | None
) -> Snapshot:
    """Moves a policy search's step counts and observation statistics into a migrated snapshot."""
    state = dict(snapshot["state"])
    state["step_counters.step_count"] = ledger["steps"]
    state["step_counters.steps_per_iteration"] = ledger["rate"]
    state["step_counters.survival_bonus"] = ledger["toll"]
    if "log.curve" in state:
        history = ledger["curve"]
        state["log.step_count"] = torch.zeros_like(state["log.curve"], dtype=torch.int64)
        state["log.step_count"][: len(history)] = history
    if normalizer:
        state["observation_statistics.sums"] = normalizer["sums"]
        state["observation_statistics.sums_of_best"] = normalizer["sums_of_best"]
    return snapshot | {"state": state}
