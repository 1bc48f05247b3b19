"""Describes a method for the report."""

from typing import Any

from torchswarm.controllers import learned
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.method_config import AGENT_METHOD
from torchswarm.studies.config.schema import MethodConfig
from torchswarm.studies.config.secrets import Secrets
from torchswarm.swarm.moves import Gradient

_OMITTED_KEYS = ("algorithm", "topology", "record_leaders")  # the first two determine the "kind"
_MAX_VALUE_LENGTH = 60  # in characters


def describe_method(method: Method, secrets: Secrets, uses_agent: bool) -> dict[str, Any]:
    """The method's "kind", and its "settings" as text: its size, and the keys that are not at their defaults.

    Args:
        uses_agent: Whether the method's controller is an agent that the experiment trains.
    """
    defaults = vars(MethodConfig())
    changed_values = {key: value for key, value in vars(method.config).items() if value != defaults[key]}
    changed_values = secrets.redact_strings(changed_values)

    values: dict[str, Any] = {}
    has_fixed_size = method.allotted_evaluations is None and method.settings.stopping.max_steps is None
    if has_fixed_size and not method.config.is_external:
        values = {"particles": method.settings.particles, "iterations": method.settings.iterations}
    if method.is_open_ended:
        values["iterations"] = "until convergence"
    values |= changed_values
    return {
        "kind": _get_kind(method, changed_values, uses_agent),
        "settings": {
            key: str(value)[:_MAX_VALUE_LENGTH] for key, value in values.items() if key not in _OMITTED_KEYS
        },
    }


def _get_kind(method: Method, changed_values: dict[str, Any], uses_agent: bool) -> str:
    """The name that the report looks up in its glossary. `changed_values` have their secrets redacted."""
    if method.config.is_external:
        return str(changed_values["algorithm"])
    if uses_agent:
        return AGENT_METHOD
    if method.config.move is not None:
        return "own"
    if method.config.topology is not None:
        return str(changed_values["topology"])
    if isinstance(method.plan.move, Gradient):
        return "gradient"
    return "learned" if learned.is_default_controller(method.plan.controller) else "local"
