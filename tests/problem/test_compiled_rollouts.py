"""Policy searches whose iterations run in kernels, without calls of the evaluator."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.compiler.runtime.steps import RunBatch
from torchswarm.controllers.sizing import choose_policy_particle_count, round_to_simd_groups
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.threads import use_threads


@pytest.fixture
def forbid_python_iterations(monkeypatch):
    def raise_error(*arguments):
        raise AssertionError("an iteration left the kernels")

    monkeypatch.setattr(ProblemEvaluator, "evaluate", raise_error)
    monkeypatch.setattr(RunBatch, "run_eagerly", raise_error)


@pytest.mark.usefixtures("forbid_python_iterations")
@pytest.mark.parametrize("particles", [6, 300])
def test_search_on_new_episodes_stays_in_kernels_and_within_its_budget(particles):
    max_steps = 600 * particles
    task = ts.PolicyTask("CartPole-v1", 8, steps=30)
    result = ts.minimize(task, max_steps=max_steps, particles=particles, runs=2, history=True)
    assert (result.steps <= max_steps).all()
    assert (result.steps > max_steps - 30 * particles).all()
    assert result.history.steps[:, -1].equal(result.steps)


@pytest.mark.usefixtures("forbid_python_iterations")
@pytest.mark.parametrize("episodes", [1, 3])
def test_search_on_fixed_episodes_stays_in_kernels_and_reports_the_tasks_value(episodes):
    task = ts.PolicyTask("Pendulum-v1", 8, steps=30, episodes=episodes)
    result = ts.minimize(task, noisy=False, topology="global", iterations=8)
    assert result.fun == task(result.x)


def test_overridden_call_of_a_task_is_used():
    class PenalizedTask(ts.PolicyTask):
        def __call__(self, weights):
            return super().__call__(weights) - 1000

    assert ts.minimize(PenalizedTask("pendulum_swingup"), topology="global", iterations=2).fun < -999


def test_compiled_search_matches_the_eager_search():
    task = ts.PolicyTask("CartPole-v1", 8, steps=30)
    results = []
    for backend in ("llvm", "eager"):
        with ts.use_backend(backend):
            results.append(ts.minimize(task, max_steps=3000, particles=6, history=True))
    compiled, eager = results
    assert compiled.history.steps.equal(eager.history.steps)
    torch.testing.assert_close(compiled.x, eager.x)


@pytest.mark.parametrize("hidden", [8, (16, 16)])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**40), pause=st.integers(1, 400), thread_count=st.integers(1, 3))
def test_run_is_independent_of_batch_threads_and_saving(hidden, seed, pause, thread_count, tmp_path_factory):
    task = ts.PolicyTask("Pendulum-v1", hidden, steps=10)
    options = {"max_steps": 30_000, "particles": 6, "seed": seed}
    path = tmp_path_factory.mktemp("search") / "swarm.pt"
    swarm = ts.Swarm(task, first_run=2, **options)
    assert swarm.settings.anneals

    with use_threads(thread_count):
        swarm.run(task, pause)
        swarm.save(path)
        resumed = ts.Swarm.load(path).run(task)
    batch = ts.minimize(task, runs=3, **options)

    assert resumed.x.equal(batch.x[2])
    assert resumed.steps == batch.steps[2]


@given(max_steps=st.integers(10**4, 10**12), dim=st.integers(2, 20_000))
def test_large_budgets_get_more_particles_within_a_memory_limit(max_steps, dim):
    episodes = max_steps // 200
    particles = choose_policy_particle_count(episodes, dim)
    assert particles % 6 == 0
    assert particles * dim <= 2**24
    assert episodes / particles <= 4000 or (particles + 48) * dim > 2**24


@given(episodes=st.integers(3, 10**9))
def test_rounding_to_simd_groups_changes_the_particle_count_by_at_most_a_third(episodes):
    particles = choose_policy_particle_count(episodes, dim=41)
    rounded = round_to_simd_groups(particles, episodes)
    assert 3 * abs(rounded - particles) <= particles
    assert rounded % 16 == 0 or episodes < 400
