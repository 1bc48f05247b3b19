"""Activations, user-defined modules, and the ways to specify a Gymnasium environment."""

import math

import gymnasium
import pytest
import torch
from torch import nn

import torchswarm as ts
from tests.policies.environments import RecallEnv, SlideEnv
from tests.policies.weights import draw_weights
from torchswarm.policies.environments.conversion import to_gymnasium_action
from torchswarm.policies.networks.layers import ACTIVATIONS


class RecurrentCellPolicy(nn.Module):
    def __init__(self, cell_class=nn.GRUCell, input_count=4, output_count=2):
        super().__init__()
        self.cell = cell_class(input_count, 3)
        self.head = nn.Linear(3, output_count)

    def forward(self, observation, hidden_state=None):
        hidden_state = self.cell(observation, hidden_state)
        features = hidden_state[0] if isinstance(hidden_state, tuple) else hidden_state
        return self.head(features), hidden_state


class RecurrentLayerPolicy(RecurrentCellPolicy):
    def forward(self, observation, hidden_state=None):
        features, hidden_state = self.cell(observation, hidden_state)
        return self.head(features), hidden_state


def compute_reference_return(task, environment, weights):
    """Runs the task's first episode in a plain loop, with the exported policy."""
    policy = task.to_module(weights)
    seed = int(task.rollout.compute_reset_seeds(torch.zeros(1, dtype=torch.int32)))
    observation, _ = environment.reset(seed=seed)
    total_reward = 0.0
    for _ in range(task.rollout.steps):
        action = to_gymnasium_action(policy(observation).detach().numpy(), environment.action_space)
        observation, reward, terminated, _, _ = environment.step(action)
        total_reward += reward
        if terminated:
            break
    return total_reward


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_fused_and_matches_torch(name, tmp_path, caplog):
    activation_class = type(ACTIVATIONS[name])
    task = ts.PolicyTask("Pendulum-v1", 4, activation=activation_class, steps=8, episodes=2)
    module = nn.Sequential(nn.Linear(3, 4), activation_class(), nn.Linear(4, 1))
    module_task = ts.PolicyTask("Pendulum-v1", module=module, steps=8, episodes=2)
    weights = draw_weights(task, 6)
    torch.testing.assert_close(task(weights), module_task(weights))
    assert not caplog.text

    task.save(weights[0], tmp_path / "policy.pt")
    loaded = ts.load_policy(tmp_path / "policy.pt")
    observation = torch.ones(3)
    torch.testing.assert_close(loaded(observation), module_task.to_module(weights[0])(observation))


def test_activation_must_have_a_known_name():
    assert ts.PolicyTask("CartPole-v1", activation=torch.relu).rollout.network.activation == "relu"
    with pytest.raises(ValueError, match="pass module="):
        ts.PolicyTask("CartPole-v1", activation=nn.LeakyReLU(0.3))


@pytest.mark.parametrize(
    "module",
    [RecurrentCellPolicy(), RecurrentCellPolicy(nn.LSTMCell), RecurrentLayerPolicy(nn.LSTM)],
    ids=["GRUCell", "LSTMCell", "LSTM"],
)
def test_recurrent_module_matches_a_plain_loop(module, tmp_path):
    task = ts.PolicyTask(RecallEnv, module=module, steps=9, episodes=1)
    weights = 2 * draw_weights(task, 20)
    expected = [compute_reference_return(task, RecallEnv(), row) for row in weights]
    assert task(weights).tolist() == expected
    assert set(expected) == {0, 1}

    task.save(weights[0], tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="as module="):
        ts.load_policy(tmp_path / "policy.pt")
    loaded = ts.load_policy(tmp_path / "policy.pt", module)
    assert nn.utils.parameters_to_vector(loaded.parameters()).equal(weights[0])


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_exported_policy_keeps_the_start_of_a_discrete_space(backend, tmp_path):
    task = ts.PolicyTask(RecallEnv, 3, steps=9, episodes=1)
    weights = draw_weights(task, 20)
    with ts.use_backend(backend):
        expected = [compute_reference_return(task, RecallEnv(), row) for row in weights]
        assert task(weights).tolist() == expected
    task.save(weights[0], tmp_path / "policy.pt")
    observations = 9 * draw_weights(task, 50)[:, :4]
    assert set(ts.load_policy(tmp_path / "policy.pt")(observations).tolist()) == {1, 2}


def test_steps_above_the_time_limit_of_a_factory_raise():
    with pytest.raises(ValueError, match="after 5 steps"):
        ts.PolicyTask(lambda: gymnasium.wrappers.TimeLimit(SlideEnv(), 5), steps=20)


def test_recurrent_module_in_a_simulator_matches_its_replay():
    task = ts.PolicyTask("Pendulum-v1", module=RecurrentCellPolicy(input_count=3, output_count=1), steps=10)
    weights = draw_weights(task, 6)[0]
    assert task.score(weights, 3).item() == pytest.approx(task.replay(weights, 3), rel=1e-4)


def test_recurrent_policy_solves_a_memory_task():
    task = ts.PolicyTask(RecallEnv, module=RecurrentCellPolicy(), steps=3, episodes=6)
    result = ts.minimize(task, [(-3, 3)] * task.dim, iterations=4)
    assert task.score(result.x) == 1


def test_module_with_wrong_output_shape_raises():
    with pytest.raises(ValueError, match=r"outputs \[1, 2\], not \[1, 3\]"):
        ts.PolicyTask("CartPole-v1", module=nn.Linear(4, 3))


def test_env_kwargs_are_passed_to_the_environment():
    low_gravity_task = ts.PolicyTask("Pendulum-v1", (), env_kwargs={"g": 1.0}, steps=20)
    default_task = ts.PolicyTask("Pendulum-v1", (), env_kwargs={"g": 10.0}, steps=20)
    weights = draw_weights(default_task, 6)
    assert not low_gravity_task(weights).equal(default_task(weights))

    task = ts.PolicyTask(SlideEnv, (), env_kwargs={"offset": 0.0}, steps=7, episodes=1)
    weights = 0.01 * draw_weights(task, 40)
    expected = [compute_reference_return(task, SlideEnv(0.0), row) for row in weights]
    assert task(weights).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-7), (torch.float64, 1e-15)])
def test_fused_tanh_is_accurate_for_every_argument(dtype, tolerance):
    """The network is one hidden unit with only a bias, and the reward is that unit's value."""
    simulator = ts.Simulator(
        "echo",
        step=lambda state, action: (state, action[0], False),
        start=[(0, 0)],
        actions=[(-math.inf, math.inf)],
        steps=1,
    )
    magnitudes = torch.cat(
        [torch.linspace(0, 12, 50_000), torch.logspace(-30, 30, 500), torch.tensor([math.inf])]
    )
    biases = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])]).to(dtype)
    zeros = torch.zeros_like(biases)
    weights = torch.stack([zeros, biases, torch.ones_like(biases), zeros], 1)
    actual = ts.PolicyTask(simulator, hidden=1)(weights)
    torch.testing.assert_close(
        actual.double(), biases.double().tanh(), rtol=0, atol=tolerance, equal_nan=True
    )
    assert actual[0] == 0
    assert actual.nan_to_num().abs().max() == 1
