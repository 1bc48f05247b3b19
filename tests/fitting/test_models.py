"""Compiled derivatives are correct, and a model that can't be compiled gives the same fits eagerly."""

import logging
import math

import numpy as np
import pytest
import scipy.special
import torch

import torchswarm as ts
from tests.fitting.models import (
    DECAY_BOUNDS,
    TIMES,
    assert_matches_scipy,
    decay,
    fit_with_scipy,
    generate_decays,
    numpy_decay,
)
from torchswarm.fitting import solver
from torchswarm.fitting.jacobians import select_differentiator
from torchswarm.fitting.model import CurveModel

POSITIONS = torch.linspace(0, 1, 12, dtype=torch.float64)
BASIS = torch.rand(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

# Each model includes the position 0, where several of them have a derivative of the form 0 × inf.
COMPILED_MODELS = {
    "trigonometric": lambda x, a, b, c: (a * x).sin() + (b * x).cos() * (c * x).tan() + (a * x + c).atan2(b),
    "inverse": lambda x, a, b, c: (a * x).asin() + (b * x * x).acos() + (c + x).atan() + (a - x).erf(),
    "hyperbolic": lambda x, a, b, c: (a * x).sinh() + (b + x).cosh() + (c - x).tanh() + (c * x).expm1(),
    "logarithmic": lambda x, a, b, c: (a + x).log() * (b + x).log2() + (c + x).log10() + (a * x).log1p(),
    "powers": lambda x, a, b, c: (x / a) ** b + b * c + (x - c) ** 5 + a**x + (x - 2 * a) ** (x * 0 + 3),
    "piecewise": lambda x, a, b, c: (x - a).abs() + x.maximum(b) * c + (x + c) % b + (9 * x + a).floor() * a,
    "selection": lambda x, a, b, c: torch.where(x < a, b * x, c * x * x) + (x * a).clamp(0.1).minimum(c),
    "overflow": lambda x, a, b, c: c * torch.sigmoid(2000 * a * (x - b)) + a * x + b * x * x,
    "normalized": lambda x, a, b, c: c * (a * x).exp() / (b * x).exp().sum() + (b * x).exp().cumsum(0),
    "matrix": lambda x, a, b, c: (BASIS @ torch.stack([a, b, c])).square() + (x * a)[3],
    "segments": lambda x, a, b, c: torch.cat([a * x[:5] + c, (b * x[5:]).exp()]).flip(0),
    "grid": lambda x, a, b, c: (a * x[:3, None] + (b * x[:4]).exp() * c).flatten(),
}


@pytest.mark.parametrize("name", COMPILED_MODELS)
def test_compiled_derivatives_equal_finite_differences(name, caplog):
    model = COMPILED_MODELS[name]
    point = torch.tensor([0.61, 0.83, 0.47], dtype=torch.float64)
    with caplog.at_level(logging.WARNING):
        fit = ts.curve_fit(
            model, POSITIONS, model(POSITIONS, *point), x0=point, starts=1, absolute_sigma=True
        )
    assert not caplog.records
    steps = 1e-6 * torch.eye(3, dtype=torch.float64)
    jacobian = torch.stack(
        [model(POSITIONS, *point + step) - model(POSITIONS, *point - step) for step in steps]
    )
    jacobian /= 2e-6
    torch.testing.assert_close(fit.covariance.inverse(), jacobian @ jacobian.T, rtol=1e-6, atol=1e-7)


def unsupported_operation(t, amplitude, lifetime, offset):
    return amplitude * torch.lgamma(t * 0 + lifetime * 0 + 3).mul(-t / lifetime / math.log(2)).exp() + offset


def python_branch(t, amplitude, lifetime, offset):
    return decay(t, amplitude, lifetime, offset) if lifetime > 0 else t * 0


def partly_detached(t, amplitude, lifetime, offset):
    return unsupported_operation(t, amplitude, lifetime.detach(), offset)


def numpy_reduction(t, amplitude, lifetime, offset):
    """With a column of fits, `max` would mix them."""
    return np.max(amplitude) * scipy.special.exp2(-t / lifetime / math.log(2)) + offset


def python_scalars(t, amplitude, lifetime, offset):
    return [float(amplitude) * math.exp(-time / float(lifetime)) + float(offset) for time in t]


def writes_to_arguments(t, amplitude, lifetime, offset):
    t /= -lifetime
    return amplitude * np.exp(t) + offset


@pytest.mark.parametrize(
    ("model", "numpy"),
    [
        (unsupported_operation, None),
        (python_branch, None),
        (partly_detached, None),
        (numpy_decay, None),
        (numpy_decay, True),
        (numpy_reduction, None),
        (python_scalars, True),
        (writes_to_arguments, None),
    ],
)
def test_eager_model_matches_scipy(model, numpy):
    samples = generate_decays(2)
    samples[1, 4] = np.nan
    fit = ts.curve_fit(model, TIMES, samples, DECAY_BOUNDS, numpy=numpy)
    for row in range(2):
        assert_matches_scipy(fit.x[row], fit.covariance[row], fit_with_scipy(samples[row]))


def test_model_that_is_not_fused_uses_autograd():
    model = CurveModel(unsupported_operation, names=None, is_numpy=False, xdata=torch.from_numpy(TIMES))
    points = torch.tensor([[2, 1.5, 0.1], [1, 3, 0]], dtype=torch.float64)
    differentiate = select_differentiator(model, points, (), points - 1, points + 1)
    _, jacobian = differentiate(points, (), points - 1, points + 1)
    expected = torch.exp(-model.xdata / points[:, 1:2])
    torch.testing.assert_close(jacobian[:, 0], expected, rtol=1e-14, atol=0)  # beyond finite differences


def test_finite_differences_stay_within_the_bounds():
    def predict(t, amplitude, lifetime, offset):
        assert np.all((offset >= 0.2) & (offset <= 1))
        assert np.all(amplitude == 2)
        return numpy_decay(t, amplitude, lifetime, offset)

    fit = ts.curve_fit(predict, TIMES, generate_decays(), [(2, 2), (0.1, 10), (0.2, 1)], numpy=True)
    assert fit.converged
    assert fit.at_bound.tolist() == [False, False, True]


@pytest.mark.parametrize("loss", ["linear", "cauchy", "poisson"])
def test_eager_backend_takes_the_same_steps(loss):
    times = np.random.default_rng(0).permutation(TIMES)
    samples = generate_decays(5, times=times)
    compiled = ts.curve_fit(decay, times, samples, DECAY_BOUNDS, loss=loss)
    with ts.use_backend("eager"):
        eager = ts.curve_fit(decay, times, samples, DECAY_BOUNDS, loss=loss)
    assert torch.equal(eager.nfev, compiled.nfev)
    torch.testing.assert_close(eager.x, compiled.x)
    torch.testing.assert_close(eager.covariance, compiled.covariance)


def test_changed_state_and_xdata_are_traced_again():
    gain = torch.ones((), dtype=torch.float64)
    times = TIMES.copy()
    samples = generate_decays()

    def predict(t, amplitude, lifetime, offset):
        return decay(t, gain * amplitude, lifetime, offset)

    first = ts.curve_fit(predict, times, samples, DECAY_BOUNDS).x
    gain *= 2
    torch.testing.assert_close(
        ts.curve_fit(predict, times, samples, DECAY_BOUNDS).x[0], first[0] / 2, rtol=1e-5, atol=0
    )
    times *= 2
    torch.testing.assert_close(
        ts.curve_fit(predict, times, samples, DECAY_BOUNDS).x[1], first[1] * 2, rtol=1e-5, atol=0
    )


def test_wrong_kernel_is_replaced_by_the_eager_model(monkeypatch, caplog):
    trace_model = solver.trace_model

    def trace_with_wrong_constants(*arguments):
        traced = trace_model(*arguments)
        return traced._replace(constants=traced.constants * 1.01)

    monkeypatch.setattr(solver, "trace_model", trace_with_wrong_constants)
    samples = generate_decays()
    fit = ts.curve_fit(lambda *arguments: decay(*arguments), TIMES, samples, DECAY_BOUNDS)
    assert_matches_scipy(fit.x, fit.covariance, fit_with_scipy(samples))
    assert "the compiled code gives" in caplog.text


def test_call_that_torch_and_numpy_interpret_differently_is_an_error():
    with pytest.raises(TypeError, match=r"\.std\(\).*numpy=True"):
        ts.curve_fit(lambda t, a, b, c: a * t.std() + b * t + c, TIMES, generate_decays(), DECAY_BOUNDS)


@pytest.mark.parametrize("model", [decay, unsupported_operation])
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_callers_mode_has_no_effect(model, context):
    samples = generate_decays()
    with context():
        fit = ts.curve_fit(model, TIMES, samples, DECAY_BOUNDS)
    assert_matches_scipy(fit.x, fit.covariance, fit_with_scipy(samples))


@pytest.mark.parametrize(("origin", "unit"), [(1e9, 1), (0, 1e-9), (-4, 1)])
def test_finite_differences_adapt_to_the_scale_of_a_parameter(origin, unit):
    def predict_peak(t, height, center, width):
        return height * np.exp(-(((t - center) / width) ** 2))

    samples = predict_peak(TIMES, 2, 4, 1.5) + 0.01 * np.cos(TIMES - 4)  # symmetric, so the center is 4
    x0 = [1, origin + 4.3 * unit, unit]
    fit = ts.curve_fit(predict_peak, origin + unit * TIMES, samples, x0=x0, starts=1)
    units = np.array([1, unit, unit])
    x = (fit.x.numpy() - [0, origin, 0]) / units
    expected = fit_with_scipy(samples, predict_peak, p0=(2, 4, 1.5))
    assert_matches_scipy(x, fit.covariance.numpy() / np.outer(units, units), expected)
