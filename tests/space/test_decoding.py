"""The compiled decoder gives the points of `Space.to_points`, bit for bit."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.space.domain import Domain
from torchswarm.space.space import Space

RUN_COUNT = 2
VARIABLES = [
    ts.Real(-1, 1),
    ts.Real(1e-3, 7, log=True),
    ts.Real(0.1, [3, 300], log=True),
    ts.Integer(-3, 3),
    ts.Integer(1, 1000, log=True),
    ts.Choice(["a", "b", "c"]),
    ts.Choice(range(20)),
]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(VARIABLES), min_size=4, max_size=7),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(0, 99),
)
def test_compiled_decoder_equals_eager_decoding(variables, dtype, seed):
    space = Space(Domain([*variables, ts.Integer(-1, 1)]), dtype, torch.device("cpu"), seed, range(RUN_COUNT))
    positions = torch.empty(RUN_COUNT, 9, space.dim, dtype=dtype)
    decoder = space.get_compiled_decoder(positions)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(2):
        # A fifth of the coordinates are on a bound.
        fractions = (1.25 * torch.rand(positions.shape, generator=generator, dtype=dtype) - 0.125).clamp(0, 1)
        positions.copy_(space.low.unsqueeze(-2).lerp(space.high.unsqueeze(-2), fractions))
        decoder.update_points()
        assert decoder.points.numpy().tobytes() == space.to_points(positions).numpy().tobytes()
