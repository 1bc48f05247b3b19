"""The short form of the differential fuzzer. `make fuzz` runs the long form."""

import collections
import math
import os
import signal

import pytest

from tests.compiler.fuzzing.catalogue import OPERATORS
from tests.compiler.fuzzing.compositions import OPERATORS_PER_SEED, check_composition
from tests.compiler.fuzzing.execution import Outcome
from tests.compiler.fuzzing.isolation import run_isolated
from torchswarm.compiler.frontend import operations


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_random_compositions_match_eager():
    seed_count = math.ceil(len(OPERATORS) / OPERATORS_PER_SEED)  # draws every operator at least once
    counts = collections.Counter()
    for seed in range(seed_count):
        for outcome in check_composition(seed):
            assert outcome.status != "mismatch", f"seed {seed}: {outcome}"
            counts[outcome.status] += 1
    assert counts["match"] > 3 * counts["fallback"] > 0


def test_fuzzer_detects_wrong_operator(monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "abs", operations.OPERATIONS["neg"])
    assert ("abs", "mismatch") in {outcome[:2] for outcome in check_composition(0)}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fuzzer_reports_crashes_and_continues():
    def check_seed(seed):
        if seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        yield Outcome("reciprocal", "match", 1 / (seed - 2))

    outcomes = dict(run_isolated(check_seed, range(4)))
    assert [outcome.status for outcome in outcomes.values()] == ["match", "crash", "crash", "match"]
    assert "code -9" in outcomes[1].detail
    assert "ZeroDivisionError" in outcomes[2].detail
