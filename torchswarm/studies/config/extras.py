"""Imports optional packages, and names the extra that provides a missing package."""

import importlib
from types import ModuleType

import numpy as np

_EXTRA_BY_PACKAGE = {"ioh": "bbob", "minionpy": "league", "fcmaes": "league"}


def import_optional(module_name: str, required_by: str) -> ModuleType:
    """Import `module_name`, or raise a `ValueError` that names the feature `required_by` and the extra."""
    package = module_name.partition(".")[0]
    if package == "minionpy":
        # After minionpy is loaded, an AttributeError from Matplotlib's C++ arrives as a RuntimeError, which
        # breaks Matplotlib's imports. The `__getattr__` that raises the error serves only deprecated names.
        vars(importlib.import_module("matplotlib.ft2font")).pop("__getattr__", None)
    try:
        with np.printoptions():  # importing fcmaes changes NumPy's print options
            return importlib.import_module(module_name)
    except ImportError:
        extra = _EXTRA_BY_PACKAGE[package]
        raise ValueError(f"{required_by} needs the {package} package: install the {extra} extra") from None
