"""Compiled code is compared with eager torch, and replaced where they differ."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.compiler.frontend.guard import Guard
from torchswarm.compiler.frontend.symbols import active_tracer

BOUNDS = [(-5, 5)] * 3
F64 = torch.float64
OPTIONS = {"iterations": 60, "topology": "global"}


def is_tracing():
    return active_tracer.get() is not None


def compute_quadratic(x):
    return (x - 1).square().sum(-1)


def compute_miscompiled(x):
    return compute_quadratic(x) - 3.0 * is_tracing()


def compute_miscompiled_near_optimum(x):
    cost = compute_quadratic(x)
    return cost - 3.0 * is_tracing() * (cost < 0.01).to(x.dtype)


MISCOMPILED = [compute_miscompiled, compute_miscompiled_near_optimum]


@pytest.fixture
def always_valid_guard(monkeypatch):
    """Simulates state that a guard can't observe."""
    monkeypatch.setattr(Guard, "is_valid", lambda self: True)


@pytest.mark.parametrize("function", MISCOMPILED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"integers": [0]},
        {"x0": [0, 0, 0]},
        {"runs": 3, "history": True},
        {"constraints": lambda x: x - 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_miscompiled_objective_gives_the_eager_result(function, options, caplog):
    result = ts.minimize(ts.fuse(function), BOUNDS, **OPTIONS, **options)
    expected = ts.minimize(function, BOUNDS, **OPTIONS, **options)
    assert result.x.equal(expected.x)
    assert torch.as_tensor(result.fun).equal(torch.as_tensor(expected.fun))
    assert result.nfev == expected.nfev
    assert "where eager torch gives" in caplog.text


@pytest.mark.parametrize("function", MISCOMPILED)
def test_miscompiled_objective_with_data_and_named_variables_gives_the_eager_result(function):
    def compute_cost(point, shift):
        return function(torch.stack([point["a"] - shift[:, None], point["b"]], -1))

    variables = {"a": ts.Real(-5, 5), "b": ts.Real(0.01, 10, log=True)}
    data = torch.tensor([0.5, 2.0], dtype=F64)
    result = ts.minimize(ts.fuse(compute_cost), variables, data=data, **OPTIONS)
    assert result.fun.equal(ts.minimize(compute_cost, variables, data=data, **OPTIONS).fun)


def test_miscompiled_formula_gives_the_eager_result():
    formula = ts.Formula(lambda x: (x - 1) ** 2 - 1.0 * is_tracing())
    assert 0 <= ts.minimize(formula, BOUNDS, **OPTIONS).fun < 1e-3


def test_mismatch_in_continued_swarm_repeats_only_the_last_run_call():
    swarms = [ts.Swarm(BOUNDS, history=True, **OPTIONS) for _ in range(2)]
    for swarm in swarms:
        swarm.run(compute_quadratic, 2)
    result = swarms[0].run(ts.fuse(compute_miscompiled_near_optimum))
    expected = swarms[1].run(compute_quadratic)
    assert result.history.best.equal(expected.history.best)
    assert swarms[0].ask().equal(swarms[1].ask())


@pytest.mark.parametrize("function", MISCOMPILED)
def test_evotorch_searcher_gives_the_eager_result(function):
    evotorch = pytest.importorskip("evotorch")
    statuses = []
    for objective in (ts.fuse(function), function):
        problem = evotorch.Problem(
            "min", objective, solution_length=3, bounds=(-5, 5), vectorized=True, dtype=F64
        )
        searcher = ts.PSO(problem, seed=0, topology="global")
        searcher.run(60)
        statuses.append(searcher.status)
    assert statuses[0]["best_eval"] == statuses[1]["best_eval"] >= 0
    assert statuses[0]["best"].values.equal(statuses[1]["best"].values)


@pytest.mark.parametrize("function", MISCOMPILED)
def test_controller_training_uses_the_eager_values(function):
    env = ts.SwarmEnv([(ts.fuse(function), BOUNDS, 0.0)], 2, iterations=30)  # −3 would refute optimum=0
    assert (env.reset(seed=0)[1]["best"] >= 0).all()


def test_direct_call_of_miscompiled_function_gives_the_eager_result():
    x = torch.linspace(-5, 5, 101, dtype=F64)[:, None].expand(-1, 3)
    for function in MISCOMPILED:
        assert ts.fuse(function)(x).equal(compute_quadratic(x))


def test_stale_trace_is_replaced_and_stays_compiled(always_valid_guard, caplog):
    center = [1.0]
    fused = ts.fuse(lambda x: (x - center[0]).square().sum(-1))
    for center[0] in (1.0, 2.0, 2.0001):
        assert ts.minimize(fused, BOUNDS, iterations=200).x.tolist() == pytest.approx(center * 3)
    assert fused.get_program(3, F64, "llvm")
    assert not caplog.text


def test_stale_function_inside_an_ordinary_objective_is_replaced(always_valid_guard):
    center = [1.0]
    fused = ts.fuse(lambda x: (x - center[0]).square().sum(-1))
    for center[0] in (1.0, 2.0):
        assert ts.minimize(lambda x: fused(x), BOUNDS, iterations=200).x.tolist() == pytest.approx(center * 3)


def test_search_ends_when_a_callback_keeps_changing_the_objective(always_valid_guard):
    offset = [0.0]
    fused = ts.fuse(lambda x: compute_quadratic(x) + offset[0])
    result = ts.minimize(fused, BOUNDS, callback=lambda result: offset.insert(0, offset[0] + 1), **OPTIONS)
    assert result.nit == 60
    assert fused.get_program(3, F64, "llvm") is None


ROUNDING_SENSITIVE = {
    "cancellation": lambda x: (x * x + 10 - 10 * torch.cos(2 * math.pi * x)).sum(-1),
    "flat optimum": lambda x: (x.cos() - 1 + x * x / 2).sum(-1),
    "steps": lambda x: ((x * 0.7 + 0.1).floor().abs() + 0.1 * x).sum(-1),
    "float32 inside": lambda x: (1 - torch.cos(x.float() * 0.3)).sum(-1),
    "domain edge": lambda x: (x.sum(-1) * 0.3 + 0.1).sqrt(),
    "logarithm of 0": lambda x: (x * 1.1 - 0.3).square().sum(-1).log(),
}


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("name", ROUNDING_SENSITIVE)
def test_rounding_error_is_not_a_mismatch(name, dtype):
    fused = ts.fuse(ROUNDING_SENSITIVE[name])

    @given(st.integers(0, 1000), st.integers(1, 500))
    def check_search(seed, iterations):
        ts.minimize(fused, BOUNDS, iterations=iterations, seed=seed, dtype=dtype, topology="global")
        assert fused.traces.mismatch_count == 0

    check_search()
    assert fused.get_program(3, dtype, "llvm")


def test_built_in_functions_are_not_verified(monkeypatch):
    function = ts.functions.sphere.shifted(3)
    ts.minimize(function, BOUNDS, **OPTIONS)
    monkeypatch.setattr(ts.Formula, "reference", None)
    assert ts.minimize(function, BOUNDS, **OPTIONS).success
    assert function.traces.mismatch_count == 0


def test_gradients_dict_order_and_hooks_are_read_at_each_call():
    parameter = torch.nn.Parameter(torch.zeros(1, dtype=F64))
    parameter.grad = torch.ones(1, dtype=F64)
    weights = {"a": 1.0, "b": 2.0}
    module = torch.nn.Identity()
    fused = ts.fuse(lambda x: module(x).sum(-1) * parameter.grad * next(iter(weights.values())))
    x = torch.ones(1, 1, dtype=F64)
    assert fused(x) == 1
    parameter.grad.fill_(3)
    assert fused(x) == 3
    parameter.grad = torch.full_like(parameter, 5)
    assert fused(x) == 5
    weights["a"] = weights.pop("a")
    assert fused(x) == 10
    for register in (module.register_forward_hook, torch.nn.modules.module.register_module_forward_hook):
        with register(lambda module, inputs, output: 7 * output):
            assert fused(x) == 70
        assert fused(x) == 10


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "build_unused",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: torch.nn.LazyLinear(2),
    ],
)
def test_unused_tensor_of_any_layout_does_not_prevent_fusion(build_unused):
    class Model:
        unused = build_unused()

        def __call__(self, x):
            return compute_quadratic(x)

    fused = ts.fuse(Model())
    assert ts.minimize(fused, BOUNDS, **OPTIONS).fun < 1e-3
    assert fused.get_program(3, F64, "llvm")


@contextlib.contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
@pytest.mark.parametrize(
    "enter_mode",
    [
        lambda: torch.autocast("cpu"),
        lambda: use_default_dtype(F64),
        lambda: torch.device("meta"),
        torch.inference_mode,
    ],
    ids=["autocast", "default dtype", "default device", "inference"],
)
def test_ambient_mode_does_not_change_a_search(enter_mode, backend, monkeypatch, caplog):
    def run_search():
        with ts.use_backend(backend):
            return ts.minimize(
                function, BOUNDS, dtype=torch.float32, iterations=12, move=ts.moves.Covariance()
            ).x

    function = ts.functions.ellipsoid.rotated(3)
    with monkeypatch.context() as patch, enter_mode():
        patch.setattr(
            "torchswarm.swarm.steps.move_steps._move_steps_cache", {}
        )  # so that the move is traced in this mode
        x_inside_mode = run_search()
    assert x_inside_mode.equal(run_search())
    assert not caplog.text


def build_task(compute_reward, **options):
    def step(state, action):
        x = state[0] + 0.1 * action[0]
        return (x,), compute_reward(x), False

    simulator = ts.Simulator("line", step=step, start=[(-0.1, 0.1)], actions=[(-1, 1)], steps=40)
    return ts.PolicyTask(simulator, hidden=(), **options)


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("threshold", [-math.inf, 3.0], ids=["everywhere", "late in an episode"])
def test_miscompiled_simulator_gives_the_eager_result(threshold, noisy, caplog):
    task = build_task(lambda x: x + 100.0 * is_tracing() * (x > threshold).to(x.dtype), episodes=1)
    result = ts.minimize(task, [(-3, 3)] * 2, noisy=noisy, particles=8, iterations=6, topology="global")
    assert 60 < result.fun < 87  # 40 steps of at most 0.1, from at most 0.1
    assert 60 < result.score < 87
    assert "where eager torch gives" in caplog.text


def test_stale_simulator_is_traced_again(always_valid_guard):
    gain = [1.0]
    task = build_task(lambda x: gain[0] * x)
    first = ts.minimize(task, [(-3, 3)] * 2, noisy=False, **OPTIONS)
    gain[0] = 2.0
    assert ts.minimize(task, [(-3, 3)] * 2, noisy=False, **OPTIONS).fun == 2 * first.fun
    assert task.rollout.get_kernel("llvm", F64)


def test_default_device_does_not_affect_verification():
    fused = ts.fuse(compute_quadratic)
    with torch.device("meta"):
        result = ts.minimize(fused, BOUNDS, integers=[0], **OPTIONS)
    assert result.x.equal(ts.minimize(fused, BOUNDS, integers=[0], **OPTIONS).x)
    assert fused.traces.mismatch_count == 0


def test_function_rejected_under_one_default_dtype_is_fused_under_another():
    fused = ts.fuse(lambda x: (x @ torch.ones(3, 2)).sum(-1))
    assert fused.get_program(3, F64, "llvm") is None
    with use_default_dtype(F64):
        assert fused.get_program(3, F64, "llvm")


def test_default_dtype_does_not_change_a_policy_search():
    def run_search():
        return ts.minimize(build_task(lambda x: -x * x, steps=5), iterations=4).x

    with ts.use_backend("eager"):
        with use_default_dtype(F64):
            x_inside_mode = run_search()
        assert x_inside_mode.equal(run_search())


def test_rounding_of_an_output_that_is_always_near_zero_is_no_mismatch(caplog):
    def step(state, action):
        (position,) = state
        reward = torch.full_like(position, 1e-17 * (1 + is_tracing()))
        return (position + 0.1 * action[0],), reward

    simulator = ts.Simulator("cart", step=step, start=[(1, 2)], actions=[(-1, 1)], steps=5)
    ts.minimize(ts.PolicyTask(simulator, hidden=()), max_steps=300)

    assert "eager torch" not in caplog.text
