"""Tests of `Swarm`: ask and tell, copies, interrupts and histories."""

import copy
import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch

import torchswarm as ts
from torchswarm.api import run_loop
from torchswarm.controllers.registry import TOPOLOGY_NAMES
from torchswarm.objectives.functions import rastrigin

BOUNDS = [(-5, 5)] * 4


def ask_and_tell(swarm, iterations):
    for _ in range(iterations):
        swarm.tell(rastrigin(swarm.ask()))
    return swarm.result


@pytest.mark.parametrize("topology", TOPOLOGY_NAMES)
def test_ask_and_tell_equals_minimize_and_can_exceed_the_budget(topology):
    options = {"topology": topology, "iterations": 25, "runs": 3, "particles": 7, "history": True}
    swarm = ts.Swarm(BOUNDS, **options)
    assert ask_and_tell(swarm, 25).x.equal(ts.minimize(rastrigin, BOUNDS, **options).x)
    assert swarm.done
    for _ in range(2):
        result = swarm.run(rastrigin, 40)
        assert result.fun.equal(rastrigin(result.x))
    assert result.history.best.shape == (3, 105)
    assert result.history.best[:, -1].equal(result.fun)


def test_particle_with_the_lowest_cost_is_the_leader():
    swarm = ts.Swarm(BOUNDS, particles=3, topology="global")
    initial_points = swarm.ask()
    swarm.tell([100, 400, 0])
    swarm.ask()
    assert swarm.engine.state.leader.tolist() == [[2, 2, 2]]
    swarm.tell([50, 50, 50])
    assert swarm.result.fun == 0
    assert swarm.result.x.tolist() == initial_points[2].tolist()


def test_repeated_ask_and_invalid_tell_leave_the_swarm_unchanged():
    swarm = ts.Swarm(BOUNDS, particles=3)
    with pytest.raises(RuntimeError, match="ask"):
        swarm.tell([1, 2, 3])
    initial_points = swarm.ask()
    swarm.ask().zero_()
    with pytest.raises(ValueError, match=r"\[3\].*\[2\]"):
        swarm.tell([1, 2])
    assert swarm.ask().equal(initial_points)
    swarm.tell([1, 2, 3], constraints=[[1, -1], [0.5, 0], [-1, 0]])
    assert swarm.result.success
    assert swarm.result.fun == 3


@pytest.mark.parametrize("iterations_before_copy", range(6))
def test_copy_between_ask_and_tell_continues_independently_and_identically(iterations_before_copy):
    original = ts.Swarm(BOUNDS, iterations=30, record_positions=True)
    ask_and_tell(original, iterations_before_copy)
    original.ask()
    duplicate = copy.deepcopy(original)
    duplicate_positions = ask_and_tell(duplicate, 20).history.positions
    assert duplicate_positions.equal(ask_and_tell(original, 20).history.positions)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_swarm_resumes_exactly_after_sigint_at_any_time(backend):
    with ts.use_backend(backend):
        interrupted = ts.Swarm(BOUNDS, iterations=10**8)
        uninterrupted = ts.Swarm(BOUNDS, iterations=10**8)
        interrupted.run(rastrigin, 3)
        for delay_seconds in (0.011, 0.023, 0.037):
            threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                interrupted.run(rastrigin)
        interrupted.run(rastrigin, 2)
        uninterrupted.run(rastrigin, interrupted.nit)
    assert interrupted.engine.state.position.equal(uninterrupted.engine.state.position)


def test_histories_kept_by_a_callback_are_correct_and_use_linear_memory():
    options = {"runs": 3, "particles": 5, "iterations": 200, "patience": 30}
    options |= {"record_positions": True, "record_leaders": True}
    histories = []
    ts.minimize(rastrigin, BOUNDS, callback=lambda result: histories.append(result.history), **options)
    expected = ts.minimize(rastrigin, BOUNDS, **options).history

    for field_name in ("best", "topology", "leaders", "positions"):
        prefixes = [getattr(history, field_name) for history in histories]
        for iteration_count, prefix in enumerate(prefixes[1:], start=2):
            assert prefix.equal(getattr(expected, field_name)[:, :iteration_count])
        storages = [prefix.untyped_storage() for prefix in prefixes]
        bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        assert sum(bytes_by_address.values()) <= 4 * prefixes[-1].nbytes
    assert histories[-1].evaluations.equal(expected.evaluations)


def test_chunk_size_accounts_for_asynchronous_execution(monkeypatch):
    """On the mock device, a launch returns at once, and `synchronize` takes 1 ms per queued iteration."""
    queued_iteration_counts = []
    wait_seconds = []

    def synchronize(device):
        wait_seconds.append(queued_iteration_counts.pop() * 1e-3)

    def queue_iterations(evaluator, iterations):
        queued_iteration_counts.append(iterations)
        swarm.engine.iteration += iterations

    swarm = ts.Swarm(BOUNDS, iterations=5001)
    swarm.run(rastrigin, 1)
    loop = run_loop.RunLoop(swarm)
    monkeypatch.setattr(swarm.space, "device", torch.device("cuda", 0))
    monkeypatch.setattr(swarm.engine, "run_iterations", queue_iterations)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(run_loop, "time", SimpleNamespace(perf_counter=lambda: sum(wait_seconds)))
    loop.run()
    assert sum(wait_seconds) == pytest.approx(5)
    assert max(wait_seconds) <= 0.05


def test_mps_device_is_rejected():
    with pytest.raises(ValueError, match="device=mps"):
        ts.Swarm(BOUNDS, device="mps", dtype=torch.float32)
