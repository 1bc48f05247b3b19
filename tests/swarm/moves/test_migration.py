"""Checks the renaming of version 4 state keys. tests/test_formats.py loads the stored files themselves."""

import pytest

import torchswarm as ts
from torchswarm.compiler.ir import records
from torchswarm.swarm.moves.migration import RENAMED_KEYS, rename_version_4_keys

PREFIX = "moves.0.state."


def list_state_keys(class_name, noisy):
    swarm = ts.Swarm([(0, 1)] * 3, particles=4, move=ts.moves.BUILT_IN_MOVES[class_name](), noisy=noisy)
    return list(records.get_leaves(swarm.engine.state.moves[0].state))


@pytest.mark.parametrize("class_name", ts.moves.BUILT_IN_MOVES)
def test_renamed_keys_exist_in_current_state(class_name):
    assert set(RENAMED_KEYS[class_name].values()) <= set(list_state_keys(class_name, noisy=True))


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("class_name", ts.moves.BUILT_IN_MOVES)
def test_keys_of_subclass_are_renamed(class_name, noisy):
    keys = list_state_keys(class_name, noisy)
    old_keys = {new_key: old_key for old_key, new_key in RENAMED_KEYS[class_name].items()}
    old_state = {PREFIX + old_keys.get(key, key): index for index, key in enumerate(keys)}
    snapshot = rename_version_4_keys({"moves": ["UserSubclass"], "state": old_state})
    assert snapshot["state"] == {PREFIX + key: index for index, key in enumerate(keys)}


def test_keys_of_user_move_with_built_in_name_are_unchanged():
    snapshot = {"moves": ["Gradient"], "state": {PREFIX + "draws": 0, PREFIX + "path": 1}}
    assert rename_version_4_keys(snapshot) == snapshot
