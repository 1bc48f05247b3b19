"""The defaults and controllers of release 0.1.0, so that a run that it started resumes with equal results."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torchswarm.controllers import learned
from torchswarm.controllers.actions import Timetable
from torchswarm.studies.config.method import Method
from torchswarm.training import general

_CONTROLLER_PATH = Path(__file__).with_name("learned_0_1.pt")
# Each baseline's timetable in that release, as indices into the actions of its learned controller.
_BASELINE_ACTION_INDICES = {"constant": [6], "timetable": [5, 4, 6, 6]}


def add_ppo_defaults_of_0_1(stored_config: Any) -> Any:
    """Gives the `ppo` keys that `stored_config` lacks the values that release 0.1.0 trained with.

    `stored_config` is unvalidated YAML. It is changed in place, and returned.
    """
    with suppress(LookupError, TypeError, ZeroDivisionError):  # validation reports an invalid config later
        ppo = stored_config["ppo"]
        swarms_per_zoom = ppo["swarms"] // len(ppo["zooms"])
        defaults = {
            "zoomed_share": swarms_per_zoom / ppo["swarms"],
            "zoomed_weight": 1.0,
            "hold": 1,
            "temperature": 1.0,
        }
        stored_config["ppo"] = defaults | ppo
    return stored_config


def use_controller_of_0_1(method: Method) -> Method:
    """Replaces the default controller or a baseline in `method` by that of release 0.1.0."""
    current_controller = method.plan.controller
    old_controller = learned.Learned.load(_CONTROLLER_PATH)
    if learned.is_default_controller(current_controller):
        return method.with_options(topology=old_controller)
    for name, action_indices in _BASELINE_ACTION_INDICES.items():
        if current_controller is general.BASELINES[name]:
            actions = [old_controller.actions[index] for index in action_indices]
            timetable = Timetable(actions, old_controller.every, old_controller.decisions)
            return method.with_options(topology=timetable)
    return method
