"""Locates and classifies the source files of Python modules, without importing any module."""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torchswarm

_TORCHSWARM_DIRECTORY = Path(torchswarm.__file__).resolve().parent
_STANDARD_LIBRARY_DIRECTORY = Path(sysconfig.get_path("stdlib")).resolve()


def get_imported_path(module_name: str) -> Path | None:
    """Return the file of an imported module, or None if the module is not imported or has no file."""
    module = sys.modules.get(module_name)
    if not isinstance(module, ModuleType):
        return None
    # An ordinary attribute lookup would load a lazy module.
    file_name = object.__getattribute__(module, "__dict__").get("__file__")
    if isinstance(file_name, str) and Path(file_name).is_file():
        return Path(file_name).resolve()
    return None


def find_module_path(module_name: str) -> Path | None:
    """Search `sys.path` for a module's file. `importlib.util.find_spec` would import the parent packages."""
    stem = module_name.replace(".", "/")
    for root in sys.path:
        for path in (Path(root, f"{stem}/__init__.py"), Path(root, f"{stem}.py")):
            if path.is_file():
                return path.resolve()
    return None


def iterate_imported_names(module_name: str, path: Path) -> Iterator[str]:
    """Yield the absolute dotted name of everything that an import statement in the file `path` imports."""
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled extension, or an invalid file that is never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:  # a relative import outside a package
                continue
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def list_name_prefixes(dotted_name: str) -> list[str]:
    """Return "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = dotted_name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def is_user_file(path: Path) -> bool:
    """Return whether `path` is outside torchswarm, the standard library and all installed packages."""
    if path.is_relative_to(_TORCHSWARM_DIRECTORY) or path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY):
        return False
    return not is_third_party_file(path)


def is_third_party_file(path: Path) -> bool:
    """Return whether `path` belongs to an installed package other than torchswarm."""
    if path.is_relative_to(_TORCHSWARM_DIRECTORY):
        return False
    return any(path.is_relative_to(directory) for directory in _find_site_directories(tuple(sys.path)))


@functools.cache
def _find_site_directories(search_path: tuple[str, ...]) -> list[Path]:
    """Return the entries of `search_path` that contain installed packages.

    The `site` module does not list all of them, as clusters add such directories to PYTHONPATH.
    """
    return [Path(entry).resolve() for entry in search_path if any(Path(entry).glob("*.dist-info"))]
