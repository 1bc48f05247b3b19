"""The Triton kernel of local fits matches eager torch."""

import pytest
import torch

import torchswarm as ts

PIXELS = torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0)).T.double()
BOUNDS = [(0, 10), (0, 2), (0.1, 3)]


def predict_spot(pixels, height, center, width):
    return height * torch.exp(-((pixels[0] - center) ** 2 + pixels[1] ** 2) / width) + 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float64, {"starts": 2, "sigma": 0.5}), (torch.float32, {"starts": 1, "loss": "poisson"})],
    ids=["weighted", "poisson"],
)
def test_fits_match_eager_torch(device, dtype, options, caplog):
    noise = 0.05 * torch.randn(35, 6, generator=torch.Generator().manual_seed(0))  # more than one warp
    samples = predict_spot(PIXELS, 5, 1.1, 1.5) + noise
    samples[1, 0] = torch.nan
    samples[2, 0] = torch.inf
    with ts.use_backend("eager"):
        expected = ts.curve_fit(predict_spot, PIXELS, samples, BOUNDS, dtype=dtype, **options)
    with ts.use_backend("triton"):
        actual = ts.curve_fit(predict_spot, PIXELS, samples.to(device), BOUNDS, dtype=dtype, **options)
    assert "eager torch" not in caplog.text
    assert torch.equal(actual.status.cpu(), expected.status)
    tolerances = {"rtol": 1e-6 if dtype == torch.float64 else 1e-3, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(actual.x.cpu(), expected.x, **tolerances)
    torch.testing.assert_close(actual.x_stderr.cpu(), expected.x_stderr, **tolerances)
