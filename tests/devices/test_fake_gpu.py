"""Checks that the fake GPU detects the errors that the other tests rely on it to detect."""

import pytest
import torch

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere
from torchswarm.swarm import topologies


@pytest.mark.parametrize(
    "use_with_cpu",
    [
        lambda x: x + torch.ones(3),
        lambda x: x[1:].numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.zeros(())]),
        lambda x: x.cpu() * x.double(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_fake_gpu_rejects_mixed_devices(gpu, use_with_cpu):
    use_with_cpu(torch.zeros(3))
    with pytest.raises((RuntimeError, TypeError), match="cuda"):
        use_with_cpu(torch.zeros(3, device=gpu))


def test_neighbor_table_left_on_the_cpu_is_detected(gpu, monkeypatch):
    class CpuOnlyTensor(torch.Tensor):
        def to(self, *args, **kwargs):
            return self.as_subclass(torch.Tensor)

    build_ring_links = topologies.build_ring_links
    monkeypatch.setattr(
        topologies, "build_ring_links", lambda count: build_ring_links(count).as_subclass(CpuOnlyTensor)
    )
    with pytest.raises(RuntimeError, match="same device"):
        ts.minimize(
            compute_shifted_sphere, [(-5, 5)] * 3, device=gpu, topology="dynamic", particles=6, iterations=3
        )
