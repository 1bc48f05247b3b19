"""Builds a `Config` from a composed or a stored config, and records the config's secrets."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from torchswarm.studies.config.schema import Config
from torchswarm.studies.config.secrets import Secrets, find_secrets, resolve_secrets
from torchswarm.studies.config.validation import validate_config, wrap_config_errors


def load_composed_config(composed: DictConfig) -> Config:
    """Resolve and validate a config that Hydra composed."""
    with wrap_config_errors(""):
        secrets = find_secrets(composed)
    with secrets.redact_errors(), wrap_config_errors(""):
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        return _build_config(values, secrets)


def load_stored_config(values: dict[str, Any]) -> Config:
    """Validate the `values` of a stored config, and resolve the keys that read environment variables."""
    with wrap_config_errors(""):
        # The schema converts a variable's text to the key's type, also for keys that refer to that key.
        typed_config: Any = OmegaConf.merge(OmegaConf.structured(Config), values)
        secrets = find_secrets(typed_config)
    with secrets.redact_errors(), wrap_config_errors(""):
        return _build_config(resolve_secrets(typed_config, secrets), secrets)


def _build_config(values: object, secrets: Secrets) -> Config:
    config = validate_config(Config, values)
    config.secrets = secrets
    # The name is only displayed, so a secret in the name stays unresolved.
    config.name = secrets.interpolations.get(("name",), config.name)
    return config
