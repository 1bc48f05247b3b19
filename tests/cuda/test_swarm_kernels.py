"""Compares the swarm's Triton kernels with eager torch."""

import dataclasses

import pytest
import torch

import torchswarm as ts
from tests.engines import create_engine, create_settings, prevent_fusion, run_engine, tell_costs
from tests.swarm.documented_move import compute_mixed_move_positions
from torchswarm.api.cuda_comparison import build_special_cases
from torchswarm.compiler.ir import records
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.objectives import functions
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.settings import Coefficients
from torchswarm.swarm.steps import deduplication
from torchswarm.swarm.topologies import TOPOLOGIES

EXTENDED = Coefficients(differential=0.4, share=0.6, particle_draws=1.0, recall=1.0, reseed=1.0)
GLOBAL = "global"
LOCAL = "local"
DYNAMIC = "dynamic"
VON_NEUMANN = "von_neumann"


def create_test_engine(backend, device, topologies, particles=7, dim=3, **options):
    """One run for each topology."""
    options = {"seed": 2**40 + 5, "failure_threshold": 0, "iterations": 8} | options
    settings = create_settings(
        particles, runs=len(topologies), record_curve=True, record_leaders=True, **options
    )
    low = torch.linspace(-3, -1, dim, device=device if backend == "triton" else "cpu", dtype=settings.dtype)
    with use_backend(backend):
        new_engine = create_engine(
            settings, low.round(), 2 - low.round(), Controller([TOPOLOGIES[name] for name in topologies])
        )
    new_engine.state.topology.copy_(torch.arange(len(topologies)))
    return new_engine


def advance_engine(engine, objective, iterations):
    with use_backend(engine.backend):
        run_engine(engine, objective, iterations)
    return engine


def assert_states_match(engine, reference, exact=False):
    tolerance = 0 if exact else 300 * torch.finfo(engine.settings.dtype).eps
    states = [
        {name: value.cpu() for name, value in records.get_leaves(item.state).items()}
        for item in (engine, reference)
    ]
    for state in states:
        state["cost"] = state["cost"][state["active"] > 0]  # the eager path evaluates stopped runs too
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance, equal_nan=True)


def compare_with_eager(device, objective, iterations, *args, prepare=lambda state: None, **options):
    """Both engines continue from the eager engine's first iteration."""
    reference = advance_engine(create_test_engine("eager", device, *args, **options), objective, 1)
    prepare(reference.state)
    engine = create_test_engine("triton", device, *args, **options)
    engine.restore_snapshot(reference.create_snapshot())
    assert_states_match(
        advance_engine(engine, objective, iterations), advance_engine(reference, objective, iterations)
    )
    return engine


def stall_alternate_particles(state):
    state.failure_count[:, ::2] = state.stall[:, ::2] = 3


def test_small_swarms_match_eager_in_every_topology(device):
    compare_with_eager(
        device,
        functions.rastrigin.shifted(3),
        2,
        list(TOPOLOGIES),
        dtype=torch.float32,
        prepare=stall_alternate_particles,
    )


def test_extended_rule_matches_eager(device):
    objective = functions.rosenbrock.rotated(3)
    compare_with_eager(device, objective, 3, [LOCAL], coefficients=EXTENDED, walls="resample", maximize=True)


def test_probe_boundary_matches_eager(device):
    def move_to_lower_bounds(state):
        state.position[:] = state.best_position[:] = state.low

    engine = compare_with_eager(
        device, functions.sphere, 3, [GLOBAL], particles=20, walls="probe", prepare=move_to_lower_bounds
    )
    assert (engine.state.best_position > engine.state.low).any()


def test_learned_decisions_match_eager(device):
    def run_search(backend, search_device):
        with use_backend(backend):
            return ts.minimize(
                functions.sphere, [(-3, 4)] * 3, particles=6, iterations=6, runs=2, device=search_device
            ).x

    torch.testing.assert_close(run_search("triton", device).cpu(), run_search("eager", "cpu"))


@pytest.mark.parametrize("path", ["small", "large"])
def test_documented_move_matches_eager_beside_the_default_move(device, path, request, caplog):
    if path == "large":
        request.getfixturevalue("large_swarm_path")
    torch.testing.assert_close(
        compute_mixed_move_positions("triton", device).cpu(), compute_mixed_move_positions("eager", "cpu")
    )
    assert "can't be fused" not in caplog.text


@pytest.mark.parametrize("name", build_special_cases())
def test_special_cases_match_eager(device, name, monkeypatch):
    # The interpreter is slow even in the rounds that are launched after every run has finished.
    monkeypatch.setattr("torchswarm.swarm.moves.surrogate._ACQUISITION_ROUNDS", 3)
    first_step, repetition = deduplication.PROPOSAL_STEPS
    monkeypatch.setattr(deduplication, "PROPOSAL_STEPS", (first_step, repetition._replace(max_count=30)))
    case = build_special_cases()[name]
    with use_backend("triton"):
        actual = case(device).cpu()
    with use_backend("eager"):
        torch.testing.assert_close(actual, case("cpu"), rtol=1e-5, atol=1e-5)


def test_each_run_reads_its_own_data_and_bounds(device):
    f = ts.fuse(lambda x, d: ((x - d[:, None] + d.mean(-1)[:, None, None]) ** 2).sum(-1))
    options = {"data": [[1.0, 2], [5, 3]], "particles": 5, "iterations": 2, "topology": "global"}
    with use_backend("triton"):
        actual = ts.minimize(f, [[(0, 1)] * 2, [(2, 5)] * 2], device=device, **options).fun.cpu()
    torch.testing.assert_close(actual, ts.minimize(f.function, [[(0, 1)] * 2, [(2, 5)] * 2], **options).fun)


def test_large_swarms_match_eager(device, large_swarm_path):
    compare_with_eager(device, functions.sphere, 3, [GLOBAL, VON_NEUMANN], particles=11, walls="reflect")


def test_partners_keep_their_best_positions_until_all_have_moved(device, large_swarm_path):
    coefficients = Coefficients(differential=0.4)
    compare_with_eager(
        device, functions.sphere, 2, [GLOBAL], particles=11, coefficients=coefficients, walls="clip"
    )


def test_rows_longer_than_a_tile_match_eager(device, large_swarm_path):
    compare_with_eager(
        device, functions.schwefel_2_21, 2, [GLOBAL, LOCAL], particles=3, dim=300, walls="wrap"
    )
    compare_with_eager(device, functions.rosenbrock, 1, [GLOBAL], particles=3, dim=70, dtype=torch.float32)


@pytest.mark.parametrize(
    ("move", "particles", "dim"),
    [(ts.moves.Gradient(), 300, 111), (ts.moves.Gradient(), 60, 600), (ts.moves.Covariance(), 9, 61)],
    ids=["many rows", "long rows", "matrix"],
)
def test_reductions_that_thread_blocks_divide_match_eager(device, move, particles, dim, monkeypatch):
    monkeypatch.setattr("torchswarm.compiler.backends.triton.driver.TILE_SIZE", 2**16)  # few blocks of rows
    monkeypatch.setattr("torchswarm.compiler.backends.triton.entry_points._MAX_PART_COUNT", 3)
    monkeypatch.setattr("torchswarm.compiler.backends.triton.tiles._MIN_LARGE_SCALAR_REDUCTION", 300)

    def run_search(backend, search_device):
        with use_backend(backend):
            swarm = ts.Swarm([(-3, 4)] * dim, particles=particles, runs=2, move=move, device=search_device)
            for _ in range(2):
                swarm.tell(swarm.ask().sum(-1))
            return swarm.engine.state.moves[0].state

    actual = records.map_leaves(torch.Tensor.cpu, run_search("triton", device))
    torch.testing.assert_close(actual, run_search("eager", "cpu"))


def test_dynamic_edges_displace_each_other_as_in_eager(device, monkeypatch):
    monkeypatch.setattr("torchswarm.compiler.backends.triton.driver._SMALL_RUN_ELEMENTS", 0)
    monkeypatch.setattr("torchswarm.swarm.topologies.MAX_LINK_SLOTS", 4)
    monkeypatch.setattr("torchswarm.swarm.topologies._LARGE_SWARM_SLOTS", 4)
    before = []

    def crowd(state):
        stall_alternate_particles(state)
        ends = 4 * torch.randint(3, (1, 13, 4), generator=torch.Generator().manual_seed(0)) + torch.arange(4)
        before.append(state.graph.links.copy_(ends).clone())

    links = compare_with_eager(
        device, functions.sphere, 6, [DYNAMIC], particles=13, dim=2, prepare=crowd
    ).state.graph.links.cpu()
    assert (links < 0).any()
    assert ((links >= 0) & (links != before[0])).any()


@pytest.mark.parametrize("path", ["small", "large"])
def test_stopped_runs_are_unchanged(device, path, request):
    if path == "large":
        request.getfixturevalue("large_swarm_path")

    def stop_first_run(state):
        state.active[0] = 0

    options = {"particles": 3, "dim": 1, "patience": 1, "tolerance": 1e9, "prepare": stop_first_run}
    assert compare_with_eager(device, functions.sphere, 2, [LOCAL, GLOBAL], **options).state.age.tolist() == [
        1,
        2,
    ]


def test_asking_and_telling_draws_the_same_bits_and_survives_bad_costs(device):
    engines = [
        create_test_engine(backend, device, [LOCAL, GLOBAL], particles=5) for backend in ("triton", "eager")
    ]
    for step in range(2):
        for engine in engines:
            cost = engine.propose_positions()[..., 0].floor()  # with ties
            cost[:, step], cost[0, 2:] = torch.nan, torch.inf
            tell_costs(engine, cost.flatten(), engine.state.position[..., 1].clamp(min=0).flatten())
    assert_states_match(*engines, exact=True)


def test_run_is_the_same_alone_and_on_either_path(device, request):
    batch = advance_engine(
        create_test_engine("triton", device, [GLOBAL, LOCAL], particles=5), functions.ackley, 2
    )
    request.getfixturevalue("large_swarm_path")
    alone = advance_engine(
        create_test_engine("triton", device, [LOCAL], particles=5, first_run=1), functions.ackley, 2
    )
    for name in ("position", "best_position", "best_cost"):
        assert torch.equal(getattr(batch.state, name)[1], getattr(alone.state, name)[0])


def test_snapshot_continues_on_the_other_back_end(device, tmp_path):
    engine = advance_engine(create_test_engine("llvm", device, [GLOBAL]), functions.sphere, 2)
    for backend in ("triton", "llvm"):
        torch.save(engine.create_snapshot(), tmp_path / "engine.pt")
        engine = create_test_engine(backend, device, [GLOBAL])
        engine.restore_snapshot(torch.load(tmp_path / "engine.pt", map_location="cpu"))
        advance_engine(engine, functions.sphere, 1)
    assert_states_match(
        engine, advance_engine(create_test_engine("eager", device, [GLOBAL]), functions.sphere, 4)
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("particles", "dim"), [(20, 50), (1, 3), (301, 1), (1000, 100), (70_001, 2), (9, 70_001)]
)
@pytest.mark.parametrize("coefficients", [Coefficients(), EXTENDED], ids=["plain", "extended"])
def test_full_size_swarms_match_eager_bit_for_bit(particles, dim, coefficients):
    """A maximum is exact, so any difference is a race. Forty iterations reach both CUDA graphs."""
    options = {"particles": particles, "dim": dim, "coefficients": coefficients, "dtype": torch.float32}
    engines = [
        create_test_engine(name, "cuda", list(TOPOLOGIES), iterations=40, **options)
        for name in ("triton", "eager")
    ]
    assert_states_match(
        *(advance_engine(engine, functions.schwefel_2_21, 40) for engine in engines), exact=True
    )


@pytest.mark.cuda
@pytest.mark.parametrize("particles", [20, 5000])
@pytest.mark.parametrize("fused", [True, False])
def test_iterations_never_wait_for_the_device(particles, fused):
    formula = functions.rastrigin.rotated(7)
    objective = formula if fused else prevent_fusion(formula)
    engine = advance_engine(
        create_test_engine("triton", "cuda", list(TOPOLOGIES), particles, 7, iterations=80), objective, 40
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        advance_engine(engine, objective, 40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.state.age.tolist() == [80] * 4


@pytest.mark.cuda
def test_run_past_element_2_to_the_31_matches_itself_alone():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    settings = create_settings(1000, 3, runs=2**31 // (1000 * 1024) + 2, dtype=torch.float32)
    last = dataclasses.replace(settings, runs=1, first_run=settings.runs - 1)
    low, controller = torch.full((1024,), -5.0, device="cuda"), Controller([TOPOLOGIES[LOCAL]])
    batch, alone = (
        advance_engine(create_engine(item, low, -low, controller), functions.sphere, 3)
        for item in (settings, last)
    )
    assert torch.equal(batch.state.best_position[-1], alone.state.best_position[0])
    assert torch.equal(batch.state.best_cost[-1], alone.state.best_cost[0])


@pytest.mark.cuda
def test_kernels_run_on_the_swarms_own_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    compare_with_eager("cuda:1", functions.schwefel_2_21, 30, [GLOBAL, DYNAMIC], particles=3000)


def test_search_with_several_objectives_matches_eager_torch(device):
    """The six points of an iteration overflow the archive, which takes them in two parts."""

    def compute_values(points):
        return torch.stack([points[:, 0], points[:, 1], 3 - points.sum(-1)], -1)

    options = {"objectives": 3, "particles": 6, "iterations": 2, "front_size": 4}
    with use_backend("triton"):
        actual = ts.minimize(compute_values, [(0, 1)] * 2, device=device, **options)
    with use_backend("eager"):
        expected = ts.minimize(compute_values, [(0, 1)] * 2, **options)
    assert len(expected.x) == 4
    torch.testing.assert_close(actual.x.cpu(), expected.x)
