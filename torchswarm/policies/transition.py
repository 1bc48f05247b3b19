"""One step of a batch of episodes, which the episode loop of every backend repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.random_mode import CounterRandomMode
from torchswarm.compiler.frontend.trace import build_for_any_batch_size
from torchswarm.compiler.frontend.unroll import unroll_function
from torchswarm.compiler.ir import records
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import Argument, ScalarProgram, TraceError
from torchswarm.policies.networks.base import HiddenState, Network
from torchswarm.policies.simulator import Simulator, TensorTuple

# The first random stream of `observe`. The lower streams are reserved for `step`.
_FIRST_OBSERVATION_STREAM = 2**16
# A wide network has a hidden layer with at least this many units. Empirical.
_MIN_WIDE_UNITS = 16
# It also has at least this many weights. Empirical.
_MIN_WIDE_WEIGHTS = 100

# One value per episode: a tensor [n], or what represents it in a trace, in LLVM code or in Triton code.
_BatchValue = Any


class InitialConditions(NamedTuple):
    """Everything that distinguishes one episode from another."""

    states: Tensor  # [episodes, state_size]
    noise_keys: Tensor  # [episodes, 2]


class EpisodeState(NamedTuple):
    """The values that an episode loop carries from one step to the next."""

    state: tuple[_BatchValue, ...]  # the simulator's scalar components
    noise_key: tuple[_BatchValue, _BatchValue]
    step_count: _BatchValue  # stops increasing when the episode ends
    step_limit: _BatchValue  # at which the episode is done
    total_reward: _BatchValue
    done: _BatchValue
    sums: tuple[_BatchValue, ...] = ()  # optional, in float64: Σ1, then Σx of each input, then each Σx²


class TracedProgram(NamedTuple):
    """A scalar program, and the values of its runtime arguments."""

    program: ScalarProgram
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class PolicyTransition:
    """The transition function of a simulator that is controlled by a network.

    With `keeps_sums`, each step also accumulates `EpisodeState.sums`, for observation normalization.
    """

    simulator: Simulator
    network: Network
    keeps_sums: bool = False

    @property
    def sum_count(self) -> int:
        """The length of `EpisodeState.sums`."""
        return 1 + 2 * self.network.sizes[0] if self.keeps_sums else 0

    @property
    def is_wide(self) -> bool:
        """Whether the network is large enough for a CPU kernel to vectorize across the units of a layer."""
        max_hidden_size = max(self.network.sizes[1:-1], default=0)
        return max_hidden_size >= _MIN_WIDE_UNITS and self.network.dim >= _MIN_WIDE_WEIGHTS

    def get_inner_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which a kernel for `dtype` may evaluate the layers after the first.

        It is float32 for a network with hidden layers in a search, which is what `keeps_sums` indicates. The
        first layer's weighted sums stay in `dtype`: observation normalization is folded into them, so they
        can cancel.
        """
        if self.keeps_sums and len(self.network.sizes) > 2:
            return torch.float32
        return dtype

    def start_episodes(self, conditions: InitialConditions, step_limit: int) -> EpisodeState:
        """Returns the episodes before their first step."""
        state = conditions.states.clone().unbind(-1)
        key_low, key_high = conditions.noise_keys.clone().unbind(-1)
        zeros = torch.zeros_like(key_low)
        return EpisodeState(
            state=state,
            noise_key=(key_low, key_high),
            step_count=zeros,
            step_limit=zeros + step_limit,
            total_reward=torch.zeros_like(state[0]),
            done=zeros.bool(),
            sums=(zeros.double(),) * self.sum_count,
        )

    def compute_inputs(self, episode: EpisodeState) -> TensorTuple:
        """Returns the network's inputs, which are the scaled observation."""
        with CounterRandomMode(
            episode.noise_key, episode.total_reward, _FIRST_OBSERVATION_STREAM, episode.step_count
        ):
            return self.network.scale_observation(self.simulator.compute_observation(episode.state))

    def apply_outputs(
        self, episode: EpisodeState, inputs: Tensor, outputs: Tensor, tanh_dtype: torch.dtype | None = None
    ) -> EpisodeState:
        """Steps the simulator with the action that the network's `outputs` encode.

        An episode that is done keeps its state, reward and sums. Only the sums depend on `inputs`.
        `tanh_dtype` is that of `ActionSpace.decode_components`.
        """
        done = episode.done
        total_reward = episode.total_reward
        with CounterRandomMode(episode.noise_key, total_reward, 0, episode.step_count):
            action = self.network.actions.decode_components(outputs.unbind(-1), tanh_dtype)
            result = self.simulator.compute_step(episode.state, action)
        step_count = episode.step_count + ~done
        sums: tuple[Tensor, ...] = ()
        if episode.sums:
            components = [torch.where(done, 0.0, value).double() for value in inputs.unbind(-1)]
            terms = (*components, *(value * value for value in components))
            sums = (step_count.double(), *map(torch.add, episode.sums[1:], terms))
        state_pairs = zip(episode.state, result.state, strict=True)
        return EpisodeState(
            state=tuple(torch.where(done, old, new).to(old.dtype) for old, new in state_pairs),
            noise_key=episode.noise_key,
            step_count=step_count,
            step_limit=episode.step_limit,
            total_reward=torch.where(done, total_reward, total_reward + result.reward).to(total_reward.dtype),
            done=done | result.terminated | (step_count >= episode.step_limit),
            sums=sums,
        )

    def step_episodes(self, episode: EpisodeState, weights: Tensor) -> EpisodeState:
        """Runs one whole step, for a network without a hidden state."""
        inputs, outputs, _ = self._evaluate_network(episode, weights, None)
        return self.apply_outputs(episode, inputs, outputs)

    def iterate_steps(
        self, episode: EpisodeState, weights: Tensor, step_limit: int
    ) -> Iterator[tuple[EpisodeState, Tensor]]:
        """The eager episode loop. Yields the episodes after each step, and the network's outputs."""
        hidden_state = None
        for _ in range(step_limit):
            inputs, outputs, hidden_state = self._evaluate_network(episode, weights, hidden_state)
            episode = self.apply_outputs(episode, inputs, outputs)
            yield episode, outputs
            if episode.done.is_cpu and episode.done.all():  # on a GPU, this test would synchronize
                return

    def run_eagerly(self, conditions: InitialConditions, weights: Tensor, step_limit: int) -> EpisodeState:
        """Returns the episodes after the last step of `iterate_steps`."""
        final = self.start_episodes(conditions, step_limit)
        for episode, _ in self.iterate_steps(final, weights, step_limit):
            final = episode
        return final

    def trace_function(
        self, function: Callable[..., object], dtype: torch.dtype, **vector_lengths: int
    ) -> TracedProgram:
        """Traces `function(episode, **vectors)`, where each vector has the shape [n, its length]."""

        def trace_for_batch(batch_size: int) -> TracedProgram:
            real = Array((batch_size,), dtype)
            word = Array((batch_size,), torch.int32)
            episode = EpisodeState(
                state=(real,) * self.simulator.state_size,
                noise_key=(word, word),
                step_count=word,
                step_limit=word,
                total_reward=real,
                done=Array((batch_size,), torch.bool),
                sums=(Array((batch_size,), torch.float64),) * self.sum_count,
            )
            vectors = {name: Array((batch_size, length), dtype) for name, length in vector_lengths.items()}
            return TracedProgram(*unroll_function(function, {"episode": episode, **vectors}, batch_size))

        return build_for_any_batch_size(trace_for_batch)

    def uses_noise(self) -> bool:
        """Traces the simulator, and returns whether the trace reads the noise key."""

        def observe_and_step(episode: EpisodeState, outputs: Tensor) -> object:
            after = self.apply_outputs(episode, outputs, outputs)  # the result omits the sums of the inputs
            return self.compute_inputs(episode), after.state, after.total_reward, after.done

        program = self.trace_function(observe_and_step, torch.float64, outputs=self.network.sizes[-1]).program
        key_nodes = records.get_leaves(dict(program.inputs)["episode"].noise_key)
        return any(node is not None for node in key_nodes.values())

    def can_terminate(self) -> bool:
        """False only if a trace shows that the step's `terminated` is the constant False."""
        results = []

        def step_simulator(episode: EpisodeState, outputs: Tensor) -> Tensor:
            with CounterRandomMode(episode.noise_key, episode.total_reward, 0, episode.step_count):
                action = self.network.actions.decode_components(outputs.unbind(-1))
                results.append(self.simulator.compute_step(episode.state, action))
            return episode.total_reward

        try:
            self.trace_function(step_simulator, torch.float64, outputs=self.network.sizes[-1])
        except TraceError:
            return True
        return results[0].terminated is not False

    def _evaluate_network(
        self, episode: EpisodeState, weights: Tensor, hidden_state: HiddenState
    ) -> tuple[Tensor, Tensor, HiddenState]:
        """Returns the network's inputs [n, in], its outputs [n, out] and its next hidden state.

        The n episodes are divided into equal consecutive groups, one per row of `weights` [policies, dim].
        """
        inputs = torch.stack(self.compute_inputs(episode), -1).to(weights.dtype)
        grouped_inputs = inputs.view(len(weights), -1, inputs.shape[-1])
        outputs, hidden_state = self.network.compute_outputs(weights, grouped_inputs, hidden_state)
        return inputs, outputs.flatten(0, 1), hidden_state
