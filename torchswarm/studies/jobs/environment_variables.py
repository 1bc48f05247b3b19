"""Detects that an environment variable changed since a run started, without storing the variable's value."""

import hashlib
import os

from torchswarm.studies.config.schema import EXECUTION_KEYS
from torchswarm.studies.config.secrets import EnvironmentVariables, Secrets

# Stored hashes are compared with new ones, so these parameters are part of the format of run.json.
_SALT_BYTES = 16
_DIGEST_BYTES = 16
_SCRYPT_COST = 2**14  # N in RFC 7914; with the block size below, one hash takes 16 MiB of memory
_SCRYPT_BLOCK_SIZE = 8  # r in RFC 7914


def hash_variables(secrets: Secrets) -> dict[str, str]:
    """Return a salted scrypt hash of each variable that the results depend on, by name."""
    variables = _get_result_variables(secrets)
    return {name: _hash_value(value, os.urandom(_SALT_BYTES)) for name, value in variables.items()}


def find_changed_variables(secrets: Secrets, stored_hashes: dict[str, str]) -> list[str]:
    """Return "the environment variable NAME" for each variable that does not match `stored_hashes`."""
    changes = []
    for name, value in _get_result_variables(secrets).items():
        stored_hash = stored_hashes.get(name)
        if not stored_hash:
            continue
        salt = bytes.fromhex(stored_hash)[:_SALT_BYTES]
        if _hash_value(value, salt) != stored_hash:
            changes.append(f"the environment variable {name}")
    return changes


def _get_result_variables(secrets: Secrets) -> EnvironmentVariables:
    """Return the variables that are read by config keys that affect the results."""
    return {
        name: value
        for key_path, variables in secrets.variables.items()
        if key_path[0] not in (*EXECUTION_KEYS, "name")
        for name, value in variables.items()
    }


def _hash_value(value: str | None, salt: bytes) -> str:
    """Return `salt` followed by the digest, in hexadecimal."""
    digest = hashlib.scrypt(
        ascii(value).encode(), salt=salt, n=_SCRYPT_COST, r=_SCRYPT_BLOCK_SIZE, p=1, dklen=_DIGEST_BYTES
    )
    return (salt + digest).hex()
