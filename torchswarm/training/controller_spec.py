"""The description of a learned controller without its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchswarm.controllers.actions import PAPER_ACTIONS, ActionLike, RandomChoice
from torchswarm.controllers.features import (
    CONTEXT_FEATURES,
    GAIN_FEATURES,
    PAPER_FEATURES,
    FeatureLike,
    Features,
    to_feature_list,
)


@dataclass(frozen=True)
class ControllerSpec:
    """The arguments of `Learned` other than `weights`. The defaults are those of the topology paper.

    `temperature` applies to the trained controller. Training itself samples at temperature 1.
    """

    actions: Sequence[ActionLike] = PAPER_ACTIONS
    every: int = 10
    decisions: int | None = None
    features: Sequence[FeatureLike] = PAPER_FEATURES
    temperature: float = 1.0


def build_controller_spec(
    actions: Sequence[ActionLike] | None, features: Features | None, every: int, temperature: float = 1.0
) -> ControllerSpec:
    """Builds a spec from the arguments of `train_controller`, and validates `actions` and `every`.

    `Learned` needs a gain feature and a context feature, so a default is added for each that is missing.
    """
    feature_list = to_feature_list(PAPER_FEATURES if features is None else features)
    if not any(name in feature_list for name in GAIN_FEATURES):
        feature_list.append("median_gain")
    if not any(name in feature_list for name in CONTEXT_FEATURES):
        feature_list.append("budget_used")
    validated_actions = RandomChoice(PAPER_ACTIONS if actions is None else actions, every).actions
    return ControllerSpec(validated_actions, every, features=feature_list, temperature=temperature)
