"""Whole iterations of a policy search in Triton's kernels."""

import pytest
import torch

import torchswarm as ts
from torchswarm.api.run_loop import RunLoop


def run_search(backend, device, **options):
    task = ts.PolicyTask("CartPole-v1", 2, steps=12)
    with ts.use_backend(backend):
        swarm = ts.Swarm(task, particles=6, runs=2, device=device, history=True, **options)
        return swarm.run(task)


@pytest.mark.parametrize("path", ["small", "large"])
def test_search_on_new_episodes_matches_eager_torch(device, path, request):
    """Even this short search includes a comparison and an estimate."""
    if path == "large":
        request.getfixturevalue("large_swarm_path")
    actual = run_search("triton", device, max_steps=220)
    expected = run_search("eager", "cpu", max_steps=220)
    assert actual.history.steps.cpu().equal(expected.history.steps)
    torch.testing.assert_close(actual.x.cpu(), expected.x)
    torch.testing.assert_close(actual.fun.cpu(), expected.fun)


@pytest.mark.cuda
@pytest.mark.parametrize("hidden", [8, (64, 64)])
def test_iterations_never_wait_for_the_device(hidden):
    swarm = ts.Swarm(ts.PolicyTask("Pendulum-v1", hidden), max_steps=10**7, device="cuda")
    loop = RunLoop(swarm)
    loop.run_iterations(20)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.run_iterations(40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert swarm.result.nit == 60
