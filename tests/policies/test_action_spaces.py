"""Actions lie in their space and cover it, and are equal in training, after export and after loading."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.policies.environments import RecordingEnv
from torchswarm.policies.action_spaces import build_box_actions

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT64_MAX = float(np.finfo(np.float64).max)
INT64 = np.iinfo(np.int64)
OUTPUTS = [-1e30, -50, -1.2, -0.4, -0.01, 0.01, 0.4, 1.2, 50, 1e30]

SPACES = {
    "float32": spaces.Box(0.8, 1, (1,)),
    "float64": spaces.Box(0.7, 0.8, (1,), np.float64),
    "matrix": spaces.Box(np.float32([[0.8, -np.inf], [0, -3]]), np.float32([[1, np.inf], [np.inf, 3]])),
    "scalar": spaces.Box(-2, 2, ()),
    "finfo": spaces.Box(-FLOAT64_MAX, FLOAT64_MAX, (1,), np.float64),
    "int64": spaces.Box(-2, 2, (1,), np.int64),
    "iinfo": spaces.Box(INT64.min, INT64.max, (1,), np.int64),
    "uint8": spaces.Box(0, 255, (2,), np.uint8),
    "bool": spaces.Box(0, 1, (2,), np.bool_),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_discrete_matrix": spaces.MultiDiscrete([[2, 3], [1, 2]], np.int32, start=[[5, -1], [0, 0]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
}


def record_actions(space, dtype=torch.float64):
    """Returns a task, linear policies that have only biases, and the first action of each policy."""
    actions = []
    task = ts.PolicyTask(lambda: RecordingEnv(space, actions), (), steps=1, episodes=1)
    output_count = task.dim // 2
    indices = np.random.default_rng(0).integers(len(OUTPUTS), size=(80, output_count))
    biases = torch.tensor(OUTPUTS, dtype=dtype)[indices]
    weights = torch.cat([torch.zeros_like(biases), biases], 1)
    task(weights)
    return task, weights, actions


@pytest.mark.parametrize(("backend", "dtype"), [("llvm", torch.float32), ("eager", torch.float64)])
@pytest.mark.parametrize("name", SPACES)
def test_actions_are_in_the_space_and_equal_when_exported(name, backend, dtype, tmp_path):
    space = SPACES[name]
    with ts.use_backend(backend):
        task, weights, actions = record_actions(space, dtype)
    assert all(space.contains(np.asarray(action)) for action in actions)
    task.save(weights[0], tmp_path / "policy.pt")
    policies = [ts.load_policy(tmp_path / "policy.pt"), *map(task.to_module, weights[1:30])]
    for policy, expected in zip(policies, actions, strict=False):
        action = policy(torch.zeros(1)).detach().numpy()
        assert space.contains(action)
        np.testing.assert_allclose(action.astype(float), np.asarray(expected, float), rtol=2e-6, atol=1e-6)
    assert policies[0](torch.zeros(5, 1)).shape == (5, *space.shape)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-2, 2, (1,), np.int64), [range(-2, 3)]),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), [(1, 2), (-1, 0, 1)]),
        (spaces.MultiBinary(2), [(0, 1), (0, 1)]),
    ],
)
def test_every_discrete_action_is_reachable(space, expected):
    _, _, actions = record_actions(space)
    assert {tuple(action.tolist()) for action in actions} == set(itertools.product(*expected))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-FLOAT32_MAX, FLOAT32_MAX, (1,)), 50),
        (spaces.Box(0, FLOAT32_MAX, (1,)), 50),
        (spaces.Box(-65504, 65504, (1,), np.float16), 50),
        (spaces.Box(0, 2**31 - 1, (1,), np.int32), 50),
        (spaces.Box(0, 255, (1,), np.uint8), 255),
        (spaces.Box(-1e9, 1e9, (1,)), 1e9),
        (spaces.Box(1e25, 2e25, (1,), np.float64), 2e25),
    ],
)
def test_outputs_are_scaled_unless_bounds_represent_infinity(space, expected):
    task = ts.PolicyTask(lambda: RecordingEnv(space), (), steps=1)
    assert task.to_module([0.0, 50.0])(torch.zeros(1)).item() == pytest.approx(expected)


@given(
    low=st.floats(-1e30, 1e30),
    relative_width=st.floats(0.05, 100),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
)
def test_box_actions_never_round_out_of_their_bounds(low, relative_width, dtype):
    high = low + relative_width * max(abs(low), 1e-30)
    outputs = torch.tensor([[-math.inf], *([value] for value in OUTPUTS), [math.inf]], dtype=dtype)
    actions = build_box_actions([(low, high)], (1,)).decode_outputs(outputs).double()
    assert low <= actions.min() < actions.max() <= high


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_simulator_actions_stay_in_bounds_in_float32(backend):
    def step(state, action):
        is_inside = (action[0].double() >= 0.7) & (action[0].double() <= 0.8)
        return state, is_inside * action[1]

    bounds = [(0.7, 0.8), (-FLOAT64_MAX, FLOAT64_MAX)]
    task = ts.PolicyTask(ts.Simulator("echo", step=step, start=[(0, 0)], actions=bounds, steps=1), ())
    with ts.use_backend(backend):
        assert task(torch.tensor([[0.0, 0, -50, 3], [0, 0, 50, -4]])).tolist() == [3, -4]


def test_simulator_takes_several_discrete_actions_and_replays_them():
    class DigitsEnv(gymnasium.Env):
        action_space = spaces.MultiDiscrete([2, 3], start=[1, 1])
        observation_space = spaces.Box(-1, 1, (1,), np.float64)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(1), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return np.zeros(1), float(10 * action[0] + action[1] - 11), False, False, {}

    gymnasium.register("Digits-v0", DigitsEnv)
    simulator = ts.Simulator(
        "digits",
        step=lambda state, action: (state, 10 * action[0] + action[1]),
        start=[(0, 0)],
        actions=[2, 3],
        steps=1,
        gymnasium_id="Digits-v0",
    )
    task = ts.PolicyTask(simulator, ())
    weights = torch.tensor([0.0] * 5 + [0, 1, 0, 0, 1])
    assert task(weights) == task.replay(weights) == 12


def test_version_3_policy_file_keeps_its_actions(tmp_path):
    task = ts.PolicyTask(lambda: RecordingEnv(spaces.Box(-FLOAT32_MAX, FLOAT32_MAX, (1,))), (), steps=1)
    task.save([0.0, 1.0], tmp_path / "policy.pt")
    content = torch.load(tmp_path / "policy.pt", weights_only=True)
    for key in ("action_shape", "action_dtype", "unbounded_actions"):
        del content[key]
    torch.save(content | {"version": 3}, tmp_path / "policy.pt")
    action = ts.load_policy(tmp_path / "policy.pt")(torch.zeros(1))
    assert action.item() == pytest.approx(FLOAT32_MAX * math.tanh(1))


def test_unsupported_action_space_raises():
    with pytest.raises(ValueError, match=r"action space Tuple.*expected Discrete, MultiDiscrete"):
        ts.PolicyTask(lambda: RecordingEnv(spaces.Tuple([spaces.Discrete(2)])), steps=1)
