"""Counter-based random numbers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from torchswarm.compiler.frontend import random
from torchswarm.compiler.frontend.random_mode import CounterRandomMode

FLOAT64_TEMPLATE = torch.zeros((), dtype=torch.float64)
FLOAT32_TEMPLATE = torch.zeros((), dtype=torch.float32)


def make_word_pair(low, high):
    return random.make_seed_key(low | high << 32).unbind()


# The known-answer tests of the Random123 library.
@pytest.mark.parametrize(
    ("round_count", "counter", "key", "expected"),
    [
        (13, (0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        (13, (0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0xFD36D048, 0x2D17272C)),
        (13, (0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
        (20, (0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_known_answers(round_count, counter, key, expected):
    words = random.compute_threefry(make_word_pair(*key), *make_word_pair(*counter), round_count)
    assert tuple(int(word) & 0xFFFFFFFF for word in words) == expected


def test_draws_on_counter_grid_are_uniform_and_uncorrelated():
    counters = torch.arange(300, dtype=torch.int32)
    words = random.compute_threefry(make_word_pair(0, 0), counters[:, None], counters)
    draws = [
        random.to_uniform(words[0], FLOAT64_TEMPLATE),
        random.to_uniform(words[1], FLOAT64_TEMPLATE),
        random.to_extra_uniform(words, FLOAT64_TEMPLATE),
    ]
    assert all(stats.kstest(draw.flatten(), "uniform").pvalue > 1e-3 for draw in draws)
    variables = torch.stack([*draws, draws[0].roll(1, 0), draws[0].roll(1, 1)]).flatten(1)
    assert (variables.corrcoef() - torch.eye(5)).abs().max() < 0.015


@given(st.integers(-(2**31), 2**31 - 1), st.integers(1, 2**31 - 129))
def test_draws_stay_in_range_and_agree_between_dtypes(word, count):
    word = torch.tensor(word, dtype=torch.int32)
    count = torch.tensor(count, dtype=torch.int32)
    assert 0 <= random.to_uniform(word, FLOAT64_TEMPLATE) == random.to_uniform(word, FLOAT32_TEMPLATE) < 1
    assert 0 <= random.to_integer_below(word, count, FLOAT32_TEMPLATE) < count


@pytest.mark.parametrize(
    ("draw", "expected_mean"),
    [
        (lambda x: torch.randperm(len(x)) == torch.arange(len(x)), 0),
        (lambda x: torch.randint_like(x, 2, 5), 3),
        (lambda x: x.clone().exponential_(2), 0.5),
        (lambda x: torch.randint(2**31, x.shape) % 2, 0.5),
    ],
)
def test_torch_random_functions_are_determined_by_key(draw, expected_mean):
    template = torch.zeros(4000, dtype=torch.float64)

    def draw_with_seed(seed):
        with CounterRandomMode(random.make_seed_key(seed).unbind(), template):
            return draw(template).double()

    assert draw_with_seed(1).equal(draw_with_seed(1))
    assert draw_with_seed(1).mean().item() == pytest.approx(expected_mean, abs=0.05)


@given(st.integers(0, 2**64 - 1))
def test_numpy_threefry_matches_torch(seed):
    key = random.make_seed_key(seed).unbind()
    counters = torch.arange(-3, 4, dtype=torch.int32)
    actual = random.compute_threefry_on_host(key, counters, -5)
    expected = random.compute_threefry(key, counters, -5)
    assert torch.stack(actual).equal(torch.stack(expected))


def test_approximate_normals_are_standardized_and_uncorrelated():
    size = 1000
    row_keys = random.compute_threefry(random.make_seed_key(1), torch.arange(size, dtype=torch.int32), 0)
    samples = random.draw_approximate_normals(row_keys, size, FLOAT64_TEMPLATE)
    assert samples.mean() == pytest.approx(0, abs=0.005)
    assert samples.std() == pytest.approx(1, abs=0.005)
    assert stats.kstest(samples.flatten(), "norm").statistic < 0.012
    for matrix in (samples, samples.T):
        correlations = torch.corrcoef(matrix).fill_diagonal_(0)
        assert correlations.abs().max() * size**0.5 < 6
