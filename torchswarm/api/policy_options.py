"""The defaults of a search for a policy.

Random episodes are drawn anew in each iteration. The two points of a mirrored pair share their episodes, and
under other moves all particles do. Without bounds, the move is `Gradient`, also for `topology="learned"`,
and the observation normalization is folded into the first layer. A deterministic task without bounds is
searched in ±10.

With `max_steps`, each point plays one episode unless the task sets `episodes`. A search without bounds has 6
to 48 particles, and beyond that as many as leave 2,000 iterations. A small network, which has hidden layers
and at most 400 weights, gets a multiple of 16 from a budget of 400 episodes. Training episodes are truncated
at 30% of the time limit, rising to 70%, but not below 200 steps; comparisons use whole episodes.
`result.score` is `fun`, so that `result.steps` stays within the budget.

Without `max_steps`, each point plays 8 episodes, a search without bounds has 24 particles, and `result.score`
is `task.score(x)`.

The result changes only when candidates are compared, and an intermediate `fun` may be optimistic. Four
mechanisms counter local optima:

- Survival bonus offset: if a task rewards survival, 75% of the first policies' reward per step is subtracted
  for 80% of the budget. Reported returns exclude the offset, and the next two mechanisms are suspended while
  it applies.
- Step reduction: five times per run, the search's center is compared with the best points seen. If the center
  loses, the search continues from the winner with smaller steps.
- Restarts: a search of 700 or more iterations restarts if it stalls in the first 70% of its budget, and
  returns to the earlier policy if it finds none as good.
- Annealing replaces the last two for a small network, if `max_steps` gives at least 500 iterations of at most
  32 particles, or 40 iterations in a simulator that never terminates. Steps stay long for half of the budget,
  weights decay, and eight averaged centers are compared.
"""

from __future__ import annotations

from dataclasses import replace

from torchswarm.api.options import Options
from torchswarm.controllers.actions import Chooser
from torchswarm.controllers.learned import is_default_controller
from torchswarm.controllers.registry import resolve_controller
from torchswarm.controllers.sizing import (
    choose_batched_particle_count,
    choose_policy_particle_count,
    round_to_simd_groups,
)
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.search_box import has_small_network
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.problem import Problem
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.moves import Gradient
from torchswarm.swarm.steps.boundaries import OPEN
from torchswarm.validation import MAX_INT32, validate_integer

_PARTICLES_WITHOUT_MAX_STEPS = 24  # a multiple of 2 for mirrored pairs, and of 3 for comparisons
# Annealing needs time, and the noise of a small batch. The limits were chosen empirically.
_MIN_ANNEALING_ITERATIONS = 500
# The same if no episode can terminate. Otherwise long steps cause early terminations, which slow a search.
_MIN_FIXED_LENGTH_ANNEALING_ITERATIONS = 40
_MAX_ANNEALING_PARTICLES = 32
_ANNEALING_SHARE = 1.0  # the fraction of the pairs that enter a step. Empirical.


def count_new_episodes(task: PolicyTask, problem: Problem, options: Options) -> int:
    """The new episodes that each point plays in each iteration. 0 means the task's fixed episodes."""
    has_max_steps = options.max_steps is not None
    plays_new_episodes = problem.noisy
    if plays_new_episodes is None:
        plays_new_episodes = task.noisy and (has_max_steps or not task.has_explicit_episodes)
    if not plays_new_episodes:
        return 0
    return 1 if has_max_steps and not task.has_explicit_episodes else task.episodes


def apply_policy_defaults(task: PolicyTask, problem: Problem, options: Options, new_episodes: int) -> Options:
    """`new_episodes` is what `count_new_episodes` gave."""
    options = _choose_sizes(task, problem, options, new_episodes or task.episodes)
    if problem.normalization is None:
        return options
    if options.walls == Options.walls:
        speed_limit = options.speed_limit if options.limits_speed else None
        options = replace(options, walls=OPEN, speed_limit=speed_limit)
    if options.specifies_move:
        return options
    if options.topology is not None:
        controller = resolve_controller(options.topology)
        if not is_default_controller(controller):  # no trained controller has beaten `Gradient` alone
            return _apply_controller(options, controller)
    move = Gradient(share=_ANNEALING_SHARE) if _can_anneal(task, options, new_episodes) else Gradient()
    return replace(options, topology=None, move=move)


def should_anneal(task: PolicyTask, problem: Problem, options: Options, new_episodes: int) -> bool:
    """`options` is what `apply_policy_defaults` gave. Linear policies do better without annealing."""
    if problem.normalization is None or options.topology is not None:
        return False
    return isinstance(options.move, Gradient) and _can_anneal(task, options, new_episodes)


def _can_anneal(task: PolicyTask, options: Options, new_episodes: int) -> bool:
    if new_episodes != 1 or not has_small_network(task):
        return False
    if (options.particles or 0) > _MAX_ANNEALING_PARTICLES:
        return False
    iterations = options.iterations or 0
    if iterations >= _MIN_ANNEALING_ITERATIONS:
        return True
    if iterations < _MIN_FIXED_LENGTH_ANNEALING_ITERATIONS:
        return False
    return isinstance(task.rollout, SimulatorRollout) and not task.rollout.can_terminate


def _choose_sizes(task: PolicyTask, problem: Problem, options: Options, episodes: int) -> Options:
    steps_per_point = episodes * task.episode_length
    max_steps = options.max_steps
    if max_steps is not None:
        max_steps = validate_integer("max_steps", max_steps, 1, 2**62)
        if options.iterations is not None or options.max_evaluations is not None:
            raise ValueError(
                "max_steps is the budget, so iterations and max_evaluations can't be set with it"
            )
    if options.particles is not None:
        particles = options.particles
    elif problem.normalization is None:
        particles = task.particles
    elif max_steps is None:
        particles = _PARTICLES_WITHOUT_MAX_STEPS
    elif task.vector_rollout is not None and task.vector_rollout.capabilities.is_batched:
        capacity = task.vector_rollout.max_size // episodes
        particles = choose_batched_particle_count(max_steps // steps_per_point, task.dim, capacity)
    else:
        particles = choose_policy_particle_count(max_steps // steps_per_point, task.dim)
        if has_small_network(task):
            particles = round_to_simd_groups(particles, max_steps // steps_per_point)
    if max_steps is None:
        return replace(options, particles=particles)
    max_iteration_steps = validate_integer("particles", particles) * steps_per_point
    if max_steps < max_iteration_steps:
        raise ValueError(
            f"max_steps={max_steps} is too few: one iteration may take {max_iteration_steps} steps"
        )
    return replace(options, particles=particles, iterations=min(max_steps // max_iteration_steps, MAX_INT32))


def _apply_controller(options: Options, controller: Controller) -> Options:
    """Pairs get their own episodes only if every move is mirrored, and so the swarm's own move must be."""
    uses_only_gradient = isinstance(controller, Chooser) and all(
        isinstance(action.move, Gradient) for action in controller.actions
    )
    return replace(options, topology=controller, move=Gradient() if uses_only_gradient else None)
