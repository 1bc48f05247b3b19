"""A fused function uses the current values of the Python state that it reads."""

import dataclasses
import os
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchswarm as ts
from torchswarm.compiler.backends.llvm import jit
from torchswarm.compiler.frontend.guard import Guard

BOUNDS = [(-5, 5)] * 3
GLOBAL_CENTER = 0.0


class PropertyHolder:
    value = 0.0

    @property
    def center(self):
        return self.value


def build_accessors():
    """Returns, for each way to store a center, a function that subtracts the center and a setter."""
    number = 0.0
    items = [0.0]
    entries = {"center": 0.0}
    array = np.zeros(1)
    tensor = torch.zeros(3)
    holder = PropertyHolder()
    module = types.ModuleType("settings")
    layer = torch.nn.Linear(1, 1)
    slotted = dataclasses.make_dataclass("Slotted", ["center"], slots=True)(0.0)
    namespace = types.SimpleNamespace(center=0.0)
    mapping = type("DictSubclass", (dict,), {})()

    def set_number(center):
        nonlocal number
        number = center

    def make_setter(owner, name):
        return lambda center: setattr(owner, name, center)

    return {
        "closure": (lambda x: x - number, set_number),
        "global": (lambda x: x - GLOBAL_CENTER, lambda center: globals().update(GLOBAL_CENTER=center)),
        "list": (lambda x: x - items[0], lambda center: items.insert(0, center)),
        "dict": (lambda x: x - entries["center"], lambda center: entries.update(center=center)),
        "array": (lambda x: x - array[0], array.fill),
        "tensor": (lambda x: x - tensor, lambda center: tensor.numpy().fill(center)),
        "property": (lambda x: x - holder.center, make_setter(holder, "value")),
        "class": (lambda x: x - PropertyHolder().center, make_setter(PropertyHolder, "value")),
        "module": (lambda x: x - module.center, make_setter(module, "center")),
        "slots": (lambda x: x - slotted.center, make_setter(slotted, "center")),
        "namespace": (lambda x: x - namespace.center, make_setter(namespace, "center")),
        "dict subclass": (lambda x: x - mapping.center, make_setter(mapping, "center")),
        "parameter": (lambda x: x - layer.bias, lambda center: layer.bias.data.fill_(center)),
        "environment": (
            lambda x: x - float(os.environ["TORCHSWARM_TEST"]),
            lambda center: os.environ.update(TORCHSWARM_TEST=str(center)),
        ),
    }


@pytest.mark.parametrize("storage", build_accessors())
def test_number_is_read_at_each_call_and_needs_no_new_kernel(storage, caplog):
    subtract_center, set_center = build_accessors()[storage]
    formula = ts.Formula(lambda x: subtract_center(x) ** 2)
    kernel_counts = set()
    for center in (1.0, 2.0, 3.0):
        set_center(center)
        assert formula(torch.zeros(3)) == 3 * center**2
        assert ts.minimize(formula, BOUNDS, iterations=200).x.tolist() == pytest.approx([center] * 3)
        kernel_counts.add(len(jit._function_addresses))
    assert len(kernel_counts) == 1
    assert not caplog.text


@pytest.mark.parametrize("storage", build_accessors())
def test_direct_call_reads_number_without_verification(storage):
    subtract_center, set_center = build_accessors()[storage]
    formula = ts.Formula(lambda x: subtract_center(x) ** 2)
    formula.traces.is_trusted = True
    for center in (1.0, 2.0):
        set_center(center)
        assert formula(torch.zeros(3)) == 3 * center**2


def test_file_is_read_at_each_call(tmp_path):
    path = str(tmp_path / "center.npy")
    fused = ts.fuse(lambda x: (x + torch.from_numpy(np.load(path))).sum(-1))
    for center in (1.0, 2.0):
        np.save(path, np.full(3, center))
        assert fused(torch.zeros(3, dtype=torch.float64)) == 3 * center


def test_new_class_attribute_overrides_inherited_attribute():
    class Base:
        factor = 1.0

    class Derived(Base):
        pass

    fused = ts.fuse(lambda x: Derived.factor * x.sum(-1))
    assert fused(torch.ones(3)) == 3
    Derived.factor = 2.0
    assert fused(torch.ones(3)) == 6


def test_callback_can_change_objective():
    center = [1.0]
    fused = ts.fuse(lambda x: (x - center[0]).abs().sum(1))
    swarm = ts.Swarm(BOUNDS, topology="global")
    swarm.run(fused, 2, callback=lambda result: center.insert(0, 1e6))
    assert swarm.engine.state.cost.min() > 1e6


def test_guard_of_annotated_class_is_complete():
    """Otherwise a user's move would be traced again at every launch."""

    class Gains(NamedTuple):
        rate: float = 0.3

    class Annotated:
        gains: Gains = Gains()

    guard = Guard(Annotated())
    assert guard.is_complete
    assert guard.is_valid()
    Annotated.gains = Gains(0.5)
    assert not guard.is_valid()
