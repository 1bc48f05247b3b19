"""Tests of `Swarm.save` and `Swarm.load`. tests/test_formats.py loads the files of earlier releases."""

import math
import os
import subprocess
import sys

import pytest
import torch

import torchswarm as ts
from tests.cost_functions import require_first_coordinate_above_two
from torchswarm.controllers.registry import TOPOLOGY_NAMES
from torchswarm.objectives.functions import rastrigin, sphere
from torchswarm.swarm.topologies import TOPOLOGIES

BOUNDS = [(-5, 5)] * 4
RESUME_SCRIPT = """
import sys, torchswarm as ts
for path in sys.argv[1:]:
    swarm = ts.Swarm.load(path)
    swarm.run(ts.functions.rastrigin)
    swarm.save(path)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "swarm.pt"


def ask_and_tell(swarm, iterations):
    for _ in range(iterations):
        swarm.tell(rastrigin(swarm.ask()))


def save_and_load(swarm, path, with_constraint_flags=True):
    """The first release wrote no flags that say whether the swarm has constraints."""
    swarm.save(path)
    if not with_constraint_flags:
        stored = torch.load(path)
        del stored["constrained"]
        del stored["unchecked"]
        torch.save(stored, path)
    return ts.Swarm.load(path)


def test_swarm_resumes_exactly_in_a_new_process(tmp_path):
    neighbor_lists = [[i // 2] for i in range(40)]
    cases = [{"topology": name} for name in TOPOLOGY_NAMES]
    cases.append({"topology": neighbor_lists, "inertia": lambda progress: 1 - progress, "integers": [1]})
    options_by_path = {tmp_path / f"swarm {i}.pt": options for i, options in enumerate(cases)}

    def create_swarm(options):
        return ts.Swarm(BOUNDS, iterations=50, runs=2, history=True, **options)

    for path, options in options_by_path.items():
        swarm = create_swarm(options)
        swarm.run(rastrigin, 20)
        swarm.save(path)
    subprocess.run([sys.executable, "-c", RESUME_SCRIPT, *options_by_path], check=True)

    for path, options in options_by_path.items():
        uninterrupted = create_swarm(options)
        uninterrupted.run(rastrigin)
        expected_state = uninterrupted.engine.create_snapshot()["state"]
        resumed_state = ts.Swarm.load(path).engine.create_snapshot()["state"]
        torch.testing.assert_close(resumed_state, expected_state, rtol=0, atol=0, equal_nan=True)


def test_user_controller_is_required_by_load_and_controls_each_run(path):
    class SwitchOddRuns(ts.Controller):
        def interval(self, settings):
            return 4

        def steer(self, state, settings, iteration):
            if iteration > 4:
                state.topology.copy_(state.run_number % 2)
            else:
                state.topology.zero_()

    controller = SwitchOddRuns([TOPOLOGIES["local"], TOPOLOGIES["global"]])
    ts.Swarm(BOUNDS, topology=controller, runs=2, iterations=8, record_leaders=True).save(path)
    with pytest.raises(ValueError, match=r"SwitchOddRuns.*topology"):
        ts.Swarm.load(path)
    history = ts.Swarm.load(path, topology=controller).run(rastrigin).history
    assert history.topology.tolist() == [[0] * 8, [0] * 5 + [1] * 3]
    assert len(history.leaders[0, -1].unique()) > 1
    assert len(history.leaders[1, -1].unique()) == 1


@pytest.mark.parametrize("other_topology", ["global", "von_neumann"])
def test_load_rejects_another_topology(other_topology, path):
    ts.Swarm([(0, 1)] * 2, topology="local").save(path)
    assert ts.Swarm.load(path, topology="local").nit == 0
    with pytest.raises(ValueError, match=f"began with the topology local, not {other_topology}"):
        ts.Swarm.load(path, topology=other_topology)


class CreatesDirectoryWhenUnpickled:
    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return os.mkdir, (self.directory,)


def truncate_file(path, stored):
    path.write_bytes(path.read_bytes()[:999])


def flip_position_bit(path, stored):
    content = bytearray(path.read_bytes())
    position_bytes = stored["engine"]["state"]["position"].numpy().tobytes()
    content[content.index(position_bytes)] ^= 1
    path.write_bytes(content)


def write_executable_pickle(path, stored):
    torch.save(CreatesDirectoryWhenUnpickled(str(path.parent / "executed")), path)


def write_future_version(path, stored):
    torch.save(stored | {"version": 99}, path)


def write_other_format(path, stored):
    torch.save(stored | {"format": "torchswarm.policy"}, path)


def write_invalid_index(path, stored):
    stored["engine"]["state"]["champion"] += 10**6
    torch.save(stored, path)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (truncate_file, "damaged"),
        (flip_position_bit, "damaged"),
        (write_executable_pickle, "damaged"),
        (write_future_version, "version 99"),
        (write_other_format, "not a torchswarm swarm"),
        (write_invalid_index, "champion is out of range"),
    ],
)
def test_invalid_file_is_rejected_and_left_unchanged(corrupt_file, message, path):
    swarm = ts.Swarm(BOUNDS)
    ask_and_tell(swarm, 2)
    swarm.save(path)
    corrupt_file(path, torch.load(path))
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        ts.Swarm.load(path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_failed_save_keeps_the_previous_file(path, monkeypatch):
    swarm = ts.Swarm(BOUNDS)
    swarm.save(path)
    ask_and_tell(swarm, 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        swarm.save(path)
    assert ts.Swarm.load(path).nit == 0
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("with_constraint_flags", [True, False])
@pytest.mark.parametrize("iterations", [1, 60])
def test_loaded_constrained_swarm_requires_constraints(with_constraint_flags, iterations, path):
    constraint = require_first_coordinate_above_two
    original = ts.Swarm(BOUNDS, topology="local")
    original.run(sphere, iterations, constraints=constraint)
    loaded = save_and_load(original, path, with_constraint_flags)
    with pytest.raises(ValueError, match="began with them"):
        loaded.run(sphere, 1)
    with pytest.raises(ValueError, match="began with them"):
        ask_and_tell(loaded, 1)
    expected = original.run(sphere, 5, constraints=constraint)
    assert loaded.run(sphere, 5, constraints=constraint).x.equal(expected.x)


@pytest.mark.parametrize("with_constraint_flags", [True, False])
@pytest.mark.parametrize("iterations", [1, 60])
def test_loaded_unconstrained_swarm_rejects_constraints(with_constraint_flags, iterations, path):
    original = ts.Swarm(BOUNDS, topology="local")
    original.run(sphere, iterations)
    loaded = save_and_load(original, path, with_constraint_flags)
    with pytest.raises(ValueError, match="began without them"):
        loaded.run(sphere, 1, constraints=require_first_coordinate_above_two)
    assert loaded.run(sphere, 5).x.equal(original.run(sphere, 5).x)


def test_file_without_flags_accepts_a_constraint_that_was_never_active(path):
    def compute_inactive_constraint(x):
        return x[:, 0] - 9

    swarm = ts.Swarm(BOUNDS)
    swarm.run(rastrigin, 9, constraints=compute_inactive_constraint)
    loaded = save_and_load(swarm, path, with_constraint_flags=False)
    result = loaded.run(rastrigin, 1, constraints=compute_inactive_constraint)
    assert result.success
    assert result.violation == 0
    assert result.nit == 10


def test_violation_is_nan_while_the_best_point_predates_the_told_constraints(path):
    swarm = ts.Swarm(BOUNDS, topology="local")
    ask_and_tell(swarm, 9)
    swarm = save_and_load(swarm, path, with_constraint_flags=False)
    swarm.ask()
    swarm.tell([1e9] * 40, [0] * 40)
    swarm = save_and_load(swarm, path)
    assert math.isnan(swarm.result.violation)
    assert not swarm.result.success

    swarm.ask()
    swarm.tell([-1] * 40, [0] * 40)
    assert swarm.result.violation == 0
    assert swarm.result.success
