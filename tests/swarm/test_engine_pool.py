"""`minimize` reuses small engines, and an earlier search must not affect a later one."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.swarm import engine_pool

OBJECTIVES = [ts.functions.rastrigin, ts.functions.sphere, lambda x: (x - 1).abs().sum(-1)]
SEARCHES = st.fixed_dictionaries(
    {
        "objective": st.sampled_from(OBJECTIVES),
        "radius": st.sampled_from([2, 7.5]),
        "seed": st.sampled_from([0, 1, 2**63]),
        "x0": st.sampled_from([None, [1, 0, 0.5]]),
        "constraints": st.sampled_from([None, None, lambda x: 1 - x.sum(-1)]),
    }
)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.lists(SEARCHES, min_size=5, max_size=5),
    st.sampled_from(["learned", "global", "dynamic", "random"]),
    st.sampled_from([{}, {"runs": 2, "target": 0.5}, {"noisy": True}]),
)
def test_reused_engine_gives_the_result_of_a_new_engine(searches, topology, shared_options):
    def run_search(objective, radius, **options):
        bounds = [(-radius, radius)] * 3
        return ts.minimize(
            objective, bounds, topology=topology, particles=6, iterations=25, **shared_options, **options
        )

    pooled_results = [run_search(**search) for search in searches]
    for search, actual in zip(searches, pooled_results, strict=True):
        engine_pool._pool.clear()
        expected = run_search(**search)
        for name in ("x", "fun", "violation", "evaluations"):
            actual_value = torch.as_tensor(getattr(actual, name))
            expected_value = torch.as_tensor(getattr(expected, name))
            assert torch.equal(actual_value, expected_value), name


def test_engine_is_pooled_only_after_its_search_has_ended():
    def run_search(objective):
        return ts.minimize(objective, [(-1, 1)] * 2, topology="global", particles=4, iterations=3)

    def evaluate_with_nested_search(x):
        run_search(ts.functions.rastrigin)
        return ts.functions.sphere(x)

    engine_pool._pool.clear()
    results = [run_search(ts.functions.sphere) for _ in range(3)]
    (pooled,) = engine_pool._pool.values()
    assert pooled.engine.iteration == 3
    assert torch.equal(run_search(evaluate_with_nested_search).x, results[0].x)


def test_reused_engine_gives_the_policy_of_a_new_engine():
    tasks = [ts.PolicyTask("CartPole-v1", 8, steps=30, seed=seed) for seed in range(2)]
    x0 = torch.linspace(-1, 1, tasks[0].dim)
    searches = [(0, 0, None), (0, 1, None), (0, 2, None), (0, 2, x0), (1, 2, x0), (1, 3, None)]

    def run_search(task_index, seed, x0):
        return ts.minimize(tasks[task_index], max_steps=3000, particles=6, seed=seed, x0=x0)

    engine_pool._pool.clear()
    pooled_results = [run_search(*search) for search in searches]
    (pooled,) = engine_pool._pool.values()
    assert pooled.state_arrays
    for search, actual in zip(searches, pooled_results, strict=True):
        engine_pool._pool.clear()
        expected = run_search(*search)
        assert actual.x.equal(expected.x)
        assert (actual.fun, actual.steps) == (expected.fun, expected.steps)
