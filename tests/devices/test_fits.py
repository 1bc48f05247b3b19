"""Fits on the fake GPU never mix its tensors with the CPU's."""

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.fitting.models import DECAY_BOUNDS, TIMES, decay, generate_decays, numpy_decay
from torchswarm.fitting import multistart, swarm_search


@pytest.mark.parametrize("model", [decay, numpy_decay])
def test_every_stage_runs_on_the_device(gpu, model, monkeypatch):
    monkeypatch.setattr(multistart, "_ROUND_ENDS", (3,))
    monkeypatch.setattr(swarm_search, "_MAX_SWARM_COUNT", 1)
    samples = generate_decays(1, 2)
    samples[0, 1] += 0.3 * np.sin(TIMES)  # correlated residuals send this fit to the swarm
    bounds = [*DECAY_BOUNDS[:2], (0.2, None)]
    fit = ts.curve_fit(model, TIMES, samples, bounds, sigma=0.1, device=gpu)
    assert fit.x.device == fit.status.device == gpu
    expected = ts.curve_fit(decay, TIMES, samples, bounds, sigma=0.1)
    torch.testing.assert_close(fit.x.cpu(), expected.x, rtol=1e-4, atol=0)
