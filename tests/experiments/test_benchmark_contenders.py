"""The benchmark's contenders compute correct results for the workloads that they are timed on."""

import math
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
import torch

from experiments.benchmark.contenders.formulas import compute_rastrigin
from experiments.benchmark.contenders.variants import load_entry_point
from experiments.benchmark.workloads import CurveFitWorkload, PSOWorkload, RolloutWorkload


def make_peer_param(package, *values):
    """Return a parameter set that is skipped unless `package` is installed."""
    skip_mark = pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")
    return pytest.param(*values, marks=skip_mark)


@pytest.fixture
def _disable_torch_compile(monkeypatch):
    """Run the contenders' functions eagerly, as Inductor is slow and needs a C++ compiler."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def run_first_variant(entry_point, workload):
    variants = load_entry_point(entry_point)(workload)
    prepare_call = next(iter(variants.values()))
    return run_variant(prepare_call)


def run_variant(prepare_call):
    call = prepare_call()
    return np.asarray(call())


def apply_reference_mlp(workload, weights, observation):
    x = observation
    offset = 0
    for depth, (input_count, output_count) in enumerate(workload.layer_sizes):
        if depth > 0:
            x = np.tanh(x)
        weight_count = input_count * output_count
        weight, bias, _ = np.split(weights[offset:], [weight_count, weight_count + output_count])
        x = weight.reshape(output_count, input_count) @ x + bias
        offset += weight_count + output_count
    return x


def run_reference_swingup(workload, weights):
    """Return the mean reward of one swing-up episode, computed in scalar Python."""
    theta = math.pi
    omega = 0.0
    total_reward = 0.0
    for _ in range(200):
        wrapped_theta = (theta + math.pi) % (2 * math.pi) - math.pi
        total_reward += 1 - abs(wrapped_theta) / math.pi
        observation = [math.cos(theta), math.sin(theta), omega / 8]
        torque = 2 * math.tanh(apply_reference_mlp(workload, weights, observation)[0])
        omega += (15 * math.sin(theta) + 3 * torque) * 0.05
        omega = min(max(omega, -8), 8)
        theta += 0.05 * omega
    return total_reward / 200


def run_reference_cartpole(workload, weights, initial_state):
    """Return the return of one episode in Gymnasium's CartPole."""
    env = gymnasium.make("CartPole-v1")
    env.reset()
    observation = np.asarray(initial_state, float)
    env.unwrapped.state = observation
    episode_return = 0.0
    while True:
        action = int(apply_reference_mlp(workload, weights, observation).argmax())
        observation, reward, terminated, truncated, _ = env.step(action)
        episode_return += reward
        if terminated or truncated:
            return episode_return


@pytest.mark.usefixtures("_disable_torch_compile")
@pytest.mark.parametrize(
    ("entry_point", "workload"),
    [
        make_peer_param("jax", "jax_rollout.build_variants", RolloutWorkload(12, (3, 2))),
        make_peer_param(
            "jax", "jax_rollout.build_polynomial_variants", RolloutWorkload(12, (5,), dtype="float64")
        ),
        make_peer_param("gymnax", "gymnax_rollout.build_variants", RolloutWorkload(12, (5,))),
        ("torch_rollout.build_variants", RolloutWorkload(12, (3, 2))),
    ],
    ids=str,
)
def test_every_rollout_variant_matches_reference(entry_point, workload):
    expected_fitness = [run_reference_swingup(workload, weights) for weights in workload.generate_weights()]
    tolerance = 1e-5 if workload.dtype == "float32" else 1e-10
    for variant, prepare_call in load_entry_point(entry_point)(workload).items():
        fitness = run_variant(prepare_call)
        assert fitness.dtype == workload.dtype, variant
        # The dynamics are chaotic, so a few episodes may diverge from the reference.
        assert np.quantile(abs(fitness - expected_fitness), 0.75) < tolerance, variant


def test_sharded_blocks_preserve_row_order():
    pytest.importorskip("jax")
    from experiments.benchmark.contenders.jax_batch import compile_batch

    batch = np.arange(60, dtype=np.float32).reshape(20, 3)
    call = compile_batch(lambda rows: rows.sum(1), batch, RolloutWorkload(20), shard=True, max_block_size=7)
    np.testing.assert_array_equal(call(), batch.sum(1))


def test_gymnax_ignores_rewards_after_termination():
    gymnax = pytest.importorskip("gymnax")
    jax = pytest.importorskip("jax")
    workload = RolloutWorkload(40, environment="CartPole-v1")
    env, params = gymnax.make("CartPole-v1")
    keys = jax.random.split(jax.random.key(0), workload.policy_count)
    initial_states, _ = jax.vmap(lambda key: env.reset_env(key, params))(keys)
    expected_returns = [
        run_reference_cartpole(workload, weights, initial_state)
        for weights, initial_state in zip(workload.generate_weights(), initial_states, strict=True)
    ]
    for variant, prepare_call in load_entry_point("gymnax_rollout.build_variants")(workload).items():
        if "shard" in variant:  # each shard samples its own initial states
            continue
        assert np.quantile(abs(run_variant(prepare_call) - expected_returns), 0.9) == 0, variant


def test_rastrigin_matches_known_values():
    points = np.array([[0, 0], [1, 0.5]])
    np.testing.assert_allclose(compute_rastrigin(np, points), [0, 21.25])


@pytest.mark.usefixtures("_disable_torch_compile")
@pytest.mark.parametrize(
    ("entry_point", "run_count", "topology"),
    [
        make_peer_param("evosax", "evosax_pso.build_variants", 2, "global"),
        make_peer_param("evosax", "evosax_pso.build_polynomial_variants", 1, "global"),
        make_peer_param("evox", "evox_pso.build_eager_variants", 1, "global"),
        make_peer_param("evox", "evox_pso.build_eager_variants", 2, "global"),
        make_peer_param("jax", "jax_pso.build_variants", 2, "global"),
        ("torch_pso.build_variants", 2, "global"),
        make_peer_param("pyswarms", "pyswarms_pso.build_variants", 2, "global"),
        make_peer_param("pyswarms", "pyswarms_pso.build_variants", 2, "local"),
        make_peer_param("pyswarms", "pyswarms_pso.build_variants", 2, "von_neumann"),
    ],
)
def test_peer_pso_reduces_rastrigin_cost(entry_point, run_count, topology, monkeypatch):
    torch.manual_seed(0)
    np.random.seed(0)
    monkeypatch.setattr(PSOWorkload, "iteration_count", 150)
    best_costs = run_first_variant(entry_point, PSOWorkload(run_count, 40, 8, "float64", topology=topology))
    assert best_costs.shape == (run_count,)
    assert best_costs.dtype == np.float64
    assert (best_costs >= -1e-9).all()
    assert (best_costs < 45).all()  # the best of the 40 initial points has a cost near 90
    assert torch.get_default_dtype() == torch.float32


def test_curve_fits_reach_the_noise():
    costs = run_first_variant("curve_fits.build_variants", CurveFitWorkload("decay", 6, "float64"))
    assert costs.shape == (6,)
    assert (costs < 0.02).all()  # the noise alone gives 0.0064
