"""Checksums of the user's code, data and controller files, so that a run never mixes two versions."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from torch import Tensor

from torchswarm.studies.store import module_lookup

# The "path" and the "sha256" of each source, by the source's name. Task data also has "given", the digest
# of the config value that the data was built from.
Checksums = dict[str, dict[str, str]]

# An edit does not affect a module that this process has imported, so the first checksum stays valid.
_imported_checksums: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


class SourceTracker:
    """Collects the checksums of the sources that a run's results depend on.

    Create the tracker before the user's modules are imported: `add_new_imports` finds only later imports.
    """

    def __init__(self) -> None:
        self.checksums: Checksums = {}
        self._seen_modules = set(sys.modules)

    def add_from_config(self, value: object) -> None:
        """Track what a plain config `value` refers to: `_target_` keys, `module:Env` IDs and `.pt` files."""
        if isinstance(value, dict):
            if "_target_" in value:
                self._add_imported_name(str(value["_target_"]))
            policy = value.get("policy")
            if isinstance(policy, str) and ":" in policy:
                self._add_imported_name(policy.partition(":")[0])
            self.add_from_config(list(value.values()))
        elif isinstance(value, list):
            for item in value:
                self.add_from_config(item)
        elif isinstance(value, str) and value.endswith(".pt") and Path(value).is_file():
            self.add_file(value, Path(value))

    def add_file(self, name: str, path: Path) -> None:
        """Track a file or a package directory, unless a source called `name` is tracked already."""
        if name not in self.checksums:
            path = path.resolve()
            self.checksums[name] = {"path": str(path), "sha256": _compute_checksum(name, path)}

    def add_data(self, name: str, tensors: Iterable[Tensor], config_value: object) -> None:
        """Track a task's data `tensors`, which were built from `config_value`."""
        digests = [hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors]
        config_digest = hashlib.sha256(repr(config_value).encode()).hexdigest()
        self.checksums[name] = {"path": name, "sha256": " ".join(digests), "given": config_digest}

    def add_new_imports(self) -> bool:
        """Track the user's modules that were imported since the last call. Return whether there were any."""
        previous_count = len(self.checksums)
        new_modules = set(sys.modules) - self._seen_modules
        self._seen_modules |= new_modules
        for name in sorted(new_modules):
            path = module_lookup.get_imported_path(name)
            # A generated module, such as a kernel, is not on the search path.
            if path and module_lookup.is_user_file(path) and module_lookup.find_module_path(name) == path:
                self._add_user_module(name, path)
        return len(self.checksums) > previous_count

    def add_stored_sources(self, stored: Checksums) -> None:
        """Track the sources that the run found before it was stopped, with their current checksums."""
        for name, source in stored.items():
            self.add_file(name, Path(source["path"]))

    def get_sweep_checksums(self) -> Checksums:
        """Return the checksums with a separate name for each config value of a task's data.

        A sweep's jobs may give one task different data on purpose.
        """
        return {name + source.get("given", ""): source for name, source in self.checksums.items()}

    def find_changed_paths(self, stored: Checksums) -> list[str]:
        """Return the paths of the `stored` sources that changed. A file that only moved is unchanged."""
        tracked = self.checksums | self.get_sweep_checksums()
        changed_paths = []
        for name, stored_source in stored.items():
            if name in tracked:
                path = tracked[name]["path"]
                checksum = tracked[name]["sha256"]
            elif "given" in stored_source:  # the data of another job
                continue
            else:
                path = stored_source["path"]
                checksum = _compute_checksum(name, Path(path))
            if checksum != stored_source["sha256"]:
                changed_paths.append(path)
        return changed_paths

    def _add_imported_name(self, dotted_name: str) -> None:
        """Track the imported modules along `dotted_name`. An installed package is tracked as a whole."""
        for name in module_lookup.list_name_prefixes(dotted_name):
            path = module_lookup.get_imported_path(name)
            if path is None:
                continue
            if module_lookup.is_user_file(path):
                self._add_user_module(name, path)
            elif module_lookup.is_third_party_file(path):
                self.add_file(name, path.parent if path.stem == "__init__" else path)
                return

    def _add_user_module(self, name: str, path: Path) -> None:
        """Track a module, and recursively the user's modules that its import statements name.

        An import statement inside a function may run late, or only in a Ray actor.
        """
        if name in self.checksums:
            return
        self.add_file(name, path)
        for imported_name in module_lookup.iterate_imported_names(name, path):
            for prefix in module_lookup.list_name_prefixes(imported_name):
                prefix_path = module_lookup.get_imported_path(prefix) or module_lookup.find_module_path(
                    prefix
                )
                if prefix_path and module_lookup.is_user_file(prefix_path):
                    self._add_user_module(prefix, prefix_path)


def _compute_checksum(name: str, path: Path) -> str:
    """Return the SHA-256 of a file, or of the Python files in a package directory."""
    is_imported = module_lookup.get_imported_path(name) in (path, path / "__init__.py")
    module = sys.modules[name] if is_imported else None
    if module is not None and module in _imported_checksums:
        return _imported_checksums[module]
    if not path.exists():
        return "missing"
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    if module is not None:
        _imported_checksums[module] = digest.hexdigest()
    return digest.hexdigest()
