"""The batchable recurrent layers match torch's implementations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchswarm as ts
from tests.policies.weights import draw_weights
from torchswarm.policies.networks.recurrence import BatchableRecurrence


def assert_matches_torch(layer, inputs):
    first_result = layer(inputs)
    hidden_state = first_result[1] if isinstance(layer, nn.RNNBase) else first_result
    expected = (first_result, layer(inputs, hidden_state))
    with BatchableRecurrence():
        actual = (layer(inputs), layer(inputs, hidden_state))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("layer_class", "options"),
    [
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.GRU, {}),
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2}),
    ],
)
@given(st.integers(1, 3), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([(1, 3), (4, 2, 3)]))
def test_layers_match_torch(layer_class, options, layer_count, bias, batch_first, bidirectional, shape):
    torch.manual_seed(layer_count)
    layer = layer_class(
        3, 5, layer_count, bias=bias, batch_first=batch_first, bidirectional=bidirectional, **options
    )
    assert_matches_torch(layer.double().eval(), torch.randn(shape, dtype=torch.float64))


@pytest.mark.parametrize("layer_class", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("bias", [False, True])
def test_cells_match_torch(layer_class, bias):
    torch.manual_seed(0)
    assert_matches_torch(layer_class(3, 5, bias=bias).double(), torch.randn(2, 3, dtype=torch.float64))


class LSTMPolicy(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = nn.LSTM(3, 4, **options)

    def forward(self, observation, hidden_state=None):
        outputs, hidden_state = self.layer(observation, hidden_state)
        return outputs[:, :1], hidden_state


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("episodes", [1, 2])
def test_only_bidirectional_layer_falls_back_to_a_loop(bidirectional, episodes, caplog):
    task = ts.PolicyTask(
        "Pendulum-v1", module=LSTMPolicy(bidirectional=bidirectional), steps=5, episodes=episodes
    )
    weights = draw_weights(task, 3)
    torch.testing.assert_close(task(weights), torch.stack([task(row) for row in weights]))
    assert ("one policy at a time" in caplog.text) == bidirectional
