"""Functions that are easy to miscompile. Each must match eager torch, or be rejected by the tracer."""

import contextlib
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, functional

import torchswarm as ts
from tests.compiler.exact_cases import EXACT_CASES, assert_kernel_is_exact
from tests.compiler.fuzzing.execution import run_compiled
from tests.policies.simulators import SCALAR_PUCK
from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.frontend.unroll import unroll_function
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.scalars import TraceError

POINTS = torch.randn(7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PARAMETER = torch.ones(4, dtype=torch.float64, requires_grad=True)
BATCH_SIZE = 263


def trace_points(function):
    return trace_function(function, Array((BATCH_SIZE, 4), torch.float64, name="x"), batch_size=BATCH_SIZE)


@pytest.mark.parametrize("name", EXACT_CASES)
def test_kernel_is_exact(name):
    assert_kernel_is_exact(name, "llvm", "cpu")


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.BatchNorm1d(4).double().eval(),
        lambda x: F.instance_norm(x.view(-1, 2, 2)),
        lambda x: F.interpolate(x[:, None], scale_factor=2),
        lambda x: F.interpolate(x[:, None], size=7, mode="linear"),
    ],
)
def test_operator_with_python_composite_kernel_matches_eager(layer):
    def compute_cost(x):
        return layer(x).flatten(1).exp().sum(1)

    torch.testing.assert_close(ts.fuse(compute_cost)(POINTS), compute_cost(POINTS))


def read_accumulator(x):
    total = torch.zeros(len(x), dtype=x.dtype)
    total += x[:, 0]
    return torch.tensor(total.tolist())


def write_to_numpy_buffer(x):
    buffer = np.zeros(len(x))
    torch.from_numpy(buffer).add_(x[:, 0])
    return torch.tensor(buffer)


def compute_in_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sum, x, 1).result()


UNTRACEABLE = [
    lambda x: torch.linalg.eigvalsh(x.view(-1, 2, 2))[:, 0],
    lambda x: torch.from_numpy(x.numpy()[:, 0]),
    lambda x: torch.from_numpy(np.asarray(x)[:, 0]),
    lambda x: torch.tensor([row[0] for row in x.tolist()], dtype=x.dtype),
    lambda x: x[:, 0] * math.copysign(1, x.square().sum()),
    lambda x: x.half().double()[:, 0],
    read_accumulator,
    write_to_numpy_buffer,
    compute_in_thread,
]


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_caught_failure_invalidates_trace(function):
    def compute_cost(x):
        with contextlib.suppress(BaseException):
            return function(x)
        return x[:, 0] + 1e10

    with pytest.raises(TraceError):
        trace_points(compute_cost)
    with pytest.raises(TraceError):  # as a simulator is traced
        unroll_function(compute_cost, {"x": Array((BATCH_SIZE, 4), torch.float64)}, BATCH_SIZE)
    torch.testing.assert_close(ts.fuse(compute_cost)(POINTS), function(POINTS).double())


def compute_one_untraceably(x):
    try:
        return torch.linalg.eigvalsh(torch.ones_like(x)[..., None, None])[..., 0]
    except Exception:
        return torch.zeros_like(x)


def test_simulator_that_catches_failure_matches_eager():
    def step(state, action):
        next_state, reward, terminated = SCALAR_PUCK.step(state, action)
        return next_state, reward * compute_one_untraceably(reward), terminated

    task = ts.PolicyTask(dataclasses.replace(SCALAR_PUCK, step=step), steps=3)
    weights = torch.zeros(2, task.dim, dtype=torch.float64)
    with ts.use_backend("eager"):
        expected = ts.PolicyTask(SCALAR_PUCK, steps=3)(weights)
    torch.testing.assert_close(task(weights), expected)


def test_move_that_catches_failure_matches_eager():
    class CatchingMove(ts.Move):
        def ask(self, run, parameters, state):
            return compute_one_untraceably(run.position), state

    swarm = ts.Swarm([(-2, 2)] * 3, particles=4, move=CatchingMove())
    swarm.run(ts.functions.sphere, 2)
    assert (swarm.ask() == 1).all()


def test_exception_unrelated_to_tensors_keeps_trace():
    def compute_cost(x):
        with contextlib.suppress(KeyError):
            return {}["missing"]
        return x.sum(1)

    assert trace_points(compute_cost).shape == (BATCH_SIZE,)


def sum_cubes(x):
    return (x**3).sum()


def differentiate_backward(x):
    leaf = x.detach().requires_grad_()
    with torch.enable_grad():
        sum_cubes(leaf).backward()
    return leaf.grad


def differentiate_forward(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, torch.ones_like(x)) ** 3).tangent


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda x: functional.jacobian(sum_cubes, x),
        lambda x: functional.vjp(sum_cubes, x)[1],
        lambda x: functional.jvp(lambda y: y**3, x, torch.ones_like(x))[1],
        lambda x: x**2 * functional.jacobian(sum_cubes, PARAMETER, create_graph=True),
        torch.func.grad(sum_cubes),
        torch.func.vmap(torch.func.jacrev(sum_cubes)),
        differentiate_backward,
        differentiate_forward,
    ],
)
def test_autograd_runs_eagerly(differentiate):
    with pytest.raises(TraceError, match="autograd"):
        trace_points(differentiate)
    costs = ts.fuse(lambda x: differentiate(x).sum(1))(POINTS)
    torch.testing.assert_close(costs, 3 * POINTS.square().sum(1))


def test_no_grad_block_is_fused():
    (actual,) = run_compiled(torch.no_grad()(lambda x: [x * PARAMETER]), [POINTS])
    assert actual.equal(POINTS)


@pytest.mark.parametrize(
    ("function", "is_contractible"),
    [
        (ts.functions.rosenbrock.reference, True),
        (lambda x: x @ POINTS[0], True),
        (lambda x: (x * x).sum(1), False),
        (lambda x: (x**2).sum(1), False),
    ],
)
def test_only_library_code_and_matrix_products_are_contractible(function, is_contractible):
    program, _ = unroll_function(function, {"x": Array((BATCH_SIZE, 4), torch.float64)}, BATCH_SIZE)
    primitives = {node.op for node in program.nodes} & {"mul", "mul_rn"}
    assert primitives == ({"mul"} if is_contractible else {"mul_rn"})


def test_empty_input_is_never_read():
    def reduce_empty(x, empty):
        return [empty, x + empty.sum(1, keepdim=True), empty.prod(1)]

    inputs = [POINTS, torch.empty(7, 0, dtype=torch.float64)]
    torch.testing.assert_close(run_compiled(reduce_empty, inputs), reduce_empty(*inputs))
    for function in (lambda x, empty: [empty.amax(1)], lambda x, empty: [empty[:, x[0].long()]]):
        with pytest.raises(TraceError, match="empty tensor"):
            run_compiled(function, inputs)


def test_float32_standard_deviation_does_not_overflow():
    def compute_moments(x):
        return [x.std(1), *torch.std_mean(x, 1)]

    points = POINTS.float() * 1e30
    torch.testing.assert_close(run_compiled(compute_moments, [points]), compute_moments(points))


@pytest.mark.parametrize("loss", [F.huber_loss, F.soft_margin_loss])
def test_loss_keeps_dtype_of_its_input(loss):
    inputs = [POINTS.float(), POINTS.flip(0)]
    (actual,) = run_compiled(lambda x, target: [loss(x, target)], inputs)
    torch.testing.assert_close(actual, loss(*inputs))


@pytest.mark.parametrize("steps", [1, 4])
def test_linspace_between_traced_limits_has_one_axis(steps):
    (actual,) = run_compiled(lambda x: [torch.linspace(x[0, 0], x[0, 1], steps, dtype=x.dtype)], [POINTS])
    torch.testing.assert_close(actual, torch.linspace(POINTS[0, 0], POINTS[0, 1], steps, dtype=POINTS.dtype))


def test_addmm_ignores_addend_when_beta_is_zero():
    (actual,) = run_compiled(lambda x: [torch.addmm(x[:, :1] * math.nan, x, x.T, beta=0)], [POINTS])
    torch.testing.assert_close(actual, POINTS @ POINTS.T)


def test_interpolation_of_infinity_matches_eager():
    def compute_cost(x):
        return F.interpolate(x[:, None], size=7, mode="linear")[:, 0, 1]

    assert ts.fuse(compute_cost)(torch.tensor([[math.inf, 1, 2]])).item() == math.inf
