"""torch's recurrent layers in basic operations, because `vmap` cannot batch the originals over weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# Maps (W_ih x + b_ih, W_hh h + b_hh, state) to the next state. The state is (h,), or (h, c) in an LSTM.
_StateUpdate = Callable[[Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, ...]]


def _update_elman(
    activation: Callable[[Tensor], Tensor], input_term: Tensor, hidden_term: Tensor, state: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    return (activation(input_term + hidden_term),)


def _update_gru(input_term: Tensor, hidden_term: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    reset_gate, update_gate, _ = (input_term + hidden_term).sigmoid().chunk(3, -1)
    candidate = (input_term.chunk(3, -1)[2] + reset_gate * hidden_term.chunk(3, -1)[2]).tanh()
    return (candidate + update_gate * (state[0] - candidate),)


def _update_lstm(input_term: Tensor, hidden_term: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    input_gate, forget_gate, candidate, output_gate = (input_term + hidden_term).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _compute_next_state(
    update: _StateUpdate, inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`weights` is (W_ih, W_hh) or (W_ih, W_hh, b_ih, b_hh)."""
    input_term = linear(inputs, *weights[0::2])
    hidden_term = linear(state[0], *weights[1::2])
    return update(input_term, hidden_term, state)


def _apply_cell(
    update: _StateUpdate, inputs: Tensor, state: Tensor | Sequence[Tensor], *weights: Tensor
) -> Tensor | tuple[Tensor, ...]:
    """Replaces `torch.lstm_cell` and the other cell functions, and takes their arguments."""
    if isinstance(state, Tensor):
        return _compute_next_state(update, inputs, [state], weights)[0]
    return _compute_next_state(update, inputs, state, weights)


def _apply_layer_stack(
    update: _StateUpdate,
    inputs: Tensor,
    initial_state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Replaces `torch.lstm` and the other sequence functions, and takes their arguments."""
    if isinstance(initial_state, Tensor):
        initial_state = [initial_state]
    time_axis = int(batch_first)
    tensors_per_layer = len(weights) // layer_count
    tensors_per_cell = 4 if has_biases else 2
    has_projection = tensors_per_layer > tensors_per_cell  # an LSTM with `proj_size`
    sequence = list(inputs.unbind(time_axis))
    final_states = []
    for layer in range(layer_count):
        state = tuple(part[layer] for part in initial_state)
        layer_weights = weights[layer * tensors_per_layer : (layer + 1) * tensors_per_layer]
        for time, step_inputs in enumerate(sequence):
            state = _compute_next_state(update, step_inputs, state, layer_weights[:tensors_per_cell])
            if has_projection:
                state = (linear(state[0], layer_weights[tensors_per_cell]), state[1])
            sequence[time] = state[0]
        final_states.append(state)
    stacked_state = [torch.stack(parts) for parts in zip(*final_states, strict=True)]
    return torch.stack(sequence, time_axis), *stacked_state


def _is_supported_sequence_call(arguments: Sequence[Any]) -> bool:
    """`arguments` are those of `torch.lstm` or another sequence function."""
    is_packed = not isinstance(
        arguments[3], bool
    )  # only the overload for plain tensors has `has_biases` here
    is_training, is_bidirectional = arguments[6:8]
    return not (is_packed or is_training or is_bidirectional)


_STATE_UPDATES: dict[str, _StateUpdate] = {
    "rnn_tanh": partial(_update_elman, torch.tanh),
    "rnn_relu": partial(_update_elman, torch.relu),
    "gru": _update_gru,
    "lstm": _update_lstm,
}
_CELL_FUNCTIONS = {getattr(torch, f"{name}_cell"): update for name, update in _STATE_UPDATES.items()}
_SEQUENCE_FUNCTIONS = {getattr(torch, name): update for name, update in _STATE_UPDATES.items()}


class BatchableRecurrence(TorchFunctionMode):
    """Replaces recurrent layers, except for packed sequences, training mode and bidirectional layers."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func in _CELL_FUNCTIONS:
            return _apply_cell(_CELL_FUNCTIONS[func], *args)
        if func in _SEQUENCE_FUNCTIONS and _is_supported_sequence_call(args):
            return _apply_layer_stack(_SEQUENCE_FUNCTIONS[func], *args)
        return func(*args)
