"""The time of whole calls: the first in a process, a single fit, and large batches."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchswarm as ts
from experiments.benchmark.report import format_number
from experiments.curve_fits.comparison import fit_with_scipy, measure_calls
from experiments.curve_fits.models import CASES

_CASE_NAME = "decay"
_BATCH_SIZES = (1, 100_000, 1_000_000)
_FIRST_CALL_SCRIPT = f"""
import functools, time, torch, torchswarm as ts
from experiments.curve_fits.models import CASES
case = CASES[{_CASE_NAME!r}]
samples = case.generate_data(1, seed=0)[1]
start_time = time.process_time()
ts.curve_fit(functools.partial(case.model, torch), case.xdata, samples, case.bounds)
print(time.process_time() - start_time)
"""


def measure_whole_calls() -> list[list[str]]:
    """Return a table, whose first row is the header."""
    case = CASES[_CASE_NAME]
    _, samples = case.generate_data(max(_BATCH_SIZES), seed=0)
    model = partial(case.model, torch)

    def fit_rows(fit_count: int) -> np.ndarray:
        return ts.curve_fit(model, case.xdata, samples[:fit_count], case.bounds).fun.numpy()

    seconds = {}
    with tempfile.TemporaryDirectory() as cache_directory:
        for label in ("First call, empty kernel cache", "First call, cached kernels"):
            seconds[label] = _time_first_call(cache_directory)
    calls = [(f"{count:,} fit{'s' * (count > 1)}", partial(fit_rows, count)) for count in _BATCH_SIZES]
    calls.insert(1, ("1 fit in SciPy", partial(fit_with_scipy, case, samples[:1])))
    for call in calls:
        for _ in range(3):  # a long call gets one round in each measurement
            seconds_per_fit, costs = measure_calls([call])[call[0]]
            seconds[call[0]] = min(seconds.get(call[0], np.inf), seconds_per_fit * len(costs))
    return [[case.title, "ms"], *([label, format_number(1e3 * value)] for label, value in seconds.items())]


def _time_first_call(cache_directory: str) -> float:
    output = subprocess.check_output(
        [sys.executable, "-c", _FIRST_CALL_SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TORCHSWARM_CACHE": cache_directory},
    )
    return float(output)
