"""The controller whose actions come from a trained network, its file format, and the default controller."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchswarm import storage
from torchswarm.compiler.runtime.steps import StepSequence
from torchswarm.controllers import network
from torchswarm.controllers.actions import ActionLike, Chooser
from torchswarm.controllers.features import (
    BUILT_IN_FEATURES,
    CONTEXT_FEATURES,
    GAIN_FEATURES,
    PAPER_AND_SIZE_FEATURES,
    PAPER_FEATURES,
    USER_FEATURE_PREFIX,
    Features,
    parse_features,
)
from torchswarm.controllers.inference import (
    ActionTables,
    DecisionRunner,
    DecisionSpec,
    count_inputs,
    get_section_sizes,
    transpose_layers,
)
from torchswarm.controllers.reservation import plan_reservation
from torchswarm.controllers.summary import get_problem_traits
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.move import Move
from torchswarm.swarm.moves import AxisSearch, QuasiNewton, SequentialQuadratic, Surrogate
from torchswarm.swarm.moves.substitution import is_large_program
from torchswarm.swarm.settings import Coefficients, ConstraintCounts, Settings
from torchswarm.swarm.state import State
from torchswarm.swarm.topologies import Topology
from torchswarm.validation import validate_real

DEFAULT_CONTROLLER_PATH = Path(__file__).with_name("learned.pt")

MIN_TEMPERATURE = 1e-6  # the logits are divided by the temperature
_USER_FEATURE_LIMIT = 1e6  # a user's feature is clamped to this magnitude, so that the logits stay finite

_decision_runners: WeakKeyDictionary[State, DecisionRunner] = WeakKeyDictionary()


class Learned(Chooser):
    """A controller that samples each action from a network's distribution. `train_controller` returns one.

    Args:
        actions, every, decisions: As in `Chooser`.
        weights: Each layer's matrix and bias.
        features: The network's inputs: names from `torchswarm.controllers.features`, and functions from the
            state of a batch to a value for each run.
        temperature: Divides the logits, so that a value below 1 sharpens the distribution.
    """

    bundled_path: Path | None = None  # the file of the default controller, and None for any other
    decisions_per_draw = 1  # consecutive decisions that share a random number; more than 1 only in training
    log: Sequence[dict[str, float]] = ()  # a row for each PPO update, if it was trained in this process

    def __init__(
        self,
        actions: Sequence[ActionLike],
        every: int,
        decisions: int | None,
        weights: Sequence[Tensor],
        features: Features = PAPER_FEATURES,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(actions, every, decisions)
        self.weights = [weight.detach() for weight in weights]
        self.temperature = temperature

        functions = parse_features(features)
        self.features = tuple(functions)
        self._user_features = {name: function for name, function in functions.items() if function is not None}
        move_names = tuple(type(move).__name__ if move.built_in else "" for move in self.moves)
        _validate_features(self.features, move_names)

        action_count = len(self.actions)
        self._decision_spec = DecisionSpec(self.features, move_names, action_count)
        self.memory = sum(get_section_sizes(self.features, action_count))
        self.input_size = count_inputs(self.features, action_count)
        _validate_network_size(self.weights, self.input_size, action_count)
        self._layers = transpose_layers(network.to_layers(_apply_temperature(self.weights, temperature)))

    def save(self, path: storage.PathLike) -> None:
        """Writes the controller to `path`, for `load` or for `topology=path`.

        The file's keys are `actions` (a custom topology as its neighbor table), `features` (custom ones
        prefixed `own:`), `every`, `decisions`, `temperature` and `weights`.
        """
        storage.save_file(path, "controller", self.to_dict())

    @classmethod
    def load(
        cls, path: storage.PathLike, features: Features = (), topologies: Sequence[Topology] = ()
    ) -> Learned:
        """Reads a controller that `save` wrote.

        Args:
            path: The controller's file.
            features: The user-defined features of the training, because a file never holds code.
            topologies: The user-defined topologies of the training. They are needed only for swarms with
                another number of particles than in the training.
        """
        stored = storage.load_file(path, "controller", {1: migrate_version_1, 2: dict})
        user_functions = parse_features(features)
        resolved_features = []
        for name in stored["features"]:
            if name in BUILT_IN_FEATURES:
                resolved_features.append(name)
            elif name in user_functions:
                resolved_features.append((name.removeprefix(USER_FEATURE_PREFIX), user_functions[name]))
            else:
                raise ValueError(f"{path} needs the feature {name}: pass it to Learned.load as features=")
        return cls.from_dict(stored | {"features": resolved_features}, topologies)

    @property
    def is_storable(self) -> bool:
        return super().is_storable and not self._user_features

    def to_dict(self, particle_count: int | None = None) -> dict[str, Any]:
        return super().to_dict(particle_count) | {
            "weights": self.weights,
            "features": self.features,
            "temperature": self.temperature,
        }

    def select_moves(self, settings: Settings, dim: int, constraints: ConstraintCounts) -> Sequence[Move]:
        """Substitutes the specialized moves for constraints and for expensive evaluations.

        A move is substituted only if the network observes that trait, and so was trained with the move.
        """
        substitutes: dict[type[Move], type[Move]] = {}
        is_solvable = settings.solves_large_programs or not is_large_program(dim, constraints)
        if "inequalities" in self.features and any(constraints) and is_solvable:
            substitutes[QuasiNewton] = SequentialQuadratic
        if "costly" in self.features and settings.use_surrogate:
            substitutes[AxisSearch] = Surrogate
        selected_moves = []
        for move in self.moves:
            substitute = substitutes.get(type(move))
            selected_moves.append(move if substitute is None else substitute(**move.parameters._asdict()))
        return selected_moves

    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        return self.sample_actions(state, settings)

    def build_decision_steps(self, state: State, settings: Settings) -> Sequence[StepSequence] | None:
        if type(self) is not Learned or self._user_features:  # a subclass may override any part of `steer`
            return None
        bindings = [(table, destination) for table, destination in self._bind_tables(state) if table.numel()]
        tables, destinations = zip(*bindings, strict=True)
        restart_flags = state.restart.new_tensor([action.restart for action in self.actions])
        runner = self._get_decision_runner(state, settings)
        effects = ActionTables(tables, destinations, restart_flags)
        return runner.sequence, runner.build_application(effects, state.restart)

    def sample_actions(self, state: State, settings: Settings) -> Tensor:
        """Writes the observations to `state.memory`, and returns the actions [R] in a reused tensor."""
        runner = self._get_decision_runner(state, settings)
        for buffer, (name, function) in zip(runner.user_features, self._user_features.items(), strict=True):
            values = torch.as_tensor(function(state))
            if values.shape not in (buffer.shape, ()):
                raise ValueError(
                    f"the feature {name} must return a value for each run, not shape {list(values.shape)}"
                )
            buffer.copy_(values.double().nan_to_num(0).clamp(-_USER_FEATURE_LIMIT, _USER_FEATURE_LIMIT))
        return runner.run_decision()

    def record_actions(self, state: State, actions: Tensor) -> None:
        """Records for the next observation that the runs take `actions` [R] instead of the sampled ones."""
        state.memory[:, -1] = actions  # `MemorySections.action_index`

    def _get_decision_runner(self, state: State, settings: Settings) -> DecisionRunner:
        runner = _decision_runners.get(state)
        if runner is None:
            runner = DecisionRunner(
                state,
                self._decision_spec._replace(reservation=plan_reservation(self.actions, state, settings)),
                self._layers,
                get_problem_traits(state, settings),
                self.interval(settings),
                self.decisions_per_draw,
            )
            _decision_runners[state] = runner
        return runner


@functools.cache
def load_default_controller() -> Learned:
    """Returns the controller of `topology="learned"`."""
    controller = Learned.load(DEFAULT_CONTROLLER_PATH)
    controller.bundled_path = DEFAULT_CONTROLLER_PATH
    return controller


def is_default_controller(controller: Controller) -> bool:
    return isinstance(controller, Learned) and controller.bundled_path is not None


def migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Converts any stored controller from format version 1 to version 2.

    Version 1 stored each action as a (topology, coefficients) pair, and selected one of two fixed lists of
    features by the flag "sized".
    """
    migrated = dict(stored)
    if "actions" in migrated:
        migrated["actions"] = [_migrate_version_1_action(*action) for action in migrated["actions"]]
    if "sized" in migrated:
        migrated["features"] = PAPER_AND_SIZE_FEATURES if migrated.pop("sized") else PAPER_FEATURES
    return migrated


def _migrate_version_1_action(topology: str, values: Sequence[float] | None) -> dict[str, Any]:
    coefficients = None if values is None else dict(zip(Coefficients._fields, values, strict=False))
    return {"topology": topology, "coefficients": coefficients}


def _validate_features(feature_names: Sequence[str], move_names: Sequence[str]) -> None:
    has_gain = any(name in GAIN_FEATURES for name in feature_names)
    has_context = any(name in CONTEXT_FEATURES for name in feature_names)
    if not (has_gain and has_context):
        raise ValueError(
            f"features must hold {' or '.join(GAIN_FEATURES)}, and one of {', '.join(CONTEXT_FEATURES)}"
        )
    for name in feature_names:
        move_name, separator, _ = name.partition(".")
        if separator and name in BUILT_IN_FEATURES and move_name not in move_names:
            raise ValueError(f"features holds {name}, but no action has the move {move_name}")


def _validate_network_size(weights: Sequence[Tensor], input_size: int, action_count: int) -> None:
    layer_sizes = network.get_layer_sizes(weights)
    if layer_sizes[0] != input_size or layer_sizes[-1] != action_count:
        raise ValueError(
            f"weights have {layer_sizes[0]} inputs and {layer_sizes[-1]} outputs; "
            f"expected {input_size} and {action_count} for these features and actions"
        )


def _apply_temperature(weights: Sequence[Tensor], temperature: float) -> list[Tensor]:
    """Returns `weights` in float64, with the output layer divided by `temperature`.

    In float64, the rounding differences between devices almost never change a sampled action.
    """
    temperature = validate_real("temperature", temperature, MIN_TEMPERATURE)
    *hidden_weights, output_matrix, output_bias = (weight.double() for weight in weights)
    return [*hidden_weights, output_matrix / temperature, output_bias / temperature]
