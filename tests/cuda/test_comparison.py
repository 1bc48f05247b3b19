"""The comparison that a GPU must pass before its kernels are used."""

import pytest
import torch

from torchswarm.api import cuda_comparison
from torchswarm.compiler.runtime import dispatch
from torchswarm.devices import self_test
from torchswarm.swarm.engine import Engine


@pytest.fixture
def on_cpu_kernels(monkeypatch):
    """The interpreter would take minutes, so the CPU's kernels stand in for a GPU's."""
    swap = {"triton": "llvm", "eager": "eager"}
    monkeypatch.setattr(cuda_comparison, "use_backend", lambda name: dispatch.use_backend(swap[name]))


@pytest.mark.parametrize("first", [0, 1])
def test_correct_kernels_pass(on_cpu_kernels, first):
    assert cuda_comparison.main("cpu", first, 2) == 0


def test_a_slightly_wrong_wall_fails(on_cpu_kernels, monkeypatch, capsys):
    bind = Engine._bind_steps

    def spoil(engine):
        bind(engine)
        engine.state.low[-1] *= 1 + 1e-5 * (engine.backend != "eager")

    monkeypatch.setattr(Engine, "_bind_steps", spoil)
    assert cuda_comparison.main("cpu") == self_test.MISMATCH_EXIT_CODE
    assert "a small swarm differs" in capsys.readouterr().out


def test_its_cases_launch_the_kernels_of_every_path(monkeypatch):
    launched = set()
    monkeypatch.setattr(
        "torchswarm.compiler.backends.triton.kernel.submit_kernel",
        lambda f, *launch: launched.add(f.__name__),
    )
    with dispatch.use_backend("triton"):
        for case in cuda_comparison.build_cases().values():
            case("cpu")
    assert launched >= {
        "rollout",
        "tiled_rollout",
        "step_episodes",
        "run_iterations",
        *(f"group{number}" for number in range(3)),
    }


def test_its_swarms_take_the_paths_that_they_are_named_for(monkeypatch):
    launched = []
    monkeypatch.setattr(
        "torchswarm.compiler.backends.triton.kernel.submit_kernel",
        lambda f, *launch: launched.append(f.__name__),
    )
    for name, first in (("a small swarm", "run_iterations"), ("a large swarm", "group0")):
        launched.clear()
        with dispatch.use_backend("triton"):
            cuda_comparison.build_cases()[name]("cpu")
        assert launched[0] == first


@pytest.mark.cuda
def test_this_gpu_passes():
    assert self_test.find_triton_fault(torch.device("cuda", 0)) is None
