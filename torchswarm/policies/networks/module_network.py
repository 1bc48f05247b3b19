"""A user's `nn.Module` as a policy network, feedforward or recurrent, batched over weight vectors.

The module maps `[1, inputs]` to `[1, outputs]`, and the search starts from its trainable parameters. It runs
eagerly in evaluation mode, under `vmap` where possible. Observations are normalized if one layer with a bias
reads them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchswarm.policies.action_spaces import ActionSpace
from torchswarm.policies.networks.base import HiddenState, Network
from torchswarm.policies.networks.recurrence import BatchableRecurrence
from torchswarm.space.normalization import InputLayer, fold_normalization
from torchswarm.torch_internals import has_forward_hooks
from torchswarm.trees import map_tree

log = logging.getLogger(__name__)

# Turns a function into one that is mapped over the first axis of its arguments, as `torch.vmap` does.
_Vectorizer = Callable[[Callable[..., Any]], Callable[..., Any]]


class ModuleNetwork(Network):
    """Wraps a module that maps observations [1, in] to outputs [1, out].

    A recurrent module returns (outputs, hidden state), and receives that hidden state as its second argument
    from the second step of an episode on.
    """

    def __init__(self, module: nn.Module, observation_scale: tuple[float, ...], actions: ActionSpace) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module={module!r:.80} must be an instance of nn.Module")
        self.observation_scale = observation_scale
        self.actions = actions
        self.module = copy.deepcopy(module).cpu().eval()
        self._parameter_shapes = {
            name: parameter.shape
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad
        }
        self._parameter_sizes = [shape.numel() for shape in self._parameter_shapes.values()]
        self.dim = sum(self._parameter_sizes)
        if not self.dim:
            raise ValueError("module has no parameters to train")
        self._converted_modules: dict[tuple[torch.device, torch.dtype], nn.Module] = {}
        self._has_recurrent_layers = any(
            isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in module.modules()
        )
        self.runs_user_code = any(map(_runs_user_code, module.modules()))
        self._supports_vmap = True  # until `vmap` fails on one of the module's operations
        self.is_recurrent = self._probe_module()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_converted_modules": {}}

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.observation_scale), self.actions.output_count

    @functools.cached_property
    def input_layers(self) -> tuple[InputLayer, ...]:
        """The first layer with a bias through which alone the module reads its observations, if any."""
        observation_count = len(self.observation_scale)
        offsets = itertools.accumulate(self._parameter_sizes, initial=0)
        offset_by_name = dict(zip(self._parameter_shapes, offsets, strict=False))
        for name, shape in self._parameter_shapes.items():
            bias_name = name.replace("weight", "bias")
            has_bias = bias_name != name and bias_name in offset_by_name
            if has_bias and shape[1:] == (observation_count,):
                layer = InputLayer(offset_by_name[name], shape[0], offset_by_name[bias_name])
                if self._can_fold_normalization(layer):
                    return (layer,)
        return ()

    def create_initial_weights(self) -> Tensor:
        parameters = dict(self.module.named_parameters())
        return torch.cat([parameters[name].detach().double().flatten() for name in self._parameter_shapes])

    def compute_fan_in(self) -> Tensor:
        """A bias has the fan-in of the matrix that precedes it."""
        parts = []
        fan_in = 1
        for shape in self._parameter_shapes.values():
            if len(shape) > 1:
                fan_in = shape[1:].numel()
            parts.append(torch.full((shape.numel(),), fan_in))
        return torch.cat(parts)

    @torch.no_grad()
    def compute_outputs(
        self, weights: Tensor, inputs: Tensor, hidden_state: HiddenState
    ) -> tuple[Tensor, HiddenState]:
        if self._supports_vmap:
            mode = BatchableRecurrence() if self._has_recurrent_layers else contextlib.nullcontext()
            try:
                with mode:
                    return self._call_batched(torch.vmap, weights, inputs, hidden_state)
            except RuntimeError as error:
                self._supports_vmap = False
                reason = str(error).splitlines()[0]
                log.warning("The module runs one policy at a time, because vmap failed: %s", reason)
        return self._call_batched(_vectorize_with_loop, weights, inputs, hidden_state)

    def build_module(self, weights: Tensor) -> nn.Module:
        module = copy.deepcopy(self.module).to(weights)
        with torch.no_grad():
            for name, values in self._split_parameters(weights).items():
                module.get_parameter(name).copy_(values)
        return module

    @torch.no_grad()
    def _probe_module(self) -> bool:
        """Runs two steps and checks the output shape. Returns whether the module has a hidden state."""
        input_count, output_count = self.sizes
        inputs = torch.zeros(input_count, dtype=torch.float64)
        try:
            _, *hidden_state = self._call_module(self.create_initial_weights(), inputs)
            outputs, *_ = self._call_module(self.create_initial_weights(), inputs, *hidden_state)
        except Exception as error:
            error.add_note(f"The module was called with observations of shape {[1, input_count]}.")
            raise
        if outputs.shape != (output_count,):
            raise ValueError(f"module must return outputs {[1, output_count]}, not {[1, *outputs.shape]}")
        return bool(hidden_state)

    @torch.no_grad()
    def _can_fold_normalization(self, layer: InputLayer) -> bool:
        """Tests at random values whether folding a normalization into `layer` equals normalizing inputs."""
        generator = torch.Generator().manual_seed(0)

        def draw_near_one(size: int) -> Tensor:
            return 0.5 + torch.rand(size, dtype=torch.float64, generator=generator)

        weights = (draw_near_one(self.dim) - 1) / self.compute_fan_in().float().sqrt()
        observation, mean, scale = (draw_near_one(len(self.observation_scale)) for _ in range(3))
        folded_weights = fold_normalization(weights, [layer], mean, scale)
        actual = self._call_module(folded_weights, observation)[0]
        expected = self._call_module(weights, (observation - mean) / scale)[0]
        return torch.allclose(actual, expected, rtol=1e-9, atol=1e-12)

    def _call_batched(
        self, vectorize: _Vectorizer, weights: Tensor, inputs: Tensor, hidden_state: HiddenState
    ) -> tuple[Tensor, HiddenState]:
        """Maps the module over the policies, and over each policy's episodes."""
        hidden_state = hidden_state or ()
        if inputs.shape[1] <= 1:  # skips the overhead of the inner map
            outputs, *next_state = vectorize(self._call_module)(weights, inputs[:, 0], *hidden_state)
            return outputs[:, None], next_state

        def call_for_episodes(policy_weights: Tensor, *arguments: Any) -> Any:
            # The weights are not mapped, so all of a policy's episodes share each matrix product.
            return vectorize(functools.partial(self._call_module, policy_weights))(*arguments)

        outputs, *next_state = vectorize(call_for_episodes)(weights, inputs, *hidden_state)
        return outputs, next_state

    def _call_module(self, weights: Tensor, inputs: Tensor, *hidden_state: Any) -> tuple[Any, ...]:
        """Returns the outputs [out] for `weights` [dim] and `inputs` [in], and then any hidden state."""
        key = (inputs.device, inputs.dtype)
        if key not in self._converted_modules:  # the module's buffers must match the inputs
            self._converted_modules[key] = copy.deepcopy(self.module).to(*key)
        result = torch.func.functional_call(
            self._converted_modules[key], self._split_parameters(weights), (inputs[None], *hidden_state)
        )
        outputs, *next_state = result if isinstance(result, tuple) else (result,)
        return outputs[0], *next_state

    def _split_parameters(self, weights: Tensor) -> dict[str, Tensor]:
        """Returns views of `weights` [dim], by parameter name."""
        pairs = zip(self._parameter_shapes.items(), weights.split(self._parameter_sizes), strict=True)
        return {name: values.view(shape) for (name, shape), values in pairs}


def _runs_user_code(layer: nn.Module) -> bool:
    is_built_in = type(layer).__module__.startswith("torch.nn.modules.") and "forward" not in vars(layer)
    return not is_built_in or has_forward_hooks(layer)


def _vectorize_with_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """The equivalent of `torch.vmap`, implemented as a Python loop."""

    def call_for_each_row(*arguments: Any) -> Any:
        rows = [function(*map_tree(itemgetter(index), arguments)) for index in range(len(arguments[0]))]
        return map_tree(lambda *parts: torch.stack(parts), *rows)

    return call_for_each_row
