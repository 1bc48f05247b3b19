"""With the default `starts`, a fit finds the best of many minima, whatever else is in its batch."""

import math

import numpy as np
import pytest
import torch

import torchswarm as ts
from torchswarm.fitting import driver, multistart

TIMES = torch.linspace(0, 10, 50, dtype=torch.float64)
BOUNDS = [(0, 3), (0.1, 14), (-math.pi, math.pi)]


def predict_wave(t, amplitude, frequency, phase):
    return amplitude * torch.sin(frequency * t + phase)


def generate_waves(fit_count):
    rng = np.random.default_rng(0)
    truth = torch.from_numpy(rng.uniform([0.7, 0.5, -math.pi], [2, 13, math.pi], (fit_count, 3)))
    return predict_wave(TIMES, *truth.T[..., None]) + torch.from_numpy(rng.normal(0, 0.3, (fit_count, 50)))


def find_best_costs(samples):
    """An upper bound on each minimum, from a linear fit at each frequency of a fine grid."""
    angles = torch.linspace(0.1, 14, 4000, dtype=torch.float64)[:, None] * TIMES
    bases = torch.linalg.qr(torch.stack([angles.sin(), angles.cos()], -1)).Q
    return samples.square().sum(1) - (samples @ bases).square().sum(2).amax(0)


@pytest.mark.parametrize("seed", [0, 1])
def test_default_finds_the_minimum_that_one_start_misses(seed):
    samples = generate_waves(300)
    limits = find_best_costs(samples) * (1 + 1e-6)
    fit = ts.curve_fit(predict_wave, TIMES, samples, BOUNDS, seed=seed)
    assert fit.success
    assert (fit.fun <= limits).all()
    assert (ts.curve_fit(predict_wave, TIMES, samples, BOUNDS, starts=1).fun <= limits).sum() < 100


def test_swarm_solves_the_fits_whose_starts_disagree(monkeypatch):
    samples = generate_waves(40)
    limits = find_best_costs(samples) * (1 + 1e-6)
    assert (ts.curve_fit(predict_wave, TIMES, samples, BOUNDS, starts=3).fun <= limits).sum() < 20
    monkeypatch.setattr(multistart, "_ROUND_ENDS", (3,))
    assert (ts.curve_fit(predict_wave, TIMES, samples, BOUNDS).fun <= limits).sum() >= 39


@pytest.mark.parametrize("round_ends", [multistart._ROUND_ENDS, (3,)], ids=["starts", "swarm"])
def test_fit_does_not_depend_on_its_batch_or_chunk(round_ends, monkeypatch):
    monkeypatch.setattr(multistart, "_ROUND_ENDS", round_ends)
    samples = generate_waves(20)
    batch = ts.curve_fit(predict_wave, TIMES, samples, BOUNDS)
    single = ts.curve_fit(predict_wave, TIMES, samples[13], BOUNDS)
    assert torch.equal(single.x, batch.x[13])
    monkeypatch.setattr(driver, "_get_chunk_size", lambda problem: 7)
    chunked = ts.curve_fit(predict_wave, TIMES, samples.flip(0), BOUNDS)
    assert torch.equal(chunked.x.flip(0), batch.x)
    assert torch.equal(chunked.nfev.flip(0), batch.nfev)


def test_x0_selects_among_equivalent_minima():
    samples = generate_waves(1)[0]
    bounds = [*BOUNDS[:2], (-20, 20)]
    x0 = ts.curve_fit(predict_wave, TIMES, samples, BOUNDS).x + torch.tensor([0, 0, 4 * math.pi])
    torch.testing.assert_close(
        ts.curve_fit(predict_wave, TIMES, samples, bounds, x0=x0).x, x0, rtol=1e-5, atol=0
    )


def test_one_start_separates_terms_with_equal_bounds():
    def predict_decays(t, first_rate, second_rate, offset):
        return torch.exp(-first_rate * t) + torch.exp(-second_rate * t) + offset

    samples = predict_decays(TIMES, 0.3, 2, 0)
    fit = ts.curve_fit(predict_decays, TIMES, samples, [(0, 3), (0, 3), (-1, 1)], starts=1)
    assert sorted(fit.x[:2].tolist()) == pytest.approx([0.3, 2])


def test_starts_that_agree_on_a_plateau_do_not_end_the_search():
    """Most starts drive `rate` so high that it has no effect."""

    def predict_saturation(t, level, rate, offset):
        return level * (1 - torch.exp(-rate * t)) + offset

    times = TIMES[5::8]
    samples = predict_saturation(times, 210, 0.55, 0) + torch.tensor([9.0, -5, -12, 3, -4, 8])
    bounds = [(None, None), (None, None), (0, 0)]
    expected = ts.curve_fit(predict_saturation, times, samples, bounds, x0=[210, 0.55, 0], starts=1)
    assert ts.curve_fit(predict_saturation, times, samples, bounds).fun == pytest.approx(expected.fun)
