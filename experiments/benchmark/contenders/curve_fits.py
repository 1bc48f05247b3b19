"""A batch of local curve fits in torchswarm. `experiments.curve_fits` compares fits with other libraries'."""

from functools import partial

import torch

import torchswarm as ts
from experiments.benchmark.contenders.variants import Variants, build_single_variant
from experiments.benchmark.workloads import CurveFitWorkload
from experiments.curve_fits.models import CASES


def build_variants(workload: CurveFitWorkload) -> Variants:
    """The samples are on the device before the call, which includes the standard errors."""
    case = CASES[workload.case_name]
    dtype = getattr(torch, workload.dtype)
    samples = torch.from_numpy(case.generate_data(workload.fit_count, seed=0)[1]).to(workload.device, dtype)
    model = partial(case.model, torch)
    return build_single_variant(
        lambda: ts.curve_fit(model, case.xdata, samples, case.bounds, starts=1, dtype=dtype).fun
    )
