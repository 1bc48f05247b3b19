"""Proximal policy optimization (Schulman et al., 2017) for discrete actions, independent of swarms.

Equation numbers refer to that paper.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.controllers.network import initialize_weights, to_layers
from torchswarm.policies.networks.layers import apply_layers
from torchswarm.threads import use_threads
from torchswarm.validation import validate_integer, validate_real

# These three are the usual values in implementations of PPO.
_ACTOR_OUTPUT_GAIN = 0.01  # of the orthogonal initialization; makes the first policy almost uniform
_CRITIC_OUTPUT_GAIN = 1.0
_ADAM_EPSILON = 1e-5

_ADVANTAGE_EPSILON = 1e-8  # prevents division by zero
_MIN_RETURN_VARIANCE = 1e-12  # prevents division by zero

_DIAGNOSTIC_NAMES = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")  # of `_compute_loss`


@dataclass
class PPOSettings:
    """PPO's hyperparameters. The field names are Hydra keys, and the defaults were chosen empirically."""

    updates: int = 30
    epochs: int = 3  # passes over the samples of one update
    minibatches: int = 8  # per epoch
    hidden: int = 32  # units in each of the two hidden layers, of the actor and of the critic
    learning_rate: float = 3e-3  # falls linearly to 0 over the updates
    discount: float = 1.0  # γ in equation 12
    gae_lambda: float = 0.95  # λ in equation 11
    clip: float = 0.2  # ε in equation 7; also limits the change of the critic's values
    entropy: float = 0.01  # c2 in equation 9
    value_weight: float = 0.5  # c1 in equation 9
    max_gradient_norm: float = 0.5  # of each network

    def __post_init__(self) -> None:
        for name in ("updates", "epochs", "minibatches", "hidden"):
            validate_integer(name, getattr(self, name))
        for name in ("learning_rate", "clip", "entropy", "value_weight", "max_gradient_norm"):
            validate_real(name, getattr(self, name), 0)
        for name in ("discount", "gae_lambda"):
            validate_real(name, getattr(self, name), 0, 1)


class Trajectories(NamedTuple):
    """B episodes of up to T steps. Each ends by termination, so no value is bootstrapped at its end."""

    observations: Tensor  # [T, B, observation_size]
    critic_context: Tensor  # [T, B, context_size]: further inputs of the critic alone
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B]
    active_mask: Tensor | None = None  # [T, B]: False after an episode's end, where its rewards must be 0
    # [T, B]: False where the action was not an independent sample from the actor. Such an action correlates
    # with the critic's error, which would bias the policy gradient, so the loss omits the step.
    sampled_mask: Tensor | None = None


class SampleBatch(NamedTuple):
    """The steps that enter the loss, with the networks' outputs from before the update."""

    inputs: Tensor  # [n, observation_size + context_size]
    actions: Tensor  # [n], as are the other fields
    old_log_probabilities: Tensor  # of `actions`
    old_values: Tensor
    advantages: Tensor


class _NetworkOutputs(NamedTuple):
    log_policy: Tensor  # [..., action_count]
    log_probabilities: Tensor  # [...]: of the actions that were taken
    values: Tensor  # [...]


def compute_advantages(rewards: Tensor, values: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """Returns the generalized advantage estimates (equations 11 and 12). Time is the first axis."""
    next_values = torch.cat([values[1:], torch.zeros_like(values[:1])])
    advantages = rewards + discount * next_values - values
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += discount * gae_lambda * advantages[step + 1]
    return advantages


class PPO:
    """An actor and a critic, each a list of weights as in `controllers.network`, and their optimizer."""

    def __init__(
        self,
        settings: PPOSettings,
        observation_size: int,
        context_size: int,
        action_count: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.update_count = 0
        self._observation_size = observation_size
        self._generator = torch.Generator().manual_seed(seed)
        self.actor = self._create_network(observation_size, action_count, _ACTOR_OUTPUT_GAIN, device)
        self.critic = self._create_network(observation_size + context_size, 1, _CRITIC_OUTPUT_GAIN, device)
        self._optimizer = torch.optim.Adam(
            self.actor + self.critic, settings.learning_rate, eps=_ADAM_EPSILON, fused=True
        )

    @use_threads(1)
    def update_networks(self, batches: Sequence[Trajectories]) -> dict[str, float]:
        """Makes one update from trajectories of the current actor, and returns its diagnostics."""
        settings = self.settings
        remaining_fraction = 1 - self.update_count / settings.updates
        self._optimizer.param_groups[0]["lr"] = settings.learning_rate * remaining_fraction

        sample_batches = [self._extract_samples(trajectories) for trajectories in batches]
        samples = SampleBatch._make(torch.cat(column) for column in zip(*sample_batches, strict=True))
        diagnostics = []
        for _ in range(settings.epochs):
            order = torch.randperm(len(samples.actions), generator=self._generator).to(samples.actions.device)
            for indices in order.chunk(settings.minibatches):
                minibatch = SampleBatch._make(column.index_select(0, indices) for column in samples)
                diagnostics.append(self._take_gradient_step(minibatch))
        self.update_count += 1

        means = dict(zip(_DIAGNOSTIC_NAMES, torch.stack(diagnostics).mean(0).tolist(), strict=True))
        return means | {"explained_variance": _compute_explained_variance(samples)}

    def state_dict(self) -> dict[str, Any]:
        """Returns PPO's part of a checkpoint. Its keys are part of the file format."""
        return {
            "weights": self.actor + self.critic,
            "optimizer": self._optimizer.state_dict(),
            "generator": self._generator.get_state(),
            "updates": self.update_count,
        }

    @torch.no_grad()
    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for weight, stored_weight in zip(self.actor + self.critic, stored["weights"], strict=True):
            weight.copy_(stored_weight)
        self._optimizer.load_state_dict(stored["optimizer"])
        self._generator.set_state(stored["generator"])
        self.update_count = stored["updates"]

    def _create_network(
        self, input_size: int, output_size: int, output_gain: float, device: torch.device
    ) -> list[Tensor]:
        sizes = (input_size, self.settings.hidden, self.settings.hidden, output_size)
        weights = initialize_weights(sizes, output_gain, self._generator)
        return [weight.to(device).requires_grad_() for weight in weights]

    def _apply_networks(self, inputs: Tensor, actions: Tensor) -> _NetworkOutputs:
        logits = apply_layers(to_layers(self.actor), inputs[..., : self._observation_size])
        log_policy = logits.log_softmax(-1)
        return _NetworkOutputs(
            log_policy=log_policy,
            log_probabilities=log_policy.gather(-1, actions[..., None])[..., 0],
            values=apply_layers(to_layers(self.critic), inputs)[..., 0],
        )

    @torch.no_grad()
    def _extract_samples(self, trajectories: Trajectories) -> SampleBatch:
        inputs = torch.cat([trajectories.observations, trajectories.critic_context], -1)
        _, log_probabilities, values = self._apply_networks(inputs, trajectories.actions)
        active_mask = trajectories.active_mask
        if active_mask is None:
            active_mask = torch.ones_like(values, dtype=torch.bool)
        advantages = compute_advantages(
            trajectories.rewards, values * active_mask, self.settings.discount, self.settings.gae_lambda
        )
        loss_mask = active_mask
        if trajectories.sampled_mask is not None:
            loss_mask = active_mask & trajectories.sampled_mask
        all_steps = SampleBatch(inputs, trajectories.actions, log_probabilities, values, advantages)
        return SampleBatch._make(column[loss_mask] for column in all_steps)

    def _take_gradient_step(self, minibatch: SampleBatch) -> Tensor:
        """Returns the diagnostics of `_compute_loss`."""
        loss, diagnostics = self._compute_loss(minibatch)
        self._optimizer.zero_grad()
        loss.backward()
        for weights in (self.actor, self.critic):
            torch.nn.utils.clip_grad_norm_(weights, self.settings.max_gradient_norm)
        self._optimizer.step()
        return diagnostics

    def _compute_loss(self, minibatch: SampleBatch) -> tuple[Tensor, Tensor]:
        """Returns the negative of equation 9, and a tensor with a value for each of `_DIAGNOSTIC_NAMES`."""
        clip = self.settings.clip
        log_policy, log_probabilities, values = self._apply_networks(minibatch.inputs, minibatch.actions)

        advantages = minibatch.advantages
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + _ADVANTAGE_EPSILON)
        log_ratio = log_probabilities - minibatch.old_log_probabilities
        ratio = log_ratio.exp()
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
        policy_loss = -surrogate.mean()  # equation 7

        returns = minibatch.old_values + minibatch.advantages
        clipped_values = minibatch.old_values + (values - minibatch.old_values).clamp(-clip, clip)
        value_loss = 0.5 * torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2).mean()

        entropy = -(log_policy.exp() * log_policy).sum(-1).mean()
        with torch.no_grad():
            kl_estimate = (ratio - 1 - log_ratio).mean()
            clip_fraction = ((ratio - 1).abs() > clip).float().mean()
            diagnostics = torch.stack([policy_loss, value_loss, entropy, kl_estimate, clip_fraction])
        loss = policy_loss + self.settings.value_weight * value_loss - self.settings.entropy * entropy
        return loss, diagnostics


def _compute_explained_variance(samples: SampleBatch) -> float:
    """Returns the fraction of the returns' variance that the critic explained before the update."""
    returns = samples.old_values + samples.advantages
    return_variance = returns.var(correction=0).clamp(min=_MIN_RETURN_VARIANCE)
    return float(1 - samples.advantages.var(correction=0) / return_variance)
