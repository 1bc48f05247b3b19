"""The Triton kernels of objectives and rollouts match eager torch."""

import math

import pytest
import torch

from tests.compiler.exact_cases import EXACT_CASES, assert_kernel_is_exact
from tests.compiler.objectives import OBJECTIVES
from tests.policies.simulators import NOISY_PUCK
from torchswarm.compiler.ir.scalars import ARITHMETIC_OPS, BITWISE_OPS, COMPARISON_OPS, FLOAT_ONLY_OPS
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.objectives import functions
from torchswarm.objectives.formula import Formula
from torchswarm.objectives.fused import fuse
from torchswarm.policies.simulators import SIMULATORS
from torchswarm.policies.task import PolicyTask

parametrize_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def draw_points(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


def assert_matches_eager(function, x, device, ulps=50, absolute_scale=1.0):
    """Returns the kernel's result, after checking that it is within `ulps` of eager torch."""
    function.traces.is_trusted = True  # so that no fallback hides a wrong kernel
    with use_backend("triton"):
        if hasattr(function, "rollout"):
            assert function.rollout.get_kernel("triton", x.dtype)
        else:
            assert function.get_program(x.shape[-1], x.dtype, "triton")
        actual = function(x.to(device)).cpu()
    with use_backend("eager"):
        expected = function(x)
    tolerance = ulps * torch.finfo(x.dtype).eps
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * absolute_scale, equal_nan=True
    )
    return actual


@pytest.mark.parametrize("name", functions.FUNCTIONS)
def test_functions_match_the_reference(name, device):
    x = draw_points(2, 3, 5)
    x[1, 1, 2] = math.nan
    assert_matches_eager(functions.FUNCTIONS[name], x, device)


@parametrize_dtype
def test_shifted_rotated_and_long_rows_match_the_reference(device, dtype):
    for formula in (functions.griewank.shifted(70), functions.rosenbrock.rotated(70)):
        assert_matches_eager(formula, draw_points(3, 70, dtype=dtype), device, ulps=200)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_ordinary_functions_match_the_reference(name, device):
    assert_matches_eager(fuse(OBJECTIVES[name]), draw_points(5, 6), device, ulps=5000)


@pytest.mark.parametrize("name", EXACT_CASES)
def test_kernel_is_exact(name, device):
    assert_kernel_is_exact(name, "triton", device)


def test_simulator_with_vectors_and_noise_matches_the_reference(device):
    task = PolicyTask(NOISY_PUCK, hidden=2, episodes=3, steps=3)
    assert_matches_eager(task, draw_points(4, task.dim), device, ulps=500)


def test_cost_does_not_depend_on_the_batch(device):
    x = draw_points(7, 11, dtype=torch.float32).to(device)
    with use_backend("triton"):
        assert torch.equal(functions.rastrigin(x)[5], functions.rastrigin(x[5]))
        assert functions.rastrigin(x[:0]).shape == (0,)


def compute_integer_term(x):
    integers = x.clamp(-99, 99).where(x == x, 0).int()
    mixed = ((integers << 3) | 5) ^ (-integers >> 1) & (integers * 2**30 + (2**31 - 1) - integers)
    return (torch.fmod(mixed, 7) + torch.logical_and(integers, x <= 1) + (integers != 2)).type_as(x)


TERMS = {
    **{op: getattr(torch, op) for op in FLOAT_ONLY_OPS - {"pow", "atan2"}},
    **{
        op: lambda x, op=op: getattr(torch, op)(x, torch.full_like(x, 0.3)) for op in ("div", "atan2", "fmod")
    },
    "pow": lambda x: x.abs() ** 1.75,
    "signed zero": lambda x: 1 / -x + 1 / (x * -0.0),
    "constants": lambda x: torch.where(x < math.inf, x * 0.1, math.nan),
    "integers": compute_integer_term,
    "extremes": lambda x: torch.maximum(x, 1 - x) - torch.minimum(x, x * 0.5),
}


@parametrize_dtype
def test_every_primitive_is_accurate_to_a_few_ulp(device, dtype):
    values = [0, 1e-30, -1e-4, 0.5, -0.7, 2.5, math.pi, -20, 88, 1e5, -3e9, 1e30, math.inf, math.nan]
    x = torch.tensor(values, dtype=dtype)[:, None]
    covered_operations = set()
    for name, term in TERMS.items():
        formula = Formula(lambda x, term=term: term(x), "max", name=name)
        assert_matches_eager(formula, x, device, ulps=6, absolute_scale=torch.finfo(dtype).tiny)
        covered_operations |= {node.op for node in formula.get_program(1, dtype, "triton").code.nodes}
    assert covered_operations >= ARITHMETIC_OPS | BITWISE_OPS | COMPARISON_OPS | FLOAT_ONLY_OPS


@pytest.mark.parametrize("name", SIMULATORS)
def test_rollouts_match_the_reference(name, device):
    task = PolicyTask(name, hidden=(3, 2), episodes=3, steps=3)
    assert_matches_eager(task, draw_points(2, 7, task.dim), device, ulps=500)


def test_nan_weight_affects_only_its_policy_in_float32(device):
    task = PolicyTask("pendulum_swingup", steps=4)
    weights = draw_points(5, task.dim, dtype=torch.float32)
    weights[2, 0] = math.nan
    assert assert_matches_eager(task, weights, device).isnan().tolist() == [False, False, True, False, False]


def test_rollout_stops_when_all_episodes_are_done(device):
    task = PolicyTask("CartPole-v1", hidden=(), episodes=2, steps=2**31 - 1)
    weights = torch.zeros(1, task.dim, dtype=torch.float64)
    assert assert_matches_eager(task, weights, device).item() < 20


def test_wide_network_matches_the_reference(device):
    task = PolicyTask("Pendulum-v1", hidden=64, episodes=1, steps=3)
    assert_matches_eager(task, draw_points(3, task.dim), device, ulps=500)


@pytest.mark.cuda
def test_whole_episodes_match_the_reference_without_synchronizing():
    task = PolicyTask("pendulum_swingup")
    weights = draw_points(1000, task.dim)
    with use_backend("eager"):
        expected = task(weights)
    weights = weights.cuda()
    task(weights)  # compiles the kernel
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = task(weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (actual.cpu() - expected).abs().median() < 1e-12  # a few episodes are chaotic


@pytest.mark.cuda
def test_weights_past_element_2_to_the_31_are_read():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB of GPU memory")
    task = PolicyTask("pendulum_swingup", steps=5)
    weights = torch.zeros(2**31 // task.dim + 9, task.dim, device="cuda")
    weights[-5:] = draw_points(5, task.dim)
    assert torch.equal(task(weights)[-5:], task(weights[-5:].clone()))


@parametrize_dtype
def test_observation_sums_match_the_reference(device, dtype):
    task = PolicyTask("CartPole-v1", hidden=(), steps=12)
    weights = draw_points(3, task.dim, dtype=dtype)
    episode_ids = torch.arange(6, dtype=torch.int32).view(3, 2)
    with use_backend("triton"):
        assert task.rollout.get_kernel("triton", dtype, keeps_sums=True)
        actual = task.rollout.run_episodes(weights.to(device), episode_ids, 12)
    with use_backend("eager"):
        expected = task.rollout.run_episodes(weights, episode_ids, 12)
    torch.testing.assert_close(actual.sums.cpu(), expected.sums, rtol=1e-4, atol=1e-5)
