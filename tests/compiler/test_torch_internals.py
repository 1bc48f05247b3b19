"""Torch's private interfaces are used in one module, and a torch that lacks one of them runs eagerly."""

import ast
import json
import os
import re
import types
from pathlib import Path

import pytest
import torch

import torchswarm as ts
from tests.compiler.subprocesses import run_python
from torchswarm import torch_internals

PRIVATE_NAME = re.compile(r"_[A-Za-z]")
# Private attributes of torch's tensors, storages, operators and modules.
PRIVATE_ATTRIBUTES = {
    "_version",
    "_cdata",
    "_base",
    "_schema",
    "_op_dk",
    "_forward_hooks",
    "_forward_pre_hooks",
}

# For each interface, a forked child imports torchswarm while the interface is hidden. The child then restores
# the interface, because torch's own code needs it.
RUN_WITHOUT_EACH_INTERFACE = """
import contextlib, importlib, io, json, logging, os, pkgutil, sys, traceback
from unittest import mock
import torch

class MissingAttribute:
    def __get__(self, instance, owner):
        raise AttributeError

@contextlib.contextmanager
def hide_interface(path):
    module_name, _, attribute = path.partition(":")
    if not attribute:
        module = importlib.import_module(module_name)
        sys.modules[module_name] = None  # makes an import raise ModuleNotFoundError
        yield
        sys.modules[module_name] = module
        return
    owner_path, _, name = attribute.rpartition(".")
    owner = pkgutil.resolve_name(f"{module_name}:{owner_path}")
    original = getattr(owner, name)
    if isinstance(owner, type):
        with mock.patch.object(owner, name, MissingAttribute()):
            yield
    else:
        delattr(owner, name)
        yield
        setattr(owner, name, original)

def run_searches(path):
    with hide_interface(path):
        import torchswarm as ts
    log = io.StringIO()
    logging.basicConfig(stream=log)
    fused = ts.fuse(lambda x: x.square().sum(-1))
    cost = ts.minimize(fused, [(-1, 1)] * 2, iterations=3, seed=0, history=True).fun
    task = ts.PolicyTask("pendulum_swingup", steps=2)
    policy_return = ts.minimize(task, iterations=2, particles=4, topology="global", noisy=False).fun
    return {"values": [cost, float(fused(torch.ones(2))), policy_return], "log": log.getvalue()}

torch.set_num_threads(1)
for path in os.environ["INTERFACES"].split():
    if os.fork() == 0:
        try:
            result = run_searches(path)
        except BaseException:
            result = {"error": traceback.format_exc()}
        print(json.dumps(result), flush=True)
        os._exit(0)
    os.wait()
"""


def test_installed_torch_has_every_interface():
    assert torch_internals.find_compatibility_fault() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_torch_without_any_one_interface_runs_eagerly():
    paths = [*torch_internals.COMPILER_INTERFACES, "torch._decomp", "torch.utils._python_dispatch"]
    stdout, _ = run_python(RUN_WITHOUT_EACH_INTERFACE, INTERFACES=" ".join(paths))
    with ts.use_backend("eager"):
        fused = ts.fuse(lambda x: x.square().sum(-1))
        cost = ts.minimize(fused, [(-1, 1)] * 2, iterations=3, seed=0, history=True).fun
        task = ts.PolicyTask("pendulum_swingup", steps=2)
        policy_return = ts.minimize(task, iterations=2, particles=4, topology="global", noisy=False).fun

    for path, line in zip(paths, stdout.splitlines(), strict=True):
        result = json.loads(line)
        assert "error" not in result, f"without {path}: {result['error']}"
        assert result["values"] == pytest.approx([cost, 2.0, policy_return]), path
        assert "Running on cpu with eager" in result["log"]
        assert f"lacks the private interface {path.replace(':', '.')}" in result["log"]


def test_autocast_is_disabled_without_private_query():
    code = """
import torch
query = torch._C._is_any_autocast_enabled
del torch._C._is_any_autocast_enabled
from torchswarm.compiler.frontend.autocast import disable_autocast
torch._C._is_any_autocast_enabled = query
with torch.autocast("cpu"):
    print(disable_autocast(torch.is_autocast_enabled)("cpu"), torch.is_autocast_enabled("cpu"))
"""
    stdout, _ = run_python(code)
    assert stdout == "False True"


def test_tensor_without_version_counter_always_counts_as_written():
    tensor = torch.zeros(2)
    version = torch_internals.get_tensor_version(tensor)
    assert torch_internals.get_tensor_version(tensor) == version
    assert torch_internals.get_tensor_version(tensor.add_(1)) != version
    unversioned = types.SimpleNamespace()
    assert torch_internals.get_tensor_version(unversioned) != torch_internals.get_tensor_version(unversioned)


@pytest.mark.parametrize("attribute", ["_forward_hooks", "_forward_pre_hooks"])
def test_module_without_hook_registry_counts_as_hooked(attribute):
    module = torch.nn.Identity()
    assert not torch_internals.has_forward_hooks(module)
    delattr(module, attribute)
    assert torch_internals.has_forward_hooks(module)


def find_private_uses(tree):
    """Yields the private names of torch that a module imports or reads."""
    torch_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                parts = [part for part in parts if part]
                if parts[0] == "torch":
                    torch_names.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(PRIVATE_NAME.match, parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE_NAME.match(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in torch_names or (
                node.attr in PRIVATE_ATTRIBUTES and owner != "self"
            ):
                yield ast.unparse(node)


def test_only_one_module_uses_private_interfaces():
    uses = {}
    for path in Path(ts.__file__).parent.rglob("*.py"):
        if names := list(find_private_uses(ast.parse(path.read_text()))):
            uses[path.name] = names
    assert uses.keys() == {"torch_internals.py"}, uses
